"""The public aggregation operator."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fastgat.backends import fused_aggregate, selection
from fastgat.backends.interface import AggregateCall, AggregateInputs, AggregateOptions, sum_dtype
from fastgat.backends.reference import aggregation
from fastgat.backends.self_check import trials
from fastgat.graph import Graph
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.graph.shard import Shard
from fastgat.graph.structure import Structure
from fastgat.ops import as_programs
from fastgat.ops.checks import check_aggregate, check_features
from fastgat.ops.differentiable import Operation, bind
from fastgat.ops.fits import fits_aggregate
from fastgat.ops.registry import register

AGGREGATE = register(
    Operation(
        "aggregate",
        AggregateCall,
        AggregateInputs,
        option_type=AggregateOptions,
        num_results=1,
        num_saved=1,
        reference=aggregation.aggregate,
        as_program=as_programs.aggregate,
        forward=fused_aggregate.forward,
        backward=fused_aggregate.backward,
        shapes=fused_aggregate.shapes,
        fits=fits_aggregate,
        miniature=trials.AGGREGATE,
    )
)
REDUCTIONS = ("sum", "mean", "max")


def aggregate(
    value: Tensor,
    graph: Graph | None,
    reduce: str = "mean",
    *,
    edge_weight: Tensor | None = None,
    heads: bool = False,
) -> Tensor:
    """For each target i, the sum, mean or maximum over its sources j of edge_weight[ij] * value[j].

    Args:
        value: [..., N_src, F].
        graph: a `Graph`, or None for all pairs.
        reduce: "mean" divides by the number of edges. Under "max", each feature's gradient goes to the
            first edge that holds its largest message, and NaN is larger than all else.
        edge_weight: [..., E] in the order of `graph.edge_index`, or [..., N_dst, N_src] on a dense graph.
            Leading dimensions may be 1 or absent.
        heads: `value` is [..., N_src, H, F], as for attention, and `edge_weight` has a last axis of H or 1.
            The result has that axis too.

    Returns:
        [..., N_dst, F], with zeros for a target without sources.
    """
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, got {reduce!r}")
    if heads:
        return _with_heads(value, graph, reduce, edge_weight)
    if isinstance(graph, Shard):
        value = graph.fetch(value, -2, name="value")
    weight, num_dst = check_aggregate(value, graph, edge_weight)
    batch, num_src, device = value.shape[:-2], value.shape[-2], value.device
    if len(batch) > 1:
        value = value.flatten(0, -3)
    if weight is not None:
        weight = weight.flatten(-2) if graph is None or graph.is_dense else weight
        if math.prod(weight.shape[:-1]) == 1:
            weight = weight.reshape(weight.shape[-1])
        else:
            weight = weight.expand(*batch, weight.shape[-1]).flatten(0, -2)

    if graph is not None:
        structure = graph._structure
        out = _bound(
            value, weight, structure.for_batch(batch) if isinstance(structure, Mask) else structure, reduce
        )()[0]
    elif weight is not None:
        out = _bound(value, weight, Mask.all_pairs(num_src, num_dst, device), reduce)()[0]
    else:
        # Every target gets the same row, so it is computed once and handed out. The row's gradient is a sum
        # over all targets, which a half type could not hold.
        wide = value.to(sum_dtype(value.dtype))
        row = _bound(wide, None, Mask.all_pairs(num_src, 1, device), reduce)()[0]
        out = _bound(row, None, Mask.all_pairs(1, num_dst, device), "sum")()[0].to(value.dtype)
    return out.unflatten(0, batch) if len(batch) > 1 else out


def _with_heads(value: Tensor, graph: Graph | None, reduce: str, weight: Any) -> Tensor:
    """Heads that share their weights are more features. Otherwise they are the last batch axis."""
    check_features(value, "value", "N_src, H, F")
    is_dense = not isinstance(graph, Graph) or graph.is_dense
    if weight is not None:
        check_features(weight, "edge_weight", "E, H", 3 if is_dense else 2)
        if weight.shape[-1] not in (1, value.shape[-2]):
            raise ValueError(
                f"edge_weight must have a last axis of H = {value.shape[-2]} or 1, got {list(weight.shape)}"
            )
    if weight is None or weight.shape[-1] == 1:
        out = aggregate(
            value.flatten(-2), graph, reduce, edge_weight=None if weight is None else weight[..., 0]
        )
        return out.unflatten(-1, value.shape[-2:])
    weight = weight.movedim(-1, -3 if is_dense else -2)
    weight = weight[(None,) * (value.dim() - 1 + is_dense - weight.dim())]
    if isinstance(graph, Graph) and isinstance(mask := graph._structure, Mask) and mask.batch_shape:
        graph = mask_graph(mask._replace(bits=mask.bits.unsqueeze(-3)))
    return (
        aggregate(value.transpose(-2, -3), graph, reduce, edge_weight=weight).transpose(-2, -3).contiguous()
    )


def _bound(
    value: Tensor, weight: Tensor | None, structure: Structure | Mask, reduce: str
) -> Callable[[], Any]:
    options = AggregateOptions(reduce, selection.select("cpu" if value.is_cpu else value.device.type))
    return bind(AGGREGATE, AggregateCall(AggregateInputs(value, weight), structure, options))
