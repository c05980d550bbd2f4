"""The passes over a graph's rows. With P the softmax and k the product of dropout's factor and edge_weight:

    out_i = sum_j P_ij k_ij value_j
    g_ij = k_ij (<d_out_i, value_j> + d_attention_ij)    delta_i = sum_j P_ij g_ij
    d_e_ij = P_ij (g_ij - delta_i)                       d_value_j = sum_i P_ij k_ij d_out_i

A pass leaves the sums of a hub's chunks in `partial`. It is then run again with `merge`, where it walks
those sums in order, in place of edges, and finishes the hubs. So every result has one writer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape
from fastgat.backends.triton.edges import (
    dots,
    dropped,
    edges_at,
    rule_of,
    score_piece,
    scores,
    src_and_value,
    value_piece,
    weighted,
    z_of,
)
from fastgat.backends.triton.formulas import inverse_of, raise_max, shift_of, slope_at, softmax_of
from fastgat.backends.triton.rows import (
    Tile,
    columns,
    gather_heads,
    over_edges,
    read,
    read_heads,
    slots,
    write,
)


class Forward(NamedTuple):
    out: Any
    stats: Any  # or None
    partial_out: Any
    partial_stats: Any  # [probes, 2, H]: a chunk's maximum and sum


@triton.jit
def forward(p: Problem, n: Numbers, t: Tile, x: Forward, s: Shape, merge: tl.constexpr) -> None:
    dtype: tl.constexpr = x.partial_out.dtype.element_ty
    largest = tl.full((s.head_block, s.rows, 1, 1), float("-inf"), dtype)
    total = tl.full((s.head_block, s.rows, 1, 1), 0, dtype)
    out = tl.full((s.head_block, s.rows, 1, s.width_block), 0, dtype)
    if not merge:
        rule = rule_of(p, n, t, s, dtype)
        dst = score_piece(p.dst, t.row, t.length > 0, t, t.piece, s)
    done, longest = 0, tl.max(t.length)
    while done < longest:
        if merge:
            probe, mask = slots(t, done, s)
            chunk = t.partials + probe
            e = tl.where(mask, read_heads(x.partial_stats, 2 * chunk, mask, t, s), float("-inf"))
            largest, rescale, weight = raise_max(largest, e, 2)
            mass = weight * read_heads(x.partial_stats, 2 * chunk + 1, mask, t, s)
            value = read(x.partial_out, chunk, mask, t, columns(t.piece, s.width_block, s), s.width, s)
        else:
            edges = edges_at(p, t, done, s, False)
            src, value = src_and_value(p, edges.src, edges.mask, t, t.piece, s)
            z = z_of(p, src, dst, edges.term)
            largest, rescale, mass = raise_max(largest, scores(p, rule, edges, z, t, s), 2)
            weight = weighted(dropped(mass, p, rule, edges), p, edges)
        total = total * rescale + over_edges(mass)
        out = out * rescale + over_edges(weight * value)
        done += s.edges

    if t.is_chunk:
        write(x.partial_out, t.record, out, t.is_live, t, s.width, s)
        write(x.partial_stats, 2 * t.record, largest, t.is_live, t, 1, s)
        write(x.partial_stats, 2 * t.record + 1, total, t.is_live, t, 1, s)
    else:
        inverse_sum = inverse_of(total)
        write(x.out, t.record, out * inverse_sum, t.is_live, t, s.width, s)
        if x.stats is not None:
            write(x.stats, 2 * t.record, shift_of(largest), t.is_live, t, 1, s)
            write(x.stats, 2 * t.record + 1, inverse_sum, t.is_live, t, 1, s)


class Weights(NamedTuple):
    attention: Any
    stats: Any


@triton.jit
def weights(p: Problem, n: Numbers, t: Tile, x: Weights, s: Shape) -> None:
    rule = rule_of(p, n, t, s, x.stats.dtype.element_ty)
    dst = score_piece(p.dst, t.row, t.length > 0, t, t.piece, s)
    target = t.sample * n.num_dst + t.row
    shift = read_heads(x.stats, 2 * target, t.is_live, t, s)
    inverse_sum = read_heads(x.stats, 2 * target + 1, t.is_live, t, s)
    done, longest = 0, tl.max(t.length)
    while done < longest:
        edges = edges_at(p, t, done, s, False)
        src = src_and_value(p, edges.src, edges.mask, t, t.piece, s)[0]  # the unused load is compiled away
        z = z_of(p, src, dst, edges.term)
        softmax = softmax_of(scores(p, rule, edges, z, t, s), shift, inverse_sum)
        weight = weighted(dropped(softmax, p, rule, edges), p, edges)
        write(x.attention, t.sample * n.num_edges + edges.id, weight, edges.mask, t, 1, s)
        done += s.edges


class Targets(NamedTuple):
    delta: Any
    d_dst: Any
    partial_delta: Any
    partial_sums: Any  # [probes, 2, H, C]
    stats: Any = None
    d_out: Any = None
    d_attention: Any = None
    end: None = None  # see View


@triton.jit
def targets(p: Problem, n: Numbers, t: Tile, x: Targets, s: Shape, merge: tl.constexpr) -> None:
    """One sweep, before delta is known: d_dst = att (sum P g slope - delta sum P slope)."""
    dtype: tl.constexpr = x.delta.dtype.element_ty
    rule = rule_of(p, n, t, s, dtype)
    delta = tl.full((s.head_block, s.rows, 1, 1), 0, dtype)
    with_g = tl.full((s.head_block, s.rows, 1, s.channel_block), 0, dtype)
    without_g = tl.full((s.head_block, s.rows, 1, s.channel_block), 0, dtype)
    if not merge:
        dst = score_piece(p.dst, t.row, t.length > 0, t, t.piece, s)
        d_out = value_piece(x.d_out, t.row, t.length > 0, t, t.piece, s)
        target = t.sample * n.num_dst + t.row
        shift = read_heads(x.stats, 2 * target, t.is_live, t, s)
        inverse_sum = read_heads(x.stats, 2 * target + 1, t.is_live, t, s)
    done, longest = 0, tl.max(t.length)
    while done < longest:
        if merge:
            probe, mask = slots(t, done, s)
            chunk, column = t.partials + probe, columns(t.piece, s.channel_block, s)
            delta += over_edges(read_heads(x.partial_delta, chunk, mask, t, s))
            with_g += over_edges(read(x.partial_sums, 2 * chunk, mask, t, column, s.channels, s))
            without_g += over_edges(read(x.partial_sums, 2 * chunk + 1, mask, t, column, s.channels, s))
        else:
            edges = edges_at(p, t, done, s, False)
            if x.d_attention is not None:
                d_attention = gather_heads(x.d_attention, edges.id, edges.mask, t, s)
            src, value = src_and_value(p, edges.src, edges.mask, t, t.piece, s)
            z = z_of(p, src, dst, edges.term)
            softmax = softmax_of(scores(p, rule, edges, z, t, s), shift, inverse_sum)
            dot = dots(p, x.d_out, edges, value, d_out, t, s)
            if x.d_attention is not None:
                dot += d_attention
            share = softmax * weighted(dropped(dot, p, rule, edges), p, edges)
            slope = slope_at(z, rule.above, rule.below)
            delta += over_edges(share)
            with_g += over_edges(share * slope)
            without_g += over_edges(softmax * slope)
        done += s.edges

    if t.is_chunk:
        write(x.partial_delta, t.record, delta, t.is_live, t, 1, s)
        write(x.partial_sums, 2 * t.record, with_g, t.is_live, t, s.channels, s)
        write(x.partial_sums, 2 * t.record + 1, without_g, t.is_live, t, s.channels, s)
    else:
        d_dst = tl.where(t.length > 0, (with_g - delta * without_g) * rule.att, 0.0)
        write(x.delta, t.record, delta, t.is_live, t, 1, s)
        write(x.d_dst, t.record, d_dst, t.is_live, t, s.channels, s)


class Sources(NamedTuple):
    d_value: Any
    d_src: Any
    partial_value: Any
    partial_src: Any
    stats: Any = None
    d_out: Any = None
    d_attention: Any = None
    delta: Any = None
    d_att: Any = None  # [programs, H, C]: each program's share
    d_edge_term: Any = None
    d_edge_bias: Any = None
    d_edge_weight: Any = None
    end: None = None  # see View


@triton.jit
def sources(p: Problem, n: Numbers, t: Tile, x: Sources, s: Shape, merge: tl.constexpr) -> None:
    dtype: tl.constexpr = x.partial_value.dtype.element_ty
    rule = rule_of(p, n, t, s, dtype)
    d_value = tl.full((s.head_block, s.rows, 1, s.width_block), 0, dtype)
    d_src = tl.full((s.head_block, s.rows, 1, s.channel_block), 0, dtype)  # before the factor att
    d_att = tl.full((s.head_block, s.rows, 1, s.channel_block), 0, dtype)
    if not merge:
        src, value = src_and_value(p, t.row, t.length > 0, t, t.piece, s)
    done, longest = 0, tl.max(t.length)
    while done < longest:
        if merge:
            probe, mask = slots(t, done, s)
            chunk, column = t.partials + probe, columns(t.piece, s.width_block, s)
            channel = columns(t.piece, s.channel_block, s)
            d_src += over_edges(read(x.partial_src, chunk, mask, t, channel, s.channels, s))
            d_value += over_edges(read(x.partial_value, chunk, mask, t, column, s.width, s))
        else:
            edges = edges_at(p, t, done, s, True)
            if x.d_attention is not None:
                d_attention = gather_heads(x.d_attention, edges.id, edges.mask, t, s)
            target = t.sample * n.num_dst + edges.dst
            shift = read_heads(x.stats, 2 * target, edges.mask, t, s)
            inverse_sum = read_heads(x.stats, 2 * target + 1, edges.mask, t, s)
            delta = read_heads(x.delta, target, edges.mask, t, s)
            z = z_of(p, src, score_piece(p.dst, edges.dst, edges.mask, t, t.piece, s), edges.term)
            d_out = value_piece(x.d_out, edges.dst, edges.mask, t, t.piece, s)
            softmax = softmax_of(scores(p, rule, edges, z, t, s), shift, inverse_sum)
            dot = dots(p, x.d_out, edges, value, d_out, t, s)
            if x.d_attention is not None:
                dot += d_attention
            dot = dropped(dot, p, rule, edges)
            d_e = softmax * (weighted(dot, p, edges) - delta)
            d_z = d_e * slope_at(z, rule.above, rule.below)

            d_value += over_edges(weighted(dropped(softmax, p, rule, edges), p, edges) * d_out)
            d_src += over_edges(d_z)
            if s.v2:
                d_att += over_edges(d_z * z)
            edge = t.sample * n.num_edges + edges.id
            if x.d_edge_term is not None:
                write(x.d_edge_term, edge, d_z * rule.att, edges.mask, t, s.channels, s)
            if x.d_edge_bias is not None:
                write(x.d_edge_bias, edge, d_e, edges.mask, t, 1, s)
            if x.d_edge_weight is not None:
                write(x.d_edge_weight, edge, softmax * dot, edges.mask, t, 1, s)
        done += s.edges

    if t.is_chunk:
        write(x.partial_value, t.record, d_value, t.is_live, t, s.width, s)
        write(x.partial_src, t.record, d_src, t.is_live, t, s.channels, s)
    else:
        write(x.d_value, t.record, d_value, t.is_live, t, s.width, s)
        write(x.d_src, t.record, tl.where(t.length > 0, d_src * rule.att, 0.0), t.is_live, t, s.channels, s)
    if x.d_att is not None:
        program = tl.full((1, 1, 1, 1), 0, tl.int64) + t.sample * tl.num_programs(0) + tl.program_id(0)
        write(x.d_att, program, tl.sum(d_att, 1, keep_dims=True), program >= 0, t, s.channels, s)
