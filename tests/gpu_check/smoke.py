"""`python -m tests.gpu_check.smoke BACKEND DEVICE [OPTIONS]`: the backend runs, and its results are right.

OPTIONS, in JSON, are those that the CUDA module must say it was built with.
"""

import json
import sys

import torch

import fastgat
import tests.conftest  # noqa: F401  (speeds up Triton's interpreter)
from tests.problems import TERMS, assert_matches_reference, hub_graph, make_problem, random_graph


def problems(backend, device):
    small = random_graph(device=device)
    yield make_problem(small, 8, 8)
    yield make_problem(small, 3, 10, score="gatv2", terms=TERMS, dropout=0.3, return_attention=True)
    yield make_problem(small, 8, 8, score="dot")
    if backend == "cuda":  # Triton would compile each of these.
        hubs = hub_graph([70, 1100], 40, device)  # a hub at every chunk length of the sweep
        yield make_problem(hubs, 8, 8, dropout=0.6)
        yield make_problem(hubs, 8, 32, dtype=torch.bfloat16)
        yield make_problem(hubs, 8, 8, score="gatv2")
        yield make_problem(hubs, 2, 8, score="dot", terms=TERMS)


def main(backend, device, options=None):
    if reason := fastgat.backends.selection.backend(backend).missing(device):
        return f"the {backend} backend cannot run: {reason}"
    if options:
        built = fastgat.backends.selection.backend(backend).launch.module.options
        if {f"FASTGAT_CUDA_{name.upper()}": value for name, value in built.items()} != json.loads(options):
            return f"the module was built with {built}, and not with {options}"
    torch.manual_seed(0)
    cases = list(problems(backend, device))
    with fastgat.use_backend(backend):
        for problem in cases:
            assert_matches_reference(problem)
    print(f"{len(cases)} problems match float64, forward and backward")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
