"""Each call on a sparse graph as scratch memory and a series of passes."""

import torch
import triton.language as tl
from torch import Tensor

from fastgat.backends.interface import Call, Gather, Inputs
from fastgat.backends.triton import arguments
from fastgat.backends.triton.aggregation import Dots, Maxima, Sums
from fastgat.backends.triton.arguments import Numbers, Problem, view
from fastgat.backends.triton.backward import Sources, Targets
from fastgat.backends.triton.forward import Forward, Weights
from fastgat.backends.triton.launch import Grid
from fastgat.backends.triton.saved_sums import TargetsFromSums
from fastgat.backends.triton.scratch import add_shares, scratch


def _attention(call: Call) -> tuple[Grid, Problem]:
    (value, src, *_), graph = call.inputs, call.structure
    numbers = Numbers(graph.num_src, graph.num_dst, call.num_edge_ids(), *arguments.option_bits(call.options))
    problem = arguments.problem(call)
    if arguments.has_channels(call) and src is not None and _same_elements(src, value):
        problem = problem._replace(src=None)
    return Grid(value, numbers, call.options.score, arguments.channels(call), call.options.is_dense), problem


def _same_elements(src: Tensor, value: Tensor) -> bool:
    same_layout = src.shape == value.shape and src.stride() == value.stride()
    return src is value or (same_layout and src.data_ptr() == value.data_ptr() != 0)


def forward(call: Call, out: Tensor) -> None:
    grid, problem = _attention(call)
    rows = call.structure.by_dst
    chunks = rows.num_chunks
    above = () if call.sums is None else (chunks * grid.width, chunks)
    partials = scratch(grid.value, chunks * grid.width, 2 * chunks, *above)
    tensors = Forward(view(out, True), call.stats, *partials)._replace(sums=call.sums)
    grid.run(problem, rows, tensors)
    grid.merge(rows, tensors, problem.att)


def weights(call: Call, attention: Tensor) -> None:
    grid, problem = _attention(call)
    grid.run(problem, call.structure.by_dst, Weights(attention, call.stats))


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    grid, problem = _attention(call)
    by_dst, by_src = call.structure.by_dst, call.structure.by_src
    d_rows, are_features = view(d_out, True), arguments.has_channels(call)
    given, d_dst = (call.stats, d_rows, view(d_attention, False)), view(grads.dst, are_features)
    programs = 0 if grads.att is None else grid.programs(by_src.num_chunks, grid.numbers.num_src)
    # Each pass in turn keeps its two kinds of partial sums in `first` and `second`.
    delta, shares, first, second = scratch(
        grid.value,
        grid.numbers.num_dst,
        programs * grid.channels,
        max(3 * by_dst.num_chunks, by_src.num_chunks * grid.width),
        max(2 * by_dst.num_chunks, by_src.num_chunks) * grid.channels,
    )

    if call.sums is None:
        sums = (delta, d_dst, first, second)
        grid.run(problem, by_dst, Targets(*sums, *given))
        grid.merge(by_dst, Targets(*sums), problem.att)
    else:
        grid.each_row(by_dst, TargetsFromSums(delta, d_dst, call.sums, call.stats, d_rows))

    sums = (view(grads.value, True), view(grads.src, are_features), first, second)
    per_edge = (grads.edge_term, grads.edge_bias, grads.edge_weight)
    grid.run(problem, by_src, Sources(*sums, *given, delta, None if grads.att is None else shares, *per_edge))
    grid.merge(by_src, Sources(*sums), problem.att)
    if grads.att is not None:
        add_shares(shares, grid.samples * programs, grads.att)


def _aggregation(call: Gather) -> tuple[Grid, Problem]:
    """The features count as one head, and the neighbours as sources."""
    value, rows = call.features.unsqueeze(-2), call.rows
    numbers = Numbers(value.shape[-3], rows.ptr.shape[0] - 1, rows.edge.shape[0])
    weight = None if call.weight is None else view(call.weight.unsqueeze(-1), False)
    return Grid(value, numbers), Problem(view(value, True), edge_weight=weight)


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    grid, problem = _aggregation(call)
    rows, size = call.rows, call.rows.num_chunks * grid.width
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
    grid, problem = _aggregation(call)
    tensors = Dots(dots, view(own.unsqueeze(-2), True), call.scale, call.chosen)
    grid.run(problem, call.rows, tensors, one_part=True)
