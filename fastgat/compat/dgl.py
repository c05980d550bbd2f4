"""Fused drop-ins for DGL's `GATConv`, `GATv2Conv` and `DotGatConv`.

Each is a subclass of the stock layer with no state of its own, so assigning `__class__` swaps either way.
DGL puts further dimensions after the nodes, `[N, *, F]`, and the operators put them before.
A `Graph` is read as a block. Like DGL's own sparse formats, the sorted edges that stay with a DGL graph do
not follow later writes into the tensors that it was made from.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import dgl
import torch
from dgl.nn import pytorch as stock
from torch import Tensor, nn

from fastgat._runtime import describe
from fastgat._torch import is_traced, is_transformed
from fastgat.compat.drop_in import DropIn, are_matrices, are_numbers, runs_stock_code
from fastgat.compat.parts import add_to, heads_of, scores_only, values_and_scores
from fastgat.compat.weights import for_each_head, output_and_weights, through_weights
from fastgat.graph import Graph, as_graph
from fastgat.nn.edges import check_edge_rows
from fastgat.nn.submodules import is_untouched
from fastgat.ops import dot_attention, feature_dropout, gat_attention, gatv2_attention

__all__ = ["DotGatConv", "GATConv", "GATv2Conv"]


class GATConv(DropIn, stock.GATConv):
    """`dgl.nn.GATConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)

    def forward(
        self, graph: Any, feat: Any, edge_weight: Tensor | None = None, get_attention: bool = False
    ) -> Any:
        edges = _fusable_graph(self, graph, feat)
        if edges is None or not (edge_weight is None or _is_for_each_edge(edge_weight, edges)):
            return super().forward(_as_dgl(graph), feat, edge_weight, get_attention)
        h_src, h_dst = _inputs(partial(_drop, self.feat_drop), graph, edges, feat)
        fc_src, fc_dst = (self.fc_src, self.fc_dst) if "fc_src" in self._modules else (self.fc, self.fc)
        shape = (self._num_heads, self._out_feats)
        att_src, att_dst = for_each_head(self.attn_l, shape, h_src), for_each_head(self.attn_r, shape, h_src)
        if fc_src is fc_dst and not isinstance(feat, tuple):
            value, score_src, score_dst = values_and_scores(
                fc_src, nn.Linear, h_src, torch.cat([att_src, att_dst])
            )
            score_dst = _targets(score_dst, edges)
        else:
            value, score_src = values_and_scores(fc_src, nn.Linear, h_src, att_src)
            score_dst = scores_only(fc_dst, nn.Linear, h_dst, att_dst)
        if edge_weight is not None:
            edge_weight = edge_weight.unsqueeze(-1).to(att_src.dtype)
            check_edge_rows(edge_weight, "edge_weight", (edges.num_edges,), value.device)
        score_src, score_dst = _nodes_last(score_src, 1), _nodes_last(score_dst, 1)
        operator = partial(gat_attention, score_src=score_src, score_dst=score_dst, edge_weight=edge_weight)
        out, weights = _attend(self, operator, _nodes_last(value, 2), edges, get_attention)
        return _finish(self, out, weights, h_dst, self.bias if self.has_explicit_bias else None)


class GATv2Conv(DropIn, stock.GATv2Conv):
    """`dgl.nn.GATv2Conv`, fused. `graph` may also be a `Graph`, and `feat` `[N, *, F]`."""

    _functions = ("edge_softmax",)

    def forward(self, graph: Any, feat: Any, get_attention: bool = False) -> Any:
        edges = _fusable_graph(self, graph, feat)
        if edges is None:
            return super().forward(_as_dgl(graph), feat, get_attention)
        h_src, h_dst = _inputs(partial(_drop, self.feat_drop), graph, edges, feat)
        shape = (self._num_heads, self._out_feats)
        src = heads_of(self.fc_src, nn.Linear, h_src, shape)
        if isinstance(feat, tuple) or (not self.share_weights and is_untouched(self.fc_dst, nn.Linear)):
            dst = heads_of(self.fc_dst, nn.Linear, h_dst, shape)
        else:  # DGL projects all rows of a block, which a hook or a normalisation can tell
            dst = _targets(
                src if self.share_weights else heads_of(self.fc_dst, nn.Linear, h_src, shape), edges
            )
        src, att = _nodes_last(src, 2), for_each_head(self.attn, shape, h_src).squeeze(0)
        operator = partial(gatv2_attention, src, _nodes_last(dst, 2), att)
        return _finish(self, *_attend(self, operator, src, edges, get_attention), h_dst, None)


class DotGatConv(DropIn, stock.DotGatConv):
    """`dgl.nn.DotGatConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)

    def forward(self, graph: Any, feat: Any, get_attention: bool = False) -> Any:
        is_pair = isinstance(feat, tuple)
        edges = _graph_of(self, graph, feat)
        if edges is None or not are_matrices(*(feat if is_pair else (feat,))):
            return super().forward(_as_dgl(graph), feat, get_attention)
        h_src, h_dst = _inputs(lambda rows: rows, graph, edges, feat)
        shape = (self._num_heads, self._out_feats)
        src = heads_of(self.fc_src if is_pair else self.fc, nn.Linear, h_src, shape)
        dst = heads_of(self.fc_dst, nn.Linear, h_dst, shape) if is_pair else _targets(src, edges)
        out, weights = _results(partial(dot_attention, dst, src, graph=edges), src, edges, get_attention)
        return out if weights is None else (out, weights)


def _is_for_each_edge(weight: Any, edges: Graph) -> bool:
    """DGL also broadcasts a single weight, and tiles those of other shapes."""
    return isinstance(weight, Tensor) and weight.dim() == 1 and (weight.shape[0] != 1 or edges.num_edges == 1)


def _fusable_graph(layer: Any, graph: Any, feat: Any) -> Graph | None:
    """`_graph_of`, for a layer with a LeakyReLU and dropout on its attention."""
    edges = _graph_of(layer, graph, feat)
    are_stock = is_untouched(layer.leaky_relu, nn.LeakyReLU) and is_untouched(layer.attn_drop, nn.Dropout)
    return edges if are_stock and are_numbers(layer.leaky_relu.negative_slope, layer.attn_drop.p) else None


def _graph_of(layer: Any, graph: Any, feat: Any) -> Graph | None:
    """The edges of `graph`, or None for a call that the stock layer must run, or refuse in its own words."""
    _check_kinds(graph, feat)
    sides = feat if isinstance(feat, tuple) else (feat,)
    if not runs_stock_code(layer) or not all(
        isinstance(side, Tensor) and side.is_floating_point() and side.dim() >= 2 for side in sides
    ):
        return None
    if isinstance(graph, Graph):
        edges = as_graph(graph.edge_index, graph.num_src, graph.num_dst) if graph.is_dense else graph
    else:
        edges = (torch.compiler.disable(_convert) if torch.compiler.is_compiling() else _convert)(graph)
    if edges is None or layer._allow_zero_in_degree or not edges.has_empty_rows:
        return edges
    return edges if edges.in_degree.all() else None


def _check_kinds(graph: Any, feat: Any) -> None:
    """DGL refuses these too, but with errors from deep inside."""
    if not isinstance(graph, Graph) and not hasattr(graph, "local_scope"):
        raise TypeError(f"graph must be a DGLGraph or a fastgat.Graph, got {describe(graph)}")
    if isinstance(graph, dgl.DGLGraph) and len(graph.canonical_etypes) > 1:
        raise dgl.DGLError(
            f"graph has {len(graph.canonical_etypes)} relations, but the layer attends over one: "
            "pass graph[relation], or use dgl.nn.HeteroGraphConv or dgl.to_homogeneous"
        )
    if isinstance(feat, (list, dict)) or feat is None:
        raise TypeError(f"feat must be a tensor or a tuple (sources, targets), got {describe(feat)}")


def _convert(graph: Any) -> Graph | None:
    """A DGL graph of one relation as a `Graph`, in the order of its edge ids.

    The result is kept in the cache of the graph's index, which is not pickled. DGL gives a graph a new
    index whenever it adds or removes nodes or edges.
    """
    if not isinstance(graph, dgl.DGLGraph):
        return None
    cache = graph._graph._cache
    edges = cache.get(__name__)
    if edges is None:
        if len(graph.canonical_etypes) != 1 or len(graph.srctypes) != 1 or len(graph.dsttypes) != 1:
            return None
        # `HeteroGraphConv` makes a new index for each relation and call, so look the content up too.
        edges = as_graph(_edge_index(graph), graph.num_src_nodes(), graph.num_dst_nodes())
        if not (is_traced() or is_transformed()):
            cache[__name__] = edges
    return edges


def _edge_index(graph: Any) -> Tensor:
    if any("coo" in formats for formats in graph.formats().values()):
        return torch.stack(graph.edges())
    # Restricted to compressed formats, a graph lists its edges in their order only.
    src, dst, ids = graph.edges(form="all", order=None)
    return torch.stack([src, dst])[:, ids.argsort()]


def _as_dgl(graph: Any) -> Any:
    if not isinstance(graph, Graph):
        return graph
    return dgl.create_block(tuple(graph.edge_index), graph.num_src, graph.num_dst, device=graph.device)


def _inputs(drop: Callable[[Tensor], Tensor], graph: Any, edges: Graph, feat: Any) -> tuple[Tensor, Tensor]:
    """The features of the sources and of the targets, after dropout. A block's targets come first."""
    if isinstance(feat, tuple):
        h_src, h_dst = drop(feat[0]), drop(feat[1])
    else:
        h_src = drop(feat)
        h_dst = _targets(h_src, edges) if isinstance(graph, Graph) or graph.is_block else h_src
    if h_src.shape[0] != edges.num_src or h_dst.shape[0] != edges.num_dst:
        raise dgl.DGLError(
            f"feat has {h_src.shape[0]} rows for the sources and {h_dst.shape[0]} for the targets, "
            f"but graph has {edges.num_src} sources and {edges.num_dst} targets"
        )
    return h_src, h_dst


def _drop(dropout: Any, x: Tensor) -> Tensor:
    return (
        feature_dropout(x, dropout.p, dropout.training) if is_untouched(dropout, nn.Dropout) else dropout(x)
    )


def _targets(rows: Tensor, edges: Graph) -> Tensor:
    return rows if rows.shape[0] == edges.num_dst else rows[: edges.num_dst]


def _nodes_last(tensor: Tensor, tail: int) -> Tensor:
    """`[N, *, tail axes]` as `[*, N, tail axes]`."""
    return tensor if tensor.dim() == tail + 1 else tensor.movedim(0, -1 - tail)


def _attend(
    layer: Any, operator: Callable[..., Any], value: Tensor, edges: Graph, attention: bool
) -> tuple[Tensor, Tensor | None]:
    """`_results`, with the layer's slope and dropout."""
    slope, drop = layer.leaky_relu.negative_slope, layer.attn_drop
    operator = partial(operator, graph=edges, negative_slope=slope, dropout=drop.p if drop.training else 0.0)
    return _results(operator, value, edges, attention)


def _results(
    operator: Callable[..., Any], value: Tensor, edges: Graph, attention: bool
) -> tuple[Tensor, Tensor | None]:
    """The output of an operator that lacks only its value and, if asked for, the weights `[E, *, H, 1]`."""
    if not attention:
        return operator(value=value), None
    out, weights = output_and_weights(operator, value)
    weights = weights.movedim(-2, 0).unsqueeze(-1).contiguous()
    return through_weights(out, weights.squeeze(-1).movedim(0, -2), value, edges), weights


def _finish(layer: Any, out: Tensor, weights: Tensor | None, h_dst: Tensor, bias: Tensor | None) -> Any:
    if out.dim() > 3:
        out = out.movedim(-3, 0).contiguous()
    if layer.res_fc is not None:
        out = add_to(out, torch.unflatten(layer.res_fc(h_dst), -1, (-1, layer._out_feats)))
    out = add_to(out, None if bias is None else bias.view(out.shape[-2:]))
    if layer.activation:
        out = layer.activation(out)
    return out if weights is None else (out, weights)
