"""PyTorch Geometric as a contender, eager or under `torch.compile`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import EDGE_DIM, IN_FEATURES, LAYER_WORKLOADS, NEGATIVE_SLOPE, Case
from fastgat.bench.contenders.base import Contender, Layer, edge_bytes, import_peer, load_weights

_PARAMETERS = {
    "gat": {
        "src": "lin.weight",
        "att_src": "att_src",
        "att_dst": "att_dst",
        "edge": "lin_edge.weight",
        "att_edge": "att_edge",
    },
    "gatv2": {"src": "lin_l.weight", "dst": "lin_r.weight", "att": "att", "edge": "lin_edge.weight"},
}


class PyG(Contender):
    role = "peer"

    def __init__(self, *, compiled: bool, module: str = "torch_geometric.nn") -> None:
        self.compiled, self.module = compiled, module
        # Code compiled for exact sizes cannot follow batches, whose sizes vary, and in `projected`
        # the scores would be left uncompiled.
        self.workloads = (
            "operator",
            "forward",
            "layer",
            "cold",
            *(() if compiled else ("batches", "projected")),
        )
        self.name = "pyg-compiled" if compiled else "pyg"

    def footprint(self, case: Case) -> int:
        eager = (4 if case.score == "gat" else 6) + (case.edge_terms and case.workload in LAYER_WORKLOADS)
        messages = eager / 2 if self.compiled or case.workload == "forward" else eager
        return edge_bytes(case, messages=messages + (case.workload == "forward"), scores=8)

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        conv = self._conv(case)
        softmax = import_peer("torch_geometric.utils").softmax
        src, dst = edge_index
        num_nodes = case.num_nodes

        # The two calls that GATConv and GATv2Conv make between their projections and their bias.
        def gat(value: Tensor, score_src: Tensor, score_dst: Tensor) -> Tensor:
            alpha = conv.edge_updater(edge_index, alpha=(score_src, score_dst), edge_attr=None, size=None)
            return conv.propagate(edge_index, x=(value, value), alpha=alpha, size=None)

        def gatv2(x_src: Tensor, x_dst: Tensor) -> Tensor:
            alpha = conv.edge_updater(edge_index, x=(x_src, x_dst), edge_attr=None)
            return conv.propagate(edge_index, x=(x_src, x_dst), alpha=alpha)

        # PyG's layers take no bias or weight for an edge, so this spells out their steps around the two.
        def with_edge_terms(value: Tensor, *rest: Tensor, edge_bias: Tensor, edge_weight: Tensor) -> Tensor:
            at_src, at_dst = rest if case.score == "gat" else (value, rest[0])
            score = F.leaky_relu(at_src.index_select(0, src) + at_dst.index_select(0, dst), NEGATIVE_SLOPE)
            if case.score == "gatv2":
                score = (score * rest[1]).sum(dim=-1)
            alpha = F.dropout(softmax(score + edge_bias, dst, None, num_nodes), case.dropout) * edge_weight
            return conv.propagate(edge_index, x=(value, value), alpha=alpha)

        if case.edge_terms:
            return self._finish(with_edge_terms)
        if case.score == "gat":
            return self._finish(gat)

        # GATv2Conv reads its attention vector from the module, so the workload's tensor goes there.
        del conv.att
        attend = self._finish(gatv2)

        def with_att(x_src: Tensor, x_dst: Tensor, att: Tensor) -> Tensor:
            conv.att = att
            return attend(x_src, x_dst)

        return with_att

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        conv = self._conv(case)
        parameters = load_weights(conv, case, weights, _PARAMETERS[case.score])
        utils = import_peer("torch_geometric.utils")

        def prepare(edge_index: Tensor, edge_attr: Tensor | None) -> tuple[Tensor, Tensor | None]:
            if conv.add_self_loops:
                return edge_index, edge_attr
            edges = utils.remove_self_loops(edge_index, edge_attr)
            return utils.add_self_loops(*edges, fill_value=conv.fill_value, num_nodes=case.num_nodes)

        return Layer(self._finish(conv), parameters, prepare)

    def _conv(self, case: Case) -> Any:
        import_peer("torch_geometric")
        layers = import_peer(self.module)
        return (layers.GATConv if case.score == "gat" else layers.GATv2Conv)(
            IN_FEATURES,
            case.dim,
            case.heads,
            negative_slope=NEGATIVE_SLOPE,
            dropout=case.dropout,
            # Removing loops gives a tensor of unknown size, which would break the compiled graph.
            add_self_loops=not self.compiled,
            edge_dim=EDGE_DIM if case.edge_terms else None,
        )

    def _finish(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if not self.compiled:
            return function
        # Each case gets code for its exact sizes, and the reset keeps a long run under the limit on
        # recompilations. With fullgraph, a fall back to eager code is an error and not a slow peer.
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)
