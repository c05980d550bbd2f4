"""What a program of the sparse kernels works on, and how it reads and writes.

Every block has the axes [head, row, edge, column]. Triton deals a warp's lanes to the contiguous axis and
then to the others from the left, so the edges stay in one thread's registers and their sums need no shuffle.

The grid is [hub probes, then rows; blocks of heads times pieces; samples].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton import arguments
from fastgat.backends.triton.arguments import Shape, View

STRIDE_TAG = tl.constexpr(arguments.STRIDE_TAG)
# Candidates that a step of the search for a slot's row tests at once.
FAN = tl.constexpr(16)


class Tile(NamedTuple):
    sample: Any
    head: Any
    piece: Any
    row: Any  # the nodes
    is_live: Any  # whether this program writes the row's result
    begin: Any  # the first slot to walk; when merging, the first probe
    length: Any  # 0 unless live
    is_chunk: Any  # whether the program has chunks of hubs, whose results are partial
    record: Any  # the row of the result, in a contiguous [samples * (probes if is_chunk else nodes), ...]
    partials: Any  # the sample's first record among the partial results


@triton.jit
def row_of_slot(ptr: tl.tensor, count: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The last row that begins at or before the slot."""
    row = tl.full(slot.shape, 0, tl.int64)
    span = count.to(tl.int64)
    while span > 1:
        span = (span + (FAN - 1)) // FAN
        candidate = row + tl.arange(0, FAN)[:, None, None, None] * span
        begun = tl.load(ptr + tl.minimum(candidate, count)) <= slot  # ptr[count] is past every slot
        row += (tl.sum(begun.to(tl.int64), 0, keep_dims=True) - 1) * span
    return row


@triton.jit
def locate(
    ptr: tl.tensor,
    count: tl.tensor,
    probes: tl.tensor,
    first_part: tl.tensor,
    first_sample: tl.tensor,
    shape: Shape,
    merge: tl.constexpr,
) -> Tile:
    """Rows that are no hubs, or chunks of hubs, cut and found as in csrc/common/hubs.h.

    With `merge`, whole hubs: each belongs to the probe of its first chunk.
    """
    program = tl.program_id(0).to(tl.int64)
    sample = tl.program_id(2).to(tl.int64) + first_sample
    part = tl.program_id(1).to(tl.int64) + first_part
    head = part // shape.pieces * shape.head_block + tl.arange(0, shape.head_block)[:, None, None, None]
    lane = tl.arange(0, shape.rows)[None, :, None, None]
    probe = program * shape.rows + lane
    probing = (probes + (shape.rows - 1)) // shape.rows  # these programs go first, since they run longest
    is_chunk = program < probing
    if is_chunk:
        row = row_of_slot(ptr, count, tl.minimum(probe, probes - 1) * shape.chunk)
        is_live = probe < probes
    else:
        row = probe - probing * shape.rows
        is_live = row < count
    begin = tl.load(ptr + row, is_live, 0).to(tl.int64)
    length = tl.load(ptr + row + 1, is_live, 0) - begin
    record = sample * count + row
    if is_chunk:
        chunk, chunks = (probe * shape.chunk - begin) // shape.chunk, length // shape.chunk
        is_live = is_live & (chunks > 1) & (chunk < chunks)
        if merge:
            is_live = is_live & (chunk == 0)
            begin, length = probe, chunks
        else:
            begin += chunk * shape.chunk
            length = tl.where(chunk + 1 < chunks, shape.chunk, length - chunk * shape.chunk)
            record = sample * probes + probe
    else:
        is_live = is_live & (length < 2 * shape.chunk)
    length = tl.where(is_live, length, 0).to(tl.int32)
    if merge:
        is_chunk = probes < 0
    return Tile(
        sample, head, part % shape.pieces, row, is_live, begin, length, is_chunk, record, sample * probes
    )


@triton.jit
def slots(tile: Tile, done: tl.tensor, shape: Shape) -> tuple:
    """The next step's slots of each row, and which of them exist."""
    step = done + tl.arange(0, shape.edges)[None, None, :, None]
    return tile.begin + step, step < tile.length


@triton.jit
def columns(piece: tl.tensor, block: tl.constexpr, shape: Shape) -> tl.tensor:
    column = tl.arange(0, block)[None, None, None, :]
    if shape.pieces > 1:
        column = piece * block + column
    return column


@triton.jit
def within(mask: tl.tensor, tile: Tile, column: tl.tensor, width: tl.constexpr, shape: Shape) -> tl.tensor:
    """Adds the bounds of heads and columns to a mask, where a block can cross them."""
    if shape.heads % shape.head_block != 0:
        mask = mask & (tile.head < shape.heads)
    if width != column.shape[3] * shape.pieces:
        mask = mask & (column < width)
    return mask


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def row_at(view: View, index: tl.tensor, tile: Tile) -> tl.tensor:
    """The index is an int64."""
    sample = view.data + tile.sample * ((view.batch_stride >> 4) - STRIDE_TAG) * view.unit
    return sample + index * view.row_stride * view.unit


@triton.jit
def gather(
    view: View,
    index: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    width: tl.constexpr,
    shape: Shape,
) -> tl.tensor:
    """view[sample, index, head, column] in the sum dtype, and 0 outside the mask."""
    data = row_at(view, index, tile) + (tile.head * width + column)
    return widen(tl.load(data, within(mask, tile, column, width, shape), 0.0))


@triton.jit
def gather_heads(view: View, index: tl.tensor, mask: tl.tensor, tile: Tile, shape: Shape) -> tl.tensor:
    """For a view with one number per head, which every piece reads."""
    if shape.heads % shape.head_block != 0:
        mask = mask & (tile.head < shape.heads)
    return tl.load(row_at(view, index, tile) + tile.head * view.head_stride, mask, 0.0)


@triton.jit
def read(
    data: tl.tensor,
    record: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    width: tl.constexpr,
    shape: Shape,
) -> tl.tensor:
    """From a contiguous [records, H, width] in the sum dtype."""
    data += (record * shape.heads + tile.head) * width + column
    return tl.load(data, within(mask, tile, column, width, shape), 0.0)


@triton.jit
def read_heads(data: tl.tensor, record: tl.tensor, mask: tl.tensor, tile: Tile, shape: Shape) -> tl.tensor:
    if shape.heads % shape.head_block != 0:
        mask = mask & (tile.head < shape.heads)
    return tl.load(data + record * shape.heads + tile.head, mask, 0.0)


@triton.jit
def write(
    data: tl.tensor,
    record: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
    width: tl.constexpr,
    shape: Shape,
) -> None:
    """This piece's columns of a contiguous [records, H, width]. So one piece writes a width of 1."""
    column = columns(tile.piece, x.shape[3], shape)
    data += (record * shape.heads + tile.head) * width + column
    tl.store(data, x.to(data.dtype.element_ty), within(mask, tile, column, width, shape))


@triton.jit
def over_edges(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 2, keep_dims=True)
