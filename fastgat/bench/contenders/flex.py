"""FlexAttention as a contender, on dense masks and on a graph's adjacency matrix."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Contender, import_peer, require_simple_graph
from fastgat.bench.contenders.plain import compile_for
from fastgat.bench.edges import adjacency
from fastgat.bench.scores import NEGATIVE_SLOPE

_MODULE = "torch.nn.attention.flex_attention"
_MIN_WIDTH = 16  # of a factor in Triton's matrix product
# The adjacency matrix, and what `create_block_mask` holds while it counts each block's edges in int64.
_BYTES_FOR_A_PAIR = 12


def _gat(value: Tensor, src: Tensor, dst: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
    # [dst, 1] · [1, src] = dst + src. Tensors read in `score_mod` would get their gradients by atomics.
    ones = torch.ones_like(src)
    return torch.stack([dst, ones], -1), torch.stack([ones, src], -1), value, 1.0


def _dot(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
    return query, key, value, query.shape[-1] ** -0.5


# For each score that is a function of a dot product: its query, key, value and scale, and that function.
_SCORES = {
    "gat": (_gat, lambda product: F.leaky_relu(product, NEGATIVE_SLOPE)),
    "dot": (_dot, lambda product: product),
}


class Flex(Contender):
    name = "flex"
    role = "plain"
    workloads = ("operator", "dense")

    def refusal(self, case: Case) -> str | None:
        if case.score not in _SCORES or case.edge_terms or case.dropout:
            return "it runs GAT and the dot product, without dropout or edge terms"
        if torch.device(case.device).type != "cuda":
            return "FlexAttention has a backward pass only on a GPU"
        return None

    def footprint(self, case: Case) -> int:
        return 0 if case.pairs else _BYTES_FOR_A_PAIR * case.num_nodes**2

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        require_simple_graph(case)
        nodes = case.num_nodes
        adj = adjacency(edge_index, nodes, torch.bool)
        blocks = import_peer(_MODULE).create_block_mask(
            lambda b, h, i, j: adj[i, j], None, None, nodes, nodes, device=case.device
        )
        attend = compile_for(_attention(case.score), case)
        return lambda *tensors: attend(*(t.unsqueeze(0) for t in tensors), None, blocks=blocks).squeeze(0)

    def dense_operator(self, case: Case) -> Callable[..., Tensor]:
        # A random mask has no empty block, so a BlockMask would add its building and save nothing.
        return compile_for(_attention(case.score), case)


def _attention(score: str) -> Callable[..., Tensor]:
    flex_attention = import_peer(_MODULE).flex_attention
    factors, activate = _SCORES[score]

    def attend(
        first: Tensor, second: Tensor, third: Tensor, mask: Tensor | None, blocks: Any = None
    ) -> Tensor:
        def score_mod(product: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            e = activate(product)
            return e if mask is None else torch.where(mask[b, i, j], e, -torch.inf)

        query, key, value, scale = factors(first, second, third)
        out = flex_attention(_padded(query), _padded(key), _padded(value), score_mod, blocks, scale=scale)
        return out[..., : value.shape[-1]].transpose(1, 2)

    return attend


def _padded(tensor: Tensor) -> Tensor:
    """[B, N, H, C] as [B, H, N, C], with zeros up to the least width."""
    return F.pad(tensor.transpose(1, 2), (0, max(_MIN_WIDTH - tensor.shape[-1], 0)))
