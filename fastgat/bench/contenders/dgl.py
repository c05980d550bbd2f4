"""DGL as a contender."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.bench.case import IN_FEATURES, Case
from fastgat.bench.contenders.base import Contender, Layer, Skipped, edge_bytes, import_peer, load_weights
from fastgat.bench.edges import add_loops
from fastgat.bench.scores import NEGATIVE_SLOPE


# DGL's layers have no method for their attention alone, so the operators make the calls that they make.
def _gat(
    ops: Any, graph: Any, dropout: float, value: Tensor, src: Tensor, dst: Tensor, **terms: Tensor
) -> Tensor:
    score = F.leaky_relu(ops.u_add_v(graph, src.unsqueeze(-1), dst.unsqueeze(-1)), NEGATIVE_SLOPE)
    return ops.u_mul_e_sum(graph, value, _weights(ops, graph, dropout, score, **terms))


def _gatv2(
    ops: Any, graph: Any, dropout: float, src: Tensor, dst: Tensor, att: Tensor, **terms: Tensor
) -> Tensor:
    score = (F.leaky_relu(ops.u_add_v(graph, src, dst), NEGATIVE_SLOPE) * att).sum(dim=-1, keepdim=True)
    return ops.u_mul_e_sum(graph, src, _weights(ops, graph, dropout, score, **terms))


def _dot(
    ops: Any, graph: Any, dropout: float, query: Tensor, key: Tensor, value: Tensor, **terms: Tensor
) -> Tensor:
    query = query * query.shape[-1] ** -0.5
    score = ops.u_dot_v(graph, key, query)
    if not terms:
        return ops.u_mul_e_sum(graph, value, _weights(ops, graph, dropout, score))
    edge = F.linear(terms["edge_attr"], terms["edge_matrix"]).view(-1, *value.shape[1:])
    weights = _weights(ops, graph, dropout, score + ops.e_dot_v(graph, edge, query))
    return ops.u_mul_e_sum(graph, value, weights) + ops.copy_e_sum(graph, edge * weights)


def _weights(
    ops: Any,
    graph: Any,
    dropout: float,
    score: Tensor,
    edge_bias: Tensor | None = None,
    edge_weight: Tensor | None = None,
) -> Tensor:
    score = score if edge_bias is None else score + edge_bias.unsqueeze(-1)
    weights = F.dropout(ops.edge_softmax(graph, score), dropout)
    return weights if edge_weight is None else weights * edge_weight.unsqueeze(-1)


class _Score(NamedTuple):
    operator: Callable[..., Tensor]
    messages: tuple[int, int]  # the E×H×D tensors at the peak, without and with edge terms
    layer: str | None
    parameters: Mapping[str, str]


_SCORES = {
    "gat": _Score(_gat, (0, 0), "GATConv", {"src": "fc.weight", "att_src": "attn_l", "att_dst": "attn_r"}),
    "gatv2": _Score(
        _gatv2, (4, 4), "GATv2Conv", {"src": "fc_src.weight", "dst": "fc_dst.weight", "att": "attn"}
    ),
    # DotGatConv has one projection for queries, keys and values, so we put three before its operator.
    "dot": _Score(_dot, (0, 5), None, {"dst": "0.weight", "key": "1.weight", "src": "2.weight"}),
}


class DGL(Contender):
    name = "dgl"
    role = "peer"
    workloads = ("operator", "forward", "layer", "cold")

    def __init__(self, module: str = "dgl.nn") -> None:
        self.module = module

    def footprint(self, case: Case) -> int:
        return edge_bytes(case, messages=_SCORES[case.score].messages[case.edge_terms], scores=8)

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        dgl = import_dgl()
        graph = _graph(dgl, edge_index, case.num_nodes)
        graph.create_formats_()
        return partial(_SCORES[case.score].operator, dgl.ops, graph, case.dropout)

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        dgl, score = import_dgl(), _SCORES[case.score]
        if case.edge_terms:
            raise Skipped("DGL's layers for this score take no edge features")
        shape = (case.heads, case.dim)
        if score.layer:
            module = getattr(import_peer(self.module), score.layer)(
                IN_FEATURES,
                case.dim,
                case.heads,
                attn_drop=case.dropout,
                negative_slope=NEGATIVE_SLOPE,
                allow_zero_in_degree=True,  # Every node has a loop, so spare DGL the check.
            )
        else:
            module = nn.ModuleList(nn.Linear(IN_FEATURES, case.heads * case.dim) for _ in score.parameters)

        def call(x: Tensor, graph: Any) -> Tensor:
            if score.layer:
                return module(graph, x).flatten(1)
            inputs = (linear(x).view(-1, *shape) for linear in module)
            return score.operator(dgl.ops, graph, case.dropout, *inputs).flatten(1)

        return Layer(
            call,
            load_weights(module, case, weights, score.parameters),
            lambda edge_index, edge_attr: (
                _graph(dgl, add_loops(edge_index, case.num_nodes), case.num_nodes),
            ),
        )


def _graph(dgl: Any, edge_index: Tensor, num_nodes: int) -> Any:
    src, dst = edge_index
    # 32-bit ids spare a GPU memory traffic. DGL's CPU kernels gain nothing from them.
    return dgl.graph((src, dst), num_nodes=num_nodes, idtype=torch.int64 if src.is_cpu else torch.int32)


def import_dgl() -> Any:
    """DGL under any version of torch, for benchmarks and tests. Raises `Skipped` if it is not installed."""
    if "dgl" not in sys.modules:
        # Without this DGL prints a notice and writes a file in the home directory.
        os.environ.setdefault("DGLBACKEND", "pytorch")
        # GraphBolt, DGL's data loader, loads only under the torch versions that it was built for.
        sys.modules["dgl.graphbolt"] = ModuleType("dgl.graphbolt")
        try:
            import_peer("dgl.nn")
        finally:
            del sys.modules["dgl.graphbolt"]
    import_peer("dgl.nn")
    dgl = sys.modules["dgl"]
    dgl.utils.set_num_threads(torch.get_num_threads())
    return dgl
