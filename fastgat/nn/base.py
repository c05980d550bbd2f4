"""All that the attention layers share: their options, and their call of the layer operator."""

import math
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from fastgat.backends.layer import ABSENT, LayerInputs, LayerSpec
from fastgat.nn.checks import check_edge_features, check_input, check_size
from fastgat.nn.sides import targets_are_sources
from fastgat.nn.submodules import member
from fastgat.ops.checks import check_number, check_rate
from fastgat.ops.layer import layer
from fastgat.ops.layer_steps import EdgeTerms, with_weights


def new_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def glorot(parameter: Tensor | None, fan_out: int) -> None:
    if parameter is not None:
        bound = math.sqrt(6 / (parameter.shape[-1] + fan_out))
        nn.init.uniform_(parameter, -bound, bound)


class AttentionLayer(nn.Module):
    """The base of the attention layers. A subclass says how an edge is scored."""

    _score: ClassVar[str]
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
        loops = (
            targets_are_sources(x_src, x_dst, graph) if self.self_loops == "auto" else bool(self.self_loops)
        )
        matrix = None
        if edge_attr is not None:
            if (matrix := self.weight_edge) is None:
                raise ValueError("edge_attr was given, but the layer was built without edge_dim")
            check_edge_features(edge_attr, matrix)
        skip: Any = ABSENT
        if self.residual:
            weight = self.weight_residual
            skip = (None, None, x_dst) if weight is None else (weight, None, None)
        is_pair = x_dst is not x_src
        projections, vectors = self._score_parameters(is_pair, edge_attr is not None)
        inputs = LayerInputs(
            *(x_src, x_dst if is_pair else None, member(self, "weight"), None, None, *projections, *skip),
            *(*vectors, edge_attr, matrix, None, member(self, "bias")),
        )
        rates = (self.dropout, self.value_dropout) if self.training else (0.0, 0.0)
        width, averages = self.out_features, not self.concat
        spec = LayerSpec(
            self._score, self.heads, width, loops, averages, self.negative_slope, *rates, False, self._scale()
        )
        terms = None if edge_bias is None else EdgeTerms(edge_bias)
        return layer(inputs, graph, spec, terms=terms, attend=with_weights if return_attention else None)

    def extra_repr(self) -> str:
        defaults = AttentionLayer.__init__.__kwdefaults__ or {}
        settings = {**vars(self), "bias": self.bias is not None}
        changed = [f"{name}={settings[name]}" for name in defaults if settings[name] != defaults[name]]
        return ", ".join([f"{self.in_features}, {self.out_features}, heads={self.heads}", *changed])

    def _sides(self, x: Any) -> tuple[Tensor, Tensor]:
        """Check the features, and return those of the sources and of the targets."""
        weight = member(self, "weight")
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

    def _add_score_parameters(self, in_dst: int) -> None:
        raise NotImplementedError

    def _reset_score_parameters(self) -> None:
        raise NotImplementedError

    def _score_parameters(self, is_pair: bool, has_edges: bool) -> tuple[Any, Any]:
        """For `LayerInputs`: the keys' and the queries' (weight, bias, rows), then att, att_dst, att_edge."""
        raise NotImplementedError

    def _scale(self) -> float:
        return 1.0
