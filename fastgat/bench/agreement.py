"""The comparison that precedes every timing: a fast wrong answer is no result."""

from dataclasses import replace

import torch

from fastgat.bench.case import Case
from fastgat.bench.workload import Results

# On the norm of the difference over the norm of the result. A rounding error that moves a score across
# LeakyReLU's kink changes a derivative outright, so gradients agree to about the root of the precision.
TOLERANCE = {"float64": 1e-8, "float32": 1e-3, "float16": 5e-2, "bfloat16": 1e-1}
# Where a gradient cancels to nothing, as that of a lone source's score does, its rounding errors are
# measured against this part of the largest gradient.
_SMALLEST_SCALE = 1e-2


class Mismatch(RuntimeError):
    """Two contenders computed different things."""


def comparable(case: Case) -> Case:
    """The case in which contenders must agree.

    Libraries drop different edges, and some sum halves in half precision, so it has no dropout and
    at least single precision.
    """
    return replace(case, dropout=0.0, dtype="float64" if case.dtype == "float64" else "float32")


def compare(actual: Results, expected: Results, dtype: str, who: str) -> float:
    """The largest relative error among the results, or `Mismatch` if it is too large or not a number."""
    shapes = [{name: tuple(t.shape) for name, t in results.items()} for results in (actual, expected)]
    if shapes[0] != shapes[1]:
        raise Mismatch(f"{who} return different results: {shapes[0]} and {shapes[1]}")
    with torch.no_grad():
        norms = {name: tensor.norm() for name, tensor in expected.items() if name != "output"}
        scales = {name: max(norm, _SMALLEST_SCALE * max(norms.values())) for name, norm in norms.items()}
        scales["output"] = expected["output"].norm()
        errors = {name: float((actual[name] - expected[name]).norm() / scales[name]) for name in expected}
    for name, error in errors.items():
        if not error <= TOLERANCE[dtype]:
            raise Mismatch(
                f"{who} disagree on the {name}: relative error {error:.2g}, above {TOLERANCE[dtype]:g}"
            )
    return max(errors.values())
