"""What an operator hands to a backend. Everything here has been checked.

A tensor has at most one batch axis B in front of the shape given. Edge terms may lack it or have size 1
there and on the head axis. Their edge axis is indexed by edge id: the position in `graph.edge_index`,
or i * N_src + j on a dense graph.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastgat.graph.structure import Rows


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
    slope_above: float  # LeakyReLU(z) = z * (slope_above if z > 0 else slope_below); 1 for GATv2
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
    stats: Tensor | None  # [N_dst, 2, H]: each row's shift, and 1 / its sum of exp(score - shift), or 0
    sums: Tensor | None = None  # [N_dst, 2, H * D]: what else forward may save; see cpu_plain.py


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


class Gather(NamedTuple):
    """The messages of `aggregate`, forward or backward. The slot of edge e and neighbour j carries

        message[f] = weight[e] * scale[j] * features[j, f], or exactly 0 unless chosen[j, f] == e

    in the sum dtype, where what is None is left out. Tensors but `scale` have a batch axis exactly if
    `features` has. F is a `padded_width` with stride 1; other strides are arbitrary, 0 included.
    """

    rows: Rows  # by target in forward, by source in backward; never empty of rows
    reduce: str  # "sum", "mean" or "max". Only "sum" comes with `scale` or `chosen`, and never with both
    features: Tensor  # [neighbours, F], of any of the four dtypes
    weight: Tensor | None  # [E], in the sum dtype
    scale: Tensor | None  # [neighbours], in the sum dtype, contiguous
    chosen: Tensor | None  # [neighbours, F], int32, contiguous


class AggregateKernels(Protocol):
    """What a fused backend adds for `aggregate`. Its functions fill contiguous tensors, in a fixed order."""

    def padded_width(self, width: int, dtype: torch.dtype) -> int: ...

    def gather(self, call: Gather, out: Tensor, winner: Tensor | None) -> None:
        """Reduce each row's messages into out [rows, F], of the features' dtype. An empty row gives 0.

        "max" may be given `winner` [rows, F], int32, for the edge of the first slot that holds the largest
        message, or -1 in an empty row. NaN is larger than all else, and -inf can win.
        """

    def edge_dots(self, call: Gather, own: Tensor, dots: Tensor) -> None:
        """Fill dots [E], in the sum dtype, with each edge's sum over f of message[f] * own[row, f].

        A feature that is not `chosen` adds exactly 0. `own` [rows, F] is laid out like the features.
        `call.weight` is None, `call.reduce` is "sum", and E is at least 1.
        """


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of scores, weights and sums for values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dropout_rule(rate: float) -> tuple[int, float]:
    """(threshold, scale): a weight is kept, times scale, if its 32-bit hash is at least threshold."""
    return min(round(rate * 2**32), 2**32 - 1), 0.0 if rate == 1 else 1 / (1 - rate)
