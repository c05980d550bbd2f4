"""Edge programs in torch's own operations: the definition of each term, on all pairs or listed edges."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.program import ir
from fastgat.program.ir import FUNCTIONS, Label, Pick, Term, Unfusable, flat, number
from fastgat.program.script import Array, Script, atoms
from fastgat.program.simplify import factors, multiplied


@dataclass
class Edges:
    """Listed edges, along `label`. `index(labels)` gives each edge's flat index over some of `indexed`.

    Where samples have edges of their own, their labels are in `batch`, and they form one graph.
    """

    label: Label
    indexed: frozenset[Label]
    index: Callable[[tuple[Label, ...]], Any]
    batch: tuple[Label, ...] = ()


class Reference:
    """Writes the operations that compute terms into a script. Without `edges`, it works on all pairs."""

    def __init__(
        self,
        script: Script,
        pairs: ir.Pairs,
        inputs: dict[Any, Any],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`inputs` has a variable for the source of each `Input`. All floats are computed in `dtype`."""
        self.run, self.pairs, self.inputs, self.dtype, self.device = script, pairs, inputs, dtype, device
        self.edges: Edges | None = None
        self.known: dict[Term, Array] = {}

    def value(self, term: Term) -> Array:
        if term not in self.known:
            self.known[term] = getattr(self, f"_{type(term).__name__.lower()}")(term)
        return self.known[term]

    def on_edges(self, array: Array) -> Array:
        """The array gathered to the edges: it has their label in place of those that they index."""
        edges, order = self.edges, array.order
        if edges is None or not (indexed := tuple(label for label in order if label in edges.indexed)):
            return array
        if edges.label in order:
            raise Unfusable("a tensor has an axis of edges and one of nodes")
        first = order.index(indexed[0]) if order[order.index(indexed[0]) :][: len(indexed)] == indexed else 0
        rest = [label for label in order if label not in indexed]
        before, after = atoms(rest[:first]), atoms(rest[first:])
        source = self.run.arranged(array, *before, indexed, *after)
        rows = self.run(Tensor.index_select, source, first, edges.index(indexed))
        return Array(rows, (*before, (edges.label,), *after))

    def nodes(self, end: Label) -> tuple[Label, ...]:
        return (*self.edges.batch, end) if self.edges else (end,)

    def _values(self, term: Term, operands: Sequence[Term]) -> list[Array]:
        arrays = [self.value(operand) for operand in operands]
        return [self.on_edges(array) for array in arrays] if self.pairs.side(term) == "ij" else arrays

    def _number(self, term: Any) -> Any:
        return self.run.sizes[term.value] if number(term) is None else term.value

    def _own_dtype(self, term: Term) -> torch.dtype:
        return self.dtype if term.dtype.is_floating_point else term.dtype

    def _constant(self, term: ir.Constant) -> Array:
        return self.run.scalar(self._number(term), self._own_dtype(term), self.device)

    def whole(self, term: ir.Input) -> Array:
        """An input with its `Pick`s applied, but neither gathered nor converted."""
        var, items = self.inputs[term.source], [item for group in term.axes for item in group]
        if not any(isinstance(item, Pick) for item in items):
            return Array(var, term.axes)  # type: ignore[arg-type]
        if any(len(group) != 1 for group in term.axes):
            sizes = [self.run.size([item]) for item in items]  # type: ignore[list-item]
            var = self.run(Tensor.reshape, var, sizes)
        for axis, item in reversed(list(enumerate(items))):
            if isinstance(item, Pick) and item.label is None:
                var = self.run(Tensor.select, var, axis, item.start)
            elif isinstance(item, Pick):
                var = self.run(Tensor.narrow, var, axis, item.start, item.label.size)  # type: ignore[union-attr]
        labels = [item.label if isinstance(item, Pick) else item for item in items]
        return Array(var, atoms([label for label in labels if label is not None]))

    def _input(self, term: ir.Input) -> Array:
        array = self.on_edges(self.whole(term)) if self.pairs.side(term) == "ij" else self.whole(term)
        is_ready = term.dtype == self._own_dtype(term)
        return array if is_ready else Array(self.run(Tensor.to, array.var, self.dtype), array.axes)

    def _placed(self, term: ir.Placed) -> Array:
        if self.edges is None:
            raise Unfusable("scores that are written through a mask are fused only if that is sparse", term)
        trailing = [label for label in self.whole(term).order if label not in self.edges.indexed]
        rows = self.run.reshaped(Array(self.inputs[term.source], ()), atoms([self.edges.label, *trailing]))
        return Array(self.run(Tensor.to, rows.var, self._own_dtype(term)), rows.axes)

    def _map(self, term: ir.Map) -> Array:
        if term.op is None and term.name not in (*FUNCTIONS, "cast"):
            raise Unfusable("a tensor is edited through `.data`", term)
        # Which constants are passed as Python numbers: all to `FUNCTIONS`, but only symbolic ones to aten's
        # operators.
        is_number = [
            isinstance(arg, ir.Constant) and (term.op is None or number(arg) is None) for arg in term.operands
        ]
        if all(is_number[term.name == "where" :]) or term.name in ("and", "or", "where"):
            is_number = [term.name == "where" and k == 2 and own for k, own in enumerate(is_number)]
        tensors = [arg for arg, own in zip(term.operands, is_number, strict=True) if not own]
        aligned, axes = self.run.aligned(self._values(term, tensors))
        # Compare in the user's dtype, so that a number is rounded as it was there.
        for k, arg in enumerate(tensors):
            if term.dtype == torch.bool and arg.dtype != self._own_dtype(arg):
                aligned[k] = self.run(Tensor.to, aligned[k], arg.dtype)
        given = iter(
            [
                self._number(a) if own else aligned.pop(0)
                for a, own in zip(term.operands, is_number, strict=True)
            ]  # type: ignore[arg-type]
        )
        args = [next(given) if isinstance(arg, Term) else arg for arg in term.args]
        if term.name == "cast":
            return Array(self.run(Tensor.to, args[0], self._own_dtype(term)), axes)
        out = self.run(_quickest(term.op) if term.op else FUNCTIONS[term.name], *args, **dict(term.kwargs))
        is_promoted = term.dtype.is_floating_point and not any(a.dtype.is_floating_point for a in tensors)
        return Array(self.run(Tensor.to, out, self.dtype) if is_promoted else out, axes)

    def _join(self, term: ir.Join) -> Array:
        arrays = self._values(term, term.parts)
        shared = atoms([k for k in dict.fromkeys(flat(array.order for array in arrays)) if k not in term.own])
        parts = [
            self.run.arranged(array, *shared, () if own is None else (own,))
            for array, own in zip(arrays, term.own, strict=True)
        ]
        return Array(self.run(torch.cat, parts, -1), (*shared, (term.label,)))

    def _lookup(self, term: ir.Lookup) -> Array:
        (ids,), table = self._values(term, [term.ids]), self.whole(term.table)
        rest = tuple(label for label in table.order if label is not term.row)
        weight = self.run.arranged(table, [term.row], rest)
        if term.options is None:
            rows = self.run(Tensor.__getitem__, weight, ids.var)
        else:
            rows = self.run(torch.embedding, weight, ids.var, *term.options)
        return Array(self.run(Tensor.to, rows, self._own_dtype(term)), (*ids.axes, rest))

    def _noise(self, term: ir.Noise) -> Array:
        order = term.order
        if self.edges and self.pairs.side(term) == "ij":
            order = (
                self.edges.label,
                *[k for k in order if k not in (*self.edges.indexed, self.edges.label)],
            )
            if not set(self.edges.batch) <= set(term.order):
                raise Unfusable("samples with different masks share one draw of dropout", term)
        ones = self.run(torch.ones, [self.run.size([k]) for k in order], dtype=self.dtype, device=self.device)
        return Array(self.run(F.dropout, ones, term.rate), atoms(order))

    def _sum(self, term: ir.Sum) -> Array:
        top, bottom = factors(term.arg)
        top.sort(key=lambda part: -len(part.labels))
        parts = [multiplied(top[:-1], bottom), top[-1]] if len(top) > 1 else [term.arg]
        arrays = self._values(term, parts)
        kept = [label for label in dict.fromkeys(flat(a.order for a in arrays)) if label not in term.over]
        both = [label for label in kept if all(label in array.order for array in arrays)]
        own = [[label for label in array.order if label in kept and label not in both] for array in arrays]
        if (
            len(arrays) == 2
            and all(set(term.over) <= set(a.order) for a in arrays)
            and (all(own) or not both)
        ):
            lead = [both] if both else []
            left = self.run.arranged(arrays[0], *lead, own[0], term.over)
            right = self.run.arranged(arrays[1], *lead, term.over, own[1])
            return Array(self.run(torch.matmul, left, right), tuple(map(tuple, (*lead, *own))))
        aligned, axes = self.run.aligned(arrays)
        product = Array(self.run(torch.mul, *aligned) if len(arrays) == 2 else aligned[0], axes)
        return self._reduced(torch.sum, product, term.over)

    def _reduced(self, function: Any, array: Array, over: Sequence[Label]) -> Array:
        kept = atoms([label for label in array.order if label not in over])
        return Array(self.run(function, self.run.arranged(array, *kept, over), -1), kept)

    def _by_node(self, function: Any, term: Term, keep: Label) -> tuple[Any, tuple[Label, ...]]:
        """`function(rows [E, width], each edge's node, the number of nodes)`, and the labels in a row."""
        assert self.edges is not None
        array = self.on_edges(self.value(term))
        trailing = tuple(label for label in array.order if label is not self.edges.label)
        rows, nodes = self.run.arranged(array, [self.edges.label], trailing), self.nodes(keep)
        return self.run(function, rows, self.edges.index(nodes), self.run.size(nodes)), trailing

    def _total(self, term: ir.Total) -> Array:
        if term.keep is None:
            return Array(self.run(Tensor.max, self.on_edges(self.value(term.arg)).var), ())
        if self.edges is None:
            function = {"sum": torch.sum, "max": torch.amax, "logsumexp": torch.logsumexp}[term.kind]
            return self._reduced(function, self.value(term.arg), [self.pairs.other(term.keep)])
        out, trailing = self._by_node(_TOTALS[term.kind], term.arg, term.keep)
        return Array(out, (self.nodes(term.keep), trailing))

    def _softmax(self, term: ir.Softmax) -> Array:
        if self.edges is None:
            array, along = self.value(term.arg), self.pairs.other(term.keep)
            axes = atoms([*[label for label in array.order if label is not along], along])
            return Array(self.run(torch.softmax, self.run.arranged(array, *axes), -1), axes)
        out, trailing = self._by_node(_softmax, term.arg, term.keep)
        return Array(out, ((self.edges.label,), trailing))


@functools.cache
def _quickest(op: Any) -> Any:
    """The Python function of a common operator, which is entered sooner than the operator itself."""
    name = op.__name__.partition(".")[0]
    return F.leaky_relu if name == "leaky_relu" else getattr(torch, name) if name in _IN_TORCH else op


_IN_TORCH = ("tanh", "sigmoid", "relu", "abs", "sqrt", "log", "clamp", "clamp_min", "isnan", "nan_to_num")


def _sums(rows: Tensor, index: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, index, rows)


def _maxima(rows: Tensor, index: Tensor, count: int) -> Tensor:
    spread = index.long()[:, None].expand_as(rows)
    return rows.new_zeros(count, rows.shape[1]).scatter_reduce(0, spread, rows, "amax", include_self=False)


def _logsumexps(rows: Tensor, index: Tensor, count: int) -> Tensor:
    peaks = _maxima(rows.detach(), index, count)
    sums = _sums((rows - peaks.index_select(0, index)).exp(), index, count)
    return peaks + sums.masked_fill(sums == 0, 1).log()


def _softmax(rows: Tensor, index: Tensor, count: int) -> Tensor:
    mass = (rows - _maxima(rows.detach(), index, count).index_select(0, index)).exp()
    return mass / _sums(mass, index, count).index_select(0, index)


_TOTALS = {"sum": _sums, "max": _maxima, "logsumexp": _logsumexps}
