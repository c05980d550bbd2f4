"""Argument checks shared by the layers and the drop-ins."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

_FEATURE_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr)
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_size(name: str, size: Any) -> int:
    """Return `size` as an int, if it is a positive integer."""
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise TypeError(f"{name} must be an integer, got {size!r}")
    if int(size) < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    return int(size)


def check_finite(name: str, number: Any) -> float:
    """Return `number` as a float, if it is a finite real."""
    if not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, got {number!r}")
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    return float(number)


def check_rate(name: str, rate: Any) -> float:
    """Return `rate` as a float, if it is a probability."""
    if not 0 <= check_finite(name, rate) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {rate}")
    return float(rate)


def check_features(name: str, x: Any, weight: Tensor) -> None:
    """Raise unless `x` holds one row of features per node or edge that `weight [out, in]` can project."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() < 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"{name} must have shape [..., rows, {weight.shape[1]}], got {list(x.shape)}")
    if x.layout != torch.strided and (x.layout not in _FEATURE_LAYOUTS or x.dim() != 2 or x.dense_dim()):
        raise ValueError(
            f"a sparse {name} must be a COO or CSR matrix with two sparse dimensions, "
            f"got {x.layout} of shape {list(x.shape)}"
        )
    if x.device != weight.device:
        raise ValueError(f"{name} is on {x.device}, but the layer is on {weight.device}")
    if x.dtype != weight.dtype and not (
        torch.is_autocast_enabled(x.device.type)
        and x.dtype in _AUTOCAST_DTYPES
        and weight.dtype in _AUTOCAST_DTYPES
    ):
        raise TypeError(f"{name} is {x.dtype}, but the layer's parameters are {weight.dtype}")
