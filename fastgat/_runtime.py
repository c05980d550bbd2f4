"""What every layer of the package needs to know: which extensions load, and who is watching a call."""

import importlib
from typing import Any, TypeVar

import torch
from torch import Tensor


def load_extension(name: str) -> tuple[Any, str | None]:
    """A compiled module of this package and None, or None and the reason that it is missing."""
    try:
        return importlib.import_module(f"fastgat.{name}"), None
    except ModuleNotFoundError:
        return None, f"fastgat.{name} was not built in {__file__.removesuffix('_runtime.py')}"
    except ImportError as error:
        return None, f"fastgat.{name} does not load: {error}"


# Loaded after torch, so that both share one OpenMP runtime and one pool of threads.
cpu_module, cpu_missing = load_extension("_cpu")

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_Function = TypeVar("_Function")


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would double the time of importing torch and us."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a tracer or a tensor subclass must see this call as a registered operator."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return not _PLAIN.issuperset(map(type, tensors))


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active. Both need plain torch operations."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_addressable(tensor: Tensor) -> bool:
    """Whether a kernel finds the tensor's values from its address and strides alone."""
    address, size = tensor.data_ptr(), tensor.element_size()
    # Where the storage has been freed, a view's address is just its offset.
    return address > tensor.storage_offset() * size and address % size == 0 and not tensor.is_neg()


def addressable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy that `is_addressable`."""
    if is_addressable(tensor):
        return tensor
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"a tensor of shape {list(tensor.shape)} has no memory: its storage was freed")
    return tensor.clone()


def describe(thing: object) -> str:
    """A short account of an argument, for error messages."""
    if isinstance(thing, Tensor):
        return f"a {thing.dtype} tensor of shape {list(thing.shape)}"
    return "None" if thing is None else f"a {type(thing).__name__}"
