"""Prints what the installed Triton makes of the main sparse kernels. No GPU is needed.

python -m tests.triton.report [sm_90 gfx942 ...]
"""

import sys
from unittest import mock

import triton

from fastgat.graph import plan
from tests.contract.test_edge_terms import with_features
from tests.problems import hub_graph, make_problem
from tests.triton.offline import compiled, costs

# GAT saves sums only at the second graph's mean degree.
PROBLEMS = {
    "gat": lambda width: make_problem(hub_graph([300], 150), 8, width),
    "gatv2": lambda width: make_problem(hub_graph([300], 150), 8, width, score="gatv2"),
    "dot": lambda width: make_problem(hub_graph([300], 150), 8, width, score="dot"),
    "gat, saving sums": lambda width: make_problem(hub_graph([300], 9), 8, width),
    "gatv2, F=16": lambda width: with_features(hub_graph([300], 150), 8, width, 16),
    "dot, F=16": lambda width: make_problem(
        hub_graph([300], 150), 8, width, score="dot", terms=["edge_term"], features=16
    ),
}


def main(names):
    columns = [(name, width) for name in names for width in (8, 32)]
    print(f"Triton {triton.__version__}: registers / exchanges between threads / bytes spilled\n")
    print("| Score | Pass |", *(f"{name}, 8×{width} |" for name, width in columns))
    print("|---" * (2 + len(columns)) + "|")
    for score, make in PROBLEMS.items():
        kernels = [
            compiled(make(width), int(name[3:]) if name.startswith("sm_") else name)
            for name, width in columns
        ]
        for step in (step for step in kernels[0] if not step.endswith("merge")):
            print(f"| {score} | {step} |", *("{} / {} / {} |".format(*costs(own[step])) for own in kernels))


if __name__ == "__main__":
    with mock.patch.object(plan, "DEVICES", plan.DEVICES | {"cpu"}):
        main(sys.argv[1:] or ["sm_90", "gfx942"])
