"""Split labelled nodes into training, validation and test sets."""

import torch
from torch import Tensor

# The sizes of the public splits of Cora, Citeseer and Pubmed.
TRAIN_PER_CLASS = 20
VAL_NODES = 500
TEST_NODES = 1000
# The share of a user's labelled nodes that validates, and the share that tests.
HELD_OUT = 0.2


def random_split(y: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw disjoint masks: 20 nodes of each class to train on, 500 to validate and 1,000 to test.

    A small class gives a third of its nodes to training, and a small graph shares out the rest one to two.
    A node with a negative label is unlabelled, and in no mask.
    """
    order = _shuffled(y, seed)
    train, val, test = (torch.zeros(len(y), dtype=torch.bool) for _ in range(3))
    for label in y[order].unique():
        members = order[y[order] == label]
        train[members[: min(TRAIN_PER_CLASS, max(1, len(members) // 3))]] = True
    rest = order[~train[order]]
    num_val = min(VAL_NODES, (len(rest) + 1) // 3)
    val[rest[:num_val]] = True
    test[rest[num_val : num_val + TEST_NODES]] = True
    return train, val, test


def proportional_split(y: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw masks of 60%, 20% and 20% of each class. A class of one or two nodes only trains."""
    order, part = _shuffled(y, seed), torch.full((len(y),), -1)
    for label in y[order].unique():
        members = order[y[order] == label]
        held = round(HELD_OUT * len(members))
        part[members], part[members[:held]], part[members[held : 2 * held]] = 0, 1, 2
    return part == 0, part == 1, part == 2


def _shuffled(y: Tensor, seed: int) -> Tensor:
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    return order[y[order] >= 0]
