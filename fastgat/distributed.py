"""One graph over several processes, on `torch.distributed`.

`make_shard` and `shard_graph` are collective: every rank of the group calls them, and if one has bad
arguments, all raise.

In float32, a rank with r remote nodes that sends s rows sends these bytes in a training step, and receives as
many. The parameters' gradients are all-reduced besides.

    GAT           4 (s + r)(H·D + H)
    GATv2         4 (s + r) H·D, and twice that with `value_dropout`
    dot product   8 (s + r) H·D
    aggregate     4 (s + r) F

The limit of 2³¹ - 2 nodes and edges applies to each shard. Between machines, GLOO_SOCKET_IFNAME or
NCCL_SOCKET_IFNAME picks the network interface.
"""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastgat._runtime import describe
from fastgat.graph import Graph
from fastgat.graph.shard import Routes, Shard
from fastgat.sampling.checks import check_integer

__all__ = ["Shard", "balanced_ranges", "make_shard", "shard_graph"]

_IDS = (torch.int32, torch.int64)

# The first optimiser imports torch.distributed.nn, whose default arguments keep any world group that exists
# by then alive. That group's threads would outlive Python, and one that is still freeing a tensor aborts the
# process. So it is imported early.
if dist.is_available() and not dist.is_initialized():
    importlib.import_module("torch.distributed.nn")


def balanced_ranges(in_degree: Tensor, parts: int, *, node_cost: int = 4) -> list[range]:
    """Cut the nodes into `parts` ranges with about equally many incoming edges.

    Each node counts as `node_cost` further edges, for its own rows. Without that, a range of nodes with few
    edges would hold far more than its share of the features.
    """
    parts, node_cost = check_integer(parts, "parts", 1), check_integer(node_cost, "node_cost", 0)
    if not _is_ids(in_degree, 1) or (in_degree < 0).any():
        raise ValueError(f"in_degree must hold a count for each node, got {describe(in_degree)}")
    cost = in_degree.cpu().long() + node_cost
    # A node goes to the part in which its middle lies. Doubling keeps that in whole numbers.
    middles, total = 2 * cost.cumsum(0) - cost, int(cost.sum())
    cuts = torch.searchsorted(middles, torch.tensor([2 * total * k // parts for k in range(parts)])).tolist()
    return [range(begin, end) for begin, end in zip(cuts, [*cuts[1:], len(cost)], strict=True)]


@torch.inference_mode(False)
def shard_graph(graph: Graph, partition: Tensor | None = None, *, group: Any = None) -> Shard:
    """This rank's part of a graph that every rank has. Its `edge_ids` are positions in `graph.edge_index`.

    Args:
        graph: not bipartite. It may be on the host while the group works on GPUs, and be freed afterwards.
        partition: `[N]`, the rank that owns each node. By default, `balanced_ranges`.
    """
    device = _device_of(group)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    with _raising_everywhere(group, device):
        if type(graph) is not Graph:
            raise TypeError(f"graph must be a whole Graph, got {describe(graph)}")
        if graph.num_src != graph.num_dst or graph.batch_shape:
            raise ValueError(f"graph must be one graph on one set of nodes, got {graph}")
        if partition is None:
            own = balanced_ranges(graph.in_degree, ranks)[rank]
            is_own = torch.zeros(graph.num_dst, dtype=torch.bool, device=graph.device)
            is_own[own.start : own.stop] = True
        else:
            _check_partition(partition, graph.num_dst, ranks)
            is_own = partition.to(graph.device) == rank
    edge_index = graph._rows().edge_index()
    kept = is_own[edge_index[1]].nonzero().flatten()
    shard = make_shard(edge_index[:, kept], is_own.nonzero().flatten(), group=group)
    origin = kept.to(shard.device, torch.int32)
    structure = shard._rows()._replace(origin=origin)
    return replace(
        shard, _structure=structure, _given=origin.new_empty((graph.num_edges, 0)), _looped=graph._looped
    )


@torch.inference_mode(False)
def make_shard(edge_index: Tensor, nodes: Tensor | range, *, group: Any = None) -> Shard:
    """A shard from what this rank alone knows. No rank holds anything of the whole graph's size.

    Args:
        edge_index: `[2, E]`, all edges into `nodes`, in the ids of the whole graph. Their order is kept.
        nodes: the ids that this rank owns, in the order of its rows of features. Ids are any int64.

    Returns:
        A shard on the device of `edge_index` or, under NCCL, on the current GPU.
    """
    device = _device_of(group)
    with _raising_everywhere(group, device):
        if isinstance(nodes, range):
            nodes = torch.arange(len(nodes)) * nodes.step + nodes.start
        if not _is_ids(nodes, 1):
            raise TypeError(f"nodes must be a range or an integer tensor of ids, got {describe(nodes)}")
        if not _is_ids(edge_index, 2) or len(edge_index) != 2:
            raise TypeError(f"edge_index must be an int32 or int64 tensor [2, E], got {describe(edge_index)}")
        home = edge_index.device if device.type == "cpu" else device
        nodes, (src, dst) = nodes.to(device, torch.int64, copy=True), edge_index.to(device)
        local = torch.stack([_find(nodes, src), _find(nodes, dst)])
        if (local[1] < 0).any():
            raise ValueError(f"edge_index has the target {int(dst[local[1] < 0][0])}, which is not in nodes")
        is_remote = local[0] < 0
        remote, which = src[is_remote].long().unique(return_inverse=True)

    owner, position = _look_up(nodes, remote, group)
    order, receive_counts = _by_rank(owner, group)
    sent, send_counts = _deliver(position[order], receive_counts, group)
    with _raising_everywhere(group, device):
        local[0, is_remote] = len(nodes) + order.argsort()[which]
        graph = Graph.from_edge_index(local, (len(nodes) + len(remote), len(nodes)))
    graph = replace(graph, targets_are_sources=True)
    routes = Routes(sent, send_counts, receive_counts, group)
    return Shard(**vars(graph), nodes=nodes, remote_nodes=remote[order], _routes=routes).to(home)


def _look_up(nodes: Tensor, wanted: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """The owner of each wanted node, and its position there. Rank `id % ranks` keeps the entry for `id`."""
    ranks = dist.get_world_size(group)
    rank = torch.full_like(nodes, dist.get_rank(group))
    entries = torch.stack([nodes, rank, torch.arange(len(nodes), device=nodes.device)], dim=1)
    order, counts = _by_rank(nodes % ranks, group)
    directory, _ = _deliver(entries[order], counts, group)
    order, counts = _by_rank(wanted % ranks, group)
    asked, asked_counts = _deliver(wanted[order], counts, group)
    with _raising_everywhere(group, nodes.device):
        ids, repeats = directory[:, 0].unique(return_counts=True)
        if (repeats > 1).any():
            raise ValueError(f"node {int(ids[repeats > 1][0])} is in nodes twice, on one rank or on two")
        found = _find(directory[:, 0], asked)
        if (found < 0).any():
            raise ValueError(f"edge_index has the source {int(asked[found < 0][0])}, which no rank owns")
    answers = _deliver(directory[found, 1:], asked_counts, group)[0][order.argsort()]
    return answers[:, 0], answers[:, 1]


def _find(ids: Tensor, wanted: Tensor) -> Tensor:
    """The position in `ids` of each that is wanted, or -1."""
    if not len(ids):
        return torch.full_like(wanted, -1, dtype=torch.int64)
    ids, order = ids.contiguous().sort()
    at = torch.searchsorted(ids, wanted.long().contiguous()).clamp_(max=len(ids) - 1)
    return order[at].masked_fill_(ids[at] != wanted, -1)


def _by_rank(rank: Tensor, group: Any) -> tuple[Tensor, list[int]]:
    return rank.argsort(stable=True), rank.bincount(minlength=dist.get_world_size(group)).tolist()


def _deliver(rows: Tensor, counts: list[int], group: Any) -> tuple[Tensor, list[int]]:
    """Send the next `counts[r]` rows to each rank r. Returns what arrives, and how much from each."""
    arriving = rows.new_empty(len(counts))
    dist.all_to_all_single(arriving, rows.new_tensor(counts), group=group)
    received = rows.new_empty((int(arriving.sum()), *rows.shape[1:]))
    dist.all_to_all_single(received, rows.contiguous(), arriving.tolist(), counts, group)
    return received, arriving.tolist()


@contextlib.contextmanager
def _raising_everywhere(group: Any, device: torch.device) -> Iterator[None]:
    """Raise any rank's error on all of them. A rank that raised alone would leave the others waiting."""
    error = None
    try:
        yield
    except (TypeError, ValueError) as caught:
        error = type(caught)(f"on rank {dist.get_rank(group)}: {caught}")
    failed = torch.tensor([int(error is not None)], device=device)
    dist.all_reduce(failed, group=group)
    if failed:
        errors: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(errors, error, group)
        raise next(error for error in errors if error is not None)


def _device_of(group: Any) -> torch.device:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("a shard needs a process group: call torch.distributed.init_process_group first")
    on_host = "gloo" in dist.get_backend(group) or not torch.cuda.is_available()
    return torch.device("cpu") if on_host else torch.device("cuda", torch.cuda.current_device())


def _is_ids(tensor: Any, dims: int) -> bool:
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return is_dense and tensor.dtype in _IDS and tensor.dim() == dims


def _check_partition(partition: Any, num_nodes: int, ranks: int) -> None:
    if not _is_ids(partition, 1) or len(partition) != num_nodes:
        raise ValueError(f"partition must be an integer tensor [{num_nodes}], got {describe(partition)}")
    if (is_bad := (partition < 0) | (partition >= ranks)).any():
        node = int(is_bad.nonzero()[0])
        raise ValueError(f"partition gives node {node} to rank {int(partition[node])}, but there are {ranks}")
