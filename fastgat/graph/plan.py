"""The order in which a GPU works through a graph's rows. It is made once, and kept with the graph.

A block of threads keeps its place on the chip until its longest row is done. So rows of like degree go
together, the longest first, and a row too long for one group of threads, a hub, is cut into chunks.

A plan is int32 [chunks + rows, 4], and each entry is (row, begin, count, parts):

- First come the chunks: `count` of the row's slots from `begin` on. Entry c leaves partial result c.
- Then come all rows by falling degree. An ordinary row has its slots, and no parts. A hub has no slots: its
  result is merged from the partial results `begin` to `begin + parts`, which are in the order of its edges.

A hub has at least two parts, so the hubs are among the first `chunks // 2` rows. Where there is no plan, or
it has no entries, item i is the whole of row i. Results are right either way.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._runtime import load_extension

# The types of device whose kernels read plans.
DEVICES = {"cuda"}
# With fewer edges and no hub, all blocks run at once in any order, and a plan would only cost its launches.
MIN_EDGES = 8192
# From here on a pass outlasts chunks of twice the length, which need a third of the scratch.
MANY_EDGES = 1 << 19
# FASTGAT_CUDA_CHUNK's default, for Triton where the CUDA module was not built.
_DEFAULT_CHUNK = 64


@functools.cache
def chunk_length() -> int:
    """The fewest edges in a chunk. Longer chunks hold up a block, and shorter ones need more scratch."""
    module, _ = load_extension("_cuda")
    return module.options["chunk"] if module else _DEFAULT_CHUNK


def count_parts(degree: Tensor, num_edges: int | Tensor) -> Tensor:
    """Each row's number of chunks, or 0 if it is no hub.

    One thread walks a chunk, and one merges a hub. With at most sqrt(degree) chunks, neither takes long.
    """
    length = chunk_length() * (1 + (num_edges >= MANY_EDGES))
    return F.threshold(torch.minimum(degree // length, degree.float().sqrt().int()), 1, 0)


def is_needed(num_edges: int, num_chunks: int) -> bool:
    return num_edges >= MIN_EDGES or num_chunks > 0


def make_plan(ptr: Tensor, num_edges: int, num_chunks: int) -> Tensor:
    """The plan for compressed rows, whose `count_parts` add up to `num_chunks`. It waits for no device."""
    if not is_needed(num_edges, num_chunks):
        return ptr.new_empty((0, 4))
    degree, row = ptr.diff().long().sort(descending=True, stable=True)
    begin, parts = ptr[row], count_parts(degree, num_edges)
    parts_end = parts.cumsum(0)
    first_part, is_hub = parts_end - parts, parts > 0
    rows = torch.stack([row, first_part.where(is_hub, begin), degree.masked_fill(is_hub, 0), parts], dim=1)
    if not num_chunks:
        return rows.int()

    chunk = torch.arange(num_chunks, device=ptr.device)
    hub = torch.searchsorted(parts_end, chunk, right=True)
    index, edges, count = chunk - first_part[hub], degree[hub], parts[hub]
    low, high = index * edges // count, (index + 1) * edges // count
    chunks = torch.stack([row[hub], begin[hub] + low, high - low, torch.zeros_like(low)], dim=1)
    return torch.cat([chunks, rows]).int()
