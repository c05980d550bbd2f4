"""Hand-written layers that compute GAT, in as many styles as users write them."""

import types

import torch
import torch.nn.functional as F
from torch import nn

CONFIG = types.SimpleNamespace(slope=0.15, rate=0.25)


def weight(*shape):
    return nn.Parameter(0.5 * torch.randn(shape))


class Dense(nn.Module):
    """pyGAT's layer, in steps that the variants override."""

    def __init__(self, fin=5, fout=4, rate=0.4, slope=0.2, concat=True, fill=-9e15):
        super().__init__()
        self.fout, self.rate, self.concat, self.fill = fout, rate, concat, fill
        self.W, self.a = weight(fin, fout), weight(2 * fout, 1)
        self.act = nn.LeakyReLU(slope)

    def score(self, wh):
        return self.act(wh @ self.a[: self.fout] + (wh @ self.a[self.fout :]).transpose(-1, -2))

    def normalise(self, e, adj):
        return torch.where(adj > 0, e, self.fill * torch.ones_like(e)).softmax(-1)

    def mix(self, attention, wh):
        return F.dropout(attention, self.rate, self.training) @ wh

    def forward(self, h, adj):
        wh = h @ self.W
        out = self.mix(self.normalise(self.score(wh), adj), wh)
        return F.elu(out) if self.concat else out


def variant(name, base=Dense, **members):
    return type(name, (base,), {"__module__": __name__, **members})


class Single(Dense):
    """Refuses a batch, so there is one shape to prove and not seven."""

    def forward(self, h, adj):
        assert h.dim() == 2
        return super().forward(h, adj)


class Flat(Dense):
    """Takes no batch."""

    def forward(self, h, adj):
        wh = torch.mm(h, self.W)
        attention = F.softmax(self.score(wh).masked_fill(adj <= 0, self.fill), dim=1)
        return F.elu(self.mix(attention, wh))


class Pairs(Flat):
    """The form that builds N×N×2D."""

    def score(self, wh):
        n = wh.size()[0]
        pairs = torch.cat([wh.repeat_interleave(n, 0), wh.repeat(n, 1)], 1).view(n, n, -1)
        return self.act((pairs @ self.a).squeeze(2))


class SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, index, values, n, b):
        matrix = torch.sparse_coo_tensor(index, values, (n, n), check_invariants=False)
        ctx.save_for_backward(matrix, b, index)
        return torch.matmul(matrix, b)

    @staticmethod
    def backward(ctx, grad):
        matrix, b, index = ctx.saved_tensors
        return None, (grad @ b.t())[index[0], index[1]], None, matrix.t().matmul(grad)


class Product(nn.Module):
    def forward(self, *args):
        return SparseProduct.apply(*args)


class Sparse(nn.Module):
    def __init__(self, fin=5, fout=4):
        super().__init__()
        self.W, self.a = weight(fin, fout), weight(1, 2 * fout)
        self.drop, self.act, self.product = nn.Dropout(0.4), nn.LeakyReLU(0.2), Product()

    def forward(self, input, adj):
        device = "cuda" if input.is_cuda else "cpu"
        n, edge, h = input.size()[0], adj.nonzero().t(), input.mm(self.W)
        assert not torch.isnan(h).any()
        mass = torch.exp(-self.act(self.a.mm(torch.cat((h[edge[0]], h[edge[1]]), 1).t()).squeeze()))
        assert not torch.isnan(mass).any()
        total = self.product(edge, mass, n, torch.ones(size=(n, 1), device=device, dtype=h.dtype))
        out = self.product(edge, self.drop(mass), n, h).div(total)
        assert not torch.isnan(out).any()
        return F.elu(out)


class Linears(nn.Module):
    def __init__(self, fin=5, fout=4, bias=True):
        super().__init__()
        self.judge, self.embed = nn.Linear(2 * fout, 1, bias=bias), nn.Linear(fin, fout, bias=bias)

    def forward(self, links, nodes):
        z = self.embed(nodes)
        row, column = torch.broadcast_tensors(z.unsqueeze(-2), z.unsqueeze(-3))
        e = F.leaky_relu(self.judge(torch.cat([column, row], -1)).squeeze(-1))
        return torch.relu(e.masked_fill(links == 0, float("-inf")).softmax(-1) @ z)


class Split(nn.Module):
    def __init__(self, fin=5, fout=4):
        super().__init__()
        self.shift, self.unused = weight(fout), weight(fout)
        self.theirs, self.mine, self.fc = nn.Linear(fout, 1), nn.Linear(fout, 1), nn.Linear(fin, fout)

    def forward(self, x, adj=None, return_attention=False):
        z = self.fc(F.dropout(x, 0.1, training=self.training))
        e = F.leaky_relu(self.mine(z) + self.theirs(z).mT, CONFIG.slope)
        e = e if adj is None else e.masked_fill(adj == 0, -1e9)
        attention = F.dropout(e.softmax(-1), p=CONFIG.rate, training=self.training)
        out = F.elu(attention @ z + self.shift, inplace=True)
        return (out, attention) if return_attention else out


class OneOutput(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.a1, self.a2 = weight(5, 1), weight(1, 1), weight(1, 1)

    def forward(self, x, adj):
        z = x.mm(self.W)
        return F.leaky_relu(z @ self.a1 + (z @ self.a2).t()).masked_fill(adj == 0, -1e9).softmax(1) @ z


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.map, self.row, self.column = nn.Conv1d(5, 4, 1), nn.Conv1d(4, 1, 1), nn.Conv1d(4, 1, 1)

    def forward(self, x, adj):
        z = self.map(x.t())
        e = F.leaky_relu(self.row(z).t() + self.column(z), 0.2)
        return e.masked_fill(adj == 0, -1e9).softmax(1) @ z.t()


class Heads(nn.Module):
    def __init__(self, fin=5, fout=4, heads=3, concat=True):
        super().__init__()
        self.w, self.left, self.right = (
            weight(heads, fin, fout),
            weight(heads, fout, 1),
            weight(heads, fout, 1),
        )
        self.bias, self.concat = weight(fout * (heads if concat else 1)), concat
        self.drop = nn.Dropout(0.3)

    def forward(self, h, adj):
        z = h.unsqueeze(-3) @ self.w
        e = F.leaky_relu(z @ self.left + (z @ self.right).mT, 0.2)
        out = self.drop(e.masked_fill(~(adj.unsqueeze(-3) > 0), -1e9).softmax(-1)) @ z
        return (out.transpose(-2, -3).flatten(-2) if self.concat else out.mean(-3)) + self.bias


class HeadsLast(nn.Module):
    """One Linear for all heads, and scores [B, N, N, H]."""

    def __init__(self, fin=5, fout=4, heads=2, shared=False):
        super().__init__()
        self.lin, self.att = nn.Linear(fin, heads * fout), weight(1 if shared else heads, 2 * fout)
        self.shape = (heads, fout)

    def forward(self, x, adj):
        z = self.lin(x).view(*x.shape[:2], *self.shape)
        first, second = ((z * half).sum(-1) for half in self.att.chunk(2, -1))
        e = first[:, :, None] + second[:, None]
        e = torch.maximum(e, 0.1 * e).masked_fill(adj[..., None] == 0, -9e15)
        return torch.einsum("bijh,bjhd->bihd", F.dropout(e.softmax(2), 0.2, self.training), z).flatten(2)


class HeadLoop(nn.Module):
    """A Linear and a vector for each head, activated before they are averaged."""

    def __init__(self, fin=5, fout=4, heads=3):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(fin, fout) for _ in range(heads))
        self.vectors = nn.ParameterList(weight(2 * fout) for _ in range(heads))

    def forward(self, x, adj):
        outs = []
        for lin, vector in zip(self.maps, self.vectors, strict=True):
            z = lin(x)
            row, column = (z @ half for half in vector.chunk(2))
            e = F.leaky_relu(row[:, None] + column, 0.2).masked_fill(adj == 0, -1e9)
            outs.append(F.elu(F.dropout(e.softmax(1), 0.5, self.training) @ z))
        return torch.stack(outs).mean(0)


class Holding(Dense):
    def __init__(self, adj):
        super().__init__()
        self.register_buffer("links", adj)
        self.nodes = len(adj)

    def forward(self, h):
        return super().forward(h.view(self.nodes, -1), self.links)


class FixedSize(Flat):
    def __init__(self, nodes=9):
        super().__init__()
        self.nodes = nodes

    def forward(self, h, adj):
        return super().forward(h, adj.view(self.nodes, self.nodes))


class Closure(Single):
    def __init__(self):
        super().__init__()
        self.mix = lambda attention, wh: F.dropout(attention, self.rate, self.training) @ wh


def asserting(self, attention, wh):
    """Not in a test's module, where pytest would rewrite the statement."""
    assert wh.isfinite().all()
    return attention @ wh


def stable_softmax(self, e, adj):
    e = e.masked_fill(adj == 0, -9e15)
    mass = (e - e.max(-1, keepdim=True).values).exp()
    return mass / mass.sum(-1, keepdim=True)


Written = variant("Written", Single, normalise=stable_softmax)
Additive = variant("Additive", Single, normalise=lambda self, e, adj: (e - 1e9 * (adj <= 0)).softmax(-1))
BoolOnly = variant("BoolOnly", Single, normalise=lambda self, e, adj: e.masked_fill(~adj, -1e9).softmax(-1))
Zeroed = variant("Zeroed", Single, normalise=lambda self, e, adj: Dense.normalise(self, e, adj) * (adj > 0))
AlwaysDrops = variant(
    "AlwaysDrops", Single, mix=lambda self, attention, wh: F.dropout(attention, self.rate) @ wh
)
Casting = variant(
    "Casting", Single, forward=lambda self, h, adj: Single.forward(self, h.float(), adj.float())
)


class Model(nn.Module):
    """pyGAT's model. Its heads are called from a plain list, and registered only if asked."""

    def __init__(self, head=Flat, heads=2, register=True):
        super().__init__()
        self.heads = [head(5, 4) for _ in range(heads)]
        for index, layer in enumerate(self.heads if register else ()):
            self.add_module(f"head_{index}", layer)
        self.norm, self.last = nn.BatchNorm1d(4 * heads), head(4 * heads, 3)

    def forward(self, x, adj):
        return self.last(self.norm(torch.cat([head(x, adj) for head in self.heads], 1)), adj)
