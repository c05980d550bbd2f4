"""What an operator hands to a backend. Everything here has been checked.

A tensor has at most one batch axis B in front of the shape given. Edge terms may lack it or have size 1
there and on the head axis. Their edge axis is indexed by edge id: the position in `graph.edge_index`,
or i * N_src + j on a dense graph.
"""

from typing import Any, NamedTuple, Protocol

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


class Call(NamedTuple):
    """One attention problem as the kernels see it. Tensors have a batch axis exactly if `value` has.

    Features (value, x_src, x_dst, edge_feat and their gradients) have value's dtype, and the H × width
    elements of each node or edge are contiguous. All else has the sum dtype, and a head stride of 0 or 1.
    Batch and row strides are arbitrary, 0 included. `inputs.src` and `inputs.dst` are never None.
    """

    inputs: Inputs
    structure: Any  # a Structure; for tiled kernels a Mask, whose batch axis may be absent
    options: Options
    seed: Tensor | None  # one int64 on the device; None without dropout
    stats: Tensor | None  # [N_dst, 2, H]: each row's largest score (0 if -inf) and 1 / its sum (0 if 0)


class Kernels(Protocol):
    """A fused backend. Its functions fill contiguous tensors; on a dense graph, per-edge ones are zeroed.

    Tiled kernels differ in one thing. Their gradients of edge terms have the sum dtype, and stride 0 along
    the batch or head axis where the input was shared: they add to these, in a fixed order.
    """

    def padded_width(self, width: int, dtype: torch.dtype) -> int:
        """The D or C, at least 1, to which features are padded with zeros."""

    def forward(self, call: Call, out: Tensor) -> None:
        """Fill `out` and, unless it is None, `call.stats`."""

    def weights(self, call: Call, attention: Tensor) -> None:
        """Fill attention [edge ids, H], in the sum dtype, from `call.stats`."""

    def backward(self, call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        """Fill `grads`, which are shaped like `call.inputs`. Those of edge terms may be None."""


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of scores, weights and sums for values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dropout_rule(rate: float) -> tuple[int, float]:
    """(threshold, scale): a weight is kept, times scale, if its 32-bit hash is at least threshold."""
    return min(round(rate * 2**32), 2**32 - 1), 0.0 if rate == 1 else 1 / (1 - rate)
