"""How a task reaches the model: all of this rank's graph at once, or in sampled mini-batches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastgat.cli import job
from fastgat.cli.task import Task, take_rows
from fastgat.sampling import NeighborLoader

Predictions = Iterator[tuple[Tensor, Tensor]]  # logits and labels


class WholeGraph:
    def __init__(self, task: Task) -> None:
        self.task = task

    def train(self, model: nn.Module, epoch: int) -> Predictions:
        """The predictions of each step of an epoch. Every rank takes equally many steps."""
        return self.evaluate(model, self.task.train)

    def evaluate(self, model: nn.Module, nodes: Tensor) -> Predictions:
        """Predictions that, over all ranks, cover each of `nodes` once."""
        task = self.task
        yield model(task.x, task.graph, task.edge_values)[nodes], task.y[nodes]


class MiniBatches(WholeGraph):
    """Sampled mini-batches. Evaluation samples too, and draws the same neighbours every time."""

    def __init__(self, task: Task, fanouts: list[int], batch_size: int, seed: int) -> None:
        super().__init__(task)
        self._options: dict[str, Any] = {"fanouts": fanouts, "batch_size": batch_size, "seed": seed}
        self._loader = NeighborLoader(task.graph, nodes=task.train, shuffle=True, **self._options)

    def train(self, model: nn.Module, epoch: int) -> Predictions:
        self._loader.set_epoch(epoch)
        return self._predict(model, self._loader)

    def evaluate(self, model: nn.Module, nodes: Tensor) -> Predictions:
        # Shared out here, since a loader may repeat a node to give every rank a batch.
        own = nodes[job.rank() :: job.size()]
        return self._predict(model, NeighborLoader(self.task.graph, nodes=own, world_size=1, **self._options))

    def _predict(self, model: nn.Module, loader: NeighborLoader) -> Predictions:
        x, y, values = self.task.x, self.task.y, self.task.edge_values
        for inputs, outputs, blocks in loader:
            per_block = None if values is None else [values[block.edge_ids] for block in blocks]
            yield model(take_rows(x, inputs), blocks, per_block), y[outputs]


def gathered(predictions: Predictions) -> tuple[Tensor, Tensor]:
    """All ranks' logits and labels, on every host."""
    own = [(logits.cpu(), y.cpu()) for logits, y in predictions]
    logits, y = zip(*(batch for batches in job.from_all(own) for batch in batches), strict=True)
    return torch.cat(logits), torch.cat(y)
