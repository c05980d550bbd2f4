"""The floor: the cost of moving the data that a forward pass moves, with no attention computed."""

import math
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
        # The floor gathers one N×H×D tensor, whichever of them holds the values.
        return lambda rows, *others, **edge_terms: F.embedding_bag(src, rows.flatten(1), offsets, mode="sum")


def bytes_moved(case: Case) -> int:
    """The least traffic of a step of `forward` or `operator`.

    Forward reads every input and the graph, as 32-bit CSR, and writes the output. Backward reads them
    again, with the output's gradient, and writes a gradient for every input.
    """
    shapes = [*case.spec.inputs.values(), *(case.spec.edge_terms.values() if case.edge_terms else ())]
    inputs = sum(math.prod(case.shape(letters)) for letters in shapes if letters[0] in "NE")
    size = case.torch_dtype.itemsize
    output = case.num_nodes * case.heads * case.dim
    one_pass = (inputs + output) * size + 4 * (case.num_edges + case.num_nodes)
    return one_pass if case.workload == "forward" else 2 * one_pass + inputs * size
