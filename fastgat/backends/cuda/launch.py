"""Launching the CUDA kernels. They walk a graph's lists or a mask's bits, and nothing here waits for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import load_extension
from fastgat._torch import current_cuda_stream, enter_cuda_device, restore_cuda_device
from fastgat.backends import memory, native
from fastgat.backends.interface import Call, Gather, Kernels, MaskRows
from fastgat.backends.saved_sums import with_saved_sums
from fastgat.graph.mask import Mask

# A thread moves features in packs of this many bytes, which must be aligned.
PACK_BYTES = 16
# Threads in a warp. Sums are saved only for a head that fits in one, at a pack for each thread.
WARP = 32

module, not_loaded = load_extension("_cuda")


def _launcher(name: str, describe: Callable[[Any], Any]) -> Callable[..., None]:
    """The module's function of that name, on its tensors' device and on torch's current stream there."""

    def launch(call: Any, first: Tensor, *others: Any) -> None:
        function, problem, device = getattr(module, name), describe(call), first.get_device()
        stream, previous = current_cuda_stream(device), enter_cuda_device(device)
        try:
            # A function that needs a workspace launches nothing without one, and returns its size in bytes.
            if size := function((device, stream, None), problem, first, *others):
                # It may be freed at once, as may any copy: torch reuses memory only later on this stream.
                workspace = memory.allocate(first, (size // 4,), torch.float32)
                function((device, stream, workspace), problem, first, *others)
        finally:
            restore_cuda_device(previous)

    return launch


def _mask(mask: Mask) -> tuple[Any, ...]:
    """As the struct of that name in csrc/cuda/kernels.h."""
    words = None if mask.is_all_pairs else mask.bits.contiguous()
    return words, mask.is_level, mask.num_dst, mask.num_src, int(not mask.batch_shape)


def _attention(call: Call) -> tuple[Any, ...]:
    return native.problem(call), _mask(call.structure) if call.options.is_dense else None


def _aggregation(call: Gather) -> tuple[Any, ...]:
    if isinstance(rows := call.rows, MaskRows):
        return native.gather(call), _mask(rows.mask), int(rows.are_sources)
    return native.gather(call), None, 0


def _padded_width(width: int, dtype: torch.dtype) -> int:
    pack = PACK_BYTES // dtype.itemsize
    return -(-width // pack) * pack or pack


GENERAL = Kernels(
    forward=_launcher("forward", _attention),
    weights=_launcher("weights", _attention),
    backward=_launcher("backward", _attention),
    padded_width=_padded_width,
    alignment=PACK_BYTES,
    reads_masks=True,
)
ADDITIVE = with_saved_sums(GENERAL, max_head_bytes=WARP * PACK_BYTES)
gather = _launcher("gather", _aggregation)
edge_dots = _launcher("edge_dots", _aggregation)
_pack = _launcher("pack", tuple)


def pack(rule: tuple[int, int, int], entries: Tensor, bits: Tensor, is_level: Tensor | None) -> None:
    """See backends/mask_packing.py."""
    _pack((entries.itemsize, *entries.shape, *entries.stride(), *rule), entries, bits, is_level)


def _sort_launcher(name: str) -> Callable[..., None]:
    launch = _launcher(name, tuple)
    return lambda work, *others: launch(work, work.ids, *others)


SORT = tuple(map(_sort_launcher, ("make_keys", "fill_rows", "fill_plan")))
