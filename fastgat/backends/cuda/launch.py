"""Launching the CUDA kernels, which take sparse graphs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import load_extension
from fastgat._torch import current_cuda_stream, enter_cuda_device, restore_cuda_device
from fastgat.backends import fused, native
from fastgat.backends.interface import Call, Inputs, Kernels

# A thread moves features in packs of this many bytes, which must be aligned.
PACK_BYTES = 16
WARP = 32
# Writing and reading saved sums moves 16 bytes for each element of the output. They pay where the walk that
# they spare would gather twice that, as many of its loads hit the cache: from a mean degree of 8 in float32.
MIN_GATHERED_BYTES = 32
MAX_SAVED_BYTES = 256 << 20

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
                workspace = fused.allocate(first, (size // 4,), torch.float32)
                function((device, stream, workspace), problem, first, *others)
        finally:
            restore_cuda_device(previous)

    return launch


def _padded_width(width: int, dtype: torch.dtype) -> int:
    pack = PACK_BYTES // dtype.itemsize
    return -(-width // pack) * pack or pack


def _sums_pay(call: Call) -> bool:
    """Whether to save the two sums that spare backward a walk, as csrc/cuda/targets.cu derives."""
    value, structure, options = call.inputs.value, call.structure, call.options
    if options.is_dense or options.return_attention or value.dtype is torch.float64:
        return False
    *batch, _, heads, width = value.shape
    num_dst, itemsize = structure.num_dst, value.itemsize
    return (
        structure.num_edges * itemsize >= MIN_GATHERED_BYTES * num_dst
        and width * itemsize <= WARP * PACK_BYTES
        and 8 * math.prod(batch) * num_dst * heads * width <= MAX_SAVED_BYTES
    )


def _backward_from_sums(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    if call.sums is None:
        # A compiled forward saves none. To find them again gives its gradients the bits of an eager call's.
        *nodes, heads, width = d_out.shape
        call = call._replace(sums=fused.allocate(d_out, (*nodes, 2, heads * width), torch.float32))
        GENERAL.forward(call._replace(stats=None), fused.allocate(d_out, d_out.shape, d_out.dtype))
    GENERAL.backward(call, d_out, d_attention, grads)


GENERAL = Kernels(
    forward=_launcher("forward", native.problem),
    weights=_launcher("weights", native.problem),
    backward=_launcher("backward", native.problem),
    padded_width=_padded_width,
    alignment=PACK_BYTES,
)
ADDITIVE = dataclasses.replace(
    GENERAL, backward=_backward_from_sums, applies=_sums_pay, saves_sums=lambda call: True
)
gather = _launcher("gather", native.gather)
edge_dots = _launcher("edge_dots", native.gather)
