"""The C++ tiled kernels for dense graphs."""

from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.backends import native, plan
from fastgat.backends.interface import Call, Inputs, Kernels


def _are_faster(call: Call) -> bool:
    mask = call.structure
    pairs = mask.num_dst * mask.num_src
    # Only the tiles add up the gradient of a shared edge term without a copy for each sample and head.
    if (mask.batch_shape and pairs < plan.MIN_SAMPLE_PAIRS) or not call.inputs.is_plain():
        return True
    return plan.is_worth_tiling(mask.num_edges / max(mask.batch_shape.numel(), 1), pairs)


def _forward(call: Call, out: Tensor) -> None:
    cpu_module.dense_forward(*_job(call), out, torch.get_num_threads())


def _weights(call: Call, attention: Tensor) -> None:
    cpu_module.dense_weights(*_job(call), attention, torch.get_num_threads())


def _backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    gradients = (d_out, d_attention, grads)
    cpu_module.dense_backward(*_job(call), gradients, torch.get_num_threads())


def _job(call: Call) -> tuple[Any, Any]:
    bits = call.structure.bits
    return native.problem(call), (bits.data_ptr(), bits.stride(0) if bits.dim() > 2 else 0, bits.shape[-1])


TILES = Kernels(_forward, _weights, _backward, applies=_are_faster, is_tiled=True)
