"""Dense attention as PyTorch alone can write it, with all samples and heads in one tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import NEGATIVE_SLOPE, Case
from fastgat.bench.contenders.base import Contender


class Plain(Contender):
    """The N×N form of GAT and the N×N×C form of GATv2, eager or under `torch.compile`."""

    role = "peer"
    workloads = ("dense",)

    def __init__(self, *, compiled: bool) -> None:
        self.compiled = compiled
        self.name = "plain-compiled" if compiled else "plain"

    def footprint(self, case: Case) -> int:
        wide = 0 if case.score == "gat" else (2 if self.compiled else 3) * case.dim
        per_pair = wide + 5 + 2 * bool(case.dropout) + 2 * case.edge_terms
        return per_pair * case.batch * case.heads * case.num_nodes**2 * case.torch_dtype.itemsize

    def dense_operator(self, case: Case) -> Callable[..., Tensor]:
        def aggregate(
            e: Tensor,
            value: Tensor,
            mask: Tensor | None,
            edge_bias: Tensor | None = None,
            edge_weight: Tensor | None = None,
        ) -> Tensor:
            e = e if edge_bias is None else e + edge_bias.permute(2, 0, 1)
            e = e if mask is None else e.where(mask.unsqueeze(1), -torch.inf)
            a = F.dropout(e.softmax(-1), case.dropout)
            a = a if edge_weight is None else a * edge_weight.permute(2, 0, 1)
            return (a @ value.transpose(1, 2)).transpose(1, 2)

        def gat(value: Tensor, src: Tensor, dst: Tensor, mask: Tensor | None, **terms: Tensor) -> Tensor:
            z = _by_head(dst).unsqueeze(3) + _by_head(src).unsqueeze(2)
            return aggregate(F.leaky_relu_(z, NEGATIVE_SLOPE), value, mask, **terms)

        def gatv2(src: Tensor, dst: Tensor, att: Tensor, mask: Tensor | None, **terms: Tensor) -> Tensor:
            z = F.leaky_relu_(_by_head(dst).unsqueeze(3) + _by_head(src).unsqueeze(2), NEGATIVE_SLOPE)
            # The compiler can fuse a sum of products, but not a matrix product, which suits eager code.
            if self.compiled:
                return aggregate((z * att[:, None, None]).sum(-1), src, mask, **terms)
            return aggregate((z.flatten(2, 3) @ att.unsqueeze(-1)).view(z.shape[:-1]), src, mask, **terms)

        attend: Callable[..., Tensor] = gat if case.score == "gat" else gatv2
        return compile_for(attend, case) if self.compiled else attend


def _by_head(tensor: Tensor) -> Tensor:
    """[B, H, N, ...] and contiguous, since the N×N tensors take their layout from it."""
    return tensor.transpose(1, 2).contiguous()


def compile_for(function: Callable[..., Tensor], case: Case) -> Callable[..., Tensor]:
    _reset_compiler(case.path, case.pairs, case.heads, case.dim, case.score)
    return torch.compile(function, fullgraph=True, dynamic=False)


@functools.lru_cache(maxsize=1)
def _reset_compiler(*cell: Any) -> None:
    """Once for each cell: often enough for the limit on recompilations, and never under a rival's feet."""
    torch.compiler.reset()
