"""The bits of a `Mask` from an adjacency on a GPU, in one kernel. graph/packing.py decides what an edge is.

A backend's `pack(rule, entries, bits, is_level)` reads entries [rows, columns], of any strides, as unsigned
integers of their size. With rule = (magnitude, largest, period), in which -1 stands for all bits set:

- An entry is an edge if it has one of the bits of `magnitude`, and is at most `largest`.
- Unless `period` is 0, row i also gets the column i % period, if there is one.
- Unless `is_level` is None, a row without edges gets all columns, and is marked there.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.backends import selection, self_check
from fastgat.backends.self_check.trials import Mismatch, Numbers

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def pack_by_backend(
    rule: tuple[int, int, int], entries: Tensor, bits: Tensor, is_level: Tensor | None
) -> bool:
    """Fills `bits` and `is_level`, unless the backend in use has no such kernel. Returns whether it did."""
    device, variant = entries.device, ("pack", entries.itemsize, is_level is not None)
    backend = self_check.trusted_for_graphs(device, variant, functools.partial(_trial, *variant[1:], device))
    if backend is None:
        return False
    selection.backend(backend).pack(rule, entries, bits, is_level)
    return True


def _trial(size: int, fills: bool, device: torch.device, backend: str) -> None:
    """The self-check, on the integers -1 to 3. The rule with a limit takes only 2 for an edge."""
    rows, columns = 11, 300
    entries = (Numbers().below(5, rows, columns) - 1).to(SIGNED[size])
    entries[4] = 0
    loops = torch.arange(rows)[:, None] % 6 == torch.arange(columns)
    for rule, is_edge in (((-1, -1, 0), entries != 0), ((2, 2, 6), (entries == 2) | loops)):
        bits = torch.empty((rows, -(-columns // 32)), dtype=torch.int32, device=device)
        is_level = torch.empty(rows, dtype=torch.bool, device=device) if fills else None
        selection.backend(backend).pack(rule, entries.to(device), bits, is_level)
        is_filled = ~is_edge.any(1) & fills
        expected = F.pad(is_edge | is_filled[:, None], (0, -columns % 32))
        found = (bits.cpu()[..., None] >> torch.arange(32) & 1).flatten(1) != 0
        if not torch.equal(found, expected) or not (is_level is None or is_level.cpu().equal(is_filled)):
            raise Mismatch(f"an adjacency with entries of {size} bytes was packed wrongly")
