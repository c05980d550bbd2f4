"""Compare outputs and gradients on the active backend with the float64 reference."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat.backends import use_backend
from fastgat.testing.trace import Inputs, trace

# A result may be off by this multiple of the reference backend's own error at the same precision...
OUTPUT_FACTOR = 2
GRADIENT_FACTOR = 3
# ...plus this many units in the last place of the tensor's largest entry.
ULPS = 4
# In float64 the reference has no error to multiply, so the room for another order of summation is fixed.
FLOAT64_TOLERANCE = 1e-11
# If the reference's own output is off by more than this share, a multiple of its error admits anything.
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

    @property
    def share_of_limit(self) -> float:
        if self.limit == 0:
            return 0.0 if self.passed else math.inf
        return self.error / self.limit

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, limit {self.limit:.3g}, largest entry {self.scale:.3g}"


class Yardstick:
    """The float64 result of one call and the error allowed around it, for measuring any number of backends.

    `measure` must find torch's generators in the state in which the constructor found them.

    Attributes:
        own_deviations: The reference backend's errors in the dtype of the call. They cannot be
            measured against themselves, so their limit is to keep half of the dtype's digits.
    """

    def __init__(self, function: Callable[..., Any], inputs: Inputs) -> None:
        self._function, self._inputs = function, inputs
        with use_backend("reference"):
            own = trace(function, inputs)
            exact = trace(function, inputs, float64=True, upstream=own.upstream)
        self._upstream = own.upstream
        self._exact = exact.outputs | exact.gradients
        self._scales = {name: _largest(tensor) for name, tensor in self._exact.items()}

        results = own.outputs | own.gradients
        eps = max(torch.finfo(tensor.dtype).eps for tensor in results.values())
        rounding = max(ULPS * eps, FLOAT64_TOLERANCE)
        # A gradient can cancel to zero, and then keeps the rounding of the sums that it came from. Those are
        # taken in float32 or better, over terms of about the size of the other gradients.
        summing = min(rounding, ULPS * torch.finfo(torch.float32).eps)
        cancellation = summing * max((self._scales[name] for name in exact.gradients), default=0.0)

        self._limits: dict[str, float] = {}
        self.own_deviations: list[Deviation] = []
        for name, scale in self._scales.items():
            is_gradient = name in exact.gradients
            floor = cancellation if is_gradient else 0.0
            error = _error(results.get(name), self._exact[name])
            self.own_deviations.append(Deviation(name, error, max(math.sqrt(eps) * scale, floor), scale))
            if not math.isfinite(error):
                error = 0.0
            if not is_gradient and error > _USELESS_ERROR * scale + eps:
                raise AssertionError(
                    f"{name} cannot be checked: the reference backend itself is {error:.3g} from float64, "
                    f"where the largest entry is {scale:.3g}. The call is ill-conditioned in this dtype, or "
                    "draws random numbers that differ between calls or dtypes (try eval mode)."
                )
            factor = GRADIENT_FACTOR if is_gradient else OUTPUT_FACTOR
            self._limits[name] = factor * error + max(rounding * scale, floor)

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
