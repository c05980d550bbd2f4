"""Fused drop-ins for DGL's `GATConv`, `GATv2Conv` and `DotGatConv`.

Each is a subclass of the stock layer with no state of its own, so assigning `__class__` swaps either way.
DGL puts further dimensions after the nodes, `[N, *, F]`, and the operators put them before.
A `Graph` is read as a block. Like DGL's own sparse formats, the sorted edges that stay with a DGL graph do
not follow later writes into the tensors that it was made from.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dgl
import torch
from dgl.nn import pytorch as stock
from torch import Tensor, nn

from fastgat._runtime import describe
from fastgat._torch import is_traced, is_transformed
from fastgat.backends.layer import ABSENT, LayerInputs, LayerSpec
from fastgat.backends.plan import MAX_UNSORTED_EDGES
from fastgat.backends.scores import ADDITIVE, DOT, GATV2
from fastgat.compat.drop_in import DropIn, are_matrices, are_numbers, runs_stock_code
from fastgat.compat.weights import for_each_head, output_and_weights, through_weights
from fastgat.graph import Graph, as_graph
from fastgat.graph.graph import edge_graph
from fastgat.nn.projection import projection
from fastgat.nn.submodules import is_untouched, member
from fastgat.ops import feature_dropout
from fastgat.ops.edge_rows import check_edge_rows
from fastgat.ops.layer import layer as fused_layer
from fastgat.ops.layer_steps import Attention, EdgeTerms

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
        h_src, h_dst = _inputs(partial(_drop, member(self, "feat_drop")), graph, edges, feat)
        fc_src, fc_dst = (
            (self.fc_src, self.fc_dst) if "fc_src" in self._modules else (member(self, "fc"),) * 2
        )
        value = projection(fc_src, nn.Linear, h_src)
        is_shared = fc_src is fc_dst and not isinstance(feat, tuple)
        query = ABSENT if is_shared else projection(fc_dst, nn.Linear, h_dst)
        shape, terms = (self._num_heads, self._out_feats), None
        att, att_dst = (
            for_each_head(member(self, "attn_l"), shape, h_src),
            for_each_head(member(self, "attn_r"), shape, h_src),
        )
        if edge_weight is not None:
            terms = EdgeTerms(weight=edge_weight.unsqueeze(-1).to(att.dtype))
            check_edge_rows(terms.weight, "edge_weight", (edges.num_edges,), h_src.device)
        bias = self.bias if self.has_explicit_bias else None
        parts = _Parts(h_src, h_dst, isinstance(feat, tuple), value, query, att, att_dst, bias)
        return _run(self, ADDITIVE.name, parts, edges, terms, get_attention)


class GATv2Conv(DropIn, stock.GATv2Conv):
    """`dgl.nn.GATv2Conv`, fused. `graph` may also be a `Graph`, and `feat` `[N, *, F]`."""

    _functions = ("edge_softmax",)

    def forward(self, graph: Any, feat: Any, get_attention: bool = False) -> Any:
        edges = _fusable_graph(self, graph, feat)
        if edges is None:
            return super().forward(_as_dgl(graph), feat, get_attention)
        h_src, h_dst = _inputs(partial(_drop, member(self, "feat_drop")), graph, edges, feat)
        is_pair, value = isinstance(feat, tuple), projection(self.fc_src, nn.Linear, h_src)
        query: Any = ABSENT
        if is_pair or not self.share_weights:
            # DGL projects all rows of a block, which a hook or a normalisation can tell.
            weight, bias, rows = projection(self.fc_dst, nn.Linear, h_dst if is_pair else h_src)
            query = weight, bias, None if rows is None else _targets(rows, edges)
        att = for_each_head(self.attn, (self._num_heads, self._out_feats), h_src)
        return _run(
            self, GATV2.name, _Parts(h_src, h_dst, is_pair, value, query, att), edges, None, get_attention
        )


class DotGatConv(DropIn, stock.DotGatConv):
    """`dgl.nn.DotGatConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)

    def forward(self, graph: Any, feat: Any, get_attention: bool = False) -> Any:
        is_pair = isinstance(feat, tuple)
        edges = _graph_of(self, graph, feat)
        if edges is None or not are_matrices(*(feat if is_pair else (feat,))):
            return super().forward(_as_dgl(graph), feat, get_attention)
        h_src, h_dst = _inputs(lambda rows: rows, graph, edges, feat)
        value = projection(self.fc_src if is_pair else self.fc, nn.Linear, h_src)
        query = projection(self.fc_dst, nn.Linear, h_dst) if is_pair else ABSENT
        inputs = LayerInputs(h_src, h_dst if is_pair else None, *value, *ABSENT, *query)
        spec = LayerSpec(DOT.name, self._num_heads, self._out_feats, scale=(self._out_feats or 1) ** -0.5)
        out, weights = _results(inputs, edges, spec, None, get_attention)
        return out if weights is None else (out, weights)


class _Parts(NamedTuple):
    """What differs between the two GAT layers, with DGL's order of axes."""

    h_src: Tensor
    h_dst: Tensor
    is_pair: bool
    value: Any  # the three places of a projection
    query: Any
    att: Tensor
    att_dst: Tensor | None = None
    bias: Tensor | None = None


def _is_for_each_edge(weight: Any, edges: Graph) -> bool:
    """DGL also broadcasts a single weight, and tiles those of other shapes."""
    return isinstance(weight, Tensor) and weight.dim() == 1 and (weight.shape[0] != 1 or edges.num_edges == 1)


def _fusable_graph(layer: Any, graph: Any, feat: Any) -> Graph | None:
    """`_graph_of`, for a layer with a LeakyReLU and dropout on its attention."""
    edges = _graph_of(layer, graph, feat)
    are_stock = is_untouched(member(layer, "leaky_relu"), nn.LeakyReLU) and is_untouched(
        member(layer, "attn_drop"), nn.Dropout
    )
    return (
        edges
        if are_stock and are_numbers(member(layer, "leaky_relu").negative_slope, member(layer, "attn_drop").p)
        else None
    )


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
        edge_index, counts = _edge_index(graph), (graph.num_src_nodes(), graph.num_dst_nodes())
        # `HeteroGraphConv` makes a new index for each relation and call, so a large graph is also looked up.
        is_large = edge_index.shape[1] > MAX_UNSORTED_EDGES or not edge_index.is_cpu
        edges = edge_graph(edge_index, counts, self_loops=False, cached=is_large)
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


def _run(
    layer: Any, score: str, parts: _Parts, edges: Graph, terms: EdgeTerms | None, attention: bool
) -> Any:
    """The result of a layer with a LeakyReLU, dropout, a residual and an activation."""
    h_src, h_dst, is_pair, value, query, att, att_dst, bias = parts
    res_fc, heads, width = member(layer, "res_fc"), layer._num_heads, layer._out_feats
    skip = ABSENT if res_fc is None else projection(res_fc, nn.Linear, h_dst)
    nodes: Any = h_src, h_dst if is_pair else None, *value, *ABSENT, *query, *skip
    if h_src.dim() > 2:  # [N, *, F] becomes [*, N, F]. Weights have two axes and biases one.
        nodes = [t.movedim(0, -2) if t is not None and t.dim() > 2 else t for t in nodes]
    inputs = LayerInputs(*(*nodes, att, att_dst, None, None, None, None, bias))
    drop, promotes = (
        member(layer, "attn_drop"),
        bias is not None or (skip[2] is not None and skip[2].dtype == att.dtype),
    )
    settings = member(layer, "leaky_relu").negative_slope, drop.p if drop.training else 0.0, 0.0, promotes
    out, weights = _results(
        inputs, edges, LayerSpec(score, heads, width, False, False, *settings), terms, attention
    )
    if layer.activation:
        out = layer.activation(out)
    return out if weights is None else (out, weights)


def _results(
    inputs: LayerInputs, edges: Graph, spec: LayerSpec, terms: EdgeTerms | None, attention: bool
) -> tuple[Tensor, Tensor | None]:
    """The output `[N, *, H, D]` and, if asked for, the weights `[E, *, H, 1]`."""
    result = fused_layer(
        inputs, edges, spec, edges.num_dst, terms=terms, attend=_with_weights if attention else None
    )
    out, weights = result if attention else (result, None)
    out = out if out.dim() == 2 else out.movedim(-2, 0).contiguous()
    return torch.unflatten(out, -1, (spec.heads, spec.width)), weights


def _with_weights(attention: Attention) -> tuple[Tensor, Tensor]:
    out, weights = output_and_weights(attention, attention.spec.dropout)
    weights = weights.movedim(-2, 0).unsqueeze(-1).contiguous()
    return through_weights(attention, out, weights.squeeze(-1).movedim(0, -2)), weights
