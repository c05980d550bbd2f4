"""The edges between all nodes of each graph in a batch."""

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat.graph.structure import check_edge_count


def check_batch(batch: Tensor) -> None:
    if not isinstance(batch, Tensor) or batch.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"batch must be an int32 or int64 tensor [N], got {describe(batch)}")
    if batch.layout != torch.strided or batch.dim() != 1:
        raise ValueError(f"batch must be a dense tensor of shape [N], got {describe(batch)}")
    if batch.is_meta:
        raise ValueError("batch is on the meta device, so it does not tell each node's graph")


def pairs_within_graphs(batch: Tensor) -> Tensor:
    """An int32 edge_index, by target and then by source. Its cost does not depend on the graphs' ids."""
    ids, nodes = batch.sort(stable=True)
    if len(ids) and ids[0] < 0:
        raise ValueError(f"batch[{int(nodes[0])}] is {int(ids[0])}, but graphs are numbered from 0")
    # Each node's graph is `nodes[first : first + degree]`.
    first = torch.searchsorted(ids, batch.contiguous())
    degree = torch.searchsorted(ids, batch.contiguous(), right=True) - first
    check_edge_count(count := int(degree.sum()))
    dst = torch.repeat_interleave(degree.int(), output_size=count)
    shift = (first + degree - degree.cumsum(0)).int()
    places = torch.arange(count, dtype=torch.int32, device=batch.device).add_(shift.index_select(0, dst))
    return torch.stack([nodes.int().index_select(0, places), dst])
