"""The formulas on DGL's fused functions, with all that belongs to a node computed once for the node."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.contenders.dgl import import_dgl
from fastgat.bench.formulas import CHANNELS, HEADS, WIDTH


def on_dgl(
    name: str, src: Tensor, dst: Tensor, count: int, inputs: dict[str, Tensor]
) -> Callable[[], Tensor]:
    dgl = import_dgl()
    graph, ops = dgl.graph((src, dst), num_nodes=count), dgl.ops

    def san(q: Tensor, k: Tensor, v: Tensor, e: Tensor, w: Tensor) -> Any:
        score = (ops.u_mul_v(graph, k, q) * (e @ w).view(-1, HEADS, WIDTH)).sum(-1, keepdim=True) / WIDTH**0.5
        return ops.u_mul_e_sum(graph, v, ops.edge_softmax(graph, score.clamp(-5, 5)))

    def gated_gcn(a: Tensor, b: Tensor, v: Tensor, e: Tensor) -> Any:
        gate = torch.sigmoid(ops.u_add_v(graph, b, a) + e)
        return ops.u_mul_e_sum(graph, v, gate) / (ops.copy_e_sum(graph, gate) + 1e-6)

    def res_gated(k: Tensor, q: Tensor, v: Tensor) -> Any:
        return ops.u_mul_e_sum(graph, v, torch.sigmoid(ops.u_add_v(graph, q, k)))

    def point_transformer(q: Tensor, k: Tensor, v: Tensor, pos: Tensor, w: Tensor) -> Any:
        shift = pos @ w
        weights = ops.edge_softmax(graph, ops.v_sub_u(graph, q + shift, k + shift))
        # The target's shift can leave the sum: every node has a loop, so its weights add up to 1.
        return ops.u_mul_e_sum(graph, v - shift, weights) + shift

    def gine(x: Tensor, e: Tensor) -> Any:
        return ops.copy_e_sum(graph, ops.u_add_e(graph, x, e).relu())

    def mlp_score(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor) -> Any:
        hidden = ops.u_add_v(graph, F.linear(x, w1[:, CHANNELS:]), F.linear(x, w1[:, :CHANNELS], b1)).tanh()
        return ops.u_mul_e_sum(graph, x, ops.edge_softmax(graph, F.linear(hidden, w2)))

    formula = locals()[name]
    return lambda: formula(**inputs)
