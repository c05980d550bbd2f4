"""Pass messages, aggregate them, update: one layer with a choice of aggregators."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat._runtime import describe
from fastgat.graph import Graph, as_graph
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.nn.attention import GraphAttention, GraphAttentionV2, GraphTransformer
from fastgat.nn.checks import check_input, check_size
from fastgat.nn.lstm import NeighborLSTM
from fastgat.nn.submodules import bare_weight
from fastgat.ops import aggregate, gat_attention
from fastgat.ops.projection import project

ATTENTIONS = {"attention": GraphAttention, "attention_v2": GraphAttentionV2, "transformer": GraphTransformer}
AGGREGATORS = ("mean", "max", "lstm", *ATTENTIONS)


class MPNNLayer(nn.Module):
    """h_i = σ(W [x_i ‖ m_i]), where m_i has `out_features` entries, and is 0 for a node without sources.

    Args:
        aggregator: how the sources j of i give m_i. No self-loops are added.
            "mean": σ(W' · mean_j x_j).
            "max": max_j σ(W' x_j + b).
            "lstm": the last state of an LSTM over the x_j, in a random order that eval mode repeats.
            "attention", "attention_v2", "transformer": one head of `GraphAttention`, `GraphAttentionV2` or
                `GraphTransformer`.
        activation: σ, or None for none.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        aggregator: str = "mean",
        activation: Callable[[Tensor], Tensor] | None = F.relu,
    ) -> None:
        super().__init__()
        if not isinstance(aggregator, str) or aggregator not in AGGREGATORS:
            raise ValueError(f"aggregator must be one of {', '.join(AGGREGATORS)}, got {aggregator!r}")
        if activation is not None and not callable(activation):
            raise TypeError(f"activation must be a function or None, got {describe(activation)}")
        self.in_features = check_size(in_features, "in_features")
        self.out_features = check_size(out_features, "out_features")
        self.aggregator = aggregator
        self.activation = nn.Identity() if activation is None else activation

        sizes = (self.in_features, self.out_features)
        # W's two halves, since x may be sparse and the joined rows would be a copy.
        self.weight = nn.Parameter(torch.empty(self.out_features, self.in_features))
        self.weight_message = nn.Parameter(torch.empty(self.out_features, self.out_features))
        self.message: Any
        if aggregator in ATTENTIONS:
            self.message = ATTENTIONS[aggregator](*sizes, self_loops=False, bias=False)
        elif aggregator == "lstm":
            self.message = NeighborLSTM(*sizes)
        else:
            self.message = nn.Linear(*sizes, bias=aggregator == "max")
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights Glorot uniform, and an LSTM's as torch does."""
        self.message.reset_parameters()
        nn.init.xavier_uniform_(self.weight)
        nn.init.xavier_uniform_(self.weight_message)
        if isinstance(self.message, nn.Linear):
            nn.init.xavier_uniform_(self.message.weight)
            if self.message.bias is not None:
                nn.init.zeros_(self.message.bias)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        graph: Any,
        *,
        edge_bias: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Return `[..., N_dst, out_features]`. The arguments are those of `GraphAttention`.

        The attention `[..., E, 1]` of "mean" is 1 / in-degree. "max" and "lstm" have none.
        """
        if isinstance(x, (tuple, list)) and len(x) != 2:
            raise ValueError(f"x must be a tensor or a pair (x_src, x_dst), got {len(x)} items")
        x_src, x_dst = x if isinstance(x, (tuple, list)) else (x, x)
        check_input(x_src, "x" if x_src is x else "x_src", self.weight)
        check_input(x_dst, "x_dst", self.weight)
        if x_src.shape[:-2] != x_dst.shape[:-2]:
            shapes = f"{list(x_src.shape)} and {list(x_dst.shape)}"
            raise ValueError(f"x_src and x_dst must have the same leading dimensions, got {shapes}")
        if self.aggregator in ATTENTIONS:
            asked = {"return_attention": True} if return_attention else {}
            result = self.message(x, graph, edge_bias=edge_bias, **asked)
            message, attention = result if return_attention else (result, None)
        elif edge_bias is not None:
            raise ValueError(f"edge_bias is added to attention scores, and {self.aggregator!r} has none")
        elif return_attention and self.aggregator != "mean":
            raise ValueError(
                f"return_attention needs a weight for each edge, and {self.aggregator!r} has none"
            )
        else:
            graph = self._graph(graph, x_src, x_dst.shape[-2])
            message = self._aggregate(x_src, graph)
            if return_attention:
                nothing = message.new_zeros(*x_src.shape[:-1], 1, 1)
                attention = gat_attention(nothing, None, None, graph, return_attention=True)[1]
        out = self.activation(project(x_dst, self.weight) + F.linear(message, self.weight_message))
        return (out, attention) if return_attention else out

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, aggregator={self.aggregator!r}"

    def _graph(self, graph: Any, x: Tensor, num_dst: int) -> Graph | None:
        if graph is None and (self.aggregator == "lstm" or num_dst != x.shape[-2]):
            return mask_graph(Mask.all_pairs(x.shape[-2], num_dst, x.device))
        return as_graph(graph, x.shape[-2], num_dst)

    def _aggregate(self, x: Tensor, graph: Graph | None) -> Tensor:
        if self.aggregator == "lstm":
            return self.message(x, graph)
        linear = self.message
        weight, is_sparse = bare_weight(linear), x.layout != torch.strided
        if self.aggregator == "max":
            if weight is None:
                messages = linear(x.to_dense() if is_sparse else x)
            else:
                messages = project(x, weight, linear.bias)
            return aggregate(self.activation(messages), graph, "max")
        # The mean commutes with a bare product, so it is taken over the narrower rows.
        if (
            weight is not None
            and linear.bias is None
            and (is_sparse or self.in_features >= self.out_features)
        ):
            return self.activation(aggregate(project(x, weight), graph))
        return self.activation(linear(aggregate(x.to_dense() if is_sparse else x, graph)))


class HopBias(nn.Module):
    """A learned `edge_bias` for each distance from 1 to `max_hops`, and each head. It starts at 0."""

    def __init__(self, max_hops: int, heads: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(check_size(max_hops, "max_hops"), check_size(heads, "heads")))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, hops: Tensor) -> Tensor:
        """`[E, heads]` for the distances `[E]` that `k_hop` returns."""
        if not isinstance(hops, Tensor) or hops.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"hops must be an integer tensor, got {describe(hops)}")
        try:
            return self.weight.index_select(0, hops.flatten() - 1).unflatten(0, hops.shape)
        except IndexError:
            found = f"{int(hops.min())} to {int(hops.max())}"
            raise ValueError(f"hops must lie between 1 and {len(self.weight)}, got {found}") from None
