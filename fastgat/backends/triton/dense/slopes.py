"""A tile's share of the gradients of the score's operands, from the slopes in scores.py."""

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Problem, View
from fastgat.backends.triton.dense.pairs import (
    Pairs,
    Place,
    Shape,
    columns,
    operands_at,
    over_others,
    rows_of_block,
)
from fastgat.backends.triton.dense.products import weighted_sum
from fastgat.backends.triton.edges import Rule
from fastgat.backends.triton.scores import Operands


@triton.jit
def target_sums(operands: Operands, rule: Rule, factors: tl.tuple, shape: Shape) -> tuple:
    """One channel's sloped shares and sloped mass, from the factors (share, softmax)."""
    slope = shape.score.dst_slope(operands, rule.constants)
    return over_others(factors[0] * slope), over_others(factors[1] * slope)


@triton.jit
def source_sums(operands: Operands, rule: Rule, d_score: tl.tensor, shape: Shape) -> tuple:
    """One channel's d_src and d_att. For a score without `att`, the second is a filler."""
    d_src = over_others(d_score * shape.score.src_slope(operands, rule.constants))
    if shape.score.has_att:
        return d_src, over_others(shape.score.att_gradient(d_score, operands, rule.constants))
    else:
        return d_src, d_src


@triton.jit
def add_by_channel(
    first: tl.tensor,
    second: tl.tensor,
    sums_of: tl.constexpr,
    factors: tl.tensor,  # or a tuple, as `sums_of` takes it
    problem: Problem,
    rule: Rule,
    pairs: Pairs,
    place: Place,
    shape: Shape,
) -> tuple:
    """Adds the two results of `sums_of` to `first` and `second`, each [own nodes, a piece's channels]."""
    if shape.score.has_channels:
        column = columns(place, shape.channel_block)
        channel = place.piece * shape.channel_block
        end = tl.minimum(channel + shape.channel_block, shape.channels)
        while channel < end:
            to_first, to_second = sums_of(operands_at(problem, pairs, channel), rule, factors, shape)
            first = tl.where(column == channel, first + to_first, first)
            second = tl.where(column == channel, second + to_second, second)
            channel += 1
        return first, second
    else:
        to_first, to_second = sums_of(operands_at(problem, pairs, 0), rule, factors, shape)
        return first + to_first, second + to_second


@triton.jit
def product_slopes(
    factor: tl.tensor, of_other: View, block: tl.tensor, count: tl.tensor, place: Place, shape: Shape
) -> tl.tensor:
    """For the dot product, whose slope is the other side's features: their sums, weighted by `factor`."""
    column = columns(place, shape.channel_block)
    rows = rows_of_block(of_other, block, factor.shape[1], count, column, shape.channels, place)
    return weighted_sum(factor, None, rows, shape.precision)


@triton.jit
def times_factors(
    gradient: tl.tensor, channel: tl.tensor, problem: Problem, rule: Rule, place: Place, shape: Shape
) -> tl.tensor:
    """Completes an operand's gradient in these channels with what the score's slopes leave out."""
    if shape.score.has_att:
        gradient *= tl.load(
            problem.att + place.head * shape.channels + channel, channel < shape.channels, 0.0
        )
    return shape.score.scaled(gradient, rule.constants)
