"""A mask's edges as rows for the sparse kernels, with no wait for the GPU: for `aggregate` and `edge_attr`.

The host does not know how many edges there are. So every row gets a slot for each column, of which its edges
fill the first, and every row gets the same number of chunks in the plan (see graph/plan.py). A row with few
edges is no hub, and leaves its chunks empty. The slots take four bytes for each pair, during one pass.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgat.graph import plan
from fastgat.graph.mask import Mask

# A program lists this many rows, and looks at this many columns of each in one step.
ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(128)
# Rows are cut only until there are this many chunks. More fill a GPU better, and need more scratch.
ENOUGH_CHUNKS = 1 << 13


class ListedMask(NamedTuple):
    """In place of `Rows`. The tensors show the first sample's part, and any others follow it in memory."""

    ptr: Tensor  # [rows + 1]: each row's number of edges, and one unused
    neighbor: Tensor
    plan: Tensor  # a `begin` that is a slot counts from the first slot of its row
    num_chunks: int
    row_slots: int  # from one row's slots to the next's. It is 0 for all pairs, whose rows share one list
    is_batched: bool  # whether each sample has a mask of its own
    are_sources: bool
    edge: None = None  # an edge's id follows from its two ends


class Listing(NamedTuple):
    degree: Any
    neighbor: Any
    plan: Any


@triton.jit
def _write_entry(plan: tl.tensor, index: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for field in tl.static_range(4):
        tl.store(plan + 4 * index + field, fields[field].to(tl.int32), mask)


@triton.jit(do_not_specialize=["rows", "columns", "parts", "hub_degree"])
def fastgat_list(
    bits: tl.tensor,
    tensors: Listing,
    are_sources: tl.constexpr,
    rows: tl.int64,
    columns: tl.int64,
    parts: tl.int64,
    hub_degree: tl.int64,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), (rows + (ROWS - 1)) // ROWS
    sample, row = program // blocks, program % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    exists, zeros = row < rows, row * 0
    if bits is None:
        degree = zeros + columns
    else:
        degree, first = zeros, columns * 0
        while first < columns:
            column = first + tl.arange(0, COLUMNS)[None, :]
            if are_sources:
                target, src, row_words = sample * columns + column, row, (rows + 31) // 32
            else:
                target, src, row_words = sample * rows + row, column, (columns + 31) // 32
            word = tl.load(bits + target * row_words + src // 32, exists & (column < columns), 0)
            is_edge = (word >> (src % 32).to(tl.int32)) & 1
            slot = (sample * rows + row) * columns + degree + (tl.cumsum(is_edge, 1) - 1)
            tl.store(tensors.neighbor + slot, column.to(tl.int32), is_edge != 0)
            degree += tl.sum(is_edge, 1, keep_dims=True)
            first += COLUMNS
    tl.store(tensors.degree + sample * (rows + 1) + row, degree.to(tl.int32), exists)

    own_plan, is_hub = tensors.plan + 4 * sample * rows * (parts + 1), (degree >= hub_degree) & (parts > 0)
    in_chunks, own_parts = tl.where(is_hub, degree, 0), tl.where(is_hub, parts, 0)
    _write_entry(own_plan, rows * parts + row, (row, row * own_parts, degree - in_chunks, own_parts), exists)
    part = parts * 0
    while part < parts:
        low, high = part * in_chunks // parts, (part + 1) * in_chunks // parts
        _write_entry(own_plan, row * parts + part, (row, low, high - low, zeros), exists)
        part += 1


def listed(mask: Mask, are_sources: bool) -> ListedMask:
    rows, columns = (mask.num_src, mask.num_dst) if are_sources else (mask.num_dst, mask.num_src)
    samples, length = math.prod(mask.batch_shape), plan.chunk_length()
    parts = min(columns // length, math.isqrt(columns), ENOUGH_CHUNKS // max(samples * rows, 1))
    parts = parts if parts > 1 else 0
    bits = None if mask.is_all_pairs else mask.bits.contiguous()
    degree, entries = (mask.bits.new_empty(samples, *n) for n in ((rows + 1,), (rows * (parts + 1), 4)))
    if bits is None:
        neighbor = torch.arange(columns, dtype=torch.int32, device=degree.device)
    else:
        neighbor = bits.new_empty(samples * rows * columns)
    if programs := samples * triton.cdiv(rows, ROWS.value):
        sizes = rows, columns, parts, max(2 * length, parts)
        with torch.cuda.device(degree.get_device()):
            fastgat_list[(programs,)](bits, Listing(degree, neighbor, entries), are_sources, *sizes)
    row_slots = 0 if bits is None else columns
    return ListedMask(degree[0], neighbor, entries[0], rows * parts, row_slots, samples > 1, are_sources)
