"""A GAT layer after its projection, as one step of autograd: the scores, attention, the mean and the bias.

Apart, they take twenty steps, and five more passes over tensors of the values' size.
"""

import torch
from torch import Tensor

from fastgat.backends import reference
from fastgat.backends.cpu import layer
from fastgat.backends.cpu.layer import LayerInputs, LayerOptions
from fastgat.backends.cpu.sparse import MIN_WIDTH
from fastgat.backends.interface import Call, Inputs, Options
from fastgat.backends.scores import ADDITIVE
from fastgat.graph import Graph
from fastgat.graph.structure import Structure
from fastgat.ops.checks import check_number, check_rate
from fastgat.ops.differentiable import Operation
from fastgat.ops.dropout import draw_seed
from fastgat.ops.eager import EagerCall, run, suits_cpu


def projected_attention(
    inputs: LayerInputs, graph: Graph, averages: bool, negative_slope: float, dropout: float
) -> Tensor | None:
    """[N, H * D], or with `averages` [N, D]. None unless `inputs` fit each other and a sparse CPU graph.

    With `edge_attr`, the graph's `edge_ids` must be positions in it. An added loop gets its node's mean.
    """
    if not (type(graph) is Graph and not graph.is_dense and graph._given.is_cpu and suits_cpu(*inputs)):
        return None
    if not _fit(inputs, graph, averages):
        return None
    options = LayerOptions(check_number(negative_slope, "negative_slope"), check_rate(dropout), averages)
    seed = draw_seed(inputs.value.device) if dropout else None
    return run(_ATTENTION, EagerCall(inputs, graph._structure, options, seed))


def _fit(inputs: LayerInputs, graph: Graph, averages: bool) -> bool:
    value, att_src, att_dst, bias, attr, matrix, att_edge = inputs
    shape, nodes = att_src.shape, graph.num_src
    if len(shape) != 3 or shape[0] != 1 or att_dst.shape != shape or graph.num_dst != nodes:
        return False
    row = shape[1] * shape[2]
    if value.shape != (nodes, row) or not (nodes and row):
        return False
    if value.dtype is torch.float64 and shape[2] < MIN_WIDTH:  # only the fast path takes heads unpadded
        return False
    if bias is not None and bias.shape != (shape[2] if averages else row,):
        return False
    if attr is None or matrix is None or att_edge is None:
        return attr is matrix is att_edge is None
    is_listed = attr.dim() == 2 and attr.numel() > 0 and len(attr) == graph.num_given_edges
    return is_listed and matrix.shape == (row, attr.shape[1]) and att_edge.shape == shape


def _reference(call: EagerCall) -> tuple[Tensor]:
    (value, att_src, att_dst, bias, attr, matrix, att_edge), structure, (slope, dropout, averages), seed = (
        call
    )
    value, edge_score = value.unflatten(1, att_src.shape[1:]), None
    if attr is not None:
        edge_score = _with_loops(
            ((attr @ matrix.t()).unflatten(1, value.shape[1:]) * att_edge).sum(-1), structure
        )
    inputs = Inputs(value, (value * att_src).sum(-1), (value * att_dst).sum(-1), None, edge_score, None, None)
    options = Options(1.0, slope, dropout, False, False, ADDITIVE.name, "reference")
    out = reference.attention(Call(inputs, structure, options, seed))[0]
    out = out.mean(1) if averages else out.flatten(1)
    return (out if bias is None else out + bias,)


def _with_loops(rows: Tensor, structure: Structure) -> Tensor:
    if structure.origin is None:
        return rows
    kept = structure.num_edges - structure.num_dst
    rows, dst = rows[structure.origin[:kept].long()], structure.edge_index()[1, :kept]
    total = rows.new_zeros(structure.num_dst, rows.shape[1]).index_add(0, dst, rows)
    return torch.cat([rows, total / (structure.in_degree() - 1).clamp(min=1).unsqueeze(1)])


_ATTENTION = Operation(
    "projected_attention",
    EagerCall,
    LayerInputs,
    num_results=1,
    num_saved=1,
    reference=_reference,
    forward=layer.forward,
    backward=layer.backward,
)
