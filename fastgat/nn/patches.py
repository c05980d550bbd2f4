"""Whether a user has hooked, overridden or patched code that the kernels would stand in for.

The kernels replace a method or a function only while it is the one that its library came with. A patch may be
older than our import, so there is no saved original to compare with. What gives a patch away is the module in
which it was written: `functools.wraps` copies a function's names, but not its globals.
"""

import operator
from types import FunctionType
from typing import Any

from fastgat._torch import constant_when_compiled, has_hooks

_Names = tuple[str, ...]
# For a class and some of its methods' names, the functions that were last found to be the originals.
_originals: dict[tuple[type, _Names], tuple[Any, ...]] = {}


def is_untouched(module: Any, kind: Any) -> bool:
    """Whether calling `module` would run the `forward` that the class `kind` came with, and nothing else."""
    if type(module) is not kind or has_hooks(module) or "forward" in module.__dict__:
        return False
    return _is_call_original(kind, kind.forward)


def keeps_code(module: Any, kind: Any, methods: _Names, functions: _Names = (), scope: Any = None) -> bool:
    """Whether these methods of `module` are those that its base class `kind` came with.

    `functions` are names in the Python module `scope`, which must still hold those of `kind`'s library.
    """
    actual, state = type(module), module.__dict__
    for name in methods:
        # PyG itself binds a layer's methods to that layer, for explainers and `decomposed_layers`.
        if name in state and not (
            is_original(getattr(state[name], "__func__", None), name, kind, actual)
            and state[name].__self__ is module
        ):
            return False
    code = [getattr(actual, name) for name in methods] + [getattr(scope, name) for name in functions]
    return _are_original(kind, actual, methods, functions, *code)


@constant_when_compiled
def is_original(function: Any, name: str, kind: Any, actual: Any) -> bool:
    """Whether `function` is the method `name` that `kind` came with. `actual` is `kind` or a subclass."""
    if name == "__call__":  # torch defines it under another name, and PyG decorates its own
        return _library(function) in ("torch", kind.__module__.partition(".")[0])
    home = _home(function)
    for base in kind.__mro__:
        if home == base.__module__ and function.__qualname__ == f"{base.__qualname__}.{name}":
            return True
    # PyG generates `propagate` and `edge_updater` for each class, in a module that is named like this.
    return any(home == f"{base.__module__}_{base.__name__}_{name}" for base in actual.__mro__)


@constant_when_compiled
def _is_call_original(kind: Any, forward: Any) -> bool:
    return _are_original(kind, kind, ("forward", "__call__"), (), forward, kind.__call__)


@constant_when_compiled
def _are_original(kind: Any, actual: Any, methods: _Names, functions: _Names, *code: Any) -> bool:
    """`code` holds the functions that now have these names. Dynamo guards them, since they are arguments."""
    # A proxy may claim to equal the function that it wraps, so only identity counts.
    if (known := _originals.get((actual, methods))) and all(map(operator.is_, known, code)):
        return True
    for name, method in zip(methods, code, strict=False):
        if not is_original(method, name, kind, actual):
            return False
    for name, function in zip(functions, code[len(methods) :], strict=True):
        if _library(function) != kind.__module__.partition(".")[0] or function.__qualname__ != name:
            return False
    _originals[actual, methods] = code
    return True


def _home(function: Any) -> str:
    """The name of the module in which `function` was written. A proxy only forwards `__globals__`."""
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""


def _library(function: Any) -> str:
    return _home(function).partition(".")[0]
