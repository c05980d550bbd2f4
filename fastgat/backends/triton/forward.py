"""The forward passes over a graph's rows. With P the softmax and k dropout's factor times edge_weight:

    attention_ij = P_ij k_ij    out_i = sum_j attention_ij value_j

A pass leaves the sums of a hub's chunks in `partial`. It is then run again with `merge`, where it walks
those sums in order, in place of edges, and finishes the hubs. So every result has one writer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape
from fastgat.backends.triton.axes import EDGE, full, over_edges
from fastgat.backends.triton.edge_attr import projected_piece
from fastgat.backends.triton.edges import (
    dropped,
    edges_at,
    operands_of,
    rule_of,
    score_piece,
    scores,
    src_and_value,
    weighted,
)
from fastgat.backends.triton.formulas import inverse_of, raise_max, shift_of, softmax_of
from fastgat.backends.triton.rows import (
    Tile,
    chunks_at,
    columns,
    read,
    read_heads,
    write,
    write_rows,
)
from fastgat.backends.triton.saved_sums import save_sums


class Forward(NamedTuple):
    out: Any  # a View
    stats: Any  # None if nothing is saved
    partial_out: Any
    partial_stats: Any  # [chunks, 2, H]: a chunk's maximum and sum
    # Three for saved_sums.py, or None: each chunk's sums over the edges with src + dst > 0, and `Call.sums`.
    partial_out_above: Any = None
    partial_total_above: Any = None
    sums: Any = None
    attr_sums: Any = None  # `Projected.sums`
    partial_attr_sums: Any = None
    end: None = None  # must come last: see View


@triton.jit
def forward(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Forward, shape: Shape, merge: tl.constexpr
) -> None:
    dtype: tl.constexpr = tensors.partial_out.dtype.element_ty
    largest = full(float("-inf"), 1, 1, dtype, shape)
    total = full(0, 1, 1, dtype, shape)
    out = full(0, 1, shape.width_block, dtype, shape)
    total_above, out_above, attr_sums = total, out, out
    if not merge:
        rule = rule_of(problem, numbers, tile, shape, dtype)
        dst = score_piece(problem.dst, tile.row, tile.length > 0, tile, tile.piece, shape)
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        if merge:
            chunk, mask = chunks_at(tile, done, shape)
            score = tl.where(
                mask, read_heads(tensors.partial_stats, 2 * chunk, mask, tile, shape), float("-inf")
            )
            largest, rescale, weight = raise_max(largest, score, EDGE)
            mass = weight * read_heads(tensors.partial_stats, 2 * chunk + 1, mask, tile, shape)
            column = columns(tile.piece, shape.width_block, shape)
            if tensors.sums is not None:
                mass_above = weight * read_heads(tensors.partial_total_above, chunk, mask, tile, shape)
                above = weight * read(
                    tensors.partial_out_above, chunk, mask, tile, column, shape.width, shape
                )
            if tensors.attr_sums is not None:
                attr = projected_piece(tensors.partial_attr_sums, chunk, mask, tile, tile.piece, shape)
            value = read(tensors.partial_out, chunk, mask, tile, column, shape.width, shape)
        else:
            edges = edges_at(problem, numbers, tile, done, shape, False)
            src, value = src_and_value(problem, edges.src, edges.mask, tile, tile.piece, shape)
            operands = operands_of(problem, src, dst, edges.term)
            largest, rescale, mass = raise_max(
                largest, scores(problem, rule, edges, operands, tile, shape), EDGE
            )
            weight, attr = weighted(dropped(mass, problem, rule, edges), problem, edges), edges.attr
            if tensors.sums is not None:
                is_above = operands.summed > 0
                mass_above, above = tl.where(is_above, mass, 0.0), tl.where(is_above, weight, 0.0) * value
        total = total * rescale + over_edges(mass)
        out = out * rescale + over_edges(weight * value)
        if tensors.sums is not None:
            total_above = total_above * rescale + over_edges(mass_above)
            out_above = out_above * rescale + over_edges(above)
        if tensors.attr_sums is not None:
            attr_sums = attr_sums * rescale + over_edges(weight * attr)
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial_out, tile.record, out, tile.is_live, tile, shape.width, shape)
        write(tensors.partial_stats, 2 * tile.record, largest, tile.is_live, tile, 1, shape)
        write(tensors.partial_stats, 2 * tile.record + 1, total, tile.is_live, tile, 1, shape)
        if tensors.sums is not None:
            write(tensors.partial_out_above, tile.record, out_above, tile.is_live, tile, shape.width, shape)
            write(tensors.partial_total_above, tile.record, total_above, tile.is_live, tile, 1, shape)
        if tensors.attr_sums is not None:
            write(
                tensors.partial_attr_sums, tile.record, attr_sums, tile.is_live, tile, shape.features, shape
            )
    else:
        inverse_sum = inverse_of(total)
        write_rows(tensors.out, out * inverse_sum, tile, shape.width, shape)
        if tensors.stats is not None:
            write(tensors.stats, 2 * tile.record, shift_of(largest), tile.is_live, tile, 1, shape)
            write(tensors.stats, 2 * tile.record + 1, inverse_sum, tile.is_live, tile, 1, shape)
        if tensors.sums is not None:
            save_sums(tensors.sums, out, total, out_above, total_above, tile, shape)
        if tensors.attr_sums is not None:
            attr_sums *= inverse_sum
            write(tensors.attr_sums, tile.record, attr_sums, tile.is_live, tile, shape.features, shape)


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
        edges = edges_at(problem, numbers, tile, done, shape, False)
        # The load of the value is compiled away.
        src = src_and_value(problem, edges.src, edges.mask, tile, tile.piece, shape)[0]
        operands = operands_of(problem, src, dst, edges.term)
        softmax = softmax_of(scores(problem, rule, edges, operands, tile, shape), shift, inverse_sum)
        weight = weighted(dropped(softmax, problem, rule, edges), problem, edges)
        edge = tile.sample * numbers.num_edges + edges.id
        write(tensors.attention, edge, weight, edges.mask, tile, 1, shape)
        done += shape.edges
