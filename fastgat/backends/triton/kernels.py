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
from fastgat.backends.triton.formulas import (
    divided,
    inverse_of,
    move_pivot,
    raise_max,
    score_gradient,
    shift_of,
    slope_at,
    softmax_of,
)
from fastgat.backends.triton.rows import (
    Tile,
    chunks_at,
    columns,
    gather_heads,
    over_edges,
    read,
    read_heads,
    write,
)
from fastgat.backends.triton.saved_sums import save_sums


class Forward(NamedTuple):
    out: Any
    stats: Any  # or None
    partial_out: Any
    partial_stats: Any  # [chunks, 2, H]: a chunk's maximum and sum
    # Only to save sums (see saved_sums.py): the chunks' two sums over the edges with z > 0, and `Call.sums`.
    partial_out_above: Any = None
    partial_total_above: Any = None
    sums: Any = None


@triton.jit
def forward(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Forward, shape: Shape, merge: tl.constexpr
) -> None:
    dtype: tl.constexpr = tensors.partial_out.dtype.element_ty
    largest = tl.full((shape.head_block, shape.rows, 1, 1), float("-inf"), dtype)
    total = tl.full((shape.head_block, shape.rows, 1, 1), 0, dtype)
    out = tl.full((shape.head_block, shape.rows, 1, shape.width_block), 0, dtype)
    total_above, out_above = total, out
    if not merge:
        rule = rule_of(problem, numbers, tile, shape, dtype)
        dst = score_piece(problem.dst, tile.row, tile.length > 0, tile, tile.piece, shape)
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        if merge:
            chunk, mask = chunks_at(tile, done, shape)
            e = tl.where(mask, read_heads(tensors.partial_stats, 2 * chunk, mask, tile, shape), float("-inf"))
            largest, rescale, weight = raise_max(largest, e, 2)
            mass = weight * read_heads(tensors.partial_stats, 2 * chunk + 1, mask, tile, shape)
            column = columns(tile.piece, shape.width_block, shape)
            if tensors.sums is not None:
                mass_above = weight * read_heads(tensors.partial_total_above, chunk, mask, tile, shape)
                above = weight * read(
                    tensors.partial_out_above, chunk, mask, tile, column, shape.width, shape
                )
            value = read(tensors.partial_out, chunk, mask, tile, column, shape.width, shape)
        else:
            edges = edges_at(problem, tile, done, shape, False)
            src, value = src_and_value(problem, edges.src, edges.mask, tile, tile.piece, shape)
            z = z_of(problem, src, dst, edges.term)
            largest, rescale, mass = raise_max(largest, scores(problem, rule, edges, z, tile, shape), 2)
            weight = weighted(dropped(mass, problem, rule, edges), problem, edges)
            if tensors.sums is not None:
                mass_above, above = tl.where(z > 0, mass, 0.0), tl.where(z > 0, weight, 0.0) * value
        total = total * rescale + over_edges(mass)
        out = out * rescale + over_edges(weight * value)
        if tensors.sums is not None:
            total_above = total_above * rescale + over_edges(mass_above)
            out_above = out_above * rescale + over_edges(above)
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial_out, tile.record, out, tile.is_live, tile, shape.width, shape)
        write(tensors.partial_stats, 2 * tile.record, largest, tile.is_live, tile, 1, shape)
        write(tensors.partial_stats, 2 * tile.record + 1, total, tile.is_live, tile, 1, shape)
        if tensors.sums is not None:
            write(tensors.partial_out_above, tile.record, out_above, tile.is_live, tile, shape.width, shape)
            write(tensors.partial_total_above, tile.record, total_above, tile.is_live, tile, 1, shape)
    else:
        inverse_sum = inverse_of(total)
        write(tensors.out, tile.record, out * inverse_sum, tile.is_live, tile, shape.width, shape)
        if tensors.stats is not None:
            write(tensors.stats, 2 * tile.record, shift_of(largest), tile.is_live, tile, 1, shape)
            write(tensors.stats, 2 * tile.record + 1, inverse_sum, tile.is_live, tile, 1, shape)
        if tensors.sums is not None:
            save_sums(tensors.sums, out, total, out_above, total_above, tile, shape)


class Weights(NamedTuple):
    attention: Any
    stats: Any


@triton.jit
def weights(problem: Problem, numbers: Numbers, tile: Tile, tensors: Weights, shape: Shape) -> None:
    rule = rule_of(problem, numbers, tile, shape, tensors.stats.dtype.element_ty)
    dst = score_piece(problem.dst, tile.row, tile.length > 0, tile, tile.piece, shape)
    target = tile.sample * numbers.num_dst + tile.row
    shift = read_heads(tensors.stats, 2 * target, tile.is_live, tile, shape)
    inverse_sum = read_heads(tensors.stats, 2 * target + 1, tile.is_live, tile, shape)
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        edges = edges_at(problem, tile, done, shape, False)
        src = src_and_value(problem, edges.src, edges.mask, tile, tile.piece, shape)[
            0
        ]  # the unused load is compiled away
        z = z_of(problem, src, dst, edges.term)
        softmax = softmax_of(scores(problem, rule, edges, z, tile, shape), shift, inverse_sum)
        weight = weighted(dropped(softmax, problem, rule, edges), problem, edges)
        edge = tile.sample * numbers.num_edges + edges.id
        write(tensors.attention, edge, weight, edges.mask, tile, 1, shape)
        done += shape.edges


class Targets(NamedTuple):
    delta: Any
    d_dst: Any
    partial_delta: Any  # [chunks, 3, H]: a chunk's pivot, mass and shares
    partial_sums: Any  # [chunks, 2, H, C]
    stats: Any = None
    d_out: Any = None
    d_attention: Any = None
    end: None = None  # see View


@triton.jit
def targets(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Targets, shape: Shape, merge: tl.constexpr
) -> None:
    """One sweep, before delta is known: d_dst = att (sum P g slope - delta sum P slope).

    `shares` and `with_g` are sums of g - pivot. Forward's P adds up to 1 + eps, so `mass` is divided out.
    """
    dtype: tl.constexpr = tensors.delta.dtype.element_ty
    rule = rule_of(problem, numbers, tile, shape, dtype)
    zeros = tl.full((shape.head_block, shape.rows, 1, 1), 0, dtype)
    pivot, mass, shares = zeros, zeros, zeros
    with_g = tl.full((shape.head_block, shape.rows, 1, shape.channel_block), 0, dtype)
    without_g = tl.full((shape.head_block, shape.rows, 1, shape.channel_block), 0, dtype)
    if not merge:
        dst = score_piece(problem.dst, tile.row, tile.length > 0, tile, tile.piece, shape)
        d_out = value_piece(tensors.d_out, tile.row, tile.length > 0, tile, tile.piece, shape)
        target = tile.sample * numbers.num_dst + tile.row
        shift = read_heads(tensors.stats, 2 * target, tile.is_live, tile, shape)
        inverse_sum = read_heads(tensors.stats, 2 * target + 1, tile.is_live, tile, shape)
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        if merge:
            chunk, mask = chunks_at(tile, done, shape)
            column = columns(tile.piece, shape.channel_block, shape)
            g = read_heads(tensors.partial_delta, 3 * chunk, mask, tile, shape)
            softmax = read_heads(tensors.partial_delta, 3 * chunk + 1, mask, tile, shape)
            share = read_heads(tensors.partial_delta, 3 * chunk + 2, mask, tile, shape)
            total, pivot, moved = move_pivot(pivot, mass, softmax, g, 2)
            share += softmax * (g - pivot)
            sloped_share = read(tensors.partial_sums, 2 * chunk, mask, tile, column, shape.channels, shape)
            sloped = read(tensors.partial_sums, 2 * chunk + 1, mask, tile, column, shape.channels, shape)
            sloped_share += sloped * (g - pivot)
        else:
            edges = edges_at(problem, tile, done, shape, False)
            if tensors.d_attention is not None:
                d_attention = gather_heads(tensors.d_attention, edges.id, edges.mask, tile, shape)
            src, value = src_and_value(problem, edges.src, edges.mask, tile, tile.piece, shape)
            z = z_of(problem, src, dst, edges.term)
            softmax = softmax_of(scores(problem, rule, edges, z, tile, shape), shift, inverse_sum)
            dot = dots(problem, tensors.d_out, edges, value, d_out, tile, shape)
            if tensors.d_attention is not None:
                dot += d_attention
            g = weighted(dropped(dot, problem, rule, edges), problem, edges)
            total, pivot, moved = move_pivot(pivot, mass, softmax, g, 2)
            share, slope = softmax * (g - pivot), slope_at(z, rule.above, rule.below)
            sloped, sloped_share = softmax * slope, share * slope
        shares += mass * moved + over_edges(share)
        with_g += without_g * moved + over_edges(sloped_share)
        mass = total
        without_g += over_edges(sloped)
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial_delta, 3 * tile.record, pivot, tile.is_live, tile, 1, shape)
        write(tensors.partial_delta, 3 * tile.record + 1, mass, tile.is_live, tile, 1, shape)
        write(tensors.partial_delta, 3 * tile.record + 2, shares, tile.is_live, tile, 1, shape)
        write(tensors.partial_sums, 2 * tile.record, with_g, tile.is_live, tile, shape.channels, shape)
        write(tensors.partial_sums, 2 * tile.record + 1, without_g, tile.is_live, tile, shape.channels, shape)
    else:
        past_pivot = divided(shares, mass)
        d_dst = tl.where(tile.length > 0, (with_g - past_pivot * without_g) * rule.att, 0.0)
        write(tensors.delta, tile.record, pivot + past_pivot, tile.is_live, tile, 1, shape)
        write(tensors.d_dst, tile.record, d_dst, tile.is_live, tile, shape.channels, shape)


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
def sources(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Sources, shape: Shape, merge: tl.constexpr
) -> None:
    dtype: tl.constexpr = tensors.partial_value.dtype.element_ty
    rule = rule_of(problem, numbers, tile, shape, dtype)
    d_value = tl.full((shape.head_block, shape.rows, 1, shape.width_block), 0, dtype)
    d_src = tl.full((shape.head_block, shape.rows, 1, shape.channel_block), 0, dtype)  # before the factor att
    d_att = tl.full((shape.head_block, shape.rows, 1, shape.channel_block), 0, dtype)
    if not merge:
        src, value = src_and_value(problem, tile.row, tile.length > 0, tile, tile.piece, shape)
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        if merge:
            chunk, mask = chunks_at(tile, done, shape)
            column = columns(tile.piece, shape.width_block, shape)
            channel = columns(tile.piece, shape.channel_block, shape)
            d_src += over_edges(read(tensors.partial_src, chunk, mask, tile, channel, shape.channels, shape))
            d_value += over_edges(read(tensors.partial_value, chunk, mask, tile, column, shape.width, shape))
        else:
            edges = edges_at(problem, tile, done, shape, True)
            if tensors.d_attention is not None:
                d_attention = gather_heads(tensors.d_attention, edges.id, edges.mask, tile, shape)
            target = tile.sample * numbers.num_dst + edges.dst
            shift = read_heads(tensors.stats, 2 * target, edges.mask, tile, shape)
            inverse_sum = read_heads(tensors.stats, 2 * target + 1, edges.mask, tile, shape)
            delta = read_heads(tensors.delta, target, edges.mask, tile, shape)
            dst = score_piece(problem.dst, edges.dst, edges.mask, tile, tile.piece, shape)
            z = z_of(problem, src, dst, edges.term)
            d_out = value_piece(tensors.d_out, edges.dst, edges.mask, tile, tile.piece, shape)
            softmax = softmax_of(scores(problem, rule, edges, z, tile, shape), shift, inverse_sum)
            dot = dots(problem, tensors.d_out, edges, value, d_out, tile, shape)
            if tensors.d_attention is not None:
                dot += d_attention
            dot = dropped(dot, problem, rule, edges)
            d_e = score_gradient(softmax, weighted(dot, problem, edges), delta)
            d_z = d_e * slope_at(z, rule.above, rule.below)

            d_value += over_edges(weighted(dropped(softmax, problem, rule, edges), problem, edges) * d_out)
            d_src += over_edges(d_z)
            if shape.v2:
                d_att += over_edges(d_z * z)
            edge = tile.sample * numbers.num_edges + edges.id
            if tensors.d_edge_term is not None:
                write(tensors.d_edge_term, edge, d_z * rule.att, edges.mask, tile, shape.channels, shape)
            if tensors.d_edge_bias is not None:
                write(tensors.d_edge_bias, edge, d_e, edges.mask, tile, 1, shape)
            if tensors.d_edge_weight is not None:
                write(tensors.d_edge_weight, edge, softmax * dot, edges.mask, tile, 1, shape)
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial_value, tile.record, d_value, tile.is_live, tile, shape.width, shape)
        write(tensors.partial_src, tile.record, d_src, tile.is_live, tile, shape.channels, shape)
    else:
        write(tensors.d_value, tile.record, d_value, tile.is_live, tile, shape.width, shape)
        d_src = tl.where(tile.length > 0, d_src * rule.att, 0.0)
        write(tensors.d_src, tile.record, d_src, tile.is_live, tile, shape.channels, shape)
    if tensors.d_att is not None:
        program = tl.full((1, 1, 1, 1), 0, tl.int64) + tile.sample * tl.num_programs(0) + tl.program_id(0)
        share = tl.sum(d_att, 1, keep_dims=True)
        write(tensors.d_att, program, share, program >= 0, tile, shape.channels, shape)
