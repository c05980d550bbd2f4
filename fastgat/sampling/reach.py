"""Neighbourhoods wider than one step: by distance, or by the visits of random walks.

A result that is far too large is refused at once, after a trial on a few targets. Otherwise the search stops
when it passes the limit.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.graph import Graph
from fastgat.graph.structure import MAX_COUNT
from fastgat.sampling import checks
from fastgat.sampling.tables import new_graph, new_ids, table_of
from fastgat.sampling.walks import prepare_walks

# A result that may not fit is first tried on this many random targets. If a share s of them have n sources
# or more, so do s / _PILOT_MARGIN of all targets: with _PILOT_WITNESSES of them or more, Chernoff's bound
# puts the chance of a wrong refusal below 1e-14.
_PILOT_TARGETS = 512
_PILOT_WITNESSES = 64
_PILOT_MARGIN = 4

_Kernel = Callable[[tuple[Any, ...]], tuple[Tensor, Tensor] | None]


def k_hop(graph: Graph, k: int, *, max_neighbors: int | None = None) -> tuple[Graph, Tensor]:
    """Connect each node to every other node from which a path of at most `k` edges leads to it.

    Args:
        graph: not bipartite.
        k: the longest distance.
        max_neighbors: keep only so many sources for each node, the nearest. Ties go to the first that a
            breadth-first search meets, taking edges in the order of `graph.edge_index`.

    Returns:
        The graph, and each edge's distance as int64 `[E]`, from 1 to `k`.
    """
    checks.check_graph(graph, "k_hop")
    k = min(checks.check_integer(k, "k", 1), MAX_COUNT)
    per_target = _cap(max_neighbors, "max_neighbors")
    table = table_of(graph, incoming=True)
    remedy = f"{'set' if max_neighbors is None else 'lower'} max_neighbors, or lower k"

    def kernel(search: tuple[Any, ...]) -> Any:
        return cpu_module.k_hop(table, search, k, torch.get_num_threads())

    return _collect(graph, kernel, per_target, (torch.int64, torch.int64), remedy)


def walk_diffusion(
    graph: Graph,
    length: int,
    walks_per_node: int,
    *,
    top_k: int | None = None,
    weight: Any = None,
    p: float = 1.0,
    q: float = 1.0,
) -> tuple[Graph, Tensor]:
    """Connect each node to the other nodes that its random walks visit.

    The walks are those of `random_walks` on the reversed graph, so that messages flow along the edges.
    They are counted as they go, and never stored.

    Args:
        graph: not bipartite.
        length: steps in each walk.
        walks_per_node: walks that start at each node.
        top_k: keep only so many sources for each node, the most visited. Their shares do not change.
        weight, p, q: as in `random_walks`.

    Returns:
        The graph, and `[E]` in the default dtype: each source's share of its target's visits to other nodes.
    """
    checks.check_graph(graph, "walk_diffusion")
    length = checks.check_integer(length, "length", 1, MAX_COUNT)
    walks = checks.check_integer(walks_per_node, "walks_per_node", 1, MAX_COUNT)
    per_target = min(_cap(top_k, "top_k"), length * walks)
    table, rule = prepare_walks(graph, length, weight, p, q, incoming=True)
    remedy = f"{'set' if top_k is None else 'lower'} top_k, or lower length or walks_per_node"

    def kernel(search: tuple[Any, ...]) -> Any:
        return cpu_module.walk_diffusion(table, search, rule, walks, torch.get_num_threads())

    return _collect(graph, kernel, per_target, (torch.float64, torch.get_default_dtype()), remedy)


def _cap(count: Any, name: str) -> int:
    return MAX_COUNT if count is None else checks.check_integer(count, name, 1)


@torch.inference_mode(False)
def _collect(
    graph: Graph, kernel: _Kernel, per_target: int, dtypes: tuple[torch.dtype, torch.dtype], remedy: str
) -> tuple[Graph, Tensor]:
    """Runs a kernel over all targets. `dtypes` are those of its values and of the result's."""
    num_nodes = graph.num_dst
    per_target = max(min(per_target, num_nodes - 1), 0)
    limit = checks.room(num_nodes * per_target, checks.EDGE_BYTES)
    if limit < num_nodes * per_target and _surely_exceeds(limit, kernel, num_nodes, per_target):
        raise checks.too_many_edges(limit, remedy)

    def allocate(count: int) -> tuple[Tensor, Tensor]:
        return new_ids(count), torch.empty(count, dtype=dtypes[0], device="cpu")

    ptr = new_ids(num_nodes + 1).zero_()
    found = kernel((checks.check_nodes(None, "nodes", num_nodes), per_target, limit, ptr[1:], allocate))
    if found is None:
        raise checks.too_many_edges(limit, remedy)
    source, value = found
    wide = new_graph(ptr.cumsum(0, dtype=torch.int32), source, num_nodes, None, len(source))
    return wide.to(graph.device), value.to(dtypes[1]).to(graph.device)


def _surely_exceeds(limit: int, kernel: _Kernel, num_nodes: int, per_target: int) -> bool:
    """Whether a lower bound on the result's edges is above `limit`. A mean would be misled by a few hubs."""
    if num_nodes < _PILOT_TARGETS * _PILOT_MARGIN:  # the whole search is as quick as a trial
        return False
    allowed = limit * _PILOT_TARGETS * _PILOT_MARGIN // num_nodes
    per_target = min(per_target, allowed // _PILOT_WITNESSES + 1)  # looking further would prove no more
    private = torch.Generator().manual_seed(0)
    targets = torch.randint(num_nodes, (_PILOT_TARGETS,), generator=private, dtype=torch.int32, device="cpu")
    sizes = new_ids(_PILOT_TARGETS)
    kernel((targets, per_target, _PILOT_TARGETS * per_target, sizes, None))
    ranked = enumerate(sorted(sizes.tolist(), reverse=True), 1)
    return any(rank * size > allowed for rank, size in ranked if rank >= _PILOT_WITNESSES)
