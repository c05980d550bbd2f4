"""PyG's `RGATConv` on GAT's attention, over one source for each relation and node."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat.backends.interface import Inputs
from fastgat.backends.layer import LayerSpec
from fastgat.backends.plan import MIN_GATHERED_WEIGHTS
from fastgat.backends.scores import ADDITIVE
from fastgat.compat.drop_in import are_matrices, are_numbers
from fastgat.compat.pyg.edges import edge_count, edge_list, is_index, listed
from fastgat.compat.pyg.stock import MessagePassingDropIn, attention_dropout, needs_stock
from fastgat.compat.sizes import ELEMENTS_OF_A_LAUNCH, is_launch_bound, is_small
from fastgat.compat.weights import with_undropped_weights
from fastgat.graph.joined import by_relation
from fastgat.nn.projection import weight_alone
from fastgat.ops.layer_steps import Attention


class RGATConv(MessagePassingDropIn, pyg.RGATConv):
    """`torch_geometric.nn.RGATConv`, fused."""

    _functions = ("softmax",)
    _faster_stock = "on small graphs on the CPU, and on those with far fewer edges than relations × nodes"

    def _unfused_option(self) -> str | None:
        if self.mod is not None:
            return f"mod is {self.mod!r}"
        if self.attention_mode != "additive-self-attention":
            return f"attention_mode is {self.attention_mode!r}"
        return super()._unfused_option()

    def forward(
        self,
        x: Tensor,
        edge_index: Any,
        edge_type: Tensor | None = None,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: Any = None,
    ) -> Any:
        if are_matrices(x) and _is_stock_faster(self, edge_count(edge_index), x):
            return self._forward_small(
                x, listed(edge_index), edge_type, edge_attr, size, return_attention_weights
            )
        edges = edge_list(edge_index)
        if edges is None or edge_type is None or not _is_fusable(self, x, edges, edge_type, edge_attr, size):
            return super().forward(
                x, listed(edge_index), edge_type, edge_attr, size, return_attention_weights
            )
        nodes, is_within_relation = x.shape[0], self.attention_mechanism == "within-relation"
        graph = by_relation(edges, edge_type, nodes, self.num_relations, is_within_relation)
        weight = _weights(self)
        value = torch.unflatten((x @ weight).flatten(0, 1), 1, (self.heads, self.out_channels))
        score_src, score_dst = (x @ (weight @ torch.cat([self.k, self.q], 1))).flatten(0, 1).chunk(2, 1)

        # Where a target takes several relations at once, its score differs from edge to edge.
        edge_score = None if is_within_relation else score_dst.index_select(0, edge_type * nodes + edges[1])
        if edge_attr is not None:
            term = _edge_scores(self, edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr)
            edge_score = term if edge_score is None else edge_score + term
        inputs = Inputs(
            value, score_src, score_dst if is_within_relation else None, None, edge_score, None, None
        )
        settings = False, False, self.negative_slope, attention_dropout(self)
        attention = Attention(
            inputs, graph, LayerSpec(ADDITIVE.name, self.heads, self.out_channels, *settings)
        )
        if isinstance(return_attention_weights, bool):
            out, weights = with_undropped_weights(attention)
        else:
            out, weights = attention.run(inputs, attention.spec.dropout), None
        out = self.update(
            torch.unflatten(out, 0, (self.num_relations, nodes)).sum(0) if is_within_relation else out
        )
        return out if weights is None else (out, (listed(edge_index), weights))


def _is_fusable(layer: Any, x: Any, edges: Tensor, edge_type: Any, attr: Any, size: Any) -> bool:
    if needs_stock(layer) or not (
        are_matrices(x) and are_numbers(layer.negative_slope) and is_index(edge_type)
    ):
        return False
    count, nodes = edges.shape[1], x.shape[0]
    if edge_type.shape != (count,) or not (size is None or all(n in (None, nodes) for n in size)):
        return False
    return attr is None or (layer.lin_edge is not None and attr.dim() in (1, 2) and attr.shape[0] == count)


def _is_stock_faster(layer: Any, num_edges: int, x: Tensor) -> bool:
    """We project every node under every relation. The stock layer gathers a whole matrix for each edge."""
    if torch.compiler.is_compiling():
        return False
    rows, width, outputs = layer.num_relations * x.shape[0], x.shape[1], layer.heads * layer.out_channels
    if is_launch_bound(x) and rows * outputs < ELEMENTS_OF_A_LAUNCH:
        return False
    # For each output, an edge costs the stock layer about 16 + width, and a projected row costs us 8.
    return num_edges * (16 + width) < 8 * rows or is_small(
        num_edges * width * outputs, MIN_GATHERED_WEIGHTS, x
    )


def _weights(layer: Any) -> Tensor:
    """The matrices `[relations, in_channels, H·D]`, from their bases or blocks if they have any."""
    if layer.num_bases is not None:
        return torch.unflatten(layer.att @ layer.basis.flatten(1), 1, layer.basis.shape[1:])
    if layer.num_blocks is not None:
        blocks = torch.diag_embed(layer.weight.permute(0, 2, 3, 1), dim1=1, dim2=3)
        return blocks.flatten(3, 4).flatten(1, 2)
    return layer.weight


def _edge_scores(layer: Any, attr: Tensor) -> Tensor:
    """`lin_edge(attr) @ e`. Folding the two matrices together spares `[E, H·D]`."""
    weight = weight_alone(layer.lin_edge, pyg.Linear)
    return layer.lin_edge(attr) @ layer.e if weight is None else F.linear(attr, layer.e.t() @ weight)
