"""PyG's `GATConv` and `GATv2Conv` on the layer operator."""

import warnings
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat._torch import constant_when_compiled
from fastgat.backends.layer import ABSENT, LayerInputs, LayerSpec
from fastgat.backends.scores import ADDITIVE, GATV2
from fastgat.compat.drop_in import are_numbers, runs_stock_code
from fastgat.compat.pyg.edges import Edges, attention_result, is_mean, read_edges, with_loops
from fastgat.compat.pyg.stock import MessagePassingDropIn, attention_dropout, edge_mask_of, needs_stock, sides
from fastgat.compat.pyg.version import VERSION, wants_attention
from fastgat.compat.weights import for_each_head, output_and_weights, through_weights
from fastgat.graph import Graph
from fastgat.nn.projection import projection, weight_alone
from fastgat.nn.submodules import member
from fastgat.ops.layer import layer as fused_layer
from fastgat.ops.layer_steps import Attention, EdgeTerms

_FUNCTIONS = ("softmax", "add_self_loops", "remove_self_loops")


class GATConv(MessagePassingDropIn, pyg.GATConv):
    """`torch_geometric.nn.GATConv`, fused. `x` may also be `[..., N, F]`, and `edge_index` a `Graph`."""

    _functions = _FUNCTIONS
    _scripts = VERSION < (2, 8)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if edge_attr is not None and member(self, "lin_edge") is None and runs_stock_code(self):
            _warn_of_unused_edge_attr()
        attention = wants_attention(return_attention_weights)
        edges = _fusable_edges(self, x, edge_index, edge_attr, size, attention)
        if edges is None:
            self._count_stock_call()
            return _run_stock(self, x, edge_index, edge_attr, size, return_attention_weights)
        x_src, x_dst = sides(x)
        skip, lin, shape = _skip(self, x_dst), member(self, "lin"), (self.heads, self.out_channels)
        value = projection(self.lin_src if lin is None else lin, pyg.Linear, x_src)
        # For a pair (x, x) the stock layer calls `lin` twice, so a `lin` that is hooked is called twice too.
        is_shared = lin is not None and x_dst is x_src and (x is x_src or value[2] is None)
        query: Any = ABSENT
        if x_dst is not None and not is_shared:
            query = projection(self.lin_dst if lin is None else lin, pyg.Linear, x_dst)
        vectors = (
            for_each_head(member(self, "att_src"), shape, x_src),
            None if x_dst is None else for_each_head(member(self, "att_dst"), shape, x_src),
            None if edges.attr is None else for_each_head(member(self, "att_edge"), shape, x_src),
        )
        nodes = x_src, None if x_dst is x_src else x_dst, *value, *ABSENT, *query, *skip
        return _run_fused(self, ADDITIVE.name, nodes, vectors, edges, attention)


class GATv2Conv(MessagePassingDropIn, pyg.GATv2Conv):
    """`torch_geometric.nn.GATv2Conv`, fused. `x` may also be `[..., N, F]`, and `edge_index` a `Graph`."""

    _functions = _FUNCTIONS
    _scripts = VERSION < (2, 8)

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
        # A user's own `edge_update` may have a use for `edge_attr` without `lin_edge`.
        if edge_attr is not None and member(self, "lin_edge") is None and runs_stock_code(self):
            raise ValueError("edge_attr was given, but the layer was built without edge_dim")
        attention = wants_attention(return_attention_weights)
        edges = _fusable_edges(self, x, edge_index, edge_attr, None, attention)
        if edges is None:
            self._count_stock_call()
            return _run_stock(self, x, edge_index, edge_attr, return_attention_weights)
        skip, value = _skip(self, x_dst), projection(member(self, "lin_l"), pyg.Linear, x_src)
        is_shared = self.share_weights and isinstance(x, Tensor)
        query = ABSENT if is_shared else projection(member(self, "lin_r"), pyg.Linear, x_dst)
        att = for_each_head(member(self, "att"), (self.heads, self.out_channels), x_src)
        nodes = x_src, None if x_dst is x_src else x_dst, *value, *ABSENT, *query, *skip
        return _run_fused(self, GATV2.name, nodes, (att, None, None), edges, attention)


@constant_when_compiled
def _warn_of_unused_edge_attr() -> bool:
    """Dynamo cannot follow a warning. It calls this while compiling, and wants a result."""
    warnings.warn("edge_attr is ignored: this GATConv was built without edge_dim", stacklevel=2)
    return True


def _fusable_edges(layer: Any, x: Any, given: Any, attr: Any, size: Any, attention: bool) -> Edges | None:
    x_src, x_dst = sides(x)
    takes_edge_mask = type(given) is Tensor and given.layout == torch.strided and not attention and x is x_src
    if (
        needs_stock(layer, takes_edge_mask)
        or not isinstance(x_src, Tensor)
        or not isinstance(x_dst, (Tensor, type(None)))
    ):
        return None
    if not x_src.is_floating_point() or not are_numbers(layer.negative_slope, layer.dropout):
        return None
    if x_src.dim() < 2 or (x_dst is not None and x_dst.dim() != x_src.dim()):
        shapes = [list(side.shape) for side in ((x,) if x is x_src else x) if side is not None]
        raise ValueError(
            f"x must have shape [..., N, in_channels], or be a pair of such tensors, got {shapes}"
        )
    return read_edges(layer, given, attr, x_src, x_dst, size, attention)


def _skip(layer: Any, x_dst: Tensor | None) -> Any:
    """The residual projection. It comes first, so that lazy weights are drawn in the stock layer's order."""
    res = getattr(layer, "res", None)  # PyG 2.5 has none
    return ABSENT if res is None or x_dst is None else projection(res, pyg.Linear, x_dst)


def _run_fused(layer: Any, score: str, nodes: Any, vectors: Any, edges: Edges, attention: bool) -> Any:
    """`nodes` are the `LayerInputs` up to the skip, and `vectors` the three that follow."""
    graph, attr, loops, matrix, terms = edges.index, edges.attr, layer.add_self_loops, None, None
    if attr is not None:
        matrix = weight_alone(member(layer, "lin_edge"), pyg.Linear)
        # The operator can fill new loops only with the mean, and only where it applies `lin_edge` itself.
        if loops and (matrix is None or not is_mean(layer.fill_value)):
            (graph, attr), loops = with_loops(edges, nodes[0].shape[-2], layer.fill_value), False
        if matrix is None:
            terms, attr = EdgeTerms(rows=layer.lin_edge(attr)), None
    if layer._explain:
        mask = edge_mask_of(layer, edges.given, edges.num_dst * layer.add_self_loops)
        terms = (terms or EdgeTerms())._replace(weight=mask.to(vectors[0].dtype))
    inputs = LayerInputs(*(*nodes, *vectors, attr, matrix, None, member(layer, "bias")))
    sizes, rate = (layer.heads, layer.out_channels), attention_dropout(layer)
    spec = LayerSpec(score, *sizes, loops, not layer.concat, layer.negative_slope, rate, 0.0, True)
    attend = (
        partial(_with_weights, edges.given, layer.add_self_loops, vectors[0].dtype) if attention else None
    )
    return fused_layer(inputs, graph, spec, edges.num_dst, terms=terms, attend=attend, name="edge_index")


def _with_weights(given: Any, loops: bool, dtype: torch.dtype, attention: Attention) -> Any:
    """The heads' sums, and the pair that PyG returns. Under autocast, its weights have this `dtype`."""
    out, weights = output_and_weights(attention, attention.spec.dropout)
    pair, weights = attention_result(given, attention.graph, weights.to(dtype), loops)
    return through_weights(attention, out, weights), pair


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
