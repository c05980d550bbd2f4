"""Finding the parts of attention in a formula: values, softmax, masks and further weights."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from fastgat.swap.deferral.nodes import Node, Unfusable
from fastgat.swap.fusion.reading import Reading
from fastgat.swap.fusion.terms import Label, Leaf, Term, factors, is_normalising, number, size_of, summands


@dataclass
class Form:
    """out_i = Σ_j weights_ij · mass_ij / (Σ mass along `axis` + epsilon) · values_j, where
    mass_ij = priors_ij · exp(scores_ij - shift).

    `axis` is j, unless each source shares itself out. Without `scores` there are only `weights`.
    """

    i: Label
    j: Label
    edge_labels: frozenset[Label]  # on listed edges, all others that differ from edge to edge
    lanes: list[Label]  # samples and heads
    channels: list[Label]
    values: list[Term]
    weights: tuple[list[Term], list[Term]]  # factors and divisors
    outside: tuple[list[Term], list[Term]]  # of the whole sum
    scores: list[tuple[float, Term]] | None = None
    axis: Label | None = None
    priors: list[Term] = field(default_factory=list)
    shift: str = "row"  # "none", "row" for the maximum along `axis`, "all" for that of all edges, or "other"
    is_shift_detached: bool = False
    epsilon: float = 0.0
    softmax: Term | None = None
    is_cleaned: bool = False  # the author's own code replaces NaN in the weights

    @property
    def softmax_node(self) -> Node | None:
        return None if self.softmax is None else self.softmax.node

    def side(self, term: Term) -> str:
        """Which ends of an edge the term depends on: "", "i", "j" or "ij"."""
        labels = term.labels
        return "ij" if labels & self.edge_labels else "i" * (self.i in labels) + "j" * (self.j in labels)


def find(reading: Reading) -> Form:
    top, bottom = factors(reading.term)
    sums = [term for term in top if term.kind == "total"]
    if len(sums) != 1:
        raise Unfusable("the result is not one weighted sum", reading.root)
    inner_top, inner_bottom = factors(sums[0].args[0])
    top, bottom = [term for term in top if term is not sums[0]] + inner_top, bottom + inner_bottom
    i, j = _ends(reading, sums[0], top)
    listed = frozenset({reading.edge, *reading.indices} - {i, j, None})
    form = Form(i, j, listed, [], [], [], ([], []), ([], []))  # type: ignore[arg-type]
    form.is_cleaned = "nan_to_num" in reading.term.holds or "isnan" in reading.term.holds
    _take_normaliser(form, top, bottom, sums[0])

    for terms, place in ((top, 0), (bottom, 1)):
        for term in terms:
            side = form.side(term)
            if side == "j" and place == 0 and not term.holds & {"total", "max", "noise"}:
                form.values.append(term)
            elif "j" in side or term.holds & {"total", "max", "softmax"} or term.labels & set(sums[0].over):
                form.weights[place].append(term)
            else:
                form.outside[place].append(term)
    if not form.values:
        raise Unfusable("the attention is not multiplied with values of the sources", reading.root)

    order = [label for labels in reading.axes for label in labels] + [k for k in sums[0].over if k is not j]
    inside = [term for _, term in form.scores or ()] + form.priors
    weights = form.weights[0] + form.weights[1]
    in_weights = frozenset().union(*[term.labels for term in inside + weights])
    form.lanes = [label for label in order if label in in_weights and label is not i]
    form.channels = [label for label in order if label not in in_weights and label is not i]
    for term in weights:
        own = size_of(label for label in form.lanes if all(label not in part.labels for part in inside))
        if not form.channels and own > 1 and size_of(term.labels & set(form.lanes)) == size_of(form.lanes):
            raise Unfusable("each edge has a message of its own, which is not a source's values", term.node)
    if not in_weights <= {i, j, *listed, *form.lanes}:
        raise Unfusable("the sum is not over the sources of each target", reading.root)
    return form


def _ends(reading: Reading, total: Term, top: list[Term]) -> tuple[Label, Label]:
    """The labels of the targets and of the sources."""
    plain = [term for term in top if not is_normalising(term) and term.kind != "noise"]
    plain.sort(key=lambda term: -size_of(term.labels))
    if reading.edge is not None:
        ends = [[label for label in reading.indices if label in term.labels] for term in plain]
        found = [
            own[0]
            for own, t in zip(ends, plain, strict=True)
            if len(own) == 1 and reading.edge not in t.labels
        ]
        sources = [label for label in found if label is not total.by]
        if total.by is not None and sources:
            return total.by, sources[0]
        raise Unfusable("each edge has a message of its own, which is not a source's values", reading.root)
    j, sizes = reading.summed, reading.root.pairs.sizes
    weighing = frozenset().union(*[term.labels for term in top if is_normalising(term)])
    targets = [
        label for labels in reading.axes for label in labels if label in weighing and label.size in sizes
    ]
    for term in plain:
        lacking = [label for label in targets if label not in term.labels]
        if j is not None and j in term.labels and j in total.over and lacking:
            return max(reversed(lacking), key=lambda label: label.size), j
    raise Unfusable("the attention is not multiplied with values of the sources", reading.root)


def _axis_of(form: Form, term: Term) -> Label | None:
    """The end of the edges along which a softmax, a total or a maximum runs."""
    if term.by is not None:
        return form.j if term.by is form.i else form.i if term.by is form.j else None
    return term.over[0] if len(term.over) == 1 and term.over[0] in (form.i, form.j) else None


def _divisor(term: Term) -> tuple[Term, float] | None:
    """A total, and the small number that keeps it from 0."""
    if term.name == "clamp_min" and len(term.args) == 2 and (least := number(term.args[1])) is not None:
        # A row's largest term is 1 after the usual shift. With any other, -1 rules the kernels out.
        return (term.args[0], -1.0) if term.args[0].kind == "total" and 0 <= least <= 1 else None
    parts = summands(term)
    sums = [part for c, part in parts if part.kind == "total" and c == 1]
    constants = [c * value for c, part in parts if (value := number(part)) is not None]
    is_whole = len(sums) == 1 and len(constants) == len(parts) - 1 and sum(constants) >= 0
    return (sums[0], sum(constants)) if is_whole else None


def _take_normaliser(form: Form, top: list[Term], bottom: list[Term], outer: Term) -> None:
    """Moves the factors of a softmax, spelled in any way, from `top` and `bottom` into `form`."""
    for term in bottom:
        if (found := _divisor(term)) and (axis := _axis_of(form, found[0])):
            above, below = factors(found[0].args[0])
            above = [part for part in above if not _is_ones(part)]
            is_shared = not below and all(above.count(part) <= top.count(part) for part in above)
            if is_shared and _written_out(form, above, axis, found[1]):
                bottom.remove(term)
                for part in above:
                    top.remove(part)
                return
    softmaxes = [term for term in top if term.kind == "softmax" and _axis_of(form, term)]
    if softmaxes:
        form.softmax, form.axis = softmaxes[0], _axis_of(form, softmaxes[0])
        form.scores = summands(softmaxes[0].args[0])
        top.remove(softmaxes[0])
    elif outer.by is None:
        culprit = next((term for term in top + bottom if is_normalising(term)), outer)
        raise Unfusable(
            "the weights are changed after the softmax, or normalised in another way", culprit.node
        )


def _is_ones(term: Term) -> bool:
    return (
        type(term) is Leaf
        and not term.tensor.requires_grad
        and (term.tensor.is_meta or bool((term.tensor == 1).all()))
    )


def _written_out(form: Form, parts: list[Term], axis: Label, epsilon: float) -> bool:
    """Whether the product of `parts`, over its own total, is a softmax that can be computed stably."""
    exps = [
        part
        for part in parts
        if part.name == "exp" or (part.kind == "softmax" and _axis_of(form, part) is axis)
    ]
    priors = [part for part in parts if part not in exps]
    if len(exps) != 1 or any(part.holds & {"total", "max", "softmax"} for part in priors):
        return False
    scores, shift = summands(exps[0].args[0]), "none" if exps[0].name == "exp" else "other"
    for k, (c, term) in enumerate(scores):
        peak = _undetached(term)
        if peak.kind == "max" and c == -1 and axis not in peak.labels:
            del scores[k]
            is_own = shift == "none" and summands(_undetached(peak.args[0])) == scores
            is_global = bool(form.edge_labels) and not peak.labels and peak.by is None
            shift = (
                "row"
                if is_own and _axis_of(form, peak) is axis
                else "all"
                if is_own and is_global
                else "other"
            )
            form.is_shift_detached = peak is not term or peak.args[0].name == "detach"
            break
    is_rounded_away = epsilon <= max(torch.finfo(exps[0].dtype).eps, 1e-15) and shift == "row" and not priors
    if (
        epsilon
        and not is_rounded_away
        and (epsilon < 0 or shift == "other" or (shift == "row" and priors and not form.edge_labels))
    ):
        return False
    if any(term.holds & {"total", "max", "softmax"} for _, term in scores) or not math.isfinite(epsilon):
        return False
    form.scores, form.axis, form.priors, form.shift = scores, axis, priors, shift
    form.epsilon, form.is_cleaned = (
        0.0 if is_rounded_away else epsilon,
        form.is_cleaned or (epsilon > 0 and shift != "row"),
    )
    return True


def _undetached(term: Any) -> Term:
    return _undetached(term.args[0]) if term.name == "detach" else term
