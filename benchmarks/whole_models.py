"""Stock against accelerated: DGL's layers with a drop-in, and whole training steps on batches of molecules.

It reads pubmed, amazon_photo and molbace from the folder that FASTGAT_DATA names.

examples:
  python benchmarks/whole_models.py
  python benchmarks/whole_models.py --parts scores --epochs 20
"""

import argparse
import copy
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

import fastgat

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for benchmarks.harness

from benchmarks.harness import tables
from fastgat.bench import machine, memory, report, timing
from fastgat.bench.workload import Results, Step

CHANNELS, HEADS, BATCH_SIZE = 64, 4, 128
# For each of DGL's layers, its arguments and the width of its edge features.
DGL_LAYERS = {
    "EGATConv": ((CHANNELS, 16, CHANNELS // HEADS, CHANNELS // HEADS, HEADS), 16),
    "EdgeGATConv": ((CHANNELS, 16, CHANNELS // HEADS, HEADS), 16),
    "AGNNConv": ((), 0),
    "GatedGCNConv": ((CHANNELS, CHANNELS, CHANNELS), CHANNELS),
}


class GPS(nn.Module):
    """GraphGPS as in PyG's example, without positional encodings."""

    def __init__(self, conv: Callable[[], nn.Module], layers: int) -> None:
        super().__init__()
        self.atoms, self.bonds = nn.Linear(9, CHANNELS), nn.Linear(3, CHANNELS)
        self.layers = nn.ModuleList(
            pyg.GPSConv(CHANNELS, conv(), HEADS, attn_kwargs={"dropout": 0.5}) for _ in range(layers)
        )
        self.head = nn.Linear(CHANNELS, 1)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        x, edge_attr = self.atoms(x), self.bonds(edge_attr)
        for layer in self.layers:
            x = layer(x, edge_index, batch, edge_attr=edge_attr)
        return self.head(pyg.global_mean_pool(x, batch))


def gine() -> nn.Module:
    return pyg.GINEConv(
        nn.Sequential(nn.Linear(CHANNELS, CHANNELS), nn.ReLU(), nn.Linear(CHANNELS, CHANNELS))
    )


def gatv2() -> nn.Module:
    return pyg.GATv2Conv(CHANNELS, CHANNELS // HEADS, HEADS, edge_dim=CHANNELS)


# Each takes the number of layers.
MODELS: dict[str, Callable[[int], nn.Module]] = {
    "GPS, GINEConv": partial(GPS, gine),
    "GPS, GATv2Conv": partial(GPS, gatv2),
    "AttentiveFP": lambda layers: pyg.AttentiveFP(9, CHANNELS, 1, 3, layers, num_timesteps=2, dropout=0.2),
}


def molecules(folder: Path) -> list[Data]:
    """In one fixed random order, with standardised features."""
    arrays = np.load(folder / "molbace.npz")
    x, attr, y = (torch.from_numpy(arrays[name]).float() for name in ("x", "edge_attr", "y"))
    edges, batch = (torch.from_numpy(arrays[name]).long() for name in ("edge_index", "batch"))
    x, found = (x - x.mean(0)) / x.std(0).clamp(min=1e-6), []
    order, sizes = batch[edges[0]].argsort(stable=True), batch.bincount()
    own_edges = order.split(batch[edges[0]].bincount(minlength=len(y)).tolist())
    for rows, first, own, label in zip(
        x.split(sizes.tolist()), sizes.cumsum(0) - sizes, own_edges, y, strict=True
    ):
        found.append(Data(rows, edges[:, own] - first, attr[own], label.view(1, 1)))
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


def batches(graphs: list[Data]) -> list[Batch]:
    return [Batch.from_data_list(graphs[at : at + BATCH_SIZE]) for at in range(0, len(graphs), BATCH_SIZE)]


def logits(model: nn.Module, batch: Batch) -> Tensor:
    return model(batch.x, batch.edge_index, batch.edge_attr, batch.batch)


def training_step(model: nn.Module, stream: Iterator[Batch]) -> Step:
    """Each step sorts its batch's edges anew, as in a shuffled epoch."""
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)

    def run() -> Results:
        fastgat.graph.cache.clear()
        batch = next(stream)
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(logits(model, batch), batch.y).backward()
        optimiser.step()
        return {}

    return Step(run)


def twins(model: nn.Module) -> dict[str, nn.Module]:
    return {"stock": model, "accelerated": fastgat.accelerate(copy.deepcopy(model), verbose=False)}


def assert_agree(found: Any, expected: Any) -> None:
    """Relative to each tensor's norm, since a ReLU's gradient flips where its input rounds across 0."""
    for ours, stock in zip(found, expected, strict=True):
        if not (ours - stock).norm() <= 2e-3 * stock.norm():
            raise AssertionError("the accelerated model and the stock one disagree")


def timed(steps: dict[str, Step], budget: float) -> list[str]:
    timers = {name: partial(timing.time_once, step, "cpu") for name, step in steps.items()}
    stock, ours = (median(samples) for samples in timing.interleave(timers, budget).values())
    return [report.milliseconds(stock), report.milliseconds(ours), report.times(stock / ours)]


def layer_step(layer: nn.Module, graph: Any, inputs: list[Tensor]) -> Step:
    upstream: list[Tensor] = []

    def run() -> Results:
        out = layer(graph, *inputs)
        outs = out if isinstance(out, tuple) else (out,)
        if not upstream:
            upstream.extend(torch.randn(t.shape, generator=torch.Generator().manual_seed(1)) for t in outs)
        grads = torch.autograd.grad(outs, [*inputs, *layer.parameters()], upstream)
        return {str(at): tensor for at, tensor in enumerate((*outs, *grads[: len(inputs)]))}

    return Step(run)


def dgl_rows(folder: Path, arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Forward and backward, with gradients into and out of the edges' features."""
    # DGL's graphbolt is built for older releases of torch, and its layers do not need it.
    sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
    import dgl

    yield ["DGL layer", "graph", "stock (ms)", "accelerated (ms)", "gain"]
    for name in arguments.graphs:
        edges = (
            molecules(folder)[0].edge_index
            if name == "molecule"
            else np.load(folder / f"{name}.npz")["edge_index"]
        )
        graph = dgl.add_self_loop(dgl.graph(tuple(torch.as_tensor(edges).long())))
        for kind, (options, width) in DGL_LAYERS.items():
            shapes = [(graph.num_nodes(), CHANNELS)] + [(graph.num_edges(), width)] * bool(width)
            inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
            layers = twins(getattr(dgl.nn, kind)(*options))
            steps = {side: layer_step(layer, graph, inputs) for side, layer in layers.items()}
            assert_agree(steps["accelerated"].once().values(), steps["stock"].once().values())
            yield [kind, name, *timed(steps, arguments.budget / 4)]


def step_rows(folder: Path, arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Forward, backward and Adam. Memory comes last, since measuring it slows the allocator for good."""
    data, rows = batches(molecules(folder)[: 4 * BATCH_SIZE]), []
    for name, build in MODELS.items():
        models = twins(build(arguments.layers))
        with torch.no_grad():
            assert_agree(*[[logits(model.eval(), data[0])] for model in reversed(models.values())])
        steps = {side: training_step(model.train(), itertools.cycle(data)) for side, model in models.items()}
        for _ in data:
            steps["accelerated"].run()
        steps["stock"].run()
        rows.append(([name, *timed(steps, arguments.budget)], models))
    yield [
        "training step",
        "stock (ms)",
        "accelerated (ms)",
        "gain",
        "stock (MiB)",
        "accelerated (MiB)",
        "share",
    ]
    for row, models in rows:
        stock, ours = (
            memory.peak_bytes(training_step(m, itertools.repeat(data[0])), "cpu") for m in models.values()
        )
        yield [*row, f"{stock / 2**20:.0f}", f"{ours / 2**20:.0f}", f"{ours / stock:.2f}"]


def test_score(model: nn.Module, graphs: list[Data], seed: int, epochs: int) -> float:
    """The area under the ROC curve on a fifth of the molecules, after training on the others."""
    tests, train = batches(graphs[: len(graphs) // 5]), graphs[len(graphs) // 5 :]
    random = np.random.default_rng(seed)
    stream = [
        batch for _ in range(epochs) for batch in batches([train[i] for i in random.permutation(len(train))])
    ]
    step = training_step(model, iter(stream))
    for _ in stream:
        step.run()
    with torch.no_grad():
        scores = torch.cat([logits(model.eval(), batch) for batch in tests])
    is_active = torch.cat([batch.y for batch in tests]) > 0
    return float(((scores[is_active][:, None] - scores[~is_active]).sign().mean() + 1) / 2)


def score_rows(folder: Path, arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Both sides of a seed have the same initial weights and batches, and draw other dropout masks."""
    graphs = molecules(folder)
    yield ["test ROC-AUC", "", "mean", "deviation", "seeds 0 to 4"]
    for name, build in MODELS.items():
        scores: dict[str, list[float]] = {}
        for seed in range(5):
            torch.manual_seed(seed)
            for side, model in twins(build(arguments.layers)).items():
                scores.setdefault(side, []).append(test_score(model, graphs, seed, arguments.epochs))
        for side, own in scores.items():
            yield [name, side, f"{mean(own):.3f}", f"{stdev(own):.3f}", " ".join(f"{s:.3f}" for s in own)]


PARTS = {"dgl": dgl_rows, "scores": score_rows, "steps": step_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=["dgl", "steps"], help="scores trains five seeds"
    )
    parser.add_argument("--graphs", nargs="+", default=["molecule", "pubmed", "amazon_photo"], help="for DGL")
    parser.add_argument("--layers", type=int, default=3, help="of each whole model")
    parser.add_argument("--epochs", type=int, default=10, help="for the scores")
    parser.add_argument("--budget", type=float, default=4.0, help="seconds of timing for each whole model")
    arguments = parser.parse_args()
    if not (folder := os.environ.get("FASTGAT_DATA")):
        parser.error("set FASTGAT_DATA to the folder of the graphs")
    torch.manual_seed(0)
    print(*report.machine_lines(machine.describe("cpu")), sep="\n")
    for part, rows in PARTS.items():
        if part in arguments.parts:
            print("", tables.layout(list(rows(Path(folder), arguments))), sep="\n", flush=True)


if __name__ == "__main__":
    main()
