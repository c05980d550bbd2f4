"""The base of every subclass that stands in for a library's layer, and what keeps its users' code running."""

import functools
import sys
from collections.abc import Callable
from numbers import Real
from types import FunctionType
from typing import Any, ClassVar

import torch

from fastgat.nn.patches import is_original, keeps_code
from fastgat.ops.routing import without_routing
from fastgat.ops.tally import TALLY, TOO_SMALL, Run, note

_NEEDS_STOCK = "a hook, a patch, an explainer or the form of an argument needs the stock code"


class DropIn:
    """The first base of a drop-in, whose second is the stock layer.

    While the stock class's `forward` is patched, the patch gets each call as it was made.
    """

    # What the kernels stand in for: methods of the stock layer, and functions that its module imports.
    _steps: ClassVar[tuple[str, ...]] = ()
    _functions: ClassVar[tuple[str, ...]] = ()

    # For `accelerate`'s table: the calls for which the stock code runs because it is the faster, if any.
    _faster_stock: ClassVar[str | None] = None

    _drop_in: ClassVar[Any]  # our class, also in a user's subclass of it
    _stock: ClassVar[Any]  # the library's class
    _stock_module: ClassVar[Any]  # where `_functions` are: the stock layer's, unless a drop-in names another
    # The class whose `forward` the drop-in hides: the stock one, unless a subclass has put another between.
    _hidden: ClassVar[Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, torch.nn.Module):
            return
        if not hasattr(cls, "_stock"):
            cls._drop_in, cls._stock = cls, cls.__bases__[1]
            cls._stock_module = getattr(cls, "_stock_module", sys.modules[cls._stock.__module__])
            cls.forward = _yielding_to_patches(cls.forward)  # type: ignore[method-assign]
        behind = cls.__mro__[cls.__mro__.index(cls._drop_in) + 1 :]
        cls._hidden = next(base for base in behind if "forward" in vars(base) and base is not DropIn)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Where a drop-in's own `forward` hands a call to the stock code."""
        self._count_stock_call()
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _forward_small(self, *args: Any) -> Any:
        """The stock code, for a call at whose size it is the faster."""
        self._count_stock_call(is_smallness=True)
        return super().forward(*args)  # type: ignore[misc]

    def _count_stock_call(self, is_smallness: bool = False, reason: str | None = None) -> None:
        if not torch.compiler.is_compiling() and TALLY in self.__dict__:
            note(TOO_SMALL if is_smallness else reason or self._unfused_option() or _NEEDS_STOCK)

    def _unfused_option(self) -> str | None:
        """The setting of this layer, if any, with which every call runs the stock code."""
        return None


def _yielding_to_patches(fused: Any) -> Any:
    """A `forward` that runs `fused`, or the stock class's `forward` while that is patched."""
    # These go in a closure, since `disguised` gives the function the globals of `fused`.
    is_stock, run = is_original, _counted

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        kind = type(self)
        hidden = kind._hidden.forward
        is_fused = is_stock(hidden, "forward", kind._stock, kind)
        return run(fused if is_fused else hidden, is_fused, self, args, kwargs)

    return disguised(forward, fused)


def _counted(forward: Any, is_fused: bool, layer: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (tally := layer.__dict__.get(TALLY)) is None:
        return without_routing(forward, layer, *args, **kwargs)
    run = Run()
    out = run.call(without_routing, forward, layer, *args, **kwargs)
    run.finish([(tally, None if is_fused else "the stock layer's forward is patched")])
    return out


def disguised(wrapper: Any, method: Any) -> Callable[..., Any]:
    """`wrapper`, which may use no global, with the signature, source and globals of `method`.

    TorchScript then compiles `method` in its place. The code is a copy, as Dynamo limits the number of
    compilations for each code object.
    """
    names = getattr(method, "__globals__", wrapper.__globals__)
    copy = FunctionType(wrapper.__code__.replace(), names, closure=wrapper.__closure__)
    return functools.update_wrapper(copy, method)


def are_numbers(*settings: Any) -> bool:
    """Whether each is a Python number. Torch also takes a tensor for a slope or a rate, and we do not."""
    return all(isinstance(setting, (float, int, Real)) for setting in settings)


def are_matrices(*things: Any) -> bool:
    """Whether each is a dense tensor of floats [rows, features]."""
    for thing in things:
        if not (isinstance(thing, torch.Tensor) and thing.layout == torch.strided):
            return False
        if thing.dim() != 2 or not thing.is_floating_point():
            return False
    return True


def runs_stock_code(layer: Any) -> bool:
    """Whether no subclass, patch or assignment to `layer` has replaced what the kernels stand in for."""
    kind = type(layer)
    return keeps_code(layer, kind._stock, kind._steps, kind._functions, kind._stock_module)
