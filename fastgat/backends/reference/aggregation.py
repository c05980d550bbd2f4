"""Aggregation in torch's own operations: the definition that its kernels are tested against.

It holds E×F tensors, or N×N×F for a dense graph.
"""

import torch
from torch import Tensor

from fastgat.backends.interface import AggregateCall, sum_dtype
from fastgat.backends.reference import sum_by_target
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure


def aggregate(call: AggregateCall) -> tuple[Tensor]:
    """The output [B, N_dst, F] for value [B, N_src, F] and weight [B, edge ids]. B may be absent."""
    (value, weight), structure, reduce = call.inputs, call.structure, call.options.reduce
    j, i, edge, is_edge = _edges(structure, value.device)
    messages = value.to(sum_dtype(value.dtype)).index_select(-2, j)
    factor = messages.new_ones(()) if weight is None else weight.index_select(-1, edge).unsqueeze(-1)
    factor, counts = factor.to(messages.dtype), is_edge
    if reduce == "max":
        counts = _is_winner((messages * factor).detach(), is_edge, i, structure.num_dst)
    if counts is not None:  # Both factors are masked, so that neither's gradient sees the other's NaN.
        messages, factor = messages.where(counts, 0), factor.where(counts, 0)
    messages = messages * factor
    out = sum_by_target(messages, i, structure.num_dst)
    if reduce == "mean":
        out = out / structure.in_degree().clamp(min=1).unsqueeze(-1)
    return (out.to(value.dtype),)


def _edges(structure: Structure | Mask, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Sources, targets and edge ids. Where all pairs are listed, also which are edges, [B, pairs, 1]."""
    if isinstance(structure, Mask) and not structure.is_known_sparse:
        pair, columns = torch.arange(structure.num_dst * structure.num_src, device=device), structure.num_src
        return pair % columns, pair // columns, pair, structure.to_dense().flatten(-2).unsqueeze(-1)
    j, i = structure.edge_index().long()
    is_dense = isinstance(structure, Mask)
    return j, i, i * structure.num_src + j if is_dense else torch.arange(j.shape[0], device=device), None


def _is_winner(messages: Tensor, is_edge: Tensor | None, i: Tensor, num_dst: int) -> Tensor:
    """Marks the first of each target's largest messages. NaN is larger than all else."""

    def row_wise(tensor: Tensor, how: str, start: float) -> Tensor:
        rows = tensor.new_full((*tensor.shape[:-2], num_dst, tensor.shape[-1]), start)
        rows = rows.scatter_reduce(-2, i[:, None].expand_as(tensor), tensor, how)
        return rows.index_select(-2, i)

    messages = messages if is_edge is None else messages.where(is_edge, -torch.inf)
    is_largest = (messages == row_wise(messages, "amax", -torch.inf)) | messages.isnan()
    is_largest = is_largest if is_edge is None else is_largest & is_edge
    position = torch.arange(i.shape[0], device=i.device)[:, None]
    return position == row_wise(position.where(is_largest, i.shape[0]), "amin", 2**62)
