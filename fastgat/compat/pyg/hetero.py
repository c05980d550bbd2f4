"""PyG's layers for graphs with several types of node: `HGTConv` and `HANConv`."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat.backends.layer import LayerInputs, LayerSpec
from fastgat.backends.plan import MIN_ELEMENTS_OF_A_RELATION
from fastgat.backends.scores import ADDITIVE
from fastgat.compat.drop_in import are_matrices, are_numbers
from fastgat.compat.pyg.edges import bare_graph, edge_count, edge_list, listed
from fastgat.compat.pyg.stock import MessagePassingDropIn, attention_dropout, needs_stock
from fastgat.compat.sizes import is_small
from fastgat.graph.joined import Place, join
from fastgat.nn.patches import is_untouched
from fastgat.nn.projection import projected, weight_alone
from fastgat.ops import dot_attention
from fastgat.ops.layer import layer as fused_layer


class HGTConv(MessagePassingDropIn, pyg.HGTConv):
    """`torch_geometric.nn.HGTConv`: `dot_attention` over one source for each relation and node."""

    _steps = (*MessagePassingDropIn._steps, "_cat", "_construct_src_node_feat")
    _functions = ("softmax", "construct_bipartite_edge_index")

    def forward(self, x_dict: dict[str, Tensor], edge_index_dict: dict[Any, Any]) -> dict[str, Tensor | None]:
        parts: list[Any] = [edge_list(edges) for edges in edge_index_dict.values()]
        if not _is_fusable(self, x_dict, edge_index_dict) or any(part is None for part in parts):
            return super().forward(x_dict, _all_listed(edge_index_dict))
        keys, queries, values = {}, {}, {}
        for kind, rows in self.kqv_lin(x_dict).items():
            keys[kind], queries[kind], values[kind] = torch.unflatten(rows, 1, (3, self.heads, -1)).unbind(1)
        key, value = _by_relation(self, keys, values, edge_index_dict)

        counts = {kind: query.shape[0] for kind, query in queries.items()}
        first_dst = dict(zip(counts, list(accumulate([0, *counts.values()]))[:-1], strict=True))
        places, first_src = [], 0
        for src, _, dst in edge_index_dict:
            places.append(Place(first_src, counts[src], first_dst[dst], counts[dst]))
            first_src = first_src + counts[src]
        query = torch.cat(list(queries.values())).to(key.dtype)
        out = dot_attention(query, key, value.to(key.dtype), join(parts, places, first_src, query.shape[0]))

        rows_of = zip(counts, out.flatten(1).split(list(counts.values())), strict=True)
        results = self.out_lin({kind: F.gelu(rows) for kind, rows in rows_of if kind in self.dst_node_types})
        return {
            kind: _with_skip(self, kind, results[kind], x_dict[kind]) for kind in counts if kind in results
        }


def _by_relation(layer: Any, keys: Any, values: Any, edges: dict[Any, Any]) -> tuple[Tensor, Tensor]:
    """Each relation's keys, times its prior `p_rel`, and its values, one relation after another."""
    priors = [layer.p_rel["__".join(relation)].view(-1, 1) for relation in edges]
    numbers = [layer.edge_types_map[relation] for relation in edges]
    key_weight, value_weight = (weight_alone(lin, pyg.HeteroLinear) for lin in (layer.k_rel, layer.v_rel))
    # If the relations come in another order than the layer's, PyG gives some rows another relation's weights.
    # Its own method then runs, so that the results are the same.
    is_reordered = any(numbers[k] > numbers[k + 1] for k in range(len(numbers) - 1))
    if key_weight is None or value_weight is None or is_reordered:
        key, value, _ = layer._construct_src_node_feat(keys, values, edges)
        parts = key.split([keys[src].shape[0] for src, _, _ in edges])
        return torch.cat([part * prior for part, prior in zip(parts, priors, strict=True)]), value

    def transformed(rows: Any, weight: Tensor, factors: Any) -> Tensor:
        matrices = torch.unflatten(weight, 0, (layer.heads, -1)).unbind(1)
        products = []
        for (src, _, _), number, factor in zip(edges, numbers, factors, strict=True):
            matrix = matrices[number] if factor is None else matrices[number] * factor.unsqueeze(-1)
            products.append(torch.bmm(rows[src].transpose(0, 1), matrix).transpose(0, 1))
        return torch.cat(products)

    return transformed(keys, key_weight, priors), transformed(values, value_weight, [None] * len(priors))


def _with_skip(layer: Any, kind: str, out: Tensor, x: Tensor) -> Tensor:
    if out.shape[-1] != x.shape[-1]:
        return out
    gate = layer.skip[kind].sigmoid()
    return torch.lerp(x, out, gate) if x.dtype == out.dtype == gate.dtype else gate * out + (1 - gate) * x


class HANConv(MessagePassingDropIn, pyg.HANConv):
    """`torch_geometric.nn.HANConv`: a GAT layer for each relation, whose edges may also be a `Graph`."""

    _faster_stock = "on small graphs on the CPU"
    _functions = ("softmax", "group")

    def forward(
        self,
        x_dict: dict[str, Tensor],
        edge_index_dict: dict[Any, Any],
        return_semantic_attention_weights: bool = False,
    ) -> Any:
        counts = [edge_count(edges) for edges in edge_index_dict.values()]
        least, x = MIN_ELEMENTS_OF_A_RELATION * len(counts), [*x_dict.values(), None][0]
        if is_small(sum(counts) * self.out_channels, least, x):
            return self._forward_small(
                x_dict, _all_listed(edge_index_dict), return_semantic_attention_weights
            )
        graphs: list[Any] = [None]
        if _is_fusable(self, x_dict, edge_index_dict) and are_numbers(self.negative_slope):
            graphs = [bare_graph(edges, x_dict[r[0]], x_dict[r[2]]) for r, edges in edge_index_dict.items()]
        if any(graph is None for graph in graphs):
            return super().forward(x_dict, _all_listed(edge_index_dict), return_semantic_attention_weights)

        shape = (self.heads, self.out_channels // self.heads)
        spec = LayerSpec(
            ADDITIVE.name, *shape, False, False, self.negative_slope, attention_dropout(self), 0.0, True
        )
        values = {kind: projected(self.proj[kind], pyg.Linear, x) for kind, x in x_dict.items()}
        received: dict[str, list[Tensor]] = {kind: [] for kind in x_dict}
        for relation, graph in zip(edge_index_dict, graphs, strict=True):
            name, (src, _, dst) = "__".join(relation), relation
            query = None if src == dst else values[dst]
            vectors = {"att": self.lin_src[name], "att_dst": self.lin_dst[name]}
            inputs = LayerInputs(None, None, value_rows=values[src], query_rows=query, **vectors)
            received[dst].append(fused_layer(inputs, graph, spec, values[dst].shape[0]).relu())

        # `group` takes a softmax over a node type's relations, which is 1 if it has one, and can be skipped.
        # Some type must still call it, or its parameters would get no gradient.
        may_skip = not return_semantic_attention_weights and is_untouched(self.k_lin, torch.nn.Linear)
        may_skip = may_skip and any(len(outs) > 1 for outs in received.values())
        grouped = {
            kind: (outs[0], None)
            if may_skip and len(outs) == 1
            else self._stock_module.group(outs, self.q, self.k_lin)
            for kind, outs in received.items()
        }
        outputs = {kind: out for kind, (out, _) in grouped.items()}
        if return_semantic_attention_weights:
            return outputs, {kind: weights for kind, (_, weights) in grouped.items()}
        return outputs


def _is_fusable(layer: Any, x_dict: Any, edges: Any) -> bool:
    if needs_stock(layer) or not edges or not are_matrices(*x_dict.values()):
        return False
    return all(isinstance(r, tuple) and len(r) == 3 and r[0] in x_dict and r[2] in x_dict for r in edges)


def _all_listed(edges: dict[Any, Any]) -> dict[Any, Any]:
    return {relation: listed(given) for relation, given in edges.items()}
