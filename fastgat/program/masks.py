"""Finding the edges of a program over all pairs: those pairs that can have a weight other than 0."""

import math
from dataclasses import dataclass, field

import torch

from fastgat.program.ir import (
    Constant,
    Input,
    Label,
    Map,
    Noise,
    Pairs,
    Softmax,
    Sum,
    Term,
    Total,
    Unfusable,
    holds,
    name_of,
    number,
    rewritten,
    walk,
)
from fastgat.program.simplify import MASKING, Summands, added, factors, folded, summands

# A score this far below its row's largest has a weight of exactly 0 in float32, and of 1e-45 in float64.
VANISHING = 104.0
# Under an additive mask, a pair is an edge unless its entry is this far below its row's largest.
ADDITIVE_GAP = 5000.0
# The functions that give 0 for 0.
_KEEP_ZERO = ("nan_to_num", "abs", "relu", "neg", "detach", "cast", "sqrt", "tanh")


@dataclass(frozen=True)
class Check:
    """A condition on a call's values, without which skipping the masked pairs would change the result.

    The largest |near| on the edges, plus twice the largest of each of `far` on all pairs, must be below
    `limit`. NaN never is.
    """

    near: Term | None
    far: tuple[Term, ...]
    limit: float
    reason: str


@dataclass
class Masking:
    rows: Label  # the end whose nodes each normalise their edges
    term: Term  # the program as it is on the edges
    # A pair is an edge if all these hold. A `Map` named "additive" wraps a mask that is added to the scores.
    conditions: list[Term] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    # What the program gives on all pairs of a row without edges, or None if such a row cannot be fused.
    on_empty_rows: Term | None = None


@dataclass
class _Scores:
    """Masked scores.

    They are `kept` where `condition` holds, and elsewhere one of the numbers `fills`, plus perhaps the terms
    `beneath`, which were added after the fill.
    """

    condition: Term | None  # None holds everywhere
    kept: Term | None  # None if no pair is kept
    fills: list[float]
    beneath: list[Term]


def _logic(name: str, *args: Term | None) -> Term | None:
    known = [arg for arg in args if arg is not None]
    if len(known) < len(args):
        return known[0] if known and name == "and" else None
    return Map(name, tuple(known), torch.bool)


def _can_be_tested(condition: Term) -> bool:
    return not holds(condition, Total, Softmax, Noise)


def _split(term: Term, factor: float = 1.0) -> _Scores:
    parts = summands(term, factor)
    if len(parts) > 1 or parts[0][1] is not term:
        found = [_split(part, c) for c, part in parts]
        masked = [own for own in found if own.fills]
        if not masked or any(own.kept is None for own in found):
            return _Scores(None, added([(factor, term)]), [], [])
        condition = masked[0].condition
        for own in masked[1:]:
            condition = _logic("and", condition, own.condition)
        kept: Summands = [(1.0, own.kept) for own in found if own.kept is not None]
        beneath = [part for _, part in kept] if len(found) > 1 else found[0].beneath
        kept = [part for part in kept if number(part[1]) != 0] or kept[:1]
        return _Scores(condition, added(kept), [fill for own in masked for fill in own.fills], beneath)
    if (value := number(term)) is not None and factor * value <= -MASKING:
        return _Scores(None, None, [factor * value], [])
    if name_of(term) in ("where", "fill_data") and _can_be_tested(test := term.operands[0]):
        yes, no = (_split(arg, factor) for arg in term.operands[1:])
        fills, beneath = yes.fills + no.fills, yes.beneath + no.beneath
        when = _logic("and", test, yes.condition), _logic("and", _logic("not", test), no.condition)
        if yes.kept is None or no.kept is None:
            return _Scores(when[yes.kept is None], yes.kept or no.kept, fills, beneath)
        if fills and name_of(term) == "where":
            return _Scores(_logic("or", *when), term.with_operands([test, yes.kept, no.kept]), fills, beneath)
    return _Scores(None, added([(factor, term)]), [], [])


def conjuncts(condition: Term | None, value: bool = True) -> list[Term]:
    """Conditions that all hold exactly where this one is `value`. `x != 0` has one spelling."""
    if condition is None:
        return []
    name, args = name_of(condition), condition.operands
    if name == "not":
        return conjuncts(args[0], not value)
    if name == ("and" if value else "or"):
        return [part for arg in args for part in conjuncts(arg, value)]
    if name == "cast" and torch.bool in (condition.dtype, args[0].dtype):
        return conjuncts(args[0], value)
    if name in ("eq", "ne") and number(args[1]) == 0:
        return conjuncts(args[0], value == (name == "ne"))
    if condition.dtype != torch.bool:
        condition = Map("ne", (condition, Constant(0, condition.dtype)), torch.bool)
    return [condition if value else Map("not", (condition,), torch.bool)]


def is_fixed(term: Term) -> bool:
    """Whether the term is computed from inputs such as an adjacency alone, and takes no gradient."""
    inputs = [part.source for part in walk(term) if isinstance(part, Input)]
    is_simple = _can_be_tested(term) and not holds(term, Sum, "exp")
    return bool(inputs) and is_simple and not any(value.is_learned or value.needs_grad for value in inputs)


def _additive(scores: Term, columns: Label) -> tuple[Summands, Summands]:
    """The summands that may be an additive mask, and the others."""
    parts = summands(scores)
    mask = [(c, t) for c, t in parts if columns in t.labels and is_fixed(t) and not holds(t, "leaky_relu")]
    return (mask, [part for part in parts if part not in mask]) if len(mask) < len(parts) else ([], parts)


def _support(term: Term, pairs: Pairs) -> list[Term]:
    """Conditions that hold wherever the term is not 0."""
    top, bottom = factors(term)
    if len(top) != 1 or bottom:
        return list(dict.fromkeys(condition for part in top for condition in _support(part, pairs)))
    term, name = top[0], name_of(top[0])
    if isinstance(term, Softmax) or name == "exp":
        found = _split(term.operands[0])
        conditions = conjuncts(found.condition)
        if isinstance(term, Softmax) and found.kept is not None:
            mask = _additive(found.kept, pairs.other(term.keep))[0]
            conditions += [Map("additive", (added(mask),), torch.bool)] if mask else []
        return conditions
    if is_fixed(term):
        return conjuncts(term) if pairs.side(term) else []
    if name == "where" and 0 in (values := [number(arg) for arg in term.operands[1:]]):
        test, kept = term.operands[0], term.operands[2 if values[0] == 0 else 1]
        return (conjuncts(test, values[0] != 0) if _can_be_tested(test) else []) + _support(kept, pairs)
    return _support(term.operands[0], pairs) if name in _KEEP_ZERO else []


def _assuming(term: Term, conditions: list[Term], truth: bool) -> Term:
    """The term on the pairs where each of the conditions is `truth`."""

    def rule(own: Term) -> Term:
        if own.dtype == torch.bool and own.labels:
            for value in (True, False):
                if len(found := conjuncts(own, value)) == 1 and found[0] in conditions:
                    return Constant(value == truth, torch.bool)
        if not truth and own.labels and conjuncts(own) == conditions:
            return Constant(0.0, own.dtype)
        return folded(own) if not truth or name_of(own) in ("where", "cast", "not") else own

    return rewritten(term, rule)


def _limit(dtype: torch.dtype) -> float:
    """The size of a score below which `exp` neither overflows nor vanishes, and nor does a ratio of two."""
    return math.log(torch.finfo(dtype).max) / 2 - 2


def masking_of(term: Term, pairs: Pairs) -> Masking:
    """Finds the mask of a sum over the sources, or of weights that are wanted on all pairs."""
    reductions = [part for part in walk(term) if isinstance(part, (Softmax, Total))]
    inner = [part for part in reductions if part is not term or isinstance(part, Softmax)]
    first = next((part for part in inner if isinstance(part, Softmax) or part.kind == "sum"), None)
    if first is None or first.keep is None:
        raise Unfusable("the weights are normalised in a way that needs all pairs")
    if any(part.keep not in (first.keep, None) for part in inner):
        raise Unfusable("the weights are normalised along both axes")
    conditions = _support(first if isinstance(first, Softmax) else first.arg, pairs)
    masking = Masking(first.keep, term, conditions)
    for part in [*reductions, *[term] * (term not in reductions)]:
        if isinstance(part, Total) and part.kind != "sum":
            found = conjuncts(_split(part.arg).condition)
        else:
            found = _support(part.arg if isinstance(part, Total) else part, pairs)
        if not set(conditions) <= set(found) or (isinstance(part, Softmax) and set(found) != set(conditions)):
            raise Unfusable("the pairs that the mask removes count again in a later step", part)

    def without_fills(own: Term) -> Term:
        is_peak = isinstance(own, Total) and own.kind != "sum"
        if isinstance(own, Softmax) or is_peak or name_of(own) == "exp":
            return own.with_operands([_checked(own, masking, pairs)])
        return own

    masking.term = _assuming(rewritten(term, without_fills), conditions, True)
    if conditions:
        masking.on_empty_rows = _on_empty_rows(term, first, conditions)
        # Off the edges the user's code multiplies by 0, which passes a NaN on. Skipping those pairs would
        # not.
        top, bottom = factors(term.arg if isinstance(term, Total) else term)
        if any(pairs.side(part) == "ij" for part in bottom):
            raise Unfusable("the weights are divided by a term of each pair")
        others = [part for part in top if pairs.side(part) and name_of(part) != "exp"]
        others = [part for part in others if pairs.side(part) != "ij" or not _support(part, pairs)]
        masking.checks.append(Check(None, tuple(others), math.inf, "a value or a weight is NaN or infinite"))
    return masking


def _checked(term: Term, masking: Masking, pairs: Pairs) -> Term:
    """The scores of a softmax, `exp` or maximum without their fills. Appends the checks that allow this."""
    scores = term.operands[0]
    found = _split(scores)
    if found.kept is None or not set(conjuncts(found.condition)) <= set(masking.conditions):
        return scores
    if pairs.side(scores) != "ij" and not isinstance(term, Softmax):
        return scores
    mask, rest = _additive(found.kept, pairs.other(masking.rows)) if isinstance(term, Softmax) else ([], [])
    fill = max(found.fills, default=-math.inf)
    # Under an additive mask alone, the edges are found relative to their row's largest entry.
    near = added(rest) if mask and fill == -math.inf else found.kept
    limit, reason = torch.finfo(term.dtype).max, "a score is NaN or infinite"
    if found.fills and -fill - VANISHING < limit:
        limit, reason = -fill - VANISHING, f"scores may come close to the mask's fill of {fill:g}"
    far = tuple(found.beneath) if not mask else ()
    if mask:
        masking.checks.append(
            Check(None, (added(rest),), ADDITIVE_GAP - VANISHING, "scores may outweigh the mask")
        )
    if name_of(term) == "exp" and masking.conditions and not found.fills:
        near, far, limit, reason = None, (scores,), 2 * _limit(term.dtype), "`exp` may overflow or vanish"  # type: ignore[assignment]
    elif isinstance(term, Softmax) and not term.is_shifted:
        near, limit, reason = (
            found.kept,
            min(limit, 2 * _limit(term.dtype) - 10),
            "`exp` may overflow or vanish",
        )
    masking.checks.append(Check(near, far, limit, reason))
    return found.kept


def _on_empty_rows(term: Term, first: Softmax | Total, conditions: list[Term]) -> Term | None:
    found = _split(first.arg)
    is_additive = name_of(conditions[-1]) == "additive"
    fills = {-math.inf} if is_additive and len(conditions) == 1 else set(found.fills)
    is_uniform = len(fills) == 1 and (fills == {-math.inf} or not (found.beneath or is_additive))
    # A finite fill written through `.data` lets a gradient reach the scores under it, and one under a
    # logsumexp rounds the row's sum away. Neither can be reproduced.
    if fills != {-math.inf} and (holds(first, "fill_data") or not getattr(first, "is_exact", True)):
        return None
    if isinstance(first, Softmax) and is_uniform and (len(conditions) == 1 or not is_additive):
        level = first.with_operands([Constant(fills.pop(), first.dtype)])
        term = rewritten(term, lambda own: level if own == first else own)
    return _assuming(term, conditions if len(conditions) == 1 else [], False)
