"""What the kernels of edge programs call. It uses no libdevice, which Triton's interpreter lacks."""

import triton
import triton.language as tl

from fastgat.backends.triton.formulas import dropout_salt, keep_factor, pair_sum  # noqa: F401


@triton.jit
def items(
    first: tl.tensor,
    ptr: tl.tensor,
    plan: tl.tensor,
    has_plan: tl.tensor,
    count: tl.tensor,
    size: tl.constexpr,
) -> tuple:
    """`size` entries of the plan (see graph/plan.py): their numbers, rows, first slots, lengths and parts."""
    item = first + tl.arange(0, size)[:, None].to(tl.int64)
    is_live = item < count
    if has_plan != 0:
        row = tl.load(plan + 4 * item, is_live, 0).to(tl.int64)
        begin = tl.load(plan + 4 * item + 1, is_live, 0)
        length = tl.load(plan + 4 * item + 2, is_live, 0)
        parts = tl.load(plan + 4 * item + 3, is_live, 0)
    else:
        row = item
        begin = tl.load(ptr + item, is_live, 0)
        length = tl.load(ptr + item + 1, is_live, 0) - begin
        parts = length * 0
    return item, row, begin.to(tl.int64), length, parts


@triton.jit(do_not_specialize=["chunks"])
def merge_hubs(
    out: tl.tensor,
    partials: tl.tensor,
    plan: tl.tensor,
    chunks: tl.int32,
    width: tl.constexpr,
    entries: tl.constexpr,
    is_sum: tl.constexpr,
) -> None:
    """Joins each hub's partial results in order. Program i takes the plan's i-th row, if that is a hub."""
    item, entry = plan + 4 * (tl.program_id(0).to(tl.int64) + chunks), tl.arange(0, entries)
    row, part, parts = tl.load(item).to(tl.int64), tl.load(item + 1).to(tl.int64), tl.load(item + 3)
    if parts > 0:
        end = part + parts - 1
        joined = tl.load(partials + part * width + entry, entry < width, 0)
        while part < end:
            part += 1
            own = tl.load(partials + part * width + entry, entry < width, 0)
            joined = joined + own if is_sum else maximum(joined, own)
        tl.store(out + row * width + entry, joined, entry < width)


@triton.jit
def _repeated(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    if x.shape[1] < width:
        copies = tl.broadcast_to(x[:, None, :], (x.shape[0], width // x.shape[1], x.shape[1]))
        return tl.reshape(copies, (x.shape[0], width))
    else:
        return x


@triton.jit
def pick(x: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """For each row of x, the entries that the one row of `entry` names.

    Triton fails to compile some gathers between blocks of two widths, so the narrower is repeated.
    """
    width: tl.constexpr = max(x.shape[1], entry.shape[1])
    picked = tl.gather(_repeated(x, width), tl.broadcast_to(_repeated(entry, width), (x.shape[0], width)), 1)
    if entry.shape[1] < width:
        copies = tl.reshape(picked, (x.shape[0], width // entry.shape[1], entry.shape[1]))
        picked = tl.sum(tl.where(tl.arange(0, copies.shape[1])[None, :, None] == 0, copies, 0), 1)
    return picked


@triton.jit
def largest(block: tl.tensor) -> tl.tensor:
    """Along the last of four axes. NaN is larger than all else."""
    has_nan = tl.max((block != block).to(tl.int32), 3, keep_dims=True) > 0
    return tl.where(has_nan, float("nan"), tl.max(block, 3, keep_dims=True))


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def sqrt(a: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)


@triton.jit
def sigmoid(a: tl.tensor) -> tl.tensor:
    return div(tl.full(a.shape, 1, a.dtype), 1 + tl.exp(-a))


@triton.jit
def expm1(a: tl.tensor) -> tl.tensor:
    """Near 0, the quotient undoes the rounding of the exponential."""
    grown = tl.exp(a)
    return tl.where(tl.abs(a) < 0.5, tl.where(grown == 1, a, div((grown - 1) * a, tl.log(grown))), grown - 1)


@triton.jit
def log1p(a: tl.tensor) -> tl.tensor:
    kept = (1 + a) - 1
    return tl.where(kept == 0, a, tl.log(1 + a) * tl.where(kept == a, 1, div(a, kept)))


@triton.jit
def tanh(a: tl.tensor) -> tl.tensor:
    less = expm1(-2 * tl.abs(a))
    return div(tl.where(a < 0, less, -less), less + 2)


@triton.jit
def round(a: tl.tensor) -> tl.tensor:
    low = tl.floor(a)
    is_odd = low != 2 * tl.floor(low * 0.5)
    return tl.where((a - low > 0.5) | ((a - low == 0.5) & is_odd), low + 1, low)


@triton.jit
def pow(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    size = tl.exp(b * tl.log(tl.abs(a)))
    signed = tl.where(b != tl.floor(b), float("nan"), tl.where(b != 2 * tl.floor(b * 0.5), -size, size))
    return tl.where((b == 0) | (a == 1), 1, tl.where(a < 0, signed, size))


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """From a guess in the first octant, each step adds the tangent of the error, which cubes it."""
    low, high = minimum(tl.abs(x), tl.abs(y)), maximum(tl.abs(x), tl.abs(y))
    slope = tl.where(high == 0, 0, tl.where(low == high, 1, div(low, high)))
    angle, right = slope * (1 - 0.2146 * slope), tl.full(y.shape, 1.5707963267948966, y.dtype)
    for _ in tl.static_range(3):
        angle += div(slope * tl.cos(angle) - tl.sin(angle), tl.cos(angle) + slope * tl.sin(angle))
    angle = tl.where(tl.abs(y) > tl.abs(x), right - angle, angle)
    angle = tl.where(x < 0, 2 * right - angle, angle)
    return tl.where(y < 0, -angle, angle)
