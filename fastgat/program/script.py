"""Straight-line Python, written once for a program and then run for each call, and its labelled tensors."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastgat.program.ir import Axes, Label, Size, flat
from fastgat.program.sizes import is_symbolic


@dataclass(frozen=True)
class Var:
    name: str


@dataclass(frozen=True)
class Array:
    """A tensor with an axis for each group of `axes`."""

    var: Any
    axes: Axes

    @property
    def order(self) -> tuple[Label, ...]:
        return flat(self.axes)


def atoms(labels: Sequence[Label]) -> Axes:
    return tuple((label,) for label in labels)


class Script:
    """A function in the making. `script(f, *args)` appends the line `v = f(*args)`, and returns `v`."""

    def __init__(self, *parameters: str) -> None:
        self._parameters, self._lines = parameters, list[tuple[str, str]]()
        self._globals: dict[str, Any] = {}
        self.sizes: dict[Label | Size, Any] = {}  # of the labels and expressions that are not constant

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Var:
        given = [*map(self._spell, args), *[f"{key}={self._spell(arg)}" for key, arg in kwargs.items()]]
        self._lines.append((f"v{len(self._lines)}_", f"{self._spell(function)}({', '.join(given)})"))
        return Var(self._lines[-1][0])

    def _spell(self, thing: Any) -> str:
        if isinstance(thing, Var):
            return thing.name
        if type(thing) in (list, tuple):
            return f"({''.join(f'{self._spell(item)}, ' for item in thing)})"
        self._globals[name := f"c{len(self._globals)}"] = thing
        return name

    def compiled(self, result: Any) -> Callable[..., Any]:
        """The function that runs the lines and returns `result`.

        It frees each temporary after its last use.
        """
        body, later = [f"return {self._spell(result)}"], self._spell(result)
        for k in reversed(range(len(self._lines))):
            name, call = self._lines[k]
            spent = [own for own, _ in self._lines[:k] if own in call and own not in later]
            body[:0] = [f"{name} = {call}", *[f"del {own}" for own in spent]]
            later += call
        source = f"def run({', '.join(self._parameters)}):\n    " + "\n    ".join(body)
        exec(compile(source, "<fastgat program>", "exec"), self._globals)
        return self._globals.pop("run")

    def size(self, labels: Sequence[Label]) -> Any:
        """The product of the labels' sizes, as an int or a variable."""
        key = tuple(labels)
        if key not in self.sizes:
            own = [
                self.sizes.get(k) or (self.sizes[k.size] if is_symbolic(k.size) else k.size) for k in labels
            ]
            total = own.pop() if own else 1
            for size in own:
                total = self(operator.mul, size, total) if Var in (type(size), type(total)) else size * total
            self.sizes[key] = total
        return self.sizes[key]

    def reshaped(self, array: Array, axes: Axes) -> Array:
        if array.axes == axes:
            return array
        return Array(self(Tensor.reshape, array.var, [self.size(group) for group in axes]), axes)

    def arranged(self, array: Array, *groups: Sequence[Label], expand: bool = True) -> Any:
        """The tensor with an axis for each group. Without `expand`, labels that it lacks are left out."""
        have, wanted = array.order, flat(groups)
        if (order := tuple(label for label in wanted if label in have)) != have:
            moved = sorted(array.axes, key=lambda group: order.index(group[0]) if group else len(order))
            if flat(moved) != order or () in moved:
                array, moved = self.reshaped(array, atoms(have)), list(atoms(order))
            array = Array(self(Tensor.permute, array.var, [*map(array.axes.index, moved)]), tuple(moved))
        if expand and order != wanted:
            array = self.reshaped(array, tuple((label,) if label in have else () for label in wanted))
            array = Array(self(Tensor.expand, array.var, [self.size([k]) for k in wanted]), atoms(wanted))
        axes = tuple(tuple(label for label in group if label in array.order) for group in groups)
        return self.reshaped(array, axes).var

    def aligned(self, arrays: Sequence[Array]) -> tuple[list[Any], Axes]:
        """Tensors that broadcast, with as few views as can be, and the axes of their result."""
        ranked = sorted(arrays, key=lambda array: -len(array.order))
        order, axes = tuple(dict.fromkeys(flat(array.order for array in ranked))), ranked[0].axes
        is_whole = all(len({k in array.order for k in group}) < 2 for array in arrays for group in axes)
        if flat(axes) != order or not is_whole:
            axes = atoms(order)

        def own(array: Array) -> Any:
            last = axes[max(len(axes) - len(array.axes), 0) :]
            fits = len(last) == len(array.axes) and all(
                a in ((), b) for a, b in zip(array.axes, last, strict=True)
            )
            return array.var if fits else self.arranged(array, *axes, expand=False)

        return [own(array) for array in arrays], axes

    def scalar(self, value: Any, dtype: torch.dtype, device: torch.device) -> Array:
        return Array(self(torch.full, (), value, dtype=dtype, device=device), ())
