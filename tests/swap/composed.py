"""Random attention layers, put together from the parts and spellings that research code uses."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

FEATURES, HEADS, WIDTH, BATCH = 5, 3, 4, 2


class Composed(nn.Module):
    """Its choices are drawn once, and each call makes them in the same order."""

    def __init__(self, seed, rate=0.0):
        super().__init__()
        generator = random.Random(seed)
        self.rate, self.draws = rate, [generator.randrange(5040) for _ in range(32)]
        self.norm, self.calls, self.peak = nn.BatchNorm1d(FEATURES, affine=False), 0, None
        self.query, self.key, self.value = (nn.Linear(FEATURES, HEADS * WIDTH) for _ in range(3))
        self.att, self.joint = nn.Parameter(torch.randn(2, HEADS, WIDTH)), nn.Linear(2 * WIDTH, 1)
        self.temperature, self.kinds = nn.Parameter(torch.tensor(1.3)), nn.Embedding(6, HEADS)

    def pick(self, *options):
        self.choices.append(choice := options[self.draws[len(self.choices)] % len(options)])
        return choice

    def begin(self, x):
        """It has side effects, each of which must happen once."""
        self.choices = []
        if self.pick(False, True):
            self.calls += 1
            self.norm.running_mean.add_(x.detach().flatten(0, -2).mean(0))
        return (f(x).unflatten(-1, (HEADS, WIDTH)) for f in (self.query, self.key, self.value))

    def show(self, weights):
        """Something else may read the weights: another library, or a statistic."""
        reader = self.pick(*["none"] * 5, "detached", "statistic", "DLPack")
        if reader == "DLPack":
            self.peak = torch.from_dlpack(weights.detach().numpy().__dlpack__()).clone()
        elif reader != "none":
            self.peak = weights.detach() if reader == "detached" else weights.detach().abs().amax()

    def score(self, q, k, at_target, at_source, is_sparse):
        """From rows [..., H, C] and two functions that put rows on pairs, to scores [..., H] on pairs."""
        kind = self.pick("gat", "cat", "v2", *["dot", "product", "tanh", "tanh dot"] * is_sparse)
        s, t = (q * self.att[0]).sum(-1, keepdim=True), (k * self.att[1]).sum(-1, keepdim=True)
        if kind in ("gat", "tanh"):
            z = (at_target(s) + at_source(t)).squeeze(-1)
            e = z.tanh() if kind == "tanh" else F.leaky_relu(z, 0.2, inplace=self.pick(False, True))
        elif kind == "cat":
            e = F.leaky_relu(self.joint(torch.cat(torch.broadcast_tensors(at_target(q), at_source(k)), -1)))[
                ..., 0
            ]
        elif kind == "v2":
            z = F.leaky_relu(at_source(k) + at_target(q), 0.1)
            e = (
                (z * self.att[0]).sum(-1)
                if self.pick(0, 1)
                else torch.einsum("...hc,hc->...h", z, self.att[0])
            )
        elif kind == "product":
            e = (at_target(s) * at_source(t)).flatten(-2)
        else:
            e = (at_target(q) * at_source(k)).sum(-1)
            e = e.tanh() if kind == "tanh dot" else e / (self.temperature if self.pick(0, 1) else 2)
        return e * self.pick(1.0, -0.5)


class OnMask(Composed):
    def forward(self, x, adj, types, prior):
        q, k, v = self.begin(x)
        is_masked = self.pick(True, True, True, False)
        e = self.score(q, k, lambda t: t[:, :, None], lambda t: t[:, None], is_masked)
        bias = self.pick("none", "table", "prior")
        e = e + self.kinds(types) if bias == "table" else e + prior[..., None] if bias == "prior" else e
        order = self.pick("bijh", "bhij", "hbji", "jibh")
        e = e.permute(["bijh".index(axis) for axis in order])
        adj = (
            (adj if self.pick(0, 1) else adj[:1])
            .unsqueeze(-1)
            .permute(["bijh".index(axis) for axis in order])
        )
        axis = order.index(self.pick("j", "j", "j", "i") if is_masked else "j")
        weights = self.normalise(e, adj, axis) if is_masked else e.softmax(axis)
        if self.pick(False, True):
            weights = weights * adj
        self.show(weights)
        weights = F.dropout(weights, self.rate, self.training)
        if self.pick("einsum", "matmul") == "einsum":
            return torch.einsum(f"{order},bjhd->bihd", weights, v), weights, v, order
        merged = weights.permute([order.index(axis) for axis in "bhij"]).reshape(-1, *prior.shape)
        out = torch.bmm(merged, v.transpose(1, 2).flatten(0, 1))
        return out.unflatten(0, (BATCH, HEADS)).transpose(1, 2), weights, v, order

    def normalise(self, e, adj, axis):
        kind = self.pick("fill", "fill in place", "where", "additive", "by hand", "weighted", "again", "log")
        fill = self.pick(-1e4, -9e15, -math.inf)
        if kind == "weighted":
            mass = e.exp() * adj.abs()
            return mass / (mass.sum(axis, keepdim=True) + self.pick(0, 1e-3))
        if kind == "where":
            e = torch.where(adj > 0, e, fill * torch.ones_like(e))
        elif kind == "additive":
            e = e + (1 - (adj != 0).to(e.dtype)) * -1e4
        elif kind == "fill in place":
            e = e.clone().masked_fill_(adj <= 0, fill)
        else:
            e = e.masked_fill(adj == 0, fill)
        if kind == "by hand":
            mass = torch.exp(e - e.amax(axis, keepdim=True).detach())
            return mass / mass.sum(axis, keepdim=True)
        weights = e.log_softmax(axis).exp() if kind == "log" else F.softmax(e, dim=axis)
        if kind == "again":
            weights = weights * adj.abs()
            weights = weights / weights.sum(axis, keepdim=True)
        return weights

    @staticmethod
    def inputs(nodes, empty=False):
        adj = (torch.rand(BATCH, nodes, nodes) < 2 / nodes) * torch.randn(BATCH, nodes, nodes)
        adj[:, range(nodes), range(nodes)] = 0.7
        adj[0, 1] *= not empty
        x, prior = torch.randn(BATCH, nodes, FEATURES), torch.randn(nodes, nodes)
        x, prior = x.double().requires_grad_(), prior.double().requires_grad_()
        return x, adj.double(), torch.randint(6, (nodes, nodes)), prior

    @staticmethod
    def weighted_sum(weights, v, order, *_):
        return torch.einsum(f"{order},bjhd->bihd", weights, v)


class OnEdges(Composed):
    def forward(self, x, edge_index, types, prior):
        q, k, v = self.begin(x)
        src, dst = edge_index
        take = (lambda t, ids: t[ids]) if self.pick(0, 1) else lambda t, ids: t.index_select(0, ids)
        e = self.score(q, k, lambda t: take(t, dst), lambda t: take(t, src), True)
        bias = self.pick("none", "table", "prior")
        e = e + self.kinds(types) if bias == "table" else e + prior[:, None] if bias == "prior" else e
        group, shift = dst if self.pick(1, 1, 1, 0) else src, self.pick("none", "all", "row")
        spread = group[:, None].expand_as(e)
        if shift == "row" and self.pick(False, True):
            peaks = x.new_full((len(x), HEADS), -math.inf).index_reduce(0, group, e.detach(), "amax")
            e = e - take(peaks, group)
        elif shift == "row":
            peaks = x.new_zeros(len(x), HEADS).scatter_reduce_(
                0, spread, e.detach(), "amax", include_self=False
            )
            e = e - take(peaks, group)
        mass = (e - e.max() if shift == "all" else e).exp()
        sums = x.new_zeros(len(x), HEADS)
        sums.scatter_add_(0, spread, mass)
        weights = mass / take(sums + self.pick(0, 1e-16, 1e-3), group)
        if self.pick(False, True):
            weights = prior[:, None] * weights
        self.show(weights)
        weights = F.dropout(weights, self.rate, self.training)
        messages, out = weights.unsqueeze(-1) * take(v, src), self.pick(torch.zeros_like, torch.clone)(q)
        start = out.clone()
        if (kind := self.pick("index_add", "index_put", "scatter_add")) == "index_add":
            out.index_add_(0, dst, messages)
        elif kind == "index_put":
            out.index_put_((dst,), messages, accumulate=True)
        else:
            out = out.scatter_add(0, dst.view(-1, 1, 1).expand_as(messages), messages)
        return out - start, weights, v, None

    @staticmethod
    def inputs(nodes, empty=True):
        count = 7 * nodes
        x, prior = torch.randn(nodes, FEATURES).double(), torch.randn(count).double()
        return (
            x.requires_grad_(),
            torch.randint(nodes - empty, (2, count)),
            torch.randint(6, (count,)),
            prior.requires_grad_(),
        )

    @staticmethod
    def weighted_sum(weights, v, _, edge_index):
        return torch.zeros_like(v).index_add(0, edge_index[1], weights[..., None] * v[edge_index[0]])
