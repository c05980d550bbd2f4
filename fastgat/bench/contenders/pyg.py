"""PyTorch Geometric as a contender, eager or under `torch.compile`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.bench.case import IN_FEATURES, LAYER_WORKLOADS, STEPS, Case
from fastgat.bench.contenders.base import Contender, Layer, edge_bytes, import_peer, load_weights
from fastgat.bench.scores import NEGATIVE_SLOPE


# PyG has no operators. These make the calls that each layer makes between its projections and its bias.
def _gat(conv: Any, edge_index: Tensor, value: Tensor, src: Tensor, dst: Tensor, **terms: Tensor) -> Tensor:
    if terms:
        alpha = _with_edge_terms(conv, edge_index, _activated(edge_index, src, dst), len(value), **terms)
    else:
        alpha = conv.edge_updater(edge_index, alpha=(src, dst), edge_attr=None, size=None)
    return conv.propagate(edge_index, x=(value, value), alpha=alpha, size=None)


def _gatv2(conv: Any, edge_index: Tensor, src: Tensor, dst: Tensor, att: Tensor, **terms: Tensor) -> Tensor:
    if terms:
        score = (_activated(edge_index, src, dst) * att).sum(dim=-1)
        alpha = _with_edge_terms(conv, edge_index, score, len(dst), **terms)
    else:
        conv.att = att
        alpha = conv.edge_updater(edge_index, x=(src, dst), edge_attr=None)
    return conv.propagate(edge_index, x=(src, dst), alpha=alpha)


def _dot(conv: Any, edge_index: Tensor, query: Tensor, key: Tensor, value: Tensor, **terms: Tensor) -> Tensor:
    if terms:
        conv.lin_edge.weight = terms["edge_matrix"]
    out = conv.propagate(edge_index, query=query, key=key, value=value, edge_attr=terms.get("edge_attr"))
    conv._alpha = None  # The message function leaves its weights there, and the layer drops them.
    return out


def _activated(edge_index: Tensor, src: Tensor, dst: Tensor) -> Tensor:
    return F.leaky_relu(
        src.index_select(0, edge_index[0]) + dst.index_select(0, edge_index[1]), NEGATIVE_SLOPE
    )


def _with_edge_terms(
    conv: Any, edge_index: Tensor, score: Tensor, nodes: int, edge_bias: Tensor, edge_weight: Tensor
) -> Tensor:
    """PyG's layers take no bias or weight for an edge, so this spells out their steps around the two."""
    from torch_geometric.utils import softmax

    return F.dropout(softmax(score + edge_bias, edge_index[1], None, nodes), conv.dropout) * edge_weight


def _with_loops(conv: Any, edge_index: Tensor, edge_attr: Tensor | None, nodes: int) -> tuple[Tensor, Any]:
    """The edges for a layer, with a loop at each node unless it adds them itself."""
    if getattr(conv, "add_self_loops", False):
        return edge_index, edge_attr
    utils = import_peer("torch_geometric.utils")
    edges = utils.remove_self_loops(edge_index, edge_attr)
    return utils.add_self_loops(*edges, fill_value="mean", num_nodes=nodes)


class _Score(NamedTuple):
    layer: str
    options: Mapping[str, Any]
    adds_loops: bool  # whether the layer can add them itself
    parameters: Mapping[str, str]
    operator: Callable[..., Tensor]
    messages: int  # the E×H×D tensors at the peak of an eager step


_SLOPE = {"negative_slope": NEGATIVE_SLOPE}
_SCORES = {
    "gat": _Score(
        layer="GATConv",
        options=_SLOPE,
        adds_loops=True,
        parameters={"src": "lin.weight", "att_src": "att_src", "att_dst": "att_dst", "att_edge": "att_edge"},
        operator=_gat,
        messages=4,
    ),
    "gatv2": _Score(
        layer="GATv2Conv",
        options=_SLOPE,
        adds_loops=True,
        parameters={"src": "lin_l.weight", "dst": "lin_r.weight", "att": "att"},
        operator=_gatv2,
        messages=6,
    ),
    "dot": _Score(
        layer="TransformerConv",
        options={"root_weight": False},
        adds_loops=False,
        parameters={"dst": "lin_query.weight", "key": "lin_key.weight", "src": "lin_value.weight"},
        operator=_dot,
        messages=7,
    ),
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
            *STEPS,
            *(() if compiled else ("batches", "projected")),
        )
        self.name = "pyg-compiled" if compiled else "pyg"

    def footprint(self, case: Case) -> int:
        eager = _SCORES[case.score].messages + (case.edge_terms and case.workload in LAYER_WORKLOADS)
        messages = eager / 2 if self.compiled or case.workload == "forward" else eager
        if case.workload in STEPS:  # Each further layer keeps two messages. Molecules are small.
            return 0 if case.workload == "molecules" else edge_bytes(case, messages=messages + 4, scores=24)
        return edge_bytes(case, messages=messages + (case.workload == "forward"), scores=8)

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        conv = self._conv(case)
        # The operator puts the workload's tensors where the layer reads its parameters.
        for module in conv.modules():
            for name in dict(module.named_parameters(recurse=False)):
                delattr(module, name)
        return partial(self._finish(_SCORES[case.score].operator), conv, edge_index)

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        conv = self._conv(case)
        if hasattr(conv, "lin_skip"):  # TransformerConv has this even without its root weight.
            conv.lin_skip.requires_grad_(False)
        names = {**_SCORES[case.score].parameters, "edge": "lin_edge.weight"}
        parameters = load_weights(conv, case, weights, names)
        with_loops = partial(_with_loops, conv)
        if case.workload == "batches":  # Only the features tell how many nodes a batch has.
            return Layer(
                lambda x, index, attr: conv(x, *with_loops(index, attr, len(x))),
                parameters,
                lambda *edges: edges,
            )
        return Layer(self._finish(conv), parameters, partial(with_loops, nodes=case.num_nodes))

    def stock_model(
        self, case: Case, build: Callable[..., nn.Module]
    ) -> tuple[nn.Module, Callable[..., Any]]:
        model: Any = build(self._layers(case))
        if self.compiled:
            torch.compiler.reset()
            model.compile(fullgraph=True, dynamic=case.workload == "molecules")
        return model, partial(_with_loops, model.layers[0])

    def _layers(self, case: Case) -> Callable[..., Any]:
        import_peer("torch_geometric")
        score = _SCORES[case.score]
        # Removing loops gives a tensor of unknown size, which would break the compiled graph.
        loops = {"add_self_loops": not self.compiled} if score.adds_loops else {}
        layer = getattr(import_peer(self.module), score.layer)
        return partial(layer, dropout=case.dropout, **score.options, **loops)

    def _conv(self, case: Case) -> Any:
        return self._layers(case)(IN_FEATURES, case.dim, case.heads, edge_dim=case.edge_dim)

    def _finish(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if not self.compiled:
            return function
        # Each case gets code for its exact sizes, and the reset keeps a long run under the limit on
        # recompilations. With fullgraph, a fall back to eager code is an error and not a slow peer.
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)
