"""Argument checks shared by the layers and the drop-ins."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fastgat.ops.edge_rows import check_edge_kind

_FEATURE_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr)
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_size(size: Any, name: str, least: int = 1) -> int:
    """Return `size` as an int, if it is an integer of at least `least`."""
    if isinstance(size, bool) or not isinstance(size, Integral):
        raise TypeError(f"{name} must be an integer, got {size!r}")
    if int(size) < least:
        raise ValueError(f"{name} must be at least {least}, got {size}")
    return int(size)


def check_input(x: Any, name: str, weight: Tensor) -> None:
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


def check_edge_features(edge_attr: Any, weight: Tensor) -> None:
    """As `check_input`, but the features must be dense. The layer operator counts their rows."""
    check_edge_kind(edge_attr, "edge_attr")
    check_input(edge_attr, "edge_attr", weight)
