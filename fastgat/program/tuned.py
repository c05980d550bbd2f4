"""The executor that gives the parts of a program that the tuned operators can compute to those operators."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.interface import Inputs
from fastgat.backends.reference.program import Reference
from fastgat.backends.scores import ADDITIVE, DOT, Score
from fastgat.graph import Graph
from fastgat.graph.graph import mask_graph
from fastgat.ops import aggregate
from fastgat.ops.adjoints import edge_dots, reversed_graph, shared_out
from fastgat.ops.attention_call import prepare, shaped
from fastgat.ops.dropout import draw_seed
from fastgat.program import ir
from fastgat.program.ir import Input, Label, Noise, Softmax, Term, Total, Unfusable, holds, number, walk
from fastgat.program.masks import is_fixed
from fastgat.program.match import Matcher, Operands
from fastgat.program.script import Array
from fastgat.program.simplify import added, factors, multiplied

NEEDS_SPARSE = (
    "this attention is fused only on an edge list, or under a mask with at most one edge in six pairs"
)


class Tuned(Reference):
    """Calls the attention operators and `aggregate` where they fit, and else torch's operations.

    Without `edges`, the graph is a mask or all pairs. A term on all pairs is then refused, unless the user
    gave it on them.
    """

    graph: Any = None  # the variable of a `Graph` whose targets are the end `rows`
    rows: Label
    batch: tuple[Label, ...] = ()  # the labels in which the graph differs

    @property
    def _matcher(self) -> Matcher:
        return Matcher(self.pairs, self.rows, self.batch)

    @staticmethod
    def ordered(labels: frozenset[Label], terms: Sequence[Term]) -> tuple[Label, ...]:
        """The labels in the order in which these terms' inputs have them, which spares copies."""
        inputs = [part for term in terms for part in walk(term) if isinstance(part, Input)]
        known = [
            k
            for part in inputs
            for group in part.axes
            for item in group
            for k in [getattr(item, "label", item)]
        ]
        return tuple(label for label in dict.fromkeys([*known, *labels]) if label in labels)

    def value(self, term: Term) -> Array:
        if term in self.known or self.pairs.side(term) != "ij":
            return super().value(term)
        if self.edges is None and not (holds(term, Softmax) or type(term) is Noise or self._is_given(term)):
            raise Unfusable(NEEDS_SPARSE, term)
        return super().value(term)

    def _is_given(self, term: Term) -> bool:
        """Whether the term is a mask, or is computed from tensors that the user holds for all pairs."""
        floats = [part for part in walk(term) if isinstance(part, Input) and part.dtype.is_floating_point]
        is_on_pairs = all(self.pairs.side(part) in ("", "ij") for part in floats)
        return is_fixed(term) or (is_on_pairs and not holds(term, Noise))

    def _sum(self, term: ir.Sum) -> Array:
        top, bottom = factors(term.arg)
        by_side = {
            side: [t for t in top if self._matcher.side(t) == side] for side in ("src", "dst", "", "edge")
        }
        if self.edges is None or bottom or by_side["edge"] or not (by_side["src"] and by_side["dst"]):
            return self._by_broadcasting(term)
        trailing = self.ordered(self.pairs.trailing(term) - set(self.batch), top)
        ends = (by_side["dst"] + by_side[""], self.rows), (by_side["src"], self.pairs.other(self.rows))
        both = [
            self.run.arranged(self.value(multiplied(ts)), trailing, self.nodes(k), term.over)
            for ts, k in ends
        ]
        return Array(self.run(edge_dots, *both, self.graph), (trailing, (self.edges.label,)))

    def _by_broadcasting(self, term: ir.Sum) -> Array:
        return super()._sum(term)

    def _softmax(self, term: Softmax) -> Array:
        if self.edges is not None and (term.keep is not self.rows or _has_infinity(term)):
            return super()._softmax(term)
        return self._attend(term, None, [], [])

    def _total(self, term: Total) -> Array:
        if term.kind != "sum" or term.keep is None:
            return self._on_edges_only(term)
        (top, bottom), side = factors(term.arg), "j" if term.keep is self.pairs.i else "i"
        values = [t for t in top if self.pairs.side(t) == side and not holds(t, Total, Softmax)]
        top = [part for part in top if part not in values]
        softmaxes = [part for part in top if isinstance(part, Softmax)]
        if values and len(softmaxes) == 1 and softmaxes[0].keep is self.rows:
            weights = [part for part in top if part is not softmaxes[0]]
            is_read_again = (
                any(holds(part, Softmax) for part in weights + bottom) or softmaxes[0] in self.known
            )
            if self.edges is None or not (
                is_read_again or _has_infinity(softmaxes[0]) or term.keep is not self.rows
            ):
                return self._attend(softmaxes[0], (multiplied(values), term.keep), weights, bottom)
        trailing = frozenset().union(*[self.pairs.trailing(part) for part in top + bottom])
        if (
            self.edges is None
            or not values
            or (self.pairs.trailing(multiplied(values)) <= trailing and not softmaxes)
        ):
            return self._on_edges_only(term)
        return self._aggregate(multiplied(values), top, bottom, term.keep)

    def _on_edges_only(self, term: Total) -> Array:
        if self.edges is None:
            raise Unfusable(NEEDS_SPARSE, term)
        return super()._total(term)

    def _aggregate(self, values: Term, top: list[Term], bottom: list[Term], keep: Label) -> Array:
        assert self.edges is not None
        array, weight, trailing = self.value(values), None, ()
        if top or bottom:
            found = self.on_edges(self.value(multiplied(top, bottom)))
            trailing = self.ordered(frozenset(found.order) - {self.edges.label}, [values])  # type: ignore[assignment]
            weight = self.run.arranged(found, *[trailing][: len(trailing)], [self.edges.label])
        sources, lead = self.nodes(self.pairs.other(keep)), (trailing,) if trailing else ()
        channels = tuple(label for label in array.order if label not in (*sources, *trailing))
        graph = self.graph if keep is self.rows else self.run(reversed_graph, self.graph)
        value = self.run.arranged(array, *lead, sources, channels)
        return Array(
            self.run(aggregate, value, graph, "sum", edge_weight=weight), (*lead, self.nodes(keep), channels)
        )

    def _attend(
        self, softmax: Softmax, summed: tuple[Term, Label] | None, top: list[Term], bottom: list[Term]
    ) -> Array:
        """One call of an attention operator, with the softmax's weights times `top` over `bottom`.

        `summed` holds the values and the end whose nodes get their sums. If it is None, the weights are the
        result.
        """
        operands, run, rows = self._matcher.operands(softmax.arg), self.run, self.rows
        columns = self.pairs.other(rows)
        trailing = frozenset().union(*[self.pairs.trailing(part) for part in (softmax, *top, *bottom)]) - set(
            self.batch
        )
        noises = [
            part for part in top if isinstance(part, Noise) and part.labels >= trailing | self.pairs.own
        ]
        is_shared = len(noises) != 1 or any(
            noises[0] in walk(t) for t in (softmax, *top, *bottom) if t is not noises[0]
        )
        rate = 0.0 if is_shared or not set(self.batch) <= noises[0].labels else noises[0].rate
        top = [part for part in top if not (rate and part is noises[0])]
        bias = added(operands.bias) if operands.bias else None
        weight = multiplied(top, bottom) if top or bottom else None
        if self.edges is None:
            self._check_dense(operands, [bias, weight], bool(rate) or summed is None)

        heads = self.ordered(trailing, [*(summed or ())[:1], softmax])
        outer = self._leading_heads(operands, heads, [operands.edge, bias, weight])
        heads = tuple(label for label in heads if label not in outer)
        lead = [group for group in (self.batch, outer) if group and self.edges is None]
        pairs = [*lead, (rows,), (columns,)] if self.edges is None else [(self.edges.label,)]
        tail = [heads, operands.channels] if operands.score.has_channels else [heads]

        def on_nodes(term: Term | None, end: Label, tail: Any = tail) -> Any:
            return None if term is None else run.arranged(self.value(term), *lead, self.nodes(end), *tail)

        def on_pairs(term: Term | None, *tail: Any) -> Any:
            if term is None:
                return None
            array = self.on_edges(self.value(term))
            # The kernels share a term among the samples or heads that it lacks altogether.
            groups = [
                g if g not in (*lead, heads) or set(g) & set(array.order) else () for g in (*pairs, *tail)
            ]
            return run.arranged(array, *groups)

        zero = ir.Constant(0.0, self.dtype)
        inputs = [
            on_nodes(operands.src, columns),
            # Without a graph, `dst` gives the number of targets.
            on_nodes(operands.dst or (zero if self.graph is None else None), rows),
            None if operands.att is None else run.arranged(self.value(operands.att), *tail),
            on_pairs(operands.edge, *tail),
            on_pairs(bias, heads),
            on_pairs(weight, heads),
        ]
        graph = run(_with_axis, self.graph) if len(lead) == 2 else self.graph
        scale, slope = self._numeric(operands.scale), self._numeric(operands.slope)
        if operands.score is ADDITIVE:  # GAT's operator has no scale, so that goes into its two slopes
            options = ADDITIVE, (scale, run(operator.mul, scale, slope)), 1.0, rate, graph
        else:
            options = operands.score, (1.0, slope), scale if operands.score is DOT else 1.0, rate, graph  # type: ignore[assignment]
        if summed is None:
            shape = [run.size(group) for group in (*lead, self.nodes(columns), heads, ())]
            zeros = functools.partial(torch.zeros, dtype=self.dtype, device=self.device)
            value = inputs[0] if operands.score.has_channels else run(zeros, shape)
            return Array(run(_weights, *options, value, *inputs), (*pairs, heads))
        (values, keep), array = summed, self.value(summed[0])
        channels = tuple(k for k in array.order if k not in (*trailing, *self.batch, rows, columns))
        is_source = values == operands.src and channels == operands.channels and operands.score.has_channels
        value = inputs[0] if is_source else on_nodes(values, self.pairs.other(keep), [heads, channels])
        if keep is rows:
            out = run(_attention, *options, value, *inputs)
        else:
            out = run(_shared_out, *options, run.size([columns]), value, *inputs)
        return Array(out, (*lead, self.nodes(keep), heads, channels))

    def _numeric(self, term: Any) -> Any:
        """Arithmetic on constants, as a float or as the variable of one."""
        if not isinstance(term, ir.Map):
            return self.run(float, self._number(term)) if number(term) is None else number(term)
        args, function = [self._numeric(arg) for arg in term.args], ir.FUNCTIONS[term.name]
        return function(*args) if all(isinstance(arg, float) for arg in args) else self.run(function, *args)

    def _check_dense(self, operands: Operands, terms: list[Term | None], has_more: bool) -> None:
        # With dropout, edge terms or returned weights, a dot product would list nearly all pairs, which is
        # slower than the user's matrix products.
        if operands.score is DOT and (has_more or any(terms)):
            raise Unfusable(NEEDS_SPARSE)
        if any(holds(term, Softmax) for term in terms if term is not None):
            raise Unfusable(NEEDS_SPARSE)

    def _leading_heads(
        self, operands: Operands, heads: Sequence[Label], terms: list[Term | None]
    ) -> tuple[Label, ...]:
        """Those of `heads` that are passed as samples, which spares a copy of a term over all pairs.

        They lie ahead of the nodes in that term. Or else the term lacks them, and has other heads: the
        kernels share a term among all samples or all heads, but not among some heads.
        """
        if self.edges is not None:
            return ()
        arrays = [self.value(term) for term in terms if term is not None and self.pairs.side(term) == "ij"]
        order = max((array.order for array in arrays), key=len, default=(self.rows,))
        leading = tuple(label for label in order[: order.index(self.rows)] if label in heads)
        lacking = tuple(label for label in heads if label not in order)
        outer = leading or (lacking if len(lacking) < len(heads) else ())
        # GATv2's `att` has an axis of heads, and none of samples.
        return outer if operands.att is None or operands.att.labels.isdisjoint(outer) else ()


def _has_infinity(term: Term) -> bool:
    """Whether the term has an infinite constant. For a row of -inf the kernels give zeros, and torch NaN."""
    return any(abs(number(part) or 0) == torch.inf for part in walk(term))


def _with_axis(graph: Graph) -> Graph:
    mask: Any = graph._structure
    return mask_graph(mask._replace(bits=mask.bits.unsqueeze(1)))


def _attention(
    score: Score, slopes: Any, scale: float, rate: float, graph: Any, *inputs: Any, **more: Any
) -> Tensor:
    run, call, batch = prepare(
        score, Inputs(*inputs), graph, rate, more.pop("weights", False), slopes, scale, **more
    )
    return shaped(run(), call, batch)


def _weights(*arguments: Any) -> Tensor:
    return _attention(*arguments, weights=True)[1]


def _shared_out(
    score: Score, slopes: Any, scale: float, rate: float, graph: Any, count: int, *inputs: Any
) -> Tensor:
    seed = draw_seed(inputs[0].device) if rate else None
    return shared_out(
        functools.partial(_attention, score, slopes, scale, rate, graph, seed=seed), count, *inputs
    )
