"""Epochs of mini-batches, in one process or shared among the ranks of a job."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fastgat._runtime import describe
from fastgat.graph import Graph
from fastgat.sampling import checks
from fastgat.sampling.neighbors import Batch, BlockSampler
from fastgat.sampling.tables import draw_seed, table_of
from fastgat.sampling.workers import Task, Workers

# The independent streams of one seed and epoch.
_ORDER, _NEIGHBORS = 0, 1


class NeighborLoader:
    """Mini-batches of nodes, each with a sampled bipartite block for every layer of a model.

    Ranks do not communicate. Their shuffle depends only on `seed` (0 if not given) and the epoch, so they
    agree on it even if their generators differ.

    Args:
        graph: a `Graph` that is not bipartite, or a PyG `Data`. Batches are on its device.
        fanouts: incoming edges drawn for each target, first layer first; -1 or None takes them all.
            So the last entry applies to the batch's own nodes.
        nodes: the ids, or a boolean mask, of the nodes to compute. None is all.
        batch_size: output nodes in a batch; the last may have fewer.
        shuffle: take the nodes in a new order each epoch.
        replace, weight: as in `sample_neighbors`. The weights are read once, when the loader is made.
        num_workers: processes that sample ahead. They change no batch.
        seed: makes the batches a function of it and the epoch, whatever the state of torch's generator.
        rank, world_size: this process's share of the nodes. They default to those of `torch.distributed`
            if it is initialised. `world_size=1` takes all the nodes.
        persistent_workers, multiprocessing_context: as in `torch.utils.data.DataLoader`.
    """

    def __init__(
        self,
        graph: Any,
        fanouts: Sequence[int | None],
        nodes: Any = None,
        *,
        batch_size: int = 1024,
        shuffle: bool = False,
        replace: bool = False,
        weight: Any = None,
        num_workers: int = 0,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
    ) -> None:
        graph = _graph_of(graph)
        checks.check_graph(graph, "NeighborLoader")
        sizes = _check_fanouts(fanouts)
        self._nodes = checks.check_nodes(nodes, "nodes", graph.num_dst).numpy()
        self.batch_size = checks.check_integer(batch_size, "batch_size", 1)
        self.shuffle = bool(shuffle)
        self.rank, self.world_size = _check_shard(rank, world_size)
        num_workers = checks.check_integer(num_workers, "num_workers", 0)
        self._seed = None if seed is None else checks.check_integer(seed, "seed", 0)
        table = table_of(graph, checks.check_weight(weight, graph), incoming=True)

        self._sampler = BlockSampler(table, sizes, bool(replace), graph.num_edges)
        self._device = graph.device
        self._first_seed = draw_seed() if self._seed is None else self._seed
        self._epoch, self._epoch_is_set = 0, False
        self._workers = None
        if num_workers:
            self._workers = Workers(
                self._sampler,
                num_workers=num_workers,
                persistent_workers=persistent_workers,
                multiprocessing_context=multiprocessing_context,
            )

    def __len__(self) -> int:
        """The number of batches in an epoch, which is the same on every rank."""
        return -(-len(self._nodes) // (self.world_size * self.batch_size))

    def set_epoch(self, epoch: int) -> None:
        """Make each iteration give the batches of `epoch`, until the next call.

        They depend only on `epoch` and on `seed` or, without one, torch's generator when the loader was made.
        """
        self._epoch, self._epoch_is_set = checks.check_integer(epoch, "epoch", 0), True

    def sample(self, nodes: Any) -> Batch:
        """One batch for any ids or mask, drawn in this process from torch's generator."""
        ids = checks.check_nodes(nodes, "nodes", len(self._sampler.table.ptr) - 1)
        return self._deliver(self._sampler.sample(ids, draw_seed()))

    def __iter__(self) -> Iterator[Batch]:
        # Not a generator function: the epoch's seed is drawn when it starts, not with its first batch.
        tasks = self._next_epoch()
        if self._workers:
            return map(self._deliver, self._workers.run(tasks))
        return (self._deliver(self._sampler.sample(torch.from_numpy(ids), seed)) for ids, seed in tasks)

    def _deliver(self, batch: Batch) -> Batch:
        return batch if self._device.type == "cpu" else batch.to(self._device)

    def _next_epoch(self) -> Iterator[Task]:
        repeatable = self._epoch_is_set or self._seed is not None
        key = (self._first_seed, self._epoch) if repeatable else (draw_seed(), 0)
        # Ranks must agree on the order without talking, and their generators may differ.
        order_key = key if self.world_size == 1 else (self._seed or 0, self._epoch)
        if not self._epoch_is_set:
            self._epoch += 1
        nodes = _stream(order_key, _ORDER).permutation(self._nodes) if self.shuffle else self._nodes
        seeds = _stream(key, _NEIGHBORS, self.rank).integers(2**62, size=len(self)).tolist()
        return zip(self._own_batches(nodes), seeds, strict=True)

    def _own_batches(self, nodes: np.ndarray) -> Iterator[np.ndarray]:
        """This rank's batches, none empty: a rank that is a node short takes one from the batch before, or
        repeats one.
        """
        own, count = np.ascontiguousarray(nodes[self.rank :: self.world_size]), len(self)
        if len(own) < count:
            own = np.append(own, nodes[self.rank % len(nodes)])
        begin = 0
        for later in reversed(range(count)):
            end = min(begin + self.batch_size, len(own) - later)
            yield own[begin:end]
            begin = end


def _graph_of(data: Any) -> Any:
    """The edges of a PyG `Data`, in its own order. Anything else is handed back."""
    pyg: Any = sys.modules.get("torch_geometric.data")
    if pyg is not None and isinstance(data, pyg.HeteroData):
        raise TypeError("graph must have one type of node and edge, got a HeteroData: call to_homogeneous()")
    if pyg is None or not isinstance(data, pyg.Data):
        return data
    if data.edge_index is not None:
        return Graph.from_edge_index(data.edge_index, data.num_nodes)
    adj = getattr(data, "adj_t", None)
    if not isinstance(adj, torch.Tensor) or adj.layout not in (torch.sparse_coo, torch.sparse_csr):
        raise ValueError("graph is a Data with neither an edge_index nor a COO or CSR tensor as adj_t")
    # As in PyG, every stored entry is an edge, whatever its value.
    return Graph.from_edge_index(adj.to_sparse_coo().coalesce().indices().flip(0), data.num_nodes)


def _stream(key: tuple[int, int], *purpose: int) -> np.random.Generator:
    seed, epoch = key
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, *purpose)))


def _check_fanouts(fanouts: Any) -> tuple[int, ...]:
    if isinstance(fanouts, torch.Tensor | np.ndarray):
        fanouts = fanouts.tolist()
    if isinstance(fanouts, str | bytes) or not isinstance(fanouts, Sequence):
        raise TypeError(f"fanouts must be a list with an integer for each layer, got {describe(fanouts)}")
    if not fanouts:
        raise ValueError("fanouts must have an entry for each layer, but it is empty")
    return tuple(checks.check_fanout(fanout, f"fanouts[{i}]") for i, fanout in enumerate(fanouts))


def _check_shard(rank: Any, world_size: Any) -> tuple[int, int]:
    in_job = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if in_job else 1
    world_size = checks.check_integer(world_size, "world_size", 1)
    if rank is None and world_size > 1 and not in_job:
        raise ValueError(f"world_size is {world_size} and torch.distributed is not initialised, so give rank")
    if rank is None:
        rank = dist.get_rank() if world_size > 1 else 0
    rank = checks.check_integer(rank, "rank", 0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, which is {world_size}, got {rank}")
    return rank, world_size
