"""The tiles' matrix products. Halves go to the tensor cores as they are, and are summed in float32."""

import triton
import triton.language as tl

from fastgat.backends.triton.rows import widen
from fastgat.backends.triton.support import is_interpreted

# Triton's interpreter multiplies the bits of a bfloat16 as if they were an integer.
WIDENS_FACTORS = tl.constexpr(is_interpreted())
# float16 spans only 2^-24 to 2^16. So the largest weight is scaled to near the top, and the low parts, which
# are under 2^-11 of their weights, are scaled again. A weight keeps 22 bits, or is within 2^-50 of the bound.
TOP = tl.constexpr(2.0**14)
LOW_GAIN = tl.constexpr(2.0**11)
# A bound is kept between these, so that TOP over it is a normal float32.
LEAST_BOUND, MOST_BOUND = tl.constexpr(2.0**-100), tl.constexpr(2.0**126)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """total + left @ right, where `total` may be None. The product of two halves is exact in float32."""
    if WIDENS_FACTORS:
        left, right = widen(left), widen(right)
    dtype: tl.constexpr = tl.float64 if left.dtype == tl.float64 else tl.float32
    return tl.dot(left, right, total, input_precision=precision, out_dtype=dtype)


@triton.jit
def _in_two_parts(weight: tl.tensor, rows: tl.tensor, low_gain: tl.constexpr) -> tl.tensor:
    """weight = high + low, both halves. One alone would err by as much as the rounding of the result."""
    high = weight.to(rows.dtype)
    low = ((weight - high.to(tl.float32)) * low_gain).to(rows.dtype)
    small = product(low, rows, None, None) * (1 / low_gain)
    # The high parts carry any infinity, which a low part of 0 or of the other sign would turn into NaN.
    return product(high, rows, tl.where(tl.abs(small) < float("inf"), small, 0.0), None)


@triton.jit
def weighted_sum(weight: tl.tensor, bound: tl.tensor, rows: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """weight @ rows, for weights in the sum dtype. `bound` is the most that one can be, or None."""
    if rows.dtype == tl.float16:
        largest = tl.max(tl.abs(weight), 1, keep_dims=True) if bound is None else bound
        largest = tl.minimum(tl.maximum(largest, LEAST_BOUND), MOST_BOUND)
        return _in_two_parts(weight * (TOP / largest), rows, LOW_GAIN) * (largest * (1 / TOP))
    elif rows.dtype == tl.bfloat16:  # it has float32's range, and two parts keep 16 bits
        return _in_two_parts(weight, rows, 1.0)
    else:
        return product(weight, rows, None, precision)
