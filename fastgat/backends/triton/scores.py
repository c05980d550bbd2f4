"""The score functions: for each, its formula, its derivatives and its traits. The kernels know no other thing
about a score. backends/scores.py has the reference's entries, under the same names.

Every score has this form, where a score without channels has one, and a score without `att` has att = 1:

    score = scaled(the sum over channels of att * formula(src, dst, edge term))

`att` and `scaled` are the same for all edges. So the slopes leave them out, and backward applies them once,
to each node's sum.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Operands(NamedTuple):
    """Some channels of some edges. The blocks broadcast, and what a score does not use is compiled away."""

    src: Any
    dst: Any
    summed: Any  # dst + src + the edge term. The term enters only here, so it has the slope of `src`


class Constants(NamedTuple):
    """The numbers of `Options`. They are run-time values, so a new one compiles nothing."""

    slope_above: Any
    slope_below: Any
    scale: Any


class Score(NamedTuple):
    """A kernel's constant argument. Triton's cache key includes the source of these functions."""

    formula: Any  # (operands, constants) to each channel's share of the score
    src_slope: Any  # (operands, constants) to the formula's derivative by `src`
    dst_slope: Any  # and by `dst`
    scaled: Any  # (block, constants) to the block times the score's constant factor
    # (d_score, operands, constants) to each channel's share of the gradient of `att`.
    att_gradient: Any = None
    # With channels, src, dst and the edge term are features [H, C]. Without, they are numbers [H].
    has_channels: Any = tl.constexpr(False)
    has_att: Any = tl.constexpr(False)


@triton.jit
def _leaky_slope(operands: Operands, constants: Constants) -> tl.tensor:
    return tl.where(operands.summed > 0, constants.slope_above, constants.slope_below)


@triton.jit
def _leaky_relu(operands: Operands, constants: Constants) -> tl.tensor:
    return operands.summed * _leaky_slope(operands, constants)


@triton.jit
def _leaky_att_gradient(d_score: tl.tensor, operands: Operands, constants: Constants) -> tl.tensor:
    """In this order, the first product is the one that the gradient of `src` needs too."""
    return d_score * _leaky_slope(operands, constants) * operands.summed


@triton.jit
def _unscaled(block: tl.tensor, constants: Constants) -> tl.tensor:
    return block


@triton.jit
def _product(operands: Operands, constants: Constants) -> tl.tensor:
    return operands.dst * operands.src


@triton.jit
def _query(operands: Operands, constants: Constants) -> tl.tensor:
    return operands.dst


@triton.jit
def _key(operands: Operands, constants: Constants) -> tl.tensor:
    return operands.src


@triton.jit
def _times_scale(block: tl.tensor, constants: Constants) -> tl.tensor:
    return block * constants.scale


YES = tl.constexpr(True)

SCORES = {
    "additive": Score(_leaky_relu, _leaky_slope, _leaky_slope, _unscaled),
    "gatv2": Score(
        _leaky_relu, _leaky_slope, _leaky_slope, _unscaled, _leaky_att_gradient, has_channels=YES, has_att=YES
    ),
    "dot": Score(_product, src_slope=_query, dst_slope=_key, scaled=_times_scale, has_channels=YES),
}
