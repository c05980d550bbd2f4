"""Multi-head graph attention layers: GAT, GATv2 and the graph transformer."""

import math
from typing import Any

from torch import nn

from fastgat.backends.layer import ABSENT
from fastgat.backends.scores import ADDITIVE, DOT, GATV2
from fastgat.nn.base import AttentionLayer, glorot, new_parameter
from fastgat.nn.projection import both_rows


class GraphAttention(AttentionLayer):
    """The layer of *Graph Attention Networks* (arXiv 1710.10903). For each head:

        e_ij  = LeakyReLU(a_dst · W x_i + a_src · W x_j + a_edge · W_edge edge_attr_ij) + edge_bias_ij
        out_i = Σ_j dropout(softmax_j e_ij) W x_j

    Args:
        in_features: width of `x`. A pair `(source, target)` gives the targets a `W` of their own.
        out_features: width of one head.
        heads: number of heads.
        concat: concatenate the heads; otherwise average them.
        negative_slope: of the LeakyReLU.
        dropout: on the attention weights, in training.
        self_loops: replace the graph's loops with one on every node. With a pair `(x_src, x_dst)`, "auto"
            does so only if the targets are the first sources: `x_dst` is `x_src[..., :n, :]`, or the graph
            has `targets_are_sources`, as a loader's block has. Otherwise it leaves the edges as they are.
        edge_dim: width of `edge_attr`.
        bias: add a learned bias to the output.
        residual: add the targets' input to the output, through a linear map if the widths differ.
        value_dropout: on the `W x_j` that are summed, in training. The scores see them whole.
    """

    _score = ADDITIVE.name

    def _add_score_parameters(self, in_dst: int) -> None:
        shape = (self.heads, self.out_features)
        self.weight_dst = (
            new_parameter(math.prod(shape), in_dst) if isinstance(self.in_features, tuple) else None
        )
        self.att = new_parameter(2, *shape)  # a_src, then a_dst
        self.att_edge = None if self.edge_dim is None else new_parameter(*shape)

    def _reset_score_parameters(self) -> None:
        glorot(self.att, 1)
        glorot(self.att_edge, 1)

    def _score_parameters(self, is_pair: bool, has_edges: bool) -> tuple[Any, Any]:
        query = self.weight_dst
        query = self.weight if query is None and is_pair else query
        return (*ABSENT, query, None, None), (*both_rows(self.att), self.att_edge if has_edges else None)


class GraphAttentionV2(AttentionLayer):
    """The layer of *How Attentive are Graph Attention Networks?* (arXiv 2105.14491). For each head:

        e_ij  = a · LeakyReLU(W_dst x_i + b_dst + W x_j + W_edge edge_attr_ij) + edge_bias_ij
        out_i = Σ_j dropout(softmax_j e_ij) W x_j

    Unlike in `GraphAttention`, each target can rank the sources in its own order.
    The arguments are those of `GraphAttention`; `bias` also decides whether there is a `b_dst`.
    """

    _score = GATV2.name
    weight_dst: nn.Parameter

    def _add_score_parameters(self, in_dst: int) -> None:
        self.weight_dst = new_parameter(self.heads * self.out_features, in_dst)
        self.bias_dst = None if self.bias is None else new_parameter(self.heads * self.out_features)
        self.att = new_parameter(self.heads, self.out_features)

    def _reset_score_parameters(self) -> None:
        glorot(self.att, 1)
        if self.bias_dst is not None:
            nn.init.zeros_(self.bias_dst)

    def _score_parameters(self, is_pair: bool, has_edges: bool) -> tuple[Any, Any]:
        return (*ABSENT, self.weight_dst, self.bias_dst, None), (self.att, None, None)


class GraphTransformer(AttentionLayer):
    """Dot-product attention over a graph, as in *Masked Label Prediction* (arXiv 2009.03509). For each head:

        e_ij  = (W_dst x_i + b_dst) · (W_key x_j + W_edge edge_attr_ij) / √out_features + edge_bias_ij
        out_i = Σ_j dropout(softmax_j e_ij) (W x_j + W_edge edge_attr_ij)

    The arguments are those of `GraphAttention`. As there is no LeakyReLU, `negative_slope` does nothing.
    `bias` also decides whether there is a `b_dst`. A bias on the keys would change no weight.
    """

    _score = DOT.name
    weight_dst: nn.Parameter

    def _add_score_parameters(self, in_dst: int) -> None:
        self.weight_dst = new_parameter(self.heads * self.out_features, in_dst)
        self.bias_dst = None if self.bias is None else new_parameter(self.heads * self.out_features)
        self.weight_key = new_parameter(*self.weight.shape)

    def _reset_score_parameters(self) -> None:
        # A score is the product of two projections, so they start smaller than Glorot's, as `nn.Linear`'s do.
        for weight in (self.weight, self.weight_dst, self.weight_key):
            bound = weight.shape[1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
        if self.bias_dst is not None:
            nn.init.zeros_(self.bias_dst)

    def _score_parameters(self, is_pair: bool, has_edges: bool) -> tuple[Any, Any]:
        return (self.weight_key, None, None, self.weight_dst, self.bias_dst, None), ABSENT

    def _scale(self) -> float:
        return self.out_features**-0.5
