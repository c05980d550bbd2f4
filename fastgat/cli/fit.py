"""Training with the GAT paper's early stopping."""

import copy
import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.bench.machine import synchronize
from fastgat.cli import job
from fastgat.cli.checkpoint import Checkpoint
from fastgat.cli.feeds import WholeGraph, gathered
from fastgat.cli.output import progress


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
    """One run. The scores are those of the model kept, from `best_epoch`. ROC AUC needs two classes."""

    test_accuracy: float
    val_accuracy: float
    test_auc: float | None
    val_auc: float | None
    best_epoch: int
    epochs: int
    seconds: float
    seconds_per_epoch: float  # of training, without evaluation


@dataclass
class _Progress:
    """Where a run stands, beside the state of its model, optimiser and stopping rule."""

    epoch: int = 0
    seconds: float = 0.0
    training_seconds: float = 0.0
    best: dict[str, Any] = field(default_factory=dict)


def fit(
    model: nn.Module,
    feed: WholeGraph,
    settings: dict[str, Any],
    *,
    seed: int,
    label: str,
    checkpoint: Checkpoint,
    save_every: int,
) -> Result:
    """Train `model`, restore the weights that validation chose, and only then look at the test nodes."""
    rates = {name: settings[name] for name in ("lr", "weight_decay")}
    optimizer = torch.optim.Adam(model.parameters(), fused=True, **rates)
    stopping, run = EarlyStopping(settings["patience"]), _Progress()
    if saved := checkpoint.progress:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        vars(stopping).update(saved["stopping"])
        run = _Progress(**saved["run"])
    start = time.perf_counter() - run.seconds

    def state() -> dict[str, Any]:
        run.seconds = time.perf_counter() - start
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        return states | {"stopping": vars(stopping), "run": vars(run)}

    with progress(range(run.epoch + 1, settings["epochs"] + 1), label, shown=job.rank() == 0) as bar:
        for run.epoch in bar:
            # Each epoch has a stream of its own, so resuming needs no generator's state.
            torch.manual_seed(int(np.random.SeedSequence([seed, run.epoch, job.rank()]).generate_state(1)[0]))
            began = time.perf_counter()
            _train_epoch(model, optimizer, feed, run.epoch)
            run.training_seconds += time.perf_counter() - began

            loss, accuracy, auc = _evaluate(model, feed, feed.task.val)
            if not math.isfinite(loss):
                raise ValueError(f"training diverged in epoch {run.epoch}; try a lower --lr, or --normalize")
            if stopping.update(loss, accuracy if auc is None else auc):  # Always so in the first epoch.
                weights = copy.deepcopy(model.state_dict())
                run.best = {"epoch": run.epoch, "accuracy": accuracy, "auc": auc, "model": weights}
            bar.set_postfix_str(f"validation loss {loss:.3f}, accuracy {accuracy:.1%}", refresh=False)
            if stopping.exhausted:
                break
            if run.epoch % save_every == 0:
                checkpoint.save(state())

    best, end = run.best, None if stopping.exhausted else copy.deepcopy(state())
    model.load_state_dict(best["model"])
    _, accuracy, auc = _evaluate(model, feed, feed.task.test)
    times = (time.perf_counter() - start, run.training_seconds / run.epoch)
    result = Result(accuracy, best["accuracy"], auc, best["auc"], best["epoch"], run.epoch, *times)
    checkpoint.finish(asdict(result), best["model"], end)
    return result


def roc_auc(score: Tensor, is_positive: Tensor) -> float | None:
    """The chance that a positive outscores a negative, with half for a tie. None if either is missing."""
    positives, negatives = score[is_positive], score[~is_positive].sort().values
    if not len(positives) or not len(negatives):
        return None
    below, up_to = (torch.searchsorted(negatives, positives, right=right) for right in (False, True))
    return int((below + up_to).sum()) / (2 * len(positives) * len(negatives))


def _train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, feed: WholeGraph, epoch: int) -> None:
    model.train()
    for logits, y in feed.train(model, epoch):
        optimizer.zero_grad()
        F.cross_entropy(logits, y, reduction="mean" if job.size() == 1 else "sum").backward()
        if job.size() > 1:
            job.average_gradients(model, len(y))
        optimizer.step()
    synchronize(str(feed.task.y.device))


@torch.no_grad()
def _evaluate(model: nn.Module, feed: WholeGraph, nodes: Tensor) -> tuple[float, float, float | None]:
    """Loss, accuracy and ROC AUC on `nodes`. Ranks must agree on them to the bit, to stop together."""
    model.eval()
    logits, y = gathered(feed.evaluate(model, nodes))
    auc = roc_auc(logits[:, 1] - logits[:, 0], y == 1) if logits.shape[1] == 2 else None
    accuracy = int((logits.argmax(dim=1) == y).sum()) / len(y)
    return job.from_first((float(F.cross_entropy(logits, y)), accuracy, auc))
