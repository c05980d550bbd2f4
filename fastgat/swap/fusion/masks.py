"""Finding the edges of dense attention: the pairs to which a fill or an additive mask leaves a weight."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastgat.graph import Graph, cache
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.graph.packing import pack
from fastgat.swap.fusion.domains import Rows
from fastgat.swap.fusion.form import Form
from fastgat.swap.fusion.terms import (
    MASKING,
    Label,
    Leaf,
    Term,
    choice,
    magnitude,
    number,
    size_of,
    summands,
    total,
)

# A mask is computed for some rows at a time: about a 64th of them, within these numbers of elements.
_LEAST_AT_ONCE, _MOST_AT_ONCE = 1 << 15, 1 << 22


@dataclass
class Masks:
    """`scores` are what remains on the edges."""

    form: Form
    scores: list[tuple[float, Term]] = field(default_factory=list)
    parts: list[tuple[Tensor, list[Label]]] = field(default_factory=list)  # bits [*lanes, rows or 1, words]
    fills: list[float] = field(default_factory=list)
    replaces: bool = True  # a fill is a pair's whole score, and is not added to it
    largest_bias: float = 0.0  # that an additive mask leaves on an edge
    biases: list[Term] = field(default_factory=list)

    def add_scores(self, parts: list[tuple[float, Term]], is_whole: bool = True) -> None:
        is_whole = is_whole and len(parts) == 1
        additive = []
        for c, term in parts:
            condition, chosen, other = choice(term) or (None, None, None)
            values = [self._constant(arg) for arg in (chosen, other)]
            blocks = [value is not None and c * value <= -MASKING for value in values]
            if condition is not None and sum(blocks) == 1:
                fill, kept = (values[0], other) if blocks[0] else (values[1], chosen)
                self.fills.append(c * fill)  # type: ignore[operator]
                self.replaces &= is_whole
                self.add_condition(condition, blocks[1])
                if isinstance(kept, Term):
                    self.add_scores(summands(kept, c), is_whole)
            else:
                additive.append((c, term))
        for c, term in additive:
            if not self._add_additive(c, term):
                self.scores.append((c, term))

    def _constant(self, thing: Any) -> float | None:
        """Also of a fill that was made as a tensor over all pairs, such as `-9e15 * torch.ones(n, n)`."""
        if (
            not isinstance(thing, Term)
            or not thing.labels
            or thing.holds - {"leaf", "map", "mul", "neg", "cast", None}
        ):
            return number(thing)
        if _needs_grad(thing) or any(leaf.amin() != leaf.amax() for leaf in _leaves(thing)):
            return None
        return float(Rows(self.form, 0, 1).value(thing).tensor.flatten()[0])

    def _add_additive(self, c: float, term: Term) -> bool:
        """Whether the term was only a mask."""
        if self.form.j not in term.labels or term.holds & {"sum", "noise", "lookup", "leaky_relu", "join"}:
            return False
        if abs(c) * magnitude(term) < MASKING:
            return False
        fill, largest = -math.inf, 0.0

        def is_edge(values: Tensor) -> Tensor:
            nonlocal fill, largest
            blocked = values <= -MASKING
            fill = max(fill, float(values.masked_fill(~blocked, -math.inf).max()))
            kept = float(values.masked_fill(blocked, 0).abs().max())
            largest = max(largest, math.inf if math.isnan(kept) else kept)
            return ~blocked

        self._add_by_rows(total([(c, term)]), is_edge)
        self.fills.append(fill)
        self.replaces = False
        self.largest_bias += largest
        self.biases.append(term)
        return not largest and not _needs_grad(term)

    def add_condition(self, term: Term, holds: bool) -> None:
        """Edges are the pairs on which the term is other than 0, or without `holds`, on which it is 0."""
        name, args = term.name, term.args
        are_flags = all(isinstance(arg, Term) and arg.dtype == torch.bool for arg in args)
        is_against_zero = len(args) == 2 and isinstance(args[0], Term) and number(args[1]) == 0
        if name == "not" and are_flags:
            self.add_condition(args[0], not holds)
        elif name == ("and" if holds else "or") and are_flags:
            for arg in args:
                self.add_condition(arg, holds)
        elif name == "cast" and (are_flags or term.dtype == torch.bool):
            self.add_condition(args[0], holds)
        elif name in ("eq", "ne") and is_against_zero:
            self.add_condition(args[0], holds == (name == "ne"))
        else:
            is_positive = is_against_zero and name == ("gt" if holds else "le")
            leaf = args[0] if is_positive else term if holds else None
            lanes = self._lanes(term)
            if (
                type(leaf) is Leaf
                and leaf.order == (*lanes, self.form.i, self.form.j)
                and leaf.tensor.is_contiguous()
            ):
                self.parts.append((pack(leaf.tensor.detach(), is_positive), lanes))
            else:
                self._add_by_rows(term, lambda values: values != 0 if holds else values == 0)

    def _lanes(self, term: Term) -> list[Label]:
        return [label for label in self.form.lanes if label in term.labels]

    def _add_by_rows(self, term: Term, is_edge: Any) -> None:
        form, lanes = self.form, self._lanes(term)
        rows, width = form.i.size if form.i in term.labels else 1, size_of([*lanes, form.j])
        step = max(min(max(rows * width // 64, _LEAST_AT_ONCE), _MOST_AT_ONCE) // width, 1)
        blocks = []
        with torch.no_grad():
            for start in range(0, rows, step):
                domain = Rows(form, start, min(step, rows - start))
                groups = (*[[label] for label in lanes], [domain.rows], [form.j])
                blocks.append(pack(is_edge(domain.value(term).arranged(*groups)).contiguous(), False))
        self.parts.append((torch.cat(blocks, -2) if len(blocks) > 1 else blocks[0], lanes))
        cache.stands_for(self.parts[-1][0], max(_leaves(term), key=Tensor.numel, default=blocks[0]))

    def graph(self) -> tuple[Graph | None, list[Label]]:
        """The pairs that all masks allow, and the lanes in which they differ, which make its batch axis."""
        if not self.parts:
            return None, []
        batch = [label for label in self.form.lanes if any(label in lanes for _, lanes in self.parts)]
        aligned = [
            bits.view(*[label.size if label in lanes else 1 for label in batch], *bits.shape[-2:])
            for bits, lanes in self.parts
        ]
        bits = aligned[0]
        for other in aligned[1:]:
            bits = bits & other
        bits = bits.expand(*[label.size for label in batch], self.form.i.size, -1).contiguous()
        if bits.data_ptr() != aligned[0].data_ptr():
            cache.stands_for(bits, aligned[0])
        return mask_graph(Mask.from_bits(bits.flatten(0, -3) if batch else bits, self.form.j.size)), batch

    def clears(self, bound: float) -> bool:
        """Whether scores within this bound leave the masked pairs no weight at all, also in float64."""
        return max(self.fills, default=-math.inf) + 2 * (bound + self.largest_bias) < -100

    def bound(self) -> float:
        return sum(abs(c) * magnitude(term) for c, term in self.scores if term not in self.biases)


def _leaves(term: Term) -> list[Tensor]:
    return [term.tensor] if type(term) is Leaf else [leaf for part in term.terms for leaf in _leaves(part)]


def _needs_grad(term: Term) -> bool:
    if type(term) is Leaf:
        return term.tensor.requires_grad
    return term.dtype.is_floating_point and term.name != "detach" and any(map(_needs_grad, term.terms))


def masks_of(form: Form) -> Masks:
    masks = Masks(form)
    masks.add_scores(form.scores or [])
    for prior in form.priors:
        # A zero that takes a gradient is an edge all the same.
        if form.j in prior.labels and "noise" not in prior.holds and not _needs_grad(prior):
            masks.add_condition(prior, True)
    return masks
