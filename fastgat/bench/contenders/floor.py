"""The floor: the cost of moving the data that a forward pass moves, with no attention computed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Contender

# For each score, the numbers that its operator takes for a node and a head of `dim` channels.
_INPUT_WIDTH: dict[str, Callable[[int], int]] = {"gat": lambda dim: dim + 2, "gatv2": lambda dim: 2 * dim}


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
    """The least traffic of a step of `forward` or `operator`.

    Forward reads every input and the graph, as 32-bit CSR, and writes the output. Backward reads them
    again, with the output's gradient, and writes a gradient for every input.
    """
    inputs = case.num_nodes * case.heads * _INPUT_WIDTH[case.score](case.dim)
    if case.edge_terms:
        inputs += 2 * case.num_edges * case.heads
    size = case.torch_dtype.itemsize
    output = case.num_nodes * case.heads * case.dim
    one_pass = (inputs + output) * size + 4 * (case.num_edges + case.num_nodes)
    return one_pass if case.workload == "forward" else 2 * one_pass + inputs * size
