"""From terms, which broadcast by label, to the engine's steps on flat rows."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastgat.program import formulas, ir, steps
from fastgat.program.derive import exp, where
from fastgat.program.ir import Label, Largest, Pick, Take, Term, Unfusable, name_of, number
from fastgat.program.simplify import factors, multiplied, summands
from fastgat.program.steps import DST, EDGE, SHARED, SRC, Step, gather, total

Order = tuple[Label, ...]
# Without a shift, a softmax is as exact as with one while its denominator lies within this factor of 1.
_SAFE_RANGE = 2.0**30


class Rows(NamedTuple):
    """A step whose entries are the combinations of `order`."""

    step: Step
    order: Order


class Leaf(NamedTuple):
    """An input of the program, whose entries are the combinations of `items`."""

    position: int
    place: int
    items: tuple[Label | Pick, ...]


class Lowering:
    """Turns terms into steps. `leaf` tells which terms are inputs, and `draw` numbers dropout's masks.

    Unless `shifts`, a softmax takes `exp` of its scores as they are, which spares the sweep for their maxima.
    The results then hold only if `doubt` comes out as 0.
    """

    def __init__(
        self,
        leaf: Callable[[Term], Leaf | None],
        draw: Callable[[ir.Noise], tuple[int, Order]],
        size: Callable[[Label], int],
        pairs: ir.Pairs,
        rows: Label,
        dtype: torch.dtype,
        shifts: bool,
    ) -> None:
        self.leaf, self.draw, self.size, self.pairs, self.shifts = leaf, draw, size, pairs, shifts
        self.dtype = dtype
        self.places = {pairs.other(rows): SRC, rows: DST}
        self.known: dict[Term, Rows] = {}
        # Steps on nodes that are finite exactly if the unshifted softmaxes were safe.
        self._finite: dict[Step, None] = {}

    def value(self, term: Term) -> Rows:
        if term not in self.known:
            if (own := number(term)) is not None:
                self.known[term] = Rows(steps.constant(own, SHARED, 1), ())
            elif (leaf := self.leaf(term)) is not None:
                self.known[term] = self._picked(leaf)
            else:
                self.known[term] = getattr(self, f"_{type(term).__name__.lower()}")(term)
        return self.known[term]

    def doubt(self) -> Step | None:
        """A shared step that is 0 unless an unshifted softmax left its safe range.

        None without such a softmax.
        """
        sums = [steps.fold(own, 1, own.width, 1) for own in self._finite]
        by_place = [[own for own in sums if own.place == place] for place in (DST, SRC)]
        parts = [total("sum", functools.reduce(operator.add, own) * 0, SHARED) for own in by_place if own]
        return functools.reduce(operator.add, parts) if parts else None

    def width(self, items: Iterable[Label | Pick]) -> int:
        return math.prod(item.size if isinstance(item, Pick) else self.size(item) for item in items)

    def given(self, leaf: Leaf) -> Step:
        return steps.given(leaf.position, leaf.place, self.width(leaf.items))

    def _numbered(self, items: Iterable[Label | Pick]) -> np.ndarray:
        shape = [self.width([item]) for item in items]
        return np.arange(math.prod(shape)).reshape(shape)

    def _picked(self, leaf: Leaf) -> Rows:
        entries, order = self._numbered(leaf.items), list[Label]()
        for item in leaf.items:
            label = item.label if isinstance(item, Pick) else item
            if isinstance(item, Pick):
                entries = entries.take(
                    range(item.start, item.start + (self.size(label) if label else 1)), len(order)
                )
            entries = entries if label else entries.squeeze(len(order))
            order += [label] if label else []
        return Rows(steps.take(self.given(leaf), entries.flatten().tolist()), tuple(order))

    def arranged(self, rows: Rows, order: Sequence[Label]) -> Step:
        """The step with an entry for each combination of `order`, which has all labels of `rows`."""
        step, own = rows.step, [label for label in order if label in rows.order]
        if tuple(own) != rows.order:
            entries = self._numbered(rows.order).transpose([*map(rows.order.index, own)])
            step = steps.take(step, entries.flatten().tolist())
        outer = 1
        for has, group in itertools.groupby(order, lambda label: label in own):
            middle = self.width(group)
            step = step if has else steps.spread(step, outer, middle, step.width // outer)
            outer *= middle
        return step

    def _apply(self, function: Callable[..., Step], *operands: Rows) -> Rows:
        """A pointwise function, broadcast by label.

        Operands are gathered before they are spread, and the one with the most labels keeps its order.
        """
        place = steps.common_place(rows.step for rows in operands)
        ranked = sorted(operands, key=lambda rows: (-len(rows.order), -rows.step.place))
        order = tuple(dict.fromkeys(label for rows in ranked for label in rows.order))
        return Rows(function(*[self.arranged(_at(rows, place), order) for rows in operands]), order)

    def _regrouped(self, term: ir.Map) -> Rows | None:
        """The sum, with each end's summands first added on its nodes, or None if that saves nothing."""
        parts = [(factor, self.value(part)) for factor, part in summands(term)]
        places = [rows.step.place for _, rows in parts]
        home = DST if DST in places else SRC
        places = [place or home for place in places]
        if len(set(places)) < 2 or max(places.count(DST), places.count(SRC)) < 2:
            return None
        groups: dict[int, Rows] = {}
        for place, (factor, rows) in zip(places, parts, strict=True):
            rows = rows._replace(step=rows.step * factor)
            groups[place] = self._apply(operator.add, groups[place], rows) if place in groups else rows
        return functools.reduce(
            functools.partial(self._apply, operator.add), map(groups.__getitem__, sorted(groups))
        )

    def _map(self, term: ir.Map) -> Rows:
        if term.name in ("add", "sub") and term.op is None and (found := self._regrouped(term)):
            return found
        formula: Any = formulas.FORMULAS.get(term.name)
        args, is_float = term.args, term.dtype.is_floating_point
        if term.name == "cast":
            formula = (
                (lambda x: x) if is_float else formulas.truth if term.dtype == torch.bool else formulas.trunc
            )
        elif term.name == "nan_to_num":
            limit = torch.finfo(args[0].dtype).max
            args = (*args[:2], limit if args[2] is None else args[2], -limit if args[3] is None else args[3])
        elif term.dtype == torch.bool and term.name in ("add", "bitwise_xor"):
            formula = (
                (lambda a, b, **_: formulas.truth(a + b)) if term.name == "add" else formulas.FORMULAS["ne"]
            )
        elif term.name in ("and", "or", "not") and term.dtype != torch.bool:
            formula = None
        if formula is None:
            raise Unfusable(f"the engine has no `{term.name}`", term)

        def function(*operands: Step) -> Step:
            own = iter(operands)
            return formula(
                *[next(own) if isinstance(arg, Term) else arg for arg in args], **dict(term.kwargs)
            )

        return self._apply(function, *map(self.value, term.operands))

    def _folded(self, rows: Rows, over: Sequence[Label], op: str = "fold") -> Rows:
        step, outer = rows.step, 1
        for is_over, group in itertools.groupby(rows.order, lambda label: label in over):
            middle = self.width(group)
            step = steps.fold(step, outer, middle, step.width // (outer * middle), op) if is_over else step
            outer *= 1 if is_over else middle
        return Rows(step, tuple(label for label in rows.order if label not in over))

    def _largest(self, term: Largest) -> Rows:
        return self._folded(self.value(term.arg), term.over, "fold_max")

    def _sum(self, term: ir.Sum) -> Rows:
        direct = [(list(term.arg.operands), list[Term]())] * (name_of(term.arg) == "mul")
        for top, bottom in (*direct, factors(term.arg)):
            for k, part in enumerate(top):
                rest = top[:k] + top[k + 1 :]
                if self.pairs.side(part) or not rest or part.labels.isdisjoint(term.over):
                    continue
                x, matrix = self.value(multiplied(rest, bottom)), self.value(part)
                if matrix.step.place == SHARED and not set(matrix.order) <= set(x.order):
                    return self._folded(self._product(x, matrix, term.over), term.over)
        return self._folded(self.value(term.arg), term.over)

    def _product(self, x: Rows, matrix: Rows, over: Order) -> Rows:
        repeats = [label for label in x.order if label not in matrix.order]
        groups = [label for label in x.order if label in matrix.order and label not in over]
        depth = [label for label in x.order if label in matrix.order and label in over]
        columns = [label for label in matrix.order if label not in x.order]
        both = self.arranged(x, repeats + groups + depth), self.arranged(matrix, groups + depth + columns)
        sizes = map(self.width, (repeats, groups, depth, columns))
        return Rows(steps.product(*both, *sizes), (*repeats, *groups, *columns))

    def _taken(self, rows: Rows, rest: Order, old: Order, entries: Sequence[int]) -> Step:
        step, width = self.arranged(rows, rest + old), self.width(old)
        starts = range(0, step.width, width)
        return steps.take(step, [-1 if entry < 0 else start + entry for start in starts for entry in entries])

    def _take(self, term: Take) -> Rows:
        rows = self.value(term.arg)
        rest = tuple(label for label in rows.order if label not in term.old)
        return Rows(self._taken(rows, rest, term.old, term.entries), rest + term.new)

    def _join(self, term: ir.Join) -> Rows:
        parts = [self.value(part) for part in term.parts]
        place = steps.common_place(rows.step for rows in parts)
        rest = tuple(dict.fromkeys(k for rows in parts for k in rows.order if k not in term.own))
        padded, start = [], 0
        for rows, label in zip(parts, term.own, strict=True):
            own: Order = () if label is None else (label,)
            count = self.width(own)
            entries = [k - start if start <= k < start + count else -1 for k in range(self.size(term.label))]
            padded.append(self._taken(_at(rows, place), rest, own, entries))
            start += count
        return Rows(functools.reduce(operator.add, padded), (*rest, term.label))

    def _lookup(self, term: ir.Lookup) -> Rows:
        ids, table, count = self.value(term.ids), self.value(term.table), self.size(term.row)
        rest = tuple(label for label in table.order if label is not term.row)
        if table.step.place != SHARED or not set(rest).isdisjoint(ids.order):
            raise Unfusable("the engine looks rows up only in a shared table", term)
        own = where(ids.step < 0, ids.step + count, ids.step) if term.options is None else ids.step
        rows = Rows(steps.lookup(own, self.arranged(table, (term.row, *rest)), count), ids.order + rest)
        if term.options is None or (padding := term.options[0]) < 0:
            return rows
        return self._apply(lambda k, x: where(formulas.equal(k, padding), formulas.stop(x), x), ids, rows)

    def _noise(self, term: ir.Noise) -> Rows:
        draw, order = self.draw(term)
        return Rows(steps.noise(draw, term.rate, self.width(order)), order)

    def _exponentials(self, term: ir.Softmax) -> tuple[Rows, Rows]:
        """The softmax's numerators, on the edges, and its denominators, on the nodes."""
        (scores, order), place = _at(self.value(term.arg), EDGE), self.places[term.keep]
        if self.shifts:
            mass, sums, _ = steps.exponentials(scores, place)
        else:
            sums = total("sum", mass := exp(scores), place)
            self._finite[(sums + 1 / sums) * (torch.finfo(self.dtype).max / _SAFE_RANGE)] = None
        return Rows(mass, order), Rows(sums, order)

    def _softmax(self, term: ir.Softmax) -> Rows:
        mass, sums = self._exponentials(term)
        return Rows(mass.step * (1 / sums.step), mass.order)

    def _total(self, term: ir.Total) -> Rows:
        if term.keep is None:
            raise Unfusable("the engine has no maximum over all edges", term)
        place = self.places[term.keep]
        if term.kind == "sum" and ir.holds(term.arg, ir.Softmax, ir.Total):
            return self._normalised_sum(term, place)
        step, order = _at(self.value(term.arg), EDGE)
        if term.kind == "logsumexp":
            mass, _, shift = steps.exponentials(step, place)
            return Rows(formulas.log(total("sum", mass, place)) + shift, order)
        return Rows(total(term.kind, step, place), order)

    def _normalised_sum(self, term: ir.Total, place: int) -> Rows:
        """A sum over edges that is divided by a node's totals afterwards, so that all take one sweep."""
        top, bottom = factors(term.arg)
        above, below, may_overflow = list[Rows](), [self.value(part) for part in bottom], False
        for part in top:
            if isinstance(part, ir.Softmax) and part.keep is term.keep and self.leaf(part) is None:
                mass, sums = self._exponentials(part)
                above, may_overflow = [*above, mass, Rows(1 / sums.step, sums.order)], not self.shifts
            else:
                above.append(self.value(part))

        def joined(op: Any, first: Rows, others: list[Rows], is_outside: bool) -> Rows:
            own = [rows for rows in others if (rows.step.place == place) == is_outside]
            own.sort(key=lambda rows: rows.step.width)
            return functools.reduce(functools.partial(self._apply, op), own, first)

        one = Rows(steps.constant(1, EDGE, 1), ())
        step, order = joined(operator.truediv, joined(operator.mul, one, above, False), below, False)
        sums = Rows(total("sum", step, place), order)
        if may_overflow:
            self._finite[sums.step] = None
        return joined(operator.truediv, joined(operator.mul, sums, above, True), below, True)


def _at(rows: Rows, place: int) -> Rows:
    return Rows(gather(rows.step, place), rows.order)
