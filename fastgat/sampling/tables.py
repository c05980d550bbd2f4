"""A graph's edges on the host, arranged for drawing. They are prepared once, and go when the graph does."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.graph import Graph
from fastgat.graph.graph import finished
from fastgat.graph.structure import Rows, Structure
from fastgat.sampling.checks import check_weight_values

# Up to 2**31 weights below this have a finite sum.
_LARGEST_WEIGHT = 2.0**990
# If a weight is larger, all are multiplied by `_SHRINK`, and any that would vanish become `_SMALLEST_WEIGHT`.
_SHRINK, _SMALLEST_WEIGHT = 2.0**-34, 5e-324


class Table(NamedTuple):
    """Compressed rows. The last three fields are None where all edges weigh the same."""

    ptr: Tensor
    neighbor: Tensor
    edge: Tensor  # positions in the graph's edge list
    weight: Tensor | None = None  # float64 and positive: edges of weight 0 are left out
    total: Tensor | None = None  # of each row's weights
    alias: Tensor | None = None  # [slots, 2], which makes a weighted draw O(1)


# For each graph and kind of table: the table, and a copy of the weights that it was made from.
_prepared: "weakref.WeakKeyDictionary[Graph, dict[tuple[bool, ...], tuple[Table, Tensor | None]]]"
_prepared = weakref.WeakKeyDictionary()


def table_of(graph: Graph, weight: Tensor | None = None, *, incoming: bool, merged: bool = False) -> Table:
    """Each node's incoming or outgoing edges. If `merged`, its neighbours are distinct and ascending.

    The table is kept with the graph. Its weights are compared by content, as nothing cheaper sees every edit.
    """
    tables = _prepared.setdefault(graph, {})
    kind = (incoming, merged, weight is None)
    table, earlier = tables.get(kind, (None, None))
    if table is None or (weight is not None and not _equal(weight, earlier)):
        earlier = None if weight is None else weight.clone()
        table = _prepare(graph._rows(), earlier, incoming, merged)
        tables[kind] = table, earlier
    return table


def new_ids(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int32, device="cpu")


def draw_seed() -> int:
    """A seed for a kernel's streams, from torch's default generator."""
    return int(torch.randint(2**62, (), device="cpu"))


def new_graph(
    ptr: Tensor,
    source: Tensor,
    num_src: int,
    origin: Tensor | None,
    given: int,
    targets_are_sources: bool = True,
) -> Graph:
    """The host graph whose edge list is `source`, target by target, out of `given` edges."""
    by_dst = Rows(ptr, source, torch.arange(len(source), dtype=torch.int32, device="cpu"))
    by_src, has_empty_rows = _transpose(by_dst, num_src)
    return sampled_graph(Structure(by_dst, by_src, origin, has_empty_rows), given, targets_are_sources)


def sampled_graph(structure: Structure, given: int, targets_are_sources: bool) -> Graph:
    count = structure.by_dst.ptr.new_empty((given, 0))
    graph = Graph(structure, count, _looped=False, is_dense=False, targets_are_sources=targets_are_sources)
    return finished(graph, targets_are_sources)


def _equal(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.dtype == b.dtype and torch.equal(a, b)


def _transpose(rows: Rows, columns: int) -> tuple[Rows, bool]:
    """The same edges sorted by their other end, and whether one of the given rows is empty."""
    result = Rows(new_ids(columns + 1), new_ids(len(rows.edge)), new_ids(len(rows.edge)))
    return result, cpu_module.transpose(Table(*rows[:3]), *result[:3])


def _prepare(structure: Structure, weight: Tensor | None, incoming: bool, merged: bool) -> Table:
    own, other = (structure.by_dst, structure.by_src) if incoming else (structure.by_src, structure.by_dst)
    ptr, neighbor, edge = (tensor.cpu().contiguous() for tensor in (other if merged else own)[:3])
    rows = Rows(ptr, neighbor, edge)
    if merged:  # transposing the other order sorts the neighbours in linear time
        rows, _ = _transpose(rows, len(own.ptr) - 1)
    if weight is not None:
        rows, weight = _drop_zeros(rows, weight.double())
    if merged:
        rows, weight = _merge_parallel(rows, weight)
    if weight is None:
        return Table(*rows[:3])
    total, alias = weight.new_empty(len(rows.ptr) - 1), rows.ptr.new_empty((len(weight), 2))
    table = Table(*rows[:3], weight, total, alias)
    cpu_module.build_alias(table, total, alias, torch.get_num_threads())
    return table


def _select(rows: Rows, kept: Tensor) -> Rows:
    before = torch.cat([rows.ptr.new_zeros(1), kept.cumsum(0, dtype=torch.int32)])
    return Rows(before[rows.ptr], rows.neighbor[kept], rows.edge[kept])


def _drop_zeros(rows: Rows, weight: Tensor) -> tuple[Rows, Tensor]:
    """The edges of positive weight, and their weights slot by slot."""
    check_weight_values(weight)
    weight = weight.index_select(0, rows.edge)
    kept = weight > 0
    if not kept.all():
        rows, weight = _select(rows, kept), weight[kept]
    if len(weight) and weight.max() > _LARGEST_WEIGHT:
        weight = (weight * _SHRINK).clamp(min=_SMALLEST_WEIGHT)
    return rows, weight


def _merge_parallel(rows: Rows, weight: Tensor | None) -> tuple[Rows, Tensor | None]:
    """Makes each run of parallel edges one edge with their total weight."""
    is_first = rows.ptr.new_ones(len(rows.edge) + 1, dtype=torch.bool)
    is_first[1:-1] = rows.neighbor[1:] != rows.neighbor[:-1]
    is_first[rows.ptr] = True
    is_first = is_first[:-1]
    if is_first.all():
        return rows, weight
    return _select(rows, is_first), torch.bincount(is_first.cumsum(0) - 1, weight).double()
