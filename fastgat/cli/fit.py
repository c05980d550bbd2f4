"""Training with the GAT paper's early stopping."""

import copy
import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastgat.bench.machine import synchronize
from fastgat.cli import job
from fastgat.cli.checkpoint import Checkpoint
from fastgat.cli.feeds import WholeGraph, gathered
from fastgat.cli.objectives import Scores
from fastgat.cli.output import progress


class EarlyStopping:
    """The rule in the GAT authors' code, which watches validation loss and accuracy together.

    An epoch that matches the best of either resets the wait. One that matches the best of both is kept.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._best_loss, self._best_accuracy = math.inf, -math.inf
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


@dataclass(frozen=True, kw_only=True)
class Result:
    """One run. The scores are those of the model kept, from `best_epoch`, or None if they do not apply."""

    test_accuracy: float | None = None
    val_accuracy: float | None = None
    test_macro_f1: float | None = None
    val_macro_f1: float | None = None
    test_auc: float | None = None
    val_auc: float | None = None
    test_rmse: float | None = None
    val_rmse: float | None = None
    test_mae: float | None = None
    val_mae: float | None = None
    test_r2: float | None = None
    val_r2: float | None = None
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

            loss, scores = _evaluate(model, feed, feed.task.val)
            if not math.isfinite(loss):
                raise ValueError(f"training diverged in epoch {run.epoch}; try a lower --lr")
            if stopping.update(loss, _watched(loss, scores, settings)):  # Always so in the first epoch.
                run.best = {"epoch": run.epoch, "model": copy.deepcopy(model.state_dict()), **scores}
            bar.set_postfix_str(f"validation loss {loss:.3f}", refresh=False)
            if stopping.exhausted:
                break
            if run.epoch % save_every == 0:
                checkpoint.save(state())

    best, end = run.best, None if stopping.exhausted else copy.deepcopy(state())
    model.load_state_dict(best["model"])
    _, scores = _evaluate(model, feed, feed.task.test)
    result = Result(
        **{f"test_{name}": score for name, score in scores.items()},
        **{f"val_{name}": best.get(name) for name in scores},
        best_epoch=best["epoch"],
        epochs=run.epoch,
        seconds=time.perf_counter() - start,
        seconds_per_epoch=run.training_seconds / run.epoch,
    )
    checkpoint.finish(asdict(result), best["model"], end)
    return result


def _watched(loss: float, scores: Scores, settings: dict[str, Any]) -> float:
    """What early stopping watches beside the loss.

    Outside the paper's recipe, only the loss. The ROC AUC can peak in the first epochs, while the model still
    gives all nodes one class, and accuracy favours ignoring a rare class.
    """
    if settings.keys() & {"tabular", "balance", "task"}:
        return -loss
    return next(score for score in (scores["auc"], scores["accuracy"]) if score is not None)


def _train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, feed: WholeGraph, epoch: int) -> None:
    model.train()
    for logits, y in feed.train(model, epoch):
        optimizer.zero_grad()
        losses = feed.task.objective.losses(logits, y)
        (losses.mean() if job.size() == 1 else losses.sum()).backward()
        if job.size() > 1:
            job.average_gradients(model, len(y))
        optimizer.step()
    synchronize(str(feed.task.y.device))


@torch.no_grad()
def _evaluate(model: nn.Module, feed: WholeGraph, nodes: Tensor) -> tuple[float, Scores]:
    """The loss and the scores on `nodes`. Ranks must agree on them to the bit, to stop together."""
    model.eval()
    outputs, objective = gathered(feed.evaluate(model, nodes)), feed.task.objective
    return job.from_first((float(objective.losses(*outputs).mean()), objective.scores(*outputs)))
