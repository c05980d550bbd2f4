"""A dense graph as one bit for each pair of target and source."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat._torch import is_eager, is_traced, is_transformed
from fastgat.graph import cache
from fastgat.graph.packing import pack, with_diagonal
from fastgat.graph.seal import raise_cast
from fastgat.graph.structure import Record, Structure, check_edge_count, sort_edges


class _Found:
    """What eager code has worked out about a mask. Compiled code never reads it."""

    num_edges: int | None = None
    structure: Structure | None = None


@dataclass(eq=False)
class Mask(Record):
    """Target i attends to source j if bit j % 32 of bits[..., i, j // 32] is set. Spare bits are 0.

    If the last axis of `bits` is empty, it stands for all pairs. Where edges are listed or counted, the
    samples of a batch form one graph, with no edge between them.
    """

    bits: Tensor  # int32 [..., N_dst, words], contiguous
    sources: Tensor  # [N_src, 0], a shape that holds the count, so that compiled code can vary it
    has_empty_rows: bool  # False only if every target is known to have a source
    found: _Found | None
    # bool [..., N_dst], contiguous: the targets that `filling_empty_rows` filled. Their scores count as 0.
    is_level: Tensor | None = None

    @staticmethod
    def of(tensors: list[Tensor], has_empty_rows: bool = True) -> "Mask":
        """The inverse of `tensors`."""
        found = None if torch.compiler.is_compiling() else _Found()
        return Mask(tensors[0], tensors[1], has_empty_rows, found, tensors[2] if len(tensors) > 2 else None)

    @staticmethod
    def all_pairs(num_src: int, num_dst: int, device: torch.device) -> "Mask":
        return Mask.of([torch.empty((n, 0), dtype=torch.int32, device=device) for n in (num_dst, num_src)])

    @staticmethod
    def from_bits(bits: Tensor, num_src: int) -> "Mask":
        if not is_traced(bits) and (bits.is_inference() or torch.is_inference_mode_enabled()):
            # Tensors made in inference mode could not be saved for backward when the graph is used again.
            with torch.inference_mode(False):
                copy = bits.clone()
                if not is_transformed():
                    cache.stands_for(copy, bits)
                return Mask.from_bits(copy, num_src)
        tensors = [bits, torch.empty((num_src, 0), dtype=torch.int32, device=bits.device)]
        if not _is_readable(bits):
            return Mask.of(tensors)
        found = _Found()
        found.num_edges, has_empty_rows = _survey(bits)
        return Mask(bits, tensors[1], has_empty_rows, found)

    @staticmethod
    def from_stored(bits: Tensor, num_src: int, num_dst: int) -> "Mask":
        """As `from_bits`, for bits from a file, which the kernels must not trust."""
        shape = (num_dst, (num_src + 31) // 32)
        is_whole = bits.dtype == torch.int32 and bits.shape[-2:] == shape
        if not is_whole or (num_src % 32 and not bits.is_meta and (bits[..., -1] >> num_src % 32).any()):
            raise ValueError(f"the stored Graph is damaged: its bits are no mask [{num_dst}, {num_src}]")
        return Mask.from_bits(bits.contiguous(), num_src)

    def tensors(self) -> list[Tensor]:
        return [self.bits, self.sources] + ([] if self.is_level is None else [self.is_level])

    def to(self, device: torch.device, non_blocking: bool = False) -> "Mask":
        return Mask.of([t.to(device, non_blocking=non_blocking) for t in self.tensors()], self.has_empty_rows)

    @property
    def num_src(self) -> int:
        if self.bits.dtype != torch.int32:  # as in `Structure.num_src`
            raise_cast(f"cast to {self.bits.dtype}")
        return self.sources.shape[0]

    @property
    def num_dst(self) -> int:
        return self.bits.shape[-2]

    @property
    def batch_shape(self) -> torch.Size:
        return self.bits.shape[:-2]

    @property
    def is_all_pairs(self) -> bool:
        return self.bits.shape[-1] == 0

    @property
    def num_edges(self) -> int:
        """Over all samples. On a GPU, the first reading waits for the device."""
        found = self._found()
        if found.num_edges is None:
            is_quick = _is_readable(self.bits) and not self.is_all_pairs
            found.num_edges = _survey(self.bits)[0] if is_quick else int(self.in_degree().sum())
        return found.num_edges

    @property
    def is_known_sparse(self) -> bool:
        """Whether this is one mask whose edges have been counted, and are under a 32nd of the pairs."""
        count = None if self.batch_shape or self.is_level is not None else self._found().num_edges
        return count is not None and 32 * count < self.num_dst * self.num_src

    def fits(self, batch: list[int]) -> bool:
        """Whether a kernel can read this mask for samples of the shape `batch`."""
        has_words = self.bits.shape[-1] in (0, (self.num_src + 31) // 32) and self.bits.dtype == torch.int32
        level = self.is_level
        if level is not None and (level.dtype != torch.bool or level.shape != self.bits.shape[:-1]):
            return False
        return has_words and list(self.batch_shape) in ([], batch)

    def in_degree(self) -> Tensor:
        if self.is_all_pairs:
            return self.bits.new_full(self.bits.shape[:-1], self.num_src, dtype=torch.int64)
        # Counts the set bits of each word, by adding neighbouring fields of 1, 2, 4, 8 and 16 bits.
        count = self.bits
        for width, lows in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0xFFFF)):
            count = (count & lows) + ((count >> width) & lows)
        return count.sum(-1)

    def to_dense(self) -> Tensor:
        """As bools [..., N_dst, N_src]."""
        bits = self.bits
        if self.is_all_pairs:
            return bits.new_ones((), dtype=torch.bool).expand(*bits.shape[:-1], self.num_src)
        column = torch.arange(self.num_src, dtype=torch.int32, device=bits.device)
        return (bits.index_select(-1, column.long() >> 5) >> (column & 31)) & 1 != 0

    def edge_index(self) -> Tensor:
        """The edges [2, E], row by row, with each sample's nodes numbered after the one before."""
        if _is_readable(self.bits) and not self.is_all_pairs:
            bits, count = addressable(self.bits).contiguous(), self.num_edges
            check_edge_count(count)
            edges = bits.new_empty((2, count))
            cpu_module.list_bits(bits.data_ptr(), *bits.flatten(0, -2).shape, edges.data_ptr(), count)
            src, dst = edges
        else:
            dst, src = self.to_dense().flatten(0, -2).nonzero().t()
            edges = torch.stack([src, dst])
        if self.batch_shape:
            edges[0] += dst // max(self.num_dst, 1) * self.num_src
        return edges

    def structure(self) -> Structure:
        """`edge_index` as compressed rows. It is kept, and found again for an equal mask."""
        found, samples = self._found(), math.prod(self.batch_shape)
        if found.structure is None:
            sizes = (samples * self.num_src, samples * self.num_dst)
            structure = cache.lookup(
                [self.bits], ("mask", self.num_src), lambda _: sort_edges(self.edge_index(), *sizes, False)
            )
            cache.finish_queued_work(self.bits.device)
            found.structure = structure
        return found.structure

    def for_batch(self, batch: tuple[int, ...]) -> "Mask":
        """With no leading dimension if all samples share the mask, and else with one for all of `batch`."""
        lead, own = self.batch_shape, self.bits.shape[-2:]
        if not lead:
            return self
        is_shared, level = math.prod(lead) == 1, self.is_level
        if level is not None:
            level = level.reshape(-1) if is_shared else level.expand(*batch, -1).flatten(0, -2).contiguous()
        if is_shared:
            return self._replace(bits=self.bits.reshape(own), is_level=level)
        if lead == batch:
            return self._replace(bits=self.bits.flatten(0, -3), is_level=level)
        bits = self.bits.expand(*batch, *own).flatten(0, -3).contiguous()
        if is_eager(bits):
            cache.stands_for(bits, self.bits)
        return Mask.of([bits, self.sources] + ([] if level is None else [level]), self.has_empty_rows)

    def with_loops(self) -> "Mask":
        if self.is_all_pairs:
            return self
        bits = with_diagonal(self.bits, self.num_src)
        if is_eager(bits):
            cache.stands_for(bits, self.bits)
        return Mask.from_bits(bits, self.num_src).knowing_its_loops()

    def knowing_its_loops(self) -> "Mask":
        """For a mask whose diagonal is set: no row is empty, unless targets outnumber sources."""
        return self._replace(has_empty_rows=False) if self.num_src >= self.num_dst else self

    def empty_rows_filled(self) -> "Mask":
        """The mask in which this one's empty rows attend to all sources, and its other rows to none."""
        full = pack(self.bits.new_ones((1, self.num_src), dtype=torch.bool), False)
        return Mask.from_bits(full * (self.bits == 0).all(-1, keepdim=True), self.num_src)

    def filling_empty_rows(self) -> "Mask":
        """The mask in which a row without edges attends equally to all sources, as in pyGAT.

        Only GAT's score without edge terms takes the result, and only on the GPU backends and the reference.
        """
        if self.is_all_pairs:
            return self
        is_level = self.bits.any(-1).logical_not_()
        bits = self.bits.masked_fill(is_level.unsqueeze(-1), -1)
        if self.num_src % 32:
            bits[..., -1].bitwise_and_((1 << self.num_src % 32) - 1)
        return Mask.of([bits, self.sources, is_level], has_empty_rows=False)

    def _found(self) -> _Found:
        return self.found if is_eager(self.bits) and self.found is not None else _Found()


def _is_readable(bits: Tensor) -> bool:
    """Whether the compiled CPU module can read these bits now."""
    return bits.is_cpu and cpu_module is not None and is_eager(bits)


def _survey(bits: Tensor) -> tuple[int, bool]:
    """The number of edges, and whether a row has none."""
    bits = addressable(bits).contiguous()
    return cpu_module.survey_bits(bits.data_ptr(), math.prod(bits.shape[:-1]), bits.shape[-1])
