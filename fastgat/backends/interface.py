"""What an operator hands to a backend. Everything here has been checked.

A tensor has at most one batch axis B in front of the shape given. Edge terms may lack it or have size 1
there and on the head axis. Their edge axis is indexed by edge id: the position in `graph.edge_index`,
or i * N_src + j on a dense graph.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastgat.graph.mask import Mask
from fastgat.graph.structure import Rows


class Inputs(NamedTuple):
    """The differentiable arguments of attention. The second shapes are those of a score with channels."""

    value: Tensor  # [N_src, H, D]
    src: Tensor | None  # [N_src, H], or [N_src, H, C]
    dst: Tensor | None  # [N_dst, H], or [N_dst, H, C]
    att: Tensor | None  # [H, C], never batched
    edge_term: Tensor | None  # [E, H], or [E, H, C]
    edge_bias: Tensor | None  # [E, H]
    edge_weight: Tensor | None  # [E, H]
    edge_attr: Tensor | None = None  # [E, F], with no head axis
    edge_key: Tensor | None = None  # [H, C, F], never batched
    edge_value: Tensor | None = None  # [H, D, F], never batched

    def is_plain(self) -> bool:
        """Whether no input has a row for each edge. "Plain" means this everywhere."""
        return (
            self.edge_term is None
            and self.edge_bias is None
            and self.edge_weight is None
            and self.edge_attr is None
        )


class Options(NamedTuple):
    slope_above: float  # LeakyReLU(z) = z * (slope_above if z > 0 else slope_below); 1 for GATv2
    slope_below: float
    dropout: float
    is_dense: bool
    return_attention: bool
    score: str  # a name in scores.py
    backend: str
    scale: float = 1.0  # of the dot product


class Saving(enum.IntEnum):
    """What forward keeps for backward."""

    NOTHING = 0
    NEEDED = 1  # of shapes that do not depend on the number of edges, as a compiler asks
    ALL = 2  # also what only spares backward some work


class Projected(NamedTuple):
    """What the kernels know of `edge_key` and `edge_value`. Each is a contiguous [N_dst, H, F] of sums.

    `edge_attr` then has the sum dtype too. Its F is a `padded_width` with stride 1, and its rows are aligned.
    With a the weights after dropout and `edge_weight`, and d_e the gradient of a score:

        e_ij        += <query_i, edge_attr_ij>     sums_i    = sum_j a_ij edge_attr_ij
        d_attention += <d_sums_i, edge_attr_ij>    d_query_i = sum_j d_e_ij edge_attr_ij
        d_edge_attr_ij = the sum over heads of d_e_ij query_i + a_ij d_sums_i
    """

    query: Tensor
    sums: Any = None  # for forward to fill
    d_sums: Any = None  # given to backward
    d_query: Any = None  # for backward to fill


class Call(NamedTuple):
    """One attention problem, from the public operator down to the launch.

    `fused.py` lays it out for the kernels. Their tensors then have a batch axis exactly if `value` has.
    Features (value, what has channels, and their gradients) have value's dtype, and the H × width elements of
    each node or edge are contiguous. All else has the sum dtype, and a head stride of 0 or 1. Batch and row
    strides are arbitrary, 0 included. `inputs.src` and `inputs.dst` are never None.
    """

    inputs: Inputs
    structure: Any  # a Structure or a Mask. Only tiles and kernels that `reads_masks` get a Mask
    options: Options
    seed: Tensor | None  # one int64 on the device; None without dropout
    stats: Tensor | None = None  # [N_dst, 2, H]: a row's shift, and 1 / its sum of exp(score - shift), or 0
    sums: Tensor | None = None  # [N_dst, 2, H * D] in float32: see `Kernels.saves_sums`
    attr_sums: Tensor | None = None  # with `edge_attr`: `Projected.sums` without padding, as forward saves it
    projected: Projected | None = None

    def num_edge_ids(self) -> int:
        structure = self.structure
        return structure.num_dst * structure.num_src if self.options.is_dense else structure.num_edges


@dataclass(eq=False)
class Kernels:
    """Attention's kernels. They fill contiguous tensors. A dense graph's per-edge ones are zeroed."""

    # (call, out): fills `out` and, unless they are None, `call.stats` and `call.sums`.
    forward: Callable[[Call, Tensor], None]
    # (call, attention): fills attention [edge ids, H], in the sum dtype, from `call.stats`.
    weights: Callable[[Call, Tensor], None]
    # (call, d_out, d_attention, grads): fills `grads`, shaped like `call.inputs`. Per-edge ones may be None.
    backward: Callable[[Call, Tensor, Tensor | None, Inputs], None]
    # The D or C, at least 1, to which features of a dtype are padded with zeros.
    padded_width: Callable[[int, torch.dtype], int] = lambda width, dtype: width or 1
    # Each row of features starts at a multiple of this many bytes.
    alignment: int = 1
    # Whether they can take a call that is not yet laid out, and are the faster choice for it.
    applies: Callable[[Call], bool] = lambda call: True
    # Whether forward should fill `call.sums`. Backward must give the same bits without them.
    saves_sums: Callable[[Call], bool] | None = None
    # Tiles differ in one thing. Their gradients of edge terms have the sum dtype, and stride 0 along the
    # batch or head axis where the input was shared: they add to these, in a fixed order.
    is_tiled: bool = False
    # Whether they take a Mask as it is, and so need no list from the host. For `Backend.GENERAL` that also
    # holds for `gather` and `edge_dots`.
    reads_masks: bool = False


class AggregateInputs(NamedTuple):
    value: Tensor  # [N_src, F]
    edge_weight: Tensor | None  # [E]


class AggregateOptions(NamedTuple):
    reduce: str
    backend: str


class AggregateCall(NamedTuple):
    """One call of `aggregate`. `fused_aggregate.py` turns it into `Gather`s."""

    inputs: AggregateInputs
    structure: Any  # a Structure or a Mask
    options: AggregateOptions
    seed: None = None


class MaskRows(NamedTuple):
    """A `Gather`'s rows on a dense graph. Its E counts all pairs, and `chosen` and winners name sources."""

    mask: Mask
    are_sources: bool


class Gather(NamedTuple):
    """The messages of `aggregate`, forward or backward. The slot of edge e and neighbour j carries

        message[f] = weight[e] * scale[j] * features[j, f], or exactly 0 unless chosen[j, f] == e

    in the sum dtype, where what is None is left out. `scale` has a Mask's batch axis; the others have
    one exactly if `features` has. F is a `padded_width` with stride 1; other strides are arbitrary,
    0 included.
    """

    rows: Rows | MaskRows  # by target in forward, by source in backward; never empty of rows
    reduce: str  # "sum", "mean" or "max". Only "sum" comes with `scale` or `chosen`, and never with both
    features: Tensor  # [neighbours, F], of any of the four dtypes
    weight: Tensor | None  # [E], in the sum dtype
    scale: Tensor | None  # [neighbours], in the sum dtype, contiguous
    chosen: Tensor | None  # [neighbours, F], int32, contiguous


class Backend(Protocol):
    """The package of a fused backend. Its functions fill contiguous tensors, in a fixed order."""

    # For any call on a sparse graph. They read `edge_attr` with `call.projected` for a linear score, and
    # otherwise with `edge_key`. `gather` and `edge_dots` share their layout.
    GENERAL: Kernels
    ADDITIVE: Kernels | None  # GAT's fast path, for the calls on a sparse graph to which it applies
    TILES: Kernels | None  # for dense graphs, with the scores of GAT and GATv2
    DOT_TILES: Kernels | None  # for dense graphs, with the dot product
    SORT: tuple[Callable[..., None], ...]  # a GPU's three kernels that build a graph: see edge_sort.py
    pack: Callable[..., None]  # a GPU's kernel that makes a mask's bits: see mask_packing.py

    def missing(self, device_type: str) -> str | None:
        """Why it cannot run on that type of device, or None."""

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
