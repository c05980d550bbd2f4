"""A `Structure` from an edge list on a GPU: three small kernels around torch's sort, and one wait.

`graph.structure.sort_by_torch` is the reference. It takes a hundred operations, and this ten.

Each side, by target (0) and by source (1), has a *key* for every given edge and every new loop: the node on
that side, or the side's number of nodes for an edge that is dropped. A target's key is less num_dst + 1, so
one stable sort of all keys orders both sides, each with its dropped edges last. The rows of a plan are found
likewise, by a sort of -1 - degree for the targets together with 2^31 - 1 - degree for the sources.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import addressable
from fastgat.backends import selection, self_check
from fastgat.backends.self_check.trials import Mismatch, Numbers
from fastgat.graph import plan
from fastgat.graph.structure import MAX_COUNT, Rows, Structure, raise_bad_id, sort_by_torch


class EdgeSort(NamedTuple):
    """What the kernels work on. Tensors are contiguous, and int32 unless marked."""

    num_src: int
    num_dst: int
    given: int
    total: int  # the given edges and the new loops
    chunk_length: int  # these two are as in graph/plan.py
    many_edges: int
    # The first kernel fills `keys` and `kept`, and may set counts[0].
    ids: Tensor  # [2, given], int32 or int64
    keys: Tensor  # [2 * total]
    kept: Any  # [total] if loops are replaced: 1 or 0, and after the first kernel their running sum
    counts: Tensor  # whether an id is bad, whether a target has no edge, the edges, and each side's chunks
    # For one side, the second fills the `Rows` but for their plan, the rest of `counts` and these three.
    sorted_keys: Any = None
    order: Any = None  # int64: where in `keys` each of `sorted_keys` was
    origin: Any = None  # [total] if loops are replaced
    degree_keys: Any = None  # [num_dst + num_src]
    parts: Any = None  # [num_dst + num_src]: `plan.count_parts`
    # For one side, the third fills the plan.
    row_order: Any = None  # int64: the order of `degree_keys`
    parts_end: Any = None  # the running sum of `parts` in that order, if there are any chunks


def sort_on_gpu(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Structure:
    """By the kernels of the backend in use, or else by the reference."""
    device, total = edge_index.device, edge_index.shape[1] + self_loops * min(num_src, num_dst)
    # Torch sorts no more keys at once than an int32 counts.
    fits = 0 < 2 * total <= MAX_COUNT and num_src + num_dst <= MAX_COUNT
    variant = "sort", edge_index.dtype, self_loops
    trial = functools.partial(_trial, *variant[1:], device)
    backend = self_check.trusted_for_graphs(device, variant, trial) if fits else None
    if backend is None:
        return sort_by_torch(edge_index, num_src, num_dst, self_loops)
    return sort_by_kernels(backend, edge_index, num_src, num_dst, self_loops)


def sort_by_kernels(
    backend: str, edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool
) -> Structure:
    make_keys, fill_rows, fill_plan = selection.backend(backend).SORT
    new = functools.partial(edge_index.new_empty, dtype=torch.int32)
    given = edge_index.shape[1]
    total, nodes = given + self_loops * min(num_src, num_dst), num_dst + num_src
    sizes = num_src, num_dst, given, total, plan.chunk_length(), plan.MANY_EDGES
    kept, origin = (new(total), new(total)) if self_loops else (None, None)
    work = EdgeSort(*sizes, addressable(edge_index).contiguous(), new(2 * total), kept, new(5).zero_())
    make_keys(work)

    if kept is not None:
        torch.cumsum(kept, 0, dtype=torch.int32, out=kept)
    work = EdgeSort._make(
        (*work[:10], *work.keys.sort(stable=True), origin, new(nodes), new(nodes), None, None)
    )
    sides = [Rows(new(count + 1), new(total), new(total)) for count in (num_dst, num_src)]
    for side, rows in enumerate(sides):
        fill_rows(work, rows, side)
    is_bad, has_empty_rows, num_edges, *chunks = work.counts.tolist()
    if is_bad:
        raise_bad_id(edge_index, num_src, num_dst)
    if num_edges < total:
        for tensor in (origin, *sides[0][1:3], *sides[1][1:3]):
            tensor.resize_(num_edges)  # type: ignore[union-attr]

    if plan.is_needed(num_edges, sum(chunks)):
        row_order = work.degree_keys.sort(stable=True).indices
        parts_end = work.parts.index_select(0, row_order).cumsum_(0) if any(chunks) else None
        work = work._replace(row_order=row_order, parts_end=parts_end)
    for side, rows in enumerate(sides):
        entries = chunks[side] + len(rows.ptr) - 1 if plan.is_needed(num_edges, chunks[side]) else 0
        sides[side] = rows._replace(plan=new(entries, 4))
        if entries:
            fill_plan(work, sides[side], side)
    return Structure(sides[0], sides[1], origin, bool(has_empty_rows))


def _trial(dtype: torch.dtype, self_loops: bool, device: torch.device, backend: str) -> None:
    """The self-check: every array must equal that of the reference on the host."""
    numbers = Numbers()
    nodes = plan.MIN_EDGES // 4 + 1
    without_hubs = numbers.below(nodes, 2, 5 * nodes), nodes, nodes  # which still gets plans
    for edges, num_src, num_dst in (*numbers.edge_lists(), without_hubs):
        found = sort_by_kernels(backend, edges.to(device, dtype), num_src, num_dst, self_loops)
        expected = sort_by_torch(edges, num_src, num_dst, self_loops).to(device)
        pairs = zip(found.tensors(), expected.tensors(), strict=True)
        if found.has_empty_rows != expected.has_empty_rows or not all(torch.equal(*pair) for pair in pairs):
            raise Mismatch(f"a graph of {edges.shape[1]} edges in {dtype} was sorted wrongly")
