"""The backward passes: one over the targets, then one over the sources.

As in forward.py, P is the softmax, k is dropout's factor times edge_weight, and `merge` finishes the hubs:

    d_softmax_ij = k_ij (<d_out_i, value_j> + d_attention_ij)    delta_i = sum_j P_ij d_softmax_ij
    d_score_ij = P_ij (d_softmax_ij - delta_i)                   d_value_j = sum_i P_ij k_ij d_out_i

The gradients of the score's operands are sums of d_score times the slopes in scores.py.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape
from fastgat.backends.triton.axes import EDGE, ROW, full, over_edges
from fastgat.backends.triton.edge_attr import project_back, projected_piece, write_d_attr
from fastgat.backends.triton.edges import (
    attr_dots,
    dots,
    dropped,
    edges_at,
    operands_of,
    rule_of,
    score_piece,
    scores,
    src_and_value,
    times_factors,
    value_piece,
    weighted,
)
from fastgat.backends.triton.formulas import divided, move_pivot, score_gradient, softmax_of
from fastgat.backends.triton.rows import (
    Tile,
    chunks_at,
    columns,
    gather_heads,
    read,
    read_heads,
    write,
    write_rows,
)


class Targets(NamedTuple):
    delta: Any
    d_dst: Any  # a View
    partial_delta: Any  # [chunks, 3, H]: a chunk's pivot, mass and shares
    partial_sums: Any  # [chunks, 2, H, C]: its sloped shares and sloped mass
    d_query: Any  # of `Projected`, or None
    partial_query: Any  # [chunks, 2, H, F]: as `partial_sums`, for `d_query`
    stats: Any = None
    d_out: Any = None
    d_attention: Any = None
    d_sums: Any = None  # of `Projected`
    end: None = None  # must come last: see View


@triton.jit
def _sloped_at(
    partials: tl.tensor,
    chunk: tl.tensor,
    mask: tl.tensor,
    moved: tl.tensor,
    tile: Tile,
    width: tl.constexpr,
    shape: Shape,
) -> tuple:
    """Some chunks' sloped shares and sloped mass. `moved` is their own pivots less the hub's."""
    column = columns(tile.piece, shape.channel_block, shape)
    shares = read(partials, 2 * chunk, mask, tile, column, width, shape)
    mass = read(partials, 2 * chunk + 1, mask, tile, column, width, shape)
    return shares + mass * moved, mass


@triton.jit
def _add_sloped(sums: tl.tuple, step: tl.tuple, moved: tl.tensor) -> tuple:
    """Adds a step's sloped shares and sloped mass to those so far, whose pivot has since moved."""
    return sums[0] + (sums[1] * moved + over_edges(step[0])), sums[1] + over_edges(step[1])


@triton.jit
def _write_sloped(partials: tl.tensor, sums: tl.tuple, tile: Tile, width: tl.constexpr, shape: Shape) -> None:
    write(partials, 2 * tile.record, sums[0], tile.is_live, tile, width, shape)
    write(partials, 2 * tile.record + 1, sums[1], tile.is_live, tile, width, shape)


@triton.jit
def targets(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Targets, shape: Shape, merge: tl.constexpr
) -> None:
    """Finds delta and d_dst in one walk, although d_score needs delta. With the score's slope by `dst`:

        sloped_shares = sum P (d_softmax - pivot) slope    sloped_mass = sum P slope
        d_dst = sloped_shares - (delta - pivot) sloped_mass

    `mass` and `shares` are those sums without the slope, so delta - pivot = shares / mass. The division is
    needed because forward's P adds up to 1 only within rounding. `move_pivot` explains the pivot.
    `Projected.d_query` is found in the same way, with `edge_attr` as the slope.
    """
    dtype: tl.constexpr = tensors.delta.dtype.element_ty
    rule = rule_of(problem, numbers, tile, shape, dtype)
    zeros = full(0, 1, 1, dtype, shape)
    pivot, mass, shares = zeros, zeros, zeros
    wide_zeros = full(0, 1, shape.channel_block, dtype, shape)
    by_dst, by_query = (wide_zeros, wide_zeros), (wide_zeros, wide_zeros)  # each (sloped_shares, sloped_mass)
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
            d_softmax = read_heads(tensors.partial_delta, 3 * chunk, mask, tile, shape)
            softmax = read_heads(tensors.partial_delta, 3 * chunk + 1, mask, tile, shape)
            share = read_heads(tensors.partial_delta, 3 * chunk + 2, mask, tile, shape)
            total, pivot, moved = move_pivot(pivot, mass, softmax, d_softmax, EDGE)
            apart = d_softmax - pivot
            share += softmax * apart
            to_dst = _sloped_at(tensors.partial_sums, chunk, mask, apart, tile, shape.channels, shape)
            if tensors.d_query is not None:
                to_query = _sloped_at(tensors.partial_query, chunk, mask, apart, tile, shape.features, shape)
        else:
            edges = edges_at(problem, numbers, tile, done, shape, False)
            if tensors.d_attention is not None:
                d_attention = gather_heads(tensors.d_attention, edges.id, edges.mask, tile, shape)
            src, value = src_and_value(problem, edges.src, edges.mask, tile, tile.piece, shape)
            operands = operands_of(problem, src, dst, edges.term)
            softmax = softmax_of(scores(problem, rule, edges, operands, tile, shape), shift, inverse_sum)
            dot = dots(problem, tensors.d_out, edges, value, d_out, tile, shape)
            if tensors.d_attention is not None:
                dot += d_attention
            if tensors.d_sums is not None:
                d_sums = projected_piece(
                    tensors.d_sums, edges.target, edges.dst_mask, tile, tile.piece, shape
                )
                dot += attr_dots(problem, tensors.d_sums, d_sums, edges, tile, shape)
            d_softmax = weighted(dropped(dot, problem, rule, edges), problem, edges)
            total, pivot, moved = move_pivot(pivot, mass, softmax, d_softmax, EDGE)
            share, slope = softmax * (d_softmax - pivot), shape.score.dst_slope(operands, rule.constants)
            to_dst = share * slope, softmax * slope
            if tensors.d_query is not None:
                to_query = share * edges.attr, softmax * edges.attr
        shares += mass * moved + over_edges(share)
        mass, by_dst = total, _add_sloped(by_dst, to_dst, moved)
        if tensors.d_query is not None:
            by_query = _add_sloped(by_query, to_query, moved)
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial_delta, 3 * tile.record, pivot, tile.is_live, tile, 1, shape)
        write(tensors.partial_delta, 3 * tile.record + 1, mass, tile.is_live, tile, 1, shape)
        write(tensors.partial_delta, 3 * tile.record + 2, shares, tile.is_live, tile, 1, shape)
        _write_sloped(tensors.partial_sums, by_dst, tile, shape.channels, shape)
        if tensors.d_query is not None:
            _write_sloped(tensors.partial_query, by_query, tile, shape.features, shape)
    else:
        past_pivot = divided(shares, mass)
        d_dst = times_factors(by_dst[0] - past_pivot * by_dst[1], rule, shape)
        d_dst = tl.where(tile.length > 0, d_dst, 0.0)
        write(tensors.delta, tile.record, pivot + past_pivot, tile.is_live, tile, 1, shape)
        write_rows(tensors.d_dst, d_dst, tile, shape.channels, shape)
        if tensors.d_query is not None:
            d_query = tl.where(tile.length > 0, by_query[0] - past_pivot * by_query[1], 0.0)
            write(tensors.d_query, tile.record, d_query, tile.is_live, tile, shape.features, shape)


class Sources(NamedTuple):
    d_value: Any  # this and `d_src` are Views
    d_src: Any
    partial_value: Any
    partial_src: Any
    stats: Any = None
    d_out: Any = None
    d_attention: Any = None
    d_sums: Any = None  # of `Projected`
    delta: Any = None
    d_att: Any = None  # [tiles, H, C]: each tile's share
    d_edge_term: Any = None
    d_edge_bias: Any = None
    d_edge_weight: Any = None
    d_edge_attr: Any = None
    d_edge_key: Any = None  # GATv2's, as [programs, F, H, C]: each program's share, which begins as zeros
    end: None = None  # must come last: see View


@triton.jit
def sources(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Sources, shape: Shape, merge: tl.constexpr
) -> None:
    dtype: tl.constexpr = tensors.partial_value.dtype.element_ty
    rule = rule_of(problem, numbers, tile, shape, dtype)
    d_value = full(0, 1, shape.width_block, dtype, shape)
    d_src = full(0, 1, shape.channel_block, dtype, shape)
    d_att = full(0, 1, shape.channel_block, dtype, shape)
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
            edges = edges_at(problem, numbers, tile, done, shape, True)
            if tensors.d_attention is not None:
                d_attention = gather_heads(tensors.d_attention, edges.id, edges.mask, tile, shape)
            shift = read_heads(tensors.stats, 2 * edges.target, edges.mask, tile, shape)
            inverse_sum = read_heads(tensors.stats, 2 * edges.target + 1, edges.mask, tile, shape)
            delta = read_heads(tensors.delta, edges.target, edges.mask, tile, shape)
            dst = score_piece(problem.dst, edges.dst, edges.mask, tile, tile.piece, shape)
            operands = operands_of(problem, src, dst, edges.term)
            d_out = value_piece(tensors.d_out, edges.dst, edges.mask, tile, tile.piece, shape)
            softmax = softmax_of(scores(problem, rule, edges, operands, tile, shape), shift, inverse_sum)
            dot = dots(problem, tensors.d_out, edges, value, d_out, tile, shape)
            if tensors.d_attention is not None:
                dot += d_attention
            if tensors.d_sums is not None:
                d_sums = projected_piece(
                    tensors.d_sums, edges.target, edges.dst_mask, tile, tile.piece, shape
                )
                dot += attr_dots(problem, tensors.d_sums, d_sums, edges, tile, shape)
            dot = dropped(dot, problem, rule, edges)
            d_score = score_gradient(softmax, weighted(dot, problem, edges), delta)
            sloped = d_score * shape.score.src_slope(operands, rule.constants)

            weight = weighted(dropped(softmax, problem, rule, edges), problem, edges)
            d_value += over_edges(weight * d_out)
            d_src += over_edges(sloped)
            if shape.score.has_att:
                d_att += over_edges(shape.score.att_gradient(d_score, operands, rule.constants))
            edge = tile.sample * numbers.num_edges + edges.id
            d_term = times_factors(sloped, rule, shape)
            if problem.attr_query is not None and tensors.d_edge_attr is not None:
                by_head = d_score * edges.attr_query + weight * d_sums
                write_d_attr(tensors.d_edge_attr, edge, by_head, edges.mask, tile, shape)
            elif tensors.d_edge_attr is not None or tensors.d_edge_key is not None:
                project_back(
                    problem,
                    tensors.d_edge_attr,
                    tensors.d_edge_key,
                    d_term,
                    edges.id,
                    edge,
                    edges.mask,
                    tile,
                    shape,
                )
            if tensors.d_edge_term is not None:
                write(tensors.d_edge_term, edge, d_term, edges.mask, tile, shape.channels, shape)
            if tensors.d_edge_bias is not None:
                write(tensors.d_edge_bias, edge, d_score, edges.mask, tile, 1, shape)
            if tensors.d_edge_weight is not None:
                write(tensors.d_edge_weight, edge, softmax * dot, edges.mask, tile, 1, shape)
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial_value, tile.record, d_value, tile.is_live, tile, shape.width, shape)
        write(tensors.partial_src, tile.record, d_src, tile.is_live, tile, shape.channels, shape)
    else:
        write_rows(tensors.d_value, d_value, tile, shape.width, shape)
        d_src = tl.where(tile.length > 0, times_factors(d_src, rule, shape), 0.0)
        write_rows(tensors.d_src, d_src, tile, shape.channels, shape)
    if tensors.d_att is not None:
        number = tl.full((1, 1, 1, 1), 0, tl.int64) + tile.number
        share = tl.sum(d_att, ROW, keep_dims=True)
        write(tensors.d_att, number, share, number >= 0, tile, shape.channels, shape)
