"""Drop-ins for pyGAT (github.com/Diego999/pyGAT).

Constructors, attributes, initial weights and `state_dict` keys are the original's, so checkpoints load
in both directions. Features may also be sparse or batched. `adj` may be sparse, a mask for each sample,
a `Graph`, or None for all pairs.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.graph import Graph, adjacency_graph
from fastgat.graph.convert import empty_rows_graph
from fastgat.nn.checks import check_input, check_size
from fastgat.nn.projection import dropped_for, project_and_score
from fastgat.nn.submodules import is_untouched
from fastgat.ops import feature_dropout, gat_attention, two_slope_attention
from fastgat.ops.checks import check_number, check_rate
from fastgat.ops.dropout import draw_seed

__all__ = ["GAT", "GraphAttentionLayer", "SpGAT", "SpGraphAttentionLayer"]

_GAIN = 1.414  # pyGAT's rounding of √2: the exact root would draw other initial weights


class _Settings(NamedTuple):
    """What heads must agree on to share a kernel call."""

    slope: float
    dropout: float
    elu: bool


class _Head(nn.Module):
    """One attention head. `_attend` runs any number of them at once."""

    _positive_edges: ClassVar[bool]  # edges are adj > 0 rather than adj != 0
    a: nn.Parameter
    leakyrelu: nn.Module

    def __init__(self, in_features: int, out_features: int, alpha: float, concat: bool) -> None:
        super().__init__()
        self.in_features = check_size(in_features, "in_features")
        self.out_features = check_size(out_features, "out_features")
        self.alpha = check_number(alpha, "alpha")
        self.concat = concat
        self.W = nn.Parameter(torch.empty(in_features, out_features))

    def __repr__(self) -> str:
        return f"{type(self).__name__} ({self.in_features} -> {self.out_features})"

    def _rate(self) -> float:
        """The dropout rate now in force."""
        raise NotImplementedError

    @staticmethod
    def _aggregate(value: Tensor, src: Tensor, dst: Tensor, graph: Any, settings: _Settings) -> Tensor:
        """Sum `value [..., N, H, D]` with the weights that the scores `src` and `dst` give."""
        raise NotImplementedError

    def _settings(self) -> _Settings:
        # As in pyGAT, the slope in force is the submodule's, and `alpha` only records its first value.
        leakyrelu = self.leakyrelu
        if not isinstance(leakyrelu, nn.LeakyReLU):
            raise TypeError(f"leakyrelu must stay an nn.LeakyReLU, got {type(leakyrelu).__name__}")
        return _Settings(leakyrelu.negative_slope, self._rate(), self.concat)

    @classmethod
    def _graph(cls, adj: Any, x: Tensor) -> Graph | None:
        return adjacency_graph(adj, x.shape[-2], x.shape[-2], positive=cls._positive_edges)

    def _attend(self, x: Tensor, graph: Graph | None, weight: Tensor, a: Tensor) -> Tensor:
        """Run heads with this one's settings, given their `W` side by side and their `a` stacked."""
        settings = self._settings()
        att = a.reshape(-1, 2, self.W.shape[1]).transpose(0, 1)
        value, score_dst, score_src = project_and_score(x, weight.t().contiguous(), att)
        out = self._aggregate(value, score_src, score_dst, graph, settings).flatten(-2)
        return F.elu(out) if settings.elu else out

    def _attend_alone(self, name: str, x: Tensor, adj: Any) -> Tensor:
        check_input(x, name, self.W.t())
        return self._attend(x, self._graph(adj, x), self.W, self.a)


def attend_to_all(out: Tensor, value: Tensor, graph: Graph, dropout: float) -> Tensor:
    """Let the empty rows of `graph`, which are zero in `out`, attend equally to all nodes."""
    if not graph.has_empty_rows:
        if dropout:
            draw_seed(out.device)  # as the call below does, where it is not known that no row is empty
        return out
    if not dropout:
        return torch.where((graph.in_degree == 0)[..., None, None], value.mean(-3, keepdim=True), out)
    # Each such row drops its own sources, at O(N) a row: so only those rows are computed.
    if graph.is_dense:
        return out + gat_attention(value, None, None, empty_rows_graph(graph), dropout=dropout)
    rows = (graph.in_degree == 0).nonzero().squeeze(1)
    scores = value.new_zeros(*value.shape[:-3], rows.shape[0], value.shape[-2])
    return out.index_add(-3, rows, gat_attention(value, None, scores, None, dropout=dropout))


class GraphAttentionLayer(_Head):
    """pyGAT's dense layer: node `i` attends to `j` where `adj[i, j] > 0`. `concat` means "apply ELU".

    A row of `adj` with no edge attends equally to all nodes, as it does in the original.
    """

    _positive_edges = True

    def __init__(
        self, in_features: int, out_features: int, dropout: float, alpha: float, concat: bool = True
    ) -> None:
        super().__init__(in_features, out_features, alpha, concat)
        self.dropout = check_rate(dropout, "dropout")
        self.a = nn.Parameter(torch.empty(2 * out_features, 1))
        nn.init.xavier_uniform_(self.W, gain=_GAIN)
        nn.init.xavier_uniform_(self.a, gain=_GAIN)
        self.leakyrelu = nn.LeakyReLU(self.alpha)

    def forward(self, h: Tensor, adj: Any) -> Tensor:
        """Map `h [N, in_features]` to `[N, out_features]`."""
        return self._attend_alone("h", h, adj)

    def _rate(self) -> float:
        return self.dropout if self.training else 0.0

    @staticmethod
    def _aggregate(value: Tensor, src: Tensor, dst: Tensor, graph: Any, settings: _Settings) -> Tensor:
        out = gat_attention(value, src, dst, graph, negative_slope=settings.slope, dropout=settings.dropout)
        return out if graph is None else attend_to_all(out, value, graph, settings.dropout)


class SpecialSpmm(nn.Module):
    """The product of a COO matrix and `b`, for subclasses that call `self.special_spmm` themselves."""

    def forward(self, indices: Tensor, values: Tensor, shape: Sequence[int], b: Tensor) -> Tensor:
        return b.new_zeros(shape[0], b.shape[1]).index_add(0, indices[0], values[:, None] * b[indices[1]])


class SpGraphAttentionLayer(_Head):
    """pyGAT's sparse layer: node `i` attends to `j` where `adj[i, j] != 0`.

    It weights an edge by `exp(-LeakyReLU(z))`, with the original's minus sign, so that checkpoints keep
    their meaning. A row with no edge gives zeros, where the original fails an assertion.
    """

    _positive_edges = False

    def __init__(
        self, in_features: int, out_features: int, dropout: float, alpha: float, concat: bool = True
    ) -> None:
        super().__init__(in_features, out_features, alpha, concat)
        self.a = nn.Parameter(torch.empty(1, 2 * out_features))
        nn.init.xavier_normal_(self.W, gain=_GAIN)
        nn.init.xavier_normal_(self.a, gain=_GAIN)
        self.dropout: nn.Module = nn.Dropout(check_rate(dropout, "dropout"))
        self.leakyrelu = nn.LeakyReLU(self.alpha)
        self.special_spmm = SpecialSpmm()

    def forward(self, input: Tensor, adj: Any) -> Tensor:
        """Map `input [N, in_features]` to `[N, out_features]`."""
        return self._attend_alone("input", input, adj)

    def _rate(self) -> float:
        dropout = self.dropout
        if not isinstance(dropout, nn.Dropout):
            raise TypeError(f"dropout must stay an nn.Dropout, got {type(dropout).__name__}")
        return dropout.p if dropout.training else 0.0

    @staticmethod
    def _aggregate(value: Tensor, src: Tensor, dst: Tensor, graph: Any, settings: _Settings) -> Tensor:
        slopes = (-1.0, -settings.slope)
        return two_slope_attention(value, src, dst, graph, slopes=slopes, dropout=settings.dropout)


def _can_fuse(heads: Sequence[Any], kind: type[_Head]) -> bool:
    if not all(is_untouched(head, kind) for head in heads):
        return False
    traits = [(*head._settings(), head.W.shape) for head in heads]
    return all(other == traits[0] for other in traits[1:])


class _Model(nn.Module):
    """Dropout, `nheads` heads side by side, dropout, one output head, ELU and log-softmax."""

    _kind: ClassVar[type[GraphAttentionLayer | SpGraphAttentionLayer]]

    def __init__(self, nfeat: int, nhid: int, nclass: int, dropout: float, alpha: float, nheads: int) -> None:
        super().__init__()
        for name, size in (("nfeat", nfeat), ("nhid", nhid), ("nclass", nclass), ("nheads", nheads)):
            check_size(size, name)
        self.dropout = check_rate(dropout, "dropout")
        self.attentions = [self._kind(nfeat, nhid, dropout, alpha) for _ in range(nheads)]
        for index, head in enumerate(self.attentions):
            self.add_module(f"attention_{index}", head)
        self.out_att = self._kind(nhid * nheads, nclass, dropout, alpha, concat=False)

    def forward(self, x: Tensor, adj: Any) -> Tensor:
        """Map `x [N, nfeat]` to log-probabilities `[N, nclass]`."""
        heads, out_att = self.attentions, self.out_att
        if _can_fuse(heads, self._kind):
            weight = torch.cat([head.W for head in heads], 1)
            check_input(x, "x", weight.t())
            graph = self._kind._graph(adj, x)
            x = dropped_for(x, weight.t(), check_rate(self.dropout) if self.training else 0.0)
            x = heads[0]._attend(x, graph, weight, torch.stack([head.a for head in heads]))
            # A hook or a foreign layer expects the caller's own `adj`.
            adj = graph if is_untouched(out_att, self._kind) else adj
        else:
            x = feature_dropout(x, self.dropout, self.training)
            x = torch.cat([head(x, adj) for head in heads], -1)
        x = out_att(feature_dropout(x, self.dropout, self.training), adj)
        return F.log_softmax(F.elu(x), -1)


class GAT(_Model):
    """pyGAT's two-layer model on `GraphAttentionLayer`. Its heads share one product and one kernel call."""

    _kind = GraphAttentionLayer


class SpGAT(_Model):
    """pyGAT's two-layer model on `SpGraphAttentionLayer`. Its heads share one product and one kernel call."""

    _kind = SpGraphAttentionLayer
