"""Whether a module may be computed without calling it.

A user may hook, wrap, prune, patch or replace any submodule. So its weight or its settings are read only
where calling it is known to run the code that its class came with, and it is called otherwise.
"""

from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fastgat._torch import constant_when_compiled, has_hooks


def is_untouched(module: Any, kind: Any) -> bool:
    """Whether calling `module` would run the `forward` that `kind` came with, and nothing else."""
    return (
        type(module) is kind
        and not has_hooks(module)
        and keeps_method(module, kind, "forward")
        and _is_called_as_usual(kind)
    )


def keeps_method(module: Any, kind: Any, name: str) -> bool:
    """Whether `module.name` is the method that `kind` came with, and not an override or a patch."""
    return name not in module.__dict__ and _is_original(getattr(type(module), name), kind, name)


def bare_weight(linear: Any, kind: type = nn.Linear) -> Tensor | None:
    """The matrix that `linear` multiplies by, if all else that it does is to add its bias.

    A lazy layer still has its hook, and a quantised weight is a subclass of Tensor.
    """
    if not is_untouched(linear, kind):
        return None
    weight = linear.weight
    return weight if type(weight) in (nn.Parameter, Tensor) else None


@constant_when_compiled
def _is_original(function: Any, kind: Any, name: str) -> bool:
    # A patch may be older than our import, so there is nothing to compare it with. Its home gives it away:
    # `functools.wraps` copies a function's names, but not its globals.
    home = _home(function)
    for owner in kind.__mro__:
        if home == owner.__module__ and function.__qualname__ == f"{owner.__qualname__}.{name}":
            return True
    return False


@constant_when_compiled
def _is_called_as_usual(kind: Any) -> bool:
    """Whether `kind.__call__` is torch's, or that of the library that `kind` belongs to."""
    return _home(kind.__call__).partition(".")[0] in ("torch", kind.__module__.partition(".")[0])


def _home(function: Any) -> str:
    """The name of the module in which `function` was written. Proxies pass on `__globals__`, so have none."""
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
