"""All that the attention layers share: their options, their inputs and what follows the operator."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastgat.graph import Graph, as_graph
from fastgat.graph.edge_order import check_edge_order
from fastgat.nn.checks import check_input, check_size
from fastgat.nn.edges import check_edge_rows, means_on_loops, zeros_on_loops
from fastgat.nn.projection import project
from fastgat.nn.sides import targets_are_sources
from fastgat.ops import feature_dropout
from fastgat.ops.checks import check_number, check_rate


def new_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def glorot(parameter: Tensor | None, fan_out: int) -> None:
    if parameter is not None:
        bound = math.sqrt(6 / (parameter.shape[-1] + fan_out))
        nn.init.uniform_(parameter, -bound, bound)


class AttentionLayer(nn.Module):
    """A subclass says how an edge is scored."""

    weight_dst: nn.Parameter | None

    def __init__(
        self,
        in_features: int | tuple[int, int],
        out_features: int,
        heads: int = 1,
        *,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        self_loops: bool | Literal["auto"] = "auto",
        edge_dim: int | None = None,
        bias: bool = True,
        residual: bool = False,
        value_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        sides = in_features if isinstance(in_features, (tuple, list)) else (in_features, in_features)
        if len(sides) != 2:
            raise ValueError(f"in_features must be an integer or a (source, target) pair, got {in_features}")
        in_src, in_dst = (check_size(size, "in_features") for size in sides)
        self.in_features = (in_src, in_dst) if sides is in_features else in_src
        self.out_features = check_size(out_features, "out_features")
        self.heads = check_size(heads, "heads")
        self.concat = concat
        self.negative_slope = check_number(negative_slope, "negative_slope")
        self.dropout = check_rate(dropout, "dropout")
        self.value_dropout = check_rate(value_dropout, "value_dropout")
        if isinstance(self_loops, str) and self_loops != "auto":
            raise ValueError(f"self_loops must be True, False or 'auto', got {self_loops!r}")
        self.self_loops = self_loops
        self.edge_dim = None if edge_dim is None else check_size(edge_dim, "edge_dim")
        self.residual = residual

        projected = self.heads * self.out_features
        width = projected if concat else self.out_features
        self.weight = new_parameter(projected, in_src)
        self.weight_edge = None if self.edge_dim is None else new_parameter(projected, self.edge_dim)
        self.weight_residual = new_parameter(width, in_dst) if residual and in_dst != width else None
        self.bias = new_parameter(width) if bias else None
        self._add_score_parameters(in_dst)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each head's weights and attention vectors Glorot uniform, and zero the biases."""
        for weight in (self.weight, self.weight_dst, self.weight_edge):
            glorot(weight, self.out_features)
        if self.weight_residual is not None:
            nn.init.xavier_uniform_(self.weight_residual)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        self._reset_score_parameters()

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        graph: Any,
        *,
        edge_attr: Tensor | None = None,
        edge_bias: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Attend from every target to its sources.

        Args:
            x: `[..., N, in_features]`, or a pair `(x_src, x_dst)`. A matrix may be sparse (COO or CSR).
            graph: a `Graph`, an integer `edge_index`, a bool or float adjacency, or None for all pairs.
            edge_attr: `[..., E, edge_dim]`, one row for each edge of `graph` as given.
            edge_bias: `[..., E, heads or 1]`, added to the scores just before the softmax.
            return_attention: also return the weights `[..., E, heads]`, added self-loops last.

        With a dense adjacency or no graph, `N_dst, N_src` stands in place of `E`.

        Returns:
            `[..., N_dst, heads · out_features]`, or `[..., N_dst, out_features]` without `concat`.
        """
        x_src, x_dst = self._sides(x)
        num_src, num_dst = x_src.shape[-2], x_dst.shape[-2]
        loops = (
            targets_are_sources(x_src, x_dst, graph) if self.self_loops == "auto" else bool(self.self_loops)
        )
        given, graph = graph, as_graph(graph, num_src, num_dst, self_loops=loops)

        if edge_attr is not None or edge_bias is not None:
            dense = graph is None or graph.is_dense
            looped = loops and not dense and graph is not given
            rows = (num_dst, num_src) if dense else (graph.num_given_edges if looped else graph.num_edges,)
            if edge_attr is not None:
                if self.weight_edge is None:
                    raise ValueError("edge_attr was given, but the layer was built without edge_dim")
                check_edge_rows(edge_attr, "edge_attr", rows, x_src.device)
                check_edge_order(graph, edge_attr, "edge_attr", -2)
                check_input(edge_attr, "edge_attr", self.weight_edge)
                edge_attr = self._narrow_edges(edge_attr, self.weight_edge)
                edge_attr = means_on_loops(edge_attr, graph) if looped else edge_attr
            if edge_bias is not None:
                check_edge_rows(edge_bias, "edge_bias", rows, x_src.device)
                check_edge_order(graph, edge_bias, "edge_bias", -2)
                edge_bias = zeros_on_loops(edge_bias, graph) if looped else edge_bias

        result = self._attend(
            x_src,
            x_dst,
            graph,
            edge_attr,
            dropout=self.dropout if self.training else 0.0,
            edge_bias=edge_bias,
            return_attention=return_attention,
        )
        if return_attention:
            return self._combine(result[0], x_dst), result[1]
        return self._combine(result, x_dst)

    def extra_repr(self) -> str:
        defaults = AttentionLayer.__init__.__kwdefaults__ or {}
        settings = {**vars(self), "bias": self.bias is not None}
        changed = [f"{name}={settings[name]}" for name in defaults if settings[name] != defaults[name]]
        return ", ".join([f"{self.in_features}, {self.out_features}, heads={self.heads}", *changed])

    def _sides(self, x: Any) -> tuple[Tensor, Tensor]:
        """Check the features, and return those of the sources and of the targets."""
        weight = self.weight
        if not isinstance(x, (tuple, list)):
            check_input(x, "x", weight)
            if isinstance(self.in_features, tuple) and self.in_features[0] != self.in_features[1]:
                raise ValueError(f"x must be a pair (x_src, x_dst), as in_features is {self.in_features}")
            return x, x
        if len(x) != 2:
            raise ValueError(f"x must be a tensor or a pair (x_src, x_dst), got {len(x)} items")
        x_src, x_dst = x
        check_input(x_src, "x_src", weight)
        check_input(x_dst, "x_dst", weight if self.weight_dst is None else self.weight_dst)
        if x_src.shape[:-2] != x_dst.shape[:-2]:
            raise ValueError(
                "x_src and x_dst must have the same leading dimensions, "
                f"got {list(x_src.shape)} and {list(x_dst.shape)}"
            )
        return x_src, x_dst

    def _drop_values(self, value: Tensor) -> Tensor:
        return feature_dropout(value, self.value_dropout, self.training) if self.value_dropout else value

    def _combine(self, out: Tensor, x_dst: Tensor) -> Tensor:
        """Join the heads, then add the residual and the bias in the heads' dtype, as autocast expects."""
        out = out.flatten(-2) if self.concat or self.heads == 1 else out.mean(-2)
        if self.residual:
            skip = x_dst if self.weight_residual is None else project(x_dst, self.weight_residual)
            out = out + (skip if skip.layout == torch.strided else skip.to_dense()).to(out.dtype)
        bias = self.bias
        return out if bias is None else out + bias.to(out.dtype)

    def _add_score_parameters(self, in_dst: int) -> None:
        raise NotImplementedError

    def _reset_score_parameters(self) -> None:
        raise NotImplementedError

    def _narrow_edges(self, edge_attr: Tensor, weight: Tensor) -> Tensor:
        """The linear map of `edge_attr`, if any, that is cheaper before loops are added than after."""
        return edge_attr

    def _attend(
        self, x_src: Tensor, x_dst: Tensor, graph: Graph | None, edges: Tensor | None, **options: Any
    ) -> Any:
        """Project, and call the operator with `options`. `edges` is what `_narrow_edges` made."""
        raise NotImplementedError
