"""Whole models for node classification."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat._runtime import describe
from fastgat.graph import Graph, as_graph
from fastgat.nn.attention import GraphAttention, GraphAttentionV2
from fastgat.nn.base import AttentionLayer
from fastgat.nn.checks import check_input, check_size
from fastgat.nn.message_passing import ATTENTIONS, MPNNLayer
from fastgat.nn.patches import is_untouched
from fastgat.nn.sides import targets_are_sources
from fastgat.ops import feature_dropout
from fastgat.ops.checks import check_rate

_STOCK = (*ATTENTIONS.values(), MPNNLayer)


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


def _per_layer(term: Any, name: str, layers: int) -> Any:
    terms = term if isinstance(term, (list, tuple)) else [term] * layers
    if len(terms) != layers:
        raise ValueError(f"{name} must hold a tensor for each of the {layers} layers, got {len(terms)}")
    return terms


def _is_stock(layer: nn.Module) -> bool:
    return type(layer) in _STOCK and is_untouched(layer, type(layer))


def _first_rows(x: Tensor, count: int) -> Tensor:
    if x.layout == torch.strided:
        return x[..., :count, :]
    if count == x.shape[0]:
        return x
    return x.to_sparse_coo().index_select(0, torch.arange(count, device=x.device))


def _block_inputs(layer: nn.Module, x: Tensor, block: Graph) -> tuple[tuple[Tensor, Tensor], Graph]:
    """Features and a graph from which `layer` can tell that the targets are the first sources."""
    x_dst = _first_rows(x, block.num_dst)
    # A copy of the block must get its loops anew, so one is made only if the layer cannot tell from `x_dst`.
    if not (block.targets_are_sources or (_is_stock(layer) and targets_are_sources(x, x_dst, block))):
        block = replace(block, targets_are_sources=True)
    return (x, x_dst), block


class _Classifier(nn.Module):
    """Layers in a row, with dropout before each."""

    layers: Any
    dropout: float

    def reset_parameters(self) -> None:
        """Initialise every layer afresh."""
        for layer in self.layers:
            layer.reset_parameters()

    def forward(
        self,
        x: Tensor,
        graph: Any,
        *,
        edge_attr: Tensor | list[Tensor] | None = None,
        edge_bias: Tensor | list[Tensor] | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Return the logits `[..., N, classes]`.

        Args:
            x: `[..., N, in_features]`, or a sparse matrix (COO or CSR).
            graph: what the layers take, or a list with a `Graph` for each layer, whose targets are its
                first sources and the sources of the next. The logits are then those of the last targets.
            edge_attr: `[..., E, edge_dim]` for all layers of a `GAT`, or a list with each layer's.
            edge_bias: `[..., E, 1]` for the attention scores of all layers, or a list with each layer's.
            return_attention: also return a list with the attention that each layer returns.
        """
        if _is_stock(self.layers[0]):
            check_input(x, "x", self.layers[0].weight)
        elif not isinstance(x, Tensor) or x.dim() < 2:  # A hook or a wrapper decides what else x must be.
            raise TypeError(f"x must be a tensor [..., N, features], got {describe(x)}")
        num_nodes, count = x.shape[-2], len(self.layers)
        blocks = isinstance(graph, (list, tuple))
        if blocks:
            _check_blocks(graph, count, num_nodes)
        elif edge_bias is None and edge_attr is None:  # Their rows would not fit a graph with added loops.
            graph = self._shared(graph, num_nodes)
        if edge_attr is not None and isinstance(self, MPNN):
            raise ValueError("edge_attr was given, but only a GAT with edge_dim takes it")
        biases = _per_layer(edge_bias, "edge_bias", count)
        attributes = _per_layer(edge_attr, "edge_attr", count)

        attention = []
        for index, layer in enumerate(self.layers):
            x = feature_dropout(self._between(x) if index else x, self.dropout, self.training)
            inputs = _block_inputs(layer, x, graph[index]) if blocks else (x, graph)
            terms = {"edge_bias": biases[index]}
            if edge_attr is not None:
                terms["edge_attr"] = attributes[index]
            if return_attention:
                x, weights = layer(*inputs, **terms, return_attention=True)
                attention.append(weights)
            else:
                x = layer(*inputs, **terms)
        return (x, attention) if return_attention else x

    def _between(self, x: Tensor) -> Tensor:
        return x

    def _shared(self, graph: Any, num_nodes: int) -> Any:
        """The graph, looked up once for all layers."""
        return as_graph(graph, num_nodes, num_nodes)


class GAT(_Classifier):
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
        layer: another class of layers, such as `GraphTransformer`.
        edge_dim: width of the `edge_attr` that every layer gets.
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
        layer: type[AttentionLayer] | None = None,
        edge_dim: int | None = None,
    ) -> None:
        super().__init__()
        hidden, heads = check_size(hidden, "hidden"), check_size(heads, "heads")
        classes, out_heads = check_size(classes, "classes"), check_size(out_heads, "out_heads")
        widths = [check_size(in_features, "in_features")]
        widths += [hidden * heads] * (check_size(layers, "layers") - 1)
        self.dropout = check_rate(dropout, "dropout")

        if layer is not None and not (isinstance(layer, type) and issubclass(layer, AttentionLayer)):
            raise TypeError(f"layer must be a class such as GraphTransformer, got {describe(layer)}")
        if layer is not None and v2:
            raise ValueError("v2 and layer both name the class of the layers: pass one of them")
        layer = layer or (GraphAttentionV2 if v2 else GraphAttention)
        options: dict[str, Any] = {"dropout": dropout, "value_dropout": dropout if drop_values else 0.0}
        if edge_dim is not None:
            options["edge_dim"] = edge_dim
        self.layers = nn.ModuleList(layer(width, hidden, heads, **options) for width in widths[:-1])
        self.layers.append(layer(widths[-1], classes, out_heads, concat=False, **options))

    def _between(self, x: Tensor) -> Tensor:
        return F.elu(x)

    def _shared(self, graph: Any, num_nodes: int) -> Any:
        self_loops = all(getattr(layer, "self_loops", False) for layer in self.layers)
        return as_graph(graph, num_nodes, num_nodes, self_loops=True) if self_loops else graph


class MPNN(_Classifier):
    """A stack of `MPNNLayer`. The last has no activation.

    Args:
        hidden: width of each hidden layer.
        layers: number of layers, the last included.
        aggregator: as in `MPNNLayer`.
        dropout: on every layer's input.
    """

    def __init__(
        self,
        in_features: int,
        hidden: int,
        classes: int,
        *,
        layers: int = 2,
        aggregator: str = "mean",
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        hidden, classes = check_size(hidden, "hidden"), check_size(classes, "classes")
        widths = [in_features] + [hidden] * (check_size(layers, "layers") - 1)
        self.dropout = check_rate(dropout, "dropout")
        self.layers = nn.ModuleList(MPNNLayer(width, hidden, aggregator=aggregator) for width in widths[:-1])
        self.layers.append(MPNNLayer(widths[-1], classes, aggregator=aggregator, activation=None))
