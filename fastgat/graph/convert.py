"""Whatever a layer was given as its graph, as a `Graph` of the right size and with the layer's loops."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat._torch import is_eager
from fastgat.graph import cache
from fastgat.graph.adjacency import check_adjacency, is_scipy
from fastgat.graph.graph import Graph, edge_graph, finished, mask_graph, matrix_graph, node_counts
from fastgat.graph.mask import Mask
from fastgat.graph.shard import Shard

_with_loops: "weakref.WeakKeyDictionary[Graph, Graph]" = weakref.WeakKeyDictionary()


def cached_graph(edges: Any, num_nodes: int | tuple[int, int], *, self_loops: bool = False) -> Graph:
    """The `Graph` of an integer edge_index [2, E] or of an adjacency, for use in a layer's `forward`.

    Edges are sorted once: a call with equal content finds them again, and any edit is seen.
    `num_nodes` is one count, or (num_src, num_dst). A `Graph` is checked against it and handed back.

    The cache is the layers' own, one for the process. It keeps the 32 graphs used last, up to 512 MiB with
    a copy of each input, and the newest whatever its size. Of those whose input no longer exists it keeps
    8 MiB. On a GPU the comparison waits for the device, and is refused while a CUDA graph is captured.
    """
    if edges is None:
        raise TypeError("edges must be an edge_index, an adjacency or a Graph, got None")
    graph = as_graph(edges, *node_counts(num_nodes), self_loops=self_loops, name="edges")
    assert graph is not None
    return graph if isinstance(edges, Graph) else finished(graph, not isinstance(num_nodes, (tuple, list)))


def as_graph(
    graph: Any,
    num_src: int,
    num_dst: int,
    *,
    self_loops: bool = False,
    positive: bool = False,
    name: str = "graph",
) -> Graph | None:
    """Takes a `Graph`, an integer edge_index, a bool or float adjacency, or None for all pairs.

    With `positive`, an adjacency's edges are its entries above 0, and otherwise those other than 0.
    An additive mask is recognised.
    """
    if isinstance(graph, Tensor):
        dtype = graph.dtype
        is_integer = dtype != torch.bool and not dtype.is_floating_point
        if graph.layout == torch.strided and is_integer and graph.dim() < 3:
            return edge_graph(graph, (num_src, num_dst), self_loops=self_loops, cached=True, name=name)
    elif not (graph is None or isinstance(graph, Graph) or is_scipy(graph)):
        raise TypeError(f"{name} must be a Graph, an edge_index, an adjacency or None, got {describe(graph)}")
    return adjacency_graph(
        graph, num_src, num_dst, self_loops=self_loops, positive=positive, additive=not positive, name=name
    )


def adjacency_graph(
    adj: Any,
    num_src: int,
    num_dst: int,
    *,
    self_loops: bool = False,
    positive: bool = False,
    additive: bool = False,
    name: str = "adj",
) -> Graph | None:
    """As `as_graph`, for layers that take no edge_index: an integer tensor is an adjacency too.

    By default it recognises no additive mask, as the originals of the drop-ins do not.
    """
    if adj is None:
        return None
    if isinstance(adj, Graph):
        own_src = adj.num_dst if isinstance(adj, Shard) else adj.num_src  # the operators fetch the rest
        if own_src != num_src or adj.num_dst != num_dst:
            raise ValueError(
                f"{name} has {own_src} sources and {adj.num_dst} targets, "
                f"but the features have {num_src} and {num_dst}"
            )
        return _looped(adj) if self_loops and not adj._looped else adj
    check_adjacency(adj, name)
    if adj.shape[-2] != num_dst or adj.shape[-1] != num_src:
        raise ValueError(
            f"{name} must have shape [{num_dst}, {num_src}] after any leading dimensions, a row for each "
            f"target and a column for each source, got {list(adj.shape)}"
        )
    return matrix_graph(adj, self_loops=self_loops, positive=positive, additive=additive, cached=True)


def _looped(graph: Graph) -> Graph:
    traced = not is_eager()
    looped = None if traced else _with_loops.get(graph)
    if looped is None:
        if isinstance(graph._structure, Mask):
            looped = mask_graph(graph._structure.with_loops(), has_loops=True)
        else:
            counts = (graph.num_src, graph.num_dst)
            source = graph._structure.by_dst.ptr
            looped = edge_graph(graph.edge_index, counts, self_loops=True, cached=traced, source=source)
        edges: dict[str, Any] = {"_structure": looped._structure, "_given": looped._given}
        looped = replace(graph, **edges, _looped=True, _has_repeats=False, _seal=None)
        # What is made during the capture of a CUDA graph holds nothing until that is replayed.
        if not (traced or (graph.device.type == "cuda" and torch.cuda.is_current_stream_capturing())):
            cache.finish_queued_work(graph.device)
            _with_loops[graph] = finished(looped, graph.targets_are_sources)
    return looped


def empty_rows_graph(graph: Graph) -> Graph:
    """Of a dense graph: the one in which its empty rows attend to all sources, and its other rows to none."""
    assert isinstance(graph._structure, Mask)
    return mask_graph(graph._structure.empty_rows_filled())
