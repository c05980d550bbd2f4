"""`python -m tests.gpu_check.smoke BACKEND DEVICE [OPTIONS]`: the backend runs, and its results are right.

Each problem also sets off the backend's self-check, which raises if it fails.

OPTIONS, in JSON, are those that the CUDA module must say it was built with.
"""

import contextlib
import json
import sys

import torch

import fastgat
import tests.conftest  # noqa: F401  (speeds up Triton's interpreter)
from fastgat.backends import self_check
from tests.problems import (
    TERMS,
    assert_matches_reference,
    hub_graph,
    make_problem,
    random_edges,
    random_graph,
)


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


def functions(backend, device):
    """A whole layer on a raw edge list and, where Triton is being checked, a message of `propagate`."""
    edges, x = random_edges(9, 9, 30).to(device), torch.randn(9, 4, device=device)
    yield fastgat.nn.GraphAttention(4, 8, heads=8).to(device), (x, edges)
    if backend == "triton":
        yield lambda x: fastgat.propagate(lambda x_i, x_j: (x_i + x_j).sigmoid() * x_j, edges, x=x), (x,)


def assert_like_the_reference(function, arguments):
    found = []
    for context in (contextlib.nullcontext(), fastgat.use_backend("reference")):
        with context:
            x = arguments[0].clone().requires_grad_()
            out = function(x, *arguments[1:])
            found.append((out, *torch.autograd.grad(out, x, out.detach().cos())))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def main(backend, device, options=None):
    if reason := fastgat.backends.selection.backend(backend).missing(device):
        return f"the {backend} backend cannot run: {reason}"
    if options:
        built = fastgat.backends.selection.backend(backend).launch.module.options
        if {f"FASTGAT_CUDA_{name.upper()}": value for name, value in built.items()} != json.loads(options):
            return f"the module was built with {built}, and not with {options}"
    torch.manual_seed(0)
    self_check.DEVICES.add(device)  # also in a rehearsal
    cases, calls = list(problems(backend, device)), list(functions(backend, device))
    with fastgat.use_backend(backend):
        for problem in cases:
            assert_matches_reference(problem)
        for call in calls:
            assert_like_the_reference(*call)
    count = len(cases) + len(calls)
    print(f"{count} problems match the reference; {len(self_check.chosen)} self-checks passed")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
