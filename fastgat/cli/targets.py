"""The labels that `fastgat train` learns from, or why they will not do."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastgat.data.graph_data import GraphData
from fastgat.data.text import FEW, is_number, looks_like_number, shown, whole_number

_ADVICE = "pass --task regression for a quantity, or --task classification"
# With more distinct labels than this, whole numbers may be a quantity even if they count from 0 or 1.
_MOST_IN_TABLE, _MOST_IN_ARRAY = 50, 100


class Targets(NamedTuple):
    y: Tensor  # classes from 0 and -1 for none, or a quantity in float64 and NaN for none
    class_names: tuple[str, ...]  # empty for a quantity
    unlabelled: dict[str, int]  # the nodes without a label, by its spelling

    @property
    def groups(self) -> Tensor:
        """The groups within which a split is drawn: the classes, or one for a quantity. -1 is no label."""
        return self.y if self.class_names else -self.y.isnan().long()


def read_targets(data: GraphData, task: str | None, spellings: list[str] | None) -> Targets:
    y = _one_for_each_node(data)
    if data.unlabelled is not None:  # The reader has acted on the spellings.
        is_none, unlabelled = y.isnan() if task == "regression" else y < 0, data.unlabelled
    else:
        is_none = y.isnan() | (y < 0 if spellings is None and task != "regression" else False)
        for number in filter(is_number, spellings or ()):
            is_none |= y == float(number)
        unlabelled = Counter(f"{label:g}" for label in y[is_none].tolist())
    if y[~is_none].isinf().any():
        raise ValueError("the labels (y) hold infinity")
    if task == "regression":
        if data.class_names is not None:
            raise ValueError("--task regression needs numbers, and the labels are classes")
        return Targets(y.double().masked_fill(is_none, math.nan), (), dict(unlabelled))

    labels, classes, counts = y[~is_none].unique(return_inverse=True, return_counts=True)
    if task is None and (labels % 1 != 0).any():
        raise ValueError(f"the labels (y) hold fractions; {_ADVICE}")
    names = data.class_names or tuple(
        f"{label:g}" if label % 1 else str(int(label)) for label in labels.tolist()
    )
    if len(labels) < 2:
        raise ValueError(f"train needs at least two classes, and y has {len(labels)}{about(unlabelled)}")
    if task is None and _are_amounts(names, counts.numpy(), data.feature_names is not None):
        raise ValueError(f"the labels are {len(names):,} numbers from {names[0]} to {names[-1]}; {_ADVICE}")
    return Targets(torch.full(y.shape, -1).masked_scatter(~is_none, classes), names, dict(unlabelled))


def spelt(unlabelled: dict[str, int]) -> str:
    """The counts of unlabelled nodes in words, such as `12 empty, 3 as 'NA'`."""
    commonest = Counter(unlabelled).most_common()
    return ", ".join(f"{count:,} {f'as {shown(word)}' if word else 'empty'}" for word, count in commonest)


def about(unlabelled: dict[str, int]) -> str:
    """The end of a message whose cause may be a class that was taken for no label."""
    if not any(unlabelled):
        return ""
    return f"; of all nodes, these are unlabelled: {spelt(unlabelled)} (--unlabelled lists the spellings)"


def _one_for_each_node(data: GraphData) -> Tensor:
    if data.y is None:
        is_table = data.feature_names is not None
        advice = "name their column with --label" if is_table else "give them with --nodes"
        raise ValueError(f"there are no labels (y) to train on; {advice}")
    if len(data.y) != data.graph.num_dst:
        raise ValueError("y labels whole graphs, and train labels nodes")
    if data.y.numel() != len(data.y):
        raise ValueError(f"y has shape {list(data.y.shape)}, and train needs one class for each node")
    return data.y.flatten()


def _are_amounts(names: tuple[str, ...], counts: np.ndarray, is_table: bool) -> bool:
    """Whether sorted labels with these numbers of nodes look like a count or a measure."""
    if len(names) <= FEW or not all(map(looks_like_number, names)):
        return False
    first, last = (whole_number(name) or 0 for name in (names[0], names[-1]))
    are_numbered = first in (0, 1) and 0 < last <= 1.25 * len(names)
    if not are_numbered or len(names) > (_MOST_IN_TABLE if is_table else _MOST_IN_ARRAY):
        return True
    # An amount's neighbouring values are about equally common, and thin out. That is tested only in a table,
    # since published arrays may number their classes by size.
    centred = counts - counts.mean()
    is_smooth = centred[1:] @ centred[:-1] > 0.6 * (centred @ centred)
    return bool(is_table and is_smooth and counts.max() > 10 * counts.min())
