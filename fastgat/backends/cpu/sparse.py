"""Launching the C++ kernels for sparse graphs."""

import dataclasses
import math

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.backends import native
from fastgat.backends.interface import Call, Gather, Inputs, Kernels
from fastgat.backends.plan import MIN_WIDTH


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

    return Kernels(forward, weights, backward, _padded_width)


def _suits_fast_path(call: Call) -> bool:
    value, structure, is_plain = call.inputs.value, call.structure, call.inputs.is_plain()
    if call.options.is_dense and not is_plain:  # the fast path finds terms by edge id, not by pair
        return False
    sizes = *value.shape[-2:], 0 if is_plain else structure.num_edges, structure.num_dst
    return cpu_module.suits_fast_path(value.dtype is torch.float64, *sizes, is_plain)


def _saves_sums(call: Call) -> bool:
    value, structure = call.inputs.value, call.structure
    *batch, _, heads, width = value.shape
    targets = structure.num_dst
    elements = math.prod(batch) * targets * heads * width
    sizes = elements, width * value.itemsize, structure.num_edges, targets
    return cpu_module.is_worth_saving_sums(*sizes, call.inputs.is_plain())


GENERAL = _launching(is_additive=False)
ADDITIVE = dataclasses.replace(
    _launching(is_additive=True),
    padded_width=lambda width, dtype: (
        width if width and dtype is torch.float32 else _padded_width(width, dtype)
    ),
    applies=_suits_fast_path,
    saves_sums=_saves_sums,
)


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    cpu_module.gather(native.gather(call), out, winner, torch.get_num_threads())


def edge_dots(call: Gather, own: Tensor, dots: Tensor) -> None:
    cpu_module.edge_dots(native.gather(call), own, dots, torch.get_num_threads())
