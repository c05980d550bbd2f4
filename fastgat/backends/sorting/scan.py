"""Weighted sums over the first few or the remaining rows of an order, the same bits on every run.

`torch.cumsum` is no use here: in float32 it loses 1% over a million rows, and on CUDA its order varies.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

# A block of 2^this rows is added one after another, in the rows' own precision. Larger blocks mean more calls
# and more rounding, and smaller ones more float64 carries.
_BLOCK_BITS = 4
BLOCK = 1 << _BLOCK_BITS


class Scratch:
    """Large temporaries by name.

    Each `take` reuses the name's memory: fresh pages cost more than the sums.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._empty = torch.empty(0, device=device, dtype=dtype)
        self._kept: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        size = math.prod(shape)
        if self._kept.get(name, self._empty).numel() < size:
            self._kept[name] = self._empty.new_empty(size)
        return self._kept[name][:size].view(shape)


class SplitSums:
    """For G groups of n rows: the sums over the rows before, and from, any cut in an order."""

    def __init__(self, rows: Tensor, weights: Tensor, order: Tensor, scratch: Scratch) -> None:
        """`rows` is [G, n + 1, W] and ends in zeros. `weights` [G, 2, n] has one set for each side.

        The next `SplitSums` on the same `scratch` overwrites this one.
        """
        self.scratch = scratch
        groups, self.count = order.shape
        # Each side is a line that starts with the row of zeros, so that its place p sums p rows.
        ends = (1, -(self.count + 1) % BLOCK)
        lines = F.pad(torch.stack([order, order.flip(-1)], 1), ends, value=self.count)
        weights = F.pad(weights.to(rows.dtype), (0, 1)).gather(-1, lines)
        lines += torch.arange(groups, device=order.device)[:, None, None] * (self.count + 1)
        lines, weights = (_blocked(t.flatten(0, 1)) for t in (lines, weights))
        self.table = _weighted_rows(rows, lines, weights, scratch.take("table", *lines.shape, rows.shape[-1]))
        _scan(self.table)

    def both(self, cuts: Tensor, factors: Tensor) -> Tensor:
        """[G, m, W]: at each of `cuts` [G, m], the two sides' sums times `factors` [G, 2, m], added."""
        rows, bags = self.table.flatten(0, 2), self._places(cuts).view(-1, 2)
        weights = factors.to(rows.dtype).mT.contiguous().view(-1, 2)
        return F.embedding_bag(bags, rows, mode="sum", per_sample_weights=weights).view(*cuts.shape, -1)

    def each(self, cuts: Tensor, factors: Tensor) -> Tensor:
        """[G, m, 2, W]: as `both`, with the sides apart."""
        out = self.scratch.take("sides", *cuts.shape, 2, self.table.shape[-1])
        return _weighted_rows(self.table, self._places(cuts), factors.mT, out)

    def _places(self, cuts: Tensor) -> Tensor:
        _, lines, blocks, _ = self.table.shape
        place = torch.stack([cuts, self.count - cuts], -1)
        line = torch.arange(lines, device=cuts.device).view(-1, 1, 2)
        return ((place & (BLOCK - 1)) * lines + line) * blocks + (place >> _BLOCK_BITS)


def _weighted_rows(table: Tensor, index: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """`weights * rows[index]`, where `table` holds the rows."""
    width = table.shape[-1]
    torch.index_select(table.view(-1, width), 0, index.flatten(), out=out.view(-1, width))
    return out.mul_(weights.to(table.dtype).unsqueeze(-1))


def _blocked(lines: Tensor) -> Tensor:
    """[lines, places, ...] as [BLOCK, lines, blocks, ...], in which a step of the scan is contiguous."""
    return lines.unflatten(1, (-1, BLOCK)).movedim(2, 0).contiguous()


def _scan(table: Tensor) -> None:
    """Turn each line of a blocked table into its running sums."""
    steps = table.unbind()
    for previous, step in itertools.pairwise(steps):
        step.add_(previous)
    blocks = table.shape[2]
    if blocks > 1:
        carries = _blocked(F.pad(steps[-1][:, :-1].double(), (0, 0, 1, -blocks % BLOCK)))
        _scan(carries)
        table.add_(carries.to(table.dtype).movedim(0, 2).flatten(1, 2)[:, :blocks])
