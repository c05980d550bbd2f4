"""Published attentions and messages that the three tuned scores do not cover, as messages for `propagate`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.graph import Graph
from fastgat.ops.propagate import edge_softmax, edge_sum, propagate

CHANNELS, HEADS, EDGE_FEATURES = 64, 4, 16
WIDTH = CHANNELS // HEADS


def san(q_i: Tensor, k_j: Tensor, v_j: Tensor, e_ij: Tensor, w: Tensor) -> Tensor:
    score = (q_i * k_j * (e_ij @ w).view(-1, HEADS, WIDTH)).sum(-1, keepdim=True) / WIDTH**0.5
    return edge_softmax(score.clamp(-5, 5)) * v_j


def gated_gcn(a_i: Tensor, b_j: Tensor, v_j: Tensor, e_ij: Tensor) -> Tensor:
    gate = torch.sigmoid(a_i + b_j + e_ij)
    return gate / (edge_sum(gate) + 1e-6) * v_j


def res_gated(k_i: Tensor, q_j: Tensor, v_j: Tensor) -> Tensor:
    return torch.sigmoid(k_i + q_j) * v_j


def point_transformer(
    q_i: Tensor, k_j: Tensor, v_j: Tensor, pos_i: Tensor, pos_j: Tensor, w: Tensor
) -> Tensor:
    delta = (pos_i - pos_j) @ w
    return edge_softmax(q_i - k_j + delta) * (v_j + delta)


def gine(x_j: Tensor, e_ij: Tensor) -> Tensor:
    return (x_j + e_ij).relu()


def mlp_score(x_i: Tensor, x_j: Tensor, w1: Tensor, b1: Tensor, w2: Tensor) -> Tensor:
    hidden = torch.tanh(F.linear(torch.cat([x_i, x_j], -1), w1, b1))
    return edge_softmax(F.linear(hidden, w2)) * x_j


def gat(a_i: Tensor, b_j: Tensor, v_j: Tensor) -> Tensor:
    return edge_softmax(F.leaky_relu(a_i + b_j, 0.2)).unsqueeze(-1) * v_j


def gatv2(q_i: Tensor, v_j: Tensor, att: Tensor) -> Tensor:
    return edge_softmax((F.leaky_relu(q_i + v_j, 0.2) * att).sum(-1, keepdim=True)) * v_j


def dot(q_i: Tensor, k_j: Tensor, v_j: Tensor) -> Tensor:
    return edge_softmax((q_i * k_j).sum(-1, keepdim=True) / 8**0.5) * v_j


class Formula(NamedTuple):
    """A message, the shapes of a row of its tensors of nodes and of edges, and those of its shared ones."""

    message: Callable[..., Tensor]
    nodes: dict[str, tuple[int, ...]]
    edges: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    shared: dict[str, tuple[int, ...]] = {}  # noqa: RUF012

    def inputs(self, num_nodes: int, num_edges: int, **options: Any) -> dict[str, Tensor]:
        """Random ones that need gradients. A shared one is scaled as a layer's weights are."""
        rows = [(self.nodes, num_nodes), (self.edges, num_edges)]
        found = {
            name: torch.randn(count, *tail, **options) for own, count in rows for name, tail in own.items()
        }
        found |= {
            name: torch.randn(shape, **options) / math.sqrt(max(shape)) for name, shape in self.shared.items()
        }
        return {name: tensor.requires_grad_() for name, tensor in found.items()}

    def call(
        self,
        graph: Graph | None,
        count: int,
        generator: torch.Generator,
        device: torch.device,
        dtype: torch.dtype,
    ) -> tuple[Callable[..., Tensor], dict[str, Tensor]]:
        """`propagate` on a graph of `count` nodes, and its keyword arguments."""
        inputs = self.inputs(count, count**2 if graph is None else graph.num_edges, generator=generator)
        moved = {name: tensor.detach().to(device, dtype) for name, tensor in inputs.items()}
        return functools.partial(propagate, self.message, graph and graph.to(device)), moved


_ROW, _BY_HEAD = (CHANNELS,), (HEADS, WIDTH)
FORMULAS = {
    "san": Formula(
        san, dict.fromkeys("qkv", _BY_HEAD), {"e": (EDGE_FEATURES,)}, {"w": (EDGE_FEATURES, CHANNELS)}
    ),
    "gated_gcn": Formula(gated_gcn, dict.fromkeys("abv", _ROW), {"e": _ROW}),
    "res_gated": Formula(res_gated, dict.fromkeys("kqv", _ROW)),
    "point_transformer": Formula(
        point_transformer, {**dict.fromkeys("qkv", _ROW), "pos": (3,)}, {}, {"w": (3, CHANNELS)}
    ),
    "gine": Formula(gine, {"x": _ROW}, {"e": _ROW}),
    "mlp_score": Formula(
        mlp_score, {"x": _ROW}, {}, {"w1": (CHANNELS, 2 * CHANNELS), "b1": _ROW, "w2": (1, CHANNELS)}
    ),
}
# These have tuned kernels, against which the general engine is timed.
TUNED = {
    "gat": Formula(gat, {"a": (8,), "b": (8,), "v": (8, 8)}),
    "gatv2": Formula(gatv2, dict.fromkeys("qv", (8, 8)), {}, {"att": (8, 8)}),
    "dot": Formula(dot, dict.fromkeys("qkv", (8, 8))),
}
