"""Dense attention as PyTorch alone can write it, with all samples and heads in one tensor."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Contender
from fastgat.bench.scores import NEGATIVE_SLOPE


def _weights(
    e: Tensor,
    mask: Tensor | None,
    dropout: float,
    edge_bias: Tensor | None = None,
    edge_weight: Tensor | None = None,
) -> Tensor:
    e = e if edge_bias is None else e + edge_bias.permute(2, 0, 1)
    e = e if mask is None else e.where(mask.unsqueeze(1), -torch.inf)
    a = F.dropout(e.softmax(-1), dropout)
    return a if edge_weight is None else a * edge_weight.permute(2, 0, 1)


def _sum(a: Tensor, value: Tensor) -> Tensor:
    return (a @ value.transpose(1, 2)).transpose(1, 2)


def _activated(src: Tensor, dst: Tensor) -> Tensor:
    return F.leaky_relu_(_by_head(dst).unsqueeze(3) + _by_head(src).unsqueeze(2), NEGATIVE_SLOPE)


def _gat(
    compiled: bool,
    dropout: float,
    value: Tensor,
    src: Tensor,
    dst: Tensor,
    mask: Tensor | None,
    **terms: Tensor,
) -> Tensor:
    return _sum(_weights(_activated(src, dst), mask, dropout, **terms), value)


def _gatv2(
    compiled: bool,
    dropout: float,
    src: Tensor,
    dst: Tensor,
    att: Tensor,
    mask: Tensor | None,
    **terms: Tensor,
) -> Tensor:
    z = _activated(src, dst)
    # Each gets its faster form: the compiler fuses a sum of products, and eager code has matrix products.
    if compiled:
        e = (z * att[:, None, None]).sum(-1)
    else:
        e = (z.flatten(2, 3) @ att.unsqueeze(-1)).view(z.shape[:-1])
    return _sum(_weights(e, mask, dropout, **terms), src)


def _dot(
    compiled: bool,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **terms: Tensor,
) -> Tensor:
    # The eager peer is torch's fused attention and the compiled one the N×N form, so both are in the race.
    if not (compiled or terms):
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        allowed = None if mask is None else mask.unsqueeze(1)
        return F.scaled_dot_product_attention(q, k, v, allowed, dropout).transpose(1, 2)
    query = _by_head(query) * query.shape[-1] ** -0.5
    e = query @ _by_head(key).mT
    if not terms:
        return _sum(_weights(e, mask, dropout), value)
    # The matrix is applied at the nodes, which spares a tensor of D channels for each pair.
    attr, matrix = terms["edge_attr"], terms["edge_matrix"].view(*value.shape[-2:], -1)
    a = _weights(e + torch.einsum("bhif,ijf->bhij", query @ matrix, attr), mask, dropout)
    return _sum(a, value) + (torch.einsum("bhij,ijf->bhif", a, attr) @ matrix.mT).transpose(1, 2)


class _Score(NamedTuple):
    attend: Callable[..., Tensor]
    has_pair_channels: bool = False  # whether it makes a tensor of D channels for each pair


_SCORES = {"gat": _Score(_gat), "gatv2": _Score(_gatv2, has_pair_channels=True), "dot": _Score(_dot)}


class Plain(Contender):
    """The N×N form of a score, or the N×N×C form of GATv2, eager or under `torch.compile`."""

    role = "peer"
    workloads = ("dense",)

    def __init__(self, *, compiled: bool) -> None:
        self.compiled = compiled
        self.name = "plain-compiled" if compiled else "plain"

    def footprint(self, case: Case) -> int:
        wide = _SCORES[case.score].has_pair_channels * (2 if self.compiled else 3) * case.dim
        per_pair = wide + 5 + 2 * bool(case.dropout) + 2 * case.edge_terms
        return per_pair * case.batch * case.heads * case.num_nodes**2 * case.torch_dtype.itemsize

    def dense_operator(self, case: Case) -> Callable[..., Tensor]:
        attend = _SCORES[case.score].attend
        attend = compile_for(attend, case) if self.compiled else attend
        return functools.partial(attend, self.compiled, case.dropout)


def _by_head(tensor: Tensor) -> Tensor:
    """[B, H, N, ...] and contiguous, since the N×N tensors take their layout from it."""
    return tensor.transpose(1, 2).contiguous()


def compile_for(function: Callable[..., Tensor], case: Case) -> Callable[..., Tensor]:
    _reset_compiler(case.path, case.pairs, case.heads, case.dim, case.score)
    return torch.compile(function, fullgraph=True, dynamic=False)


@functools.lru_cache(maxsize=1)
def _reset_compiler(*cell: Any) -> None:
    """Once for each cell, which keeps a long run under torch's limit on recompilations.

    A second reset within a cell would discard the compiled code of a contender that is yet to be timed.
    """
    torch.compiler.reset()
