"""PyG's `TransformerConv` and `AGNNConv` on `dot_attention`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat.compat.drop_in import are_matrices, is_small
from fastgat.compat.parts import heads_of, projected, weight_alone
from fastgat.compat.pyg.edges import bare_graph, edge_count, listed
from fastgat.compat.pyg.stock import MessagePassingDropIn, attention_dropout, needs_stock, sides
from fastgat.compat.weights import with_undropped_weights
from fastgat.graph import Graph
from fastgat.ops import dot_attention

# Below this many elements of E×H×C, projecting edge features on the nodes takes longer than on the edges.
_MIN_EDGE_ELEMENTS = 1 << 17


class TransformerConv(MessagePassingDropIn, pyg.TransformerConv):
    """`torch_geometric.nn.TransformerConv`, fused. `edge_index` may also be a `Graph`."""

    _functions = ("softmax",)

    @property
    def _faster_stock(self) -> str | None:  # type: ignore[override]
        return None if self.lin_edge is None else "on small graphs, and on those with few edges for each node"

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        (x_src, x_dst), shape = sides(x), (self.heads, self.out_channels)
        if not torch.compiler.is_compiling() and are_matrices(edge_attr, x_dst) and self.lin_edge is not None:
            # We make a row of features for each target and head, and PyG a row of channels for each edge.
            ours = max(x_dst.shape[0] * self.heads * edge_attr.shape[1], _MIN_EDGE_ELEMENTS)  # type: ignore[union-attr]
            if is_small(edge_count(edge_index) * self.heads * self.out_channels, ours):
                return self._forward_small(x, edge_index, edge_attr, return_attention_weights)
        is_fusable = not needs_stock(self) and are_matrices(x_src, x_dst)
        graph = bare_graph(edge_index, x_src, x_dst) if is_fusable else None
        features = None if graph is None else _edge_features(self, edge_attr, graph)
        if graph is None or features is None:
            return super().forward(x, listed(edge_index), edge_attr, return_attention_weights)

        query = heads_of(self.lin_query, pyg.Linear, x_dst, shape)
        key, value = (
            heads_of(self.lin_key, pyg.Linear, x_src, shape),
            heads_of(self.lin_value, pyg.Linear, x_src, shape),
        )
        operator, rate = partial(dot_attention, query, key, graph=graph, **features), attention_dropout(self)
        if not isinstance(return_attention_weights, bool):
            return _with_root(self, operator(value=value, dropout=rate), x_dst)
        total = partial(_sum_with_features, features) if features else None
        out, weights = with_undropped_weights(operator, value, graph, rate, total)
        return _with_root(self, out, x_dst), (listed(edge_index), weights)


def _edge_features(layer: Any, attr: Any, graph: Graph) -> dict[str, Any] | None:
    """The operator's arguments, or None unless `lin_edge` is one bare product of a row for each edge."""
    if layer.lin_edge is None:
        return {} if attr is None else None  # the stock layer adds `attr` to the values as it is
    weight = weight_alone(layer.lin_edge, pyg.Linear)
    if weight is None or not are_matrices(attr) or attr.shape != (graph.num_edges, weight.shape[1]):
        return None
    matrix = torch.unflatten(weight, 0, (layer.heads, layer.out_channels))
    return {"edge_attr": attr, "edge_key": matrix, "edge_value": matrix}


def _sum_with_features(features: dict[str, Any], weights: Tensor, value: Tensor, graph: Graph) -> Tensor:
    """Without channels all scores are equal, and `edge_weight` undoes their softmax."""
    degree = graph.in_degree[graph.edge_index[1]].unsqueeze(-1)
    query = value.new_zeros((graph.num_dst, value.shape[1], 0))
    factors = weights.to(torch.promote_types(weights.dtype, torch.float32)) * degree
    options: dict[str, Any] = {**features, "edge_key": None, "edge_weight": factors}
    return dot_attention(query, value.detach()[..., :0], value, graph, **options)


def _with_root(layer: Any, out: Tensor, x_dst: Tensor) -> Tensor:
    """Join the heads, and add or gate in the targets' own features."""
    out = out.flatten(-2) if layer.concat else out.mean(-2)
    if not layer.root_weight:
        return out
    root = projected(layer.lin_skip, pyg.Linear, x_dst)
    if layer.lin_beta is None:
        return out + root
    gate = layer.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
    return gate * root + (1 - gate) * out


class AGNNConv(MessagePassingDropIn, pyg.AGNNConv):
    """`torch_geometric.nn.AGNNConv`, fused. `edge_index` may also be a `Graph`."""

    _functions = ("softmax", "add_self_loops", "remove_self_loops")

    def forward(self, x: Tensor, edge_index: Any) -> Tensor:
        is_fusable = not needs_stock(self) and are_matrices(x) and self.beta.shape in ((), (1,))
        graph = bare_graph(edge_index, x, x, loops=self.add_self_loops) if is_fusable else None
        if graph is None:
            return super().forward(x, listed(edge_index))
        query = self.beta * (key := F.normalize(x, dim=-1))
        query, key, value = (t.to(query.dtype).unsqueeze(-2) for t in (query, key, x))
        return dot_attention(query, key, value, graph, scale=1.0).squeeze(-2)
