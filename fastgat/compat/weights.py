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
from fastgat.ops import aggregate


def output_and_weights(attention: Callable[..., Any], value: Tensor) -> tuple[Tensor, Tensor]:
    """The first step, by an operator that lacks only its `value`. The output has no gradient."""
    out, weights = attention(value=value.detach(), return_attention=True)
    return out.detach(), weights


def through_weights(out: Tensor, weights: Tensor, value: Tensor, graph: Graph) -> Tensor:
    """`out [..., N_dst, H, D]` again, now as the sum of `value` with `weights [..., E, H]`."""
    by_head = aggregate(value.transpose(-2, -3), graph, "sum", edge_weight=weights.transpose(-1, -2))
    total = by_head.transpose(-2, -3).contiguous()
    if not (is_traced(total, out) or is_transformed()):
        # The two round differently, and asking for the weights should not change the output.
        total.detach().copy_(out)
    return total


def for_each_head(att: Tensor, shape: tuple[int, int], x: Tensor) -> Tensor:
    """An attention vector as `[1, H, D]`, for the features `x`.

    The stock layers broadcast and promote it. So users assign other shapes, and DGL makes it float32
    whatever the default dtype.
    """
    if att.dtype != x.dtype:
        att = att.to(torch.promote_types(att.dtype, x.dtype))
    return att if att.shape == (1, *shape) else att.expand(1, 1, *shape).squeeze(0)
