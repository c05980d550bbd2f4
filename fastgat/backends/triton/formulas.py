"""The score functions, the softmax state and the dropout hash. They know nothing of graphs or memory.

Backward subtracts forward's saved maximum from scores that it computes again, so both must get the same
bits. Kernels are therefore compiled with `enable_fp_fusion=False`, and channels are added by `pair_sum`.
"""

import triton
import triton.language as tl


@triton.jit
def from_bits(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A number passed as the bits of a float64. Triton rounds float arguments to float32."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


@triton.jit
def _butterfly(x: tl.tensor, gap: tl.constexpr) -> tl.tensor:
    """Adds to each column the one `gap` away, then twice as far, until every column holds the total."""
    if gap < x.shape[3]:
        pairs = tl.reshape(x, x.shape[0], x.shape[1], x.shape[2], x.shape[3] // (2 * gap), 2, gap)
        sums = tl.broadcast_to(tl.sum(pairs, 4, keep_dims=True), pairs.shape)
        x = _butterfly(tl.reshape(sums, x.shape), 2 * gap)
    return x


@triton.jit
def _totals(x: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """As `_butterfly`, but a thread's `vector` columns become one first, so that it shuffles one number."""
    if vector > 1:
        pairs = tl.reshape(x, x.shape[0], x.shape[1], x.shape[2], x.shape[3] // 2, 2)
        half = _totals(tl.sum(pairs, 4), vector // 2)
        spread = tl.reshape(half, x.shape[0], x.shape[1], x.shape[2], x.shape[3] // 2, 1)
        return tl.reshape(tl.broadcast_to(spread, pairs.shape), x.shape)
    else:
        return _butterfly(x, 1)


@triton.jit
def pair_sum(x: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """[a, b, c, n] -> [a, b, c, 1], as a tree of neighbours. The order of `tl.sum` depends on the layout.

    `vector`, the elements in one load, changes only the speed. Halving the block all the way down would be
    shorter, but leaves a layout in which each thread holds whole rows of whatever the result multiplies.
    """
    return tl.max(_totals(x, vector), 3, keep_dims=True)


@triton.jit
def slope_at(z: tl.tensor, above: tl.tensor, below: tl.tensor) -> tl.tensor:
    """The activation is z times this, and this is its derivative."""
    return tl.where(z > 0, above, below)


@triton.jit
def score(
    z: tl.tensor, att: tl.tensor, above: tl.tensor, below: tl.tensor, v2: tl.constexpr, vector: tl.constexpr
) -> tl.tensor:
    """The score of z = dst + src + edge term. For GATv2, z has four axes and the channels come last."""
    e = z * slope_at(z, above, below)
    if v2:
        e = pair_sum(e * att, vector)
    return e


@triton.jit
def shift_of(largest: tl.tensor) -> tl.tensor:
    """0 for a row with no finite score, so that its weights are 0 and not NaN."""
    return tl.where(largest == float("-inf"), 0.0, largest)


@triton.jit
def divided(x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """x / total, and 0 where total is 0."""
    divisor = tl.broadcast_to(tl.where(total == 0, 1.0, total), x.shape)
    # In float32, Triton's `/` is approximate.
    return tl.where(total == 0, 0.0, tl.div_rn(x, divisor) if x.dtype == tl.float32 else x / divisor)


@triton.jit
def inverse_of(total: tl.tensor) -> tl.tensor:
    return divided(tl.full(total.shape, 1, total.dtype), total)


@triton.jit
def raise_max(largest: tl.tensor, e: tl.tensor, axis: tl.constexpr) -> tuple:
    """A step of online softmax: the new maximum, the factor for the sums so far, and e's numerators."""
    raised = tl.maximum(largest, tl.max(e, axis, keep_dims=True))
    shift = shift_of(raised)
    return raised, tl.exp(largest - shift), tl.exp(e - shift)


@triton.jit
def softmax_of(e: tl.tensor, shift: tl.tensor, inverse_sum: tl.tensor) -> tl.tensor:
    return tl.exp(e - shift) * inverse_sum


@triton.jit
def move_pivot(
    pivot: tl.tensor, mass: tl.tensor, weight: tl.tensor, g: tl.tensor, axis: tl.constexpr
) -> tuple:
    """The mass with these weights, the weighted mean of all g so far, and the old mean less that new one.

    Backward sums g - pivot, for the reason that csrc/cuda/targets.cu gives.
    """
    total = mass + tl.sum(weight, axis, keep_dims=True)
    mean = divided(mass * pivot + tl.sum(weight * g, axis, keep_dims=True), total)
    return total, mean, pivot - mean


@triton.jit
def score_gradient(softmax: tl.tensor, g: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """P (g - delta). On an edge with all of the weight, the two differ only in how they were rounded."""
    return tl.where(softmax == 1, 0.0, softmax) * (g - delta)


# The hash of csrc/common/dropout.h, in uint32.
GOLDEN = tl.constexpr(0x61C88647)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    return (x ^ (x >> 15)) * 0x735A2D97


@triton.jit
def dropout_salt(seed: tl.tensor, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The part of the hash that does not depend on the edge. The seed is an int64."""
    return mix(
        mix((seed + sample).to(tl.uint32)) ^ ((seed >> 32).to(tl.uint32) + head.to(tl.uint32) * GOLDEN)
    )


@triton.jit
def keep_factor(salt: tl.tensor, edge: tl.tensor, threshold: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`scale` for the int64 edge ids that are kept, and 0 for the others."""
    word = edge.to(tl.uint32) * GOLDEN + (edge >> 32).to(tl.uint32)
    return tl.where(mix(salt ^ word) >= threshold.to(tl.uint32), scale, 0.0)
