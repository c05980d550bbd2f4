"""`accelerate`, `restore` and `fusion_report`."""

import importlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from fastgat._runtime import describe
from fastgat.ops.tally import TALLY, Tally
from fastgat.swap import install, libraries
from fastgat.swap.calls import Watch
from fastgat.swap.examples import rehearse
from fastgat.swap.hints import hints_of, is_message_passing, is_users
from fastgat.swap.report import FusionReport, Row, table

Model = TypeVar("Model", bound=nn.Module)
_OUR_LAYERS = ("fastgat.nn.attention", "fastgat.compat.")
_INTERNAL = frozenset(vars(nn.Module()))
# A list, tuple or dict with more items is taken to hold data, and is not searched for layers.
_MAX_ITEMS = 4096


def accelerate(
    model: Model, example_inputs: tuple[Any, ...] | None = None, *, verbose: bool = True, strict: bool = False
) -> Model:
    """Make the model's graph attention run fused, in place, and return the model.

    PyG's and DGL's attention layers become their drop-ins. Any other layer keeps its class. Its `forward` is
    captured at the first call, which takes a second or two, and its sums over pairs or edges are rewritten.
    Parameters, hooks and `state_dict` stay as they are.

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
    if not rows:
        restore(model)
    elif any(getattr(vars(module).get(install.WATCH), "captures", False) for _, module in _modules(model)):
        # That module loads torch's compiler, which the model's first call should not have to wait for.
        importlib.import_module("fastgat.swap.capture")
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
    """Undo what `accelerate` did, and nothing else, in place, and return the model."""
    _check_model(model)
    for _, module in _modules(model):
        install.uninstall(module)
        libraries.uninstall(module)
    return model


def fusion_report(model: nn.Module) -> FusionReport:
    """A row for each attention layer: how many calls since `accelerate` ran fused, and why others did not."""
    _check_model(model)
    rows = []
    for name, module in _modules(model):
        if (tally := vars(module).get(TALLY)) is not None:
            calls = tally.fused_calls + tally.unfused_calls
            if calls or tally.is_layer:
                idle = "" if calls else "no attention was seen" if tally.idle_calls else "no call was seen"
                rows.append(
                    Row(name or "(model)", tally.fused_calls, tally.unfused_calls, tally.reason or idle)
                )
    return FusionReport(rows)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")


def _children(name: str, module: nn.Module, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """The modules in `module`'s attributes that are not in `seen`, also inside lists, tuples and dicts."""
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


def _install(name: str, module: nn.Module, seen: set[int], strict: bool, rows: list[Any]) -> None:
    """Swaps or watches `module` and all below it, and adds a row to `rows` for each attention layer."""
    first, note = len(rows), libraries.install(module)
    if note is not None:
        vars(module)[TALLY] = Tally(strict, True)
    elif any(base.__module__.startswith(_OUR_LAYERS) for base in type(module).__mro__):
        note = "already fused"
    if note is not None:
        rows.append((name, module, note))
    if note != "already fused":
        for child in list(_children(name, module, seen)):
            # A drop-in's kernels apply its `nn.Dropout`. Our `forward` on that would look like a patch.
            if note is None or type(child[1]) is not nn.Dropout:
                _install(*child, seen, strict, rows)
    if note is None and watch(module, strict, len(rows) > first):
        rows.append((name, module, "captured at its first call, and fused where that gains"))


def watch(module: nn.Module, strict: bool, has_layers: bool) -> bool:
    """Gives a module our `forward` if its code may have attention, dropout or ELU.

    `has_layers` tells whether its submodules hold attention layers. Returns whether it counts as one.
    """
    if not (is_users(module) or is_message_passing(module) or "forward" in vars(module)):
        is_model = has_layers and type(module).__module__.startswith("torch_geometric.nn.models.")
        if type(module) in (nn.Dropout, nn.ELU) or (is_model and hints_of(module).routes):
            install.install(module, Watch(False, True, False), Tally())
        return False
    hints = hints_of(module)
    # A model's own softmax, around attention layers, is most likely over classes.
    is_layer = (hints.normalises or hints.scatters) and (not has_layers or is_message_passing(module))
    # One attention may be spread over a module and its children, which only a capture of the module sees.
    children = [child for _, child in _children("", module, set()) if is_users(child)]
    may_join = has_layers and children and (hints.multiplies or len({*map(type, children)}) > 1)
    captures = hints.normalises or hints.scatters or bool(may_join)
    if captures or hints.routes:
        install.install(module, Watch(captures, hints.routes, hints.normalises), Tally(strict, is_layer))
    return is_layer
