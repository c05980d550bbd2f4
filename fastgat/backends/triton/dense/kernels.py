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
    add_slopes,
    at,
    blocks_of,
    dots,
    gathered,
    has_edges,
    nodes,
    over_others,
    pairs_of,
    read,
    rule_of,
    scores,
    times_att,
    words_of,
    write,
    z_at,
)
from fastgat.backends.triton.edges import Rule, dropped, weighted
from fastgat.backends.triton.formulas import inverse_of, raise_max, shift_of, slope_at, softmax_of


@triton.jit
def softmax_at(
    p: Problem, n: Numbers, rule: Rule, pairs: Pairs, stats: tl.tensor, t: Place, s: Shape
) -> tl.tensor:
    target = t.sample * n.num_dst + pairs.dst
    shift = read(stats, 2 * target, pairs.dst_mask, t, s)
    return softmax_of(scores(p, rule, pairs, t, s), shift, read(stats, 2 * target + 1, pairs.dst_mask, t, s))


class Forward(NamedTuple):
    out: Any
    stats: Any  # or None


@triton.jit
def forward(p: Problem, n: Numbers, t: Place, block: tl.tensor, x: Forward, s: Shape) -> None:
    dtype: tl.constexpr = tl.float64 if x.out.dtype.element_ty == tl.float64 else tl.float32
    rule, dst = rule_of(p, n, t, dtype), nodes(block, 0)
    largest = tl.full((SIDE, 1), float("-inf"), dtype)
    total = tl.full((SIDE, 1), 0, dtype)
    out = tl.full((SIDE, s.width_block), 0, dtype)
    other = block * 0
    while other < blocks_of(n.num_src):
        words = words_of(p, n, t, dst, other)
        if has_edges(p, words):
            pairs = pairs_of(p, n, t, dst, nodes(other, 1), words)
            largest, rescale, mass = raise_max(largest, scores(p, rule, pairs, t, s), 1)
            weight = weighted(dropped(mass, p, rule, pairs), p, pairs)
            total = total * rescale + over_others(mass)
            out = out * rescale + gathered(weight, p.value, other, n.num_src, t, s)
        other += 1

    target, exists, inverse_sum = t.sample * n.num_dst + dst, dst < n.num_dst, inverse_of(total)
    write(x.out, target, out * inverse_sum, exists, t, s.width, s)
    if x.stats is not None:
        write(x.stats, 2 * target, shift_of(largest), exists, t, 1, s)
        write(x.stats, 2 * target + 1, inverse_sum, exists, t, 1, s)


class Targets(NamedTuple):
    delta: Any
    d_dst: Any
    stats: Any
    d_out: Any
    d_attention: Any
    end: None = None  # see View


@triton.jit
def targets(p: Problem, n: Numbers, t: Place, block: tl.tensor, x: Targets, s: Shape) -> None:
    """One sweep, before delta is known: d_dst = att (sum P g slope - delta sum P slope)."""
    dtype: tl.constexpr = x.stats.dtype.element_ty
    rule, dst = rule_of(p, n, t, dtype), nodes(block, 0)
    delta = tl.full((SIDE, 1), 0, dtype)
    with_g = tl.full((SIDE, s.channel_block), 0, dtype)
    without_g = tl.full((SIDE, s.channel_block), 0, dtype)
    other = block * 0
    while other < blocks_of(n.num_src):
        words = words_of(p, n, t, dst, other)
        if has_edges(p, words):
            pairs = pairs_of(p, n, t, dst, nodes(other, 1), words)
            softmax = softmax_at(p, n, rule, pairs, x.stats, t, s)
            dot = dots(p, x.d_out, x.d_attention, pairs, t, s, False)
            share = softmax * weighted(dropped(dot, p, rule, pairs), p, pairs)
            delta += over_others(share)
            with_g, without_g = add_slopes(p, rule, pairs, with_g, share, without_g, softmax, t, s, False)
        other += 1

    target, exists = t.sample * n.num_dst + dst, dst < n.num_dst
    write(x.delta, target, delta, exists, t, 1, s)
    write(x.d_dst, target, times_att(with_g - delta * without_g, p, t, s), exists, t, s.channels, s)


class Sources(NamedTuple):
    d_value: Any
    d_src: Any
    d_att: Any  # [samples * blocks, H, C]: each program's share
    delta: Any
    stats: Any
    d_out: Any
    d_attention: Any
    end: None = None  # see View


@triton.jit
def sources(p: Problem, n: Numbers, t: Place, block: tl.tensor, x: Sources, s: Shape) -> None:
    dtype: tl.constexpr = x.stats.dtype.element_ty
    rule, src = rule_of(p, n, t, dtype), nodes(block, 0)
    d_value = tl.full((SIDE, s.width_block), 0, dtype)
    d_src = tl.full((SIDE, s.channel_block), 0, dtype)  # before the factor att
    d_att = tl.full((SIDE, s.channel_block), 0, dtype)
    other = block * 0
    while other < blocks_of(n.num_dst):
        dst = nodes(other, 1)
        words = words_of(p, n, t, dst, block)
        if has_edges(p, words):
            pairs = pairs_of(p, n, t, dst, src, words)
            softmax = softmax_at(p, n, rule, pairs, x.stats, t, s)
            dot = dropped(dots(p, x.d_out, x.d_attention, pairs, t, s, True), p, rule, pairs)
            delta = read(x.delta, t.sample * n.num_dst + dst, pairs.dst_mask, t, s)
            d_e = softmax * (weighted(dot, p, pairs) - delta)
            d_src, d_att = add_slopes(p, rule, pairs, d_src, d_e, d_att, d_e, t, s, True)
            weight = weighted(dropped(softmax, p, rule, pairs), p, pairs)
            d_value += gathered(weight, x.d_out, other, n.num_dst, t, s)
        other += 1

    source, exists = t.sample * n.num_src + src, src < n.num_src
    write(x.d_value, source, d_value, exists, t, s.width, s)
    write(x.d_src, source, times_att(d_src, p, t, s), exists, t, s.channels, s)
    if s.v2:
        share = tl.full((1, 1), 0, tl.int64) + t.sample * blocks_of(n.num_src) + block
        write(x.d_att, share, tl.sum(d_att, 0, keep_dims=True), share >= 0, t, s.channels, s)


class Weights(NamedTuple):
    attention: Any
    stats: Any
    end: None = None  # see View


class Terms(NamedTuple):
    d_edge_term: Any
    d_edge_bias: Any
    d_edge_weight: Any
    delta: Any
    stats: Any
    d_out: Any
    d_attention: Any
    end: None = None  # see View


@triton.jit
def add_to(place: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(place, tl.load(place, mask, 0.0) + x, mask)


@triton.jit
def terms(
    p: Problem, n: Numbers, rule: Rule, pairs: Pairs, softmax: tl.tensor, t: Place, x: Terms, s: Shape
) -> None:
    dot = dropped(dots(p, x.d_out, x.d_attention, pairs, t, s, False), p, rule, pairs)
    delta = read(x.delta, t.sample * n.num_dst + pairs.dst, pairs.dst_mask, t, s)
    d_e = softmax * (weighted(dot, p, pairs) - delta)
    if x.d_edge_weight is not None:
        add_to(at(x.d_edge_weight, pairs.id, t), softmax * dot, pairs.mask)
    if x.d_edge_bias is not None:
        add_to(at(x.d_edge_bias, pairs.id, t), d_e, pairs.mask)
    if x.d_edge_term is not None:
        place = at(x.d_edge_term, pairs.id, t)
        for channel in range(s.channels):
            d_z = d_e * slope_at(z_at(p, pairs, channel), rule.above, rule.below)
            if s.v2:
                d_z *= tl.load(p.att + t.head * s.channels + channel)
            add_to(place + channel, d_z, pairs.mask)
    tl.debug_barrier()  # the next sample or head reads these sums, perhaps in another thread


@triton.jit
def one_tile(
    p: Problem, n: Numbers, t: Place, tile: tl.tensor, x: Terms, s: Shape, name: tl.constexpr
) -> None:
    """The passes whose results are per pair. Those begin as zeros, which an empty tile leaves."""
    dst, src_block = nodes(tile // blocks_of(n.num_src), 0), tile % blocks_of(n.num_src)
    words = words_of(p, n, t, dst, src_block)
    if has_edges(p, words):
        rule = rule_of(p, n, t, x.stats.dtype.element_ty)
        pairs = pairs_of(p, n, t, dst, nodes(src_block, 1), words)
        softmax = softmax_at(p, n, rule, pairs, x.stats, t, s)
        if name == "Weights":
            weight = weighted(dropped(softmax, p, rule, pairs), p, pairs)
            tl.store(at(x.attention, pairs.id, t), weight, pairs.mask)  # type: ignore[attr-defined]
        else:
            terms(p, n, rule, pairs, softmax, t, x, s)


@triton.jit(do_not_specialize=[*Numbers._fields, "mask_stride", "units", "own_samples", "own_heads"])
def fastgat_tiles(
    p: Problem,
    x: Forward,  # or the tuple of the pass named
    s: Shape,
    num_src: tl.int32,
    num_dst: tl.int32,
    num_edges: tl.int32,
    above: tl.int64,
    below: tl.int64,
    threshold: tl.int64,
    scale: tl.int64,
    mask_stride: tl.int64,
    units: tl.int64,
    own_samples: tl.int64,
    own_heads: tl.int64,
    name: tl.constexpr,
) -> None:
    """Programs are numbered by [samples, units, heads, pieces]. A unit is a block of nodes, or one tile."""
    n = Numbers(num_src, num_dst, num_edges, above, below, threshold, scale)
    program = tl.program_id(0).to(tl.int64)
    if name == "Weights" or name == "Terms":
        groups = s.heads // own_heads
        step = program * 0
        while step < own_samples * own_heads:
            sample = program // groups // units * own_samples + step // own_heads
            t = Place(sample, program % groups * own_heads + step % own_heads, step * 0, sample * mask_stride)
            one_tile(p, n, t, program // groups % units, x, s, name)
            step += 1
    else:
        part, unit = program % (s.heads * s.pieces), program // (s.heads * s.pieces)
        t = Place(unit // units, part // s.pieces, part % s.pieces, unit // units * mask_stride)
        if name == "Forward":
            forward(p, n, t, unit % units, x, s)
        elif name == "Targets":
            targets(p, n, t, unit % units, x, s)
        else:
            sources(p, n, t, unit % units, x, s)
