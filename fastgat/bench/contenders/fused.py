"""fastgat as a contender."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastgat import Graph, accelerate
from fastgat.bench.case import IN_FEATURES, STEPS, WORKLOADS, Case
from fastgat.bench.contenders.base import Contender, Layer, Role, load_weights
from fastgat.bench.contenders.dgl import DGL
from fastgat.bench.contenders.pyg import PyG
from fastgat.bench.scores import NEGATIVE_SLOPE
from fastgat.compat import pygat

_PARAMETERS = {
    "src": "weight",
    "dst": "weight_dst",
    "key": "weight_key",
    "edge": "weight_edge",
    "att": "att",
    "att_edge": "att_edge",
}
# A drop-in is built and called by the same code as the layer that it replaces.
_DROP_INS = {"pyg": PyG(compiled=False, module="fastgat.compat.pyg"), "dgl": DGL("fastgat.compat.dgl")}


class Fused(Contender):
    name = "fastgat"
    role: Role = "ours"
    workloads: tuple[str, ...] = WORKLOADS

    def dropout(self, case: Case) -> float:
        return case.dropout

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        graph = Graph.from_edge_index(edge_index, case.num_nodes)
        return partial(case.spec.operator, graph=graph, dropout=self.dropout(case))

    def dense_operator(self, case: Case) -> Callable[..., Tensor]:
        attention = partial(case.spec.operator, dropout=self.dropout(case))

        def attend(
            first: Tensor, second: Tensor, third: Tensor, mask: Tensor | None, **terms: Tensor
        ) -> Tensor:
            return attention(
                first, second, third, None if mask is None else Graph.from_adjacency(mask), **terms
            )

        return attend

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        if case.drop_in:
            return _DROP_INS[case.drop_in].layer(replace(case, dropout=self.dropout(case)), weights)
        module = case.spec.layer(
            IN_FEATURES,
            case.dim,
            case.heads,
            negative_slope=NEGATIVE_SLOPE,
            dropout=self.dropout(case),
            edge_dim=case.edge_dim,
        )
        if "att_src" in weights:  # GraphAttention keeps both vectors in one parameter.
            weights = dict(weights)
            weights["att"] = torch.stack([weights.pop("att_src"), weights.pop("att_dst")])
        return Layer(
            lambda x, graph, edge_attr=None: module(x, graph, edge_attr=edge_attr),
            load_weights(module, case, weights, _PARAMETERS),
            lambda edge_index, edge_attr: (edge_index, edge_attr),
        )

    def model(self, case: Case, features: int, classes: int) -> nn.Module:
        return pygat.GAT(features, case.dim, classes, self.dropout(case), NEGATIVE_SLOPE, case.heads)

    def stock_model(
        self, case: Case, build: Callable[..., nn.Module]
    ) -> tuple[nn.Module, Callable[..., Any]]:
        model, prepare = PyG(compiled=False).stock_model(case, build)
        return accelerate(model, verbose=False), prepare


class FusedWithoutDropout(Fused):
    """Timed beside `Fused` in a case with dropout, this shows what the dropout costs."""

    name = "no-dropout"
    role = "yardstick"
    workloads = tuple(name for name in WORKLOADS if name not in STEPS)

    def dropout(self, case: Case) -> float:
        return 0.0
