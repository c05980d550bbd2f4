"""The models that are timed before and after `accelerate`. Get them from `as_users_code`."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.bench.case import IN_FEATURES


@functools.cache
def as_users_code() -> Any:
    """This file as a module outside fastgat. `accelerate` leaves the classes of libraries alone, ours too."""
    spec: Any = importlib.util.spec_from_file_location("fastgat_bench_models", __file__)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class NodeModel(nn.Module):
    def __init__(self, layers: list[nn.Module], rate: float) -> None:
        super().__init__()
        self.layers, self.rate = nn.ModuleList(layers), rate

    def forward(self, sample: Any) -> Tensor:
        x = sample.x
        for depth, layer in enumerate(self.layers):
            x = F.dropout(F.elu(x) if depth else x, self.rate, self.training)
            x = layer(x, sample.edge_index)
        return x[sample.rows]


class MoleculeModel(nn.Module):
    def __init__(self, layers: list[nn.Module], rate: float, width: int, classes: int) -> None:
        super().__init__()
        self.layers, self.rate, self.classify = nn.ModuleList(layers), rate, nn.Linear(width, classes)

    def forward(self, sample: Any) -> Tensor:
        x = sample.x
        for layer in self.layers:
            x = F.dropout(F.elu(layer(x, sample.edge_index, sample.edge_attr)), self.rate, self.training)
        return self.classify(x.new_zeros(len(sample.labels), x.shape[1]).index_add(0, sample.rows, x))


class TwoLayers(nn.Module):
    def __init__(self, make: Callable[[int], nn.Module], width: int, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.first, self.second, self.call = make(IN_FEATURES), make(width), call

    def forward(self, x: Tensor, graph: Any, edge_attr: Tensor | None) -> Tensor:
        x = self.call(self.first, x, graph, edge_attr).relu()
        return self.call(self.second, x, graph, edge_attr)
