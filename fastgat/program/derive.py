"""The gradient of a program, which is again a program. So one engine gives derivatives of any order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fastgat.program import steps
from fastgat.program.steps import Program, Result, Step, fold, gather, pointwise, spread, take, total

where, exp = functools.partial(pointwise, "where"), functools.partial(pointwise, "exp")


def _larger(g: Step, a: Step, b: Step) -> tuple[Step, Step]:
    """The gradients of `maximum(a, b)`. Equal operands share g, as in torch."""
    share = where(pointwise("eq", a, b), g * 0.5, g)
    return where(a < b, 0, share), where(b < a, 0, share)


def _power(g: Step, y: Step, a: Step, b: Step) -> tuple[Step, Step]:
    by_base = where(pointwise("eq", b, 0), 0, g * b * pointwise("pow", a, b - 1))
    return by_base, where(pointwise("eq", a, 0) * (b >= 0), 0, g * y * pointwise("log", a))


# The pointwise operations. Each maps (upstream, result, *operands) to the operands' gradients, or None for 0.
SLOPES: dict[str, Callable[..., Sequence[Step | None]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b * y)),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * ((a > 0) - (a < 0)),),
    "sqrt": lambda g, y, a: (g / (y + y),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * (y + 1),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1),),
    "sin": lambda g, y, a: (g * pointwise("cos", a),),
    "cos": lambda g, y, a: (-(g * pointwise("sin", a)),),
    "erf": lambda g, y, a: (g * exp(-(a * a)) * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda g, y, a: (pointwise("sigmoid_slope", y, g),),
    "tanh": lambda g, y, a: (pointwise("tanh_slope", y, g),),
    # b * (1 - a) * a, and b * (1 - a * a)
    "sigmoid_slope": lambda g, y, a, b: (g * b * (1 - 2 * a), pointwise("sigmoid_slope", a, g)),
    "tanh_slope": lambda g, y, a, b: (g * b * a * -2, pointwise("tanh_slope", a, g)),
    "pow": _power,
    "atan2": lambda g, y, a, b: (g / (a * a + b * b) * b, -(g / (a * a + b * b) * a)),
    "maximum": lambda g, y, a, b: _larger(g, a, b),
    "minimum": lambda g, y, a, b: _larger(g, b, a),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    # 0 where a <= 0 and else b, so ReLU is gate(x, x)
    "gate": lambda g, y, a, b: (None, pointwise("gate", a, g)),
    # b where a > 0 and else b * c
    "leaky": lambda g, y, a, b, c: (None, pointwise("leaky", a, g, c), where(a > 0, 0, g * b)),
    # These have no gradient. "stop" returns its operand, like `detach`.
    **dict.fromkeys(("stop", "floor", "round", "gt", "ge", "eq"), lambda g, y, *args: [None] * len(args)),
}


def _untaken(g: Step, y: Step, x: Step) -> tuple[Step]:
    """The gradient of `take`. An entry that was taken several times gets the sum of its copies'."""
    copies: list[list[int]] = [[] for _ in range(x.width)]
    for position, entry in enumerate(y.params):
        if entry >= 0:
            copies[entry].append(position)
    most = max(1, *map(len, copies))
    entries = [own[k] if k < len(own) else -1 for k in range(most) for own in copies]
    return (fold(take(g, entries), 1, most, x.width),)


def _times_transposed(g: Step, matrix: Step, repeats: int, groups: int, depth: int, columns: int) -> Step:
    return steps.product(g, steps.transposed(matrix, groups, depth, columns), repeats, groups, columns, depth)


def _looked_up(g: Step, y: Step, ids: Step, table: Step) -> tuple[None, Step]:
    count, rows, columns = y.params
    numbers = spread(steps.make("iota", (), ids.place, rows), 1, count, rows)  # 0, 1, 2, ...
    return None, steps.outer(
        pointwise("eq", spread(ids, count, rows, 1), numbers), g, count, 1, rows, columns
    )


def _largest(g: Step, y: Step, x: Step, back: Callable[[Step], Step], join: Callable[[Step], Step]) -> Any:
    """The gradient of a maximum over edges or entries, which all that hold the maximum share.

    `back` spreads a result over the operand, and `join` sums the other way.
    """
    holds = pointwise("eq", x, back(y))
    return (where(holds, back(g / pointwise("maximum", join(holds), 1)), 0),)


_RULES: dict[str, Callable[..., Sequence[Step | None]]] = {
    **SLOPES,
    "gather": lambda g, y, x: (total("sum", g, x.place),),
    "sum": lambda g, y, x: (gather(g, x.place),),
    "max": lambda g, y, x: _largest(
        g, y, x, lambda t: gather(t, x.place), lambda t: total("sum", t, y.place)
    ),
    "peak": lambda g, y, x: (None,),
    "spread": lambda g, y, x: (fold(g, *y.params),),
    "fold": lambda g, y, x: (spread(g, *y.params),),
    "fold_max": lambda g, y, x: _largest(
        g, y, x, lambda t: spread(t, *y.params), lambda t: fold(t, *y.params)
    ),
    "take": _untaken,
    "product": lambda g, y, x, w: (_times_transposed(g, w, *y.params), steps.outer(x, g, *y.params)),
    "outer": lambda g, y, a, b: (_times_transposed(b, g, *y.params), steps.product(a, g, *y.params)),
    "lookup": _looked_up,
}


def gradients(pairs: Sequence[tuple[Step, Step]], wanted: Sequence[Step]) -> list[Step | None]:
    """For (step, its upstream gradient), the gradients of `wanted`, with None for one that is 0."""
    order, follows = steps.walk(step for step, _ in pairs), set(wanted)
    for step in order:
        if not follows.isdisjoint(step.args):
            follows.add(step)
    found: dict[Step, Step] = {}

    def add(step: Step, part: Step | None) -> None:
        if part is not None and step in follows:
            found[step] = found[step] + part if step in found else part

    for step, upstream in pairs:
        add(step, upstream)
    for step in reversed(order):
        if step in found and step.args:
            for arg, part in zip(step.args, _RULES[step.op](found[step], step, *step.args), strict=True):
                add(arg, part)
    return [found.get(step) for step in wanted]


def derivative(program: Program, needed: tuple[bool, ...], has_upstream: tuple[bool, ...]) -> Program:
    """The program of the gradients of the `needed` inputs.

    It takes the inputs, the saved totals, and the upstream gradients of the outputs that have one. Gradients
    that are 0 are left out, so each result's `like` tells whose it is.
    """
    if (known := program.derived.get((needed, has_upstream))) is not None:
        return known
    followed = [output.step for output, has in zip(program.outputs, has_upstream, strict=True) if has]
    first = len(program.inputs)
    more = [steps.given(k, s.place, s.width) for k, s in enumerate([*program.saved, *followed], first)]
    saved = dict(zip(program.saved, more, strict=False))
    places = [k for k, need in enumerate(needed) if need]
    pairs = list(zip(followed, more[len(saved) :], strict=True))
    grads = zip(places, gradients(pairs, [program.inputs[k] for k in places]), strict=True)
    found = {k: grad for k, grad in grads if grad is not None}
    roots = steps.replaced(list(found.values()), lambda step, args: saved.get(step))
    results = tuple(Result(root, like=k) for k, root in zip(found, roots, strict=True))
    known = program.derived[needed, has_upstream] = Program((*program.inputs, *more), results, program.dtype)
    return known
