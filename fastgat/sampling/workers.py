"""Sampling in DataLoader workers. A batch travels as one tensor, which is one piece of shared memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastgat.graph.structure import Structure
from fastgat.sampling.neighbors import Batch, BlockSampler
from fastgat.sampling.tables import sampled_graph

Task = tuple[np.ndarray, int]  # int32 node ids, and a seed
_Packed = tuple[Tensor, list[int], list[bool]]  # all arrays joined, their sizes, and each `has_empty_rows`


class Workers:
    """Runs tasks in other processes, and returns their batches in order."""

    def __init__(self, sampler: BlockSampler, **options: Any) -> None:
        self._num_edges = sampler.num_edges
        self._epoch = _Epoch()
        self._loader = DataLoader(
            _Batches(sampler),
            batch_size=None,
            sampler=self._epoch,
            collate_fn=_pack,
            # Drawing the workers' seeds from the default generator would change the caller's later draws.
            generator=torch.Generator(),
            **options,
        )

    def run(self, tasks: Iterable[Task]) -> Iterator[Batch]:
        self._epoch.tasks = list(tasks)
        return (_unpack(packed, self._num_edges) for packed in self._loader)


class _Epoch:
    """The DataLoader's sampler. An iteration that has begun keeps its tasks when they are replaced."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)


class _Batches(Dataset):
    def __init__(self, sampler: BlockSampler) -> None:
        self.sampler = sampler

    def __getitem__(self, task: Task) -> Batch:
        return self.sampler.sample(torch.from_numpy(task[0]), task[1])


def _pack(batch: Any) -> _Packed:
    structures = [block._rows() for block in batch.blocks]
    parts = [batch.input_nodes.int(), *(tensor for s in structures for tensor in s.tensors())]
    return torch.cat(parts), [len(part) for part in parts], [s.has_empty_rows for s in structures]


@torch.inference_mode(False)
def _unpack(packed: _Packed, num_edges: int) -> Batch:
    """The inverse of `_pack`. It copies, since a kept view of shared memory holds a file descriptor open."""
    flat, sizes, has_empty_rows = packed
    nodes, *parts = (part.clone() for part in flat.split(sizes))
    each, blocks = len(parts) // len(has_empty_rows), []
    for layer, flag in enumerate(has_empty_rows):
        structure = Structure.of(parts[layer * each : (layer + 1) * each], flag)
        blocks.append(sampled_graph(structure, num_edges, targets_are_sources=True))
    return Batch(nodes.long(), nodes[: blocks[-1].num_dst].long(), blocks)
