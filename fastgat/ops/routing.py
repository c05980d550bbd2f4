"""An accelerated model's own `F.dropout` and `F.elu`, sent to our kernels during its `forward`.

Activation checkpointing repeats a part of a forward, and must find the same operations. So what is routed
depends on the call alone, and nothing is routed inside a checkpoint that began within the model's call.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastgat._torch import is_eager, pop_function_mode, recording_context, top_function_mode
from fastgat.ops.dropout import feature_dropout
from fastgat.ops.elu import elu

# From this many elements on, ELU and dropout gain more than their autograd Functions cost.
MIN_ELEMENTS, MIN_DROPPED = 1 << 13, 1 << 15


def _dropout(x: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    if not (training and isinstance(p, float) and 0 < p < 1 and x.numel() >= MIN_DROPPED):
        return None
    return x.copy_(feature_dropout(x, p)) if inplace else feature_dropout(x, p)


def _elu(x: Tensor, alpha: Any = 1.0, inplace: bool = False) -> Tensor | None:
    return elu(x, alpha) if isinstance(alpha, float) and not inplace and x.numel() >= MIN_ELEMENTS else None


_ROUTES: dict[Any, Callable[..., Tensor | None]] = {F.dropout: _dropout, F.elu: _elu}
ROUTED = frozenset(_ROUTES)


def routed(func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Calls one of `ROUTED`, or ours where that is the faster."""
    is_plain = is_eager(x) and x.layout == torch.strided and not x.is_nested
    # Torch's result keeps the strides of its input, on which a later `view` may rely.
    suits = is_plain and x.is_cpu and x.is_floating_point() and x.is_contiguous()
    out = _ROUTES[func](x, *args, **kwargs) if suits else None
    return func(x, *args, **kwargs) if out is None else out


class Routing(TorchFunctionMode):
    """It lasts for one call of a module."""

    def __init__(self) -> None:
        super().__init__()
        self.context = recording_context()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in ROUTED and not torch.compiler.is_compiling() and recording_context() == self.context:
            return routed(func, *args, **kwargs)
        return func(*args, **kwargs)


def without_routing(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that has nothing to route, and spares its operations the way through the mode."""
    if torch.compiler.is_compiling() or type(top_function_mode()) is not Routing:
        return function(*args, **kwargs)
    with pop_function_mode():
        return function(*args, **kwargs)
