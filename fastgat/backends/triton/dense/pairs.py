"""What every dense pass computes for a tile: 32 × 32 pairs of one sample and head.

A program owns 32 nodes, which run along axis 0, and meets the nodes of the other side along axis 1. Targets
and sources are indices that broadcast, so the same code serves whichever side is owned.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, View
from fastgat.backends.triton.edges import Rule
from fastgat.backends.triton.formulas import dropout_salt, from_bits, slope_at
from fastgat.backends.triton.rows import row_at, widen

# A tile's side. One word of the mask holds a target's bits for it.
SIDE = tl.constexpr(32)


class Shape(NamedTuple):
    """Constants."""

    heads: Any
    width: Any  # D
    channels: Any  # C, and 1 for GAT
    width_block: Any
    channel_block: Any
    pieces: Any  # blocks that cover D and C
    depth: Any  # columns of D in one step of <d_out, value>
    precision: Any  # of tl.dot
    v2: Any


class Place(NamedTuple):
    sample: Any
    head: Any
    piece: Any
    first_word: Any  # of the sample's mask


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
def nodes(block: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(block.to(tl.int64) * SIDE + tl.arange(0, SIDE), 1 - axis)


@triton.jit
def at(view: View, index: tl.tensor, t: Place) -> tl.tensor:
    return row_at(view, index, t) + t.head * view.head_stride


@triton.jit
def rule_of(p: Problem, n: Numbers, t: Place, dtype: tl.constexpr) -> Rule:
    salt = t.head if p.seed is None else dropout_salt(tl.load(p.seed), t.sample, t.head)
    above, below = from_bits(n.above, dtype), from_bits(n.below, dtype)
    return Rule(above, below, above, salt, n.threshold, from_bits(n.scale, dtype))  # att is read by channel


@triton.jit
def words_of(p: Problem, n: Numbers, t: Place, dst: tl.tensor, src_block: tl.tensor) -> tl.tensor:
    """Each target's bits for a block of sources."""
    if p.bits is None:
        return tl.where(dst < n.num_dst, -1, 0)
    else:
        return tl.load(p.bits + t.first_word + dst * blocks_of(n.num_src) + src_block, dst < n.num_dst, 0)


@triton.jit
def blocks_of(count: tl.tensor) -> tl.tensor:
    return (count.to(tl.int64) + (SIDE - 1)) // SIDE


@triton.jit
def has_edges(p: Problem, words: tl.tensor) -> tl.tensor:
    return tl.full((), 1, tl.int1) if p.bits is None else tl.max((words != 0).to(tl.int32)) > 0


@triton.jit
def pairs_of(p: Problem, n: Numbers, t: Place, dst: tl.tensor, src: tl.tensor, words: tl.tensor) -> Pairs:
    src_mask, dst_mask = src < n.num_src, dst < n.num_dst
    mask = ((words >> (src % SIDE).to(tl.int32)) & 1 != 0) & src_mask
    edge = dst * n.num_src + src
    term_at = mask if p.edge_term is None else at(p.edge_term, edge, t)
    weight = mask if p.edge_weight is None else tl.load(at(p.edge_weight, edge, t), mask, 0.0)
    src_at, dst_at = at(p.src, src, t), at(p.dst, dst, t)
    return Pairs(src, dst, edge, mask, src_mask, dst_mask, src_at, dst_at, term_at, weight)


@triton.jit
def z_at(p: Problem, pairs: Pairs, channel: tl.tensor) -> tl.tensor:
    dst = widen(tl.load(pairs.dst_at + channel, pairs.dst_mask, 0.0))
    z = dst + widen(tl.load(pairs.src_at + channel, pairs.src_mask, 0.0))
    if p.edge_term is not None:
        z += widen(tl.load(pairs.term_at + channel, pairs.mask, 0.0))
    return z


@triton.jit
def scores(p: Problem, rule: Rule, pairs: Pairs, t: Place, s: Shape) -> tl.tensor:
    """-inf where there is no edge. Channels are added one by one, so that every pass gets the same bits."""
    if s.v2:
        e = tl.full((SIDE, SIDE), 0, rule.above.dtype)
        att = p.att + t.head * s.channels
        for channel in range(s.channels):
            z = z_at(p, pairs, channel)
            e = tl.fma(z * slope_at(z, rule.above, rule.below), tl.load(att + channel), e)
    else:
        z = z_at(p, pairs, 0)
        e = z * slope_at(z, rule.above, rule.below)
    if p.edge_bias is not None:
        e += tl.load(at(p.edge_bias, pairs.id, t), pairs.mask, 0.0)
    return tl.where(pairs.mask, e, float("-inf"))


@triton.jit
def features(
    view: View, node: tl.tensor, mask: tl.tensor, column: tl.tensor, t: Place, s: Shape
) -> tl.tensor:
    return widen(tl.load(at(view, node, t) + column, mask & (column < s.width), 0.0))


@triton.jit
def gathered(
    weight: tl.tensor, view: View, block: tl.tensor, count: tl.tensor, t: Place, s: Shape
) -> tl.tensor:
    """For each own node, the weighted sum of this piece of the features of the other side's block."""
    other = nodes(block, 0)
    rows = features(view, other, other < count, columns(t, s.width_block), t, s)
    return tl.dot(weight, rows, input_precision=s.precision, out_dtype=weight.dtype)


@triton.jit
def dots(
    p: Problem, d_out: View, d_attention: View, pairs: Pairs, t: Place, s: Shape, by_src: tl.constexpr
) -> tl.tensor:
    """<d_out_i, value_j> + d_attention_ij on the edges, and 0 elsewhere."""
    # Both factors are halves here, which TF32 holds exactly.
    precision: tl.constexpr = "tf32" if s.precision == "tf32x3" else s.precision
    dtype: tl.constexpr = tl.float64 if d_out.data.dtype.element_ty == tl.float64 else tl.float32
    dot = tl.full((SIDE, SIDE), 0, dtype)
    for first in range(0, s.width, s.depth):
        column = first + tl.arange(0, s.depth)
        if by_src:
            own = features(p.value, pairs.src, pairs.src_mask, column[None, :], t, s)
            other = features(d_out, pairs.dst, pairs.dst_mask, column[:, None], t, s)
        else:
            own = features(d_out, pairs.dst, pairs.dst_mask, column[None, :], t, s)
            other = features(p.value, pairs.src, pairs.src_mask, column[:, None], t, s)
        dot = tl.dot(own, other, dot, input_precision=precision, out_dtype=dtype)
    if d_attention is not None:
        dot += tl.load(at(d_attention, pairs.id, t), pairs.mask, 0.0)
    return tl.where(pairs.mask, dot, 0.0)


@triton.jit
def over_others(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def add_slopes(
    p: Problem,
    rule: Rule,
    pairs: Pairs,
    first: tl.tensor,
    a: tl.tensor,
    second: tl.tensor,
    b: tl.tensor,
    t: Place,
    s: Shape,
    times_z: tl.constexpr,
) -> tuple:
    """Adds a · slope to `first` and b · slope, or b · slope · z, to `second`: [own nodes, channels]."""
    if s.v2:
        column = columns(t, s.channel_block)
        channel = t.piece * s.channel_block
        end = tl.minimum(channel + s.channel_block, s.channels)
        while channel < end:
            a_sum, b_sum = _slope_sums(z_at(p, pairs, channel), rule, a, b, times_z)
            first = tl.where(column == channel, first + a_sum, first)
            second = tl.where(column == channel, second + b_sum, second)
            channel += 1
        return first, second
    else:
        a_sum, b_sum = _slope_sums(z_at(p, pairs, 0), rule, a, b, times_z)
        return first + a_sum, second + b_sum


@triton.jit
def _slope_sums(z: tl.tensor, rule: Rule, a: tl.tensor, b: tl.tensor, times_z: tl.constexpr) -> tuple:
    slope = slope_at(z, rule.above, rule.below)
    return over_others(a * slope), over_others(b * slope * z if times_z else b * slope)


@triton.jit
def columns(t: Place, block: tl.constexpr) -> tl.tensor:
    return t.piece * block + tl.arange(0, block)[None, :]


@triton.jit
def times_att(x: tl.tensor, p: Problem, t: Place, s: Shape) -> tl.tensor:
    if s.v2:
        column = columns(t, s.channel_block)
        x *= tl.load(p.att + t.head * s.channels + column, column < s.channels, 0.0)
    return x


@triton.jit
def read(data: tl.tensor, record: tl.tensor, mask: tl.tensor, t: Place, s: Shape) -> tl.tensor:
    """From a contiguous [records, H]."""
    return tl.load(data + record * s.heads + t.head, mask, 0.0)


@triton.jit
def write(
    data: tl.tensor, record: tl.tensor, x: tl.tensor, mask: tl.tensor, t: Place, width: tl.constexpr, s: Shape
) -> None:
    """This piece's columns of a contiguous [records, H, width]. So one piece writes a width of 1."""
    column = columns(t, x.shape[1])
    data += (record * s.heads + t.head) * width + column
    tl.store(data, x.to(data.dtype.element_ty), mask & (column < width))
