"""Attention in two steps, for a caller who asks for its weights.

In PyG and DGL the output is computed from the very tensor that is returned, so the output has a gradient by
it, and a hook on it changes the gradients before it. Neither step makes a tensor `[E, H, D]`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastgat.graph import Graph
from fastgat.ops import aggregate


def weights_alone(attention: Callable[..., Any], value: Tensor) -> Tensor:
    """The weights `[..., E, H]` of `attention`, an operator that has all of its arguments but `value`."""
    return attention(value=value.detach()[..., :0], return_attention=True)[1]


def weighted_sum(value: Tensor, graph: Graph, weights: Tensor) -> Tensor:
    """Sum `value [..., N_src, H, D]` with `weights [..., E, H]` to `[..., N_dst, H, D]`."""
    by_head = aggregate(value.transpose(-2, -3), graph, "sum", edge_weight=weights.transpose(-1, -2))
    return by_head.transpose(-2, -3).contiguous()


def for_each_head(att: Tensor, heads: int, width: int) -> Tensor:
    """An attention vector as `[1, H, D]`. The stock layers broadcast it, so users assign other shapes."""
    return att if att.shape == (1, heads, width) else att.expand(1, 1, heads, width).squeeze(0)
