"""Layers on PyG's `MessagePassing`, which reads their source. PyG 2.5 looks up its type names here."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn  # noqa: F401
from torch_geometric.nn import GATConv, MessagePassing
from torch_geometric.typing import OptPairTensor, OptTensor  # noqa: F401
from torch_geometric.utils import softmax


class Passing(MessagePassing):
    """It projects inside `message`, after the gather."""

    def __init__(self):
        super().__init__(aggr="mean", node_dim=0)
        self.lin, self.att = nn.Linear(5, 12), nn.Parameter(torch.randn(3, 8))

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j, index):
        mine, theirs = self.lin(x_i).view(-1, 3, 4), self.lin(x_j).view(-1, 3, 4)
        alpha = softmax(F.leaky_relu((torch.cat([mine, theirs], -1) * self.att).sum(-1)), index)
        return (theirs * alpha.view(-1, 3, 1)).view(-1, 12)


class Derived(GATConv):
    def __init__(self):
        super().__init__(5, 4, heads=3)

    def message(self, x_j, alpha):
        return 2 * super().message(x_j, alpha)
