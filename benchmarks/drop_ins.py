"""Forward + backward of each drop-in beyond GAT, against the stock layer, from 64 input features.

    python benchmarks/drop_ins.py                    every layer on the suite, from FASTGAT_DATA
    python benchmarks/drop_ins.py --small            on a new graph of 8 to 2,048 nodes each call
    python benchmarks/drop_ins.py TransformerConv --graphs tolokers --memory

Results are compared first. `--memory` gives each layer's peak above its inputs in place of its time.
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

import fastgat

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for benchmarks.harness

from benchmarks.harness.presets import Preset
from fastgat.bench import agreement, machine, report, timing
from fastgat.bench.case import IN_FEATURES
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.contenders.dgl import import_dgl
from fastgat.bench.edges import add_loops
from fastgat.bench.memory import peak_bytes
from fastgat.bench.workload import Results, Step
from fastgat.graph import cache

HEADS, EDGE_DIM, RELATIONS, ATOMS = 8, 16, 4, 32
SMALL = (8, 128, 2048)
# A layer, its features, and a function that calls a layer on them.
Problem = tuple[nn.Module, list[Tensor], Callable[[nn.Module], Tensor]]


class Edges(NamedTuple):
    index: Tensor
    nodes: int


def features(rows: int, width: int = IN_FEATURES) -> Tensor:
    return torch.randn(rows, width, requires_grad=True)


def transformer(graph: Edges, dim: int, edge_dim: int | None = None) -> Problem:
    x, attr = features(graph.nodes), None if edge_dim is None else torch.randn(graph.index.shape[1], edge_dim)
    return (
        pyg.TransformerConv(IN_FEATURES, dim, HEADS, edge_dim=edge_dim),
        [x],
        lambda f: f(x, graph.index, attr),
    )


def relational(graph: Edges, dim: int) -> Problem:
    x, kind = features(graph.nodes), torch.randint(RELATIONS, graph.index.shape[1:])
    # The stock layer holds a matrix for each edge, twice in backward.
    machine.require_memory(3 * 4 * len(kind) * IN_FEATURES * HEADS * dim, "cpu")
    return pyg.RGATConv(IN_FEATURES, dim, RELATIONS, heads=HEADS), [x], lambda f: f(x, graph.index, kind)


def one_head(make: Callable[[int], nn.Module], graph: Edges, dim: int) -> Problem:
    """These layers have no heads, and get H·D features."""
    x = features(graph.nodes, HEADS * dim)
    return make(HEADS * dim), [x], lambda f: f(x, graph.index)


def pooling(graph: Edges, dim: int) -> Problem:
    x, index = features(graph.nodes, HEADS * dim), torch.arange(graph.nodes) // ATOMS
    return pyg.AttentionalAggregation(nn.Linear(HEADS * dim, 1)), [x], lambda f: f(x, index)


def dot_gat(graph: Edges, dim: int) -> Problem:
    dgl, x = import_dgl(), features(graph.nodes)
    edges = dgl.graph(tuple(graph.index), num_nodes=graph.nodes)
    return dgl.nn.DotGatConv(IN_FEATURES, dim, HEADS, allow_zero_in_degree=True), [x], lambda f: f(edges, x)


def hetero(kind: Any, graph: dict[str, Tensor], dim: int) -> Problem:
    x = {"paper": features(max(int(index[0].max()) for index in graph.values()) + 1)}
    edges = {}
    for name, index in graph.items():
        x[name] = features(int(index[1].max()) + 1)
        edges["paper", "to", name], edges[name, "to", "paper"] = index, index.flip(0)
    layer = kind(IN_FEATURES, HEADS * dim, (list(x), list(edges)), heads=HEADS)
    return layer, list(x.values()), lambda f: torch.cat(list(f(x, edges).values()))


HETERO = {"HGTConv": partial(hetero, pyg.HGTConv), "HANConv": partial(hetero, pyg.HANConv)}
LAYERS: dict[str, Callable[[Any, int], Problem]] = {
    "TransformerConv": transformer,
    "TransformerConv-edges": partial(transformer, edge_dim=EDGE_DIM),
    "RGATConv": relational,
    "AGNNConv": partial(one_head, lambda width: pyg.AGNNConv()),
    "GENConv": partial(one_head, lambda width: pyg.GENConv(width, width)),
    "AttentionalAggregation": pooling,
    "DotGatConv": dot_gat,
    **HETERO,
}


def graphs_for(layer: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    for nodes in SMALL if arguments.small else ():
        graph = Edges(torch.randint(nodes, (2, 4 * nodes)), nodes)
        yield f"{nodes} nodes", {"author": graph.index} if layer in HETERO else graph
    for name in () if arguments.small else ["acm_hetero"] if layer in HETERO else arguments.graphs:
        path = os.path.join(os.environ["FASTGAT_DATA"], f"{name}.npz")
        if layer in HETERO:
            with np.load(path) as file:
                yield (
                    name,
                    {kind: torch.from_numpy(file[f"paper_{kind}"]).long() for kind in ("author", "subject")},
                )
        else:
            given = fastgat.load_graph(path).graph
            yield name, Edges(add_loops(given.edge_index, given.num_dst), given.num_dst)


def measure(problem: Problem, arguments: argparse.Namespace) -> list[float]:
    """The seconds or bytes of the stock layer and of the drop-in."""
    stock, inputs, call = problem
    layers = {"stock": stock, "drop-in": fastgat.accelerate(copy.deepcopy(stock), verbose=False)}
    upstream: list[Tensor] = []

    def run(layer: nn.Module) -> Results:
        out = call(layer)
        upstream[:] = upstream or [torch.randn_like(out)]
        grads = torch.autograd.grad(out, [*inputs, *layer.parameters()], upstream, allow_unused=True)
        return {"output": out.detach(), "gradient of x": grads[0]}

    setup = cache.clear if arguments.small else lambda: None
    steps = {name: Step(partial(run, layer), setup) for name, layer in layers.items()}
    # One rounding across the kink of a ReLU in a layer's MLP changes a gradient outright, in the stock layer
    # too. So the two are compared with a smooth function in its place.
    relus = [part for layer in layers.values() for part in layer.modules() if isinstance(part, nn.ReLU)]
    hooks = [
        relu.register_forward_hook(lambda _, given, out: nn.functional.softplus(*given)) for relu in relus
    ]
    agreement.compare(
        steps["drop-in"].once(), steps["stock"].once(), "float32", "the drop-in and the stock layer"
    )
    for hook in hooks:
        hook.remove()
    if arguments.memory:
        return [peak_bytes(step, "cpu") for step in steps.values()]
    timers = {name: partial(timing.time_once, step, "cpu") for name, step in steps.items()}
    return [median(samples) for samples in timing.interleave(timers, arguments.budget).values()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help=", ".join(LAYERS))
    parser.add_argument("--graphs", nargs="+", default=Preset.graphs)
    parser.add_argument("--dims", nargs="+", type=int, default=[8, 32], help=f"widths of the {HEADS} heads")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--budget", type=float, default=1.0, help="seconds of timing for each cell")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.layers) - set(LAYERS):
        parser.error(f"no layer {min(unknown)!r}")
    if not arguments.small and not os.environ.get("FASTGAT_DATA"):
        parser.error("FASTGAT_DATA must name the folder of graphs, unless you pass --small")

    print(*report.machine_lines(machine.describe("cpu")), sep="\n")
    show, unit = (report.megabytes, "MB") if arguments.memory else (report.milliseconds, "ms")
    for layer in arguments.layers or LAYERS:
        print(f"\n{layer:<24}{'stock ' + unit:>10}{'drop-in':>10}{'gain':>8}")
        gains = []
        torch.manual_seed(0)
        for name, graph in graphs_for(layer, arguments):
            for dim in arguments.dims:
                cell = f"{name} {HEADS}×{dim}"
                try:
                    theirs, ours = measure(LAYERS[layer](graph, dim), arguments)
                except Skipped as reason:
                    print(f"{cell:<24}skipped: {reason}")
                    continue
                gains.append(theirs / max(ours, 1e-9))
                print(f"{cell:<24}{show(theirs):>10}{show(ours):>10}{report.times(gains[-1]):>8}", flush=True)
        if gains:
            print(f"{'geometric mean':<44}{report.times(geometric_mean(gains)):>8}")


if __name__ == "__main__":
    main()
