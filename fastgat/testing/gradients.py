"""Compare outputs and gradients on the active backend with the float64 reference."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat.backends import use_backend
from fastgat.testing.trace import trace

# A result may be off by this multiple of the reference backend's own error at the same precision...
OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3
# ...plus this many units in the last place of the tensor's largest entry.
ULPS = 4
# In float64 the reference has no error to multiply, so the room for another order of summation is fixed.
FLOAT64_TOLERANCE = 1e-11
# Where the reference's output is further than this share from float64, a multiple of its error admits anything.
_USELESS_ERROR = 0.25


class Deviation(NamedTuple):
    """The largest absolute error in one tensor, its limit, and the size of the tensor's largest entry."""

    name: str
    error: float
    limit: float
    scale: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN.

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, limit {self.limit:.3g}, largest entry {self.scale:.3g}"


class Yardstick:
    """The float64 result of one call and the error allowed around it, for measuring any number of backends.

    `measure` must find torch's generators in the state in which the constructor found them.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._function, self._inputs = function, inputs
        with use_backend("reference"):
            plain = trace(function, inputs)
            exact = trace(function, inputs, float64=True, upstream=plain.upstream)
        self._upstream = plain.upstream
        self._exact = exact.outputs | exact.gradients
        self._scales = {name: _largest(tensor) for name, tensor in self._exact.items()}

        results = plain.outputs | plain.gradients
        eps = max(torch.finfo(tensor.dtype).eps for tensor in results.values())
        rounding = max(ULPS * eps, FLOAT64_TOLERANCE)
        # A gradient can cancel to zero, and then keeps the rounding of the sums that it came from. Those are
        # taken in float32 or better, over terms of about the size of the other gradients.
        summing = min(rounding, ULPS * torch.finfo(torch.float32).eps)
        cancellation = summing * max((self._scales[name] for name in exact.gradients), default=0.0)

        self._limits = {}
        for name, scale in self._scales.items():
            error = _error(results.get(name), self._exact[name])
            error = error if math.isfinite(error) else 0.0
            if name in exact.gradients:
                self._limits[name] = GRADIENT_FACTOR * error + max(rounding * scale, cancellation)
                continue
            self._limits[name] = OUTPUT_FACTOR * error + rounding * scale
            if error > _USELESS_ERROR * scale + eps:
                raise AssertionError(
                    f"{name} cannot be checked: the reference backend itself is {error:.3g} from float64, "
                    f"where the largest entry is {scale:.3g}. The call is ill-conditioned in this dtype, or "
                    "draws random numbers that differ between calls or dtypes (try eval mode)."
                )

    def measure(self) -> list[Deviation]:
        """Run the call on the active backend."""
        actual = trace(self._function, self._inputs, upstream=self._upstream)
        results = actual.outputs | actual.gradients
        return [
            Deviation(name, _error(results.get(name), exact), self._limits[name], self._scales[name])
            for name, exact in self._exact.items()
        ]


def check_gradients(module_or_function: Callable[..., Any], *inputs: Any) -> dict[str, float]:
    """Check outputs and gradients on the active backend against the reference backend in float64.

    Gradients are those of every dense floating-point input and every trainable parameter, under random
    upstream gradients. All runs draw the same dropout. An output may be off by twice the reference backend's
    own error in that dtype, and a gradient by three times, plus four units in the last place. NaN fails.

    The module, the inputs, their `.grad` and torch's random state are left as they were. A function must take
    its floating-point tensors as `inputs`, since those it captures cannot be converted to float64.

    Returns:
        The largest absolute error by name: "output", "grad input[0]", "grad weight" and so on.

    Raises:
        AssertionError: An error is over its limit. The message lists each such tensor.
    """
    if not callable(module_or_function):
        raise TypeError(f"module_or_function must be callable, got {type(module_or_function).__name__}")
    deviations = Yardstick(module_or_function, inputs).measure()
    if failures := [f"  {deviation}" for deviation in deviations if not deviation.passed]:
        raise AssertionError("\n".join(["results differ from the float64 reference:", *failures]))
    return {deviation.name: deviation.error for deviation in deviations}


def _largest(tensor: Tensor) -> float:
    """The size of the largest finite entry."""
    return float(tensor.nan_to_num(0.0, 0.0, 0.0).abs().max()) if tensor.numel() else 0.0


def _error(actual: Tensor | None, exact: Tensor) -> float:
    """The largest absolute difference: NaN if either has one, and inf for a missing or misshapen result."""
    if actual is None or actual.shape != exact.shape:
        return math.inf
    if not exact.numel():
        return 0.0
    actual = actual.double()
    return float(torch.where(actual == exact, 0.0, actual - exact).abs().max())
