"""DGL's graphs and node features, as the operators take them."""

from collections.abc import Callable
from typing import Any

import dgl
import torch
from torch import Tensor, nn

from fastgat._runtime import describe
from fastgat._torch import is_eager
from fastgat.backends.plan import MAX_UNSORTED_EDGES
from fastgat.compat.drop_in import are_numbers, runs_stock_code
from fastgat.graph import Graph, as_graph
from fastgat.graph.graph import edge_graph
from fastgat.nn.patches import is_untouched
from fastgat.nn.submodules import member
from fastgat.ops import feature_dropout


def is_for_each_edge(weight: Any, edges: Graph) -> bool:
    """Whether `weight` is [E]. DGL also broadcasts a single weight, and tiles those of other shapes."""
    return isinstance(weight, Tensor) and weight.dim() == 1 and (weight.shape[0] != 1 or edges.num_edges == 1)


def fusable_graph(layer: Any, graph: Any, feat: Any) -> Graph | None:
    """`graph_of`, for a layer with a LeakyReLU and dropout on its attention."""
    edges = graph_of(layer, graph, feat)
    are_stock = is_untouched(member(layer, "leaky_relu"), nn.LeakyReLU) and is_untouched(
        member(layer, "attn_drop"), nn.Dropout
    )
    return (
        edges
        if are_stock and are_numbers(member(layer, "leaky_relu").negative_slope, member(layer, "attn_drop").p)
        else None
    )


def graph_of(layer: Any, graph: Any, feat: Any) -> Graph | None:
    """The edges of `graph`, or None for a call that the stock layer must run, or refuse in its own words."""
    _check_kinds(graph, feat)
    sides = feat if isinstance(feat, tuple) else (feat,)
    if not runs_stock_code(layer) or not all(
        isinstance(side, Tensor) and side.is_floating_point() and side.dim() >= 2 for side in sides
    ):
        return None
    if isinstance(graph, Graph):
        edges = as_graph(graph.edge_index, graph.num_src, graph.num_dst) if graph.is_dense else graph
    else:
        edges = (torch.compiler.disable(_convert) if torch.compiler.is_compiling() else _convert)(graph)
    if edges is None or layer._allow_zero_in_degree or not edges.has_empty_rows:
        return edges
    return edges if edges.in_degree.all() else None


def _check_kinds(graph: Any, feat: Any) -> None:
    """Refuses arguments that DGL refuses too, but with errors from deep inside."""
    if not isinstance(graph, Graph) and not hasattr(graph, "local_scope"):
        raise TypeError(f"graph must be a DGLGraph or a fastgat.Graph, got {describe(graph)}")
    if isinstance(graph, dgl.DGLGraph) and len(graph.canonical_etypes) > 1:
        raise dgl.DGLError(
            f"graph has {len(graph.canonical_etypes)} relations, but the layer attends over one: "
            "pass graph[relation], or use dgl.nn.HeteroGraphConv or dgl.to_homogeneous"
        )
    if isinstance(feat, (list, dict)) or feat is None:
        raise TypeError(f"feat must be a tensor or a tuple (sources, targets), got {describe(feat)}")


def _convert(graph: Any) -> Graph | None:
    """A DGL graph of one relation as a `Graph`, in the order of its edge ids.

    The result is kept in the cache of the graph's index, which is not pickled. DGL gives a graph a new
    index whenever it adds or removes nodes or edges.
    """
    if not isinstance(graph, dgl.DGLGraph):
        return None
    cache = graph._graph._cache
    edges = cache.get(__name__)
    if edges is None:
        if len(graph.canonical_etypes) != 1 or len(graph.srctypes) != 1 or len(graph.dsttypes) != 1:
            return None
        edge_index, counts = _edge_index(graph), (graph.num_src_nodes(), graph.num_dst_nodes())
        # `HeteroGraphConv` makes a new index for each relation and call, so a large graph also goes
        # into fastgat's cache, which finds it by its edges.
        is_large = edge_index.shape[1] > MAX_UNSORTED_EDGES or not edge_index.is_cpu
        edges = edge_graph(edge_index, counts, self_loops=False, cached=is_large)
        if is_eager():
            cache[__name__] = edges
    return edges


def _edge_index(graph: Any) -> Tensor:
    if any("coo" in formats for formats in graph.formats().values()):
        return torch.stack(graph.edges())
    # A graph that is restricted to CSR or CSC cannot list its edges by id, so they are sorted here.
    src, dst, ids = graph.edges(form="all", order=None)
    return torch.stack([src, dst])[:, ids.argsort()]


def as_dgl(graph: Any, is_block: bool = True) -> Any:
    if not isinstance(graph, Graph):
        return graph
    if not is_block and graph.num_src == graph.num_dst:
        return dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_src)
    return dgl.create_block(tuple(graph.edge_index), graph.num_src, graph.num_dst, device=graph.device)


def node_inputs(
    drop: Callable[[Tensor], Tensor], graph: Any, edges: Graph, feat: Any
) -> tuple[Tensor, Tensor]:
    """The features of the sources and of the targets, after dropout. A block's targets come first."""
    if isinstance(feat, tuple):
        h_src, h_dst = drop(feat[0]), drop(feat[1])
    else:
        h_src = drop(feat)
        h_dst = target_rows(h_src, edges) if isinstance(graph, Graph) or graph.is_block else h_src
    if h_src.shape[0] != edges.num_src or h_dst.shape[0] != edges.num_dst:
        raise dgl.DGLError(
            f"feat has {h_src.shape[0]} rows for the sources and {h_dst.shape[0]} for the targets, "
            f"but graph has {edges.num_src} sources and {edges.num_dst} targets"
        )
    return h_src, h_dst


def dropped(dropout: Any, x: Tensor) -> Tensor:
    return (
        feature_dropout(x, dropout.p, dropout.training) if is_untouched(dropout, nn.Dropout) else dropout(x)
    )


def target_rows(rows: Tensor, edges: Graph) -> Tensor:
    return rows if rows.shape[0] == edges.num_dst else rows[: edges.num_dst]
