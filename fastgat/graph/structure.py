"""Edges sorted by target and by source: the arrays that the kernels walk."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat.graph import plan
from fastgat.graph.seal import raise_cast

# Nodes and edges are numbered in int32, which halves the bytes that a traversal reads.
MAX_COUNT = 2**31 - 2


class Rows(NamedTuple):
    """Compressed rows. Node i's edges are the slots ptr[i]:ptr[i + 1], in the order of the edge list."""

    ptr: Tensor  # [nodes + 1]
    neighbor: Tensor  # [E], the node at the other end
    edge: Tensor  # [E], the position in the edge list
    plan: Tensor | None = None  # for a GPU; see plan.py

    @property
    def num_chunks(self) -> int:
        return 0 if self.plan is None else max(self.plan.shape[0] - (self.ptr.shape[0] - 1), 0)

    def planned(self, num_chunks: int) -> "Rows":
        return self._replace(plan=plan.make_plan(self.ptr, self.edge.shape[0], num_chunks))


_Record = TypeVar("_Record", bound="Record")


@dataclass(eq=False)
class Record:
    """In place of `NamedTuple`, whose properties torch.compile cannot read in old releases. Never edited."""

    def _replace(self: _Record, **changes: Any) -> _Record:
        return replace(self, **changes)


@dataclass(eq=False)
class Structure(Record):
    by_dst: Rows
    by_src: Rows
    origin: Tensor | None  # [E], each edge's position in the input, if loops were replaced
    has_empty_rows: bool  # False only if every target is known to have a source

    @property
    def num_src(self) -> int:
        ptr = self.by_src.ptr
        if ptr.dtype != torch.int32:  # every call reads this, also one whose tensors were cast in place
            raise_cast(f"cast to {ptr.dtype}")
        return ptr.shape[0] - 1

    @property
    def num_dst(self) -> int:
        return self.by_dst.ptr.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.by_dst.edge.shape[0]

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def in_degree(self) -> Tensor:
        return self.by_dst.ptr.diff().long()

    def edge_index(self) -> Tensor:
        sorted_rows = (self.by_dst, self.by_src)
        return torch.stack([r.neighbor.scatter(0, r.edge.long(), r.neighbor) for r in sorted_rows])

    def tensors(self) -> list[Tensor]:
        """Six for the rows, then both plans if there are any, and last `origin` if there is one."""
        (*by_dst, dst_plan), (*by_src, src_plan) = self.by_dst, self.by_src
        optional: Any = [t for t in (dst_plan, src_plan, self.origin) if t is not None]
        return by_dst + by_src + optional

    @staticmethod
    def of(tensors: list[Tensor], has_empty_rows: bool = True) -> "Structure":
        """The inverse of `tensors`."""
        dst_plan, src_plan = tensors[6:8] if len(tensors) >= 8 else (None, None)
        origin = tensors[-1] if len(tensors) % 2 else None
        by_dst = Rows(tensors[0], tensors[1], tensors[2], dst_plan)
        return Structure(by_dst, Rows(tensors[3], tensors[4], tensors[5], src_plan), origin, has_empty_rows)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Structure":
        """On that device, with plans exactly if its kernels read them."""
        wants_plans = device.type in plan.DEVICES
        by_dst, by_src = (r if wants_plans else r._replace(plan=None) for r in (self.by_dst, self.by_src))
        tensors = self._replace(by_dst=by_dst, by_src=by_src).tensors()
        moved = Structure.of([t.to(device, non_blocking=non_blocking) for t in tensors], self.has_empty_rows)
        if not wants_plans or by_dst.plan is not None:
            return moved
        # Counted where the graph was, which is usually the host, so that nothing waits for the device.
        dst_chunks, src_chunks = (
            int(plan.count_parts(r.ptr.diff(), self.num_edges).sum()) for r in (by_dst, by_src)
        )
        return moved._replace(
            by_dst=moved.by_dst.planned(dst_chunks), by_src=moved.by_src.planned(src_chunks)
        )


def check_edge_count(count: int) -> None:
    if count > MAX_COUNT:
        raise ValueError(f"the graph has {count:,} edges; the limit is {MAX_COUNT:,}")


def sort_edges(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Structure:
    """Check the node ids, replace the loops if asked, and sort the edges both ways."""
    added = min(num_src, num_dst) if self_loops else 0
    check_edge_count(edge_index.shape[1] + added)
    if not edge_index.is_cpu and edge_index.device.type in plan.DEVICES:
        # Only here, since the backends import this file.
        from fastgat.backends.edge_sort import sort_on_gpu

        return sort_on_gpu(edge_index, num_src, num_dst, self_loops)
    sort = _counting_sort if edge_index.is_cpu and cpu_module else sort_by_torch
    return sort(edge_index, num_src, num_dst, self_loops)


def _counting_sort(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Structure:
    edge_index = addressable(edge_index).contiguous()
    given = edge_index.shape[1]
    edges = (edge_index.data_ptr(), edge_index.element_size(), given, num_src, num_dst, self_loops)
    count = cpu_module.count_edges(*edges)
    if count < 0:
        raise_bad_id(edge_index, num_src, num_dst)
    sizes = [num_dst + 1, count, count, num_src + 1, count, count] + [count] * self_loops
    tensors = [edge_index.new_empty(size, dtype=torch.int32) for size in sizes]
    empty_rows = cpu_module.sort_edges(*edges, [t.data_ptr() for t in tensors], torch.get_num_threads())
    structure = Structure.of(tensors, empty_rows)
    return structure.to(edge_index.device) if "cpu" in plan.DEVICES else structure


def sort_by_torch(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Structure:
    """The reference, for any device. The edges stay there, and five counts reach the host."""
    src, dst = edge_index.long()
    is_loop = src == dst
    is_bad = (src < 0) | (src >= num_src) | (dst < 0) | (dst >= num_dst)
    added = min(num_src, num_dst) if self_loops else 0
    is_counted = (~(is_bad | is_loop) if self_loops else ~is_bad).int()

    def degrees(own: Tensor, count: int) -> Tensor:
        # One more entry, which stays 0, takes the bad ids even where there is no node.
        found = is_counted.new_zeros(count + 1).index_add_(0, own.masked_fill(is_bad, count), is_counted)
        found[:added].add_(1)
        return found[:count]

    in_degree, out_degree = degrees(dst, num_dst), degrees(src, num_src)
    parts = plan.count_parts(torch.cat([in_degree, out_degree]), in_degree.sum()).split([num_dst, num_src])
    counts = torch.stack([summand.sum() for summand in (is_bad, is_loop, in_degree == 0, *parts)])
    bad, loops, empty, dst_chunks, src_chunks = counts.tolist()
    if bad:
        raise_bad_id(edge_index, num_src, num_dst)
    origin = None
    if self_loops:
        kept = is_loop.to(torch.uint8).argsort(stable=True)[: len(src) - loops]
        new = torch.arange(added, device=src.device)
        src, dst = torch.cat([src[kept], new]), torch.cat([dst[kept], new])
        origin = torch.cat([kept, torch.full_like(new, -1)]).int()

    def rows(own: Tensor, other: Tensor, degree: Tensor, num_chunks: int) -> Rows:
        order = own.int().argsort(stable=True)
        result = Rows(F.pad(degree.cumsum(0, dtype=torch.int32), (1, 0)), other[order].int(), order.int())
        return result.planned(num_chunks) if own.device.type in plan.DEVICES else result

    by_dst, by_src = rows(dst, src, in_degree, dst_chunks), rows(src, dst, out_degree, src_chunks)
    return Structure(by_dst, by_src, origin, empty > 0)


def raise_bad_id(edge_index: Tensor, num_src: int, num_dst: int) -> NoReturn:
    limits = torch.tensor([[num_src], [num_dst]], device=edge_index.device)
    row, column = ((edge_index < 0) | (edge_index >= limits)).nonzero()[0].tolist()
    raise IndexError(
        f"edge_index[{row}, {column}] is node id {int(edge_index[row, column])}, but there are "
        f"{int(limits[row])} {('source', 'target')[row]} nodes, numbered from 0"
    )
