"""Layers as users write them. The stored pickles name these classes, so they never change or move."""

import torch
import torch.nn.functional as F
from torch import nn


class DenseHead(nn.Module):
    """One head in pyGAT's style."""

    def __init__(self, fin, fout, concat=True):
        super().__init__()
        self.fout, self.concat, self.dropout = fout, concat, 0.3
        self.W, self.a = nn.Parameter(torch.randn(fin, fout)), nn.Parameter(torch.randn(2 * fout, 1))
        self.act = nn.LeakyReLU(0.2)

    def forward(self, h, adj):
        z = h.mm(self.W)
        e = self.act(z @ self.a[: self.fout] + (z @ self.a[self.fout :]).T)
        attention = torch.where(adj > 0, e, -9e15 * torch.ones_like(e)).softmax(1)
        out = F.dropout(attention, self.dropout, self.training) @ z
        return F.elu(out) if self.concat else out


class HeadsInAList(nn.Module):
    """A model in pyGAT's style, which calls its heads from a plain list."""

    def __init__(self):
        super().__init__()
        self.heads = [DenseHead(3, 2) for _ in range(2)]
        for index, head in enumerate(self.heads):
            self.add_module(f"head_{index}", head)
        self.last = DenseHead(4, 2, concat=False)

    def forward(self, x, adj):
        return self.last(torch.cat([head(x, adj) for head in self.heads], 1), adj).log_softmax(1)


class BatchedHeads(nn.Module):
    """Takes a batch, with one Linear for all heads and a bias after them."""

    def __init__(self):
        super().__init__()
        self.lin, self.drop = nn.Linear(3, 8), nn.Dropout(0.2)
        self.att, self.bias = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x, adj):
        z = self.lin(x).view(*x.shape[:2], 2, 4)
        dst, src = ((z * half).sum(-1) for half in self.att.chunk(2, -1))
        e = F.leaky_relu(dst[:, :, None] + src[:, None], 0.1).masked_fill(adj[..., None] == 0, -1e9)
        return torch.einsum("bijh,bjhd->bihd", self.drop(e.softmax(2)), z).flatten(2) + self.bias


class Chain(nn.Module):
    """A library's layers in a row. DGL's take the graph first."""

    def __init__(self, *layers, graph_first=False):
        super().__init__()
        self.layers, self.graph_first = nn.ModuleList(layers), graph_first

    def forward(self, x, graph):
        for layer in self.layers:
            x = F.elu(layer(graph, x).flatten(1) if self.graph_first else layer(x, graph))
        return x
