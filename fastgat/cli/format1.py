"""Find out how the run in a checkpoint of format 1 read its data, of which the file has only a checksum.

Under format 1, a matrix's edges ran from column to row, and the classes of a table were sorted as text.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from fastgat.cli.checkpoint import State, fingerprint
from fastgat.cli.encoding import Encoding, reverse
from fastgat.cli.objectives import Classes
from fastgat.cli.task import Task


def as_trained(path: str, state: State, readings: Iterable[tuple[Task, Encoding]]) -> tuple[Task, Encoding]:
    """The first of the `readings` that has the checkpoint's checksum, as it is or as it was read then."""
    for task, encoding in readings:
        for ordered in (task, _sorted_as_text(task)):
            for graph in (task.graph, reverse(task.graph)):
                if fingerprint(found := replace(ordered, graph=graph)) == state["identity"]["data"]:
                    names = list(found.class_names)
                    return found, replace(encoding, class_names=names, reversed=graph is not task.graph)
    raise ValueError(
        f"{path} began in format 1, and was written with data other than these. Give the files that it was "
        "trained on, with --features if a mask or a second label was a feature. If it took missing labels "
        "for a class, train again"
    )


def _sorted_as_text(task: Task) -> Task:
    names = sorted(task.class_names)
    places = {name: index for index, name in enumerate(names)}
    # The last entry is the one that an unlabelled node's -1 picks.
    renumbered = torch.tensor([*(places[name] for name in task.class_names), -1])
    return replace(task, y=renumbered[task.y], objective=Classes(tuple(names)))
