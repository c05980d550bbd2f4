"""An LSTM over each target's sources, with no padding: step t runs on the targets that have a t-th source."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat._torch import never_compiled
from fastgat.graph import Graph
from fastgat.graph.mask import Mask
from fastgat.graph.shard import Shard
from fastgat.ops.checks import check_graph
from fastgat.ops.projection import project


class NeighborLSTM(nn.Module):
    """The last hidden state, or zeros without sources. Parameters are laid out as in `torch.nn.LSTMCell`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight_ih = nn.Parameter(torch.empty(4 * out_features, in_features))
        self.weight_hh = nn.Parameter(torch.empty(4 * out_features, out_features))
        self.bias = nn.Parameter(torch.empty(4 * out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight_hh.shape[1])
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    @never_compiled  # The number of steps depends on the edges.
    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        gates = project(x, self.weight_ih, self.bias)  # once for each node, not for each edge
        if isinstance(graph, Shard):
            gates = graph.fetch(gates, -2)
        check_graph(graph, gates, "x", -2)
        batch, structure = gates.shape[:-2], graph._structure
        if isinstance(structure, Mask):
            structure = structure.for_batch(batch)
        if structure.batch_shape:  # Samples that have a mask each are one large graph.
            gates = gates.flatten(0, -2)
        # The order is drawn on the host, so that eval mode repeats it on any device.
        generator = None if self.training else torch.Generator().manual_seed(0)
        shuffle = torch.randperm(structure.num_edges, generator=generator, device="cpu").to(gates.device)
        src, dst = structure.edge_index().long()[:, shuffle]
        sources, sizes, place = _steps(src, dst, structure.in_degree().flatten())
        out = self._run(gates.index_select(-2, sources), sizes, len(place)).index_select(-2, place)
        return out.view(*batch, graph.num_dst, out.shape[-1])

    def _run(self, gates: Tensor, sizes: list[int], num_dst: int) -> Tensor:
        """The final states, of the targets in the order of falling in-degree."""
        h = c = gates.new_zeros((*gates.shape[:-2], num_dst, self.weight_hh.shape[1]))
        finished = []
        for step in gates.split(sizes, -2):
            count = step.shape[-2]
            if count < h.shape[-2]:
                h, done = h.split([count, h.shape[-2] - count], -2)
                c = c[..., :count, :]
                finished.append(done)
            enter, forget, new, leave = (step + F.linear(h, self.weight_hh)).chunk(4, -1)
            c = torch.addcmul(forget.sigmoid() * c, enter.sigmoid(), new.tanh())
            h = leave.sigmoid() * c.tanh()
        return torch.cat([h, *reversed(finished)], -2)


def _steps(src: Tensor, dst: Tensor, degree: Tensor) -> tuple[Tensor, list[int], Tensor]:
    """The sources step by step, how many each step has, and each target's place in every step."""
    place = degree.argsort(descending=True, stable=True).argsort()
    dst, order = dst.sort(stable=True)
    step = torch.arange(len(dst), device=dst.device) - (degree.cumsum(0) - degree)[dst]
    sizes = step.bincount(minlength=1)  # An empty step gives the parameters a gradient without edges.
    slot = (sizes.cumsum(0) - sizes)[step] + place[dst]
    return torch.empty_like(src).index_copy_(0, slot, src[order]), sizes.tolist(), place
