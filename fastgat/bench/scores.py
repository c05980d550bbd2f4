"""The scores that can be measured: fastgat's operator and layer for each, and the tensors that they take.

A shape is written as letters, which `Case.shape` turns into sizes: N nodes, E edges, H heads of D channels,
W = H·D, I input features and F edge features. Each peer keeps a table of its own code under the same names.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from fastgat.graph import Graph
from fastgat.nn import GraphAttention, GraphAttentionV2, GraphTransformer
from fastgat.nn.base import AttentionLayer
from fastgat.ops import dot_attention, gat_attention, gatv2_attention

NEGATIVE_SLOPE = 0.2


@dataclass(frozen=True, kw_only=True)
class Score:
    title: str
    operator: Callable[..., Tensor]
    inputs: Mapping[str, str]  # the operator's positional tensors
    edge_terms: Mapping[str, str]  # those that a case with edge terms adds, by keyword
    layer: type[AttentionLayer]
    weights: Mapping[str, str]
    edge_weights: Mapping[str, str]  # those that a layer with edge features adds
    edge_dim: int


def _dot(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph | None,
    *,
    dropout: float,
    edge_attr: Tensor | None = None,
    edge_matrix: Tensor | None = None,
) -> Tensor:
    """One matrix takes the edge features to keys and values alike, since PyG and cuDNN cannot have two."""
    matrix = None if edge_matrix is None else edge_matrix.view(*value.shape[-2:], -1)
    return dot_attention(
        query, key, value, graph, dropout=dropout, edge_attr=edge_attr, edge_key=matrix, edge_value=matrix
    )


_BIAS_AND_WEIGHT = {"edge_bias": "EH", "edge_weight": "EH"}

SCORES = {
    "gat": Score(
        title="GAT",
        operator=partial(gat_attention, negative_slope=NEGATIVE_SLOPE),
        inputs={"value": "NHD", "score_src": "NH", "score_dst": "NH"},
        edge_terms=_BIAS_AND_WEIGHT,
        layer=GraphAttention,
        weights={"src": "WI", "att_src": "HD", "att_dst": "HD"},
        edge_weights={"edge": "WF", "att_edge": "HD"},
        edge_dim=8,
    ),
    "gatv2": Score(
        title="GATv2",
        operator=partial(gatv2_attention, negative_slope=NEGATIVE_SLOPE),
        inputs={"x_src": "NHD", "x_dst": "NHD", "att": "HD"},
        edge_terms=_BIAS_AND_WEIGHT,
        layer=GraphAttentionV2,
        weights={"src": "WI", "dst": "WI", "att": "HD"},
        edge_weights={"edge": "WF"},
        edge_dim=8,
    ),
    "dot": Score(
        title="Dot-product",
        operator=_dot,
        inputs={"query": "NHD", "key": "NHD", "value": "NHD"},
        edge_terms={"edge_attr": "EF", "edge_matrix": "WF"},
        layer=GraphTransformer,
        weights={"dst": "WI", "key": "WI", "src": "WI"},
        edge_weights={"edge": "WF"},
        edge_dim=16,
    ),
}
