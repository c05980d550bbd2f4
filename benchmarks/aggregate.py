"""Time `aggregate` against torch.sparse.mm, and against PyG and DGL where those are installed.

Every contender gets its graph prepared, and must agree with fastgat before anything is timed.
torch.sparse.mm gets a CSR matrix, and is timed with its own `reduce` and, for the mean, also with scaled
rows. PyG is a MessagePassing layer on an edge_index.

examples:
  python benchmarks/aggregate.py
  python benchmarks/aggregate.py --graphs blogcatalog --widths 16 256 --reductions max
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

try:
    import fastgat
except ModuleNotFoundError:  # A checkout that was built in place.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import fastgat

from fastgat.bench import report
from fastgat.bench.agreement import compare
from fastgat.bench.contenders.base import Skipped, import_peer
from fastgat.bench.contenders.dgl import import_dgl
from fastgat.bench.machine import describe
from fastgat.bench.timing import interleave, time_once
from fastgat.bench.workloads import Step
from fastgat.cli import arguments

Operator = Callable[[Tensor], Tensor]


def _matrix(graph: fastgat.Graph, values: Tensor) -> Tensor:
    shape = (graph.num_dst, graph.num_src)
    return (
        torch.sparse_coo_tensor(graph.edge_index.flip(0), values, shape, check_invariants=True)
        .coalesce()
        .to_sparse_csr()
    )


def _sparse_mm(graph: fastgat.Graph, reduce: str) -> Operator:
    matrix = _matrix(graph, torch.ones(graph.num_edges))
    return lambda x: torch.sparse.mm(matrix, x, "amax" if reduce == "max" else reduce)


def _scaled_mm(graph: fastgat.Graph, reduce: str) -> Operator:
    return partial(torch.sparse.mm, _matrix(graph, 1 / graph.in_degree[graph.edge_index[1]]))


def _pyg(graph: fastgat.Graph, reduce: str) -> Operator:
    return partial(import_peer("torch_geometric.nn").SimpleConv(reduce), edge_index=graph.edge_index)


def _dgl(graph: fastgat.Graph, reduce: str) -> Operator:
    dgl = import_dgl()
    theirs, operator = dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_dst), f"copy_u_{reduce}"
    theirs.create_formats_()
    is_empty = (graph.in_degree == 0).nonzero().flatten()  # DGL's max leaves -inf there
    return lambda x: getattr(dgl.ops, operator)(theirs, x).index_fill_(0, is_empty, 0)


def _prepare(graph: fastgat.Graph, reduce: str) -> dict[str, Operator]:
    operators: dict[str, Operator] = {"fastgat": partial(fastgat.aggregate, graph=graph, reduce=reduce)}
    makers = {"sparse.mm": _sparse_mm, "pyg": _pyg, "dgl": _dgl}
    for name, make in (makers | {"sparse.mm, scaled": _scaled_mm} if reduce == "mean" else makers).items():
        try:
            operators[name] = make(graph, reduce)
        except Skipped as reason:
            print(f"skipping {name}: {reason}", file=sys.stderr)
    return operators


def _step(operator: Operator, x: Tensor, upstream: Tensor | None) -> dict[str, Tensor]:
    if upstream is None:
        return {"output": operator(x.detach())}
    out = operator(x)
    return {"output": out.detach(), "grad": torch.autograd.grad(out, x, upstream)[0]}


def _time(
    title: str, operators: dict[str, Operator], x: Tensor, upstream: Tensor | None, budget: float
) -> None:
    steps = {name: partial(_step, operator, x, upstream) for name, operator in operators.items()}
    expected = steps["fastgat"]()
    for name, step in steps.items():
        compare(step(), expected, "float32", name)
    timers = {name: partial(time_once, Step(step), "cpu") for name, step in steps.items()}
    medians = {name: statistics.median(times) for name, times in interleave(timers, budget).items()}
    ours = medians.pop("fastgat")
    peers = "; ".join(f"{n} {report.milliseconds(s)} ({report.times(s / ours)})" for n, s in medians.items())
    passes = "forward" if upstream is None else "forward + backward"
    print(f"| {title} | {passes} | {report.milliseconds(ours)} | {peers} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--graphs", nargs="+", default=["blogcatalog", "cnr_2000"], help="names in the data folder, or paths")
    add("--widths", nargs="+", type=arguments.positive_int, default=[64])
    add("--reductions", nargs="+", choices=["sum", "mean", "max"], default=["mean", "max"])
    add("--threads", type=arguments.positive_int, help="default: PyTorch's")
    add("--budget", type=arguments.non_negative_float, default=3.0, help="seconds of timing for each row")
    add("--data", default=os.environ.get("FASTGAT_DATA", "."), help="default: FASTGAT_DATA")
    args = parser.parse_args()
    if args.threads:
        torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(*(f"- {line}" for line in report.machine_lines(describe("cpu"))), sep="\n")
    print(f"\n| graph | reduce | F | pass | fastgat, ms | peers, ms (over fastgat) |\n{'|---' * 6}|")
    for name in args.graphs:
        graph = fastgat.load_graph(name if Path(name).exists() else Path(args.data, f"{name}.npz")).graph
        for reduce in args.reductions:
            operators = _prepare(graph, reduce)
            for width in args.widths:
                # No column repeats a value, since the libraries share the gradient of a tie differently.
                columns = [torch.randperm(graph.num_src) for _ in range(width)]
                x = (torch.stack(columns, dim=1).add(1) / graph.num_src).requires_grad_()
                for upstream in (None, torch.randn(graph.num_dst, width)):
                    _time(f"{Path(name).stem} | {reduce} | {width}", operators, x, upstream, args.budget)


if __name__ == "__main__":
    main()
