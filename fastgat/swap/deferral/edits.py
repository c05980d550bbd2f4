"""Keeping deferred tensors right when the tensors that they wait to read are edited in place."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastgat._torch import as_plain_tensors, memory_of
from fastgat.swap.deferral.nodes import Cell, Node
from fastgat.swap.deferral.tensor import Deferred, is_edit


class Guard:
    """Knows, weakly, all cells and deferred tensors of one outermost call."""

    def __init__(self) -> None:
        self._cells: dict[int, weakref.ref[Cell]] = {}
        self.wrappers: list[weakref.ref[Deferred]] = []

    def cell(self, tensor: Tensor) -> Cell:
        known = self._cells.get(id(tensor))
        cell = None if known is None else known()
        if cell is None or cell.tensor is not tensor:
            if cell is not None:  # that tensor has become a deferred one, and the cell has its contents
                self._cells[id(cell.tensor)] = weakref.ref(cell)
            cell = Cell(tensor)
            self._cells[id(tensor)] = weakref.ref(cell)
        return cell

    def before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Call this before any operation on real tensors."""
        if not (self.wrappers or self._cells):
            return
        for target in (
            args[0] if args and (is_edit(func) or kwargs.get("inplace")) else None,
            kwargs.get("out"),
        ):
            for tensor in target if isinstance(target, (tuple, list)) else (target,):
                if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                    self.protect(tensor)

    def protect(self, tensor: Tensor | None) -> None:
        """Make all that is deferred independent of this tensor's memory, or without one, of all inputs."""
        memory = None if tensor is None else memory_of(tensor)

        def is_exposed(thing: Any) -> bool:
            values = thing.tensor if type(thing) is Cell else thing.value if type(thing) is Node else None
            return (
                values is not None and values.layout == torch.strided and memory in (None, memory_of(values))
            )

        for wrapper in self._alive():
            _keep_view(wrapper, is_exposed)
            for node in wrapper.node.ancestry()[::-1] if memory is not None else ():
                sources = [_chain(operand)[-1] for operand in node.operands]
                if node.value is None and any(
                    type(source) is Node and is_exposed(source) for source in sources
                ):
                    node.real()
        for key, ref in list(self._cells.items()):
            if (cell := ref()) is None or is_exposed(cell):
                del self._cells[key]
                if cell is not None:
                    cell.freeze()

    def finish(self) -> None:
        """What is still deferred may be read after an optimiser's step, or any other edit."""
        with as_plain_tensors():
            self.protect(None)
        for wrapper in self._alive():
            wrapper.node.siblings = self.wrappers
            for node in wrapper.node.ancestry():
                node.visit = None

    def _alive(self) -> list[Deferred]:
        self.wrappers = [ref for ref in self.wrappers if ref() is not None]
        return [wrapper for ref in self.wrappers if type(wrapper := ref()) is Deferred]


def _chain(operand: Any) -> list[Any]:
    """The deferred views that lead from this operand to what it shows, and last, that."""
    chain = [operand]
    while type(chain[-1]) is Node and chain[-1].value is None and chain[-1].kind == "view":
        chain.append(chain[-1].operands[0])
    return chain


def _keep_view(wrapper: Deferred, is_exposed: Callable[[Any], bool]) -> None:
    """A view of real memory must show an edit, and what was computed from the view must not."""
    *views, source = _chain(wrapper.node)
    if type(source) is Cell and is_exposed(source):
        values = source.real()
        for view in reversed(views):
            with view.as_written():
                values = view.run(values)
        wrapper.node = replace(wrapper.node, value=values)
