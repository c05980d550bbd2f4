"""Finding the sums over pairs or edges in a traced graph, and reading each as a program.

To read through a value is to make its operation part of the program, so that its tensor is never computed.
The values in `kept` must stay inputs. `made` holds the labels of the axes, from one attempt to the next.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from fastgat import _dynamo
from fastgat.program.ir import (
    Axes,
    Constant,
    Input,
    Label,
    Map,
    Noise,
    Pairs,
    Placed,
    Softmax,
    Term,
    Total,
    Unfusable,
    flat,
    holds,
    name_of,
    walk,
)
from fastgat.program.labels import Opaque, Split, new_axis
from fastgat.program.lift import Reading, scatter_of
from fastgat.program.masks import is_fixed
from fastgat.program.simplify import factors, simplified
from fastgat.program.sizes import estimate, is_symbolic, same, size_of
from fastgat.program.trace import PRODUCTS, VIEWS, Value

# At most this many choices of two axes are tried as the pairs' targets and sources.
_MAX_ATTEMPTS = 8


@dataclass
class Found:
    """A program that computes the value `root`: `term`, with one axis for each group of labels in `axes`."""

    root: Value
    term: Term
    axes: Axes
    reading: Reading

    @property
    def draws(self) -> set[tuple[Value, tuple[int, ...]]]:
        """The masks of dropout that it draws."""
        return {(part.source, part.picks) for part in walk(self.term) if isinstance(part, Noise)}

    @property
    def total(self) -> Any:
        """Its outermost sum over the edges, or None if it has a row for each edge."""
        totals = [part for part in walk(self.term) if isinstance(part, Total) and part.arg.labels]
        return totals[-1] if totals and not self.reading.pairs.own <= set(flat(self.axes)) else None

    def read_as(self, value: Value) -> tuple[Axes, Term]:
        return next((axes, term) for (own, axes), term in self.reading.terms.items() if own is value)

    def is_attention(self, value: Value) -> bool:
        """Whether `value`, which the program reads through, is on the edges and no mere mask or bias."""
        (axes, term), pairs = self.read_as(value), self.reading.pairs
        inputs = [part for part in walk(term) if isinstance(part, Input) and part.dtype.is_floating_point]
        is_from_nodes = not is_fixed(term) and any(pairs.side(part) in ("i", "j") for part in inputs)
        is_computed = is_from_nodes or value.is_gathered or holds(term, Softmax, Total, Noise, Placed)
        return is_computed and pairs.own <= set(flat(axes))


def spine_of(root: Value) -> list[Value] | None:
    """The values from a node's result down to a sum that may be over pairs, edges or an edge's channels."""
    spine = [root]
    while True:
        value, is_first = spine[-1], len(spine) == 1
        if value.name in VIEWS | {"_to_copy"} or (value.name == "div" and is_first):
            source = value.args[0]
            if not isinstance(source, Value) or (source.node is not root.node and root.name != "div"):
                return None
            spine.append(source)
        elif (scatter := scatter_of(value)) is not None:
            is_sum = scatter.kind in ("sum", "mean", "max") and value.dtype.is_floating_point
            return spine if is_first and is_sum and scatter.source.is_gathered else None
        else:
            is_sum = value.name in PRODUCTS or value.name in ("sum", "mean")
            is_on_edges = len(root.gathered) == 1 and root.name != "div"
            is_weighted = any(operand.is_normalised for operand in value.operands)
            return spine if is_sum and (is_on_edges or is_weighted) else None


def read(spine: list[Value], kept: set[Value]) -> Found | None:
    """The program of the sum that ends `spine`, or None if that sum is not over pairs or edges.

    Raises `Unfusable` if it is, but no program can compute it without a tensor for each pair or message.
    """
    made: dict[Any, Any] = {"result": [new_axis(size) for size in spine[0].shape]}
    while True:
        axes = tuple(flat(label.atoms() for label in group) for group in made["result"])
        try:
            kind = (
                _over_edges if scatter_of(spine[-1]) else _over_channels if spine[0].gathered else _over_pairs
            )
            return kind(spine, axes, kept, made)
        except Split:
            continue


def _attempt(pairs: Pairs, spine: list[Value], axes: Axes, kept: set[Value], made: Any) -> Found:
    """Reads twice: an inner sum is read through only once the first pass found its operand on edges."""
    reading = Reading(pairs, spine, kept, made)
    reading.read(spine[0], axes)
    reading.terms.clear()
    return Found(spine[0], reading.read(spine[0], axes), axes, reading)


def _over_edges(spine: list[Value], axes: Axes, kept: set[Value], made: Any) -> Found | None:
    scatter = scatter_of(spine[0])
    assert scatter is not None
    # A softmax's denominator and its maximum are no programs of their own: they are read with the softmax.
    if (
        scatter.source.under_views().name == "exp"
        or math.prod(spine[0].shape) == spine[0].shape[scatter.axis]
    ):
        return None
    if (
        scatter.kind == "max"
        and not scatter.source.needs_grad
        and scatter.source.under_views() is not scatter.source
    ):
        return None
    try:
        (i,), count = axes[scatter.axis], scatter.source.shape[scatter.axis]
        pairs = Pairs(i, i, made.setdefault("edge", Label(count)))
        found = _attempt(pairs, spine, axes, kept, made)
    except (Opaque, ValueError, IndexError):
        raise Unfusable("the edges are not one list of indices for all samples and heads", spine[0]) from None
    if isinstance(messages := found.total.arg, Input) and pairs.edge in messages.labels:
        if messages.source in kept:
            return None
        name = _dynamo.name_of(messages.source.node)
        raise Unfusable(f"`{name}` makes a tensor for each edge and channel", messages.source)
    return _with_ends(found, i)


def _over_channels(spine: list[Value], axes: Axes, kept: set[Value], made: Any) -> Found | None:
    """Scores of listed edges that no sum has read, such as those of link prediction."""
    edges = [label for label in flat(axes) if same(label.size, spine[0].gathered[0])]
    if len(edges) != 1 or (edges[0],) not in axes:
        return None
    try:
        found = _attempt(Pairs(Label(0), Label(0), edges[0]), spine, axes, kept, made)
    except Opaque:
        return None
    if len(found.reading.pairs.indices) < 2:
        return None
    # Torch's sums begin with 0, so they never give -0, which a later `atan2` would tell apart.
    found.term = Map("add", (found.term, Constant(0.0, found.term.dtype)), found.term.dtype)
    return _with_ends(found, None)


def _with_ends(found: Found, i: Label | None) -> Found:
    """Chooses the sources' label: of those that the edges index, the one with the widest rows.

    If the targets' label `i` is None, they take the widest, and the sources the next.
    """
    pairs = found.reading.pairs
    inputs = [part for part in walk(found.term) if isinstance(part, Input)]

    def width(label: Label) -> tuple[bool, float]:
        own = [estimate(size_of(pairs.trailing(part))) for part in inputs if label in part.labels]
        return is_symbolic(label.size), max(own, default=0)

    ranked = sorted(
        pairs.indices.keys() - {i}, key=lambda label: (width(label), [*pairs.indices].index(label))
    )
    pairs.i = i or ranked.pop()
    pairs.j = ranked.pop() if ranked else Label(pairs.i.size)  # nothing is gathered but the targets' own rows
    pairs.indices.setdefault(pairs.j, pairs.indices[pairs.i])
    found.term = simplified(found.term, pairs)
    return found


def _over_pairs(spine: list[Value], axes: Axes, kept: set[Value], made: Any) -> Found | None:
    total, probe = spine[-1], Reading(Pairs(Label(0), Label(0)), spine, kept, made)
    if total.name in PRODUCTS:
        summed = probe.axis((total, 0), total.args[total.name in ("addmm", "baddbmm")].shape[-1])
    else:
        shape, dims = total.args[0].shape, total.args[1] if len(total.args) > 2 else None
        summed = flat(probe.axis((total, dim % len(shape)), shape[dim]) for dim in dims or ())
    present = {
        size: _dynamo.present_value(own)
        for value in (spine[0], *total.operands)
        for size, own in zip(value.shape, value.fake.shape, strict=True)
    }

    def rank(own: tuple[Label, Label]) -> tuple[bool, float]:
        """The two ends are most likely the two axes of one size, or else the largest two."""
        sizes = [present.get(label.size) or estimate(label.size) for label in own]
        return not same(own[0].size, own[1].size), -math.prod(sizes)

    ends = sorted(itertools.product(reversed(flat(axes)), summed), key=rank)
    refusal = None
    for i, j in ends[:_MAX_ATTEMPTS]:
        try:
            found = _attempt(Pairs(i, j), spine, axes, kept, made)
            found.term = simplified(found.term, found.reading.pairs)
            if _is_attention(found):
                return found
        except Unfusable as error:
            refusal = refusal or error
        except Opaque:
            continue
    if refusal is not None:
        raise refusal
    return None


def _is_attention(found: Found) -> bool:
    """Whether it sums values of the sources, under weights that are normalised from scores of both ends."""
    pairs = found.reading.pairs
    totals = [part for part in walk(found.term) if isinstance(part, Total) and part.keep is pairs.i]
    values = [part for part in factors(totals[-1].arg)[0] if pairs.side(part) == "j"] if totals else []
    masses = [part for part in walk(found.term) if isinstance(part, Softmax) or name_of(part) == "exp"]
    masses = [part for part in masses if pairs.side(part) == "ij"]
    if not (values and masses and holds(totals[-1].arg, Softmax, Total)):
        return False
    inputs = [part for part in walk(*masses) if isinstance(part, Input) and part.dtype.is_floating_point]
    if any(pairs.side(part) in ("i", "j") or isinstance(part, Placed) for part in inputs):
        # The sources must depend on the call's arguments. In a classifier's softmax they are parameters.
        return any(
            pairs.side(part) == "j" and part.source.is_given
            for part in walk(found.term)
            if isinstance(part, Input)
        )
    scores = max(
        (part.source for part in inputs if pairs.side(part) == "ij"), key=lambda v: v.is_learned, default=None
    )
    if scores is None or not (same(pairs.i.size, pairs.j.size) or is_symbolic(pairs.j.size)):
        return False
    if scores.node.op == "placeholder":
        raise Unfusable("the scores arrive computed for all pairs", found.root)
    raise Unfusable(f"`{_dynamo.name_of(scores.node)}` needs the scores of all pairs", scores)


def weights_at(found: Found, value: Value, root: Value) -> Found | None:
    """A program for `value`, which `found` reads through, if it is one weight for each edge and head."""
    (axes, term), pairs = found.read_as(value), found.reading.pairs
    if (total := found.total) is None:
        return None
    trailing = frozenset().union(
        *[pairs.trailing(part) for part in factors(total.arg)[0] if pairs.side(part) == "ij"]
    )
    if pairs.side(term) != "ij" or not set(flat(axes)) - pairs.own == pairs.trailing(term) <= trailing:
        return None
    return Found(root, simplified(term, pairs), axes, found.reading)
