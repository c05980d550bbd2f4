"""DGL's layers that compute their own messages, on `propagate`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from dgl.nn import pytorch as stock
from torch import Tensor, nn

from fastgat.compat.dgl.graphs import (
    as_dgl,
    dropped,
    fusable_graph,
    graph_of,
    is_for_each_edge,
    node_inputs,
    target_rows,
)
from fastgat.compat.drop_in import DropIn, are_matrices
from fastgat.compat.weights import for_each_head
from fastgat.graph import Graph
from fastgat.nn.projection import projected
from fastgat.nn.submodules import bare_weight, member
from fastgat.ops import aggregate, gat_attention
from fastgat.ops.projection import score_matrix
from fastgat.ops.propagate import edge_softmax, propagate


class AGNNConv(DropIn, stock.AGNNConv):
    """`dgl.nn.AGNNConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)

    def forward(self, graph: Any, feat: Any) -> Tensor:
        edges, is_pair = graph_of(self, graph, feat), isinstance(feat, tuple)
        # Given a pair for one type of node, DGL overwrites the sources' normalised rows with the targets'.
        is_overwritten = is_pair and not isinstance(graph, Graph) and len(graph.ntypes) == 1
        if edges is None or is_overwritten or not _are_node_matrices(feat) or self.beta.numel() != 1:
            return super().forward(as_dgl(graph), feat)
        x = node_inputs(lambda rows: rows, graph, edges, feat)
        src = _inverse_norm(x[0])
        dst = _inverse_norm(x[1]) if is_pair else target_rows(src, edges)
        return propagate(_by_cosine, edges, x=x, scale=(src, dst * self.beta.view(1))).to(x[0].dtype)


def _inverse_norm(x: Tensor) -> Tensor:
    """What `F.normalize` multiplies by. Its gradient would overflow in a half type."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=wide).clamp_min(1e-12).reciprocal()


def _by_cosine(x_j: Tensor, x_i: Tensor, scale_j: Tensor, scale_i: Tensor) -> Tensor:
    return edge_softmax((x_i * x_j).sum(1, keepdim=True) * scale_i * scale_j) * x_j


class EGATConv(DropIn, stock.EGATConv):
    """`dgl.nn.EGATConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)
    _allow_zero_in_degree = False

    def forward(
        self,
        graph: Any,
        nfeats: Any,
        efeats: Tensor,
        edge_weight: Tensor | None = None,
        get_attention: bool = False,
    ) -> Any:
        edges = graph_of(self, graph, nfeats)
        h_src, h_dst = nfeats if isinstance(nfeats, tuple) else (nfeats, nfeats)
        if not (
            edges is not None
            and _have_rows((h_src, edges.num_src), (h_dst, edges.num_dst), (efeats, edges.num_edges))
            and (edge_weight is None or _is_weight(edge_weight, edges, efeats))
        ):
            return super().forward(as_dgl(graph), nfeats, efeats, edge_weight, get_attention)
        src, dst = _rows(self, "fc_ni", h_src), _rows(self, "fc_nj", h_dst)
        ends = src, dst if self.bias is None else dst + self.bias
        edge, matrix = _edge_map(member(self, "fc_fij"), efeats)
        scores, features = propagate(
            _new_features, edges, reduce=None, end=ends, edge=edge, matrix=matrix, att=self.attn
        )
        value = _rows(self, "fc_node_src", h_src).unflatten(1, (self._num_heads, self._out_node_feats))
        attend = partial(
            gat_attention,
            score_src=None,
            score_dst=None,
            graph=edges,
            negative_slope=1.0,
            edge_score=scores,
            edge_weight=None if edge_weight is None else edge_weight[:, None],
        )
        if not get_attention:
            return attend(value), features
        out, weights = _through_weights(attend, value, edges)
        return out, features, weights


def _new_features(
    end_j: Tensor, end_i: Tensor, edge_ij: Tensor, matrix: Tensor | None, att: Tensor
) -> tuple[Tensor, Tensor]:
    """An edge's scores [E, H], and its features [E, H, C]."""
    features = F.leaky_relu(end_j + end_i + _mapped(edge_ij, matrix)).unflatten(1, att.shape[1:])
    return (features * att).sum(-1), features


class EdgeGATConv(DropIn, stock.EdgeGATConv):
    """`dgl.nn.EdgeGATConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)

    def forward(self, graph: Any, feat: Any, edge_feat: Tensor, get_attention: bool = False) -> Any:
        edges, is_pair = fusable_graph(self, graph, feat), isinstance(feat, tuple)
        if edges is None or not (_are_node_matrices(feat) and _have_rows((edge_feat, edges.num_edges))):
            return super().forward(as_dgl(graph), feat, edge_feat, get_attention)
        h_src, h_dst = node_inputs(partial(dropped, member(self, "feat_drop")), graph, edges, feat)
        shape, drop = (self._num_heads, self._out_feats), member(self, "attn_drop")
        names = ("fc_src", "fc_dst") if is_pair and "fc_src" in self._modules else ("fc", "fc")
        value = _rows(self, names[0], h_src)
        query = _rows(self, names[1], h_dst) if is_pair else target_rows(value, edges)
        edge, matrix = _edge_map(member(self, "fc_edge"), edge_feat)
        src, dst, own = (
            score_matrix(for_each_head(att, shape, h_src)[0])
            for att in (self.attn_l, self.attn_r, self.attn_edge)
        )
        attend = partial(
            gat_attention,
            score_src=F.linear(value, src),
            score_dst=F.linear(query, dst),
            graph=edges,
            negative_slope=member(self, "leaky_relu").negative_slope,
            dropout=drop.p if drop.training else 0.0,
            edge_score=F.linear(edge, own if matrix is None else own @ matrix),
        )
        if get_attention:
            out, weights = _through_weights(attend, value.unflatten(1, shape), edges)
        else:
            out, weights = attend(value.unflatten(1, shape), return_attention=True)
        share = weights.reshape(len(edge), shape[0], 1)
        if matrix is None:
            out = out + propagate(_weighted, edges, weight=share, edge=edge.unflatten(1, shape))
        else:  # the map is linear, so each head applies it once, to the weighted sum of the features
            sums = propagate(_weighted, edges, weight=share, edge=edge[:, None])
            out = out + (sums.transpose(0, 1) @ matrix.unflatten(0, shape).mT).transpose(0, 1)
        if self.res_fc is not None:
            out = out + _rows(self, "res_fc", h_dst).unflatten(1, (-1, self._out_feats))
        if self.bias is not None:
            out = out + self.bias.view(shape)
        out = self.activation(out) if self.activation else out
        return (out, weights) if get_attention else out


def _weighted(weight_ij: Tensor, edge_ij: Tensor) -> Tensor:
    return weight_ij * edge_ij


class GatedGCNConv(DropIn, stock.GatedGCNConv):
    """`dgl.nn.GatedGCNConv`, fused. `graph` may also be a `Graph`."""

    _allow_zero_in_degree = True

    def forward(self, graph: Any, feat: Tensor, edge_feat: Tensor) -> tuple[Tensor, Tensor]:
        edges = graph_of(self, graph, feat)
        if (
            edges is None
            or not (isinstance(graph, Graph) or len(graph.ntypes) == 1)
            or not _have_rows((feat, edges.num_src), (feat, edges.num_dst), (edge_feat, edges.num_edges))
        ):
            return super().forward(as_dgl(graph, is_block=False), feat, edge_feat)
        own, value, src, dst = (_rows(self, name, feat) for name in "ABDE")
        edge, matrix = _edge_map(self.C, edge_feat, adds_bias=True)
        if matrix is not None and self.C.bias is not None:
            dst = dst + self.C.bias
        gated, gates, new_edges = propagate(
            _gated, edges, reduce=("sum", "sum", None), value=value, end=(src, dst), edge=edge, matrix=matrix
        )
        results = [own + gated / (gates + 1e-6), new_edges]
        if self.batch_norm:
            results = [self.bn_node(results[0]), self.bn_edge(results[1])]
        if self.activation:
            results = [self.activation(rows) for rows in results]
        if self.residual:
            results = [feat + results[0], edge_feat + results[1]]
        return dropped(self.dropout, results[0]), dropped(self.dropout, results[1])


def _gated(
    value_j: Tensor, end_j: Tensor, end_i: Tensor, edge_ij: Tensor, matrix: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    features = end_j + end_i + _mapped(edge_ij, matrix)
    gate = features.sigmoid()
    return gate * value_j, gate, features


def _through_weights(attend: Callable[..., Any], value: Tensor, edges: Graph) -> tuple[Tensor, Tensor]:
    """The sums and the weights [E, H, 1] that they come from, so that gradients and hooks on those work."""
    weights = attend(value.detach()[..., :0], return_attention=True)[1].unsqueeze(-1)
    return aggregate(value, edges, "sum", edge_weight=weights.squeeze(-1), heads=True), weights


def _rows(layer: Any, name: str, x: Tensor) -> Tensor:
    return projected(member(layer, name), nn.Linear, x)


def _edge_map(linear: Any, x: Tensor, adds_bias: bool = False) -> tuple[Tensor, Tensor | None]:
    """`x` and the matrix of `linear`, or else `linear(x)` and None. With `adds_bias`, the caller adds that.

    `linear` is called if it does more than multiply, casts under autocast, or must refuse `x` itself.
    """
    matrix = bare_weight(linear)
    if matrix is None or not (adds_bias or linear.bias is None) or torch.is_autocast_enabled(x.device.type):
        return linear(x), None
    return (x, matrix) if (matrix.shape[1], matrix.dtype) == (x.shape[1], x.dtype) else (linear(x), None)


def _are_node_matrices(feat: Any) -> bool:
    return are_matrices(*feat) if isinstance(feat, tuple) else are_matrices(feat)


def _mapped(edge: Tensor, matrix: Tensor | None) -> Tensor:
    return edge if matrix is None else F.linear(edge, matrix)


def _have_rows(*wanted: tuple[Any, int]) -> bool:
    """Whether each is a matrix with so many rows. The stock layer takes more, or refuses it."""
    return all(are_matrices(rows) and rows.shape[0] == count for rows, count in wanted)


def _is_weight(weight: Any, edges: Graph, like: Tensor) -> bool:
    return is_for_each_edge(weight, edges) and (len(weight), weight.dtype) == (edges.num_edges, like.dtype)
