"""DGL as a contender."""

import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import IN_FEATURES, NEGATIVE_SLOPE, Case
from fastgat.bench.contenders.base import Contender, Layer, Skipped, edge_bytes, import_peer, load_weights
from fastgat.bench.edges import add_loops

_PARAMETERS = {
    "gat": {"src": "fc.weight", "att_src": "attn_l", "att_dst": "attn_r"},
    "gatv2": {"src": "fc_src.weight", "dst": "fc_dst.weight", "att": "attn"},
}


class DGL(Contender):
    name = "dgl"
    role = "peer"
    workloads = ("operator", "forward", "layer", "cold")

    def __init__(self, module: str = "dgl.nn") -> None:
        self.module = module

    def footprint(self, case: Case) -> int:
        return edge_bytes(case, messages=4 if case.score == "gatv2" else 0, scores=8)

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        dgl = import_dgl()
        fn = dgl.function
        graph = _graph(dgl, edge_index, case.num_nodes)
        graph.create_formats_()

        # DGL's layers have no method for their attention alone, so this makes the calls that they make.
        def attend(
            value: Tensor, *rest: Tensor, edge_bias: Tensor | None = None, edge_weight: Tensor | None = None
        ) -> Tensor:
            at_src, at_dst = (s.unsqueeze(-1) for s in rest) if case.score == "gat" else (value, rest[0])
            with graph.local_scope():
                graph.srcdata.update({"value": value, "at_src": at_src})
                graph.dstdata.update({"at_dst": at_dst})
                graph.apply_edges(fn.u_add_v("at_src", "at_dst", "z"))
                score = F.leaky_relu(graph.edata.pop("z"), NEGATIVE_SLOPE)
                if case.score == "gatv2":
                    score = (score * rest[1]).sum(dim=-1).unsqueeze(-1)
                if edge_bias is not None:
                    score = score + edge_bias.unsqueeze(-1)
                weight = F.dropout(dgl.ops.edge_softmax(graph, score), case.dropout)
                graph.edata["a"] = weight if edge_weight is None else weight * edge_weight.unsqueeze(-1)
                graph.update_all(fn.u_mul_e("value", "a", "message"), fn.sum("message", "out"))
                return graph.dstdata["out"]

        return attend

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        dgl = import_dgl()
        if case.edge_terms:
            raise Skipped("DGL's GATConv and GATv2Conv take no edge features")
        layers = import_peer(self.module)
        conv = (layers.GATConv if case.score == "gat" else layers.GATv2Conv)(
            IN_FEATURES,
            case.dim,
            case.heads,
            attn_drop=case.dropout,
            negative_slope=NEGATIVE_SLOPE,
            allow_zero_in_degree=True,  # Every node has a loop, so spare DGL the check.
        )
        return Layer(
            lambda x, graph: conv(graph, x).flatten(1),
            load_weights(conv, case, weights, _PARAMETERS[case.score]),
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
