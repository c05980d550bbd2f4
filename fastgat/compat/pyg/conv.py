"""PyG's `GATConv` and `GATv2Conv` on the fused operators."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat._torch import constant_when_compiled
from fastgat.compat.drop_in import are_numbers, runs_stock_code
from fastgat.compat.parts import (
    add_to,
    heads_of,
    projected,
    scores_only,
    values_and_scores,
    weight_alone,
    with_scores,
)
from fastgat.compat.pyg.edges import Edges, attention_result, attr_rows, is_mean, read_edges
from fastgat.compat.pyg.stock import MessagePassingDropIn, attention_dropout, needs_stock, sides
from fastgat.compat.pyg.version import wants_attention
from fastgat.compat.weights import for_each_head, output_and_weights, through_weights
from fastgat.graph import Graph
from fastgat.nn.submodules import is_untouched
from fastgat.ops import gat_attention, gatv2_attention
from fastgat.ops.eager import suits_cpu
from fastgat.ops.projected_attention import LayerInputs, projected_attention

_FUNCTIONS = ("softmax", "add_self_loops", "remove_self_loops")


class GATConv(MessagePassingDropIn, pyg.GATConv):
    """`torch_geometric.nn.GATConv`, fused. `x` may also be `[..., N, F]`, and `edge_index` a `Graph`."""

    _functions = _FUNCTIONS

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if edge_attr is not None and self.lin_edge is None and runs_stock_code(self):
            _warn_of_unused_edge_attr()
        attention = wants_attention(return_attention_weights)
        edges = _fusable_edges(self, x, edge_index, edge_attr, size, attention)
        if edges is None:
            self._count_stock_call()
            return _run_stock(self, x, edge_index, edge_attr, size, return_attention_weights)
        x_src, x_dst = sides(x)
        skip = _skip(self, x_dst)
        lin, shape = self.lin, (self.heads, self.out_channels)
        att_src, att_dst = (
            for_each_head(self.att_src, shape, x_src),
            for_each_head(self.att_dst, shape, x_src),
        )
        score_dst: Tensor | None = None
        if lin is not None and x_dst is x_src and (x is x_src or is_untouched(lin, pyg.Linear)):
            if x_src.dim() == 2 and suits_cpu(x_src):
                value = projected(lin, pyg.Linear, x_src)
                if not attention and (out := _in_one_step(self, value, att_src, att_dst, edges)) is not None:
                    return out if skip is None else out + skip
                value, score_src, score_dst = with_scores(value, torch.cat([att_src, att_dst]))
            else:
                value, score_src, score_dst = values_and_scores(
                    lin, pyg.Linear, x_src, torch.cat([att_src, att_dst])
                )
        else:
            value, score_src = values_and_scores(
                self.lin_src if lin is None else lin, pyg.Linear, x_src, att_src
            )
            if x_dst is not None:
                score_dst = scores_only(self.lin_dst if lin is None else lin, pyg.Linear, x_dst, att_dst)
        edge_score: Tensor | None = None
        if (attr := attr_rows(self, edges)) is not None:
            edge_score = scores_only(
                self.lin_edge, pyg.Linear, attr, for_each_head(self.att_edge, shape, x_src)
            )
        operator = partial(gat_attention, score_src=score_src, score_dst=score_dst, edge_score=edge_score)
        return _attend(self, operator, value, edges, skip, att_src.dtype, attention)


class GATv2Conv(MessagePassingDropIn, pyg.GATv2Conv):
    """`torch_geometric.nn.GATv2Conv`, fused. `x` may also be `[..., N, F]`, and `edge_index` a `Graph`."""

    _functions = _FUNCTIONS

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        x_src, x_dst = sides(x)
        if x_dst is None and isinstance(x_src, Tensor):
            raise ValueError("x must hold the targets' features too: GATv2Conv cannot take (x_src, None)")
        # A user's own `edge_update` may have a use for it.
        if edge_attr is not None and self.lin_edge is None and runs_stock_code(self):
            raise ValueError("edge_attr was given, but the layer was built without edge_dim")
        attention = wants_attention(return_attention_weights)
        edges = _fusable_edges(self, x, edge_index, edge_attr, None, attention)
        if edges is None:
            self._count_stock_call()
            return _run_stock(self, x, edge_index, edge_attr, return_attention_weights)
        skip = _skip(self, x_dst)
        shape = (self.heads, self.out_channels)
        att = for_each_head(self.att, shape, x_src).squeeze(0)
        src = heads_of(self.lin_l, pyg.Linear, x_src, shape)
        dst = src
        if not (self.share_weights and isinstance(x, Tensor)):
            dst = heads_of(self.lin_r, pyg.Linear, x_dst, shape)
        operator = partial(gatv2_attention, src, dst, att)
        if (attr := attr_rows(self, edges)) is not None:
            weight = weight_alone(self.lin_edge, pyg.Linear)
            if weight is not None and weight.dtype == attr.dtype and weight.shape[1] == attr.shape[-1]:
                operator = partial(operator, edge_attr=attr, edge_key=torch.unflatten(weight, 0, shape))
            else:
                operator = partial(operator, edge_feat=heads_of(self.lin_edge, pyg.Linear, attr, shape))
        return _attend(self, operator, src, edges, skip, att.dtype, attention)


@constant_when_compiled
def _warn_of_unused_edge_attr() -> bool:
    """Dynamo cannot follow a warning. It calls this while compiling, and wants a result."""
    warnings.warn("edge_attr is ignored: this GATConv was built without edge_dim", stacklevel=2)
    return True


def _fusable_edges(layer: Any, x: Any, given: Any, attr: Any, size: Any, attention: bool) -> Edges | None:
    x_src, x_dst = sides(x)
    if needs_stock(layer) or not isinstance(x_src, Tensor) or not isinstance(x_dst, (Tensor, type(None))):
        return None
    if not x_src.is_floating_point() or not are_numbers(layer.negative_slope, layer.dropout):
        return None
    if x_src.dim() < 2 or (x_dst is not None and x_dst.dim() != x_src.dim()):
        shapes = [list(side.shape) for side in ((x,) if x is x_src else x) if side is not None]
        raise ValueError(
            f"x must have shape [..., N, in_channels], or be a pair of such tensors, got {shapes}"
        )
    return read_edges(layer, given, attr, x_src, x_dst, size, attention)


def _skip(layer: Any, x_dst: Tensor | None) -> Tensor | None:
    """The residual term. It comes first, so that lazy weights are drawn in the stock layer's order."""
    res = getattr(layer, "res", None)  # PyG 2.5 has none
    return None if res is None or x_dst is None else res(x_dst)


def _in_one_step(layer: Any, value: Tensor, att_src: Tensor, att_dst: Tensor, edges: Edges) -> Tensor | None:
    """`GATConv` from its projected features [N, H·D], or None where `projected_attention` does not apply."""
    inputs = LayerInputs(value, att_src, att_dst, layer.bias)
    if edges.attr is not None:
        if layer.add_self_loops and not is_mean(layer.fill_value):
            return None
        inputs = LayerInputs(
            *inputs[:4], edges.attr, weight_alone(layer.lin_edge, pyg.Linear), layer.att_edge
        )
    averages = not layer.concat and layer.heads > 1
    return projected_attention(inputs, edges.graph, averages, layer.negative_slope, attention_dropout(layer))


def _attend(
    layer: Any,
    operator: Callable[..., Any],
    value: Tensor,
    edges: Edges,
    skip: Tensor | None,
    dtype: torch.dtype,
    attention: bool,
) -> Any:
    """The layer's result from an operator that has its scores. Under autocast, PyG's has this `dtype`."""
    dropout = attention_dropout(layer)
    operator = partial(operator, graph=edges.graph, negative_slope=layer.negative_slope, dropout=dropout)
    if not attention:
        return _finish(layer, operator(value=value).to(dtype), skip)
    out, weights = output_and_weights(operator, value)
    pair, weights = attention_result(edges, weights.to(dtype), layer.add_self_loops)
    return _finish(layer, through_weights(out, weights, value, edges.graph).to(dtype), skip), pair


def _finish(layer: Any, out: Tensor, skip: Tensor | None) -> Tensor:
    """Join the heads and add the rest."""
    bias = layer.bias
    if layer.concat or layer.heads == 1:
        # Before flattening, as autograd copies the gradient of a view that is edited in place.
        out = add_to(out, None if bias is None else bias.view(out.shape[-2:])).flatten(-2)
    else:
        out = add_to(out.mean(-2), bias)
    return out if skip is None else out + skip


def _run_stock(layer: Any, x: Any, given: Any, attr: Any, *rest: Any) -> Any:
    """The stock forward, with what it lacks done around it: a `Graph`, and a batch sample by sample."""
    x_src, x_dst = sides(x)
    if isinstance(given, Graph):
        if x_dst is None and rest[0] is None:
            rest = ((given.num_src, given.num_dst), *rest[1:])
        given = given.edge_index
    if not isinstance(x_src, Tensor) or x_src.dim() < 3 or not len(x_src):
        return layer._stock.forward(layer, x, given, attr, *rest)
    own_attr = attr is not None and attr.dim() == x_src.dim()
    attrs = attr.expand(len(x_src), *attr.shape[1:]) if own_attr else [attr] * len(x_src)
    samples = x if x is x_src else zip(x_src, [None] * len(x_src) if x_dst is None else x_dst, strict=True)
    results = [_run_stock(layer, s, given, a, *rest) for s, a in zip(samples, attrs, strict=True)]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    outs, attention = zip(*results, strict=True)
    if not isinstance(given, Tensor) or given.layout != torch.strided:
        raise ValueError("to return the attention of a batch that is not fused, pass an edge_index [2, E]")
    return torch.stack(outs), (attention[0][0], torch.stack([weights for _, weights in attention]))
