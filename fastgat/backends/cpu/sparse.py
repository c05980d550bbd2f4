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


def _padded_width(width: int, dtype: torch.dtype) -> int:
    return width if width > MIN_WIDTH else MIN_WIDTH


def _forward(call: Call, out: Tensor) -> None:
    cpu_module.forward(native.problem(call), out, call.sums, torch.get_num_threads())


def _weights(call: Call, attention: Tensor) -> None:
    cpu_module.weights(native.problem(call), attention, torch.get_num_threads())


def _backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    cpu_module.backward(native.problem(call), (d_out, d_attention, grads), call.sums, torch.get_num_threads())


def _is_narrow(call: Call) -> bool:
    value = call.inputs.value
    heads, width = value.shape[-2:]
    return min(heads, 8) * width <= cpu_module.MAX_PLAIN_ROW and value.dtype is not torch.float64


def _saves_sums(call: Call) -> bool:
    value, structure = call.inputs.value, call.structure
    *batch, _, heads, width = value.shape
    targets = structure.num_dst
    elements = math.prod(batch) * targets * heads * width
    return cpu_module.is_worth_saving_sums(elements, width * value.itemsize, structure.num_edges, targets)


GENERAL = Kernels(_forward, _weights, _backward, _padded_width)
ADDITIVE = dataclasses.replace(
    GENERAL,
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
