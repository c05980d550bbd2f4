"""Whole models for node classification."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.graph import Graph, as_graph
from fastgat.nn.attention import GraphAttention, GraphAttentionV2
from fastgat.nn.checks import check_input, check_size
from fastgat.ops import feature_dropout
from fastgat.ops.checks import check_rate


def _check_blocks(blocks: list[Any] | tuple[Any, ...], layers: int, num_nodes: int) -> None:
    if len(blocks) != layers:
        raise ValueError(f"graph must hold one block for each of the {layers} layers, got {len(blocks)}")
    for index, block in enumerate(blocks):
        if not isinstance(block, Graph):
            raise TypeError(f"graph[{index}] must be a Graph, got {type(block).__name__}")
        if block.num_src != num_nodes:
            raise ValueError(f"graph[{index}] has {block.num_src} sources, but gets {num_nodes} rows")
        if block.num_dst > block.num_src:
            raise ValueError(
                f"graph[{index}] has {block.num_dst} targets and only {block.num_src} sources, "
                "but the targets of a block are its first sources"
            )
        num_nodes = block.num_dst


def _first_rows(x: Tensor, count: int) -> Tensor:
    if x.layout == torch.strided:
        return x[..., :count, :]
    return x.to_sparse_coo().index_select(0, torch.arange(count, device=x.device))


class GAT(nn.Module):
    """The model of *Graph Attention Networks* (arXiv 1710.10903); the defaults are its recipe for Cora.

    Each hidden layer concatenates its heads and applies ELU. The last layer averages its heads.

    Args:
        in_features: width of `x`.
        hidden: width of one head in a hidden layer.
        classes: width of the output.
        layers: number of attention layers, the last included.
        heads: heads in each hidden layer.
        out_heads: heads in the last layer.
        dropout: on every layer's input and attention weights.
        v2: use `GraphAttentionV2` layers.
        drop_values: apply `dropout` also to the projected features once they are scored,
            as the code published with the paper does.
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        classes: int,
        *,
        layers: int = 2,
        heads: int = 8,
        out_heads: int = 1,
        dropout: float = 0.6,
        v2: bool = False,
        drop_values: bool = True,
    ) -> None:
        super().__init__()
        hidden, heads = check_size(hidden, "hidden"), check_size(heads, "heads")
        classes, out_heads = check_size(classes, "classes"), check_size(out_heads, "out_heads")
        widths = [check_size(in_features, "in_features")]
        widths += [hidden * heads] * (check_size(layers, "layers") - 1)
        self.dropout = check_rate(dropout, "dropout")

        layer = GraphAttentionV2 if v2 else GraphAttention
        rates: dict[str, Any] = {"dropout": dropout, "value_dropout": dropout if drop_values else 0.0}
        self.layers: Any = nn.ModuleList(layer(width, hidden, heads, **rates) for width in widths[:-1])
        self.layers.append(layer(widths[-1], classes, out_heads, concat=False, **rates))

    def reset_parameters(self) -> None:
        """Initialise every layer afresh."""
        for layer in self.layers:
            layer.reset_parameters()

    def forward(self, x: Tensor, graph: Any) -> Tensor:
        """Return the logits `[..., N, classes]`.

        Args:
            x: `[..., N, in_features]`, or a sparse matrix (COO or CSR).
            graph: what the layers take, or a list with a `Graph` for each layer, whose targets are its
                first sources and the sources of the next. The logits are then those of the last targets.
        """
        check_input(x, "x", self.layers[0].weight)
        num_nodes = x.shape[-2]
        blocks = isinstance(graph, (list, tuple))
        if blocks:
            _check_blocks(graph, len(self.layers), num_nodes)
        elif all(layer.self_loops for layer in self.layers):
            graph = as_graph(graph, num_nodes, num_nodes, self_loops=True)  # one look-up for all layers

        for index, layer in enumerate(self.layers):
            x = feature_dropout(F.elu(x) if index else x, self.dropout, self.training)
            x = layer((x, _first_rows(x, graph[index].num_dst)), graph[index]) if blocks else layer(x, graph)
        return x
