"""Multi-head graph attention layers: GAT, GATv2 and the graph transformer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.graph import Graph
from fastgat.nn.base import AttentionLayer, glorot, new_parameter
from fastgat.nn.projection import project, project_and_score, score_matrix
from fastgat.ops import dot_attention, gat_attention, gatv2_attention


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

    def _narrow_edges(self, edge_attr: Tensor, weight: Tensor) -> Tensor:
        # With a_edge folded into W_edge, an edge is H scores and never H·D features.
        assert self.att_edge is not None
        return F.linear(edge_attr, score_matrix(self.att_edge) @ weight)

    def _attend(
        self, x_src: Tensor, x_dst: Tensor, graph: Graph | None, edges: Tensor | None, **options: Any
    ) -> Any:
        weight, weight_dst, att = self.weight, self.weight_dst, self.att
        if x_dst is x_src and weight_dst is None:
            value, score_src, score_dst = project_and_score(x_src, weight, att)
        else:
            value, score_src = project_and_score(x_src, weight, att[:1])
            score_dst = project(x_dst, score_matrix(att[1]) @ (weight if weight_dst is None else weight_dst))
        value = self._drop_values(value)
        return gat_attention(
            value,
            score_src,
            score_dst,
            graph,
            edge_score=edges,
            negative_slope=self.negative_slope,
            **options,
        )


class GraphAttentionV2(AttentionLayer):
    """The layer of *How Attentive are Graph Attention Networks?* (arXiv 2105.14491). For each head:

        e_ij  = a · LeakyReLU(W_dst x_i + b_dst + W x_j + W_edge edge_attr_ij) + edge_bias_ij
        out_i = Σ_j dropout(softmax_j e_ij) W x_j

    Unlike in `GraphAttention`, each target can rank the sources in its own order.
    The arguments are those of `GraphAttention`; `bias` also decides whether there is a `b_dst`.
    """

    weight_dst: nn.Parameter

    def _add_score_parameters(self, in_dst: int) -> None:
        self.weight_dst = new_parameter(self.heads * self.out_features, in_dst)
        self.bias_dst = None if self.bias is None else new_parameter(self.heads * self.out_features)
        self.att = new_parameter(self.heads, self.out_features)

    def _reset_score_parameters(self) -> None:
        glorot(self.att, 1)
        if self.bias_dst is not None:
            nn.init.zeros_(self.bias_dst)

    def _attend(
        self, x_src: Tensor, x_dst: Tensor, graph: Graph | None, edges: Tensor | None, **options: Any
    ) -> Any:
        shape = (self.heads, self.out_features)
        src = torch.unflatten(project(x_src, self.weight), -1, shape)
        dst = torch.unflatten(project(x_dst, self.weight_dst, self.bias_dst), -1, shape)
        if edges is not None and self.weight_edge is not None:
            options.update(edge_attr=edges, edge_key=torch.unflatten(self.weight_edge, 0, shape))
        value = self._drop_values(src) if self.training and self.value_dropout else None
        return gatv2_attention(
            src,
            dst,
            self.att,
            graph,
            value=value,
            negative_slope=self.negative_slope,
            **options,
        )


class GraphTransformer(AttentionLayer):
    """Dot-product attention over a graph, as in *Masked Label Prediction* (arXiv 2009.03509). For each head:

        e_ij  = (W_dst x_i + b_dst) · (W_key x_j + W_edge edge_attr_ij) / √out_features + edge_bias_ij
        out_i = Σ_j dropout(softmax_j e_ij) (W x_j + W_edge edge_attr_ij)

    The arguments are those of `GraphAttention`. As there is no LeakyReLU, `negative_slope` does nothing.
    `bias` also decides whether there is a `b_dst`. A bias on the keys would change no weight.
    """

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

    def _attend(
        self, x_src: Tensor, x_dst: Tensor, graph: Graph | None, edges: Tensor | None, **options: Any
    ) -> Any:
        shape = (self.heads, self.out_features)
        query = torch.unflatten(project(x_dst, self.weight_dst, self.bias_dst), -1, shape)
        key, value = (torch.unflatten(project(x_src, w), -1, shape) for w in (self.weight_key, self.weight))
        if edges is not None and self.weight_edge is not None:
            matrix = torch.unflatten(self.weight_edge, 0, shape)
            options.update(edge_attr=edges, edge_key=matrix, edge_value=matrix)
        return dot_attention(query, key, self._drop_values(value), graph, **options)
