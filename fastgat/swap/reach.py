"""Everything that a layer's code can read: its attributes, its class, and the globals that its methods name.

Each thing is known by its path from the layer, which stays valid in copies and in other processes.
"""

import dis
import enum
import functools
import numbers
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# A string is an attribute and a 1-tuple an item. A first step of None leads to the layer's own class.
Path = tuple[Any, ...]

ORIGINAL, PLAN = "_fastgat_original", "_fastgat_plan"
PLAIN = (type(None), bool, int, float, str, bytes, numbers.Number, enum.Enum, torch.dtype, torch.device)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_INTERNAL = frozenset(vars(nn.Module())) | {PLAN, "_compiled_call_impl"}
_LIBRARIES = frozenset({"torch", "numpy", "scipy", "fastgat", "torch_geometric", "dgl"})
# Bounds on the walk through a user's data, such as a list of all edges kept on the layer.
_MAX_ITEMS, _MAX_DEPTH = 256, 16


def original_class(layer: Any) -> type:
    """The class that `layer` had before it was swapped."""
    kind = type(layer)
    return kind.__dict__.get(ORIGINAL, kind)


def is_library(module_name: str | None) -> bool:
    """Whether this Python module's code is taken to be fixed, and to have no settings."""
    package = (module_name or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def follow(layer: Any, path: Path) -> Any:
    for step in path:
        if step is None:
            layer = original_class(layer)
        else:
            layer = getattr(layer, step) if isinstance(step, str) else layer[step[0]]
    return layer


def assign(layer: Any, path: Path, value: Any) -> None:
    owner, step = follow(layer, path[:-1]), path[-1]
    if step in getattr(owner, "_parameters", ()):
        owner._parameters[step] = value
    elif isinstance(step, str):
        setattr(owner, step, value)
    else:
        owner[step[0]] = value


def spell(path: Path) -> str:
    steps = (f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in path if step is not None)
    return "".join(steps).removeprefix(".")


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's author put on it, registered or not."""
    plain = {name: value for name, value in vars(module).items() if name not in _INTERNAL}
    return {**module._parameters, **module._buffers, **module._modules, **plain}


def names_in(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return names


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """Without attributes: `x.t()` does not read a script's loop variable `t`."""
    if not {"globals", "eval", "exec", "__globals__"}.isdisjoint(names := names_in(code)):
        return frozenset(names)
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME")))
    return frozenset(own).union(*(_globals_in(c) for c in code.co_consts if isinstance(c, types.CodeType)))


class Reach:
    """The things within a layer's reach, as `(path, thing, owned)`. An owned thing is copied with the layer.

    Of objects other than its own modules, such as a configuration, only what the code names is followed.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.names = {"forward", "__call__"}
        known = 0
        while known < len(self.names):  # each function found may name more
            known = len(self.names)
            self.things: list[tuple[Path, Any, bool]] = []
            self.aliases: list[tuple[Path, Path]] = []
            self._first: dict[int, Path] = {}
            self._visit((), layer, True)

    def owned(self, kind: type) -> dict[Path, Any]:
        return {path: thing for path, thing, owned in self.things if owned and isinstance(thing, kind)}

    def _visit(self, path: Path, thing: Any, owned: bool) -> None:
        if not isinstance(thing, PLAIN):
            first = self._first.setdefault(id(thing), path)
            if first is not path and isinstance(thing, Tensor | nn.Module):
                self.aliases.append((first, path))
                return
            if first is not path:
                self.things.append((path, thing, False))
                if isinstance(thing, type | types.FunctionType | types.ModuleType):
                    return
        if isinstance(thing, PLAIN) or first is path:
            self.things.append((path, thing, owned))
        if len(path) < _MAX_DEPTH and not isinstance(thing, (*PLAIN, Tensor)):
            for steps, child, copied in self._children(thing, owned, not path):
                self._visit((*path, *steps), child, owned and copied)

    def _children(self, thing: Any, owned: bool, is_root: bool) -> Iterator[tuple[Path, Any, bool]]:
        if isinstance(thing, nn.Module) and owned:
            own = attributes(thing)
            yield from (((name,), value, True) for name, value in own.items())
            kind = original_class(thing)
            for name, value in self._class_members(kind):
                if name not in own and not callable(value) and not isinstance(value, property | classmethod):
                    yield (name,), value, False
            if not is_library(kind.__module__) or is_root:
                yield (None,), kind, False
        elif isinstance(thing, type):
            for index, base in enumerate(thing.__mro__):
                for name in sorted(self.names & vars(base).keys()) if self._is_users(base) else ():
                    member = vars(base)[name]
                    # The short path also notices an override that is added later.
                    is_short = getattr(thing, name, None) is member
                    yield (name,) if is_short else ("__mro__", (index,), "__dict__", (name,)), member, False
        elif isinstance(thing, types.FunctionType):
            yield from self._function_parts(thing)
        elif isinstance(thing, list | tuple):
            yield from ((((index,),), item, True) for index, item in enumerate(thing[:_MAX_ITEMS]))
        elif isinstance(thing, dict):
            keys = [key for key in thing if isinstance(key, PLAIN)]
            keys = keys if owned else [key for key in keys if key in self.names] or keys
            yield from ((((key,),), thing[key], True) for key in keys[:_MAX_ITEMS])
        elif isinstance(thing, functools.partial):
            yield from (((name,), getattr(thing, name), True) for name in ("func", "args", "keywords"))
        elif isinstance(thing, types.MethodType | staticmethod | classmethod):
            yield ("__func__",), thing.__func__, False
        elif isinstance(thing, property):
            yield ("fget",), thing.fget, False
        elif not (isinstance(thing, types.ModuleType) and is_library(thing.__name__)):
            members = dict(self._class_members(type(thing)))
            slots = {name for name, value in members.items() if isinstance(value, types.MemberDescriptorType)}
            own = attributes(thing) if isinstance(thing, nn.Module) else {}
            for name in sorted(self.names & {*getattr(thing, "__dict__", ()), *slots, *own}):
                if hasattr(thing, name):
                    yield (name,), getattr(thing, name), not isinstance(thing, types.ModuleType)
            if self._is_users(type(thing)):
                yield ("__class__",), type(thing), False

    def _function_parts(self, function: types.FunctionType) -> Iterator[tuple[Path, Any, bool]]:
        scope = function.__globals__
        if "__wrapped__" in vars(function):
            yield ("__wrapped__",), vars(function)["__wrapped__"], False
        if is_library(scope.get("__name__")):
            return
        self.names |= names_in(function.__code__)
        for name in sorted(scope.keys() & _globals_in(function.__code__)):
            if not (isinstance(scope[name], types.ModuleType) and is_library(scope[name].__name__)):
                yield ("__globals__", (name,)), scope[name], False
        for index, cell in enumerate(function.__closure__ or ()):
            if cell != types.CellType():
                yield ("__closure__", (index,), "cell_contents"), cell.cell_contents, True
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                yield (name,), getattr(function, name), False

    def _class_members(self, kind: type) -> Iterator[tuple[str, Any]]:
        for base in filter(self._is_users, kind.__mro__):
            for name in sorted(self.names & vars(base).keys()):
                if not name.startswith("__"):
                    yield name, vars(base)[name]

    @staticmethod
    def _is_users(kind: type) -> bool:
        # A class made by `exec` calls its module "builtins", and unlike a real builtin it is a heap type.
        return not is_library(kind.__module__) or (
            kind.__module__ == "builtins" and bool(kind.__flags__ & 512)
        )
