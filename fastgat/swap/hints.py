"""Which modules may compute attention, by the names in their code. They and their parents are watched."""

import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fastgat.swap.deferral.nans import TESTS

_DEPTH = 4  # of helpers that call helpers


class Hints(NamedTuple):
    normalises: bool
    tests_for_nan: bool
    routes: bool  # whether it names dropout or ELU


def package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    # The benchmarks' models stand for a user's.
    return "" if not name or name.startswith("fastgat.bench.") else name.partition(".")[0]


def hints_of(layer: nn.Module) -> Hints:
    names: set[str] = set()
    seen: set[int] = set()
    for members in [*[vars(kind) for kind in type(layer).__mro__ if _is_read(kind)], vars(layer)]:
        for name, member in members.items():
            if name != "__init__":
                names.update(_names(member, seen, _DEPTH))
    names.update(type(part).__name__ for part in _stock_parts(layer))
    lowered = {name.lower().replace("_", "") for name in names}
    normalises = any(name == "exp" or ("softmax" in name and "logsoftmax" not in name) for name in lowered)
    return Hints(normalises, not TESTS.isdisjoint(names), not lowered.isdisjoint(("dropout", "elu")))


def _is_read(kind: type) -> bool:
    """The user's classes, and the layers of PyG from which they may inherit their messages."""
    module = kind.__module__
    if module.startswith("torch_geometric.nn.") and not module.endswith("message_passing"):
        return True
    return package_of(kind) not in ("torch", "torch_geometric", "fastgat")


def _stock_parts(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        if package_of(type(child)) == "torch":
            yield from (child, *_stock_parts(child))


def _names(thing: Any, seen: set[int], depth: int) -> Iterator[str]:
    if isinstance(thing, (staticmethod, classmethod, types.MethodType)):
        thing = thing.__func__
    thing = thing.func if isinstance(thing, functools.partial) else thing
    if id(thing) in seen or not callable(thing) or isinstance(thing, nn.Module):
        return
    seen.add(id(thing))
    if isinstance(name := getattr(thing, "__name__", None), str):
        yield name
    if not depth or package_of(thing) in ("torch", "fastgat", "numpy"):
        return
    if isinstance(thing, type) and not issubclass(thing, nn.Module):
        reached = list(vars(thing).values())
    elif isinstance(thing, types.FunctionType):
        names = list(_code_names(thing.__code__))
        yield from names
        reached = [thing.__globals__.get(name) for name in names] + [getattr(thing, "__wrapped__", None)]
        for module in [item for item in reached if isinstance(item, types.ModuleType)]:
            reached += [vars(module).get(name) for name in names]
    else:
        return
    for item in reached:
        yield from _names(item, seen, depth - 1)


def _code_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_names(constant)
