"""Trains a stock model and its accelerated copy side by side, for hetero_papers.py and molecules.py."""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastgat


class Task(NamedTuple):
    make_model: Callable[[], nn.Module]
    batches: Callable[[], Iterable[Any]]  # of one epoch
    loss: Callable[[nn.Module, Any], Tensor]
    scores: Callable[[nn.Module], tuple[float, float]]  # on the validation set and on the test set
    learning_rate: float
    weight_decay: float = 0.0


def parse(description: str | None, file: str, epochs: int, argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help=file)
    parser.add_argument("--epochs", type=int, default=epochs, help=f"default: {epochs}")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each model (default: 1)")
    arguments = parser.parse_args(argv)
    if min(arguments.epochs, arguments.seeds) < 1:
        parser.error("--epochs and --seeds must be at least 1")
    return arguments


def compare(task: Task, metric: str, epochs: int, seeds: int) -> None:
    """Both models start from the same weights, and take turns on the same batches."""
    tests: dict[str, list[float]] = {"stock": [], "accelerated": []}
    seconds: dict[str, list[float]] = {name: [] for name in tests}
    for seed in range(seeds):
        torch.manual_seed(seed)
        stock = task.make_model()
        models = {"stock": stock, "accelerated": fastgat.accelerate(copy.deepcopy(stock), verbose=seed == 0)}
        optimizers = {
            name: torch.optim.Adam(model.parameters(), task.learning_rate, weight_decay=task.weight_decay)
            for name, model in models.items()
        }
        history: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
        for _ in range(epochs):
            for batch in task.batches():
                for name, model in models.items():
                    model.train()
                    start = perf_counter()
                    optimizers[name].zero_grad()
                    task.loss(model, batch).backward()
                    optimizers[name].step()
                    seconds[name].append(perf_counter() - start)
            with torch.no_grad():
                for name, model in models.items():
                    history[name].append(task.scores(model.eval()))
        for name in models:
            tests[name].append(max(history[name], key=lambda scores: scores[0])[1])

    print(f"\n{'model':<13}{'ms a step':>9}  test {metric} at the best validation epoch")
    for name, found in tests.items():
        spread = f" ± {100 * statistics.stdev(found):.1f}" if seeds > 1 else ""
        step, score = 1e3 * statistics.median(seconds[name]), 100 * statistics.mean(found)
        print(f"{name:<13}{step:9.1f}  {score:.1f}{spread}")
