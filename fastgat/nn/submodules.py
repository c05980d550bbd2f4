"""Whether a module may be computed without calling it.

A user may hook, wrap, prune, patch or replace any submodule. So its weight or its settings are read only
where calling it is known to run the code that its class came with, and it is called otherwise.
"""

from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastgat._torch import constant_when_compiled, has_hooks


def is_untouched(module: Any, kind: Any) -> bool:
    """Whether calling `module` would run the `forward` that `kind` came with, and nothing else."""
    if type(module) is not kind or has_hooks(module) or "forward" in module.__dict__:
        return False
    return _runs_own_code(kind, kind.forward)


def member(module: Any, name: str) -> Any:
    """`module.name` for a parameter or a submodule, in a fifth of the time of `nn.Module.__getattr__`."""
    if not is_dynamo_compiling() and name not in (state := module.__dict__):
        for members in (state["_parameters"], state["_modules"]):
            if name in members:
                return members[name]
    return getattr(module, name)


def keeps_method(module: Any, kind: Any, name: str) -> bool:
    """Whether `module.name` is the method that `kind` came with, and not an override or a patch."""
    return name not in module.__dict__ and _is_original(getattr(type(module), name), kind, name)


def bare_weight(linear: Any, kind: type = nn.Linear) -> Tensor | None:
    """The matrix that `linear` multiplies by, if all else that it does is to add its bias.

    A lazy layer still has its hook, and a quantised weight is a subclass of Tensor.
    """
    if not is_untouched(linear, kind):
        return None
    weight = member(linear, "weight")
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


# For each class, the last `forward` and `__call__` that were found to be its own.
_own_code: dict[type, tuple[Any, Any]] = {}


@constant_when_compiled
def _runs_own_code(kind: Any, forward: Any) -> bool:
    """Whether `forward` is the original, and `kind.__call__` is torch's or that of `kind`'s library."""
    call, known = kind.__call__, _own_code.get(kind)
    if known and known[0] is forward and known[1] is call:
        return True
    is_usual = _home(call).partition(".")[0] in ("torch", kind.__module__.partition(".")[0])
    if not (is_usual and _is_original(forward, kind, "forward")):
        return False
    _own_code[kind] = forward, call
    return True


def _home(function: Any) -> str:
    """The name of the module in which `function` was written. Proxies pass on `__globals__`, so have none."""
    return function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
