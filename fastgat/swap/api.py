"""`accelerate`, `restore` and `fusion_report`."""

import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from fastgat._runtime import describe
from fastgat.compat.tally import TALLY, Tally
from fastgat.swap import classes, libraries
from fastgat.swap.examples import rehearse
from fastgat.swap.hints import hints_of, package_of
from fastgat.swap.report import FusionReport, Row, table

Model = TypeVar("Model", bound=nn.Module)
_OUR_LAYERS = ("fastgat.nn.attention", "fastgat.compat.")
_INTERNAL = frozenset(vars(nn.Module()))
# A longer list holds data, and is not searched for layers.
_MAX_ITEMS = 4096
_STOCK = ("torch", "torch_geometric", "dgl", "fastgat")


def accelerate(
    model: Model, example_inputs: tuple[Any, ...] | None = None, *, verbose: bool = True, strict: bool = False
) -> Model:
    """Make the model's graph attention run fused, in place, and return the model.

    PyG's and DGL's layers become their drop-ins. A hand-written layer runs its own code, and the attention
    in it is fused at each call. Parameters, hooks and `state_dict` stay as they are.

    Attention that a layer returns or stores is a subclass of `Tensor`, computed when it is first read. Until
    then it holds copies of the tensors that it depends on. A hook that is added to it after the call sees its
    gradient, but cannot change it. A subclass of a library's layer counts as hand-written.

    Args:
        model: a model or a single layer.
        example_inputs: a tuple of arguments for `model`. Only their shapes and types are used, to tell in
            the printed table whether attention is found in such a call.
        verbose: print a row for each layer.
        strict: a call whose attention cannot be fused raises, and names the operation in the way.
    """
    _check_model(model)
    if not (example_inputs is None or isinstance(example_inputs, tuple | list)):
        raise TypeError(
            f"example_inputs must be a tuple of the model's arguments, got {describe(example_inputs)}"
        )
    rows: list[tuple[str, nn.Module, str]] = []
    _install("", model, {id(model)}, bool(strict), rows)
    if rows:
        _route(model, {id(model)})
    if verbose:
        modules = [module for _, module in _modules(model)]
        seen = rehearse(model, modules, tuple(example_inputs)) if example_inputs else {}
        lines = [
            (name or "(model)", type(layer).__name__, seen.get(id(layer), note)) for name, layer, note in rows
        ]
        print(
            table(("layer", "class", "note"), lines)
            if rows
            else "fastgat.accelerate found no graph attention layer"
        )
    if not rows:
        warnings.warn(f"fastgat.accelerate swapped no layer of {type(model).__name__}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Give every module that `accelerate` changed its own class back, in place, and return the model."""
    _check_model(model)
    for _, module in _modules(model):
        classes.uninstall(module)
        libraries.uninstall(module)
    return model


def fusion_report(model: nn.Module) -> FusionReport:
    """A row for each attention layer: how many calls since `accelerate` ran fused, and why others did not."""
    _check_model(model)
    rows = []
    for name, module in _modules(model):
        if (tally := vars(module).get(TALLY)) is not None:
            calls = tally.fused_calls + tally.unfused_calls
            if calls or tally.holds_attention:
                idle = "" if calls else "no attention was seen" if tally.idle else "no call was seen"
                rows.append(
                    Row(name or "(model)", tally.fused_calls, tally.unfused_calls, tally.reason or idle)
                )
    return FusionReport(rows)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")


def _children(name: str, module: nn.Module, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """The modules not yet seen in its attributes, also in plain lists, tuples and dicts."""
    members = {**module._modules, **{key: item for key, item in vars(module).items() if key not in _INTERNAL}}
    pending = [(f"{name}.{key}" if name else key, item) for key, item in members.items()]
    for path, item in pending:
        if isinstance(item, nn.Module | list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, nn.Module):
                yield path, item
            elif len(item) <= _MAX_ITEMS:
                inside = item.items() if isinstance(item, dict) else enumerate(item)
                pending += [
                    (f"{path}[{k!r}]", v) for k, v in inside if isinstance(v, nn.Module | list | tuple | dict)
                ]


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    found, seen = [("", model)], {id(model)}
    for name, module in found:
        found += _children(name, module, seen)
    return found


def _install(name: str, module: nn.Module, seen: set[int], strict: bool, rows: list[Any]) -> bool:
    """Adds a row for each layer at or below `module`. Returns whether there is a hand-written one."""
    kind, pair, first = classes.original_class(module), libraries.stock_class(module), len(rows)
    if any(base.__module__.startswith(_OUR_LAYERS) for base in kind.__mro__):
        rows.append((name, module, "already fused"))
        if pair is None:
            return False
        vars(module)[TALLY] = Tally(strict, True)
    elif pair and kind is pair[0]:
        libraries.install(module, pair[1])
        vars(module)[TALLY] = Tally(strict, True)
        rows.append((name, module, libraries.note(module)))
    inside = [_install(*child, seen, strict, rows) for child in list(_children(name, module, seen))]
    if package_of(kind) in _STOCK or (pair and isinstance(module, pair[1])):
        return any(inside)
    hints = hints_of(module)
    if not (hints.normalises or any(inside)):
        return False
    # A model's own softmax, around attention layers, is most likely over classes.
    is_layer = len(rows) == first
    classes.install(module, Tally(strict, is_layer, hints.tests_for_nan))
    if is_layer:
        rows.append((name, module, "hand-written: its attention is fused at each call that is large enough"))
    return True


def _route(module: nn.Module, seen: set[int]) -> None:
    """Gives faster dropout and ELU to the modules around attention layers. Watched modules have them."""
    kind, tally = classes.original_class(module), vars(module).get(TALLY)
    if (tally and not tally.only_routes) or any(package_of(base) == "fastgat" for base in kind.__mro__):
        return
    if kind in (nn.Dropout, nn.ELU) or (package_of(kind) not in _STOCK and hints_of(module).routes):
        classes.install(module, Tally(only_routes=True))
    for _, child in list(_children("", module, seen)):
        _route(child, seen)
