"""The record of an operation that has not run yet, and how it runs later as its author wrote it."""

import contextlib
import enum
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._torch import recording_context, version_of
from fastgat.graph.mask import Mask
from fastgat.graph.packing import pack

_LIBRARIES = ("torch.", "torch_geometric.", "torch_scatter.", "fastgat.swap.")
_GENERATED_BY_PYG = ("_propagate", "_edge_updater")
# A smaller tensor is copied as it is.
_MIN_PACKED_ELEMENTS = 1 << 16


class Unfusable(Exception):
    """Why the author's own operations must run."""

    def __init__(self, reason: str, node: "Node | None" = None) -> None:
        super().__init__(reason)
        self.site = None if node is None else node.site


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def user_site() -> Site | None:
    """The line of the user's code that is running, or None inside one of fastgat's own layers."""
    frame: Any = sys._getframe(1)
    innermost = None
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module == "fastgat.swap.calls":  # the layer inherits its `forward` from a library
            break
        if not (module.startswith(_LIBRARIES) or module.endswith(_GENERATED_BY_PYG)):
            return None if module.startswith("fastgat.") else Site(frame.f_code.co_filename, frame.f_lineno)
        if innermost is None and module.startswith("torch_geometric.nn.conv."):
            innermost = Site(frame.f_code.co_filename, frame.f_lineno)
    return innermost or Site("torch", 0)


class Cell:
    """A real tensor that a deferred operation will read. Before anything can edit it, the cell is frozen."""

    __slots__ = ("__weakref__", "_restore", "_version", "dtype", "requires_grad", "shape", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.requires_grad = tensor.shape, tensor.dtype, tensor.requires_grad
        self.tensor: Any = tensor
        self._version = None if tensor.is_inference() else version_of(tensor)
        self._restore: Callable[[], Tensor] | None = None

    def real(self) -> Tensor:
        if self._restore is not None:
            with torch.inference_mode(False):
                self.tensor, self._restore = self._restore(), None
        elif self._version is not None and version_of(self.tensor) != self._version:
            raise RuntimeError(
                f"a tensor {list(self.shape)} was edited in place, by code that fastgat.accelerate cannot "
                "follow, before the attention that was computed from it was used: edit a clone of it"
            )
        return self.tensor

    def freeze(self) -> None:
        """Keep a copy instead. Of an adjacency, that is a bit for each pair and the values on its edges."""
        tensor, self._version = self.tensor, None
        shape, compact = tensor.shape, tensor if self.requires_grad else without_repeats(tensor)
        is_large = compact.dim() > 1 and compact.numel() >= _MIN_PACKED_ELEMENTS and not compact.is_meta
        if is_large and not self.requires_grad and (restore := _packed(compact)):
            self.tensor, self._restore = None, lambda: restore().expand(shape)
            return
        with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
            self.tensor = compact.clone() if compact is tensor else compact.clone().expand(shape)


def without_repeats(tensor: Tensor) -> Tensor:
    """With size 1 along the axes that were expanded."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _packed(tensor: Tensor) -> Callable[[], Tensor] | None:
    if not tensor.is_contiguous() or tensor.is_complex() or tensor.squeeze().dim() < 2:
        return None
    shape, matrix = tensor.shape, tensor.view(-1, tensor.squeeze().shape[-1])
    if matrix.shape[1] < 32:
        return None
    mask = Mask.from_bits(pack(matrix, False), matrix.shape[1])
    if tensor.dtype == torch.bool:
        return lambda: mask.to_dense().view(shape)
    if 8 * mask.num_edges > tensor.numel():
        return None
    columns, rows = mask.edge_index()
    values, size = matrix[rows, columns], matrix.shape
    return lambda: values.new_zeros(size).index_put_((rows, columns), values).view(shape)


class Stage(enum.IntEnum):
    """How far along the way from an adjacency to attention weights a tensor is."""

    GIVEN = 0  # computed from real tensors of its own size, such as a mask
    SCORES = 1
    MASS = 2  # after `exp`
    WEIGHTS = 3  # normalised


class Pairs(NamedTuple):
    sizes: frozenset[int]  # of the axes that run over nodes or edges
    total: int  # for one sample and head
    is_listed: bool = False  # edges, and not all pairs


@dataclass(eq=False, slots=True)
class Node:
    """One operation. `run(*operands)` gives its result, once nodes and cells are replaced by tensors."""

    kind: str
    run: Callable[..., Any]
    operands: Sequence[Any]
    shape: Sequence[int]
    dtype: torch.dtype
    detail: Any = None  # what `operations.py` says of this kind

    # Known once the operation is deferred.
    device: Any = None
    pairs: Any = None
    stage: Stage = Stage.GIVEN
    is_wide: bool = False  # weights times something with more axes, which will be the values
    is_reduced: bool = False  # summed over nodes or edges
    requires_grad: bool = False
    is_detached: bool = False  # it is `detach()` or `data` of its operand
    autocast: torch.dtype | None = None
    context: Any = None
    site: Site | None = None
    visit: Any = None  # the innermost call of a layer that has seen all of its operations
    aliases: list[Any] = field(default_factory=list)  # shared by views: weak references, or None for memory
    siblings: Sequence[Any] = ()  # weak references to all tensors that outlived the same call
    wrapper: Any = None  # a weak reference to the tensor that stands for it

    value: Tensor | None = None
    is_spent: bool = False  # it has been part of a fused call, or reported as unfused
    # Of dropout: each writes the factors that a fused call drew into a tensor of this shape.
    draws: list[Callable[[Tensor], None]] = field(default_factory=list)
    noise: Tensor | None = None

    def real(self) -> Tensor:
        if self.value is None:
            operands = [real(operand) for operand in self.operands]
            with self.as_written():
                self.value = self.compute(operands)
            self.aliases.append(None)
            if (
                self.visit is not None
                and self.stage > Stage.GIVEN
                and self.kind != "view"
                and not self.is_spent
            ):
                self.visit.largest = max(self.visit.largest, self.value.numel())
            if not self.requires_grad:  # the author's code would have freed them too
                self.operands = ()
        return self.value

    def compute(self, operands: Sequence[Any]) -> Tensor:
        if self.kind == "dropout":
            return operands[0] * self.factors(operands[0])
        return self.run(*operands)

    def factors(self, like: Tensor | None = None) -> Tensor:
        """Of dropout: 0 or 1 / (1 - p) for each element, the same at every use."""
        if self.noise is None:
            options = {"dtype": self.dtype, "device": self.device}
            self.noise = self.run(
                torch.ones(self.shape, **options) if like is None or self.draws else torch.ones_like(like)
            )
            for write in self.draws:
                write(self.noise)
            self.draws = []
        return self.noise

    def as_written(self) -> contextlib.ExitStack:
        """Autograd and autocast as they were when the author's code asked for this tensor."""
        stack = contextlib.ExitStack()
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch.is_grad_enabled() != self.requires_grad:
            stack.enter_context(torch.set_grad_enabled(self.requires_grad))
        if autocast_of(self.device) != self.autocast:
            stack.enter_context(torch.autocast(self.device.type, self.autocast, self.autocast is not None))
        if self.requires_grad and recording_context() != self.context:
            # A checkpoint around the reader would miss these tensors when it repeats its forward.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        return stack

    def ancestry(self) -> list["Node"]:
        """This node and all that it waits for."""
        found, seen = [self], {id(self)}
        for node in found:
            for operand in node.operands:
                if type(operand) is Node and operand.value is None and id(operand) not in seen:
                    seen.add(id(operand))
                    found.append(operand)
        return found


def real(operand: Any) -> Any:
    return operand.real() if type(operand) in (Node, Cell) else operand


def autocast_of(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
