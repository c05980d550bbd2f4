"""Each call on a sparse graph as scratch memory and a series of passes."""

import torch
import triton.language as tl
from torch import Tensor

from fastgat.backends.interface import Call, Gather, Inputs
from fastgat.backends.triton import arguments
from fastgat.backends.triton.aggregation import Dots, Maxima, Sums
from fastgat.backends.triton.arguments import Numbers, Problem, view
from fastgat.backends.triton.kernels import Forward, Sources, Targets, Weights
from fastgat.backends.triton.launch import Grid


def _attention(call: Call) -> tuple[Grid, Problem]:
    """For a pass over the targets."""
    (value, src, _, att, *_), graph = call.inputs, call.structure
    numbers = Numbers(graph.num_src, graph.num_dst, graph.num_edges, *arguments.rule_bits(*call.options[:3]))
    problem = arguments.problem(call)._replace(**graph.by_dst._asdict())
    if att is not None and src is not None and _same_elements(src, value):
        problem = problem._replace(src=None)
    return Grid(value, None if att is None else att.shape[1], numbers), problem


def _same_elements(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.data_ptr() == b.data_ptr() != 0 and a.shape == b.shape and a.stride() == b.stride())


def forward(call: Call, out: Tensor) -> None:
    grid, problem = _attention(call)
    partials = (grid.scratch(grid.probes, grid.width), grid.scratch(2 * grid.probes, 1))
    tensors = Forward(out, call.stats, *partials)
    grid.run(problem, tensors)
    grid.run(problem, tensors, merge=True)


def weights(call: Call, attention: Tensor) -> None:
    grid, problem = _attention(call)
    grid.run(problem, Weights(attention, call.stats))


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    grid, problem = _attention(call)
    given = (call.stats, view(d_out, True), view(d_attention, False))
    delta = grid.scratch(grid.numbers.num_dst, 1)
    partial_channels = grid.scratch(2 * grid.probes, grid.channels)  # used by each pass in turn

    sums = (delta, grads.dst, grid.scratch(grid.probes, 1), partial_channels)
    grid.run(problem, Targets(*sums, *given))
    grid.run(problem, Targets(*sums), merge=True)

    problem = problem._replace(**call.structure.by_src._asdict())
    shares = None if grads.att is None else grid.scratch(grid.programs(grid.numbers.num_src), grid.channels)
    sums = (grads.value, grads.src, grid.scratch(grid.probes, grid.width), partial_channels)
    per_edge = (grads.edge_term, grads.edge_bias, grads.edge_weight)
    grid.run(problem, Sources(*sums, *given, delta, shares, *per_edge))
    grid.run(problem, Sources(*sums), merge=True)
    if shares is not None:
        torch.sum(shares, 0, out=grads.att)  # on a GPU, in an order that only the shape decides


def _aggregation(call: Gather) -> tuple[Grid, Problem]:
    """The features count as one head, and the neighbours as sources."""
    value, rows = call.features.unsqueeze(-2), call.rows
    numbers = Numbers(value.shape[-3], rows.ptr.shape[0] - 1, rows.edge.shape[0], 0, 0, 0, 0)
    weight = None if call.weight is None else view(call.weight.unsqueeze(-1), False)
    return Grid(value, None, numbers), Problem(view(value, True), edge_weight=weight, **rows._asdict())


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    grid, problem = _aggregation(call)
    partial = grid.scratch(grid.probes, grid.width)
    if call.reduce == "max":
        partial_winner = None if winner is None else torch.empty_like(partial, dtype=torch.int32)
        tensors = Maxima(out, winner, partial, partial_winner)
        grid.run(problem, tensors)
        grid.run(problem, tensors, merge=True)
    else:
        sums = (out, partial, tl.constexpr(call.reduce == "mean"))
        grid.run(problem, Sums(*sums, call.scale, call.chosen))
        grid.run(problem, Sums(*sums), merge=True)


def edge_dots(call: Gather, own: Tensor, dots: Tensor) -> None:
    grid, problem = _aggregation(call)
    grid.run(problem, Dots(dots, view(own.unsqueeze(-2), True), call.scale, call.chosen), one_part=True)
