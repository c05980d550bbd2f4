"""The C++ kernels for plain GAT with narrow heads, which the module picks by the same rule as `applies`."""

import math

import torch

from fastgat._runtime import cpu_module
from fastgat.backends import cpu
from fastgat.backends.cpu import backward, forward, weights
from fastgat.backends.interface import Inputs, Options
from fastgat.graph.structure import Structure

__all__ = ["applies", "backward", "forward", "padded_width", "saves_sums", "weights"]


def applies(inputs: Inputs, options: Options) -> bool:
    value, _, _, att, term, bias, weight = inputs
    if att is not None or term is not None or bias is not None or weight is not None:
        return False
    *_, heads, width = value.shape
    is_narrow = min(heads, 8) * width <= cpu_module.MAX_PLAIN_ROW
    return is_narrow and value.dtype is not torch.float64 and not options.return_attention


def padded_width(width: int, dtype: torch.dtype) -> int:
    return width if width and dtype is torch.float32 else cpu.padded_width(width, dtype)


def saves_sums(inputs: Inputs, structure: Structure, options: Options) -> bool:
    """Whether forward should keep two float32 sums for each element of its output."""
    *batch, _, heads, width = inputs.value.shape
    targets = structure.num_dst
    elements = math.prod(batch) * targets * heads * width
    return cpu_module.is_worth_saving_sums(
        elements, width * inputs.value.itemsize, structure.num_edges, targets
    )
