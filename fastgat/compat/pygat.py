"""Drop-ins for pyGAT (github.com/Diego999/pyGAT).

Constructors, attributes, initial weights and `state_dict` keys are the original's, so checkpoints load
in both directions. Features may also be sparse or batched. `adj` may be sparse, a mask for each sample,
a `Graph`, or None for all pairs.

`return_attention=True` also returns the weights after dropout: `[..., N, N, heads]`, or `[..., E, heads]`
for a sparse `adj`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat._torch import Replicable
from fastgat.backends.interface import Inputs
from fastgat.backends.layer import LayerInputs, LayerSpec
from fastgat.backends.scores import ADDITIVE
from fastgat.compat import pygat_parts as parts
from fastgat.compat.pygat_parts import attend_to_all
from fastgat.graph import Graph, adjacency_graph
from fastgat.graph.convert import empty_rows_graph
from fastgat.graph.onnx import is_exporting_onnx
from fastgat.nn.checks import check_input, check_size
from fastgat.nn.patches import is_untouched, keeps_code
from fastgat.nn.projection import both_rows
from fastgat.ops import feature_dropout, gat_attention
from fastgat.ops.checks import check_number, check_rate
from fastgat.ops.dropout import draw_seed
from fastgat.ops.layer import layer
from fastgat.ops.layer_steps import Attention, with_weights
from fastgat.ops.projection import dropped_for, project

__all__ = ["GAT", "GraphAttentionLayer", "SpGAT", "SpGraphAttentionLayer"]

_GAIN = 1.414  # pyGAT's rounding of √2: the exact root would draw other initial weights

_Result = tuple[Tensor, Tensor | None]  # an output, and the attention if it was asked for


class _Settings(NamedTuple):
    """What heads must agree on to share a kernel call."""

    slope: float
    dropout: float
    elu: bool


class _Head(nn.Module):
    """One attention head. `_attend` runs any number of them at once."""

    _positive_edges: ClassVar[bool]  # edges are adj > 0 rather than adj != 0
    _fills_empty_rows: ClassVar[bool]  # a row without edges attends to all nodes
    _sign: ClassVar[float]  # of the scores
    _squared: Any  # what the original makes of a dense `adj` that is not N×N
    a: nn.Parameter
    leakyrelu: Any

    def __init__(self, in_features: int, out_features: int, alpha: float, concat: bool) -> None:
        super().__init__()
        self.in_features = parts.width(in_features, "in_features")
        self.out_features = parts.width(out_features, "out_features")
        self.alpha = check_number(parts.number(alpha), "alpha")
        self.concat = concat
        self.W = nn.Parameter(torch.empty(self.in_features, self.out_features))

    def __repr__(self) -> str:
        return f"{type(self).__name__} ({self.in_features} -> {self.out_features})"

    def _rate(self) -> float:
        """The dropout rate now in force."""
        raise NotImplementedError

    def _has_stock_parts(self) -> bool:
        """Whether all that pyGAT's `forward` calls is as it came, so that the kernels can stand in for it."""
        raise NotImplementedError

    def _sum(self, inputs: LayerInputs, graph: Any, spec: LayerSpec, wants_attention: bool) -> _Result:
        """The layer operator's output."""
        if wants_attention:
            return layer(inputs, graph, spec, attend=with_weights)
        return layer(inputs, graph, spec), None

    def _attend_by_parts(self, value: Tensor, graph: Graph | None, wants_attention: bool) -> _Result:
        """Sum `value [..., N, D]`, calling this head's methods and submodules as pyGAT calls them."""
        raise NotImplementedError

    def _settings(self) -> _Settings:
        # As in pyGAT, the slope in force is the submodule's, and `alpha` only records its first value.
        return _Settings(self.leakyrelu.negative_slope, self._rate(), self.concat)

    def _is_fusable(self) -> bool:
        return self.W.shape[1] > 0 and is_untouched(self.leakyrelu, nn.LeakyReLU) and self._has_stock_parts()

    @classmethod
    def _graph(cls, adj: Any, x: Tensor, is_fused: bool) -> Graph | None:
        """With `is_fused`, the graph may be one that only `_attend` can take."""
        count = x.shape[-2]
        is_matrix = isinstance(adj, Tensor) and adj.layout == torch.strided and adj.dim() <= 2
        if is_matrix and adj.shape != (count, count):
            adj = cls._squared(adj, count)
        if is_fused and cls._fills_empty_rows:
            adj = parts.filled_by_kernels(adj, x)
        return adjacency_graph(adj, count, count, positive=cls._positive_edges)

    def _attend(
        self, x: Tensor, graph: Graph | None, weight: Tensor, a: Tensor, wants_attention: bool
    ) -> _Result:
        """Run heads with this one's settings, given their `W` side by side and their `a` stacked."""
        (slope, rate, has_elu), width = self._settings(), self.W.shape[1]
        att_dst, att = both_rows(a.reshape(-1, 2, width).transpose(0, 1))
        inputs = LayerInputs(x, None, weight.t(), att=att, att_dst=att_dst)
        below = self._sign * check_number(slope, "negative_slope")
        spec = LayerSpec(
            ADDITIVE.name, att.shape[0], width, False, False, below, rate, slope_above=self._sign
        )
        out, attention = self._sum(inputs, graph, spec, wants_attention)
        return F.elu(out) if has_elu else out, attention

    def _attend_alone(self, name: str, x: Tensor, adj: Any, wants_attention: bool) -> Any:
        weight = self.W
        check_input(x, name, weight.t())
        is_fused = self._is_fusable()
        graph = self._graph(adj, x, is_fused)
        if is_fused:
            out, attention = self._attend(x, graph, weight, self.a, wants_attention)
        else:
            parts.check_whole(graph)
            out, attention = self._attend_by_parts(project(x, weight.t()), graph, wants_attention)
            out = F.elu(out) if self.concat else out
        return (out, attention) if wants_attention else out


class GraphAttentionLayer(_Head):
    """pyGAT's dense layer: node `i` attends to `j` where `adj[i, j] > 0`. `concat` means "apply ELU".

    A row of `adj` with no edge attends equally to all nodes, as it does in the original. With dropout, each
    such row costs time in proportion to the number of nodes.
    """

    _positive_edges, _fills_empty_rows, _sign = True, True, 1.0
    _squared = staticmethod(parts.broadcast)

    def __init__(
        self, in_features: int, out_features: int, dropout: float, alpha: float, concat: bool = True
    ) -> None:
        super().__init__(in_features, out_features, alpha, concat)
        self.dropout = check_rate(parts.number(dropout), "dropout")
        self.a = nn.Parameter(torch.empty(2 * self.out_features, 1))
        nn.init.xavier_uniform_(self.W, gain=_GAIN)
        nn.init.xavier_uniform_(self.a, gain=_GAIN)
        self.leakyrelu = nn.LeakyReLU(self.alpha)

    def forward(self, h: Tensor, adj: Any, return_attention: bool = False) -> Any:
        """Map `h [N, in_features]` to `[N, out_features]`."""
        if not is_exporting_onnx():
            return self._attend_alone("h", h, adj, return_attention)
        # ONNX has none of our operators, so it gets the N×N form.
        value = h @ self.W
        scores = self._prepare_attentional_mechanism_input(value)
        scores = scores.masked_fill(adj <= 0, torch.finfo(scores.dtype).min)
        attention = F.dropout(scores.softmax(-1), self.dropout, self.training)
        out = F.elu(attention @ value) if self.concat else attention @ value
        return (out, attention.unsqueeze(-1)) if return_attention else out

    def _prepare_attentional_mechanism_input(self, Wh: Tensor) -> Tensor:
        """The scores `[..., N, N]`. They are built only if this method or `leakyrelu` has been changed."""
        width = self.out_features
        return self.leakyrelu(Wh @ self.a[:width] + (Wh @ self.a[width:]).transpose(-1, -2))

    def _has_stock_parts(self) -> bool:
        return keeps_code(self, GraphAttentionLayer, ("_prepare_attentional_mechanism_input",))

    def _rate(self) -> float:
        return self.dropout if self.training else 0.0

    def _sum(self, inputs: LayerInputs, graph: Any, spec: LayerSpec, wants_attention: bool) -> _Result:
        if wants_attention or (graph is not None and graph.has_empty_rows):
            attend, fills = (
                partial(_filling_empty_rows, wants_attention),
                graph is not None and graph.has_empty_rows,
            )
            return layer(inputs, graph, spec, attend=attend, alters_sums=fills)
        out = layer(inputs, graph, spec)
        if spec.dropout and graph is not None:
            draw_seed(out.device)  # as `attend_to_all` does, so that later random numbers are the same
        return out, None

    def _attend_by_parts(self, value: Tensor, graph: Graph | None, wants_attention: bool) -> _Result:
        scores = self._prepare_attentional_mechanism_input(value)
        if scores.dim() > value.dim():  # An earlier pyGAT's method gives the pairs [N, N, 2D] to be scored.
            scores = self.leakyrelu((scores @ self.a).squeeze(-1))
        scores = scores.expand(*value.shape[:-1], value.shape[-2]).to(value.dtype)
        if graph is not None and not graph.is_dense:
            src, dst = graph.edge_index
            scores = scores[..., dst, src]
        inputs = Inputs(value.unsqueeze(-2), None, None, None, None, scores.unsqueeze(-1), None)
        spec = LayerSpec(ADDITIVE.name, 1, value.shape[-1], slope_below=1.0, dropout=self._rate())
        out, attention = _filling_empty_rows(wants_attention, Attention(inputs, graph, spec))
        return out.squeeze(-2), attention


def _filling_empty_rows(wants_weights: bool, attention: Attention) -> _Result:
    """The heads' sums, in which a row without edges attends equally to all nodes."""
    value, graph, rate = attention.inputs.value, attention.graph, attention.spec.dropout
    result = attention.run(attention.inputs, rate, wants_weights)
    out, weights = result if wants_weights else (result, None)
    if graph is None:
        return out, weights
    if wants_weights and graph.is_dense and graph.has_empty_rows:
        rest, equal = gat_attention(
            value, None, None, empty_rows_graph(graph), dropout=rate, return_attention=True
        )
        return out + rest, weights + equal
    return attend_to_all(out, value, graph, rate), weights


class SpecialSpmm(nn.Module):
    """The product of a COO matrix and `b`."""

    def forward(self, indices: Tensor, values: Tensor, shape: Sequence[int], b: Tensor) -> Tensor:
        return b.new_zeros(shape[0], b.shape[1]).index_add(0, indices[0], values[:, None] * b[indices[1]])


class SpGraphAttentionLayer(_Head):
    """pyGAT's sparse layer: node `i` attends to `j` where `adj[i, j] != 0`.

    It weights an edge by `exp(-LeakyReLU(z))`, with the original's minus sign, so that checkpoints keep
    their meaning. A row with no edge gives zeros, where the original fails an assertion.
    """

    _positive_edges, _fills_empty_rows, _sign = False, False, -1.0
    _squared = staticmethod(parts.resized)

    def __init__(
        self, in_features: int, out_features: int, dropout: float, alpha: float, concat: bool = True
    ) -> None:
        super().__init__(in_features, out_features, alpha, concat)
        self.a = nn.Parameter(torch.empty(1, 2 * self.out_features))
        nn.init.xavier_normal_(self.W, gain=_GAIN)
        nn.init.xavier_normal_(self.a, gain=_GAIN)
        self.dropout: Any = nn.Dropout(check_rate(parts.number(dropout), "dropout"))
        self.leakyrelu = nn.LeakyReLU(self.alpha)
        self.special_spmm = SpecialSpmm()

    def forward(self, input: Tensor, adj: Any, return_attention: bool = False) -> Any:
        """Map `input [N, in_features]` to `[N, out_features]`."""
        return self._attend_alone("input", input, adj, return_attention)

    def _rate(self) -> float:
        return self.dropout.p if self.dropout.training else 0.0

    def _has_stock_parts(self) -> bool:
        return is_untouched(self.dropout, nn.Dropout) and is_untouched(self.special_spmm, SpecialSpmm)

    def _attend_by_parts(self, value: Tensor, graph: Graph | None, wants_attention: bool) -> _Result:
        edges, rows = parts.listed_edges(graph, value), value.flatten(0, -2)
        shape, width = torch.Size([len(rows)] * 2), rows.shape[1]
        scores = (rows @ self.a[0, :width])[edges[0]] + (rows @ self.a[0, width:])[edges[1]]
        scores = -self.leakyrelu(scores)
        # Where no code of the user's sees the weights, they are kept from overflowing.
        if self._has_stock_parts():
            top = scores.new_full(shape[:1], -torch.inf).scatter_reduce(0, edges[0], scores.detach(), "amax")
            scores = scores - top[edges[0]]
        weights = scores.exp().to(rows.dtype)
        total = self.special_spmm(edges, weights, shape, rows.new_ones(len(rows), 1))
        total = total.index_put((edges[0].bincount(minlength=len(rows)) == 0,), total.new_ones(()))
        weights = self.dropout(weights)
        out = (self.special_spmm(edges, weights, shape, rows) / total).view(value.shape)
        if not wants_attention:
            return out, None
        return out, parts.as_attention(weights / total[edges[0], 0], edges, graph, value)


def _can_fuse(heads: Sequence[Any], kind: type[_Head]) -> bool:
    if is_exporting_onnx() or not all(is_untouched(head, kind) and head._is_fusable() for head in heads):
        return False
    traits = [(*head._settings(), head.W.shape) for head in heads]
    return all(other == traits[0] for other in traits[1:])


class _Model(Replicable):
    """Dropout, `nheads` heads side by side, dropout, one output head, ELU and log-softmax."""

    _kind: ClassVar[type[GraphAttentionLayer | SpGraphAttentionLayer]]

    def __init__(self, nfeat: int, nhid: int, nclass: int, dropout: float, alpha: float, nheads: int) -> None:
        super().__init__()
        nfeat, nhid, nclass = map(parts.width, (nfeat, nhid, nclass), ("nfeat", "nhid", "nclass"))
        nheads = check_size(parts.number(nheads), "nheads")
        self.dropout = check_rate(parts.number(dropout), "dropout")
        self.attentions = [self._kind(nfeat, nhid, dropout, alpha) for _ in range(nheads)]
        for index, head in enumerate(self.attentions):
            self.add_module(f"attention_{index}", head)
        self.out_att = self._kind(nhid * nheads, nclass, dropout, alpha, concat=False)

    def forward(self, x: Tensor, adj: Any, return_attention: bool = False) -> Any:
        """Map `x [N, nfeat]` to log-probabilities `[N, nclass]`, and on request each layer's attention."""
        heads, out_att = self.attentions, self.out_att
        asked = {"return_attention": True} if return_attention else {}
        if _can_fuse(heads, self._kind):
            weight = torch.cat([head.W for head in heads], 1)
            check_input(x, "x", weight.t())
            graph = self._kind._graph(adj, x, True)
            x = dropped_for(x, weight.t(), check_rate(self.dropout) if self.training else 0.0)
            a = torch.stack([head.a for head in heads])
            x, attention = heads[0]._attend(x, graph, weight, a, return_attention)
            # A hook, a foreign layer or a changed submodule needs the caller's own `adj`.
            adj = graph if is_untouched(out_att, self._kind) and out_att._is_fusable() else adj
        else:
            x = feature_dropout(x, self.dropout, self.training)
            results = [head(x, adj, **asked) for head in heads]
            if return_attention:
                x, attention = (torch.cat(tensors, -1) for tensors in zip(*results, strict=True))
            else:
                x = torch.cat(results, -1)
        result = out_att(feature_dropout(x, self.dropout, self.training), adj, **asked)
        out = F.log_softmax(F.elu(result[0] if return_attention else result), -1)
        return (out, [attention, result[1]]) if return_attention else out

    def _adjust_replica(self, replica: Any, children: dict[str, Any]) -> None:
        # A ModuleList is replicated itself.
        if isinstance(self.attentions, list | tuple | parts.ReplicaHeads):
            replica.attentions = parts.ReplicaHeads(self.attentions, children)


class GAT(_Model):
    """pyGAT's two-layer model on `GraphAttentionLayer`. Its heads share one product and one kernel call."""

    _kind = GraphAttentionLayer


class SpGAT(_Model):
    """pyGAT's two-layer model on `SpGraphAttentionLayer`. Its heads share one product and one kernel call."""

    _kind = SpGraphAttentionLayer
