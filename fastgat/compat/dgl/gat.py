"""DGL's layers that are one call of the layer operator."""

from functools import partial
from typing import Any, NamedTuple

import torch
from dgl.nn import pytorch as stock
from torch import Tensor, nn

from fastgat.backends.layer import ABSENT, LayerInputs, LayerSpec
from fastgat.backends.scores import ADDITIVE, DOT, GATV2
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
from fastgat.compat.weights import for_each_head, output_and_weights, through_weights
from fastgat.graph import Graph
from fastgat.nn.projection import projection
from fastgat.nn.submodules import member
from fastgat.ops.edge_rows import check_edge_rows
from fastgat.ops.layer import layer as fused_layer
from fastgat.ops.layer_steps import Attention, EdgeTerms


class GATConv(DropIn, stock.GATConv):
    """`dgl.nn.GATConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)

    def forward(
        self, graph: Any, feat: Any, edge_weight: Tensor | None = None, get_attention: bool = False
    ) -> Any:
        edges = fusable_graph(self, graph, feat)
        if edges is None or not (edge_weight is None or is_for_each_edge(edge_weight, edges)):
            return super().forward(as_dgl(graph), feat, edge_weight, get_attention)
        h_src, h_dst = node_inputs(partial(dropped, member(self, "feat_drop")), graph, edges, feat)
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
        edges = fusable_graph(self, graph, feat)
        if edges is None:
            return super().forward(as_dgl(graph), feat, get_attention)
        h_src, h_dst = node_inputs(partial(dropped, member(self, "feat_drop")), graph, edges, feat)
        is_pair, value = isinstance(feat, tuple), projection(self.fc_src, nn.Linear, h_src)
        query: Any = ABSENT
        if is_pair or not self.share_weights:
            # DGL gives `fc_dst` all rows of a block. A hooked or replaced one must get them too.
            weight, bias, rows = projection(self.fc_dst, nn.Linear, h_dst if is_pair else h_src)
            query = weight, bias, None if rows is None else target_rows(rows, edges)
        att = for_each_head(self.attn, (self._num_heads, self._out_feats), h_src)
        return _run(
            self, GATV2.name, _Parts(h_src, h_dst, is_pair, value, query, att), edges, None, get_attention
        )


class DotGatConv(DropIn, stock.DotGatConv):
    """`dgl.nn.DotGatConv`, fused. `graph` may also be a `Graph`."""

    _functions = ("edge_softmax",)

    def forward(self, graph: Any, feat: Any, get_attention: bool = False) -> Any:
        is_pair = isinstance(feat, tuple)
        edges = graph_of(self, graph, feat)
        if edges is None or not are_matrices(*(feat if is_pair else (feat,))):
            return super().forward(as_dgl(graph), feat, get_attention)
        h_src, h_dst = node_inputs(lambda rows: rows, graph, edges, feat)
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
    value: Any  # (weight, bias, projected rows), from `projection`
    query: Any
    att: Tensor
    att_dst: Tensor | None = None
    bias: Tensor | None = None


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
