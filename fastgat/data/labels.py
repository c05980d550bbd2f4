"""What the cells of a label column say: a class or a quantity for each node, or nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fastgat.data.options import Options, option
from fastgat.data.text import (
    folded,
    is_blank,
    is_few,
    is_gap,
    is_missing,
    is_number,
    refuse_twins,
    shown,
    whole_number,
)

_FOR_A_QUANTITY = 'to predict a quantity, pass task="regression" (--task regression)'


def read_labels(labels: Sequence[str], options: Options) -> dict[str, Any]:
    """The fields `y`, `class_names` and `unlabelled` of `GraphData`."""
    counts = Counter(labels)
    unlabelled = {label: counts[label] for label in _unlabelled(list(counts), options)}
    given = [label for label in counts if label not in unlabelled]
    if options.task == "regression":
        if word := next((s for s in given if not (is_number(s) and math.isfinite(float(s)))), None):
            raise ValueError(
                f"the label {shown(word)} is not a finite number like 1234.5; correct it, or list it in "
                f"{option('unlabelled')}"
            )
        values = [math.nan if label in unlabelled else float(label) for label in labels]
        return {"y": torch.tensor(values, dtype=torch.float64), "unlabelled": unlabelled}
    number, names = _classes(given, options)
    if not is_few(len(names), labelled := len(labels) - sum(unlabelled.values())):
        cause = f"{labelled:,} nodes have {len(names):,} different labels, which cannot be classes"
        raise ValueError(f"{cause}; {_FOR_A_QUANTITY}")
    y = torch.tensor([number.get(label, -1) for label in labels], dtype=torch.int64)
    return {"y": y, "class_names": names, "unlabelled": unlabelled}


def _key(label: str) -> tuple[int, Any]:
    """A sort key that is equal for `7` and `7.0`, and puts numbers by value before words."""
    if not is_number(label):
        return 1, label
    return 0, float(label) if (whole := whole_number(label)) is None else whole


def _unlabelled(labels: list[str], options: Options) -> list[str]:
    if options.unlabelled is not None:
        spellings = {_key(str(spelling).strip()) for spelling in ["", *options.unlabelled]}
        return [label for label in labels if _key(label) in spellings]
    if options.task == "regression":
        return list(filter(is_blank, labels))
    numbers = {label: float(label) for label in labels if is_number(label)}
    negative = [label for label, number in numbers.items() if number < 0]
    if len(values := {numbers[label] for label in negative}) > 2 or (-2 in values and len(values) > 1):
        both = " and ".join(f"{value:g}" for value in sorted(values, reverse=True)[:2])
        raise ValueError(
            f"the labels {both} would both mean unlabelled; list those that do in {option('unlabelled')}, "
            f"or, {_FOR_A_QUANTITY}"
        )
    words = [label for label in labels if label not in numbers and not is_missing(label)]
    gaps = words if numbers and all(map(is_gap, words)) else []
    return [*filter(is_missing, labels), *negative, *gaps]


def _classes(labels: list[str], options: Options) -> tuple[dict[str, int], tuple[str, ...]]:
    """The class of each of these distinct labels, and the classes' names."""
    numbers = [label for label in labels if is_number(label)]
    fraction = next((label for label in numbers if float(label) % 1), None)
    if fraction and 2 * len(numbers) > len(labels) and options.task is None:
        raise ValueError(f"the label {shown(fraction)} is a fraction; {_FOR_A_QUANTITY}")
    refuse_twins((label for label in labels if not is_number(label)), folded, "labels")
    # The shortest spelling of a number is its name.
    names = {_key(label): label for label in sorted(labels, key=lambda s: (len(s), s), reverse=True)}
    places = {key: index for index, key in enumerate(sorted(names))}
    return {label: places[_key(label)] for label in labels}, tuple(names[key] for key in places)
