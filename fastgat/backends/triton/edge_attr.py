"""How the sparse kernels read `edge_attr` [E, F], which all heads share, and find its gradients.

The dot product gets it with `interface.Projected`, so its F numbers are more columns of every head. GATv2
projects it inside the activation, one of the F features at a time:

    term_ij = sum_f attr_ijf key_f    d_attr_ijf = <d_term_ij, key_f>    d_key_f = sum_ij attr_ijf d_term_ij

d_attr is a sum over all sections of a tile, and d_key one over all tiles. So the pass over sources then has
programs that take several of these in turn, and add to sums that no other program touches.
"""

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Problem, Shape
from fastgat.backends.triton.axes import HEAD, ROW, full, over_columns, over_edges
from fastgat.backends.triton.rows import Tile, columns, read, row_at, within, write


@triton.jit
def attr_piece(
    problem: Problem, edge: tl.tensor, mask: tl.tensor, tile: Tile, piece: tl.tensor, shape: Shape
) -> tl.tensor:
    """Each head's threads load their own copy, so that the block has the layout of those that it meets."""
    column = columns(piece, shape.channel_block, shape)
    data = row_at(problem.edge_attr, edge, tile) + (tile.head * 0 + column)
    return tl.load(data, within(mask, tile, column, shape.features, shape), 0.0)


@triton.jit
def projected_piece(
    data: tl.tensor, record: tl.tensor, mask: tl.tensor, tile: Tile, piece: tl.tensor, shape: Shape
) -> tl.tensor:
    """Reads a contiguous [records, H, F], such as a tensor of `Projected`."""
    return read(data, record, mask, tile, columns(piece, shape.channel_block, shape), shape.features, shape)


@triton.jit
def _feature(problem: Problem, edge: tl.tensor, mask: tl.tensor, tile: Tile, feature: tl.tensor) -> tl.tensor:
    return tl.load(row_at(problem.edge_attr, edge, tile) + feature, mask, 0.0)


@triton.jit
def _key(problem: Problem, tile: Tile, piece: tl.tensor, feature: tl.tensor, shape: Shape) -> tl.tensor:
    """Each row's threads load their own copy, for the same reason as in `attr_piece`.

    Without a mask, the compiler would load all F of these ahead of the walk, and run out of registers.
    """
    record, column = tile.row * 0 + feature, columns(piece, shape.channel_block, shape)
    return read(problem.edge_key, record, tile.length > 0, tile, column, shape.channels, shape)


@triton.jit
def project(
    problem: Problem, edge: tl.tensor, mask: tl.tensor, tile: Tile, piece: tl.tensor, shape: Shape
) -> tl.tensor:
    """One piece of GATv2's edge term. Every pass adds in this order, and so gets the same bits."""
    term = full(0, shape.edges, shape.channel_block, problem.edge_key.dtype.element_ty, shape)
    for feature in range(shape.features):
        attr = _feature(problem, edge, mask, tile, feature)
        term = tl.fma(attr, _key(problem, tile, piece, feature, shape), term)
    return term


@triton.jit
def _add_heads(
    address: tl.tensor, by_head: tl.tensor, mask: tl.tensor, is_later: tl.tensor, shape: Shape
) -> None:
    """Stores the sum over a block's heads. With `is_later`, it adds to what earlier sections stored."""
    total = tl.sum(by_head, HEAD, keep_dims=True)
    if shape.sections > 1:
        total += tl.load(address, mask & is_later, 0.0)
    tl.store(address, total, mask)


@triton.jit
def write_d_attr(
    d_attr: tl.tensor, record: tl.tensor, by_head: tl.tensor, mask: tl.tensor, tile: Tile, shape: Shape
) -> None:
    """For the dot product, from each head's share of this piece of the gradient."""
    column = columns(tile.piece, shape.channel_block, shape)
    address, is_later = d_attr + (record * shape.features + column), tile.section >= shape.pieces
    _add_heads(address, by_head, mask & (column < shape.features), is_later, shape)


@triton.jit
def project_back(
    problem: Problem,
    d_attr: tl.tensor,
    d_key: tl.tensor,
    d_term: tl.tensor,
    edge: tl.tensor,
    record: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
    shape: Shape,
) -> None:
    """For GATv2: adds to d_attr[record] and to this program's share of d_key. Either may be None."""
    column = columns(tile.piece, shape.channel_block, shape)
    program = tl.full((1, 1, 1, 1), 0, tl.int64) + tile.sample * tl.num_programs(0) + tl.program_id(0)
    for feature in range(shape.features):
        if d_attr is not None:
            by_head = over_columns(d_term * _key(problem, tile, tile.piece, feature, shape))
            _add_heads(d_attr + (record * shape.features + feature), by_head, mask, tile.section > 0, shape)
        if d_key is not None:
            share = program * shape.features + feature
            added = over_edges(d_term * _feature(problem, edge, mask, tile, feature))
            total = read(d_key, share, share >= 0, tile, column, shape.channels, shape)
            total += tl.sum(added, ROW, keep_dims=True)
            write(d_key, share, total, share >= 0, tile, shape.channels, shape)
    tl.debug_barrier()  # the next step reads these sums, perhaps in another thread
