"""The operator calls that `fastgat check` runs. The default sizes are no multiple of a vector width."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.interface import sum_dtype
from fastgat.backends.layer import LayerInputs, LayerSpec
from fastgat.bench.formulas import FORMULAS
from fastgat.graph import Graph
from fastgat.ops import aggregate, dot_attention, gat_attention, gatv2_attention
from fastgat.ops.layer import layer

_HUB_SOURCES = 5000
_EDGE_FEATURES, _NODE_FEATURES = 6, 43
_OPERATORS: dict[str, Callable[..., Any]] = {
    "gat": gat_attention,
    "gatv2": gatv2_attention,
    "dot": dot_attention,
}


@dataclass(frozen=True)
class Case:
    """One call on a random graph, whose last target is an empty row. An edge list has parallel edges."""

    name: str
    score: str = "gat"
    reduce: str | None = None  # `aggregate` over heads · width features, in place of attention.
    is_layer: bool = False  # A whole layer with every part, in place of attention.
    formula: str | None = None  # `propagate` with this one of the benchmark's messages.
    heads: int = 3
    width: int = 5
    value_width: int | None = None  # For a score with channels: a `value` of another width.
    num_src: int = 37
    num_dst: int = 37
    num_edges: int = 211
    hub: bool = False  # Target 0 attends to every source, and source 0 has as many edges.
    density: float | None = None  # Of a dense mask, in place of the edge list.
    mask_batch: tuple[int, ...] = ()
    all_pairs: bool = False
    sorted: bool = False  # Sort although the case is small: the reference could not hold a large one.
    batch: tuple[int, ...] = ()
    edge_terms: bool = False
    score_scale: float = 1.0
    negative_slope: float | None = None
    dropout: float = 0.0
    return_attention: bool = False

    def build(self, device: torch.device, dtype: torch.dtype) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The operator and its keyword arguments, which are the same on every call."""
        generator = torch.Generator().manual_seed(0)
        graph = None if self.all_pairs else self.graph(generator)
        edges = (self.num_dst, self.num_src) if graph is None or graph.is_dense else (graph.num_edges,)
        if self.is_layer and graph is not None:
            moved = {name: t.to(device, dtype) for name, t in self._layer_tensors(generator).items()}
            score = "additive" if self.score == "gat" else self.score
            spec = LayerSpec(
                score, self.heads, self.width, True, dropout=self.dropout, scale=self.width**-0.5
            )
            return _layer, {**moved, "graph": graph.edge_index.to(device), "spec": spec}
        if self.formula:
            return FORMULAS[self.formula].call(graph, self.num_dst, generator, device, dtype)
        tensors = self._tensors(edges, generator)
        if self.reduce and graph is not None:
            tensors = self._for_aggregate(tensors)
            moved = {name: tensor.to(device, dtype) for name, tensor in tensors.items()}
            return aggregate, {**moved, "graph": graph.to(device), "reduce": self.reduce}
        return _OPERATORS[self.score], {
            **{name: tensor.to(device, dtype) for name, tensor in tensors.items()},
            "graph": None if graph is None else graph.to(device),
            **({} if self.negative_slope is None else {"negative_slope": self.negative_slope}),
            "dropout": self.dropout,
            "return_attention": self.return_attention,
        }

    def graph(self, generator: torch.Generator) -> Graph:
        if self.density is not None:
            mask = (
                torch.rand(*self.mask_batch, self.num_dst, self.num_src, generator=generator) < self.density
            )
            mask[..., -1, :] = False
            return Graph.from_adjacency(mask)
        count = self.num_edges + (2 * self.num_src if self.hub else 0)
        src = torch.randint(self.num_src, (count,), generator=generator)
        dst = torch.randint(self.num_dst - 1, (count,), generator=generator)
        if self.hub:
            src[: self.num_src], dst[: self.num_src] = torch.arange(self.num_src), 0
            src[-self.num_src :] = 0
        return Graph.from_edge_index(torch.stack([src, dst]), (self.num_src, self.num_dst))

    def _for_aggregate(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        kept = {"value": tensors["value"].flatten(-2)}
        if self.edge_terms:
            kept["edge_weight"] = tensors["edge_weight"][..., 0]
        # On a grid, products are exact and ties are common, so every precision must pick the same edge.
        return {name: (t * 8).round() / 8 for name, t in kept.items()} if self.reduce == "max" else kept

    def _layer_tensors(self, generator: torch.Generator) -> dict[str, Tensor]:
        row = self.heads * self.width
        shapes: dict[str, tuple[int, ...]] = {
            "edge_matrix": (row, _EDGE_FEATURES),
            "gate": (3 * row,),
            "bias": (row,),
        }
        projections, vectors = {
            "gat": (("value",), ("att", "att_dst", "att_edge")),
            "gatv2": (("value", "query"), ("att",)),
            "dot": (("value", "key", "query"), ()),
        }[self.score]
        shapes |= {f"{name}_weight": (row, _NODE_FEATURES) for name in (*projections, "skip")}
        shapes |= dict.fromkeys(vectors, (self.heads, self.width))
        return {
            "x_src": torch.randn(self.num_src, _NODE_FEATURES, generator=generator),
            "edge_attr": torch.randn(self.num_edges, _EDGE_FEATURES, generator=generator),
            **{
                name: torch.randn(shape, generator=generator) / shape[-1] ** 0.5
                for name, shape in shapes.items()
            },
        }

    def _tensors(self, edges: tuple[int, ...], generator: torch.Generator) -> dict[str, Tensor]:
        def random(rows: int, *width: int) -> Tensor:
            return torch.randn(*self.batch, rows, self.heads, *width, generator=generator)

        def per_edge(*width: int) -> Tensor:
            return torch.randn(*self.batch, *edges, self.heads, *width, generator=generator)

        if self.score == "gatv2":
            tensors = {
                "x_src": random(self.num_src, self.width),
                "x_dst": random(self.num_dst, self.width),
                "att": torch.randn(self.heads, self.width, generator=generator) * self.width**-0.5,
            }
            if self.value_width:
                tensors["value"] = random(self.num_src, self.value_width)
            if self.edge_terms:
                tensors["edge_feat"] = per_edge(self.width)
        elif self.score == "dot":
            tensors = {
                "query": random(self.num_dst, self.width),
                "key": random(self.num_src, self.width),
                "value": random(self.num_src, self.value_width or self.width),
            }
            if self.edge_terms:
                for name, like in (("edge_key", tensors["key"]), ("edge_value", tensors["value"])):
                    tensors[name] = torch.randn(*like.shape[-2:], _EDGE_FEATURES, generator=generator) / 2
                tensors["edge_attr"] = per_edge(_EDGE_FEATURES)[..., 0, :]
        else:
            tensors = {
                "value": random(self.num_src, self.width),
                "score_src": random(self.num_src) * self.score_scale,
                "score_dst": random(self.num_dst) * self.score_scale,
            }
            if self.edge_terms:
                tensors["edge_score"] = per_edge()
        if self.edge_terms:
            tensors |= {"edge_bias": per_edge(), "edge_weight": per_edge()}
        return tensors


def _layer(graph: Tensor, spec: LayerSpec, **tensors: Tensor) -> Tensor:
    """At least in float32. Half-precision projections would move scores across the activation's bend."""
    dtype = tensors["x_src"].dtype
    wide = {name: tensor.to(sum_dtype(dtype)) for name, tensor in tensors.items()}
    return layer(LayerInputs(x_dst=None, **wide), graph, spec).to(dtype)


CASES = (
    Case("GAT, 8x8", heads=8, width=8),
    Case("GAT, 8x32, dropout", heads=8, width=32, dropout=0.6),
    Case("GAT, 1x7", heads=1, width=7),
    Case("GAT, 3x20, bipartite", width=20, num_src=53, num_dst=19),
    Case("GAT, 6x121", heads=6, width=121),
    Case("GAT, 19x3, batch, dropout", heads=19, width=3, batch=(3,), dropout=0.3),
    Case("GAT, hub", num_src=_HUB_SOURCES, hub=True),
    Case("GAT, hub, dropout", heads=2, width=8, num_src=_HUB_SOURCES, hub=True, dropout=0.5),
    Case("GAT, scores that overflow exp", score_scale=100.0),
    Case("GAT, negative slope", negative_slope=-0.5),
    Case("GAT, no edges", num_edges=0),
    Case("GAT, edge terms, batch", edge_terms=True, batch=(2,)),
    Case("GAT, edge terms, attention, dropout", edge_terms=True, return_attention=True, dropout=0.3),
    Case("GATv2, 8x8", score="gatv2", heads=8, width=8),
    Case(
        "GATv2, own value, bipartite, batch",
        score="gatv2",
        value_width=19,
        num_src=53,
        num_dst=19,
        batch=(2,),
    ),
    Case("GATv2, hub, dropout", score="gatv2", heads=2, num_src=_HUB_SOURCES, hub=True, dropout=0.5),
    Case(
        "GATv2, edge terms, attention, dropout",
        score="gatv2",
        edge_terms=True,
        return_attention=True,
        dropout=0.3,
    ),
    Case("GAT, dense mask, 4x16", density=0.6, heads=4, width=16, num_src=131, num_dst=70),
    Case("GAT, sparse mask for all samples", density=0.01, num_src=131, num_dst=70, batch=(2,)),
    Case("GAT, a mask for each sample, dropout", density=0.5, batch=(2, 3), mask_batch=(2, 1), dropout=0.3),
    Case(
        "GAT, dense edge terms, attention",
        density=0.5,
        batch=(2,),
        mask_batch=(2,),
        edge_terms=True,
        return_attention=True,
    ),
    Case("GAT, all pairs, dropout", all_pairs=True, num_dst=19, dropout=0.3),
    Case("GAT, all pairs by sorting", all_pairs=True, num_src=531, num_dst=77, batch=(2,), sorted=True),
    Case("GAT, sorting, large scores", all_pairs=True, score_scale=100.0, sorted=True),
    Case("GATv2, a mask for each sample", score="gatv2", density=0.5, batch=(2,), mask_batch=(2,)),
    Case(
        "GATv2, all pairs, edge terms, dropout",
        score="gatv2",
        all_pairs=True,
        num_dst=19,
        edge_terms=True,
        dropout=0.3,
    ),
    Case("dot, 8x8", score="dot", heads=8, width=8),
    Case(
        "dot, 8x32, hub, dropout", score="dot", heads=8, width=32, num_src=_HUB_SOURCES, hub=True, dropout=0.5
    ),
    Case("dot, bipartite, batch", score="dot", value_width=19, num_src=53, num_dst=19, batch=(2,)),
    Case(
        "dot, edge features, attention, dropout",
        score="dot",
        edge_terms=True,
        return_attention=True,
        dropout=0.3,
    ),
    Case("dot, a mask for each sample", score="dot", density=0.5, batch=(2,), mask_batch=(2,)),
    Case("dot, all pairs, edge features", score="dot", all_pairs=True, num_dst=19, edge_terms=True),
    Case("GAT layer, 4x16, dropout", is_layer=True, heads=4, width=16, dropout=0.3),
    Case("GATv2 layer, 4x16", is_layer=True, score="gatv2", heads=4, width=16),
    Case("dot layer, 3x19", is_layer=True, score="dot", width=19),
    Case("sum, weights, batch, bipartite", reduce="sum", edge_terms=True, batch=(2,), num_src=53, num_dst=19),
    Case("mean, 150 features", reduce="mean", width=50),
    Case("mean, hub", reduce="mean", num_src=_HUB_SOURCES, hub=True),
    Case("max, 150 features", reduce="max", width=50),
    Case("max, weights, hub", reduce="max", edge_terms=True, num_src=_HUB_SOURCES, hub=True),
    Case("propagate, edge features in the score", formula="san"),
    Case(
        "propagate, normalised gates, hub",
        formula="gated_gcn",
        num_src=_HUB_SOURCES,
        num_dst=_HUB_SOURCES,
        num_edges=2 * _HUB_SOURCES,  # The gate of a lone edge is 1, and its gradient is nothing but rounding.
        hub=True,
    ),
    Case("propagate, a network over all pairs", formula="mlp_score", all_pairs=True),
)
