"""PyG's ways to give edges and their features, as a `Graph` and its rows, and back for attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import Linear
from torch_geometric.utils import scatter

from fastgat._torch import is_eager, is_traced, stored_coo
from fastgat.compat.pyg.version import VERSION
from fastgat.graph import Graph, as_graph, cache
from fastgat.nn.patches import is_untouched
from fastgat.nn.submodules import member
from fastgat.ops.edge_rows import check_edge_kind, check_edge_rows

_SPARSE = (torch.sparse_coo, torch.sparse_csr)


class Edges(NamedTuple):
    given: Any  # as the caller gave them
    index: Any  # an edge_index, or a Graph if one was given and the edges have no features
    attr: Tensor | None  # [..., edges as given, edge_dim]
    num_dst: int


def _index_of(
    given: Any, attr: Any, x_src: Tensor, x_dst: Tensor | None, size: Any, loops: bool, attention: bool
) -> tuple[Any, Any, int] | None:
    """The edges, the edges' features and the number of targets. None if the stock code must run."""
    num_src = x_src.shape[-2]
    declared, index = (None, None) if size is None else size, given
    if isinstance(given, Graph):
        declared = (given.num_src, given.num_dst)
        if attr is not None or (attention and given.is_dense):
            index = given.edge_index
    elif not isinstance(given, Tensor) or given.is_meta:
        return None
    elif given.layout in _SPARSE:
        # Every stored entry is an edge, zero or not, and entries that are vectors are its features.
        entries = given.to_sparse_coo().coalesce()
        declared, index = (given.shape[1], given.shape[0]), entries.indices().flip(0)
        if is_eager(index):
            cache.stands_for(index, given)
        if attr is None and given.dense_dim():
            attr = entries.values()
    elif given.layout != torch.strided or given.dtype not in (torch.int64, torch.int32):
        return None
    elif isinstance(given, EdgeIndex):
        declared, index = given.sparse_size(), given.as_tensor()
        if x_dst is None and (loops or declared[1] is None):
            return None
        # PyG 2.5 ignores an `EdgeIndex`'s number of targets, and changes its sizes when it adds loops.
        if VERSION < (2, 6) and (x_dst is None or (loops and attention)):
            return None

    num_dst = x_dst.shape[-2] if x_dst is not None else num_src if declared[1] is None else declared[1]
    for count, stated in ((num_src, declared[0]), (num_dst, declared[1])):
        if stated is None or stated == count:
            continue
        if not isinstance(given, Graph):
            return None
        raise ValueError(
            f"edge_index has {given.num_src} sources and {given.num_dst} targets, "
            f"but x has {num_src} and {num_dst}"
        )
    return index, attr, num_dst


def bare_edges(
    given: Any, x_src: Tensor, x_dst: Tensor | None, *, size: Any = None, loops: bool = False
) -> tuple[Any, int] | None:
    """An edge_index or a Graph, and the number of targets. None for the stock code or edge features."""
    if isinstance(given, Tensor) and given.layout == torch.sparse_coo and not given.is_coalesced():
        return None
    found = _index_of(given, None, x_src, x_dst, size, loops, True)
    return None if found is None or found[1] is not None else (found[0], found[2])


def bare_graph(given: Any, x_src: Tensor, x_dst: Tensor | None, *, size: Any = None) -> Graph | None:
    """`bare_edges` as a `Graph`."""
    found = bare_edges(given, x_src, x_dst, size=size)
    return None if found is None else as_graph(found[0], x_src.shape[-2], found[1], name="edge_index")


def is_index(tensor: Any) -> bool:
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
    return is_dense and tensor.dtype in (torch.int64, torch.int32)


def listed(given: Any) -> Any:
    """The edges in a form that PyG knows."""
    return given.edge_index if isinstance(given, Graph) else given


def edge_count(given: Any) -> int:
    """The number of edges, in any of their forms. Anything else counts as many, and so reaches our checks."""
    if isinstance(given, Graph):
        return given.num_edges
    if isinstance(given, Tensor) and given.layout in _SPARSE:
        return (stored_coo(given)[1] if given.is_sparse else given.values()).shape[0]
    return given.shape[1] if isinstance(given, Tensor) and given.dim() == 2 else 1 << 40


def edge_list(given: Any) -> Tensor | None:
    """The edges as an ordinary tensor [2, E], or None unless they were given as a list."""
    given = given.as_tensor() if isinstance(given, EdgeIndex) else listed(given)
    return given if is_index(given) and given.dim() == 2 and given.shape[0] == 2 else None


def read_edges(
    layer: Any, given: Any, attr: Any, x_src: Tensor, x_dst: Tensor | None, size: Any, attention: bool
) -> Edges | None:
    """As `bare_edges` for the GAT layers, with the edges' features."""
    found = _index_of(given, attr, x_src, x_dst, size, layer.add_self_loops, attention)
    if found is None:
        return None
    index, attr, num_dst = found
    if attr is None or member(layer, "lin_edge") is None:
        return Edges(given, index, None, num_dst)
    if isinstance(attr, Tensor) and _is_for_stock(layer, attr, index, x_src):
        return None
    check_edge_kind(attr, "edge_attr")
    return Edges(given, index, attr.unsqueeze(-1) if attr.dim() == 1 else attr, num_dst)


def is_mean(fill_value: Any) -> bool:
    return isinstance(fill_value, str) and fill_value == "mean"


def _is_for_stock(layer: Any, attr: Tensor, index: Tensor, x_src: Tensor) -> bool:
    """Whether `attr` is no plain row of floats for each edge, yet the stock layer may make sense of it."""
    if attr.dim() > x_src.dim() or attr.layout != torch.strided:
        return True
    if not attr.is_floating_point():
        return not is_untouched(member(layer, "lin_edge"), Linear)  # an embedding of edge types, for one
    if index.dim() != 2:
        return False
    # Without an edge, `GATConv` does not read `attr`, whatever its shape.
    if index.shape[1] == 0 and attr.shape[-2:] != (
        0,
        getattr(member(layer, "lin_edge"), "in_channels", None),
    ):
        return True
    # The stock layer broadcasts a single row.
    return not layer.add_self_loops and attr.dim() in (1, 2) and attr.shape[0] == 1 and index.shape[1] != 1


def with_loops(edges: Edges, num_src: int, fill_value: Any) -> tuple[Graph, Tensor]:
    """The graph with new loops, and the features in its order: old loops dropped, and new ones filled."""
    index, attr = edges.index, edges.attr
    graph = as_graph(index, num_src, edges.num_dst, self_loops=True, name="edge_index")
    assert graph is not None and attr is not None
    check_edge_rows(attr, "edge_attr", (index.shape[1],), index.device)
    given, loops = index.shape[1], min(graph.num_src, graph.num_dst)
    shape = (*attr.shape[:-2], loops, attr.shape[-1])
    drops = is_traced() or graph.num_edges != given + loops
    if isinstance(fill_value, str):
        dst = index[1].long()
        if drops:
            dst = dst.masked_fill(index[0] == dst, graph.num_dst)  # old loops go to a spare row
        wide = attr.to(torch.promote_types(attr.dtype, torch.float32))
        fill = scatter(wide, dst, attr.dim() - 2, graph.num_dst + 1, fill_value).narrow(-2, 0, loops)
        fill = fill.to(attr.dtype)
    elif isinstance(fill_value, Tensor):
        fill = fill_value.to(attr).expand(shape)
    else:
        fill = attr.new_full(shape, 1 if fill_value is None else fill_value)
    rows = torch.cat([attr, fill], -2)
    if not drops:
        return graph, rows
    ids = graph.edge_ids
    is_new = ids < 0
    return graph, rows.index_select(-2, torch.where(is_new, is_new.cumsum(0) + (given - 1), ids))


def attention_result(
    given: Any, graph: Any, weights: Tensor, loops: bool
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The pair that PyG returns beside the output: the edges in the form given, and their weights.

    With it come the weights in the order of the graph, computed from those in the pair.
    """
    if isinstance(given, Graph) or given.layout == torch.strided:
        return (_returned_index(given, graph, loops), weights), weights
    index = graph.edge_index.flip(0)
    if not loops:
        return (_matrix(given, graph, index, weights), weights), weights
    order = (index[0] * graph.num_src + index[1]).argsort()  # a matrix holds loops in their rows, not last
    weights = weights.index_select(-2, order)
    pair = _matrix(given, graph, index[:, order], weights), weights
    return pair, weights.index_select(-2, order.argsort())


def _returned_index(given: Any, graph: Graph, loops: bool) -> Tensor:
    if loops and isinstance(given, EdgeIndex):
        sizes = (graph.num_src, graph.num_dst)
        return EdgeIndex(graph.edge_index, sparse_size=sizes, is_undirected=given.is_undirected)
    return graph.edge_index if loops or isinstance(given, Graph) else given


def _matrix(given: Tensor, graph: Graph, index: Tensor, weights: Tensor) -> Tensor:
    values = weights.movedim(-2, 0)
    shape = (graph.num_dst, graph.num_src, *values.shape[1:])
    if given.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(index, values, shape, is_coalesced=True, check_invariants=False)
    ptr = torch.nn.functional.pad(graph.in_degree.cumsum(0), (1, 0))
    return torch.sparse_csr_tensor(ptr, index[1], values, shape, check_invariants=False)
