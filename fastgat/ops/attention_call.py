"""From the arguments of any public attention operator to a `Call`, and from its results to the operator's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastgat._torch import is_eager
from fastgat.backends import fused, reference, selection
from fastgat.backends.interface import Call, Inputs, Options
from fastgat.backends.scores import Score
from fastgat.backends.self_check import trials
from fastgat.graph import Graph
from fastgat.graph.mask import Mask
from fastgat.graph.shard import Shard
from fastgat.ops import as_programs
from fastgat.ops.checks import check_inputs, check_rate, value_name_of
from fastgat.ops.differentiable import Operation, Tensors, bind
from fastgat.ops.dropout import draw_seed
from fastgat.ops.fits import fits_attention
from fastgat.ops.registry import register

ATTENTION = register(
    Operation(
        "attention",
        Call,
        Inputs,
        option_type=Options,
        num_results=2,
        num_saved=3,
        reference=reference.attention,
        as_program=as_programs.attention,
        forward=fused.forward,
        backward=fused.backward,
        shapes=fused.shapes,
        fits=fits_attention,
        miniature=trials.ATTENTION,
        exact=tuple(
            map(
                Inputs._fields.index, ("src", "dst", "att", "edge_term", "edge_bias", "edge_attr", "edge_key")
            )
        ),
    )
)


def prepare(
    score: Score,
    inputs: Inputs,
    graph: Graph | None,
    dropout: float,
    return_attention: bool,
    slopes: tuple[float, float] = (1.0, 1.0),
    scale: float | None = 1.0,
    seed: Tensor | None = None,
) -> tuple[Callable[[], Tensors], Call, Sequence[int]]:
    """Check the arguments. Returns what runs the call, the call, and the leading axes that it merges.

    With the `seed` of an earlier call, dropout draws that call's mask again.
    """
    dropout = check_rate(dropout)
    if isinstance(graph, Shard):
        inputs = _with_remote_sources(score, inputs, graph)
    inputs, num_dst, batch = check_inputs(score, inputs, graph)
    value = inputs.value
    is_dense = graph is None or graph.is_dense
    structure = Mask.all_pairs(value.shape[-3], num_dst, value.device) if graph is None else graph._structure
    if isinstance(structure, Mask):
        structure = structure.for_batch(tuple(batch))
    if is_dense or len(batch) > 1:
        inputs = _flattened(score, inputs, is_dense)
    # Triton's tiles take no `edge_attr`, and so are no reason to prefer it.
    is_for_tiles = is_dense and inputs.edge_attr is None
    backend = selection.select("cpu" if value.is_cpu else value.device.type, is_for_tiles)
    if scale is None:
        scale = 1 / math.sqrt(max(inputs.src.shape[-1], 1))  # type: ignore[union-attr]
    options = Options(*slopes, dropout, is_dense, bool(return_attention), score.name, backend, scale)
    call = Call(
        inputs, structure, options, (draw_seed(value.device) if seed is None else seed) if dropout else None
    )
    return bind(ATTENTION, call), call, batch


def shaped(results: Sequence[Any], call: Call, batch: Sequence[int]) -> Any:
    """The output, or it and the weights, with the axes that `prepare` merged."""
    out = results[0].unflatten(0, batch) if len(batch) > 1 else results[0]
    if not call.options.return_attention:
        return out
    structure = call.structure
    edges = (structure.num_dst, structure.num_src) if call.options.is_dense else (structure.num_edges,)
    return out, results[1].reshape(*batch, *edges, out.shape[-2])


def _with_remote_sources(score: Score, inputs: Inputs, shard: Shard) -> Inputs:
    value, src = shard.fetch(inputs.value, -3, name=value_name_of(score, inputs)), inputs.src
    if src is not None:
        src = value if src is inputs.value else shard.fetch(src, -2 - score.has_channels, name=score.src)
    return Inputs(value, src, *list(inputs)[2:])


def _unexpanded(term: Tensor, tail: int) -> Tensor:
    """A constant term of a dense graph, with one head or sample where it was expanded to many.

    Merging its node axes may copy it, and the kernels share a single head or sample themselves.
    """
    if term.requires_grad or not is_eager(term):
        return term
    for axis in (*range(term.dim() - 2 - tail), term.dim() - tail):
        term = term.narrow(axis, 0, 1) if term.shape[axis] > 1 and not term.stride(axis) else term
    return term


def _flattened(score: Score, inputs: Inputs, is_dense: bool) -> Inputs:
    """Merge the leading dimensions into one batch axis, and a dense term's two node axes into one."""
    value, src, dst, att, term, bias, weight, attr, *matrices = inputs
    batch = value.shape[:-3]

    def nodes(tensor: Any) -> Any:
        return tensor if tensor is None or len(batch) < 2 else tensor.flatten(0, len(batch) - 1)

    def edges(tensor: Any, tail: int) -> Any:
        if tensor is None:
            return None
        if is_dense:
            tensor = _unexpanded(tensor, tail) if tensor is not attr else tensor
            tensor = tensor.flatten(-2 - tail, -1 - tail)
        lead, own = tensor.shape[: -1 - tail], tensor.shape[-1 - tail :]
        return tensor.reshape(own) if math.prod(lead) == 1 else nodes(tensor.expand(*batch, *own))

    per_edge = (edges(term, 1 + score.has_channels), edges(bias, 1), edges(weight, 1), edges(attr, 1))
    return Inputs(nodes(value), nodes(src), nodes(dst), att, *per_edge, *matrices)
