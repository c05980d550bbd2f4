"""Torch's pointwise functions, written in the engine's few. Each has torch's gradient, also at its kinks.

The keys are the names of aten's operators and of `ir.FUNCTIONS`, and the arguments follow aten's schemas.
So an argument that aten allows to be a scalar may be a Python number and not a `Step`.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from fastgat.program.derive import exp, where
from fastgat.program.steps import Step, constant, pointwise

log, log1p, expm1, sqrt, sigmoid, tanh, erf, floor, magnitude, stop, equal = (
    functools.partial(pointwise, op)
    for op in ("log", "log1p", "expm1", "sqrt", "sigmoid", "tanh", "erf", "floor", "abs", "stop", "eq")
)


def truth(x: Any) -> Step:
    return 1 - equal(x, 0)


def trunc(x: Step) -> Step:
    return where(x < 0, -floor(-x), floor(x))


def _clamp(x: Step, low: Any = None, high: Any = None) -> Step:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _hardtanh(x: Step, low: float = -1, high: float = 1) -> Step:
    return where(x <= low, low, where(x >= high, high, x))


def _power(x: Any, n: Any) -> Step:
    if not isinstance(x, Step):
        return exp(n * math.log(x)) if x > 0 else pointwise("pow", x, n)
    n = n.number if isinstance(n, Step) and n.number is not None else n
    if isinstance(n, Step) or not (abs(n) == 0.5 or (0 < abs(n) <= 16 and n == int(n))):
        return pointwise("pow", x, n)
    if n < 0:
        return 1 / _power(x, -n)
    if n <= 1:
        return x if n == 1 else sqrt(x)
    half = _power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _elu(x: Step, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Step:
    return where(x > 0, x * scale, expm1(where(x > 0, 0, x) * input_scale) * (alpha * scale))


def _softplus(x: Step, beta: float = 1, threshold: float = 20) -> Step:
    is_linear = x * beta > threshold
    return where(is_linear, x, log1p(exp(where(is_linear, 0, x * beta))) / beta)


def _gelu(x: Step, approximate: str = "none") -> Step:
    if approximate == "tanh":
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def _logaddexp(a: Any, b: Any) -> Step:
    peak = stop(pointwise("maximum", a, b))
    shift = where(magnitude(peak) < math.inf, peak, 0)
    return log(exp(a - shift) + exp(b - shift)) + shift


def _asinh(x: Step) -> Step:
    """log(|x| + sqrt(x² + 1)) with the sign of x, in forms that neither cancel near 0 nor overflow."""
    sign = where(x < 0, -1, 1)
    is_large = x * sign > 1e8
    small, large = where(is_large, 0, x * sign), where(is_large, x * sign, 1)
    near = log1p(small + small * small / (1 + sqrt(1 + small * small)))
    return where(is_large, log(large) + math.log(2), near) * sign


def _xlogy(x: Any, y: Any) -> Step:
    """x log(y), which is 0 where x is, unless y is NaN."""
    like = x if isinstance(x, Step) else y
    x, y = (own if isinstance(own, Step) else constant(own, like.place, like.width) for own in (x, y))
    return x * log(where(equal(x, 0) * ((y <= 0) + equal(y, math.inf)), 1, y))


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Step:
    if rounding_mode == "floor":
        return pointwise("round", (a - _remainder(a, b)) / b)
    return trunc(a / b) if rounding_mode else a / b


def _remainder(a: Any, b: Any) -> Step:
    return a - floor(a / b) * b


def _nan_to_num(x: Step, nan: Any, posinf: float, neginf: float) -> Step:
    return where(
        equal(x, x), where(equal(x, math.inf), posinf, where(equal(x, -math.inf), neginf, x)), nan or 0
    )


_OWN = ("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos", "floor")

FORMULAS: dict[str, Callable[..., Step]] = {
    **{
        name: functools.partial(pointwise, name)
        for name in (*_OWN, "atan2", "maximum", "minimum", "where", "eq")
    },
    **{name: getattr(operator, name) for name in ("mul", "gt", "ge", "lt", "le")},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": _remainder,
    "fmod": lambda a, b: a - trunc(a / b) * b,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "pow": _power,
    "rsqrt": lambda x: 1 / sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logit": lambda x, eps=None: (lambda p: log(p / (1 - p)))(x if eps is None else _clamp(x, eps, 1 - eps)),
    "logaddexp": _logaddexp,
    "xlogy": _xlogy,
    "erfc": lambda x: 1 - erf(x),
    "tan": lambda x: pointwise("sin", x) / pointwise("cos", x),
    "atan": lambda x: pointwise("atan2", x, 1),
    "asin": lambda x: pointwise("atan2", x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: pointwise("atan2", sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "asinh": _asinh,
    "acosh": lambda x: log(x + sqrt((x - 1) * (x + 1))),
    "sinc": lambda x: where(
        equal(x, 0),
        1 - _power(x * math.pi, 2) / 6,
        (lambda t: pointwise("sin", t) / t)(where(equal(x, 0), 1, x * math.pi)),
    ),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    "ceil": lambda x: -floor(-x),
    "trunc": trunc,
    "frac": lambda x: x - trunc(x),
    "round": lambda x, decimals=0: pointwise("round", x * 10.0**decimals) / 10.0**decimals,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "nan_to_num": _nan_to_num,
    "relu": lambda x: pointwise("gate", x, x),
    **dict.fromkeys(("leaky_relu", "_prelu_kernel"), lambda x, slope=0.01: pointwise("leaky", x, x, slope)),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(_softplus(x, 1, 40)),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x, 1, 40),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, limit=0.5: where(magnitude(x) <= limit, 0, x),
    "softshrink": lambda x, limit=0.5: where(magnitude(x) <= limit, 0, where(x > 0, x - limit, x + limit)),
    "detach": stop,
    "ne": lambda a, b: 1 - equal(a, b),
    "not": lambda x: equal(x, 0),
    "and": operator.mul,
    "or": functools.partial(pointwise, "maximum"),
    "logical_xor": lambda a, b: 1 - equal(truth(a), truth(b)),
    "isnan": lambda x: 1 - equal(x, x),
    "isinf": lambda x: equal(magnitude(x), math.inf),
}
