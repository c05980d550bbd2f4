"""The passes of `aggregate`, on the attention kernels' traversal. `interface.Gather` defines a message.

`problem.value` holds the features as one head, and `numbers.num_src` counts the neighbours.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Numbers, Problem, Shape
from fastgat.backends.triton.axes import EDGE, full, over_columns, over_edges
from fastgat.backends.triton.edges import value_piece
from fastgat.backends.triton.formulas import divided
from fastgat.backends.triton.rows import (
    Tile,
    chunks_at,
    columns,
    gather_heads,
    read,
    slots,
    write,
)

NO_EDGE = tl.constexpr(2**31 - 1)


class Step(NamedTuple):
    neighbor: Any
    edge: Any  # its id, which in a mask is dst * num_src + src
    name: Any  # what stands for it as a winner: its id or, in a mask, its source
    mask: Any


@triton.jit
def step_at(problem: Problem, numbers: Numbers, tile: Tile, done: tl.tensor, shape: Shape) -> Step:
    slot, mask = slots(tile, done, shape)
    neighbor = tl.load(problem.neighbor + slot, mask, 0).to(tl.int64)
    if problem.edge is not None:
        edge = tl.load(problem.edge + slot, mask, 0)
        return Step(neighbor, edge, edge, mask)
    elif problem.are_sources:
        return Step(neighbor, neighbor * numbers.num_dst + tile.row, tile.row.to(tl.int32), mask)
    else:
        return Step(neighbor, tile.row * numbers.num_src + neighbor, neighbor.to(tl.int32), mask)


@triton.jit
def messages(
    problem: Problem,
    numbers: Numbers,
    scale: tl.tensor,
    step: Step,
    tile: Tile,
    piece: tl.tensor,
    shape: Shape,
) -> tl.tensor:
    if problem.edge_weight is not None:
        weight = gather_heads(problem.edge_weight, step.edge.to(tl.int64), step.mask, tile, shape)
    if scale is not None:
        if problem.edge is None:
            scale += tile.mask_sample * numbers.num_src
        factor = tl.load(scale + step.neighbor, step.mask, 0.0)
    message = value_piece(problem.value, step.neighbor, step.mask, tile, piece, shape)
    if scale is not None:
        message *= factor
    if problem.edge_weight is not None:
        message *= weight
    return message


@triton.jit
def if_chosen(
    block: tl.tensor,
    chosen: tl.tensor,
    numbers: Numbers,
    step: Step,
    tile: Tile,
    piece: tl.tensor,
    shape: Shape,
) -> tl.tensor:
    """For the gradient of a maximum: the block where this edge won its neighbour's feature, and else 0."""
    if chosen is not None:
        record = tile.sample * numbers.num_src + step.neighbor
        column = columns(piece, shape.width_block, shape)
        block = tl.where(
            read(chosen, record, step.mask, tile, column, shape.width, shape) == step.name, block, 0.0
        )
    return block


@triton.jit
def partials_at(data: tl.tensor, tile: Tile, done: tl.tensor, shape: Shape) -> tl.tensor:
    chunk, mask = chunks_at(tile, done, shape)
    return read(data, chunk, mask, tile, columns(tile.piece, shape.width_block, shape), shape.width, shape)


class Sums(NamedTuple):
    out: Any
    partial: Any
    is_mean: Any
    scale: Any = None
    chosen: Any = None


@triton.jit
def sums(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Sums, shape: Shape, merge: tl.constexpr
) -> None:
    total = full(0, 1, shape.width_block, tensors.partial.dtype.element_ty, shape)
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        if merge:
            total += over_edges(partials_at(tensors.partial, tile, done, shape))
        else:
            step = step_at(problem, numbers, tile, done, shape)
            message = messages(problem, numbers, tensors.scale, step, tile, tile.piece, shape)
            total += over_edges(if_chosen(message, tensors.chosen, numbers, step, tile, tile.piece, shape))
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial, tile.record, total, tile.is_live, tile, shape.width, shape)
    else:
        if tensors.is_mean:
            if problem.edge is None:
                degree = tl.load(
                    problem.ptr + tile.mask_sample * (numbers.num_dst + 1) + tile.row, tile.is_live, 0
                )
            else:
                ptr = problem.ptr + tile.row
                degree = tl.load(ptr + 1, tile.is_live, 0) - tl.load(ptr, tile.is_live, 0)
            total = divided(total, degree.to(total.dtype))
        write(tensors.out, tile.record, total, tile.is_live, tile, shape.width, shape)


class Maxima(NamedTuple):
    out: Any
    winner: Any  # this and `partial_winner` are None unless backward needs them
    partial: Any
    partial_winner: Any


@triton.jit
def maxima(
    problem: Problem, numbers: Numbers, tile: Tile, tensors: Maxima, shape: Shape, merge: tl.constexpr
) -> None:
    """A row's edges ascend, so the first of the largest is the one with the lowest id."""
    best = full(float("-inf"), 1, shape.width_block, tensors.partial.dtype.element_ty, shape)
    winner = tl.full(best.shape, NO_EDGE, tl.int32)
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        if merge:
            mask, message = slots(tile, done, shape)[1], partials_at(tensors.partial, tile, done, shape)
            edge = mask if tensors.winner is None else partials_at(tensors.partial_winner, tile, done, shape)
        else:
            step = step_at(problem, numbers, tile, done, shape)
            mask, edge, message = (
                step.mask,
                step.name,
                messages(problem, numbers, None, step, tile, tile.piece, shape),
            )
        # tl.max skips NaN, which has to win.
        is_nan = message != message
        top = tl.max(tl.where(mask & ~is_nan, message, float("-inf")), EDGE, keep_dims=True)
        top = tl.where(tl.max(is_nan.to(tl.int32), EDGE, keep_dims=True) > 0, float("nan"), top)
        is_better = (done == 0) | (top > best) | ((top != top) & (best == best))
        best = tl.where(is_better, top, best)
        if tensors.winner is not None:
            first = tl.min(tl.where(mask & (is_nan | (message == top)), edge, NO_EDGE), EDGE, keep_dims=True)
            winner = tl.where(is_better, first, winner)
        done += shape.edges

    if tile.is_chunk:
        write(tensors.partial, tile.record, best, tile.is_live, tile, shape.width, shape)
        if tensors.winner is not None:
            write(tensors.partial_winner, tile.record, winner, tile.is_live, tile, shape.width, shape)
    else:
        out = tl.where(tile.length > 0, best, 0.0)
        write(tensors.out, tile.record, out, tile.is_live, tile, shape.width, shape)
        if tensors.winner is not None:
            winner = tl.where(tile.length > 0, winner, -1)
            write(tensors.winner, tile.record, winner, tile.is_live, tile, shape.width, shape)


class Dots(NamedTuple):
    dots: Any
    own: Any
    scale: Any
    chosen: Any
    end: None = None  # must come last: see View


@triton.jit
def edge_dots(problem: Problem, numbers: Numbers, tile: Tile, tensors: Dots, shape: Shape) -> None:
    """Each edge's <message, own row>. It is a sum over all pieces, so one program takes them in turn."""
    done, longest = 0, tl.max(tile.length)
    while done < longest:
        step = step_at(problem, numbers, tile, done, shape)
        dot = full(0, shape.edges, 1, tensors.dots.dtype.element_ty, shape)
        for piece in range(shape.pieces):
            own = value_piece(tensors.own, tile.row, tile.is_live, tile, piece, shape)
            product = own * messages(problem, numbers, tensors.scale, step, tile, piece, shape)
            product = if_chosen(product, tensors.chosen, numbers, step, tile, piece, shape)
            dot += over_columns(product)
        write(tensors.dots, tile.sample * numbers.num_edges + step.edge, dot, step.mask, tile, 1, shape)
        done += shape.edges
