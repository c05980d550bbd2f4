"""Edges sorted by target and by source: the arrays that the kernels walk."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module

# Nodes and edges are numbered in int32, which halves the bytes that a traversal reads.
MAX_COUNT = 2**31 - 2


class Rows(NamedTuple):
    """Compressed rows. Node i's edges are the slots ptr[i]:ptr[i + 1], in the order of the edge list."""

    ptr: Tensor  # [nodes + 1]
    neighbor: Tensor  # [E], the node at the other end
    edge: Tensor  # [E], the position in the edge list


class Structure(NamedTuple):
    by_dst: Rows
    by_src: Rows
    origin: Tensor | None  # [E], each edge's position in the input, if loops were replaced
    has_empty_rows: bool  # False only if every target is known to have a source

    @property
    def num_src(self) -> int:
        return self.by_src.ptr.shape[0] - 1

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
        return [*self.by_dst, *self.by_src] + ([] if self.origin is None else [self.origin])

    @staticmethod
    def of(tensors: list[Tensor], has_empty_rows: bool = True) -> "Structure":
        """The inverse of `tensors`."""
        origin = tensors[6] if len(tensors) > 6 else None
        return Structure(Rows(*tensors[:3]), Rows(*tensors[3:6]), origin, has_empty_rows)


def check_edge_count(count: int) -> None:
    if count > MAX_COUNT:
        raise ValueError(f"the graph has {count:,} edges; the limit is {MAX_COUNT:,}")


def sort_edges(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Structure:
    """Check the node ids, replace the loops if asked, and sort the edges both ways."""
    added = min(num_src, num_dst) if self_loops else 0
    check_edge_count(edge_index.shape[1] + added)
    sort = _counting_sort if edge_index.is_cpu and cpu_module else _device_sort
    return sort(edge_index, num_src, num_dst, self_loops)


def _counting_sort(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Structure:
    edge_index = addressable(edge_index).contiguous()
    given = edge_index.shape[1]
    edges = (edge_index.data_ptr(), edge_index.element_size(), given, num_src, num_dst, self_loops)
    count = cpu_module.count_edges(*edges)
    if count < 0:
        _raise_bad_id(edge_index, num_src, num_dst)
    sizes = [num_dst + 1, count, count, num_src + 1, count, count] + [count] * self_loops
    tensors = [edge_index.new_empty(size, dtype=torch.int32) for size in sizes]
    empty_rows = cpu_module.sort_edges(*edges, [t.data_ptr() for t in tensors], torch.get_num_threads())
    return Structure.of(tensors, empty_rows)


def _device_sort(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Structure:
    """The same arrays from torch operations. The edges stay on their device; three counts reach the host."""
    src, dst = edge_index.long()
    is_loop = src == dst
    is_bad = (src < 0) | (src >= num_src) | (dst < 0) | (dst >= num_dst)
    # Targets that gain no loop keep their edges, so the input tells whether one of them has none.
    added = min(num_src, num_dst) if self_loops else 0
    has_source = is_bad.new_zeros(num_dst + 1).index_fill_(0, dst.masked_fill(is_bad, num_dst), True)
    bad, loops, empty = torch.stack([is_bad.sum(), is_loop.sum(), (~has_source[added:-1]).sum()]).tolist()
    if bad:
        _raise_bad_id(edge_index, num_src, num_dst)
    origin = None
    if self_loops:
        kept = is_loop.to(torch.uint8).argsort(stable=True)[: len(src) - loops]
        new = torch.arange(added, device=src.device)
        src, dst = torch.cat([src[kept], new]), torch.cat([dst[kept], new])
        origin = torch.cat([kept, torch.full_like(new, -1)]).int()

    def rows(own: Tensor, other: Tensor, count: int) -> Rows:
        own, order = own.int().sort(stable=True)
        nodes = torch.arange(count + 1, dtype=torch.int32, device=own.device)
        return Rows(torch.searchsorted(own, nodes, out_int32=True), other[order].int(), order.int())

    return Structure(rows(dst, src, num_dst), rows(src, dst, num_src), origin, empty > 0)


def _raise_bad_id(edge_index: Tensor, num_src: int, num_dst: int) -> NoReturn:
    limits = torch.tensor([[num_src], [num_dst]], device=edge_index.device)
    row, column = ((edge_index < 0) | (edge_index >= limits)).nonzero()[0].tolist()
    raise IndexError(
        f"edge_index[{row}, {column}] is node id {int(edge_index[row, column])}, but there are "
        f"{int(limits[row])} {('source', 'target')[row]} nodes, numbered from 0"
    )
