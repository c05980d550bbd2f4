"""The class that a proved layer is given.

Changing `__class__` reaches every reference to the layer, also those in plain lists, and leaves its
parameters and hooks where they are.
"""

import copyreg
import functools
from typing import Any

import torch
from torch import nn

from fastgat.compat.drop_in import disguised, is_exporting_onnx
from fastgat.swap.plan import Plan
from fastgat.swap.reach import ORIGINAL, PLAN, original_class


@functools.cache
def _fused_class(original: Any) -> type:
    fused = _fused_result  # `disguised` takes this module's globals away

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        out = fused(self, args, kwargs)
        return original.forward(self, *args, **kwargs) if out is None else out

    def reduce(self: nn.Module, protocol: int) -> Any:
        # This class has no name to be imported by, so a pickle names the original.
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new, (original, *arguments[1:]), *state
        return make, tuple(original if argument is type(self) else argument for argument in arguments), *state

    method = disguised(forward, original.forward)
    namespace = {"forward": method, "__reduce_ex__": reduce, "__module__": __name__, ORIGINAL: original}
    return type(original)(original.__name__, (original,), {**namespace, "__doc__": original.__doc__})


def _fused_result(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None where the layer's own code must run. A trace could not record the checks of each call."""
    plan = getattr(layer, PLAN, None)
    if plan is None or torch.jit.is_tracing() or is_exporting_onnx():
        return None
    return plan.run(layer, args, kwargs)


def _new(original: type, *arguments: Any) -> Any:
    """Named in pickles."""
    fused: Any = _fused_class(original)
    return fused.__new__(fused, *arguments)


def install(layer: nn.Module, plan: Plan) -> None:
    layer.__class__ = _fused_class(original_class(layer))
    vars(layer)[PLAN] = plan


def uninstall(layer: nn.Module) -> None:
    if original_class(layer) is not type(layer):
        layer.__class__ = original_class(layer)
    vars(layer).pop(PLAN, None)
