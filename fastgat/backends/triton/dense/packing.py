"""Packing an adjacency into bits, as backends/mask_packing.py describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgat.backends.mask_packing import SIGNED

# A program takes this many rows, and this many words of each in one step.
ROWS, WORDS = tl.constexpr(4), tl.constexpr(8)


@triton.jit(do_not_specialize=["rows", "columns", "row_stride", "magnitude", "largest", "period"])
def fastgat_pack(
    entries: tl.tensor,
    bits: tl.tensor,
    is_level: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    magnitude: tl.int64,
    largest: tl.int64,
    period: tl.int64,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row_words, bit = (columns + 31) // 32, tl.arange(0, 32)[None, None, :]
    loop = tl.where(period > 0, row % tl.maximum(period, 1), -1)
    has_edges = tl.full((ROWS, WORDS), 0, tl.int32)
    first = row_words * 0
    while first < row_words:
        word = first + tl.arange(0, WORDS)[None, :]
        column = word[:, :, None] * 32 + bit
        exists = (row < rows)[:, :, None] & (column < columns)
        # The entries are signed here, so one with its top bit set is negative, and not large.
        entry = tl.load(entries + row[:, :, None] * row_stride + column * column_stride, exists, 0).to(
            tl.int64
        )
        is_edge = (entry & magnitude != 0) & ((largest < 0) | ((entry >= 0) & (entry <= largest)))
        is_edge |= exists & (column == loop[:, :, None])
        packed = tl.sum(is_edge.to(tl.int32) << bit, 2)
        tl.store(bits + row * row_words + word, packed, (row < rows) & (word < row_words))
        has_edges |= (packed != 0).to(tl.int32)
        first += WORDS

    if is_level is not None:
        is_empty = tl.max(has_edges, 1, keep_dims=True) == 0
        tl.store(is_level + row, is_empty, row < rows)
        tl.debug_barrier()  # another thread may have written the zeros that are replaced here
        first = row_words * 0
        while first < row_words:
            word = first + tl.arange(0, WORDS)[None, :]
            count = tl.minimum(tl.maximum(columns - word * 32, 0), 32)
            full = ((tl.full(count.shape, 1, tl.int64) << count) - 1).to(tl.int32)
            tl.store(bits + row * row_words + word, full, is_empty & (row < rows) & (word < row_words))
            first += WORDS


def pack(rule: tuple[int, int, int], entries: Tensor, bits: Tensor, is_level: Tensor | None) -> None:
    integers, grid = entries.view(SIGNED[entries.itemsize]), (triton.cdiv(len(entries), ROWS.value),)
    with torch.cuda.device(entries.get_device()):
        fastgat_pack[grid](integers, bits, is_level, *entries.shape, *entries.stride(), *rule)
