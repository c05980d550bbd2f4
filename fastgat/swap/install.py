"""How a module is watched: by a `forward` of its own, so that its class and its hooks stay as they are.

A bound method would go on calling the module that it was made for. So two more methods of the instance give
each copy, pickle and `DataParallel` replica its own.
"""

import copyreg
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from fastgat._torch import REPLICATE
from fastgat.compat.drop_in import disguised
from fastgat.ops.tally import TALLY, Tally
from fastgat.swap.calls import WATCH, WRAPPED, Watch, call

_MARK = "_fastgat_method"


@functools.lru_cache(maxsize=256)
def _forward_like(original: Any) -> Callable[..., Any]:
    run = call  # in a closure, since `disguised` gives `forward` the globals of `original`

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs)

    return _marked(disguised(forward, original))


def _marked(function: Any) -> Any:
    """The mark is the function itself, since `functools.wraps` would copy a flag to a user's wrapper."""
    setattr(function, _MARK, function)
    return function


def _is_ours(thing: Any) -> bool:
    return isinstance(thing, MethodType) and getattr(thing.__func__, _MARK, None) is thing.__func__


@_marked
def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: list[Any] = list(type(module).__reduce_ex__(module, max(protocol, 2)))
    if reduced[0] is copyreg.__newobj__ and isinstance(reduced[2], dict):  # type: ignore[attr-defined]
        reduced[0], reduced[2] = new, {key: item for key, item in reduced[2].items() if not _is_ours(item)}
    return tuple(reduced)


def new(kind: Any, *arguments: Any, then: Callable[[nn.Module], None] | None = None) -> Any:
    """Makes an empty module that gets our `forward` once it has its state. Pickles name this function."""
    module = kind.__new__(kind, *arguments)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        (then or _bind)(module)

    vars(module)["__setstate__"] = set_state
    return module


@_marked
def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), REPLICATE)(module)
    vars(replica).update(
        {key: MethodType(m.__func__, replica) for key, m in vars(module).items() if _is_ours(m)}
    )
    return replica


def _bind(module: nn.Module) -> None:
    state = vars(module)
    if "forward" in state and not _is_ours(state["forward"]):
        state[WRAPPED] = state["forward"]
    methods = {
        "forward": _forward_like(type(module).forward),
        "__reduce_ex__": _reduce,
        REPLICATE: _replicate,
    }
    state.update({name: MethodType(function, module) for name, function in methods.items()})


def install(module: nn.Module, watch: Watch, tally: Tally) -> None:
    if WATCH not in vars(module):  # else our `forward` is there, perhaps inside a later wrapper
        _bind(module)
    vars(module).update({WATCH: watch, TALLY: tally})


def uninstall(module: nn.Module) -> None:
    """A wrapper that came later keeps our `forward` inside it, which then only passes calls on."""
    state = vars(module)
    if _is_ours(state.get("forward")) and WRAPPED in state:
        state["forward"] = state.pop(WRAPPED)
    for key in [key for key, item in state.items() if key in (WATCH, TALLY) or _is_ours(item)]:
        del state[key]
