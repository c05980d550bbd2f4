"""Attention in two steps, for a caller who asks for its weights.

In PyG and DGL the output is computed from the very tensor that is returned, so the output has a gradient by
it, and a hook on it changes the gradients before it. Neither step makes a tensor `[E, H, D]`.
"""

from typing import Any

import torch
from torch import Tensor

from fastgat._torch import is_eager
from fastgat.backends.interface import Inputs
from fastgat.ops import aggregate, dot_attention, feature_dropout
from fastgat.ops.layer_steps import Attention


def output_and_weights(attention: Attention, dropout: float) -> tuple[Tensor, Tensor]:
    """The first step: the weights, and an output without a gradient, which `through_weights` takes."""
    value, *others, edge_value = attention.inputs
    inputs: Any = (value.detach(), *others, edge_value)
    if not attention.is_rounding_kept:  # nothing reads the output, so it needs no channels
        inputs = (value.detach()[..., :0], *others, None)
    out, weights = attention.run(Inputs(*inputs), dropout, True)
    return out.detach(), weights


def weighted_sum(attention: Attention, weights: Tensor) -> Tensor:
    """The second step: `[..., N_dst, H, D]` from `weights [..., E, H]`."""
    graph: Any = attention.graph
    value, attr, matrix = attention.inputs.value, attention.inputs.edge_attr, attention.inputs.edge_value
    if matrix is None:
        return aggregate(value, graph, "sum", edge_weight=weights, heads=True)
    # Only `dot_attention` adds edge features to the values. Queries without channels give each edge the
    # softmax 1 / degree, so a factor of weight × degree leaves just the weight.
    degree = graph.in_degree[graph.edge_index[1]].unsqueeze(-1)
    query = value.new_zeros((graph.num_dst, value.shape[1], 0))
    factors = weights.to(torch.promote_types(weights.dtype, torch.float32)) * degree
    key = value.detach()[..., :0]
    return dot_attention(query, key, value, graph, edge_attr=attr, edge_value=matrix, edge_weight=factors)


def through_weights(attention: Attention, out: Tensor, weights: Tensor) -> Tensor:
    """The second step after `output_and_weights`: an output like `out` that has a gradient by `weights`."""
    again = weighted_sum(attention, weights)
    if attention.is_rounding_kept and is_eager(again, out):
        # The two round differently, and asking for the weights should not change the output.
        again.detach().copy_(out)
    return again


def with_undropped_weights(attention: Attention) -> tuple[Tensor, Tensor]:
    """Both steps, for a layer that returns its weights from before dropout."""
    out, weights = output_and_weights(attention, 0.0)
    if rate := attention.spec.dropout:
        return weighted_sum(attention, feature_dropout(weights, rate)), weights
    return through_weights(attention, out, weights), weights


def for_each_head(att: Tensor, shape: tuple[int, int], x: Tensor) -> Tensor:
    """An attention vector as `[1, H, D]`, for the features `x`.

    The stock layers broadcast and promote it. So users assign other shapes, and DGL makes it float32
    whatever the default dtype.
    """
    if att.dtype != x.dtype:
        att = att.to(torch.promote_types(att.dtype, x.dtype))
    return att if att.shape == (1, *shape) else att.expand(1, 1, *shape).squeeze(0)
