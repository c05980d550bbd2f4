"""Each call of the sparse kernels as scratch memory and a series of passes."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastgat.backends import memory
from fastgat.backends.interface import Call, Gather, Inputs, MaskRows
from fastgat.backends.triton import arguments
from fastgat.backends.triton.aggregation import Dots, Maxima, Sums
from fastgat.backends.triton.arguments import Numbers, Problem, view
from fastgat.backends.triton.backward import Sources, Targets
from fastgat.backends.triton.dense.listing import ListedMask, listed
from fastgat.backends.triton.forward import Forward, Weights
from fastgat.backends.triton.launch import Grid
from fastgat.backends.triton.saved_sums import TargetsFromSums
from fastgat.backends.triton.scratch import add_shares, most_shares, scratch
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Rows


def _attention(call: Call) -> tuple[Grid, Problem]:
    (value, src, *_), graph = call.inputs, call.structure
    numbers = Numbers(graph.num_src, graph.num_dst, call.num_edge_ids(), *arguments.option_bits(call.options))
    problem = arguments.problem(call)
    if arguments.has_channels(call) and src is not None and _same_elements(src, value):
        problem = problem._replace(src=None)
    attr, key = call.inputs.edge_attr, call.inputs.edge_key
    features = 0 if attr is None else attr.shape[-1]
    if call.projected is not None:
        problem = problem._replace(edge_attr=view(attr, False), attr_query=call.projected.query)
    elif features and key is not None:
        problem = problem._replace(edge_attr=view(attr, False), edge_key=key.permute(2, 0, 1).contiguous())
    sizes = arguments.channels(call), features
    return Grid(value, numbers, call.options.score, *sizes), problem


def _rows(call: Call, are_sources: bool) -> Rows | ListedMask:
    graph = call.structure
    if isinstance(graph, Mask):
        return listed(graph, are_sources)
    return graph.by_src if are_sources else graph.by_dst


def _same_elements(src: Tensor, value: Tensor) -> bool:
    same_layout = src.shape == value.shape and src.stride() == value.stride()
    return src is value or (same_layout and src.data_ptr() == value.data_ptr() != 0)


def forward(call: Call, out: Tensor) -> None:
    grid, problem = _attention(call)
    rows = _rows(call, False)
    chunks = rows.num_chunks
    sizes = chunks * grid.width, 2 * chunks
    more: dict[str, Any]
    if call.sums is not None:
        *partials, out_above, total_above = scratch(grid.value, *sizes, chunks * grid.width, chunks)
        more = {"partial_out_above": out_above, "partial_total_above": total_above, "sums": call.sums}
    elif call.projected is not None:
        *partials, attr = scratch(grid.value, *sizes, chunks * grid.features)
        more = {"partial_attr_sums": attr, "attr_sums": call.projected.sums}
    else:
        partials, more = [*scratch(grid.value, *sizes)], {}
    tensors = Forward(view(out, True), call.stats, partials[0], partials[1], **more)
    grid.run(problem, rows, tensors)
    grid.merge(rows, tensors, problem.att)


def weights(call: Call, attention: Tensor) -> None:
    grid, problem = _attention(call)
    grid.run(problem, _rows(call, False), Weights(attention, call.stats))


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    grid, problem = _attention(call)
    by_dst, by_src = _rows(call, False), _rows(call, True)
    d_sums, d_query = (None, None) if call.projected is None else call.projected[2:]
    d_rows, are_features = view(d_out, True), arguments.has_channels(call)
    given = (call.stats, d_rows, view(d_attention, False), d_sums)
    # `projecting` finds the gradient of the dot product's `edge_key`.
    d_key = None if problem.edge_key is None else grads.edge_key
    d_attr = grads.edge_attr if grid.features else None
    tiles = grid.tiles(by_src)
    programs = tiles if d_key is None else min(tiles, max(most_shares(d_key.numel()) // grid.samples, 1))
    # Each pass in turn keeps its partial sums in `first`, `second` and `third`.
    delta, att_shares, first, second, third = scratch(
        grid.value,
        grid.numbers.num_dst,
        0 if grads.att is None else tiles * grid.channels,
        max(3 * by_dst.num_chunks, by_src.num_chunks * grid.width),
        max(2 * by_dst.num_chunks, by_src.num_chunks) * grid.channels,
        0 if d_query is None else 2 * by_dst.num_chunks * grid.features,
    )

    d_dst = view(grads.dst, are_features)
    if call.sums is None:
        by_target = (delta, d_dst, first, second, d_query, third)
        grid.run(problem, by_dst, Targets(*by_target, *given))
        grid.merge(by_dst, Targets(*by_target), problem.att)
    else:
        grid.each_row(call.structure.by_dst, TargetsFromSums(delta, d_dst, call.sums, call.stats, d_rows))

    by_source = (view(grads.value, True), view(grads.src, are_features), first, second)
    d_att = None if grads.att is None else att_shares
    per_edge = (grads.edge_term, grads.edge_bias, grads.edge_weight, d_attr)
    key_shares = None
    if d_key is not None:
        key_shares = memory.allocate(d_key, (grid.samples * programs * d_key.numel(),), d_key.dtype, True)
    tensors = Sources(*by_source, *given, delta, d_att, *per_edge, key_shares)
    if d_attr is None and d_key is None:
        grid.run(problem, by_src, tensors)
    else:
        grid.run_whole_rows(problem, by_src, tensors, programs)
    grid.merge(by_src, Sources(*by_source), problem.att)
    if grads.att is not None:
        add_shares(att_shares, grid.samples * tiles, grads.att)
    if d_key is not None and key_shares is not None:
        add_shares(key_shares, grid.samples * programs, d_key.permute(2, 0, 1))


def _aggregation(call: Gather) -> tuple[Grid, Problem, Rows | ListedMask]:
    """The features count as one head, and the neighbours as sources."""
    value = call.features.unsqueeze(-2)
    rows = listed(*call.rows) if isinstance(call.rows, MaskRows) else call.rows
    neighbors, count = value.shape[-3], rows.ptr.shape[0] - 1
    numbers = Numbers(neighbors, count, neighbors * count if rows.edge is None else rows.edge.shape[0])
    weight = None if call.weight is None else view(call.weight.unsqueeze(-1), False)
    return Grid(value, numbers), Problem(view(value, True), edge_weight=weight), rows


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    grid, problem, rows = _aggregation(call)
    size = rows.num_chunks * grid.width
    partial, partial_winner = scratch(grid.value, size, 0 if winner is None else size)
    if call.reduce == "max":
        tensors = Maxima(out, winner, partial, None if winner is None else partial_winner.view(torch.int32))
        grid.run(problem, rows, tensors)
        grid.merge(rows, tensors)
    else:
        sums = (out, partial, tl.constexpr(call.reduce == "mean"))
        grid.run(problem, rows, Sums(*sums, call.scale, call.chosen))
        grid.merge(rows, Sums(*sums))


def edge_dots(call: Gather, own: Tensor, dots: Tensor) -> None:
    grid, problem, rows = _aggregation(call)
    tensors = Dots(dots, view(own.unsqueeze(-2), True), call.scale, call.chosen)
    grid.run_whole_rows(problem, rows, tensors, grid.tiles(rows))
