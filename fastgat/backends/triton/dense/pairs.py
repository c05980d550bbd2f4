"""What every dense pass computes for a tile: some targets × 32 sources, of one sample and head.

A program owns one side's nodes, which run along axis 0, and meets those of the other along axis 1. Targets
and sources are indices that broadcast, so the same code serves whichever side is owned.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, View
from fastgat.backends.triton.dense.products import product, weighted_sum
from fastgat.backends.triton.edges import Rule, constants_of, operands_of
from fastgat.backends.triton.formulas import dropout_salt, from_bits
from fastgat.backends.triton.rows import row_at, widen
from fastgat.backends.triton.scores import Operands

# A tile's sources. One word of the mask holds a target's bits for them.
SIDE = tl.constexpr(32)


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    score: Any  # an entry of scores.py. It must not come last: see View
    is_product: Any  # whether the score is <src, dst>, so that a tile's scores are a matrix product
    heads: Any
    width: Any  # D
    channels: Any  # C, and 1 for a score without channels
    targets: Any  # of a tile
    width_block: Any
    channel_block: Any
    pieces: Any  # how many blocks of columns cover D and C. Each has a program of its own
    depth: Any  # columns in one step of `pair_products`
    precision: Any  # of tl.dot, for float32


class Place(NamedTuple):
    sample: Any
    head: Any
    piece: Any
    first_row: Any  # of the sample's mask, among those of all samples


class Pairs(NamedTuple):
    src: Any
    dst: Any
    id: Any
    mask: Any  # the edges
    src_mask: Any  # the nodes that exist
    dst_mask: Any
    # Where the inputs of the score begin. If the problem lacks a term, its field is never read.
    src_at: Any
    dst_at: Any
    term_at: Any
    weight: Any


@triton.jit
def nodes(block: tl.tensor, side: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """The ids of a block's `side` nodes, laid along that axis of a tile."""
    return tl.expand_dims(block.to(tl.int64) * side + tl.arange(0, side), 1 - axis)


@triton.jit
def at(view: View, index: tl.tensor, place: Place) -> tl.tensor:
    """The address of view[sample, index, head]."""
    return row_at(view, index, place) + place.head * view.head_stride


@triton.jit
def rule_of(problem: Problem, numbers: Numbers, place: Place, dtype: tl.constexpr) -> Rule:
    sample, head = place.sample, place.head
    salt = head if problem.seed is None else dropout_salt(tl.load(problem.seed), sample, head)
    keep_scale = from_bits(numbers.keep_scale, dtype)
    # Tiles read `att` from memory one channel at a time, and never read `Rule.att`: any tensor can fill it.
    return Rule(constants_of(numbers, dtype), keep_scale, salt, numbers.threshold, keep_scale)


@triton.jit
def words_of(
    problem: Problem, numbers: Numbers, place: Place, dst: tl.tensor, src_block: tl.tensor
) -> tl.tensor:
    """Each target's bits for a block of sources."""
    if problem.bits is None:
        return tl.where(dst < numbers.num_dst, -1, 0)
    else:
        word = (place.first_row + dst) * blocks_of(numbers.num_src, SIDE) + src_block
        return tl.load(problem.bits + word, dst < numbers.num_dst, 0)


@triton.jit
def unless_level(
    block: tl.tensor, problem: Problem, dst: tl.tensor, dst_mask: tl.tensor, place: Place
) -> tl.tensor:
    """Scores or their gradients, with 0 for the targets that `Mask.is_level` marks."""
    if problem.is_level is not None:
        block = tl.where(tl.load(problem.is_level + place.first_row + dst, dst_mask, 0) != 0, 0.0, block)
    return block


@triton.jit
def blocks_of(count: tl.tensor, side: tl.constexpr) -> tl.tensor:
    return (count.to(tl.int64) + (side - 1)) // side


@triton.jit
def has_edges(problem: Problem, words: tl.tensor) -> tl.tensor:
    return tl.full((), 1, tl.int1) if problem.bits is None else tl.max((words != 0).to(tl.int32)) > 0


@triton.jit
def pairs_of(
    problem: Problem, numbers: Numbers, place: Place, dst: tl.tensor, src: tl.tensor, words: tl.tensor
) -> Pairs:
    src_mask, dst_mask = src < numbers.num_src, dst < numbers.num_dst
    mask = ((words >> (src % SIDE).to(tl.int32)) & 1 != 0) & src_mask
    edge = dst * numbers.num_src + src
    term_at = mask if problem.edge_term is None else at(problem.edge_term, edge, place)
    weight = mask if problem.edge_weight is None else tl.load(at(problem.edge_weight, edge, place), mask, 0.0)
    src_at, dst_at = at(problem.src, src, place), at(problem.dst, dst, place)
    return Pairs(src, dst, edge, mask, src_mask, dst_mask, src_at, dst_at, term_at, weight)


@triton.jit
def operands_at(problem: Problem, pairs: Pairs, channel: tl.tensor) -> Operands:
    dst = widen(tl.load(pairs.dst_at + channel, pairs.dst_mask, 0.0))
    src = widen(tl.load(pairs.src_at + channel, pairs.src_mask, 0.0))
    term = dst if problem.edge_term is None else widen(tl.load(pairs.term_at + channel, pairs.mask, 0.0))
    return operands_of(problem, src, dst, term)


@triton.jit
def scores(problem: Problem, rule: Rule, pairs: Pairs, place: Place, shape: Shape) -> tl.tensor:
    """The scores, and -inf off the edges. All passes add the channels in one order, to get the same bits."""
    if shape.is_product:
        score = pair_products(problem.src, problem.dst, shape.channels, pairs, place, shape)
    elif shape.score.has_channels:
        score = tl.full(pairs.mask.shape, 0, rule.keep_scale.dtype)
        for channel in range(shape.channels):
            share = shape.score.formula(operands_at(problem, pairs, channel), rule.constants)
            if shape.score.has_att:
                score = tl.fma(share, tl.load(problem.att + place.head * shape.channels + channel), score)
            else:
                score += share
    else:
        score = shape.score.formula(operands_at(problem, pairs, 0), rule.constants)
    score = unless_level(shape.score.scaled(score, rule.constants), problem, pairs.dst, pairs.dst_mask, place)
    if problem.edge_bias is not None:
        score += tl.load(at(problem.edge_bias, pairs.id, place), pairs.mask, 0.0)
    return tl.where(pairs.mask, score, float("-inf"))


@triton.jit
def features(
    view: View, node: tl.tensor, mask: tl.tensor, column: tl.tensor, width: tl.constexpr, place: Place
) -> tl.tensor:
    return tl.load(at(view, node, place) + column, mask & (column < width), 0.0)


@triton.jit
def rows_of_block(
    view: View,
    block: tl.tensor,
    side: tl.constexpr,
    count: tl.tensor,
    column: tl.tensor,
    width: tl.constexpr,
    place: Place,
) -> tl.tensor:
    """These columns of the features of a block of `side` nodes, of which `count` exist in all."""
    node = nodes(block, side, 0)
    return features(view, node, node < count, column, width, place)


@triton.jit
def gathered(
    problem: Problem,
    rule: Rule,
    weight: tl.tensor,
    view: View,
    block: tl.tensor,
    count: tl.tensor,
    place: Place,
    shape: Shape,
) -> tl.tensor:
    """For each own node, the weighted sum of this piece of the features of the other side's block."""
    column = columns(place, shape.width_block)
    rows = rows_of_block(view, block, weight.shape[1], count, column, shape.width, place)
    # A softmax and its numerators are at most 1, so only dropout and edge weights make a weight larger.
    return weighted_sum(
        weight, rule.keep_scale if problem.edge_weight is None else None, rows, shape.precision
    )


@triton.jit
def pair_products(
    of_src: View, of_dst: View, width: tl.constexpr, pairs: Pairs, place: Place, shape: Shape
) -> tl.tensor:
    """<of_dst[i], of_src[j]> for all pairs of the tile."""
    dtype: tl.constexpr = tl.float64 if of_src.data.dtype.element_ty == tl.float64 else tl.float32
    total = tl.full(pairs.mask.shape, 0, dtype)
    # Triton would unroll a `for` of one step, and then lay this product out to suit the next, with 16 whole
    # rows for each warp. A tile has too few rows for that, so several warps would compute the same ones.
    step = 0
    while step * shape.depth < width:
        column = step * shape.depth + tl.arange(0, shape.depth)
        if pairs.src.shape[1] == 1:  # the sources run along axis 0
            own = features(of_src, pairs.src, pairs.src_mask, column[None, :], width, place)
            other = features(of_dst, pairs.dst, pairs.dst_mask, column[:, None], width, place)
        else:
            own = features(of_dst, pairs.dst, pairs.dst_mask, column[None, :], width, place)
            other = features(of_src, pairs.src, pairs.src_mask, column[:, None], width, place)
        total = product(own, other, total, shape.precision)
        step += 1
    return total


@triton.jit
def dots(
    problem: Problem, d_out: View, d_attention: View, pairs: Pairs, place: Place, shape: Shape
) -> tl.tensor:
    """<d_out_i, value_j> + d_attention_ij on the edges, and 0 elsewhere."""
    dot = pair_products(problem.value, d_out, shape.width, pairs, place, shape)
    if d_attention is not None:
        dot += tl.load(at(d_attention, pairs.id, place), pairs.mask, 0.0)
    return tl.where(pairs.mask, dot, 0.0)


@triton.jit
def laid_out_like(block: tl.tensor, dot: tl.tensor) -> tl.tensor:
    """The block, in the thread layout of `dot`. A NaN of `dot` is passed on, as it would be in any case.

    Without this false dependence on a product, Triton computes the block a second time, in a layout where
    each thread of every warp holds whole rows.
    """
    return tl.where(dot == dot, block, dot)


@triton.jit
def over_others(block: tl.tensor) -> tl.tensor:
    return tl.sum(block, 1, keep_dims=True)


@triton.jit
def columns(place: Place, size: tl.constexpr) -> tl.tensor:
    return place.piece * size + tl.arange(0, size)[None, :]


@triton.jit
def read(data: tl.tensor, record: tl.tensor, mask: tl.tensor, place: Place, shape: Shape) -> tl.tensor:
    """Reads a contiguous [records, H], and gives 0 outside the mask."""
    return tl.load(data + record * shape.heads + place.head, mask, 0.0)


@triton.jit
def write_gradient(
    view: View, node: tl.tensor, block: tl.tensor, mask: tl.tensor, place: Place, width: tl.constexpr
) -> None:
    """As `write`, for rows of any stride."""
    column = columns(place, block.shape[1])
    tl.store(at(view, node, place) + column, block.to(view.data.dtype.element_ty), mask & (column < width))


@triton.jit
def write(
    data: tl.tensor,
    record: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    place: Place,
    width: tl.constexpr,
    shape: Shape,
) -> None:
    """Writes this piece's columns of a contiguous [records, H, width]. Only piece 0 writes a width of 1."""
    column = columns(place, block.shape[1])
    data += (record * shape.heads + place.head) * width + column
    tl.store(data, block.to(data.dtype.element_ty), mask & (column < width))
