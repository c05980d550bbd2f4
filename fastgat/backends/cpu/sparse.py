"""Launching the C++ kernels for sparse graphs."""

import dataclasses
import math

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.backends import native
from fastgat.backends.interface import Call, Gather, Inputs, Kernels

# The general kernels load whole vectors from inside a head, so narrower heads are padded.
MIN_WIDTH = 8
# GAT's fast path takes up to this many features in 8 heads. A wider row costs far more than its scores.
_MAX_ADDITIVE_ROW = 256


def _padded_width(width: int, dtype: torch.dtype) -> int:
    return width if width > MIN_WIDTH else MIN_WIDTH


def _launching(is_additive: bool) -> Kernels:
    """The module's general kernels, or GAT's fast path."""

    def forward(call: Call, out: Tensor) -> None:
        cpu_module.forward(native.problem(call), out, is_additive, torch.get_num_threads())

    def weights(call: Call, attention: Tensor) -> None:
        cpu_module.weights(native.problem(call), attention, torch.get_num_threads())

    def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        gradients = (d_out, d_attention, grads)
        cpu_module.backward(native.problem(call), gradients, is_additive, torch.get_num_threads())

    return Kernels(forward, weights, backward, _padded_width, reads_projected=not is_additive)


def _is_narrow(call: Call) -> bool:
    value = call.inputs.value
    heads, width = value.shape[-2:]
    return min(heads, 8) * width <= _MAX_ADDITIVE_ROW and value.dtype is not torch.float64


def _saves_sums(call: Call) -> bool:
    value, structure = call.inputs.value, call.structure
    *batch, _, heads, width = value.shape
    targets = structure.num_dst
    elements = math.prod(batch) * targets * heads * width
    return cpu_module.is_worth_saving_sums(elements, width * value.itemsize, structure.num_edges, targets)


GENERAL = _launching(is_additive=False)
ADDITIVE = dataclasses.replace(
    _launching(is_additive=True),
    padded_width=lambda width, dtype: (
        width if width and dtype is torch.float32 else _padded_width(width, dtype)
    ),
    applies=_is_narrow,
    saves_sums=_saves_sums,
)


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    cpu_module.gather(native.gather(call), out, winner, torch.get_num_threads())


def edge_dots(call: Gather, own: Tensor, dots: Tensor) -> None:
    cpu_module.edge_dots(native.gather(call), own, dots, torch.get_num_threads())
