"""PyG's `GATConv` and `GATv2Conv` on the fused operators."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat.compat.parts import add_to, heads_of, scores_only, values_and_scores
from fastgat.compat.pyg.edges import Edges, attention_result, read_edges
from fastgat.compat.pyg.stock import DropIn, needs_stock
from fastgat.graph import Graph
from fastgat.ops import gat_attention, gatv2_attention


class GATConv(DropIn, pyg.GATConv):
    """`torch_geometric.nn.GATConv`, fused. `x` may also be `[..., N, F]`, and `edge_index` a `Graph`."""

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        edges = _fusable_edges(self, x, edge_index, edge_attr, size, return_attention_weights)
        if edges is None:
            return _run_stock(self, x, edge_index, edge_attr, size, return_attention_weights)
        x_src, x_dst = _sides(x)
        skip = _skip(self, x_dst)
        lin, att_src, att_dst = self.lin, self.att_src, self.att_dst
        score_dst: Tensor | None = None
        if lin is not None and x_dst is x_src:
            value, score_src, score_dst = values_and_scores(
                lin, pyg.Linear, x_src, torch.cat([att_src, att_dst])
            )
        else:
            value, score_src = values_and_scores(
                self.lin_src if lin is None else lin, pyg.Linear, x_src, att_src
            )
            if x_dst is not None:
                score_dst = scores_only(self.lin_dst if lin is None else lin, pyg.Linear, x_dst, att_dst)
        attr = edges.attr
        result = gat_attention(
            value,
            score_src,
            score_dst,
            edges.graph,
            edge_score=None if attr is None else scores_only(self.lin_edge, pyg.Linear, attr, self.att_edge),
            **_options(self, return_attention_weights),
        )
        return _finish(self, result, skip, att_src.dtype, edge_index, edges.graph)


class GATv2Conv(DropIn, pyg.GATv2Conv):
    """`torch_geometric.nn.GATv2Conv`, fused. `x` may also be `[..., N, F]`, and `edge_index` a `Graph`."""

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        x_src, x_dst = _sides(x)
        if x_dst is None and isinstance(x_src, Tensor):
            raise ValueError("x must hold the targets' features too: GATv2Conv cannot take (x_src, None)")
        if edge_attr is not None and self.lin_edge is None:
            raise ValueError("edge_attr was given, but the layer was built without edge_dim")
        edges = _fusable_edges(self, x, edge_index, edge_attr, None, return_attention_weights)
        if edges is None:
            return _run_stock(self, x, edge_index, edge_attr, return_attention_weights)
        skip = _skip(self, x_dst)
        shape, att = (self.heads, self.out_channels), self.att
        src = heads_of(self.lin_l, x_src, shape)
        dst = src if self.share_weights and isinstance(x, Tensor) else heads_of(self.lin_r, x_dst, shape)
        result = gatv2_attention(
            src,
            dst,
            att.view(shape),
            edges.graph,
            edge_feat=None if edges.attr is None else heads_of(self.lin_edge, edges.attr, shape),
            **_options(self, return_attention_weights),
        )
        return _finish(self, result, skip, att.dtype, edge_index, edges.graph)


def _sides(x: Any) -> tuple[Any, Any]:
    return (x[0], x[1]) if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)


def _fusable_edges(layer: Any, x: Any, given: Any, attr: Any, size: Any, attention: Any) -> Edges | None:
    x_src, x_dst = _sides(x)
    if needs_stock(layer) or not isinstance(x_src, Tensor) or not isinstance(x_dst, (Tensor, type(None))):
        return None
    if x_src.dim() < 2 or (x_dst is not None and x_dst.dim() != x_src.dim()):
        shapes = [list(side.shape) for side in ((x,) if x is x_src else x) if side is not None]
        raise ValueError(
            f"x must have shape [..., N, in_channels], or be a pair of such tensors, got {shapes}"
        )
    return read_edges(layer, given, attr, x_src, x_dst, size, bool(attention))


def _skip(layer: Any, x_dst: Tensor | None) -> Tensor | None:
    """The residual term. It comes first, so that lazy weights are drawn in the stock layer's order."""
    res = layer.res
    return None if res is None or x_dst is None else res(x_dst)


def _options(layer: Any, attention: bool | None) -> dict[str, Any]:
    dropout = layer.dropout if layer.training else 0.0
    return {"negative_slope": layer.negative_slope, "dropout": dropout, "return_attention": bool(attention)}


def _finish(
    layer: Any, result: Any, skip: Tensor | None, dtype: torch.dtype, given: Any, graph: Graph
) -> Any:
    """Join the heads and add the rest. Under autocast, PyG's results have the parameters' `dtype`."""
    out, weights = result if isinstance(result, tuple) else (result, None)
    out, bias = out if out.dtype == dtype else out.to(dtype), layer.bias
    if layer.concat or layer.heads == 1:
        # Before flattening, as autograd copies the gradient of a view that is edited in place.
        out = add_to(out, None if bias is None else bias.view(out.shape[-2:])).flatten(-2)
    else:
        out = add_to(out.mean(-2), bias)
    if skip is not None:
        out = out + skip
    if weights is None:
        return out
    return out, attention_result(given, graph, weights.to(dtype), layer.add_self_loops)


def _run_stock(layer: Any, x: Any, given: Any, attr: Any, *rest: Any) -> Any:
    """The stock forward, with what it lacks done around it: a `Graph`, and a batch sample by sample."""
    x_src, x_dst = _sides(x)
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
