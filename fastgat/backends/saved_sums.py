"""GAT's fast path on a GPU: forward saves two sums for each target, which spare backward a walk.

csrc/cuda/targets.cu derives them. A backend's general kernels write and read `Call.sums` if it is given.
"""

import dataclasses
import math

import torch
from torch import Tensor

from fastgat.backends import memory
from fastgat.backends.interface import Call, Inputs, Kernels

# Writing and reading saved sums moves 16 bytes for each element of the output. They pay where the walk that
# they spare would gather twice that, as many of its loads hit the cache: from a mean degree of 8 in float32.
MIN_GATHERED_BYTES = 32
MAX_SAVED_BYTES = 256 << 20


def with_saved_sums(general: Kernels, max_head_bytes: float = math.inf) -> Kernels:
    """A backend's `ADDITIVE`, from general kernels that can save the sums of heads up to that size."""

    def sums_pay(call: Call) -> bool:
        value, structure, options = call.inputs.value, call.structure, call.options
        if options.is_dense or options.return_attention or value.dtype is torch.float64:
            return False
        *batch, _, heads, width = value.shape
        num_dst, itemsize = structure.num_dst, value.itemsize
        return (
            call.inputs.is_plain()
            and structure.num_edges * itemsize >= MIN_GATHERED_BYTES * num_dst
            and width * itemsize <= max_head_bytes
            and 8 * math.prod(batch) * num_dst * heads * width <= MAX_SAVED_BYTES
        )

    def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        if call.sums is None:
            # A compiled forward saves none. Finding them again gives its gradients an eager call's bits.
            *nodes, heads, width = d_out.shape
            call = call._replace(sums=memory.allocate(d_out, (*nodes, 2, heads * width), torch.float32))
            general.forward(call._replace(stats=None), memory.allocate(d_out, d_out.shape, d_out.dtype))
        general.backward(call, d_out, d_attention, grads)

    return dataclasses.replace(general, backward=backward, applies=sums_pay, saves_sums=lambda call: True)
