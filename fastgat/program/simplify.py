"""Rewriting a program into an equal one that does more of its work on the nodes, and names its softmax."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from fastgat.program.ir import (
    FUNCTIONS,
    Constant,
    Input,
    Join,
    Label,
    Lookup,
    Map,
    Noise,
    Pairs,
    Pick,
    Softmax,
    Sum,
    Term,
    Total,
    holds,
    name_of,
    number,
    rewritten,
)
from fastgat.program.labels import Opaque
from fastgat.program.sizes import estimate, size_of

# A score of -MASKING or less masks its pair. A factor of this size, as in `(1 - adj) * -1e9`, makes an
# additive mask, which is not multiplied out, since that would round the scores away.
MASKING = 200.0
# Beside a row's sum of at least 1, a smaller epsilon is lost even in float64.
_NEGLIGIBLE = 1e-15
# A row of up to this many numbers may be a position in space. For those, (p_i - p_j) @ w rounds far less than
# p_i @ w - p_j @ w, and costs no more.
MAX_COORDINATES = 4

Summands = list[tuple[float, Term]]
Factors = tuple[list[Term], list[Term]]


def cast(term: Term, dtype: torch.dtype) -> Term:
    """The term in `dtype`. Floats are left alone, since a program computes all of them in one type."""
    if term.dtype == dtype or (term.dtype.is_floating_point and dtype.is_floating_point):
        return term
    if isinstance(term, Constant) and dtype.is_floating_point:
        return Constant(term.value if number(term) is None else number(term), dtype)
    return Map("cast", (term,), dtype)


def summands(term: Term, factor: float = 1.0) -> Summands:
    """The term as a sum of terms with constant factors."""
    if not isinstance(term, Map) or term.op is not None or abs(factor) >= MASKING:
        return [(factor, term)]
    name, args = term.name, term.args
    if name in ("add", "sub"):
        return summands(args[0], factor) + summands(args[1], factor if name == "add" else -factor)
    if name == "neg":
        return summands(args[0], -factor)
    if name in ("mul", "div") and (c := number(args[1])) and math.isfinite(c):
        return summands(args[0], factor * c if name == "mul" else factor / c)
    if name == "mul" and (c := number(args[0])) and math.isfinite(c):
        return summands(args[1], factor * c)
    return [(factor, term)]


def added(parts: Summands) -> Term:
    scaled = [t if c == 1 else Map("mul", (t, Constant(c, t.dtype)), t.dtype) for c, t in parts]
    return functools.reduce(lambda a, b: Map("add", (a, b), a.dtype), scaled)


def factors(term: Term) -> Factors:
    """The term as a product over a product."""
    if not isinstance(term, Map) or term.op is not None or term.name not in ("mul", "div"):
        return ([], []) if number(term) == 1 else ([term], [])
    (top, bottom), second = factors(term.args[0]), factors(term.args[1])
    above, below = second if term.name == "mul" else second[::-1]
    if term.also and below:  # `also` pins the quotient to the edges, so it must pin the divisors too
        below = [dataclasses.replace(t, also=term.also) if isinstance(t, Map) else t for t in below]
    return top + above, bottom + below


def multiplied(top: Sequence[Term], bottom: Sequence[Term] = ()) -> Term:
    def product(terms: Sequence[Term]) -> Term:
        # Factors with few labels are multiplied first, which keeps the intermediate results small.
        ranked = sorted(terms, key=lambda term: len(term.labels)) or [Constant(1.0, torch.float32)]
        return functools.reduce(lambda a, b: Map("mul", (a, b), b.dtype), ranked)

    return Map("div", (product(top), product(bottom)), bottom[0].dtype) if bottom else product(top)


def sliced(term: Term, label: Label, start: int, part: Label | None) -> Term:
    """The term's entries of `label` from `start` on, as the axis `part`.

    With no `part`, the entry `start`.
    """

    def picked(item: Label | Pick) -> Label | Pick:
        if item is label:
            return Pick(label.size, start, part)
        return Pick(item.size, item.start + start, part) if getattr(item, "label", None) is label else item  # type: ignore[union-attr]

    def rule(own: Term) -> Term:
        if isinstance(own, Input):
            return dataclasses.replace(own, axes=tuple(tuple(map(picked, group)) for group in own.axes))
        if isinstance(own, Noise) and label in own.order and part is None:
            order = tuple(k for k in own.order if k is not label)
            return dataclasses.replace(own, order=order, picks=(*own.picks, start))
        if isinstance(own, Join) and own.label is label and part is None and not any(own.own):
            return own.parts[start]
        is_whole = isinstance(own, Total) and own.keep is None
        if is_whole or (isinstance(own, (Noise, Join)) and label in own.labels - _inner_labels(own)):
            raise Opaque(own)
        return own

    return rewritten(term, rule) if label in term.labels else term


def _inner_labels(term: Term) -> frozenset[Label]:
    return frozenset().union(*[operand.labels for operand in term.operands])


def simplified(term: Term, pairs: Pairs) -> Term:
    def rule(own: Term) -> Term:
        if isinstance(own, Sum):
            return _contracted(own.arg, own.over, pairs)
        if name_of(own) == "exp":
            return _from_logarithm(own, pairs)
        if name_of(own) in ("mul", "div") and holds(own, Total):
            return _normalised(own, pairs)
        return own

    return rewritten(rewritten(term, rule), lambda own: _without_constants(own, pairs))


def _contracted(term: Term, over: tuple[Label, ...], pairs: Pairs) -> Term:
    """`Sum(term, over)`. W·[x_i, x_j, e] becomes three products, and W·(x_i + x_j) two."""
    if not over or pairs.side(term) != "ij":
        return _summed(term, over)
    top, bottom = factors(term)
    inside, outside = (
        [[t for t in ts if t.labels.isdisjoint(over) == out] for ts in (top, bottom)] for out in (0, 1)
    )
    if any(outside) and any(inside):
        return multiplied([_contracted(multiplied(*inside), over, pairs), *outside[0]], outside[1])
    for k, factor in enumerate(top):
        others = top[:k] + top[k + 1 :]
        if bottom or any(pairs.side(other) for other in others):
            continue
        if (
            isinstance(factor, Join)
            and factor.label in over
            and not any(holds(t, Noise, Join) for t in others)
        ):
            parts, start = [], 0
            for part, own in zip(factor.parts, factor.own, strict=True):
                rest = [sliced(other, factor.label, start, own) for other in others]
                labels = tuple(label for label in (*over, own) if label not in (factor.label, None))
                parts.append((1.0, _contracted(multiplied([part, *rest]), labels, pairs)))  # type: ignore[arg-type]
                start += 1 if own is None else own.size
            return added(parts)
        if isinstance(factor, Sum):  # (e·W)·a is e·(W·a)
            inner, below = factors(factor.arg)
            varying, shared = ([t for t in inner if bool(pairs.side(t)) == has] for has in (True, False))
            if not below and all(t.labels.isdisjoint(over) for t in varying):
                return _contracted(
                    multiplied([*varying, _summed(multiplied(shared + others), over)]), factor.over, pairs
                )
        # Positions may be large and close together, and their difference would round away after the product.
        is_offset = any(c < 0 for c, _ in summands(factor)) and estimate(size_of(over)) <= MAX_COORDINATES
        if len(parts := summands(factor)) > 1 and not is_offset:
            return added([(c, _contracted(multiplied([part, *others]), over, pairs)) for c, part in parts])
    return _summed(term, over)


def _summed(term: Term, over: tuple[Label, ...]) -> Term:
    """`Sum(term, over)`. Along an axis that the term lacks, that is a product with the axis's size."""
    own, missing = ([label for label in over if (label in term.labels) == has] for has in (True, False))
    term = Sum(term, tuple(own)) if own else term
    return multiplied([term, Constant(size_of(missing), term.dtype)]) if missing else term


def _undetached(term: Term) -> Term:
    return rewritten(term, lambda own: own.operands[0] if name_of(own) == "detach" else own)


def _shifted(exponent: Term, kind: str) -> tuple[Term, Total | None]:
    """For `scores - Total(kind)`, those two. For anything else, the term itself and None."""
    if name_of(exponent) == "sub":
        scores, shift = exponent.operands
        bare = _undetached(shift)
        if isinstance(bare, Total) and bare.kind == kind and bare.arg == _undetached(scores):
            return scores, bare
    return exponent, None


def _from_logarithm(term: Term, pairs: Pairs) -> Term:
    """The `exp` of a log-softmax, or of e - logsumexp(e), is a softmax."""
    exponent = term.operands[0]
    if name_of(exponent) == "log" and isinstance(exponent.operands[0], Softmax):
        return exponent.operands[0]
    scores, shift = _shifted(exponent, "logsumexp")
    if shift is None or shift.keep is None or exponent.operands[1] != shift.with_operands([scores]):
        return term
    return Softmax(scores, shift.keep, pairs, is_exact=False)


def _divisor(term: Term) -> tuple[Total, float] | None:
    """For a divisor such as `sum + 1e-16` or `sum.clamp_min(1e-9)`: that sum over edges, and its epsilon."""
    least = None
    if isinstance(term, Map) and term.name in ("clamp_min", "clamp") and term.args[2:] in ((), (None,)):
        term, least = term.args[0], number(term.args[1])
    parts = summands(term)
    sums = [part for c, part in parts if isinstance(part, Total) and part.kind == "sum" and c == 1]
    constants = [c * value for c, part in parts if (value := number(part)) is not None]
    if len(sums) != 1 or len(constants) != len(parts) - 1 or (least is not None and not 0 <= least <= 1):
        return None
    # A shifted softmax's sum is at least 1, so a floor of up to 1 counts as a negligible epsilon.
    return sums[0], abs(sum(constants)) + (0 if least is None else _NEGLIGIBLE)


def _normalised(term: Term, pairs: Pairs) -> Term:
    """Finds a softmax that is written out, also where the division follows the sum over the values."""
    top, bottom = factors(term)
    for below in bottom:
        if (found := _divisor(below)) is None:
            continue
        rest = [part for part in bottom if part is not below]
        for k, above in enumerate(top):
            if isinstance(above, Total) and above.kind == "sum" and above.keep is found[0].keep:
                inner = _normalised(multiplied([above.arg], [below]), pairs)
                return multiplied([*top[:k], above.with_operands([inner]), *top[k + 1 :]], rest)
        if (changed := _with_softmax(top, *found, pairs)) is not None:
            return multiplied(changed[0], rest + changed[1])
    return term


def _with_softmax(top: list[Term], total: Total, epsilon: float, pairs: Pairs) -> Factors | None:
    """`top / (total + epsilon)` in a better form, if there is one."""
    parts, divisors = factors(total.arg)
    masses = [part for part in parts if name_of(part) == "exp" or isinstance(part, Softmax)]
    if divisors or len(masses) != 1 or total.keep is None or any(part not in top for part in parts):
        return None
    mass, others = masses[0], list(top)
    others.remove(mass)
    scores, shift = _shifted(mass.operands[0], "max")
    if len(parts) == 1 and not isinstance(mass, Softmax):
        # On all pairs a `Softmax` gives NaN for a row without edges, as the quotient without an epsilon does.
        if shift is not None and shift.keep is total.keep and epsilon <= _NEGLIGIBLE:
            return [*others, Softmax(scores, total.keep, pairs)], []
        if pairs.edge is None and not epsilon and (shift is None or shift.keep is None):
            return [*others, Softmax(scores, total.keep, pairs, is_shifted=False)], []
    # In `exp(e - max) * adj`, the maximum is over all pairs. Without an epsilon it cancels, and is dropped.
    keep = mass.keep if isinstance(mass, Softmax) else shift and (shift.keep or total.keep)
    if pairs.edge is None and not epsilon and keep is total.keep and not holds(scores, "where"):
        unshifted = Map("exp", (scores,), mass.dtype)
        divisor = total.with_operands([multiplied([unshifted if part is mass else part for part in parts])])
        return [*others, unshifted], [divisor]
    return None


def _without_constants(term: Term, pairs: Pairs) -> Term:
    """Takes the factors that are the same on all edges of a node out of that node's sum."""
    if not isinstance(term, Total) or term.kind != "sum" or term.keep is None:
        return term
    top, bottom = factors(term.arg)
    sides = ("", "i" if term.keep is pairs.i else "j")
    outside = [part for part in top if pairs.side(part) in sides and not holds(part, Total, Lookup)]
    if not outside or len(outside) == len(top):
        return term
    return multiplied(
        [term.with_operands([multiplied([t for t in top if t not in outside], bottom)]), *outside]
    )


def folded(term: Term) -> Term:
    """One step of computing with constants, for `rewritten`. All that is not constant counts as finite."""
    values = [number(operand) for operand in term.operands]
    name, dtype = name_of(term), term.dtype
    if isinstance(term, (Total, Sum)) and getattr(term, "kind", "sum") == "sum" and values[0] is not None:
        return term.arg if values[0] == 0 or math.isnan(values[0]) else term
    if (
        isinstance(term, Softmax)
        and values[0] is not None
        and (values[0] == -math.inf or not term.is_shifted)
    ):
        return Constant(math.nan, dtype)
    if not isinstance(term, Map):
        return term
    if name == "where" and values[0] is not None:
        return term.args[1 if values[0] else 2]
    known = [value for value in values if value is not None]
    if name in ("mul", "div") and any(map(math.isnan, known)):
        return Constant(math.nan, dtype)
    if name == "mul" and 0 in known and all(map(math.isfinite, known)):
        return Constant(0.0, dtype)
    if len(known) < len(values) or name == "fill_data":
        return term
    tensors = [torch.tensor(number(arg)).to(arg.dtype) if isinstance(arg, Term) else arg for arg in term.args]
    run = term.op or FUNCTIONS.get(term.name, torch.clone)
    return Constant(run(*tensors, **dict(term.kwargs)).to(dtype).item(), dtype)
