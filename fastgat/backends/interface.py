"""What an operator hands to a backend. Everything here has been checked.

A tensor has at most one batch axis B in front of the shape given. Edge terms may lack it or have size 1
there and on the head axis. Their edge axis is indexed by edge id: the position in `graph.edge_index`,
or i * N_src + j on a dense graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """The differentiable arguments of attention. `att` tells GATv2 (second shape) from GAT (first)."""

    value: Tensor  # [N_src, H, D]
    src: Tensor | None  # score_src [N_src, H], or x_src [N_src, H, C]
    dst: Tensor | None  # score_dst [N_dst, H], or x_dst [N_dst, H, C]
    att: Tensor | None  # None, or [H, C], never batched
    edge_term: Tensor | None  # edge_score [E, H], or edge_feat [E, H, C]
    edge_bias: Tensor | None  # [E, H]
    edge_weight: Tensor | None  # [E, H]


class Options(NamedTuple):
    slope_above: float  # LeakyReLU(z) = z * (slope_above if z > 0 else slope_below)
    slope_below: float
    dropout: float
    is_dense: bool
    return_attention: bool


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of scores, weights and sums for values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dropout_rule(rate: float) -> tuple[int, float]:
    """(threshold, scale): a weight is kept, times scale, if its 32-bit hash is at least threshold."""
    return min(round(rate * 2**32), 2**32 - 1), 0.0 if rate == 1 else 1 / (1 - rate)
