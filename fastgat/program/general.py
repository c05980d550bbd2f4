"""Handing terms to the general engine. What belongs to one end or to none is computed first, by torch."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat._torch import assert_on_device, is_eager, is_traced
from fastgat.backends import selection
from fastgat.graph import Graph
from fastgat.ops.dropout import draw_seed
from fastgat.ops.program import run_program
from fastgat.program.ir import (
    Axes,
    Input,
    Label,
    Lookup,
    Map,
    Noise,
    Softmax,
    Term,
    Total,
    Unfusable,
    flat,
    holds,
    walk,
)
from fastgat.program.lower import Leaf, Lowering, Order
from fastgat.program.script import Array, atoms
from fastgat.program.sizes import estimate, is_symbolic
from fastgat.program.steps import DST, EDGE, SHARED, SRC, Program, Result, gather
from fastgat.program.tuned import Tuned

# A table's gradient costs each edge a pass over the table. From a larger one, torch gathers the rows.
MAX_TABLE_ROWS = 256
# For each executor, the variable of its seed and the numbers of its draws, so that all its calls drop alike.
_dropout: "weakref.WeakKeyDictionary[Tuned, tuple[Any, dict[Any, int]]]" = weakref.WeakKeyDictionary()


def on_engine(executor: Tuned, term: Term) -> Array:
    """Writes one differentiable call of the engine into `executor.run`, and gives its result.

    `term` has a row for each edge, or is computed of totals at one end. A node without edges gets zeros.
    """
    return all_on_engine(executor, [term])[0]


def all_on_engine(
    executor: Tuned,
    terms: Sequence[Term],
    layouts: Sequence[Axes | None] = (),
    dtypes: Sequence[torch.dtype | None] = (),
    sides: Sequence[str] = (),
) -> list[Array]:
    """As `on_engine`, for several terms in one call of the engine.

    `layouts` asks for the results' trailing axes, `dtypes` for the types of those on the edges, and
    `sides` for their rows, as `Pairs.side` names them.
    """
    assert executor.edges is not None
    run, pairs, leaves = executor.run, executor.pairs, _Leaves(executor)
    ends = [{"ij": None, "j": pairs.j}.get(side, pairs.i) for side in sides or map(pairs.side, terms)]
    # A trial lowering finds the leaves, and raises if the engine lacks an operation. Sizes that differ from
    # call to call count as 2 in it.
    trial = Lowering(
        leaves.find,
        leaves.draw,
        lambda k: 2 if is_symbolic(k.size) else k.size,
        pairs,
        executor.rows,
        executor.dtype,
        True,
    )
    found = [atoms(trial.value(term).order) for term in terms]
    layouts = [own if given is None else given for own, given in zip(found, layouts or found, strict=True)]
    if not leaves.tensors:  # a call takes its device from an input
        leaves.add(None, run.scalar(0, executor.dtype, executor.device).var, SHARED, ())
    labels = [label for axes in layouts for label in flat(axes)]
    labels += [label for part in walk(*terms) for label in leaves.trailing(part)]
    free = list(dict.fromkeys(label for label in labels if is_symbolic(label.size)))
    call = EngineCall(
        leaves, list(zip(terms, ends, layouts, dtypes or [None] * len(terms), strict=True)), free
    )
    out = run(call, executor.graph, leaves.seed, [run.size([label]) for label in free], *leaves.tensors)
    rows = [(executor.edges.label,) if end is None else executor.nodes(end) for end in ends]
    results = [out] if len(terms) == 1 else [run(tuple.__getitem__, out, k) for k in range(len(terms))]
    return [Array(var, (own, *axes)) for var, own, axes in zip(results, rows, layouts, strict=True)]


class _Leaves:
    """Decides which terms are the program's inputs, and has the executor compute them."""

    def __init__(self, executor: Tuned) -> None:
        assert executor.edges is not None
        self.executor, self.edges, self.pairs = executor, executor.edges, executor.pairs
        self.found: dict[Term, Leaf | None] = {}
        self.draws: dict[Noise, tuple[int, Order]] = {}
        self.inputs: dict[Any, Leaf] = {}
        self.tensors: list[Any] = []
        self.seed: Any = None

    def trailing(self, term: Term) -> frozenset[Label]:
        return self.pairs.trailing(term) - self.edges.indexed

    def add(self, key: Any, var: Any, place: int, items: Any) -> Leaf:
        if (key := (key or var, place)) not in self.inputs:
            self.inputs[key] = Leaf(len(self.tensors), place, items)
            self.tensors.append(var)
        return self.inputs[key]._replace(items=items)

    def find(self, term: Term) -> Leaf | None:
        if term not in self.found:
            self.found[term] = self._leaf(term) if self._is_outside(term) else None
            if isinstance(term, Lookup) and self.found[term] is None and _is_integral(term.ids):
                run, ids = self.executor.run, self.executor.value(term.ids)
                run(_check_ids, ids.var, run.size([term.row]), term.options is None)
        return self.found[term]

    def _is_outside(self, term: Term) -> bool:
        # A total that the executor has already computed is reused, and dropout that it drew must not be drawn
        # again.
        if isinstance(term, Input) or (term in self.executor.known and holds(term, Total, Softmax, Noise)):
            return True
        if holds(term, Total, Softmax):
            return False
        if self.pairs.side(term) != "ij":
            return True
        if isinstance(term, Lookup):
            return estimate(term.row.size) > MAX_TABLE_ROWS and not holds(term, Noise)
        # Torch does the arithmetic on integers, unless the engine has float64: float32 would round large
        # ones.
        is_counted = isinstance(term, Map) and any(own.dtype != torch.bool for own in term.operands)
        is_exact = self.executor.dtype == torch.float64
        return is_counted and not is_exact and not term.dtype.is_floating_point and _is_integral(term)

    def _leaf(self, term: Term) -> Leaf:
        executor, run, edge = self.executor, self.executor.run, (self.edges.label,)
        rows: list[tuple[Label, ...]]
        side, is_stored = self.pairs.side(term), term.dtype.is_floating_point or term.dtype == torch.bool
        if isinstance(term, Input) and term.axes[:1] == (edge,) and is_stored:
            items = tuple(item for group in term.axes[1:] for item in group)
            if self.edges.indexed.isdisjoint(getattr(item, "label", item) for item in items):
                # The engine slices and converts an input on the edges, so neither that nor its gradient is
                # copied.
                return self.add(None, executor.inputs[term.source], EDGE, items)
        array = executor.value(term)
        if side == "ij":
            array, place, rows = executor.on_edges(array), EDGE, [edge]
        elif side or not self.edges.indexed.isdisjoint(array.order):
            end = {"i": self.pairs.i, "j": self.pairs.j, "": executor.rows}[side]
            place, rows = DST if end is executor.rows else SRC, [executor.nodes(end)]
        else:
            place, rows = SHARED, []
        order = tuple(label for label in array.order if label not in flat(rows))
        var = array.var if list(array.axes[: len(rows)]) == rows else run.arranged(array, *rows, order)
        return self.add(
            None, var if term.dtype.is_floating_point else run(Tensor.to, var, executor.dtype), place, order
        )

    def draw(self, term: Noise) -> tuple[int, Order]:
        if not set(self.edges.batch) <= set(term.order):
            raise Unfusable("samples with different masks share one draw of dropout", term)
        if self.executor not in _dropout:
            _dropout[self.executor] = self.executor.run(draw_seed, self.executor.device), {}
        self.seed, numbers = _dropout[self.executor]
        order = tuple(label for label in term.order if label in self.trailing(term))
        self.draws[term] = numbers.setdefault((term.source, term.picks), len(numbers)), order
        return self.draws[term]


def _is_integral(term: Term) -> bool:
    """Whether the term is computed from integers and truth values alone."""
    return not any(part.dtype.is_floating_point for part in walk(term))


def _check_ids(ids: Tensor, count: int, wraps: bool) -> None:
    """The engine gives NaN for an id outside its table, where torch raises."""
    if is_traced(ids) or not ids.is_cpu:  # reading the ids would break the graph, or wait for the GPU
        is_inside = (ids >= -count * wraps) & (ids < count)
        assert_on_device(is_inside.all(), f"an index is outside a table of {count} rows")
    elif ids.numel():
        least, most = torch.aminmax(ids)
        if most >= count or least < -count * wraps:
            raise IndexError(
                f"index {int(most if most >= count else least)} is outside a table of {count} rows"
            )


class EngineCall:
    """Lowers the terms once for each set of sizes, and runs the program."""

    def __init__(self, leaves: _Leaves, wanted: list[tuple[Any, ...]], free: list[Label]) -> None:
        self.found, self.draws, self.inputs = leaves.found, leaves.draws, list(leaves.inputs.values())
        self.pairs, self.rows, self.dtype = leaves.pairs, leaves.executor.rows, leaves.executor.dtype
        self.wanted, self.free, self.count = wanted, free, len(wanted)
        self._programs: dict[Any, Program] = {}

    def program(self, sizes: tuple[int, ...], shifts: bool) -> Program:
        """The program for these sizes. Without `shifts`, it may have one more result: `Lowering.doubt`."""
        if (known := self._programs.get((sizes, shifts))) is not None:
            return known
        if 0 in sizes:
            raise Unfusable("an axis of channels is empty")
        own = dict(zip(self.free, sizes, strict=True))
        size = lambda label: own.get(label, label.size)  # noqa: E731
        lowering = Lowering(
            self.found.get, self.draws.__getitem__, size, self.pairs, self.rows, self.dtype, shifts
        )
        results = []
        for term, end, axes, dtype in self.wanted:
            rows, place = lowering.value(term), EDGE if end is None else lowering.places[end]
            step = lowering.arranged(rows._replace(step=gather(rows.step, place)), flat(axes))
            results.append(
                Result(step, tuple(map(lowering.width, axes)), dtype=dtype if end is None else None)
            )
        if (doubt := lowering.doubt()) is not None:
            results.append(Result(doubt))
        known = Program(tuple(map(lowering.given, self.inputs)), tuple(results), self.dtype)
        return self._programs.setdefault((sizes, shifts), known)

    def __call__(self, graph: Graph, seed: Tensor | None, sizes: tuple[int, ...], *inputs: Tensor) -> Any:
        edges, first = graph._structure, inputs[0]
        backend = selection.select("cpu" if first.is_cpu else first.device.type)
        # A softmax without a shift needs its doubt read back, which would make a GPU wait, and break a trace.
        shifts = backend != "cpu" or not is_eager(*inputs)
        program = self.program(sizes, shifts)
        outputs = run_program(program, inputs, edges, seed, backend)
        if len(program.results) > self.count and outputs[self.count].item() != 0:
            del outputs
            outputs = run_program(self.program(sizes, True), inputs, edges, seed, backend)
        return outputs[0] if self.count == 1 else tuple(outputs[: self.count])
