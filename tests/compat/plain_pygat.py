"""What pyGAT computes, restated in plain PyTorch on N×N tensors: the oracle of the drop-in's tests."""

import torch
import torch.nn.functional as F
from torch import nn


class Head(nn.Module):
    def __init__(self, in_features, out_features, alpha, concat, a_shape, draw):
        super().__init__()
        self.alpha, self.concat = alpha, concat
        self.W = nn.Parameter(draw(torch.empty(in_features, out_features), gain=1.414))
        self.a = nn.Parameter(draw(torch.empty(a_shape), gain=1.414))

    def forward(self, x, adj):
        value = x @ self.W
        for_row, for_column = self.a.view(2, self.W.shape[1])
        scores = F.leaky_relu((value @ for_row)[:, None] + (value @ for_column)[None, :], self.alpha)
        out = F.dropout(self.weights(scores, adj), self.rate, self.training) @ value
        return F.elu(out) if self.concat else out


class GraphAttentionLayer(Head):
    def __init__(self, in_features, out_features, dropout, alpha, concat=True):
        shape = (2 * out_features, 1)
        super().__init__(in_features, out_features, alpha, concat, shape, nn.init.xavier_uniform_)
        self.rate = dropout

    def weights(self, scores, adj):
        return scores.masked_fill(~(adj > 0), -9e15).softmax(1)


class SpGraphAttentionLayer(Head):
    def __init__(self, in_features, out_features, dropout, alpha, concat=True):
        shape = (1, 2 * out_features)
        super().__init__(in_features, out_features, alpha, concat, shape, nn.init.xavier_normal_)
        self.rate = dropout

    def weights(self, scores, adj):
        mass = (-scores).exp() * (adj != 0)
        return mass / mass.sum(1, keepdim=True)


class GAT(nn.Module):
    head = GraphAttentionLayer

    def __init__(self, nfeat, nhid, nclass, dropout, alpha, nheads):
        super().__init__()
        self.rate, self.names = dropout, [f"attention_{index}" for index in range(nheads)]
        for name in self.names:
            setattr(self, name, self.head(nfeat, nhid, dropout, alpha))
        self.out_att = self.head(nheads * nhid, nclass, dropout, alpha, concat=False)

    def forward(self, x, adj):
        x = F.dropout(x, self.rate, self.training)
        hidden = torch.hstack([getattr(self, name)(x, adj) for name in self.names])
        return F.elu(self.out_att(F.dropout(hidden, self.rate, self.training), adj)).log_softmax(1)


class SpGAT(GAT):
    head = SpGraphAttentionLayer
