"""The three kernels of backends/edge_sort.py, which explains them. Each element is an edge or a node."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastgat.backends.edge_sort import EdgeSort
from fastgat.graph.structure import Rows

_BLOCK = tl.constexpr(256)
# The places in `EdgeSort.counts`. The sources' chunks follow the targets'.
_HAS_BAD_ID, _HAS_EMPTY_ROW, _NUM_EDGES, _CHUNKS = map(tl.constexpr, range(4))
_SIZES = ["num_src", "num_dst", "given", "total", "chunk_length", "many_edges", "side"]


@triton.jit
def _indices() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)


@triton.jit(do_not_specialize=_SIZES[:4])
def fastgat_keys(
    num_src: tl.int64,
    num_dst: tl.int64,
    given: tl.int64,
    total: tl.int64,
    ids: tl.tensor,
    keys: tl.tensor,
    kept: tl.tensor,
    counts: tl.tensor,
) -> None:
    edge = _indices()
    is_given, is_real = edge < given, edge < total
    src = tl.where(is_given, tl.load(ids + edge, is_given, 0).to(tl.int64), edge - given)
    dst = tl.where(is_given, tl.load(ids + given + edge, is_given, 0).to(tl.int64), src)
    is_bad = is_real & ((src < 0) | (src >= num_src) | (dst < 0) | (dst >= num_dst))
    tl.store(counts + _HAS_BAD_ID + 0 * edge, 1, is_bad)
    is_kept = ~is_bad
    if kept is not None:
        is_kept &= ~is_given | (src != dst)
        tl.store(kept + edge, is_kept.to(tl.int32), is_real)
    tl.store(keys + edge, tl.where(is_kept, dst, num_dst) - num_dst - 1, is_real)
    tl.store(keys + total + edge, tl.where(is_kept, src, num_src), is_real)


@triton.jit
def _keys_below(keys: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """How many of `count` sorted keys are below each `limit`. All searches take the same number of steps."""
    low, left = 0 * limit, count
    while left > 1:
        half = left // 2
        low = tl.where(tl.load(keys + low + half - 1) < limit, low + half, low)
        left -= half
    return low + (tl.load(keys + low) < limit)


@triton.jit(do_not_specialize=_SIZES)
def fastgat_sorted_rows(
    num_src: tl.int64,
    num_dst: tl.int64,
    given: tl.int64,
    total: tl.int64,
    chunk_length: tl.int64,
    many_edges: tl.int64,
    keys: tl.tensor,
    kept: tl.tensor,
    counts: tl.tensor,
    sorted_keys: tl.tensor,
    order: tl.tensor,
    origin: tl.tensor,
    degree_keys: tl.tensor,
    parts: tl.tensor,
    ptr: tl.tensor,
    neighbor: tl.tensor,
    edge: tl.tensor,
    side: tl.int64,
) -> None:
    index, first, num_edges = _indices(), side * total, total
    if kept is not None:
        num_edges = tl.load(kept + total - 1).to(tl.int64)
    is_slot = index < num_edges
    listed = tl.load(order + first + index, is_slot, first) - first
    tl.store(neighbor + index, tl.load(keys + total - first + listed) + side * (num_dst + 1), is_slot)
    if kept is None:
        tl.store(edge + index, listed, is_slot)
    else:
        number = tl.load(kept + listed) - 1
        tl.store(edge + index, number, is_slot)
        tl.store(origin + number, tl.where(listed < given, listed, -1), is_slot & (side == 0))

    nodes = tl.where(side == 0, num_dst, num_src)
    if tl.program_id(0).to(tl.int64) * _BLOCK <= nodes:
        key, is_node = index - (1 - side) * (num_dst + 1), index < nodes
        begin = _keys_below(sorted_keys + first, total, key)
        degree = _keys_below(sorted_keys + first, total, key + 1) - begin
        tl.store(ptr + index, begin, index <= nodes)
        # `count_parts` in graph/plan.py.
        by_length = degree // (chunk_length * tl.where(num_edges >= many_edges, 2, 1))
        own_parts = tl.minimum(by_length, tl.sqrt_rn(degree.to(tl.float32)).to(tl.int64)).to(tl.int32)
        own_parts = tl.where(is_node & (own_parts > 1), own_parts, 0)
        tl.store(degree_keys + side * num_dst + index, tl.where(side == 0, -1, 2147483647) - degree, is_node)
        tl.store(parts + side * num_dst + index, own_parts, is_node)
        tl.store(counts + _NUM_EDGES, num_edges)
        tl.store(counts + _HAS_EMPTY_ROW + 0 * index, 1, is_node & (degree == 0) & (side == 0))
        tl.atomic_add(counts + _CHUNKS + side, tl.sum(own_parts), sem="relaxed")


@triton.jit
def _store_entry(
    entry: tl.tensor, row: tl.tensor, begin: tl.tensor, count: tl.tensor, parts: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(entry, row, mask)
    tl.store(entry + 1, begin, mask)
    tl.store(entry + 2, count, mask)
    tl.store(entry + 3, parts, mask)


@triton.jit(do_not_specialize=[*_SIZES[:2], "side"])
def fastgat_plan(
    num_src: tl.int64,
    num_dst: tl.int64,
    counts: tl.tensor,
    parts: tl.tensor,
    row_order: tl.tensor,
    parts_end: tl.tensor,
    ptr: tl.tensor,
    plan: tl.tensor,
    side: tl.int64,
) -> None:
    rank, first = _indices(), side * num_dst
    is_row = rank < tl.where(side == 0, num_dst, num_src)
    row = tl.load(row_order + first + rank, is_row, first) - first
    begin, own_parts = tl.load(ptr + row), tl.load(parts + first + row, is_row, 0)
    degree, is_hub = (tl.load(ptr + row + 1) - begin).to(tl.int64), own_parts > 0
    first_part = tl.load(parts_end + first + rank, is_hub, 0) - side * tl.load(counts + _CHUNKS) - own_parts
    entry = plan + 4 * (tl.load(counts + _CHUNKS + side) + rank)
    _store_entry(
        entry, row, tl.where(is_hub, first_part, begin), tl.where(is_hub, 0, degree), own_parts, is_row
    )
    part, most, divisor = 0 * side, tl.max(own_parts), tl.maximum(own_parts, 1)
    while part < most:
        low, high = part * degree // divisor, (part + 1) * degree // divisor
        _store_entry(plan + 4 * (first_part + part), row, begin + low, high - low, 0, part < own_parts)
        part += 1


def _launch(kernel: Any, count: int, work: EdgeSort, *arguments: Any) -> None:
    # Triton launches on the current device's current stream. -1, a CPU tensor's, changes nothing.
    with torch.cuda.device(work.keys.get_device()):
        kernel[(triton.cdiv(count, _BLOCK.value),)](*arguments)


def make_keys(work: EdgeSort) -> None:
    _launch(fastgat_keys, work.total, work, *work[:4], work.ids, work.keys, work.kept, work.counts)


def fill_rows(work: EdgeSort, rows: Rows, side: int) -> None:
    _launch(
        fastgat_sorted_rows, max(work.total, len(rows.ptr)), work, *work[:6], *work[7:15], *rows[:3], side
    )


def fill_plan(work: EdgeSort, rows: Rows, side: int) -> None:
    # Without hubs `parts_end` is not read, and None would compile another kernel.
    tensors = (
        work.counts,
        work.parts,
        work.row_order,
        work.parts if work.parts_end is None else work.parts_end,
    )
    _launch(fastgat_plan, len(rows.ptr) - 1, work, *work[:2], *tensors, rows.ptr, rows.plan, side)
