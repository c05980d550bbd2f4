"""`accelerate` and `restore`: find a model's layers, swap those that can be, and report."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from fastgat._runtime import describe
from fastgat.swap import classes, libraries
from fastgat.swap.examples import uncovered
from fastgat.swap.plan import Plan
from fastgat.swap.proof import entries, prove
from fastgat.swap.reach import Path, Reach, attributes, original_class, spell
from fastgat.swap.spy import Refusal

Model = TypeVar("Model", bound=nn.Module)
_OUR_LAYERS = ("fastgat.nn.attention", "fastgat.compat.")


@dataclass
class _Row:
    path: Path
    layer: nn.Module
    fused: bool
    note: str
    plan: Plan | None = None
    drop_in: type | None = None
    takes_graph: bool = True


def accelerate(model: Model, example_inputs: tuple[Any, ...] | None = None) -> Model:
    """Swap the model's graph attention layers for fused ones, in place, and print what was done.

    PyG's and DGL's layers are swapped by exact type. A hand-written layer is swapped once a copy of it
    has given the fused layer's outputs and gradients on tiny graphs; calls of other kinds, and calls
    after a change to its settings, run its own code. Parameters, hooks and `state_dict` stay as they are.

    Args:
        model: a model or a single layer.
        example_inputs: a tuple of arguments for `model`. Only their shapes and types are used, to tell
            whether the proofs cover the calls that the model makes.

    Returns:
        `model`.
    """
    _check_model(model)
    if not (example_inputs is None or isinstance(example_inputs, tuple | list)):
        raise TypeError(
            f"example_inputs must be a tuple of the model's arguments, got {describe(example_inputs)}"
        )
    rows = _survey((), model, set())
    if example_inputs is not None:
        plans = {id(row.layer): row.plan for row in rows if row.plan is not None}
        reasons = uncovered(model, tuple(example_inputs), plans)
        rows = [
            _Row(r.path, r.layer, False, reasons[id(r.layer)]) if id(r.layer) in reasons else r for r in rows
        ]
    for row in rows:
        if row.plan is not None:
            classes.install(row.layer, row.plan)
        elif row.drop_in is not None:
            libraries.install(row.layer, row.drop_in)
            row.note = libraries.note(row.layer)
        else:
            classes.uninstall(row.layer)
    print(_table(rows))
    if not any(row.fused for row in rows):
        warnings.warn(f"fastgat.accelerate swapped no layer of {type(model).__name__}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Give every layer that `accelerate` swapped its own class back, in place, and return the model."""
    _check_model(model)
    pending, seen = [model], {id(model)}
    while pending:
        module: Any = pending.pop()
        classes.uninstall(module)
        libraries.uninstall(module)
        pending += [child for _, child in _inside((), attributes(module), seen, named=True)]
    return model


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")


def _inside(path: Path, container: Any, seen: set[int], named: bool = False) -> list[tuple[Path, Any]]:
    """The modules not yet seen in nested lists, tuples and dicts."""
    found: list[tuple[Path, Any]] = []
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, nn.Module | list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))
            step = (*path, key if named else (key,))
            found += [(step, item)] if isinstance(item, nn.Module) else _inside(step, item, seen)
    return found


def _survey(path: Path, module: nn.Module, seen: set[int]) -> list[_Row]:
    """A row for each layer at or below `module`. Nothing is changed yet."""
    seen.add(id(module))
    kind = original_class(module)
    if not (pair := libraries.stock_class(module)) and kind.__module__.startswith(_OUR_LAYERS):
        return [_Row(path, module, True, "already fused")]
    children = _inside(path, attributes(module), seen, named=True)
    rows = [row for child in children for row in _survey(*child, seen)]
    if pair:
        # A gate or an aggregation may hold attention layers of its own.
        return [_library_row(path, module, *pair), *(row for row in rows if row.fused)]
    is_stock = kind.__module__.partition(".")[0] in ("torch", "torch_geometric", "dgl", "fastgat")
    if is_stock or any(row.fused for row in rows) or not Reach(module).owned(Tensor):
        return rows
    try:
        plan = prove(module)
    except Refusal as refusal:
        # Of a layer and the model around it, the one to report is the innermost that takes a graph.
        takes_graph = bool(entries(module))
        if any(row.takes_graph for row in rows) or (rows and not takes_graph):
            return rows
        return [_Row(path, module, False, str(refusal), takes_graph=takes_graph)]
    return [_Row(path, module, True, "; ".join(_covered(plan)), plan)]


def _library_row(path: Path, module: nn.Module, stock: type, drop_in: type) -> _Row:
    if original_class(module) is stock:
        return _Row(path, module, True, "", drop_in=drop_in)
    if isinstance(module, drop_in):
        return _Row(path, module, True, "already fused")
    return _Row(path, module, False, f"is a subclass of {stock.__name__}, and may compute something else")


def _covered(plan: Plan) -> Iterator[str]:
    shapes = dict.fromkeys((rule.kind.x, rule.kind.adj) for rule in plan.rules)
    main = [pair for pair in shapes if "1" not in "".join(pair)] or list(shapes)
    for x in dict.fromkeys(x for x, _ in main):
        adjacencies = " or ".join(f"[{', '.join(adj)}]" for other, adj in main if other == x)
        yield f"x [{', '.join(x)}] with adj {adjacencies}"
    if plan.rules[0].empty == "other":
        yield "only if every node has an edge"


def _table(rows: list[_Row]) -> str:
    if not rows:
        return "fastgat.accelerate found no graph attention layer"
    lines = [("layer", "class", "swapped", "note")]
    lines += [
        (spell(r.path) or "(model)", type(r.layer).__name__, "yes" if r.fused else "no", r.note) for r in rows
    ]
    widths = [max(len(line[column]) for line in lines) for column in range(4)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
