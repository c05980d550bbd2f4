"""The two sums that GAT's forward can save, so that the pass over targets walks no edges.

csrc/cuda/targets.cu derives them. With sum+ over a target's edges whose src + dst is positive:

    centred_i = sum+ P_ij k_ij value_j - out_i sum+ P_ij
    delta_i = <d_out_i, out_i>    d_dst_i = (slope_above - slope_below) <d_out_i, centred_i>
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape
from fastgat.backends.triton.axes import full, over_columns
from fastgat.backends.triton.edges import constants_of, value_piece
from fastgat.backends.triton.formulas import divided, inverse_of
from fastgat.backends.triton.rows import Tile, columns, read, read_heads, write, write_rows


@triton.jit
def save_sums(
    sums: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    out_above: tl.tensor,
    total_above: tl.tensor,
    tile: Tile,
    shape: Shape,
) -> None:
    """From the sums of the softmax's numerators. `centred` is 0 where all src + dst have one sign."""
    inverse_sum = inverse_of(total)
    centred = (out_above - out * divided(total_above, total)) * inverse_sum
    write(sums, 2 * tile.record, out * inverse_sum, tile.is_live, tile, shape.width, shape)
    write(sums, 2 * tile.record + 1, centred, tile.is_live, tile, shape.width, shape)


class TargetsFromSums(NamedTuple):
    delta: Any
    d_dst: Any  # a View
    sums: Any
    stats: Any
    d_out: Any
    end: None = None  # must come last: see View


@triton.jit
def targets_from_sums(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: TargetsFromSums, shape: Shape
) -> None:
    constants = constants_of(numbers, tl.float32)
    # An empty row has zero gradients whatever its d_out.
    has_weights = read_heads(tensors.stats, 2 * tile.record + 1, tile.is_live, tile, shape) != 0
    delta = full(0, 1, 1, tl.float32, shape)
    d_dst = full(0, 1, 1, tl.float32, shape)
    piece = tile.piece * 0
    while piece < shape.pieces:
        column = columns(piece, shape.width_block, shape)
        d_out = value_piece(tensors.d_out, tile.row, tile.is_live, tile, piece, shape)
        out = read(tensors.sums, 2 * tile.record, tile.is_live, tile, column, shape.width, shape)
        centred = read(tensors.sums, 2 * tile.record + 1, tile.is_live, tile, column, shape.width, shape)
        delta += over_columns(out * d_out)
        d_dst += over_columns(centred * d_out)
        piece += 1
    d_dst *= constants.slope_above - constants.slope_below
    write(tensors.delta, tile.record, tl.where(has_weights, delta, 0.0), tile.is_live, tile, 1, shape)
    write_rows(tensors.d_dst, tl.where(has_weights, d_dst, 0.0), tile, 1, shape)
