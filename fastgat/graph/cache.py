"""Recently built structures, found again by the content that they were built from.

Nothing cheaper than the content is safe: `_version` misses writes through `.data`, NumPy and compiled
code, inference tensors have none, and a freed tensor's address is soon another's.

An entry also knows, weakly, the memory that its content was found in, so that it can go when that does.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat._torch import current_cuda_stream, stored_coo
from fastgat.graph.structure import Structure

# Room for the edge types of a heterogeneous model, while a stream of new graphs holds little memory.
MAX_ENTRIES = 32
# The newest entry stays whatever its size, while its tensor exists.
MAX_BYTES = 512 << 20
# For tensors that no longer exist. A loop that makes an equal small graph on each step still finds it.
MAX_ORPHAN_BYTES = 8 << 20
# Enough for a mask, its bits and those with loops. A longer chain would grow with every derived tensor.
_MAX_SOURCES = 4


class _Entry(NamedTuple):
    key: object
    contents: list[Tensor]
    structure: Structure
    nbytes: int
    owners: "list[weakref.ref[Any]]"  # edited only under the lock


# Newest first. The tuple is replaced and never edited, so readers need no lock.
_entries: tuple[_Entry, ...] = ()
# The collector may free an owner, and so call `_trim`, in a thread that holds the lock.
_lock = threading.RLock()


def clear() -> None:
    """Free all cached graphs."""
    global _entries, _lock
    _entries, _lock = (), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clear)  # another thread may have held the lock


def stands_for(derived: Tensor, source: Any) -> None:
    """Keep what is built from `derived`, a temporary, for as long as the tensor or matrix `source` exists."""
    sources = [weakref.ref(owner) for owner in _owners(source)[-_MAX_SOURCES:]]
    derived.untyped_storage().fastgat_sources = sources  # type: ignore[attr-defined]


def _owners(source: Any) -> list[Any]:
    """Storages and not tensors, since a view or a detached copy may be made anew for each call."""
    if not isinstance(source, Tensor):
        return [source]
    if source.layout == torch.sparse_coo:
        source = stored_coo(source)[0]
    elif source.layout != torch.strided:
        is_by_row = source.layout in (torch.sparse_csr, torch.sparse_bsr)
        source = source.col_indices() if is_by_row else source.row_indices()
    storage = source.untyped_storage()
    earlier = (ref() for ref in getattr(storage, "fastgat_sources", ()))
    return [*(owner for owner in earlier if owner is not None), storage]


def lookup(
    contents: Sequence[Tensor],
    options: Hashable,
    build: Callable[..., Structure],
    source: Tensor | None = None,
) -> Structure:
    """`build(*contents)`, or its earlier result for equal contents and options.

    It stands for `source`, or else for the first of `contents`.
    """
    owners = _owners(contents[0] if source is None else source)
    tensors = [addressable(content).contiguous() for content in contents]
    key = (options, [(t.shape, t.dtype, t.device) for t in tensors], _stream(tensors[0]))
    alike = [entry for entry in _entries if entry.key == key]
    if len(alike) > 1 and not tensors[0].is_cpu:
        # Each comparison waits for the device, and in a stream of equally large graphs they would all fail.
        given = set(map(id, owners))
        alike = [entry for entry in alike if any(id(ref()) in given for ref in tuple(entry.owners))]
    for entry in alike:
        if all(map(_equal, entry.contents, tensors)):
            break
    else:
        tensors = [tensor.clone() for tensor in tensors]
        structure = build(*tensors)
        entry = _Entry(key, tensors, structure, sum(t.nbytes for t in (*tensors, *structure.tensors())), [])
    _move_to_front(entry, owners)
    return entry.structure


def finish_queued_work(device: torch.device) -> None:
    """Call this before keeping a structure anywhere else, where a call on another stream could find it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _stream(tensor: Tensor) -> int | None:
    """Each stream has its own entries.

    Another stream's sorts may still be queued, and torch reuses an evicted entry's memory as soon as the
    stream that allocated it is done with it.
    """
    return current_cuda_stream(tensor.get_device()) if tensor.is_cuda else None


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.is_cpu and cpu_module:
        return cpu_module.same_bytes(a.data_ptr(), b.data_ptr(), a.nbytes, torch.get_num_threads())
    return torch.equal(a, b)


def _move_to_front(newest: _Entry, owners: list[Any]) -> None:
    global _entries
    with _lock:
        known = [id(ref()) for ref in newest.owners]
        newest.owners.extend([weakref.ref(owner, _trim) for owner in owners if id(owner) not in known])
        if not _entries or _entries[0] is not newest:
            _entries = (newest, *(entry for entry in _entries if entry is not newest))
            _trim()


def _trim(_freed: object = None) -> None:
    global _entries
    with _lock:
        kept: list[_Entry] = []
        nbytes = orphan_bytes = 0
        for entry in _entries:
            if entry.owners:
                entry.owners[:] = [ref for ref in tuple(entry.owners) if ref() is not None]
            orphaned = 0 if entry.owners else entry.nbytes
            fits = not kept or (len(kept) < MAX_ENTRIES and nbytes + entry.nbytes <= MAX_BYTES)
            if fits and orphan_bytes + orphaned <= MAX_ORPHAN_BYTES:
                kept.append(entry)
                nbytes, orphan_bytes = nbytes + entry.nbytes, orphan_bytes + orphaned
        _entries = tuple(kept)


# Tensors are still freed while the interpreter takes this module apart.
atexit.register(clear)
