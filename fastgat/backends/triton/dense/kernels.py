"""The passes over a dense graph's tiles. The formulas are those of the sparse kernels.

Every result has one writer. Gradients of edge terms have a pass of their own, in which a program keeps its
tile and walks the samples and heads that share a term.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem
from fastgat.backends.triton.dense.pairs import (
    SIDE,
    Pairs,
    Place,
    Shape,
    at,
    blocks_of,
    columns,
    dots,
    gathered,
    has_edges,
    laid_out_like,
    nodes,
    operands_at,
    over_others,
    pairs_of,
    read,
    rule_of,
    scores,
    unless_level,
    words_of,
    write,
    write_gradient,
)
from fastgat.backends.triton.dense.slopes import (
    add_by_channel,
    product_slopes,
    source_sums,
    target_sums,
    times_factors,
)
from fastgat.backends.triton.edges import Rule, dropped, weighted
from fastgat.backends.triton.formulas import (
    divided,
    inverse_of,
    move_pivot,
    raise_max,
    score_gradient,
    shift_of,
    softmax_of,
)


@triton.jit
def softmax_at(
    problem: Problem, numbers: Numbers, rule: Rule, pairs: Pairs, stats: tl.tensor, place: Place, shape: Shape
) -> tl.tensor:
    target = place.sample * numbers.num_dst + pairs.dst
    shift = read(stats, 2 * target, pairs.dst_mask, place, shape)
    inverse_sum = read(stats, 2 * target + 1, pairs.dst_mask, place, shape)
    return softmax_of(scores(problem, rule, pairs, place, shape), shift, inverse_sum)


class Forward(NamedTuple):
    out: Any
    stats: Any  # None if nothing is saved


@triton.jit
def forward(
    problem: Problem, numbers: Numbers, place: Place, block: tl.tensor, tensors: Forward, shape: Shape
) -> None:
    dtype: tl.constexpr = tl.float64 if tensors.out.dtype.element_ty == tl.float64 else tl.float32
    rule, dst = rule_of(problem, numbers, place, dtype), nodes(block, shape.targets, 0)
    largest = tl.full((shape.targets, 1), float("-inf"), dtype)
    total = tl.full((shape.targets, 1), 0, dtype)
    out = tl.full((shape.targets, shape.width_block), 0, dtype)
    other = block * 0
    while other < blocks_of(numbers.num_src, SIDE):
        words = words_of(problem, numbers, place, dst, other)
        if has_edges(problem, words):
            pairs = pairs_of(problem, numbers, place, dst, nodes(other, SIDE, 1), words)
            largest, rescale, mass = raise_max(largest, scores(problem, rule, pairs, place, shape), 1)
            weight = weighted(dropped(mass, problem, rule, pairs), problem, pairs)
            total = total * rescale + over_others(mass)
            out = out * rescale + gathered(
                problem, rule, weight, problem.value, other, numbers.num_src, place, shape
            )
        other += 1

    target, exists = place.sample * numbers.num_dst + dst, dst < numbers.num_dst
    inverse_sum = inverse_of(total)
    write(tensors.out, target, out * inverse_sum, exists, place, shape.width, shape)
    if tensors.stats is not None:
        write(tensors.stats, 2 * target, shift_of(largest), exists, place, 1, shape)
        write(tensors.stats, 2 * target + 1, inverse_sum, exists, place, 1, shape)


class Targets(NamedTuple):
    delta: Any
    d_dst: Any
    stats: Any
    d_out: Any
    d_attention: Any
    end: None = None  # must come last: see View


@triton.jit
def targets(
    problem: Problem, numbers: Numbers, place: Place, block: tl.tensor, tensors: Targets, shape: Shape
) -> None:
    """Finds delta and d_dst in one walk, with the sums that the sparse `targets` explains."""
    dtype: tl.constexpr = tensors.stats.dtype.element_ty
    rule, dst = rule_of(problem, numbers, place, dtype), nodes(block, shape.targets, 0)
    zeros = tl.full((shape.targets, 1), 0, dtype)
    pivot, mass, shares = zeros, zeros, zeros
    sloped_shares = tl.full((shape.targets, shape.channel_block), 0, dtype)
    sloped_mass = tl.full((shape.targets, shape.channel_block), 0, dtype)
    other = block * 0
    while other < blocks_of(numbers.num_src, SIDE):
        words = words_of(problem, numbers, place, dst, other)
        if has_edges(problem, words):
            pairs = pairs_of(problem, numbers, place, dst, nodes(other, SIDE, 1), words)
            softmax = softmax_at(problem, numbers, rule, pairs, tensors.stats, place, shape)
            dot = dots(problem, tensors.d_out, tensors.d_attention, pairs, place, shape)
            softmax = laid_out_like(softmax, dot)
            d_softmax = weighted(dropped(dot, problem, rule, pairs), problem, pairs)
            total, pivot, moved = move_pivot(pivot, mass, softmax, d_softmax, 1)
            share = softmax * (d_softmax - pivot)
            shares += mass * moved + over_others(share)
            sloped_shares += sloped_mass * moved
            mass = total
            if shape.is_product:
                sloped_shares += product_slopes(share, problem.src, other, numbers.num_src, place, shape)
                sloped_mass += product_slopes(softmax, problem.src, other, numbers.num_src, place, shape)
            else:
                factors = share, softmax
                sloped_shares, sloped_mass = add_by_channel(
                    sloped_shares, sloped_mass, target_sums, factors, problem, rule, pairs, place, shape
                )
        other += 1

    target, exists = place.sample * numbers.num_dst + dst, dst < numbers.num_dst
    past_pivot = divided(shares, mass)
    write(tensors.delta, target, pivot + past_pivot, exists, place, 1, shape)
    channel = columns(place, shape.channel_block)
    d_dst = times_factors(sloped_shares - past_pivot * sloped_mass, channel, problem, rule, place, shape)
    d_dst = unless_level(d_dst, problem, dst, exists, place)
    write_gradient(tensors.d_dst, dst, d_dst, exists, place, shape.channels)


class Sources(NamedTuple):
    d_value: Any
    d_src: Any
    d_att: Any  # [samples * blocks, H, C]: each program's share
    delta: Any
    stats: Any
    d_out: Any
    d_attention: Any
    end: None = None  # must come last: see View


@triton.jit
def sources(
    problem: Problem, numbers: Numbers, place: Place, block: tl.tensor, tensors: Sources, shape: Shape
) -> None:
    dtype: tl.constexpr = tensors.stats.dtype.element_ty
    rule, src = rule_of(problem, numbers, place, dtype), nodes(block, SIDE, 0)
    d_value = tl.full((SIDE, shape.width_block), 0, dtype)
    d_src = tl.full((SIDE, shape.channel_block), 0, dtype)
    d_att = tl.full((SIDE, shape.channel_block), 0, dtype)
    other = block * 0
    while other < blocks_of(numbers.num_dst, shape.targets):
        dst = nodes(other, shape.targets, 1)
        words = words_of(problem, numbers, place, dst, block)
        if has_edges(problem, words):
            pairs = pairs_of(problem, numbers, place, dst, src, words)
            softmax = softmax_at(problem, numbers, rule, pairs, tensors.stats, place, shape)
            dot = dots(problem, tensors.d_out, tensors.d_attention, pairs, place, shape)
            dot = dropped(dot, problem, rule, pairs)
            delta = read(tensors.delta, place.sample * numbers.num_dst + dst, pairs.dst_mask, place, shape)
            d_score = score_gradient(softmax, weighted(dot, problem, pairs), delta)
            d_score = unless_level(d_score, problem, dst, pairs.dst_mask, place)
            if shape.is_product:
                d_src += product_slopes(d_score, problem.dst, other, numbers.num_dst, place, shape)
            else:
                d_src, d_att = add_by_channel(
                    d_src, d_att, source_sums, d_score, problem, rule, pairs, place, shape
                )
            weight = weighted(dropped(softmax, problem, rule, pairs), problem, pairs)
            d_value += gathered(problem, rule, weight, tensors.d_out, other, numbers.num_dst, place, shape)
        other += 1

    exists = src < numbers.num_src
    write_gradient(tensors.d_value, src, d_value, exists, place, shape.width)
    d_src = times_factors(d_src, columns(place, shape.channel_block), problem, rule, place, shape)
    write_gradient(tensors.d_src, src, d_src, exists, place, shape.channels)
    if shape.score.has_att:
        share = tl.full((1, 1), 0, tl.int64) + place.sample * blocks_of(numbers.num_src, SIDE) + block
        d_att = tl.sum(d_att, 0, keep_dims=True)
        write(tensors.d_att, share, d_att, share >= 0, place, shape.channels, shape)


class Weights(NamedTuple):
    attention: Any
    stats: Any
    end: None = None  # must come last: see View


class Terms(NamedTuple):
    d_edge_term: Any
    d_edge_bias: Any
    d_edge_weight: Any
    delta: Any
    stats: Any
    d_out: Any
    d_attention: Any
    end: None = None  # must come last: see View


@triton.jit
def add_to(address: tl.tensor, addend: tl.tensor, mask: tl.tensor) -> None:
    tl.store(address, tl.load(address, mask, 0.0) + addend, mask)


@triton.jit
def terms(
    problem: Problem,
    numbers: Numbers,
    rule: Rule,
    pairs: Pairs,
    softmax: tl.tensor,
    place: Place,
    tensors: Terms,
    shape: Shape,
) -> None:
    """Adds one sample's and head's share to the gradients of the edge terms."""
    dot = dots(problem, tensors.d_out, tensors.d_attention, pairs, place, shape)
    dot = dropped(dot, problem, rule, pairs)
    delta = read(tensors.delta, place.sample * numbers.num_dst + pairs.dst, pairs.dst_mask, place, shape)
    d_score = score_gradient(softmax, weighted(dot, problem, pairs), delta)
    if tensors.d_edge_weight is not None:
        add_to(at(tensors.d_edge_weight, pairs.id, place), softmax * dot, pairs.mask)
    if tensors.d_edge_bias is not None:
        add_to(at(tensors.d_edge_bias, pairs.id, place), d_score, pairs.mask)
    if tensors.d_edge_term is not None:
        address = at(tensors.d_edge_term, pairs.id, place)
        for channel in range(shape.channels):
            sloped = d_score * shape.score.src_slope(operands_at(problem, pairs, channel), rule.constants)
            add_to(address + channel, times_factors(sloped, channel, problem, rule, place, shape), pairs.mask)
    tl.debug_barrier()  # the next sample or head reads these sums, perhaps in another thread


@triton.jit
def one_tile(
    problem: Problem,
    numbers: Numbers,
    place: Place,
    unit: tl.tensor,
    tensors: Terms,
    shape: Shape,
    name: tl.constexpr,
) -> None:
    """The passes that have a result for each pair. It begins as zeros, so an empty tile is skipped."""
    src_blocks = blocks_of(numbers.num_src, SIDE)
    dst, src_block = nodes(unit // src_blocks, shape.targets, 0), unit % src_blocks
    words = words_of(problem, numbers, place, dst, src_block)
    if has_edges(problem, words):
        rule = rule_of(problem, numbers, place, tensors.stats.dtype.element_ty)
        pairs = pairs_of(problem, numbers, place, dst, nodes(src_block, SIDE, 1), words)
        softmax = softmax_at(problem, numbers, rule, pairs, tensors.stats, place, shape)
        if name == "Weights":
            weight = weighted(dropped(softmax, problem, rule, pairs), problem, pairs)
            tl.store(at(tensors.attention, pairs.id, place), weight, pairs.mask)  # type: ignore[attr-defined]
        else:
            terms(problem, numbers, rule, pairs, softmax, place, tensors, shape)


@triton.jit(do_not_specialize=[*Numbers._fields, "mask_stride", "units", "own_samples", "own_heads"])
def fastgat_tiles(
    problem: Problem,
    tensors: Forward,  # or the tuple of the pass named
    shape: Shape,
    num_src: tl.int32,
    num_dst: tl.int32,
    num_edges: tl.int32,
    slope_above: tl.int64,
    slope_below: tl.int64,
    scale: tl.int64,
    threshold: tl.int64,
    keep_scale: tl.int64,
    mask_stride: tl.int64,
    units: tl.int64,
    own_samples: tl.int64,
    own_heads: tl.int64,
    name: tl.constexpr,
) -> None:
    """Programs are numbered by [samples, units, heads, pieces]. A unit is a block of nodes, or one tile."""
    numbers = Numbers(num_src, num_dst, num_edges, slope_above, slope_below, scale, threshold, keep_scale)
    program = tl.program_id(0).to(tl.int64)
    if name == "Weights" or name == "Terms":
        groups = shape.heads // own_heads
        step = program * 0
        while step < own_samples * own_heads:
            sample = program // groups // units * own_samples + step // own_heads
            place = Place(
                sample, program % groups * own_heads + step % own_heads, step * 0, sample * mask_stride
            )
            one_tile(problem, numbers, place, program // groups % units, tensors, shape, name)
            step += 1
    else:
        part, unit = program % (shape.heads * shape.pieces), program // (shape.heads * shape.pieces)
        place = Place(unit // units, part // shape.pieces, part % shape.pieces, unit // units * mask_stride)
        if name == "Forward":
            forward(problem, numbers, place, unit % units, tensors, shape)
        elif name == "Targets":
            targets(problem, numbers, place, unit % units, tensors, shape)
        else:
            sources(problem, numbers, place, unit % units, tensors, shape)
