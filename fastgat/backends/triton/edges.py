"""What every pass computes for a block of edges: ids, scores and the factors of the weights.

Where blocks of different thread layouts meet, Triton keeps the layout of the later load. A step therefore
loads its numbers per head first and its features last, so that only the small blocks change layout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape, View
from fastgat.backends.triton.formulas import dropout_salt, from_bits, keep_factor, score
from fastgat.backends.triton.rows import Tile, columns, gather, gather_heads, read, slots


class Edges(NamedTuple):
    src: Any
    dst: Any
    id: Any
    mask: Any
    # One end is the tile's own row. Reading nothing of a row without edges keeps its NaN out of the sums.
    src_mask: Any
    dst_mask: Any
    # The edge terms. Where the problem lacks one, the field is never read.
    term: Any  # this piece's
    bias: Any
    weight: Any


class Rule(NamedTuple):
    """What a program's edges share."""

    above: Any
    below: Any
    att: Any  # this piece's, and 1 for GAT
    salt: Any
    threshold: Any
    scale: Any


@triton.jit
def att_piece(p: Problem, t: Tile, piece: tl.tensor, s: Shape) -> tl.tensor:
    first = tl.full((1, 1, 1, 1), 0, tl.int64)
    return read(p.att, first, first == 0, t, columns(piece, s.channel_block, s), s.channels, s)


@triton.jit
def rule_of(p: Problem, n: Numbers, t: Tile, s: Shape, dtype: tl.constexpr) -> Rule:
    att = att_piece(p, t, t.piece, s) if s.v2 else tl.full((1, 1, 1, 1), 1, dtype)
    salt = t.head if p.seed is None else dropout_salt(tl.load(p.seed), t.sample, t.head)
    above, below = from_bits(n.above, dtype), from_bits(n.below, dtype)
    return Rule(above, below, att, salt, n.threshold, from_bits(n.scale, dtype))


@triton.jit
def edges_at(p: Problem, t: Tile, done: tl.tensor, s: Shape, by_src: tl.constexpr) -> Edges:
    slot, mask = slots(t, done, s)
    other = tl.load(p.neighbor + slot, mask, 0).to(tl.int64)
    if by_src:
        src, dst, src_mask, dst_mask = t.row, other, t.length > 0, mask
    else:
        src, dst, src_mask, dst_mask = other, t.row, mask, t.length > 0
    edge = tl.load(p.edge + slot, mask, 0).to(tl.int64)
    bias = mask if p.edge_bias is None else gather_heads(p.edge_bias, edge, mask, t, s)
    weight = mask if p.edge_weight is None else gather_heads(p.edge_weight, edge, mask, t, s)
    term = mask if p.edge_term is None else score_piece(p.edge_term, edge, mask, t, t.piece, s)
    return Edges(src, dst, edge, mask, src_mask, dst_mask, term, bias, weight)


@triton.jit
def value_piece(
    view: View, node: tl.tensor, mask: tl.tensor, t: Tile, piece: tl.tensor, s: Shape
) -> tl.tensor:
    return gather(view, node, mask, t, columns(piece, s.width_block, s), s.width, s)


@triton.jit
def score_piece(
    view: View, node: tl.tensor, mask: tl.tensor, t: Tile, piece: tl.tensor, s: Shape
) -> tl.tensor:
    """Of an input of the score: channels for GATv2, and one number for GAT."""
    if s.v2:
        return gather(view, node, mask, t, columns(piece, s.channel_block, s), s.channels, s)
    else:
        return gather_heads(view, node, mask, t, s)


@triton.jit
def src_and_value(p: Problem, node: tl.tensor, mask: tl.tensor, t: Tile, piece: tl.tensor, s: Shape) -> tuple:
    if p.src is None:
        value = value_piece(p.value, node, mask, t, piece, s)
        return value, value
    else:
        return score_piece(p.src, node, mask, t, piece, s), value_piece(p.value, node, mask, t, piece, s)


@triton.jit
def z_of(p: Problem, src: tl.tensor, dst: tl.tensor, term: tl.tensor) -> tl.tensor:
    z = dst + src
    if p.edge_term is not None:
        z += term
    return z


@triton.jit
def scores(p: Problem, rule: Rule, edges: Edges, z: tl.tensor, t: Tile, s: Shape) -> tl.tensor:
    """-inf where there is no edge. z is this piece's."""
    if s.v2 * s.pieces > 1:
        e = tl.full((s.head_block, s.rows, s.edges, 1), 0, z.dtype)
        piece = t.piece * 0
        while piece < s.pieces:
            src = src_and_value(p, edges.src, edges.src_mask, t, piece, s)[0]
            dst = score_piece(p.dst, edges.dst, edges.dst_mask, t, piece, s)
            term = dst if p.edge_term is None else score_piece(p.edge_term, edges.id, edges.mask, t, piece, s)
            e += score(
                z_of(p, src, dst, term), att_piece(p, t, piece, s), rule.above, rule.below, s.v2, s.vector
            )
            piece += 1
    else:
        e = score(z, rule.att, rule.above, rule.below, s.v2, s.vector)
    if p.edge_bias is not None:
        e += edges.bias
    return tl.where(edges.mask, e, float("-inf"))


@triton.jit
def dots(
    p: Problem, d_out: View, edges: Edges, value: tl.tensor, d_own: tl.tensor, t: Tile, s: Shape
) -> tl.tensor:
    """<d_out_i, value_j>, given this piece of both."""
    if s.pieces > 1:
        dot = tl.full((s.head_block, s.rows, s.edges, 1), 0, value.dtype)
        piece = t.piece * 0
        while piece < s.pieces:
            source = value_piece(p.value, edges.src, edges.src_mask, t, piece, s)
            dot += tl.sum(
                source * value_piece(d_out, edges.dst, edges.dst_mask, t, piece, s), 3, keep_dims=True
            )
            piece += 1
    else:
        dot = tl.sum(value * d_own, 3, keep_dims=True)
    return tl.where(edges.mask, dot, 0.0)


@triton.jit
def dropped(x: tl.tensor, p: Problem, rule: Rule, edges: Edges) -> tl.tensor:
    if p.seed is not None:
        x *= keep_factor(rule.salt, edges.id, rule.threshold, rule.scale)
    return x


@triton.jit
def weighted(x: tl.tensor, p: Problem, edges: Edges) -> tl.tensor:
    if p.edge_weight is not None:
        x *= edges.weight
    return x
