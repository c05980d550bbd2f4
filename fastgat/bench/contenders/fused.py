"""fastgat as a contender."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from fastgat import Graph, gat_attention, gatv2_attention
from fastgat.bench.case import EDGE_DIM, IN_FEATURES, NEGATIVE_SLOPE, WORKLOADS, Case
from fastgat.bench.contenders.base import Contender, Layer, Role, load_weights
from fastgat.bench.contenders.dgl import DGL
from fastgat.bench.contenders.pyg import PyG
from fastgat.compat import pygat
from fastgat.nn import GraphAttention, GraphAttentionV2

_PARAMETERS = {
    "src": "weight",
    "dst": "weight_dst",
    "edge": "weight_edge",
    "att": "att",
    "att_edge": "att_edge",
}
# A drop-in is built and called by the same code as the layer that it replaces.
_DROP_INS = {"pyg": PyG(compiled=False, module="fastgat.compat.pyg"), "dgl": DGL("fastgat.compat.dgl")}


class Fused(Contender):
    name = "fastgat"
    role: Role = "ours"
    workloads = WORKLOADS

    def dropout(self, case: Case) -> float:
        return case.dropout

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        attention: Callable[..., Tensor] = gat_attention if case.score == "gat" else gatv2_attention
        graph = Graph.from_edge_index(edge_index, case.num_nodes)
        return partial(attention, graph=graph, negative_slope=NEGATIVE_SLOPE, dropout=self.dropout(case))

    def dense_operator(self, case: Case) -> Callable[..., Tensor]:
        attention: Callable[..., Tensor] = gat_attention if case.score == "gat" else gatv2_attention
        attention = partial(attention, negative_slope=NEGATIVE_SLOPE, dropout=self.dropout(case))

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
        module = (GraphAttention if case.score == "gat" else GraphAttentionV2)(
            IN_FEATURES,
            case.dim,
            case.heads,
            negative_slope=NEGATIVE_SLOPE,
            dropout=self.dropout(case),
            edge_dim=EDGE_DIM if case.edge_terms else None,
        )
        if case.score == "gat":
            weights = dict(weights)
            weights["att"] = torch.stack([weights.pop("att_src"), weights.pop("att_dst")])
        return Layer(
            lambda x, graph, edge_attr=None: module(x, graph, edge_attr=edge_attr),
            load_weights(module, case, weights, _PARAMETERS),
            lambda edge_index, edge_attr: (edge_index, edge_attr),
        )

    def model(self, case: Case, features: int, classes: int) -> nn.Module:
        return pygat.GAT(features, case.dim, classes, self.dropout(case), NEGATIVE_SLOPE, case.heads)


class FusedWithoutDropout(Fused):
    """Timed beside `Fused` in a case with dropout, this shows what the dropout costs."""

    name = "no-dropout"
    role = "yardstick"

    def dropout(self, case: Case) -> float:
        return 0.0
