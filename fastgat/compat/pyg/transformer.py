"""PyG's `TransformerConv` and `AGNNConv` on the layer operator."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat.backends.layer import ABSENT, LayerInputs, LayerSpec
from fastgat.backends.scores import DOT
from fastgat.compat.drop_in import are_matrices
from fastgat.compat.pyg.edges import bare_edges, edge_count, listed
from fastgat.compat.pyg.stock import MessagePassingDropIn, attention_dropout, needs_stock, sides
from fastgat.compat.weights import with_undropped_weights
from fastgat.nn.projection import projected, projection, weight_alone
from fastgat.nn.submodules import member
from fastgat.ops.layer import layer
from fastgat.ops.layer_steps import EdgeTerms


class TransformerConv(MessagePassingDropIn, pyg.TransformerConv):
    """`torch_geometric.nn.TransformerConv`, fused. `edge_index` may also be a `Graph`."""

    _functions = ("softmax",)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        (x_src, x_dst), lin_edge, wants_weights = (
            sides(x),
            member(self, "lin_edge"),
            isinstance(return_attention_weights, bool),
        )
        is_fusable = not needs_stock(self) and are_matrices(x_src, x_dst)
        edges = bare_edges(edge_index, x_src, x_dst) if is_fusable else None
        # Without `lin_edge`, the stock layer adds `edge_attr` to the values as it is.
        if edges is None or not (edge_attr is None if lin_edge is None else _has_rows(edge_attr, edges[0])):
            return super().forward(x, listed(edge_index), edge_attr, return_attention_weights)

        query = projection(member(self, "lin_query"), pyg.Linear, x_dst)
        key, value = (
            projection(member(self, "lin_key"), pyg.Linear, x_src),
            projection(member(self, "lin_value"), pyg.Linear, x_src),
        )
        matrix = terms = gate = None
        if lin_edge is not None and (matrix := weight_alone(lin_edge, pyg.Linear)) is None:
            terms, edge_attr = EdgeTerms(rows=lin_edge(edge_attr).flatten(1)), None
        lin_beta = member(self, "lin_beta") if self.root_weight else None
        calls_gate = lin_beta is not None and (gate := weight_alone(lin_beta, pyg.Linear)) is None
        skip = (
            projection(member(self, "lin_skip"), pyg.Linear, x_dst)
            if self.root_weight and not calls_gate
            else ABSENT
        )
        inputs = LayerInputs(
            *(x_src, None if x_dst is x_src else x_dst, *value, *key, *query, *skip),
            *(None, None, None, edge_attr, matrix, gate),
        )
        width, rate = self.out_channels, attention_dropout(self)
        spec = LayerSpec(
            DOT.name, self.heads, width, False, not self.concat, 1.0, rate, scale=(width or 1) ** -0.5
        )
        attend = with_undropped_weights if wants_weights else None
        result = layer(inputs, edges[0], spec, terms=terms, attend=attend, name="edge_index")
        out = result[0] if wants_weights else result
        if calls_gate:
            root = projected(member(self, "lin_skip"), pyg.Linear, x_dst)
            share = self.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
            out = share * root + (1 - share) * out
        return (out, (listed(edge_index), result[1])) if wants_weights else out


def _has_rows(attr: Any, edges: Any) -> bool:
    """Whether `attr` is a row of floats for each edge. The stock layer takes more, or refuses it."""
    return are_matrices(attr) and attr.shape[0] == edge_count(edges)


class AGNNConv(MessagePassingDropIn, pyg.AGNNConv):
    """`torch_geometric.nn.AGNNConv`, fused. `edge_index` may also be a `Graph`."""

    _functions = ("softmax", "add_self_loops", "remove_self_loops")

    def forward(self, x: Tensor, edge_index: Any) -> Tensor:
        is_fusable = not needs_stock(self) and are_matrices(x) and self.beta.shape in ((), (1,))
        edges = bare_edges(edge_index, x, x, loops=self.add_self_loops) if is_fusable else None
        if edges is None:
            return super().forward(x, listed(edge_index))
        query = self.beta * (key := F.normalize(x, dim=-1))
        value, key = x.to(query.dtype), key.to(query.dtype)
        inputs = LayerInputs(None, None, value_rows=value, key_rows=key, query_rows=query)
        return layer(
            inputs, edges[0], LayerSpec(DOT.name, 1, x.shape[1], self.add_self_loops), name="edge_index"
        )
