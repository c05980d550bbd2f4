"""The floor: the cost of moving the data that a forward pass moves, with no attention computed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Contender


class Floor(Contender):
    name = "floor"
    role = "yardstick"
    workloads = ("forward",)

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        if edge_index.device.type != "cpu":
            # A copy reads and writes each byte, so half the size makes the same traffic.
            buffer = torch.zeros(bytes_moved(case) // 2, dtype=torch.uint8, device=case.device)
            copy = torch.empty_like(buffer)
            return lambda *tensors, **edge_terms: copy.copy_(buffer)

        src, dst = edge_index.to(torch.int32)
        offsets = torch.searchsorted(dst, torch.arange(case.num_nodes, dtype=torch.int32), out_int32=True)
        return lambda value, *scores, **edge_terms: F.embedding_bag(
            src, value.flatten(1), offsets, mode="sum"
        )


def bytes_moved(case: Case) -> int:
    """Every input read once, the graph as 32-bit CSR included, and the output written once."""
    scores = 2 if case.score == "gat" else case.dim
    floats = case.num_nodes * case.heads * (2 * case.dim + scores)
    if case.edge_terms:
        floats += 2 * case.num_edges * case.heads
    return floats * case.torch_dtype.itemsize + 4 * (case.num_edges + case.num_nodes)
