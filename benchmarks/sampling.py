"""Time the samplers against DGL, pyg-lib and torch_cluster, where those are installed.

neighbors  mini-batches of renumbered blocks with their edge ids, for the same random output nodes.
           pyg-lib does less: it samples each node once, where fastgat and DGL sample it for every layer.
walks      node2vec walks from the same starts. On a directed graph the libraries bias differently:
           fastgat looks for an edge from the previous node to the next, the peers for the reverse.

Every contender gets its graph prepared, and its results are checked before anything is timed.

examples:
  python benchmarks/sampling.py
  python benchmarks/sampling.py --workloads walks --graphs blogcatalog --biases 0.01,100 100,0.01
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

try:
    import fastgat
except ModuleNotFoundError:  # A checkout that was built in place.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import fastgat

from fastgat.bench import report
from fastgat.bench.agreement import Mismatch
from fastgat.bench.contenders.base import Skipped, import_peer
from fastgat.bench.contenders.dgl import import_dgl
from fastgat.bench.machine import describe
from fastgat.bench.timing import interleave, time_once
from fastgat.bench.workload import Step
from fastgat.cli import arguments

FANOUTS = (25, 10)  # of the first layer, then the second
# How far two libraries' shares of steps that go straight back may differ, beyond five standard errors.
_RETURN_SLACK = 0.002


class Entry(NamedTuple):
    """`run` is timed, and `read` brings its result into the form that is checked."""

    run: Callable[..., Any]
    read: Callable[[Any], Any]


class Layer(NamedTuple):
    """A sampled layer, in the ids of the whole graph."""

    targets: Tensor
    edge_index: Tensor
    edge_ids: Tensor


def _compressed(own: Tensor, other: Tensor, num_nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    order = (own * num_nodes + other).argsort()
    return torch.searchsorted(own[order], torch.arange(num_nodes + 1)), other[order], order


def _dgl_graph(graph: fastgat.Graph) -> tuple[Any, Any]:
    dgl = import_dgl()
    theirs = dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_dst)
    theirs.create_formats_()
    return dgl, theirs


def _our_neighbors(graph: fastgat.Graph) -> Entry:
    def read(batch: Any) -> list[Layer]:
        ids = batch.input_nodes
        return [Layer(ids[: b.num_dst], ids[b.edge_index], b.edge_ids) for b in batch.blocks]

    return Entry(fastgat.NeighborLoader(graph, FANOUTS).sample, read)


def _dgl_neighbors(graph: fastgat.Graph) -> Entry:
    dgl, theirs = _dgl_graph(graph)
    sampler = dgl.dataloading.NeighborSampler(list(FANOUTS))

    def read(result: Any) -> list[Layer]:
        layers = []
        for block in result[2]:
            (src, dst), sources, targets = block.edges(), block.srcdata[dgl.NID], block.dstdata[dgl.NID]
            layers.append(Layer(targets, torch.stack([sources[src], targets[dst]]), block.edata[dgl.EID]))
        return layers

    return Entry(partial(sampler.sample_blocks, theirs), read)


def _pyg_lib_neighbors(graph: fastgat.Graph) -> Entry:
    sample = import_peer("pyg_lib.sampler").neighbor_sample
    ptr, neighbor, order = _compressed(*graph.edge_index.flip(0), graph.num_dst)

    def read(result: Any) -> list[Layer]:
        src, dst, nodes, slots, node_counts, edge_counts = result
        edges = nodes[torch.stack([src, dst])].split(edge_counts, dim=1)
        hops = zip(nodes.split(node_counts)[:-1], edges, order[slots].split(edge_counts), strict=True)
        return [Layer(*hop) for hop in hops][::-1]

    return Entry(lambda nodes: sample(ptr, neighbor, nodes, list(FANOUTS[::-1]), csc=True), read)


def _check_layers(name: str, graph: fastgat.Graph, nodes: Tensor, layers: list[Layer]) -> None:
    """From the output inward, each layer has the right number of distinct edges for the nodes reached."""
    edge_index, degree = graph.edge_index, graph.in_degree
    covered = torch.zeros(graph.num_dst, dtype=torch.bool)
    for (targets, edges, ids), fanout in zip(layers[::-1], FANOUTS[::-1], strict=True):
        counts = torch.zeros_like(degree).index_put((targets,), degree[targets].clamp(max=fanout))
        covered[targets] = True
        if not (
            covered[nodes].all()
            and torch.equal(edge_index[:, ids], edges)
            and len(ids.unique()) == len(ids)
            and torch.equal(edges[1].bincount(minlength=graph.num_dst), counts)
        ):
            raise Mismatch(f"{name} did not sample {fanout} of the graph's edges for each target")
        nodes = edges[0]


def _our_walks(graph: fastgat.Graph) -> Entry:
    return Entry(
        lambda starts, length, p, q: fastgat.random_walks(graph, length, starts, p=p, q=q), lambda w: w
    )


def _dgl_walks(graph: fastgat.Graph) -> Entry:
    dgl, theirs = _dgl_graph(graph)
    walk = dgl.sampling.node2vec_random_walk
    return Entry(lambda starts, length, p, q: walk(theirs, starts, p, q, length), lambda w: w)


def _torch_cluster_walks(graph: fastgat.Graph) -> Entry:
    import_peer("torch_cluster")
    ptr, neighbor, _ = _compressed(*graph.edge_index, graph.num_src)

    def read(result: tuple[Tensor, Tensor]) -> Tensor:
        walks, edges = result  # at a dead end it stays put, by edge -1
        return torch.cat([walks[:, :1], walks[:, 1:].masked_fill(edges < 0, -1)], dim=1)

    # The operator itself, as PyG calls it: the Python function sorts the edges on every call.
    return Entry(partial(torch.ops.torch_cluster.random_walk, ptr, neighbor), read)


def _check_walks(
    graph: fastgat.Graph, starts: Tensor, length: int, p: float, q: float, results: dict[str, Tensor]
) -> None:
    """Walks follow edges and end only at dead ends. On an undirected graph they turn back equally often."""
    (src, dst), count = graph.edge_index, graph.num_src
    keys, is_dead_end = (src * count + dst).sort().values, src.bincount(minlength=count) == 0
    for name, walks in results.items():
        here, there = walks[:, :-1], walks[:, 1:]
        steps = (here * count + there)[there >= 0]
        if not (
            walks.shape == (len(starts), length + 1)
            and torch.equal(walks[:, 0], starts)
            and torch.equal(keys[torch.searchsorted(keys, steps).clamp(max=len(keys) - 1)], steps)
            and torch.equal(there < 0, (here < 0) | is_dead_end[here])
        ):
            raise Mismatch(f"the walks of {name} do not follow the graph's edges")
    if length > 1 and len(starts) > 1 and torch.equal(keys, (dst * count + src).sort().values):
        returns = {name: (w[:, 2:] == w[:, :-2]).double().mean(1) for name, w in results.items()}
        if p > q:  # There torch_cluster turns back more often than the exact probabilities say.
            returns.pop("torch_cluster", None)
        for name, theirs in returns.items():
            gaps = theirs - returns["fastgat"]
            if gaps.mean().abs() > _RETURN_SLACK + 5 * gaps.std() / len(gaps) ** 0.5:
                raise Mismatch(f"the share of steps back differs by {gaps.mean():.4f} for {name}")


def _prepare(graph: fastgat.Graph, makers: dict[str, Callable[[fastgat.Graph], Entry]]) -> dict[str, Entry]:
    entries = {}
    for name, make in makers.items():
        try:
            entries[name] = make(graph)
        except Skipped as reason:
            print(f"skipping {name}: {reason}", file=sys.stderr)
    return entries


def _time(title: str, runs: dict[str, Callable[[], Any]], budget: float) -> None:
    timers = {name: partial(time_once, Step(run), "cpu") for name, run in runs.items()}
    medians = {name: statistics.median(times) for name, times in interleave(timers, budget).items()}
    ours = medians.pop("fastgat")
    peers = ", ".join(f"{name} {report.milliseconds(seconds)}" for name, seconds in medians.items())
    ratio = report.times(min(medians.values()) / ours if medians else None)
    print(f"| {title} | {report.milliseconds(ours)} | {peers} | {ratio} |", flush=True)


def _neighbors(title: str, graph: fastgat.Graph, args: argparse.Namespace) -> None:
    entries = _prepare(
        graph, {"fastgat": _our_neighbors, "dgl": _dgl_neighbors, "pyg-lib": _pyg_lib_neighbors}
    )
    batches = torch.randperm(graph.num_dst).split(args.batch_size)[: args.batches]
    for name, entry in entries.items():
        for nodes in batches:
            _check_layers(name, graph, nodes, entry.read(entry.run(nodes)))

    def run_all(entry: Entry) -> None:
        for nodes in batches:
            entry.run(nodes)

    title = f"{title} | {len(batches)} batches of {args.batch_size}, fanouts {FANOUTS}"
    _time(title, {name: partial(run_all, entry) for name, entry in entries.items()}, args.budget)


def _walks(title: str, graph: fastgat.Graph, args: argparse.Namespace) -> None:
    entries = _prepare(
        graph, {"fastgat": _our_walks, "dgl": _dgl_walks, "torch_cluster": _torch_cluster_walks}
    )
    starts = torch.randint(graph.num_src, (args.walks,))
    for p, q in args.biases:
        runs = {name: partial(entry.run, starts, args.length, p, q) for name, entry in entries.items()}
        _check_walks(
            graph, starts, args.length, p, q, {name: entries[name].read(runs[name]()) for name in runs}
        )
        _time(f"{title} | {args.walks} walks of {args.length}, p={p:g}, q={q:g}", {**runs}, args.budget)


_WORKLOADS = {"neighbors": _neighbors, "walks": _walks}


def _bias(text: str) -> tuple[float, float]:
    p, _, q = text.partition(",")
    return arguments.positive_float(p), arguments.positive_float(q)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    add("--graphs", nargs="+", default=["blogcatalog", "cnr_2000"], help="names in the data folder, or paths")
    add("--batch-size", type=arguments.positive_int, default=1024)
    add("--batches", type=arguments.positive_int, default=10)
    add("--walks", type=arguments.positive_int, default=20_000)
    add("--length", type=arguments.positive_int, default=80)
    add("--biases", nargs="+", type=_bias, default=[(0.25, 4), (4, 0.25), (0.5, 2)], metavar="P,Q")
    add("--threads", type=arguments.positive_int, help="default: PyTorch's")
    add("--budget", type=arguments.non_negative_float, default=3.0, help="seconds of timing for each row")
    add("--data", default=os.environ.get("FASTGAT_DATA", "."), help="default: FASTGAT_DATA")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.threads:
        torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    print(*(f"- {line}" for line in report.machine_lines(describe("cpu"))), sep="\n")
    print("\n| graph | workload | fastgat, ms | peers, ms | over the best peer |\n|---|---|---|---|---|")
    try:
        for name in args.graphs:
            graph = fastgat.load_graph(name if Path(name).exists() else Path(args.data, f"{name}.npz")).graph
            for workload in args.workloads:
                _WORKLOADS[workload](Path(name).stem, graph, args)
    except (Mismatch, OSError, ValueError) as error:
        print(f"sampling.py: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, Mismatch) else 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
