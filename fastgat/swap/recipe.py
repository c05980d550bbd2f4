"""The family of layers that can be fused, and the data that picks one of them.

value = dropout(x) W + value_bias                                   [..., N, H, D]
z_ij  = att[0] · value_i + att[1] · value_j + score_bias
out_i = activation(merge over heads(Σ_j dropout(softmax_j(act(z_ij))) value_j) + bias)
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.compat.pygat import attend_to_all
from fastgat.graph import Graph
from fastgat.nn.projection import score_matrix
from fastgat.ops import feature_dropout, two_slope_attention
from fastgat.swap.reach import Path, follow

ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "none": lambda x, _: x,
    "elu": lambda x, alpha: F.elu(x, alpha),
    "relu": lambda x, _: F.relu(x),
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "gelu": lambda x, _: F.gelu(x),
    "silu": lambda x, _: F.silu(x),
    "tanh": lambda x, _: x.tanh(),
    "sigmoid": lambda x, _: x.sigmoid(),
}


def _join(layer: object, paths: tuple[Path, ...]) -> Tensor:
    parts = [follow(layer, path).reshape(-1) for path in paths]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Projection(NamedTuple):
    """From features to values `[..., N, H, D]`."""

    weights: tuple[Path, ...]  # one for all heads, or one for each
    axis: int  # the axis of a weight that meets the features
    features: int
    heads: int
    width: int
    heads_last: bool  # the columns are D groups of H
    biases: tuple[Path, ...]

    def __call__(self, layer: object, x: Tensor) -> Tensor:
        parts = [follow(layer, p).movedim(self.axis, -1).reshape(-1, self.features) for p in self.weights]
        # The gradient of a narrow weight takes a much slower BLAS path if its features are not adjacent.
        weight = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        value = F.linear(x, weight, _join(layer, self.biases) if self.biases else None)
        if self.heads_last:
            return value.unflatten(-1, (self.width, self.heads)).transpose(-1, -2)
        return value.unflatten(-1, (self.heads, self.width))


class Scoring(NamedTuple):
    """From values to the scores `[..., N, H]` of sources and of targets."""

    vectors: tuple[Path, ...]
    shape: tuple[int, ...]  # of the vectors laid end to end
    order: tuple[int, ...]  # permutes that shape to [2, H or 1, D]
    source_first: bool
    biases: tuple[Path, ...]
    bias_shape: tuple[int, ...]  # [sides, H or 1, sides]
    slopes: tuple[float, float]  # above and below zero

    def __call__(self, layer: object, value: Tensor) -> tuple[Tensor, Tensor]:
        att = _join(layer, self.vectors).view(self.shape).permute(self.order).expand(2, *value.shape[-2:])
        first, second = F.linear(value.flatten(-2), score_matrix(att)).chunk(2, -1)
        src, dst = (first, second) if self.source_first else (second, first)
        if self.biases:
            dst = dst + _join(layer, self.biases).view(self.bias_shape).sum((0, 2)).to(dst.dtype)
        return src, dst


class Ending(NamedTuple):
    """From the heads' sums `[..., N, H, D]` to the output."""

    merge: str  # "concat", "interleave", "mean" or "sum"
    biases: tuple[Path, ...]
    activation: tuple[str, float]
    steps: tuple[str, ...]  # "merge", "bias" and "activation", in the layer's order

    def __call__(self, layer: object, out: Tensor) -> Tensor:
        merged = False
        for step in self.steps:
            if step == "activation":
                out = ACTIVATIONS[self.activation[0]](out, self.activation[1])
            elif step == "bias":
                bias = _join(layer, self.biases)
                out = out + (bias if merged else bias.view(out.shape[-2:]))
            elif self.merge in ("mean", "sum"):
                out, merged = out.mean(-2) if self.merge == "mean" else out.sum(-2), True
            else:
                out, merged = (out if self.merge == "concat" else out.mT).flatten(-2), True
        return out


class Rates(NamedTuple):
    """Dropout on the layer's input, and on its attention weights."""

    features: float = 0.0
    attention: float = 0.0


class Recipe(NamedTuple):
    projection: Projection
    scoring: Scoring
    ending: Ending

    def fused(self, layer: object, x: Tensor, graph: Graph, uniform: bool, rates: Rates) -> Tensor:
        """With `uniform`, a row without edges attends equally to all nodes, and otherwise to none."""
        value = self.projection(layer, feature_dropout(x, rates.features))
        src, dst = self.scoring(layer, value)
        out = two_slope_attention(value, src, dst, graph, slopes=self.scoring.slopes, dropout=rates.attention)
        return self.ending(layer, attend_to_all(out, value, graph, rates.attention) if uniform else out)

    def weights(self, layer: object, value: Tensor, edges: Tensor, uniform: bool) -> Tensor:
        """The attention `[..., N, N, H]` in plain PyTorch, for the boolean `edges [..., N, N]`."""
        src, dst = self.scoring(layer, value)
        z = dst.unsqueeze(-2) + src.unsqueeze(-3)
        above, below = self.scoring.slopes
        edges = edges.unsqueeze(-1)
        weights = torch.where(edges, torch.where(z > 0, z * above, z * below), -1e300).softmax(-2)
        return weights if uniform else weights * edges

    def mix(self, layer: object, weights: Tensor, value: Tensor) -> Tensor:
        return self.ending(layer, (weights.unsqueeze(-1) * value.unsqueeze(-4)).sum(-3))
