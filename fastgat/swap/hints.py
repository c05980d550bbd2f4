"""Guesses what a module computes from the names in its code and in the helpers that it calls.

Capturing a module takes a second or two, so `accelerate` does it only where a name suggests attention or a
sum over edges.
"""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fastgat.swap.calls import WRAPPED

# Packages whose classes are not the user's.
_STOCK = ("torch", "torch_geometric", "dgl", "fastgat", "abc", "typing", "collections")
_DEPTH = 4  # of helpers that call helpers
# How the names of sums over edges begin, in lower case and without underscores.
_SCATTERS = ("indexadd", "indexreduce", "indexput", "scatter", "propagate", "updateall", "spmm")
_PRODUCTS = frozenset(("@", "matmul", "mm", "bmm", "einsum", "forward"))


class Hints(NamedTuple):
    normalises: bool  # it names a softmax or `exp`
    scatters: bool
    multiplies: bool  # it has a matrix product, or calls a `forward` by that name
    routes: bool  # it names dropout or ELU
    is_sparse: bool  # it makes sparse tensors
    assigned: frozenset[str]  # the attributes that it sets


def package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return (name or "").partition(".")[0]


def hints_of(module: nn.Module) -> Hints:
    seen: set[int] = set()
    names = {*_class_names(type(module))}
    for name, member in vars(module).items():
        if name == WRAPPED or not name.startswith("_fastgat"):
            names.update(_names(member, seen, _DEPTH))
    own = {name.lower().replace("_", "") for name in names}
    lowered = own | {type(part).__name__.lower() for part in _stock_parts(module)}
    return Hints(
        any(name == "exp" or ("softmax" in name and "logsoftmax" not in name) for name in lowered),
        any(name.startswith(_SCATTERS) for name in lowered) or is_message_passing(module),
        not _PRODUCTS.isdisjoint(lowered),
        not own.isdisjoint(("dropout", "elu")),  # a submodule that is one of them is watched by itself
        "sparsecootensor" in lowered and not is_message_passing(module),
        frozenset(name[1:] for name in names if name.startswith("=")),
    )


def is_users(module: nn.Module) -> bool:
    """Whether the user wrote its class or a base. FSDP and parametrizations derive classes from theirs."""
    return any(package_of(base) not in _STOCK for base in type(module).__mro__[:-1])


def is_message_passing(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch_geometric.nn"), "MessagePassing", ()))


def _class_names(kind: type) -> Iterator[str]:
    seen: set[int] = set()
    for members in [vars(base) for base in kind.__mro__[:-1] if _is_read(base)]:
        for name, member in members.items():
            if name != "__init__":
                yield from _names(member, seen, _DEPTH)


def _is_read(kind: type) -> bool:
    """Whether its methods are searched: a user's are, and those of PyG's layers, which a user inherits."""
    module = kind.__module__
    if module.startswith("torch_geometric.nn.") and not module.endswith("message_passing"):
        return True
    return package_of(kind) not in _STOCK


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
    if isinstance(name := getattr(thing, "__name__", None), str) and name != "forward":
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


@functools.lru_cache(maxsize=4096)
def _code_names(code: types.CodeType) -> frozenset[str]:
    """The names that the code uses, with "@" for that operator and "=name" for an attribute that it sets."""
    steps = list(dis.get_instructions(code))
    names = {*code.co_names, *[f"={step.argval}" for step in steps if step.opname == "STORE_ATTR"]}
    names.update("@" for step in steps if step.argrepr == "@" or "MATRIX_MULTIPLY" in step.opname)
    return frozenset(names).union(*[_code_names(c) for c in code.co_consts if isinstance(c, types.CodeType)])
