"""Dense attention as PyTorch alone can write it, with all samples and heads in one tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import NEGATIVE_SLOPE, Case
from fastgat.bench.contenders.base import Contender, Skipped, import_peer

_FLEX_MIN_WIDTH = 16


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
        return _compile(attend, case) if self.compiled else attend


class Flex(Contender):
    """FlexAttention, with zeros for queries and keys and GAT's score as its `score_mod`."""

    name = "flex"
    role = "plain"
    workloads = ("dense",)

    def dense_operator(self, case: Case) -> Callable[..., Tensor]:
        if case.score != "gat" or case.edge_terms or case.dropout:
            raise Skipped("it runs GAT without dropout or edge terms")
        if torch.device(case.device).type != "cuda":
            raise Skipped("FlexAttention has a backward pass only on a GPU")
        return _compile(flex_gat(), case)


def flex_gat() -> Callable[..., Tensor]:
    flex_attention = import_peer("torch.nn.attention.flex_attention").flex_attention

    def attend(value: Tensor, src: Tensor, dst: Tensor, mask: Tensor | None) -> Tensor:
        # A random mask has no empty block, so a BlockMask would add its building and save nothing.
        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            e = F.leaky_relu(score + dst[b, i, h] + src[b, j, h], NEGATIVE_SLOPE)
            return e if mask is None else torch.where(mask[b, i, j], e, -torch.inf)

        width = value.shape[-1]
        value = F.pad(value.transpose(1, 2), (0, max(_FLEX_MIN_WIDTH - width, 0)))
        zeros = value.new_zeros((*value.shape[:-1], _FLEX_MIN_WIDTH))
        return flex_attention(zeros, zeros, value, score_mod)[..., :width].transpose(1, 2)

    return attend


def _by_head(tensor: Tensor) -> Tensor:
    """[B, H, N, ...] and contiguous, since the N×N tensors take their layout from it."""
    return tensor.transpose(1, 2).contiguous()


def _compile(function: Callable[..., Tensor], case: Case) -> Callable[..., Tensor]:
    _reset_compiler(case.pairs, case.heads, case.dim, case.score)
    return torch.compile(function, fullgraph=True, dynamic=False)


@functools.lru_cache(maxsize=1)
def _reset_compiler(*cell: Any) -> None:
    """Once for each cell: often enough for the limit on recompilations, and never under a rival's feet."""
    torch.compiler.reset()
