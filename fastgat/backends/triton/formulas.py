"""The sum over channels, the softmax state and the dropout hash. They know nothing of graphs or memory.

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
def _butterfly(block: tl.tensor, gap: tl.constexpr) -> tl.tensor:
    """Adds to each column the one `gap` away, then twice as far, until every column holds the total."""
    if gap < block.shape[3]:
        groups: tl.constexpr = block.shape[3] // (2 * gap)
        pairs = tl.reshape(block, block.shape[0], block.shape[1], block.shape[2], groups, 2, gap)
        sums = tl.broadcast_to(tl.sum(pairs, 4, keep_dims=True), pairs.shape)
        block = _butterfly(tl.reshape(sums, block.shape), 2 * gap)
    return block


@triton.jit
def _totals(block: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """As `_butterfly`, but a thread's `vector` columns become one first, so that it shuffles one number."""
    if vector > 1:
        pairs = tl.reshape(block, block.shape[0], block.shape[1], block.shape[2], block.shape[3] // 2, 2)
        half = _totals(tl.sum(pairs, 4), vector // 2)
        spread = tl.reshape(half, block.shape[0], block.shape[1], block.shape[2], block.shape[3] // 2, 1)
        return tl.reshape(tl.broadcast_to(spread, pairs.shape), block.shape)
    else:
        return _butterfly(block, 1)


@triton.jit
def pair_sum(block: tl.tensor, vector: tl.constexpr) -> tl.tensor:
    """Sums the last of four axes, in a fixed order: neighbours first, then neighbouring pairs, and so on.

    `tl.sum` would add in an order that depends on which thread holds which column, and so on the kernel.
    All columns end with the total, and `tl.max` only picks one of them.

    `vector`, the elements in one load, changes only the speed. Halving the block all the way down would be
    shorter code, but Triton would then give each thread whole rows of whatever the result multiplies.
    """
    return tl.max(_totals(block, vector), 3, keep_dims=True)


@triton.jit
def shift_of(largest: tl.tensor) -> tl.tensor:
    """0 for a row with no finite score, so that its weights are 0 and not NaN."""
    return tl.where(largest == float("-inf"), 0.0, largest)


@triton.jit
def divided(block: tl.tensor, total: tl.tensor) -> tl.tensor:
    """block / total, and 0 where total is 0."""
    divisor = tl.broadcast_to(tl.where(total == 0, 1.0, total), block.shape)
    # In float32, Triton's `/` is approximate.
    return tl.where(
        total == 0, 0.0, tl.div_rn(block, divisor) if block.dtype == tl.float32 else block / divisor
    )


@triton.jit
def inverse_of(total: tl.tensor) -> tl.tensor:
    return divided(tl.full(total.shape, 1, total.dtype), total)


@triton.jit
def raise_max(largest: tl.tensor, score: tl.tensor, axis: tl.constexpr) -> tuple:
    """A step of online softmax: the new maximum, the factor for the sums so far, and new numerators."""
    raised = tl.maximum(largest, tl.max(score, axis, keep_dims=True))
    shift = shift_of(raised)
    return raised, tl.exp(largest - shift), tl.exp(score - shift)


@triton.jit
def softmax_of(score: tl.tensor, shift: tl.tensor, inverse_sum: tl.tensor) -> tl.tensor:
    return tl.exp(score - shift) * inverse_sum


@triton.jit
def move_pivot(
    pivot: tl.tensor, mass: tl.tensor, weight: tl.tensor, d_softmax: tl.tensor, axis: tl.constexpr
) -> tuple:
    """Adds edges to the pivot, which is the weighted mean of the `d_softmax` so far, of total weight `mass`.

    Returns the new mass, the new pivot, and the old pivot less the new one. Backward sums d_softmax - pivot,
    which stays small. Sums of d_softmax itself err to one side where one edge has most of a row's weight.
    """
    total = mass + tl.sum(weight, axis, keep_dims=True)
    mean = divided(mass * pivot + tl.sum(weight * d_softmax, axis, keep_dims=True), total)
    return total, mean, pivot - mean


@triton.jit
def score_gradient(softmax: tl.tensor, d_softmax: tl.tensor, delta: tl.tensor) -> tl.tensor:
    """It is exactly 0 on an edge with all of the weight, where d_softmax - delta is only rounding error."""
    return tl.where(softmax == 1, 0.0, softmax) * (d_softmax - delta)


# The hash of csrc/common/dropout.h, in uint32.
GOLDEN = tl.constexpr(0x61C88647)


@triton.jit
def mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    return (word ^ (word >> 15)) * 0x735A2D97


@triton.jit
def dropout_salt(seed: tl.tensor, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The part of the hash that does not depend on the edge. The seed is an int64."""
    return mix(
        mix((seed + sample).to(tl.uint32)) ^ ((seed >> 32).to(tl.uint32) + head.to(tl.uint32) * GOLDEN)
    )


@triton.jit
def keep_factor(salt: tl.tensor, edge: tl.tensor, threshold: tl.tensor, keep_scale: tl.tensor) -> tl.tensor:
    """`keep_scale` for the int64 edge ids that are kept, and 0 for the others."""
    word = edge.to(tl.uint32) * GOLDEN + (edge >> 32).to(tl.uint32)
    return tl.where(mix(salt ^ word) >= threshold.to(tl.uint32), keep_scale, 0.0)
