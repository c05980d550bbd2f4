"""What a program of the sparse kernels works on, and how it reads and writes.

row      a node with its edges
hub      a row so long that the graph's plan cuts it into chunks, whose results a second launch merges
tile     the few rows, or the few chunks, that a program walks together
piece    one block of a head's columns. Only a very wide head has more than one
section  one piece of one block of heads

The grid's axes are the tiles (those of chunks first), the sections and the samples.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton import arguments
from fastgat.backends.triton.arguments import Problem, Shape, View
from fastgat.backends.triton.axes import COLUMN, EDGE, HEAD, ROW, along

STRIDE_TAG = tl.constexpr(arguments.STRIDE_TAG)


class Tile(NamedTuple):
    sample: Any
    mask_sample: Any  # the sample, if each has a mask of its own, and else 0
    number: Any  # of the tile, among those of all samples
    section: Any
    head: Any
    piece: Any  # the one whose columns this program writes
    row: Any  # the ids of the nodes whose edges the program walks
    is_live: Any  # whether this program writes the row's result
    begin: Any  # a row's first slot, or position in `problem.neighbor`. In a merge, its first chunk
    length: Any  # its number of slots or chunks. A row that is not live has none to walk
    is_chunk: Any  # whether the tile holds chunks, whose results are partial
    record: Any  # the row of the result, in a contiguous [samples * (chunks if is_chunk else nodes), ...]
    partials: Any  # the sample's first record among the partial results


class Counts(NamedTuple):
    """Of the rows that a launch walks."""

    rows: Any
    chunks: Any  # of all hubs together
    has_plan: Any
    row_slots: Any  # this and the next: see `ListedMask` in dense/listing.py
    is_batched: Any


@triton.jit
def tiles_of(items: tl.tensor, shape: Shape) -> tl.tensor:
    return (items + (shape.rows - 1)) // shape.rows


@triton.jit
def locate(
    problem: Problem,
    counts: Counts,
    index: tl.tensor,
    section: tl.tensor,
    sample: tl.tensor,
    shape: Shape,
    merge: tl.constexpr,
) -> Tile:
    """The tile of that index. It holds entries of the plan (see graph/plan.py): only chunks, or only rows.

    With `merge` it holds hubs. Without a plan, the rows come in the order of their ids.
    """
    count, chunks = counts.rows, counts.chunks
    head = section // shape.pieces * shape.head_block + along(shape.head_block, HEAD)
    # The chunks go first, since they run longest. A merge has no tiles of chunks.
    chunk_tiles = chunks * 0 if merge else tiles_of(chunks, shape)
    is_chunk = index < chunk_tiles
    item = tl.where(is_chunk, index, index - chunk_tiles) * shape.rows
    item += along(shape.rows, ROW)
    is_live = item < tl.where(is_chunk, chunks, count)
    mask_sample, plan = sample * counts.is_batched, problem.plan
    if problem.edge is None:
        plan += 4 * mask_sample * (chunks + count)
    if counts.has_plan != 0:
        entry = plan + 4 * (item + tl.where(is_chunk, 0, chunks))
        row = tl.load(entry, is_live, 0).to(tl.int64)
        begin = tl.load(entry + 1, is_live, 0)
        parts = tl.load(entry + 3, is_live, 0)
        length = parts if merge else tl.load(entry + 2, is_live, 0)  # a hub's own entry has no slots
        is_live = is_live & (parts > 0 if merge else parts == 0)
    else:
        row = item
        begin = tl.load(problem.ptr + row, is_live, 0)
        length = tl.load(problem.ptr + row + 1, is_live, 0) - begin
    partials = sample * chunks
    record = tl.where(is_chunk, partials + item, sample * count + row)
    number = sample * (chunk_tiles + tiles_of(count, shape)) + index
    piece, begin = section % shape.pieces, begin.to(tl.int64)
    if problem.edge is None and not merge:
        begin += (mask_sample * count + row) * counts.row_slots
    return Tile(
        sample,
        mask_sample,
        number,
        section,
        head,
        piece,
        row,
        is_live,
        begin,
        length,
        is_chunk,
        record,
        partials,
    )


@triton.jit
def slots(tile: Tile, done: tl.tensor, shape: Shape) -> tuple:
    """The next step's slots of each row, and which of them exist."""
    step = done + along(shape.edges, EDGE)
    return tile.begin + step, step < tile.length


@triton.jit
def chunks_at(tile: Tile, done: tl.tensor, shape: Shape) -> tuple:
    """When merging: the next step's records of partial results, and which of them exist."""
    chunk, mask = slots(tile, done, shape)
    return tile.partials + chunk, mask


@triton.jit
def columns(piece: tl.tensor, size: tl.constexpr, shape: Shape) -> tl.tensor:
    column = along(size, COLUMN)
    if shape.pieces > 1:
        column = piece * size + column
    return column


@triton.jit
def within(mask: tl.tensor, tile: Tile, column: tl.tensor, width: tl.constexpr, shape: Shape) -> tl.tensor:
    """Adds the bounds of heads and columns to a mask, where a block can cross them."""
    if shape.heads % shape.head_block != 0:
        mask = mask & (tile.head < shape.heads)
    if width != column.shape[COLUMN] * shape.pieces:
        mask = mask & (column < width)
    return mask


@triton.jit
def widen(block: tl.tensor) -> tl.tensor:
    """The block in the dtype in which it is summed."""
    if block.dtype != tl.float64:
        block = block.to(tl.float32)
    return block


@triton.jit
def row_at(view: View, index: tl.tensor, tile: Tile) -> tl.tensor:
    """The address of view[sample, index]. The index is an int64, so the offset cannot overflow."""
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
def write_rows(view: View, block: tl.tensor, tile: Tile, width: tl.constexpr, shape: Shape) -> None:
    """Writes this piece's columns of view[sample, row] for the tile's rows. Their elements are adjacent."""
    column = columns(tile.piece, block.shape[COLUMN], shape)
    data = row_at(view, tile.row, tile) + (tile.head * width + column)
    tl.store(data, block.to(data.dtype.element_ty), within(tile.is_live, tile, column, width, shape))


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
    """Reads a contiguous [records, H, width] in the sum dtype, and gives 0 outside the mask."""
    data += (record * shape.heads + tile.head) * width + column
    return tl.load(data, within(mask, tile, column, width, shape), 0.0)


@triton.jit
def read_heads(data: tl.tensor, record: tl.tensor, mask: tl.tensor, tile: Tile, shape: Shape) -> tl.tensor:
    """As `read`, for [records, H], which every piece reads."""
    if shape.heads % shape.head_block != 0:
        mask = mask & (tile.head < shape.heads)
    return tl.load(data + record * shape.heads + tile.head, mask, 0.0)


@triton.jit
def write(
    data: tl.tensor,
    record: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
    width: tl.constexpr,
    shape: Shape,
) -> None:
    """Writes this piece's columns of a contiguous [records, H, width]. Only piece 0 writes a width of 1."""
    column = columns(tile.piece, block.shape[COLUMN], shape)
    data += (record * shape.heads + tile.head) * width + column
    tl.store(data, block.to(data.dtype.element_ty), within(mask, tile, column, width, shape))
