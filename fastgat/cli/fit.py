"""Full-graph training with the GAT paper's early stopping."""

import copy
import math
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.cli.output import progress
from fastgat.cli.task import Task


class EarlyStopping:
    """The rule in the GAT authors' code, which watches validation loss and accuracy together.

    An epoch that matches the best of either resets the wait. One that matches the best of both is kept.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._best_loss, self._best_accuracy = math.inf, 0.0
        self._waited = 0

    def update(self, loss: float, accuracy: float) -> bool:
        """Record an epoch, and say whether its model is the one to keep."""
        best = (loss <= self._best_loss, accuracy >= self._best_accuracy)
        self._best_loss, self._best_accuracy = min(loss, self._best_loss), max(accuracy, self._best_accuracy)
        self._waited = 0 if any(best) else self._waited + 1
        return all(best)

    @property
    def exhausted(self) -> bool:
        return self._waited >= self._patience


@dataclass(frozen=True)
class Result:
    """One run. The accuracies are those of the model kept, from `best_epoch`."""

    test_accuracy: float
    val_accuracy: float
    best_epoch: int
    epochs: int
    seconds: float


def fit(
    model: nn.Module, optimizer: torch.optim.Optimizer, task: Task, *, epochs: int, patience: int, label: str
) -> Result:
    """Train `model`, restore the weights that validation chose, and only then look at the test nodes."""
    start = time.perf_counter()
    stopping = EarlyStopping(patience)
    with progress(range(1, epochs + 1), label) as bar:
        for epoch in bar:
            model.train()
            optimizer.zero_grad()
            F.cross_entropy(model(task.x, task.graph)[task.train], task.y[task.train]).backward()
            optimizer.step()

            loss, accuracy = _evaluate(model, task, task.val)
            if not math.isfinite(loss):
                raise ValueError(f"training diverged in epoch {epoch}; try a lower --lr, or --normalize")
            if stopping.update(loss, accuracy):  # Always so in the first epoch.
                best_epoch, val_accuracy, weights = epoch, accuracy, copy.deepcopy(model.state_dict())
            bar.set_postfix_str(f"validation loss {loss:.3f}, accuracy {accuracy:.1%}", refresh=False)
            if stopping.exhausted:
                break
    model.load_state_dict(weights)
    _, test_accuracy = _evaluate(model, task, task.test)
    return Result(test_accuracy, val_accuracy, best_epoch, epoch, time.perf_counter() - start)


@torch.no_grad()
def _evaluate(model: nn.Module, task: Task, nodes: Tensor) -> tuple[float, float]:
    """Loss and accuracy on `nodes`."""
    model.eval()
    logits, y = model(task.x, task.graph)[nodes], task.y[nodes]
    return float(F.cross_entropy(logits, y)), int((logits.argmax(dim=1) == y).sum()) / len(nodes)
