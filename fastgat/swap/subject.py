"""A copy of a layer with random weights, and the tiny inputs that it is tried on."""

import contextlib
import gc
import io
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastgat._torch import version_of
from fastgat.swap.plan import Entry, Kind
from fastgat.swap.reach import Path, Reach, assign
from fastgat.swap.sandbox import Snapshot, clone, random_state
from fastgat.swap.spy import Refusal, Replay, Spy
from fastgat.swap.watch import is_constant

# Edge values on both sides of any threshold but 0. In float32 too, 1e-30 is not 0.
_VALUES = {"float": (1.0, 0.3, 2.5, 1e-30, 0.7, 1e6, 0.01), "int": (1, 2, 7, 256, 1), "bool": (1,)}
_DTYPES = {"float": torch.float64, "int": torch.int64, "bool": torch.bool}


class Failure(Exception):
    """The layer raised an error. `spy` holds what it did before."""

    def __init__(self, error: Exception, spy: Spy) -> None:
        super().__init__(f"{type(error).__name__}: {error}".splitlines()[0][:70])
        self.spy = spy


class Result(NamedTuple):
    out: Tensor
    spy: Spy


def agree(expected: Tensor, actual: Tensor, tolerance: float = 1e-9, floor: float = 0.0) -> bool:
    """Whether the largest difference is small beside the largest value. NaN agrees with nothing."""
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return False
    error, size = (expected - actual).detach().abs().max(), actual.detach().abs().max()
    return bool(error <= tolerance * max(float(size), floor))


class Subject:
    def __init__(self, layer: nn.Module, entry: Entry, printed: io.StringIO) -> None:
        self.entry, self.features, self.casts = entry, 0, False
        self._printed, self._generator = printed, torch.Generator().manual_seed(0x6A7)
        reach = Reach(layer)
        held = reach.owned(Tensor).get(entry.held or ())
        self.layer, _ = clone(layer, lambda tensor: torch.zeros(2, 2) if tensor is held else _blank(tensor))
        own = Reach(self.layer)
        self.modules = list(own.owned(nn.Module).values())
        self.weights: dict[Path, Tensor] = {p: t for p, t in own.owned(Tensor).items() if t.requires_grad}
        self.dimensions = {size for tensor in self.weights.values() for size in tensor.shape}
        # Sizes that the layer does not have, so that no two axes can be mistaken for each other.
        taken = self.dimensions | set(own.owned(int).values())
        self.node_counts = [n for n in (7, 11, 13, 17, 19, 23, 29, 31, 37) if n not in taken][:2]
        batch, time = [n for n in (3, 2, 5, 4, 6, 9, 10, 12, 14, 15) if n not in taken][:2]
        self._sizes = {"1": 1, "B": batch, "T": time}
        self._snapshot = Snapshot(self.layer)
        self.randomise()

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def randomise(self, positive: bool = False) -> None:
        for tensor in self.weights.values():
            values = self.normal(*tensor.shape) / math.sqrt(max(tensor.shape, default=1))
            tensor.data = values.abs() if positive else values
        self._snapshot = Snapshot(self.layer)

    @contextlib.contextmanager
    def scaled(self, paths: tuple[Path, ...], factor: float) -> Iterator[None]:
        saved = {path: self.weights[path].data for path in paths}
        try:
            for path, values in saved.items():
                self.weights[path].data = values * factor
            self._snapshot = Snapshot(self.layer)
            yield
        finally:
            for path, values in saved.items():
                self.weights[path].data = values
            self._snapshot = Snapshot(self.layer)

    def narrow(self) -> None:
        """Make the weights float32, until they are next randomised."""
        for tensor in self.weights.values():
            tensor.data = tensor.data.float()
        self._snapshot = Snapshot(self.layer)

    def _shape(self, letters: str, nodes: int) -> list[int]:
        return [{**self._sizes, "N": nodes, "F": self.features}[letter] for letter in letters]

    def inputs(self, kind: Kind, graph: str, scale: float = 3.0, which: int = 0) -> tuple[Tensor, Tensor]:
        """Features and an adjacency: "loops", or asymmetric and "binary", "weighted" or with "empty" rows.

        The last two have negative entries as well.
        """
        nodes = self.node_counts[which]
        x, shape = scale * self.normal(*self._shape(kind.x, nodes)), self._shape(kind.adj, nodes)
        samples, eye = math.prod(shape) // nodes**2, torch.eye(nodes)
        adj = eye.repeat(samples, 1, 1)
        if graph != "loops":
            adj = (self.normal(samples, nodes, nodes) > 0.3).double()
            # Row 0 is full, node 1 has a loop, node 2 has none, and 2 → 1 has no reverse.
            adj[:, 0], adj[:, 1, 1], adj[:, 2, 2], adj[:, 2, 1] = 1, 1, 0, 0
            adj = adj.maximum(eye.roll(1, 1))
        if graph in ("weighted", "empty"):
            values = torch.tensor(_VALUES[kind.dtype], dtype=torch.float64)
            adj = adj * values[torch.arange(adj.numel()) % len(values)].view_as(adj)
            adj = adj.roll(1, 0)
            adj[:, 3, 0], adj[:, 4, 4], adj[:, 5, 1] = -1, -2, -values[3 % len(values)]
        if graph == "empty":
            adj[0, 2] = 0
            adj[-1, nodes - 1] = 0
        return x, adj.reshape(shape).to(_DTYPES[kind.dtype])

    def _prepare(self, x: Tensor, adj: Tensor, training: bool) -> Callable[[], Any]:
        entry, layer = self.entry, self.layer
        # A class may override `train`, to switch a setting of its own.
        layer.train(training)
        if changed := [name for name in self._snapshot.undo() if name != "training"]:
            raise Refusal(f"changes {changed[0]} with its mode")
        for module in self.modules:
            module.training = training
        if entry.held is not None:
            assign(layer, entry.held, adj)
        if entry.size is not None:
            assign(layer, entry.size, x.shape[-2])
        self._snapshot.refresh()
        given = {entry.x: x} if entry.adj is None else {entry.x: x, entry.adj: adj}
        if list(entry.positional[: len(given)]) == sorted(given, key=(*entry.positional, *given).index):
            return lambda: layer.forward(*(given[name] for name in entry.positional[: len(given)]))
        return lambda: layer.forward(**given)

    def run(
        self,
        x: Tensor,
        adj: Tensor,
        training: bool = False,
        factor: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Result:
        """Call the layer. Raises `Failure` if it does, and `Refusal` if it has any other effect."""
        inputs = (x.clone(), adj.clone())
        call, state = self._prepare(*inputs, training), random_state()
        watched = (*inputs, *self.weights.values())
        sums = [(version_of(tensor), float(tensor.detach().sum())) for tensor in watched]
        spy = Spy(watched, factor, widen=torch.get_default_dtype() == torch.float64)
        try:
            with spy:
                out = call()
        except Exception as error:
            raise Failure(error, spy) from None
        finally:
            changed, said = self._snapshot.undo(), self._printed.tell()
            self._printed.seek(0)
        if changed:
            raise Refusal(f"stores {changed[0]}, which would be lost")
        if said:
            raise Refusal("prints, which would be lost")
        if sums != [(version_of(tensor), float(tensor.detach().sum())) for tensor in watched]:
            raise Refusal("edits its inputs or weights in place")
        if random_state() != state:
            raise Refusal("draws random numbers other than by dropout")
        if not isinstance(out, Tensor):
            raise Refusal(f"returns a {type(out).__name__}, not one tensor")
        self.casts |= spy.casts
        return Result(out, spy)

    def check_nothing_is_kept(self, kind: Kind, training: bool) -> None:
        """A tensor that outlives the call was stored somewhere, however far from the layer."""
        with torch.no_grad():
            made = [
                weakref.ref(t) for t in self.run(*self.inputs(kind, "binary"), training).spy.made.values()
            ]
        for _ in range(2):
            if all(reference() is None for reference in made):
                return
            gc.collect()
        raise Refusal("stores a result outside itself, which would be lost")

    def check_size_is_irrelevant(self, kind: Kind, training: bool, nodes: int) -> None:
        x, adj = self.inputs(kind, "binary")
        with torch.no_grad():
            replay = Replay(self.run(x, adj, training).spy)
            x = x.new_empty(self._shape(kind.x, nodes), device="meta")
            call = self._prepare(x, adj.new_empty(self._shape(kind.adj, nodes), device="meta"), training)
            try:
                with replay:
                    call()
            except Exception:  # an operation with no meta kernel: the calls agreed up to there
                return
            finally:
                changed = self._snapshot.undo()
        if changed or next(replay.calls, None) is not None:
            raise Refusal("runs other code on a large graph than on a small one")

    def gradients(self, out: Tensor, upstream: Tensor, *inputs: Tensor) -> Iterator[Tensor | None]:
        """By `inputs`, then by each weight."""
        leaves = [*inputs, *self.weights.values()]
        if not out.requires_grad:
            raise Refusal("passes no gradient back")
        yield from torch.autograd.grad(out, leaves, upstream, allow_unused=True)


def _blank(tensor: Tensor) -> Tensor:
    """A stand-in on the CPU: a weight to be randomised, a constant, or something that must go unused."""
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    if is_constant(tensor):
        return tensor.detach().to("cpu", dtype, copy=True)
    if not (isinstance(tensor, nn.Parameter) or tensor.requires_grad) or not tensor.is_floating_point():
        return torch.zeros((), dtype=dtype).expand(tensor.shape)
    return nn.Parameter(torch.empty(tensor.shape, dtype=dtype))
