"""One graph from edges of several relations, whose nodes are numbered one set after another."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastgat._torch import is_eager
from fastgat.graph import cache
from fastgat.graph.graph import Graph, edge_graph
from fastgat.graph.structure import Structure, raise_bad_id


class Place(NamedTuple):
    """Where a relation's nodes lie among all."""

    first_src: int
    num_src: int
    first_dst: int
    num_dst: int


def join(parts: Sequence[Tensor], places: Sequence[Place], num_src: int, num_dst: int) -> Graph:
    """The edge lists `parts`, one after another, each moved to its place."""

    def edges(*lists: Tensor) -> Tensor:
        moved = []
        for part, (first_src, sources, first_dst, targets) in zip(lists, places, strict=True):
            src, dst = _checked(part, sources, targets)
            moved.append(torch.stack([src + first_src, dst + first_dst]))
        return torch.cat(moved, 1)

    return derived(edges, parts, tuple(places), num_src, num_dst)


def by_relation(edge_index: Tensor, relation: Tensor, nodes: int, relations: int, is_apart: bool) -> Graph:
    """Source j of relation r is r * nodes + j. So is a target, if the relations stay apart."""

    def edges(edge_index: Tensor, relation: Tensor) -> Tensor:
        src, dst = _checked(edge_index, nodes, nodes)
        if is_eager(relation) and ((relation < 0) | (relation >= relations)).any():
            found = f"{int(relation.min())} to {int(relation.max())}"
            raise IndexError(f"edge_type must lie between 0 and {relations - 1}, got {found}")
        first = relation.long() * nodes
        return torch.stack([src + first, dst + first if is_apart else dst])

    sizes = relations * nodes, relations * nodes if is_apart else nodes
    return derived(edges, (edge_index, relation), (relations, is_apart), *sizes)


def pooling(index: Tensor, groups: int) -> Graph:
    """Source j has one edge, to the target `index[j]`."""

    def edges(index: Tensor) -> Tensor:
        return torch.stack([torch.arange(index.shape[0], device=index.device), index.long()])

    return derived(edges, (index,), "pooling", index.shape[0], groups)


def derived(
    edges: Callable[..., Tensor], tensors: Sequence[Tensor], options: Hashable, num_src: int, num_dst: int
) -> Graph:
    """The graph of `edges(*tensors)`. The cache compares `tensors`, so a known graph is not made again."""
    graph_of = partial(edge_graph, num_nodes=(num_src, num_dst), self_loops=False)
    if not is_eager(*tensors) or tensors[0].is_meta:
        return graph_of(edges(*tensors), cached=True, source=tensors[0])

    def build(*contents: Tensor) -> Structure:
        return graph_of(edges(*contents), cached=False)._rows()

    structure = cache.lookup(tensors, (options, num_src, num_dst), build)
    given = structure.by_dst.ptr.new_empty((structure.num_edges, 0))
    return Graph(structure, given, _looped=False, is_dense=False, targets_are_sources=False)


def _checked(edge_index: Tensor, num_src: int, num_dst: int) -> tuple[Tensor, Tensor]:
    """The sources and targets, checked before they are moved, where a bad id could land in another set.

    A recorded program cannot raise here. It replaces a bad id with one that building the graph will refuse.
    """
    src, dst = edge_index[0].long(), edge_index[1].long()
    is_bad = (src < 0) | (src >= num_src) | (dst < 0) | (dst >= num_dst)
    if not is_eager(edge_index):
        return src.masked_fill(is_bad, -(2**40)), dst
    if is_bad.any():
        raise_bad_id(edge_index, num_src, num_dst)
    return src, dst
