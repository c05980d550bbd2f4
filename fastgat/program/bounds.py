"""Bounds on terms, from the largest entries of the nodes' tensors, and the checks that use them."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.reference.program import Reference
from fastgat.program.ir import (
    Constant,
    Input,
    Join,
    Lookup,
    Map,
    Noise,
    Sum,
    Term,
    Unfusable,
    name_of,
    number,
)
from fastgat.program.masks import Check

_AT_MOST_ONE = ("tanh", "sigmoid", "sin", "cos", "erf", "sign", "hardsigmoid")
# Each of these functions is at most |x| + 2, times the largest of 2 and its other arguments.
_LINEAR = ("elu", "celu", "gelu", "silu", "mish", "softplus", "hardswish", "hardtanh", "clamp", "clamp_min")
# Each of these is at most the sum of its arguments' bounds.
_ADDITIVE = ("add", "sub", "neg", "detach", "cast", "relu", "abs", "maximum", "minimum", "clamp_max")


def largest(tensor: Tensor) -> float:
    if not tensor.numel():
        return 0.0
    least, most = torch.aminmax(tensor.detach())
    return max(-least.item(), most.item())


def _smallest(tensor: Tensor, is_absolute: bool) -> float:
    least = (
        (tensor.detach().abs() if is_absolute else tensor.detach()).min().item() if tensor.numel() else 1.0
    )
    return least if least >= 0 else math.nan


def _require(bound: float, limit: float, reason: str) -> None:
    if not bound < limit:
        raise Unfusable(reason)


class Bounds:
    """Writes checks into an executor's script. A check that fails raises `Unfusable` there."""

    def __init__(self, executor: Reference) -> None:
        self.executor, self.run = executor, executor.run
        self.known: dict[tuple[Term, bool], Any] = {}

    def require(self, check: Check) -> None:
        parts = [self.run(operator.mul, 2, self.of(term, True)) for term in check.far]
        parts += [] if check.near is None else [self.of(check.near, False)]
        self.run(_require, self.run(sum, parts), check.limit, check.reason)

    def of(self, term: Term, is_far: bool) -> Any:
        """An upper bound of |term| on the edges, or with `is_far` on all pairs."""
        is_far = is_far and self.executor.pairs.side(term) == "ij"
        if (term, is_far) not in self.known:
            self.known[term, is_far] = self._bound(term, is_far)
        return self.known[term, is_far]

    def _bound(self, term: Term, is_far: bool) -> Any:
        run, executor = self.run, self.executor
        if (value := number(term)) is not None:
            return abs(value) if math.isfinite(value) else 0.0  # no kernel gets an infinite constant
        if isinstance(term, Constant):
            return run(abs, run.sizes[term.value])
        if term.dtype == torch.bool:
            return 1.0
        if isinstance(term, Noise):
            return 1 / max(1 - term.rate, 1e-9)
        if isinstance(term, Input) and is_far:
            return run(largest, executor.whole(term).var)
        if executor.pairs.side(term) == "ij" and not isinstance(term, Input):
            try:
                return self._from_operands(term, is_far)
            except Unfusable:
                if is_far:
                    raise
        return run(largest, executor.value(term).var)

    def _least(self, term: Term, is_absolute: bool = False) -> Any:
        """A lower bound of a sum or product of terms of the nodes, or NaN if one of them is negative."""
        if (value := number(term)) is not None:
            return value if value >= 0 else math.nan
        if self.executor.pairs.side(term) != "ij":
            return self.run(_smallest, self.executor.value(term).var, is_absolute)
        if name_of(term) not in ("add", "mul"):
            raise Unfusable("there is no bound for a divisor on the pairs that the mask removes", term)
        return self.run(sum if name_of(term) == "add" else math.prod, [*map(self._least, term.operands)])

    def _from_operands(self, term: Term, is_far: bool) -> Any:
        run, name = self.run, getattr(term, "name", None)

        def bounds(*terms: Term) -> list[Any]:
            return [self.of(part, is_far) for part in terms]

        if isinstance(term, Sum):
            return run(operator.mul, run.size(term.over), *bounds(term.arg))
        if isinstance(term, Lookup):
            return run(largest, self.executor.whole(term.table).var)
        if isinstance(term, Join) or name in _ADDITIVE or name == "where":
            return run(sum, bounds(*term.operands[name == "where" :]))
        if name == "mul":
            return run(math.prod, bounds(*term.operands))
        if name in _AT_MOST_ONE:  # adding 0 * bound passes a NaN on
            return run(lambda bound: 1 + 0 * bound, *bounds(term.operands[0]))
        if name == "exp":
            return run(lambda bound: math.exp(min(bound, 700)), *bounds(*term.operands))
        if name == "div" and (is_far or self.executor.pairs.side(term.operands[1]) != "ij"):
            divisor, is_node = term.operands[1], self.executor.pairs.side(term.operands[1]) != "ij"
            least = abs(number(divisor) or 0) or self._least(divisor, is_node)
            return run(
                lambda top, bottom: top / bottom if bottom > 0 else math.inf, *bounds(term.operands[0]), least
            )
        if isinstance(term, Map) and name in (*_LINEAR, "leaky_relu", "_prelu_kernel"):
            given = [abs(arg) for arg in term.args[1:] if isinstance(arg, (int, float))] + bounds(
                *term.operands[1:]
            )
            least = 2.0 if name in _LINEAR else 1.0
            return run(lambda x, *more: (x + 2) * max((least, *more)), *bounds(term.operands[0]), *given)
        if isinstance(term, Map) and name == "pow" and number(term.args[1]) in (2, 3):
            return run(lambda x: min(x, 1e100) ** term.args[1], *bounds(term.operands[0]))
        raise Unfusable(f"there is no bound for `{name}` on the pairs that the mask removes", term)
