"""The Triton kernels. This module does not import Triton; the first call of a kernel does."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.interface import Call, Gather, Inputs, Kernels, Options
from fastgat.backends.triton.support import missing
from fastgat.graph.mask import Mask

__all__ = ["backward", "edge_dots", "forward", "gather", "missing", "padded_width", "tiles", "weights"]


@functools.cache
def _passes(name: str = "passes") -> Any:
    return importlib.import_module(f"fastgat.backends.triton.{name}")


def tiles(inputs: Inputs, mask: Mask, options: Options) -> Kernels:
    """The kernels for every dense graph: learning that a mask is sparse would wait for the GPU."""
    return _passes("dense.passes")


def padded_width(width: int, dtype: torch.dtype) -> int:
    # Masks handle any width. Padding would widen the loads, but cost copies and their launches.
    return max(width, 1)


def forward(call: Call, out: Tensor) -> None:
    _passes().forward(call, out)


def weights(call: Call, attention: Tensor) -> None:
    _passes().weights(call, attention)


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    _passes().backward(call, d_out, d_attention, grads)


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    _passes().gather(call, out, winner)


def edge_dots(call: Gather, own: Tensor, dots: Tensor) -> None:
    _passes().edge_dots(call, own, dots)
