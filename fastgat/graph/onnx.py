"""Graphs during an export to ONNX, which has neither our operators nor a way to sort edges as they do.

The reference runs in the kernels' place, and these stand in for a `Structure` and a `Mask` as far as it reads
them.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastgat._torch import is_traced
from fastgat.graph.additive import BLOCKED
from fastgat.graph.adjacency import is_edge
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Record


def is_exporting_onnx() -> bool:
    return is_traced() and torch.onnx.is_in_onnx_export()


@dataclass(eq=False)
class ListedEdges(Record):
    edges: Tensor  # [2, E], with any new loops
    num_src: int
    num_dst: int
    origin: Tensor | None
    has_empty_rows = True
    batch_shape = torch.Size()

    @staticmethod
    def of(edge_index: Tensor, num_src: int, num_dst: int, self_loops: bool) -> Any:
        if not self_loops:
            return ListedEdges(edge_index, num_src, num_dst, None)
        kept = (edge_index[0] != edge_index[1]).nonzero().flatten()
        # The shorter of the two ranges, with no comparison that a trace would fix.
        new = torch.arange(num_src, device=kept.device)[:num_dst]
        edges = torch.cat([edge_index.long().index_select(1, kept), torch.stack([new, new])], 1)
        return ListedEdges(edges, num_src, num_dst, torch.cat([kept, torch.full_like(new, -1)]))

    @property
    def num_edges(self) -> int:
        return self.edges.shape[1]

    def edge_index(self) -> Tensor:
        return self.edges

    def in_degree(self) -> Tensor:
        dst = self.edges[1].long()
        return dst.new_zeros(self.num_dst).scatter_add(0, dst, torch.ones_like(dst))


class BoolMask(Mask):
    """Its `bits` are bools [..., N_dst, N_src]."""

    @staticmethod
    def of_adjacency(adj: Tensor, positive: bool, additive: bool, self_loops: bool) -> Mask:
        """As `packing.pack`, but with no refusals: an exported model cannot raise."""
        flags = is_edge(adj, positive)
        if additive and adj.is_floating_point():
            is_additive = (adj <= BLOCKED).any()
            flags = (is_additive & (adj > BLOCKED)) | (~is_additive & flags)
        if self_loops:
            rows, columns = (torch.arange(size, device=adj.device) for size in adj.shape[-2:])
            flags = flags | (rows[:, None] == columns)
        return BoolMask(flags, adj.new_zeros(0, dtype=torch.int32), True, None)

    @property
    def num_src(self) -> int:
        return self.bits.shape[-1]

    def to_dense(self) -> Tensor:
        return self.bits

    def in_degree(self) -> Tensor:
        return self.bits.long().sum(-1)

    def for_batch(self, batch: tuple[int, ...]) -> Mask:
        if not self.batch_shape:
            return self
        return self._replace(bits=self.bits.expand(*batch, *self.bits.shape[-2:]).flatten(0, -3))
