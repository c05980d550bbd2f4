"""GAT's operator with each edge term, over its time without: forward + backward, with the term's gradient.

example:
  python benchmarks/edge_terms.py --graphs pubmed tolokers
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch

import fastgat

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for benchmarks.harness

from benchmarks.harness import tables
from benchmarks.harness.presets import SYNTHETIC, Preset
from fastgat.bench import agreement, machine, report, timing
from fastgat.bench.case import Case
from fastgat.bench.workload import Results, Step
from fastgat.bench.workloads import Operator

TERMS = ("edge_score", "edge_bias", "edge_weight")


def measure(case: Case, budget: float) -> list[float]:
    """The seconds without a term, and then each term's ratio to them."""
    workload = Operator(case, torch.float32)
    graph = fastgat.Graph.from_edge_index(workload.edge_index, case.num_nodes)
    term = torch.randn(graph.num_edges, case.heads)

    def run(*names: str) -> Results:
        leaves = {
            name: t.requires_grad_() for name, t in (workload.tensors | dict.fromkeys(names, term)).items()
        }
        out = fastgat.gat_attention(graph=graph, **leaves)
        grads = torch.autograd.grad(out, list(leaves.values()), workload.upstream)
        return {"output": out, **dict(zip(leaves, grads, strict=True))}

    with fastgat.use_backend("reference"):
        expected = run(*TERMS)
    agreement.compare(run(*TERMS), expected, "float32", "the kernels and the reference")
    steps = {"none": Step(run)} | {name: Step(partial(run, name)) for name in TERMS}
    timers = {name: partial(timing.time_once, step, "cpu") for name, step in steps.items()}
    plain, *others = (median(samples) for samples in timing.interleave(timers, budget).values())
    return [plain, *(seconds / plain for seconds in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    data = os.environ.get("FASTGAT_DATA")
    parser.add_argument("--graphs", nargs="+", default=Preset.graphs if data else [SYNTHETIC])
    parser.add_argument("--budget", type=float, default=2.0, help="seconds of timing for each cell")
    arguments = parser.parse_args()
    preset = Preset(workloads=("operator",), graphs=tuple(arguments.graphs), shapes=((4, 16), (8, 8)))
    rows, ratios = [["graph", "H×D", "without (ms)", *TERMS]], []
    for case in preset.cases(data, "cpu"):
        plain, *own = measure(case, arguments.budget)
        ratios.append(own)
        rows.append(
            [case.graph_name, f"{case.heads}×{case.dim}", report.milliseconds(plain), *map(report.times, own)]
        )
    means = [report.times(geometric_mean(column)) for column in zip(*ratios, strict=True)]
    print(*report.machine_lines(machine.describe("cpu")), "", sep="\n")
    print(tables.layout([*rows, ["geometric mean", "", "", *means]]))


if __name__ == "__main__":
    main()
