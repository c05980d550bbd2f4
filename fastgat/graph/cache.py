"""Recently built structures, found again by the content that they were built from.

Nothing cheaper than the content is safe: `_version` misses writes through `.data`, NumPy and compiled
code, inference tensors have none, and a freed tensor's address is soon another's.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat.graph.structure import Structure

# Room for the edge types of a heterogeneous model, while a stream of new graphs holds little memory.
MAX_ENTRIES = 32
# The newest entry stays whatever its size.
MAX_BYTES = 512 << 20


class _Entry(NamedTuple):
    key: Hashable
    content: Tensor
    structure: Structure
    nbytes: int


# Newest first. The tuple is replaced and never edited, so readers need no lock.
_entries: tuple[_Entry, ...] = ()
_lock = threading.Lock()


def clear() -> None:
    global _entries, _lock
    _entries, _lock = (), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clear)  # another thread may have held the lock


def lookup(content: Tensor, options: Hashable, build: Callable[[Tensor], Structure]) -> Structure:
    """`build(content)`, or its earlier result for equal content and options."""
    content = addressable(content).contiguous()
    key = (content.shape, content.dtype, content.device, _stream(content.device), options)
    for entry in _entries:
        if entry.key == key and _equal(entry.content, content):
            break
    else:
        content = content.clone()
        structure = build(content)
        entry = _Entry(key, content, structure, sum(t.nbytes for t in (content, *structure.tensors())))
    _move_to_front(entry)
    return entry.structure


def finish_queued_work(device: torch.device) -> None:
    """Call this before keeping a structure anywhere else, where a call on another stream could find it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _stream(device: torch.device) -> int | None:
    """Each stream has its own entries.

    Another stream's sorts may still be queued, and torch reuses an evicted entry's memory as soon as the
    stream that allocated it is done with it.
    """
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.is_cpu and cpu_module:
        return cpu_module.same_bytes(a.data_ptr(), b.data_ptr(), a.nbytes, torch.get_num_threads())
    return torch.equal(a, b)


def _move_to_front(newest: _Entry) -> None:
    global _entries
    with _lock:
        if _entries and _entries[0] is newest:
            return
        kept, nbytes = [newest], newest.nbytes
        for entry in _entries:
            if entry is not newest and len(kept) < MAX_ENTRIES and nbytes + entry.nbytes <= MAX_BYTES:
                kept.append(entry)
                nbytes += entry.nbytes
        _entries = tuple(kept)
