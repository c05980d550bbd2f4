"""Arithmetic on sizes, which are ints or SymPy expressions. Nothing here adds a guard to compiled code."""

import functools
import math
from collections.abc import Iterable

import sympy

from fastgat.program.ir import Label, Size

# What a size that differs from call to call counts as, where sizes are ranked.
_TYPICAL = 1000


def size_of(labels: Iterable[Label]) -> Size:
    return math.prod([label.size for label in labels])


def is_symbolic(size: Size) -> bool:
    return isinstance(size, sympy.Basic)


def same(first: Size, second: Size) -> bool:
    return first == second or (is_symbolic(first) and is_symbolic(second) and quotient(first, second) == 1)


@functools.lru_cache(maxsize=1024)
def quotient(whole: Size, part: Size) -> Size | None:
    """`whole / part`, if that is a whole number in every call."""
    if not is_symbolic(whole):
        return whole // part if not is_symbolic(part) and part and whole % part == 0 else None
    ratio = sympy.cancel(whole / part)
    return None if sympy.denom(sympy.together(ratio)) != 1 else canonical(ratio)


def canonical(size: Size) -> Size:
    """The size as a Python number if it is constant, and else without floor divisions that are exact."""
    if is_symbolic(size) and size.free_symbols:
        size = size.replace(
            lambda part: type(part).__name__ in ("FloorDiv", "CleanDiv"),
            lambda part: part if (exact := quotient(*part.args)) is None else sympy.sympify(exact),
        )
    if not is_symbolic(size) or size.free_symbols:
        return size
    return int(size) if size.is_integer else float(size)


def estimate(size: Size) -> float:
    return float(size.subs(dict.fromkeys(size.free_symbols, _TYPICAL))) if is_symbolic(size) else size
