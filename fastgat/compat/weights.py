"""Attention in two steps, for a caller who asks for its weights.

In PyG and DGL the output is computed from the very tensor that is returned, so the output has a gradient by
it, and a hook on it changes the gradients before it. Neither step makes a tensor `[E, H, D]`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat._torch import is_traced, is_transformed
from fastgat.graph import Graph
from fastgat.ops import aggregate, feature_dropout


def output_and_weights(attention: Callable[..., Any], value: Tensor) -> tuple[Tensor, Tensor]:
    """The first step, by an operator that lacks only its `value`. The output has no gradient."""
    out, weights = attention(value=value.detach(), return_attention=True)
    return out.detach(), weights


def weighted_sum(weights: Tensor, value: Tensor, graph: Graph) -> Tensor:
    """The second step: `[..., N_dst, H, D]` from `weights [..., E, H]`."""
    by_head = aggregate(value.transpose(-2, -3), graph, "sum", edge_weight=weights.transpose(-1, -2))
    return by_head.transpose(-2, -3).contiguous()


def through_weights(
    out: Tensor, weights: Tensor, value: Tensor, graph: Graph, total: Any = weighted_sum
) -> Tensor:
    """`out` again, now from `weights`."""
    again = total(weights, value, graph)
    if not (is_traced(again, out) or is_transformed()):
        # The two round differently, and asking for the weights should not change the output.
        again.detach().copy_(out)
    return again


def with_undropped_weights(
    attention: Callable[..., Any], value: Tensor, graph: Graph, rate: float, total: Any = None
) -> tuple[Tensor, Tensor]:
    """Both steps, for a layer that returns its weights from before dropout."""
    out, weights = output_and_weights(attention, value)
    total = total or weighted_sum
    if rate:
        return total(feature_dropout(weights, rate), value, graph), weights
    return through_weights(out, weights, value, graph, total), weights


def for_each_head(att: Tensor, shape: tuple[int, int], x: Tensor) -> Tensor:
    """An attention vector as `[1, H, D]`, for the features `x`.

    The stock layers broadcast and promote it. So users assign other shapes, and DGL makes it float32
    whatever the default dtype.
    """
    if att.dtype != x.dtype:
        att = att.to(torch.promote_types(att.dtype, x.dtype))
    return att if att.shape == (1, *shape) else att.expand(1, 1, *shape).squeeze(0)
