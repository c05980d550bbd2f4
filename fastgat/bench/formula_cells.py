"""Measuring `propagate` on the formulas, and second derivatives through the layers."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.reference import message as reference
from fastgat.bench import memory
from fastgat.bench.agreement import compare
from fastgat.bench.case import load
from fastgat.bench.contenders.base import Skipped, import_peer
from fastgat.bench.edges import add_loops
from fastgat.bench.formulas import CHANNELS, EDGE_FEATURES, FORMULAS, HEADS, TUNED, WIDTH
from fastgat.bench.timing import interleave, time_once
from fastgat.bench.workload import Step
from fastgat.graph import Graph
from fastgat.ops.propagate import propagate

FORCES = {"force_gat": "GATConv", "force_gatv2": "GATv2Conv", "force_transformer": "TransformerConv"}
NAMES = (*FORMULAS, *TUNED, *FORCES)
PEERS = ("eager", "compiled", "dgl")


@dataclass(frozen=True)
class FormulaCell:
    """A formula on all pairs of `nodes`, or on the graph at `path`. With `first`, on its first graph."""

    name: str
    path: str | None = None
    nodes: int | None = None
    first: bool = False
    device: str = "cpu"

    def peers(self, wanted: Sequence[str]) -> list[str]:
        if self.name in FORMULAS:
            return list(wanted)
        return ["tuned" if self.name in TUNED else "stock"][: len(wanted)]


@functools.lru_cache(maxsize=1)
def edges_of(path: str | None, first: bool) -> tuple[Tensor, int]:
    """The graph's edges with a loop on every node, and its number of nodes."""
    data = load(path)
    edge_index, count = data.graph.edge_index, data.graph.num_dst
    if first and data.batch is not None:
        count = int((data.batch == 0).sum())
        edge_index = edge_index[:, edge_index[0] < count]
    return add_loops(edge_index, count), count


def steps_of(cell: FormulaCell, names: Sequence[str]) -> tuple[dict[str, Step], int]:
    """Each contender's forward and backward pass on the same inputs, and the bytes of their gradients."""
    torch.manual_seed(0)
    edge_index, count = (None, cell.nodes) if cell.nodes else edges_of(cell.path, cell.first)
    edge_index = edge_index if edge_index is None else edge_index.to(cell.device)
    if cell.name in FORCES:
        return _force_steps(cell, names, edge_index, count), 0
    formula = (FORMULAS | TUNED)[cell.name]
    inputs = formula.inputs(
        count, count**2 if edge_index is None else edge_index.shape[1], device=cell.device
    )
    graph = None if edge_index is None else Graph.from_edge_index(edge_index, count)
    upstream = torch.randn(count, CHANNELS, device=cell.device)

    def step(name: str) -> Step:
        forward = _forward(name, cell, formula.message, graph, count, inputs)

        def run() -> dict[str, Tensor]:
            out = forward()
            grads = torch.autograd.grad(out, list(inputs.values()), upstream.view(out.shape))
            return {"output": out, **dict(zip(inputs, grads, strict=True))}

        return Step(run)

    steps = {}
    for name in names:
        with contextlib.suppress(Skipped):
            steps[name] = step(name)
    return steps, sum(tensor.nbytes for tensor in inputs.values())


@contextlib.contextmanager
def without_matching() -> Iterator[None]:
    """A message that the tuned kernels could compute runs on the general engine."""
    from fastgat.program import message

    before, message.MATCHES = message.MATCHES, False
    try:
        yield
    finally:
        message.MATCHES = before


def _forward(
    name: str, cell: FormulaCell, message: Any, graph: Graph | None, count: int, inputs: dict[str, Any]
) -> Callable[[], Tensor]:
    fused = functools.partial(propagate, message, graph, **inputs)
    if name in ("fastgat", "tuned"):
        return without_matching()(fused) if name == "fastgat" and cell.name in TUNED else fused
    pairs = (
        torch.ones(count, count, device=cell.device).nonzero().t().flip(0)
        if graph is None
        else graph.edge_index
    )
    src, dst = pairs.contiguous()
    if name == "dgl":
        from fastgat.bench.formulas_dgl import on_dgl

        return on_dgl(cell.name, src, dst, count, inputs)
    parameters = message.__code__.co_varnames[: message.__code__.co_argcount]
    rows = {p: inputs[p.rpartition("_")[0]] for p in parameters if p not in inputs}
    shared = {p: inputs[p] for p in parameters if p in inputs}

    def eager() -> Tensor:
        return reference.propagate(message, src, dst, count, rows, shared, "sum")

    if name == "compiled":
        # A code object of its own keeps each cell from the limit on recompilations.
        eager.__code__ = eager.__code__.replace()
        return torch.compile(eager, fullgraph=True, dynamic=True)
    return eager


def _force_steps(cell: FormulaCell, names: Sequence[str], edge_index: Any, count: int) -> dict[str, Step]:
    """The loss holds the gradient of an energy by the edge features, as a force field's does."""
    stock = import_peer("torch_geometric.nn")
    from fastgat.compat import pyg

    x = torch.randn(count, CHANNELS, device=cell.device)
    attr = torch.randn(edge_index.shape[1], EDGE_FEATURES, device=cell.device, requires_grad=True)

    def step(library: Any) -> Step:
        layer = getattr(library, FORCES[cell.name])(CHANNELS, WIDTH, HEADS, edge_dim=EDGE_FEATURES).to(
            cell.device
        )
        weights = dict(sorted(layer.named_parameters()))
        torch.manual_seed(1)
        for weight in weights.values():
            torch.nn.init.normal_(weight, std=0.1)

        def run() -> dict[str, Tensor]:
            energy = layer(x, edge_index, attr).square().sum()
            (force,) = torch.autograd.grad(energy, attr, create_graph=True)
            grads = torch.autograd.grad(force.square().sum() + energy, list(weights.values()))
            return {"output": force.detach(), **dict(zip(weights, grads, strict=True))}

        return Step(run)

    return {name: step(pyg if name == "fastgat" else stock) for name in names}


def seconds(cell: FormulaCell, peers: Sequence[str], budget: float) -> dict[str, float]:
    """The median time of fastgat and of each peer that is installed, once they agree."""
    steps, _ = steps_of(cell, ["fastgat", *peers])
    own = steps["fastgat"].once()
    for name in list(steps)[1:]:
        compare(own, steps[name].once(), "float32", f"fastgat and {name}")
    del own
    timers = {name: functools.partial(time_once, step, cell.device) for name, step in steps.items()}
    return {name: median(samples) for name, samples in interleave(timers, budget).items()}


def peak(cell: FormulaCell, name: str) -> int:
    """Bytes above the inputs and their gradients, in a fresh process unless on a GPU."""
    if cell.device != "cpu":
        return _peak(cell, name, torch.get_num_threads())
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", __name__])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_peak, cell, name, torch.get_num_threads()).result()


def _peak(cell: FormulaCell, name: str, threads: int) -> int:
    torch.set_num_threads(threads)
    steps, gradients = steps_of(cell, [name])
    return max(memory.peak_bytes(steps[name], cell.device) - gradients, 0)
