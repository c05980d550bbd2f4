"""Whole training steps of models that are written with PyG's stock layers: forward, loss, backward and Adam.

fastgat's contender is the same model after `accelerate`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.bench.case import DEEP_FEATURES, MOLECULES_IN_BATCH, Case
from fastgat.bench.contenders.base import Contender
from fastgat.bench.edges import pick_graphs
from fastgat.bench.models import as_users_code
from fastgat.bench.workload import Results, Step, Workload

# A layer from its inputs, the width of a head, the heads, and any further options.
Conv = Callable[..., nn.Module]


class Sample(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor | None
    rows: Tensor  # the nodes that have labels, or each atom's molecule
    labels: Tensor


class _WholeStep(Workload):
    def model(self, conv: Conv) -> nn.Module:
        raise NotImplementedError

    def _samples(self, prepare: Callable[[Sample], Sample]) -> Callable[[], Sample]:
        """A function that gives each step's sample. It is not timed."""
        raise NotImplementedError

    def _step(self, contender: Contender) -> Step:
        case = self.case
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model, prepare = contender.stock_model(case, self.model)
        model.to(self._precision).to(case.device, case.torch_dtype)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
        parameters = {f"gradient of parameter {i}": p for i, p in enumerate(model.parameters())}

        def with_edges(sample: Sample) -> Sample:
            edge_index, edge_attr = prepare(sample.edge_index, sample.edge_attr, len(sample.x))
            return sample._replace(edge_index=edge_index, edge_attr=edge_attr)

        draw, current = self._samples(with_edges), dict[str, Any]()

        def run() -> Results:
            optimizer.zero_grad()
            out = model(current["sample"])
            F.cross_entropy(out, current["sample"].labels).backward()
            optimizer.step()
            return {"output": out, **{name: p.grad for name, p in parameters.items() if p.grad is not None}}

        return Step(run, lambda: current.update(sample=draw()))

    def _placed(self, *tensors: Tensor | None) -> Sample:
        """Floats in the case's dtype, and whole numbers in int64, as PyG's datasets have them."""
        device, dtype = self.case.device, self.case.torch_dtype
        return Sample._make(
            t if t is None else t.to(device, dtype if t.is_floating_point() else torch.int64) for t in tensors
        )


class Citations(_WholeStep):
    """The GAT paper's two layers, on a graph's own features as a dense matrix."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        nodes, labels = self._labelled_nodes()
        self._require(3 * case.num_nodes * case.data.x.shape[1], "the dense x of this graph")  # type: ignore[union-attr]
        x = F.normalize(case.data.x.to_dense().float(), p=1)  # type: ignore[union-attr]
        self.sample = self._placed(x, case.data.graph.edge_index, None, nodes, labels)

    def model(self, conv: Conv) -> nn.Module:
        case, (x, *_, labels) = self.case, self.sample
        layers = [
            conv(x.shape[1], case.dim, case.heads),
            conv(case.heads * case.dim, int(labels.max()) + 1, 1),
        ]
        return as_users_code().NodeModel(layers, case.dropout)

    def _samples(self, prepare: Callable[[Sample], Sample]) -> Callable[[], Sample]:
        sample = prepare(self.sample)
        return lambda: sample


class Deep(Citations):
    """Three layers from random features. The last averages its heads, and so has a class for each channel."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        _WholeStep.__init__(self, case, precision)
        nodes = torch.arange(case.num_nodes)
        labels = torch.randint(case.dim, nodes.shape, generator=self._generator)
        x = self._random(case.num_nodes, DEEP_FEATURES)
        self.sample = self._placed(x, case.data.graph.edge_index, None, nodes, labels)

    def model(self, conv: Conv) -> nn.Module:
        heads, dim = self.case.heads, self.case.dim
        widths = (DEEP_FEATURES, heads * dim, heads * dim)
        layers = [conv(width, dim, heads, concat=depth < 2) for depth, width in enumerate(widths)]
        return as_users_code().NodeModel(layers, self.case.dropout)


class Molecules(_WholeStep):
    """Three layers with edge features and a sum over atoms, on a new batch of small graphs each step."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        data = case.data
        if data.batch is None or data.x is None or data.edge_attr is None or data.y is None:
            raise ValueError(
                "workload 'molecules' needs a collection of graphs, with labels and with features of nodes "
                f"and edges: {data.name} lacks them"
            )
        x, attr = (F.normalize(t.to_dense().float().reshape(len(t), -1)) for t in (data.x, data.edge_attr))
        labels = data.y.reshape(len(data.y), -1)[:, 0].unique(return_inverse=True)[1]
        self.all = self._placed(x, data.graph.edge_index, attr, data.batch, labels)

    def model(self, conv: Conv) -> nn.Module:
        (x, _, attr, _, labels), heads, dim = self.all, self.case.heads, self.case.dim
        assert attr is not None
        widths = (x.shape[1], heads * dim, heads * dim)
        layers = [conv(width, dim, heads, edge_dim=attr.shape[1]) for width in widths]
        return as_users_code().MoleculeModel(layers, self.case.dropout, heads * dim, int(labels.max()) + 1)

    def _samples(self, prepare: Callable[[Sample], Sample]) -> Callable[[], Sample]:
        (x, edge_index, attr, owner, labels), generator = self.all, torch.Generator().manual_seed(0)
        assert attr is not None

        def collate() -> Sample:
            nodes, edges, index = pick_graphs(owner, edge_index, MOLECULES_IN_BATCH, generator)
            chosen, rows = owner[nodes].unique(return_inverse=True)
            return prepare(Sample(x[nodes], index, attr[edges], rows, labels[chosen]))

        return collate
