"""The passes of `aggregate`, on the attention kernels' traversal. `interface.Gather` defines a message.

`p.value` holds the features as one head, and `n.num_src` counts the neighbours.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape
from fastgat.backends.triton.edges import value_piece
from fastgat.backends.triton.formulas import divided
from fastgat.backends.triton.rows import Tile, columns, gather_heads, over_edges, read, slots, write

NO_EDGE = tl.constexpr(2**31 - 1)


class Step(NamedTuple):
    neighbor: Any
    edge: Any
    mask: Any


@triton.jit
def step_at(p: Problem, t: Tile, done: tl.tensor, s: Shape) -> Step:
    slot, mask = slots(t, done, s)
    return Step(tl.load(p.neighbor + slot, mask, 0).to(tl.int64), tl.load(p.edge + slot, mask, 0), mask)


@triton.jit
def messages(p: Problem, scale: tl.tensor, step: Step, t: Tile, piece: tl.tensor, s: Shape) -> tl.tensor:
    if p.edge_weight is not None:
        weight = gather_heads(p.edge_weight, step.edge.to(tl.int64), step.mask, t, s)
    if scale is not None:
        factor = tl.load(scale + step.neighbor, step.mask, 0.0)
    message = value_piece(p.value, step.neighbor, step.mask, t, piece, s)
    if scale is not None:
        message *= factor
    if p.edge_weight is not None:
        message *= weight
    return message


@triton.jit
def if_chosen(
    x: tl.tensor, chosen: tl.tensor, n: Numbers, step: Step, t: Tile, piece: tl.tensor, s: Shape
) -> tl.tensor:
    if chosen is not None:
        record, column = t.sample * n.num_src + step.neighbor, columns(piece, s.width_block, s)
        x = tl.where(read(chosen, record, step.mask, t, column, s.width, s) == step.edge, x, 0.0)
    return x


@triton.jit
def partials_at(data: tl.tensor, t: Tile, done: tl.tensor, s: Shape) -> tl.tensor:
    probe, mask = slots(t, done, s)
    return read(data, t.partials + probe, mask, t, columns(t.piece, s.width_block, s), s.width, s)


class Sums(NamedTuple):
    out: Any
    partial: Any
    is_mean: Any
    scale: Any = None
    chosen: Any = None


@triton.jit
def sums(p: Problem, n: Numbers, t: Tile, x: Sums, s: Shape, merge: tl.constexpr) -> None:
    total = tl.full((1, s.rows, 1, s.width_block), 0, x.partial.dtype.element_ty)
    done, longest = 0, tl.max(t.length)
    while done < longest:
        if merge:
            total += over_edges(partials_at(x.partial, t, done, s))
        else:
            step = step_at(p, t, done, s)
            message = messages(p, x.scale, step, t, t.piece, s)
            total += over_edges(if_chosen(message, x.chosen, n, step, t, t.piece, s))
        done += s.edges

    if t.is_chunk:
        write(x.partial, t.record, total, t.is_live, t, s.width, s)
    else:
        if x.is_mean:
            degree = tl.load(p.ptr + t.row + 1, t.is_live, 0) - tl.load(p.ptr + t.row, t.is_live, 0)
            total = divided(total, degree.to(total.dtype))
        write(x.out, t.record, total, t.is_live, t, s.width, s)


class Maxima(NamedTuple):
    out: Any
    winner: Any  # or None, with the last
    partial: Any
    partial_winner: Any


@triton.jit
def maxima(p: Problem, n: Numbers, t: Tile, x: Maxima, s: Shape, merge: tl.constexpr) -> None:
    """A row's edges ascend, so the first of the largest is the one with the lowest id."""
    best = tl.full((1, s.rows, 1, s.width_block), float("-inf"), x.partial.dtype.element_ty)
    winner = tl.full(best.shape, NO_EDGE, tl.int32)
    done, longest = 0, tl.max(t.length)
    while done < longest:
        if merge:
            mask, message = slots(t, done, s)[1], partials_at(x.partial, t, done, s)
            edge = mask if x.winner is None else partials_at(x.partial_winner, t, done, s)
        else:
            step = step_at(p, t, done, s)
            mask, edge, message = step.mask, step.edge, messages(p, None, step, t, t.piece, s)
        # tl.max skips NaN, which has to win.
        is_nan = message != message
        top = tl.max(tl.where(mask & ~is_nan, message, float("-inf")), 2, keep_dims=True)
        top = tl.where(over_edges(is_nan.to(tl.int32)) > 0, float("nan"), top)
        is_better = (done == 0) | (top > best) | ((top != top) & (best == best))
        best = tl.where(is_better, top, best)
        if x.winner is not None:
            first = tl.min(tl.where(mask & (is_nan | (message == top)), edge, NO_EDGE), 2, keep_dims=True)
            winner = tl.where(is_better, first, winner)
        done += s.edges

    if t.is_chunk:
        write(x.partial, t.record, best, t.is_live, t, s.width, s)
        if x.winner is not None:
            write(x.partial_winner, t.record, winner, t.is_live, t, s.width, s)
    else:
        write(x.out, t.record, tl.where(t.length > 0, best, 0.0), t.is_live, t, s.width, s)
        if x.winner is not None:
            write(x.winner, t.record, tl.where(t.length > 0, winner, -1), t.is_live, t, s.width, s)


class Dots(NamedTuple):
    dots: Any
    own: Any
    scale: Any
    chosen: Any
    end: None = None  # see View


@triton.jit
def edge_dots(p: Problem, n: Numbers, t: Tile, x: Dots, s: Shape) -> None:
    """One program takes all pieces of its rows."""
    done, longest = 0, tl.max(t.length)
    while done < longest:
        step = step_at(p, t, done, s)
        dot = tl.full((1, s.rows, s.edges, 1), 0, x.dots.dtype.element_ty)
        for piece in range(s.pieces):
            own = value_piece(x.own, t.row, t.is_live, t, piece, s)
            product = own * messages(p, x.scale, step, t, piece, s)
            dot += tl.sum(if_chosen(product, x.chosen, n, step, t, piece, s), 3, keep_dims=True)
        write(x.dots, t.sample * n.num_edges + step.edge, dot, step.mask, t, 1, s)
        done += s.edges
