"""What every layer of the package needs to know: which extensions load, and what they can read."""

import importlib
from typing import Any

import torch
from torch import Tensor

from fastgat._fork import guard_against_forks
from fastgat._openmp import share_torchs_threads
from fastgat._torch import is_zero_tensor


def load_extension(name: str) -> tuple[Any, str | None]:
    """A compiled module of this package and None, or None and the reason that it is missing."""
    try:
        return importlib.import_module(f"fastgat.{name}"), None
    except ModuleNotFoundError:
        return None, f"fastgat.{name} was not built in {__file__.removesuffix('_runtime.py')}"
    except ImportError as error:
        return None, f"fastgat.{name} does not load: {error}"


cpu_module, cpu_missing = load_extension("_cpu")
if cpu_missing:
    cpu_missing += "; reinstall with a C++ compiler and without FASTGAT_CPU=0"
shares_openmp = cpu_module is not None and share_torchs_threads(cpu_module)
guard_against_forks()


def is_addressable(tensor: Tensor, alignment: int = 1) -> bool:
    """Whether a kernel finds the tensor's values from its address and strides alone."""
    address, size = tensor.data_ptr(), tensor.itemsize
    # Where the storage has been freed, a view's address is just its offset.
    is_there = address > tensor.storage_offset() * size
    return is_there and not (address % size or address % alignment or tensor.is_neg())


def addressable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that `is_addressable`."""
    if is_addressable(tensor):
        return tensor
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: its storage was freed")
    return tensor.clone()


def describe(thing: object) -> str:
    """A short account of an argument, for error messages."""
    if isinstance(thing, Tensor):
        return f"a {thing.dtype} tensor of shape {list(thing.shape)}"
    return "None" if thing is None else f"a {type(thing).__name__}"
