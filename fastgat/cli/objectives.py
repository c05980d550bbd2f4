"""What a model is trained to predict, and how it is scored: a class or a quantity for each node."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Scores = dict[str, float | None]
# A class is rare if the largest has over this many times its training nodes.
_RARE = 4
# A class's weight is at most this times its nodes: one or two nodes teach little, and would distort the rest.
_MOST_WEIGHT = 10


@dataclass(frozen=True)
class Classes:
    """A class for each node. `weights` has each class's weight in the loss, or is None if all count alike."""

    names: tuple[str, ...]
    weights: tuple[float, ...] | None = None

    def losses(self, logits: Tensor, y: Tensor) -> Tensor:
        weights = None if self.weights is None else logits.new_tensor(self.weights)
        return F.cross_entropy(logits, y, weights, reduction="none")

    def scores(self, logits: Tensor, y: Tensor) -> Scores:
        auc = roc_auc(logits[:, 1] - logits[:, 0], y == 1) if len(self.names) == 2 else None
        return {**self._of_guesses(logits.argmax(dim=1), y), "auc": auc}

    def baseline(self, known: Tensor, y: Tensor) -> Scores:
        """The scores of always answering the largest class among the `known` labels."""
        return self._of_guesses(known.bincount().argmax().expand(len(y)), y)

    def _of_guesses(self, guesses: Tensor, y: Tensor) -> Scores:
        hits, guessed, true = (c.bincount(minlength=len(self.names)) for c in (y[guesses == y], guesses, y))
        # The F1 of a class that is neither there nor guessed is NaN.
        f1 = (2 * hits.double() / (guessed + true)).nanmean()
        return {"accuracy": int(hits.sum()) / len(y), "macro_f1": float(f1)}


@dataclass(frozen=True)
class Quantity:
    """A number for each node, predicted standardised by the training nodes' `mean` and `std`."""

    mean: float
    std: float

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs[:, 0] - y).square()

    def scores(self, outputs: Tensor, y: Tensor) -> Scores:
        """RMSE and MAE in the label's units, and R²."""
        errors = (outputs[:, 0] - y).double()
        squared, variance = float(errors.square().mean()), float(y.double().var(correction=0))
        r2 = 1 - squared / variance if variance else None
        return {"rmse": self.std * math.sqrt(squared), "mae": self.std * float(errors.abs().mean()), "r2": r2}

    def baseline(self, known: Tensor, y: Tensor) -> Scores:
        """The scores of always answering the mean of the `known` labels."""
        return self.scores(known.mean().expand(len(y), 1), y)

    def in_units(self, outputs: Tensor) -> Tensor:
        """The predictions in the label's units, without the digits that the model's float32 does not hold."""
        values = outputs[:, 0].double() * self.std + self.mean
        return values.round(decimals=5 - math.floor(math.log10(self.std)))


Objective = Classes | Quantity


def balancing_weights(y: Tensor, classes: int) -> tuple[float, ...] | None:
    """Weights that make each rare class in `y` count as much as the largest. Their mean over `y` is 1."""
    counts = y.bincount(minlength=classes).double()
    is_rare = (counts > 0) & (_RARE * counts < counts.max())
    weights = (counts.max() / counts).minimum(_MOST_WEIGHT * counts).where(is_rare, 1)
    return tuple((weights * len(y) / (weights * counts).sum()).tolist()) if is_rare.any() else None


def roc_auc(score: Tensor, is_positive: Tensor) -> float | None:
    """The chance that a positive outscores a negative, with half for a tie. None if either is missing."""
    positives, negatives = score[is_positive], score[~is_positive].sort().values
    if not len(positives) or not len(negatives):
        return None
    below, up_to = (torch.searchsorted(negatives, positives, right=right) for right in (False, True))
    return int((below + up_to).sum()) / (2 * len(positives) * len(negatives))
