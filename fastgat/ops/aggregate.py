"""The public aggregation operator."""

import math

import torch
from torch import Tensor

from fastgat._runtime import is_traced, is_transformed
from fastgat.backends import fused_aggregate, reference_aggregate, selection
from fastgat.graph import Graph
from fastgat.graph.mask import Mask
from fastgat.graph.shard import Shard
from fastgat.graph.structure import Structure
from fastgat.ops.aggregate_autograd import FusedAggregate
from fastgat.ops.checks import check_aggregate

REDUCTIONS = ("sum", "mean", "max")


def aggregate(
    value: Tensor, graph: Graph | None, reduce: str = "mean", *, edge_weight: Tensor | None = None
) -> Tensor:
    """For each target i, the sum, mean or maximum over its sources j of edge_weight[ij] * value[j].

    Args:
        value: [..., N_src, F].
        graph: a `Graph`, or None for all pairs.
        reduce: "mean" divides by the number of edges. Under "max", each feature's gradient goes to the
            first edge that holds its largest message, and NaN is larger than all else.
        edge_weight: [..., E] in the order of `graph.edge_index`, or [..., N_dst, N_src] on a dense graph.
            Leading dimensions may be 1 or absent.

    Returns:
        [..., N_dst, F], with zeros for a target without sources.
    """
    if not isinstance(reduce, str) or reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, got {reduce!r}")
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
        out = _run(
            value, weight, structure.for_batch(batch) if isinstance(structure, Mask) else structure, reduce
        )
    elif weight is not None:
        out = _run(value, weight, Mask.all_pairs(num_src, num_dst, device), reduce)
    else:  # Every target gets the same row, so it is computed once and handed out.
        row = _run(value, None, Mask.all_pairs(num_src, 1, device), reduce)
        out = _run(row, None, Mask.all_pairs(1, num_dst, device), "sum")
    return out.unflatten(0, batch) if len(batch) > 1 else out


def _run(value: Tensor, weight: Tensor | None, structure: Structure | Mask, reduce: str) -> Tensor:
    backend = selection.select("cpu" if value.is_cpu else value.device.type)
    if backend == "reference" or is_transformed():
        return reference_aggregate.aggregate(value, weight, structure, reduce)
    if is_traced(value, weight):
        return torch.ops.fastgat.aggregate(value, weight, structure.tensors(), backend, reduce)[0]
    kernels = selection.kernels(backend)
    if torch.is_grad_enabled() and (value.requires_grad or (weight is not None and weight.requires_grad)):
        return FusedAggregate.apply(value, weight, (kernels, structure, reduce))
    return fused_aggregate.forward(kernels, value, weight, structure, reduce, False)[0]
