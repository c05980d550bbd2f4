"""What every pass computes for a block of edges: ids, scores and the factors of the weights.

Each load chooses which thread holds which element. Where two blocks disagree, Triton moves the one that was
loaded earlier. So a step loads its small blocks, with one number for each head, before its features.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape, View
from fastgat.backends.triton.axes import full, over_columns
from fastgat.backends.triton.edge_attr import attr_piece, project, projected_piece
from fastgat.backends.triton.formulas import dropout_salt, from_bits, keep_factor, pair_sum
from fastgat.backends.triton.rows import Tile, columns, gather, gather_heads, read, slots
from fastgat.backends.triton.scores import Constants, Operands


class Edges(NamedTuple):
    src: Any
    dst: Any
    target: Any  # `dst`, counted over all samples
    id: Any
    mask: Any
    # Where each end's node may be read. The tile's own row is not read if it has no edge, so that a NaN in
    # it reaches no sum.
    src_mask: Any
    dst_mask: Any
    # The edge terms. Where the problem lacks one, the field is never read.
    term: Any  # only the channels of this piece
    bias: Any
    weight: Any
    attr: Any  # this piece of the dot product's `edge_attr`
    attr_query: Any


class Rule(NamedTuple):
    """What all of a program's edges need for their scores and for dropout."""

    constants: Any
    att: Any  # the channels of this piece, or 1 for a score without `att`
    salt: Any  # this and the next two are the arguments of `keep_factor`
    threshold: Any
    keep_scale: Any


@triton.jit
def att_piece(problem: Problem, tile: Tile, piece: tl.tensor, shape: Shape, dtype: tl.constexpr) -> tl.tensor:
    if shape.score.has_att:
        first = tl.full((1, 1, 1, 1), 0, tl.int64)
        column = columns(piece, shape.channel_block, shape)
        return read(problem.att, first, first == 0, tile, column, shape.channels, shape)
    else:
        return tl.full((1, 1, 1, 1), 1, dtype)


@triton.jit
def constants_of(numbers: Numbers, dtype: tl.constexpr) -> Constants:
    above, below = from_bits(numbers.slope_above, dtype), from_bits(numbers.slope_below, dtype)
    return Constants(above, below, from_bits(numbers.scale, dtype))


@triton.jit
def rule_of(problem: Problem, numbers: Numbers, tile: Tile, shape: Shape, dtype: tl.constexpr) -> Rule:
    att = att_piece(problem, tile, tile.piece, shape, dtype)
    salt = tile.head if problem.seed is None else dropout_salt(tl.load(problem.seed), tile.sample, tile.head)
    keep_scale = from_bits(numbers.keep_scale, dtype)
    return Rule(constants_of(numbers, dtype), att, salt, numbers.threshold, keep_scale)


@triton.jit
def edges_at(
    problem: Problem, numbers: Numbers, tile: Tile, done: tl.tensor, shape: Shape, by_src: tl.constexpr
) -> Edges:
    """The next step's edges, after `done` of each row. With `by_src`, the tile's rows are the sources."""
    slot, mask = slots(tile, done, shape)
    other = tl.load(problem.neighbor + slot, mask, 0).to(tl.int64)
    if by_src:
        src, dst, src_mask, dst_mask = tile.row, other, tile.length > 0, mask
    else:
        src, dst, src_mask, dst_mask = other, tile.row, mask, tile.length > 0
    if problem.edge is None:
        edge = dst * numbers.num_src + src
    else:
        edge = tl.load(problem.edge + slot, mask, 0).to(tl.int64)
    bias = mask if problem.edge_bias is None else gather_heads(problem.edge_bias, edge, mask, tile, shape)
    weight = (
        mask if problem.edge_weight is None else gather_heads(problem.edge_weight, edge, mask, tile, shape)
    )
    target = tile.sample * numbers.num_dst + dst
    term, attr, query = term_piece(problem, edge, mask, tile, tile.piece, shape), mask, mask
    if problem.attr_query is not None:
        query = projected_piece(problem.attr_query, target, dst_mask, tile, tile.piece, shape)
        attr = attr_piece(problem, edge, mask, tile, tile.piece, shape)
    return Edges(src, dst, target, edge, mask, src_mask, dst_mask, term, bias, weight, attr, query)


@triton.jit
def term_piece(
    problem: Problem, edge: tl.tensor, mask: tl.tensor, tile: Tile, piece: tl.tensor, shape: Shape
) -> tl.tensor:
    """What the edges add to src + dst. If they add nothing, the result is a filler."""
    if problem.edge_term is not None:
        return score_piece(problem.edge_term, edge, mask, tile, piece, shape)
    elif problem.edge_key is not None:
        return project(problem, edge, mask, tile, piece, shape)
    else:
        return mask


@triton.jit
def value_piece(
    view: View, node: tl.tensor, mask: tl.tensor, tile: Tile, piece: tl.tensor, shape: Shape
) -> tl.tensor:
    return gather(view, node, mask, tile, columns(piece, shape.width_block, shape), shape.width, shape)


@triton.jit
def score_piece(
    view: View, node: tl.tensor, mask: tl.tensor, tile: Tile, piece: tl.tensor, shape: Shape
) -> tl.tensor:
    """Gathers an operand of the score: this piece's channels, or else its one number for each head."""
    if shape.score.has_channels:
        column = columns(piece, shape.channel_block, shape)
        return gather(view, node, mask, tile, column, shape.channels, shape)
    else:
        return gather_heads(view, node, mask, tile, shape)


@triton.jit
def src_and_value(
    problem: Problem, node: tl.tensor, mask: tl.tensor, tile: Tile, piece: tl.tensor, shape: Shape
) -> tuple:
    if problem.src is None:
        value = value_piece(problem.value, node, mask, tile, piece, shape)
        return value, value
    else:
        src = score_piece(problem.src, node, mask, tile, piece, shape)
        return src, value_piece(problem.value, node, mask, tile, piece, shape)


@triton.jit
def operands_of(problem: Problem, src: tl.tensor, dst: tl.tensor, term: tl.tensor) -> Operands:
    summed = dst + src
    if problem.edge_term is not None or problem.edge_key is not None:
        summed += term
    return Operands(src, dst, summed)


@triton.jit
def _over_channels(operands: Operands, att: tl.tensor, rule: Rule, shape: Shape) -> tl.tensor:
    """One piece's share of the scores, before they are scaled."""
    share = shape.score.formula(operands, rule.constants)
    if shape.score.has_att:
        share *= att
    if shape.score.has_channels:
        share = pair_sum(share, shape.vector)
    return share


@triton.jit
def times_factors(gradient: tl.tensor, rule: Rule, shape: Shape) -> tl.tensor:
    """Completes an operand's gradient with `att` and the scale, which the slopes in scores.py leave out."""
    return shape.score.scaled(gradient * rule.att, rule.constants)


@triton.jit
def attr_dots(
    problem: Problem, by_target: tl.tensor, own: tl.tensor, edges: Edges, tile: Tile, shape: Shape
) -> tl.tensor:
    """<by_target_i, attr_ij> for a tensor of `Projected`, of which `own` holds this piece."""
    if shape.pieces > 1:
        dot = full(0, shape.edges, 1, own.dtype, shape)
        piece = tile.piece * 0
        while piece < shape.pieces:
            factor = projected_piece(by_target, edges.target, edges.dst_mask, tile, piece, shape)
            dot += pair_sum(
                factor * attr_piece(problem, edges.id, edges.mask, tile, piece, shape), shape.vector
            )
            piece += 1
    else:
        dot = pair_sum(own * edges.attr, shape.vector)
    return tl.where(edges.mask, dot, 0.0)


@triton.jit
def scores(problem: Problem, rule: Rule, edges: Edges, own: Operands, tile: Tile, shape: Shape) -> tl.tensor:
    """The edges' scores, and -inf where there is no edge. `own` holds the channels of this piece."""
    if shape.score.has_channels * shape.pieces > 1:
        score = full(0, shape.edges, 1, own.src.dtype, shape)
        piece = tile.piece * 0
        while piece < shape.pieces:
            src = src_and_value(problem, edges.src, edges.src_mask, tile, piece, shape)[0]
            dst = score_piece(problem.dst, edges.dst, edges.dst_mask, tile, piece, shape)
            term = term_piece(problem, edges.id, edges.mask, tile, piece, shape)
            att = att_piece(problem, tile, piece, shape, own.src.dtype)
            score += _over_channels(operands_of(problem, src, dst, term), att, rule, shape)
            piece += 1
    else:
        score = _over_channels(own, rule.att, rule, shape)
    score = shape.score.scaled(score, rule.constants)
    if problem.attr_query is not None:
        score += attr_dots(problem, problem.attr_query, edges.attr_query, edges, tile, shape)
    if problem.edge_bias is not None:
        score += edges.bias
    return tl.where(edges.mask, score, float("-inf"))


@triton.jit
def dots(
    problem: Problem, d_out: View, edges: Edges, value: tl.tensor, d_own: tl.tensor, tile: Tile, shape: Shape
) -> tl.tensor:
    """<d_out_i, value_j>. `value` and `d_own` hold this piece of the two; any other pieces are loaded."""
    if shape.pieces > 1:
        dot = full(0, shape.edges, 1, value.dtype, shape)
        piece = tile.piece * 0
        while piece < shape.pieces:
            source = value_piece(problem.value, edges.src, edges.src_mask, tile, piece, shape)
            target = value_piece(d_out, edges.dst, edges.dst_mask, tile, piece, shape)
            dot += over_columns(source * target)
            piece += 1
    else:
        dot = over_columns(value * d_own)
    return tl.where(edges.mask, dot, 0.0)


@triton.jit
def dropped(block: tl.tensor, problem: Problem, rule: Rule, edges: Edges) -> tl.tensor:
    """The block times dropout's factor for each edge and head."""
    if problem.seed is not None:
        block *= keep_factor(rule.salt, edges.id, rule.threshold, rule.keep_scale)
    return block


@triton.jit
def weighted(block: tl.tensor, problem: Problem, edges: Edges) -> tl.tensor:
    if problem.edge_weight is not None:
        block *= edges.weight
    return block
