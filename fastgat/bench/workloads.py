"""The workloads on a graph file, and the choice among all workloads.

In `layer`, fastgat and eager PyG get the file's `edge_index` on every call, so fastgat's cache look-up and
PyG's adding of loops count. `cold` renumbers the nodes before each call, so that no cache helps and
everyone's work from the edge list onwards counts. In `batches`, a batch is put together before the clock
starts. `projected` exists because cuDNN cannot be handed scores.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import BATCH_SIZE, IN_FEATURES, Case
from fastgat.bench.contenders import CONTENDERS, OURS
from fastgat.bench.contenders.base import Contender
from fastgat.bench.dense_workloads import DenseLayer, DenseOperator
from fastgat.bench.edges import add_loops, adjacency, pick_graphs, sort_by_target
from fastgat.bench.step_workloads import Citations, Deep, Molecules
from fastgat.bench.workload import Results, Step, Workload
from fastgat.graph import cache


class _OnGraph(Workload):
    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        self.edge_index = case.data.graph.edge_index.to(case.device, torch.int64).contiguous()


class Operator(_OnGraph):
    """Attention from values and scores on a prepared graph: forward + backward, or forward alone."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        nodes, heads, dim = case.num_nodes, case.heads, case.dim
        self.edge_index = sort_by_target(add_loops(self.edge_index, nodes), nodes)
        self.tensors, self.edge_terms = self._operator_inputs(), self._edge_terms()
        self.upstream = self._random(nodes, heads, dim)

    def _attention(self, contender: Contender) -> Callable[..., Tensor]:
        return contender.operator(self.case, self.edge_index)

    def _step(self, contender: Contender) -> Step:
        attend = self._attention(contender)
        tensors, edge_terms, upstream = tuple(self.tensors.values()), self.edge_terms, self.upstream

        @torch.no_grad()
        def forward() -> Results:
            return {"output": attend(*tensors, **edge_terms)}

        if self.case.workload == "forward":
            return Step(forward)

        names = ["output", *(f"gradient of {name}" for name in (*self.tensors, *edge_terms))]
        leaves = [tensor.requires_grad_() for tensor in (*tensors, *edge_terms.values())]

        def forward_backward() -> Results:
            out = attend(*tensors, **edge_terms)
            return dict(zip(names, (out, *torch.autograd.grad(out, leaves, upstream)), strict=True))

        return Step(forward_backward)


class Projected(Operator):
    """GAT's operator with the making of its scores, for a peer that cannot be handed scores."""

    def _operator_inputs(self) -> dict[str, Tensor]:
        heads, dim = self.case.heads, self.case.dim
        return {
            "value": self._random(self.case.num_nodes, heads, dim),
            "att": self._random(2, heads, dim, scale=dim**-0.5),
        }

    def _attention(self, contender: Contender) -> Callable[..., Tensor]:
        return contender.projected_operator(self.case, self.edge_index)


class Layer(_OnGraph):
    """A hidden layer's forward + backward, on one graph or (cold) on a new one each call."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        self.weights = self._layer_weights()
        self.x = self._random(case.num_nodes, IN_FEATURES).requires_grad_()
        self.edge_attr = self._random(self.edge_index.shape[1], case.edge_dim) if case.edge_dim else None
        self.upstream = self._random(case.num_nodes, case.heads * case.dim)

    def _step(self, contender: Contender) -> Step:
        layer = contender.layer(self.case, self.weights)

        def run(graph: tuple[Any, ...]) -> Results:
            return _differentiate(layer, self.x, graph, self.upstream)

        if self.case.workload == "layer":
            graph = layer.prepare(self.edge_index, self.edge_attr)
            return Step(lambda: run(graph))

        shifts = itertools.cycle(range(self.case.num_nodes))
        edge_index = self.edge_index

        def renumber() -> None:
            # The same amount of work, but edges that no cache holds, whether by address or by content.
            nonlocal edge_index
            shift = next(shifts)
            if shift == 0:
                cache.clear()
            edge_index = (self.edge_index + shift) % self.case.num_nodes

        return Step(lambda: run(layer.prepare(edge_index, self.edge_attr)), renumber)


class Batches(Layer):
    """The same layer on a collection of small graphs, of which each call gets a new random batch."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        if case.data.batch is None:
            raise ValueError(
                f"workload 'batches' needs a collection of graphs: {case.data.name} is one graph"
            )
        self.owner = case.data.batch.to(case.device)

    def _step(self, contender: Contender) -> Step:
        layer = contender.layer(self.case, self.weights)
        generator = torch.Generator().manual_seed(0)
        batch: list[Any] = []

        def collate() -> None:
            nodes, edges, edge_index = pick_graphs(self.owner, self.edge_index, BATCH_SIZE, generator)
            batch[:] = (
                self.x.detach()[nodes].requires_grad_(),
                edge_index,
                None if self.edge_attr is None else self.edge_attr[edges],
                self.upstream[nodes],
            )

        def run() -> Results:
            x, edge_index, edge_attr, upstream = batch
            return _differentiate(layer, x, layer.prepare(edge_index, edge_attr), upstream)

        return Step(run, collate)


def _differentiate(layer: Any, x: Tensor, graph: tuple[Any, ...], upstream: Tensor) -> Results:
    out = layer.call(x, *graph)
    return {"output": out, "gradient of x": torch.autograd.grad(out, [x, *layer.parameters], upstream)[0]}


class Train(_OnGraph):
    """One step of pyGAT's training loop, with dense features and a dense adjacency."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        data = case.data
        self.nodes, self.labels = (t.to(case.device, torch.int64) for t in self._labelled_nodes())
        assert data.x is not None and data.y is not None
        self._require(
            case.num_nodes * (case.num_nodes + data.x.shape[1]), "the dense x and adj of this graph"
        )
        self.x = F.normalize(data.x.to_dense().float(), p=1).to(case.device, case.torch_dtype)
        self.adj = adjacency(self.edge_index, case.num_nodes, case.torch_dtype)
        self.sizes = self.x.shape[1], int(data.y.max()) + 1
        shapes = CONTENDERS[OURS].model(case, *self.sizes).state_dict()
        self.weights = {
            name: self._random(*w.shape, scale=(4 / sum(w.shape)) ** 0.5) for name, w in shapes.items()
        }

    def _step(self, contender: Contender) -> Step:
        model = contender.model(self.case, *self.sizes).to(self.case.device, self.case.torch_dtype)
        model.load_state_dict(self.weights)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
        parameters = {f"gradient of {name}": parameter for name, parameter in model.named_parameters()}

        def run() -> Results:
            out = model(self.x, self.adj)
            F.nll_loss(out[self.nodes], self.labels).backward()
            optimizer.step()
            gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
            optimizer.zero_grad()
            return {"output": out, **gradients}

        return Step(run)


_KINDS = {
    "operator": Operator,
    "forward": Operator,
    "projected": Projected,
    "layer": Layer,
    "cold": Layer,
    "batches": Batches,
    "train": Train,
    "dense": DenseOperator,
    "dense-layer": DenseLayer,
    "citations": Citations,
    "deep": Deep,
    "molecules": Molecules,
}


def make_workload(case: Case, *, precision: torch.dtype | None = None) -> Workload:
    """The case's inputs. With `precision`, the random ones have the values that they have in that dtype."""
    return _KINDS[case.workload](case, precision or case.torch_dtype)
