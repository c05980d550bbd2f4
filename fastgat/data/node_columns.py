"""Which columns of the node tables hold ids, labels, the split and features."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Sequence

from fastgat.data.delimited import TITLE
from fastgat.data.options import Column, Options, option
from fastgat.data.tables import listed, locate
from fastgat.data.text import is_few, looks_like_number

# Column names, as `key` leaves them.
_IDS = ("id", "node", "nodeid")
_LABELS = ("label", "labels", "class", "target", "y")
PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
# A column holds a split or a mask if its name has a part or one of `_SPLITS`, and else only fillers.
_SPLITS, _FILLERS = {"split", "fold", "kfold"}, {"is", "in", "set", "idx", "k", *"0123456789"}

Cells = Callable[[int], list[str]]  # a column's cell for each node


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _words(name: str) -> set[str]:
    """`trueLabels_2` has `true`, `label` and `2`."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {re.sub(r"(?<=ss)es$|(?<!s)(?<=...)s$", "", word) for word in words}


def is_known_header(row: list[str], given: Column | None) -> bool:
    known = {*_IDS, "name", *([key(given)] if isinstance(given, str) and not given.isdecimal() else [])}
    return any(key(name) in known for name in row)


def find_id(names: list[str], given: Column | None, is_only_table: bool) -> int:
    """Of several tables, one that lacks the column `given` may have a usual name for it."""
    found = [index for index, name in enumerate(names) if key(name) in _IDS]
    found = found or [index for index, name in enumerate(names) if key(name) == "name"]
    is_here = not isinstance(given, str) or given.isdecimal() or key(given) in map(key, names)
    if given is not None and (is_here or is_only_table or len(found) != 1):
        return locate(names, given, option("node_id"))
    if len(found) != 1:
        raise ValueError(
            f"expected a header with one column named id, node, node_id or name, got {listed(names)}; "
            f"pass {option('node_id')}, or {TITLE}"
        )
    return found[0]


def holds_names(names: list[str], index: int, cells: Cells, options: Options) -> bool:
    """Whether a column says what to call a node. Gephi's `Label` does, beside its `Id`."""
    if key(names[index]) != "label":
        return key(names[index]) in (*_IDS, "name")
    filled = list(filter(None, cells(index)))
    distinct = set(filled)
    if names[index] == "Label" and "Id" in names and options.task is None and len(distinct) == len(filled):
        return True
    are_numbers = 2 * sum(map(bool, map(looks_like_number, filled))) > len(filled)
    return not (are_numbers or is_few(len(distinct), len(filled)))


def find_label(names: list[str], free: Sequence[int], given: Column | None) -> int | None:
    if given is not None:
        return locate(names, given, option("label"))
    found = [index for index in free if key(names[index]) in _LABELS]
    if len(found) > 1:
        raise ValueError(
            f"any of {listed([names[i] for i in found])} may be the label; pass {option('label')}"
        )
    return found[0] if found else None


def named_features(names: list[str], free: Sequence[int], options: Options) -> dict[int, bool]:
    """The columns that `features` asks for, and whether by their own name, and not by a pattern."""
    places = {name: index for index, name in enumerate(names) if name}
    counts, found = Counter(names), {}
    for column in options.features or ():
        is_pattern = re.search(r"[*?[]", str(column)) and column not in places
        if isinstance(column, str) and column in places and counts[column] == 1:
            found[places[column]] = True
        elif not options.labelled and str(column).lower() not in map(str.lower, places):
            raise ValueError(f"the model needs the feature {column!r}, but the columns are {listed(names)}")
        elif matches := [i for i in free if is_pattern and fnmatch.fnmatchcase(names[i], str(column))]:
            found |= {index: found.get(index, False) for index in matches}
        else:
            found[locate(names, column, option("features"))] = True
    return found


def giveaways(
    names: list[str], free: Sequence[int], label: int | None, cells: Cells, options: Options
) -> dict[int, str]:
    """The `free` columns that look like a label or a split, with that role. As features they would leak.

    They are refused unless the caller has named the real one.
    """
    stems = [*_LABELS, "truth", *([] if label is None else [key(names[label])])]
    found = {}
    for index in free:
        words = _words(names[index])
        has_stem = any(stem in (key(names[index]) if len(stem) > 1 else words) for stem in stems)
        is_alike = has_stem and options.task != "regression"
        if key(names[index]) in _LABELS or "label" in words or (is_alike and _tells(cells, index, label)):
            found[index] = "label"
        elif words & {*PARTS, *_SPLITS} and (words <= {*PARTS, *_SPLITS, *_FILLERS} or "mask" in words):
            found[index] = "split"
    for index, role in found.items():
        is_coordinate = key(names[index]) == "y" and any(key(names[i]) == "x" for i in free)
        check_named(names[index], None if is_coordinate else role, options)
    return found


def check_named(name: str, role: str | None, options: Options) -> None:
    """Refuse a column that may have this role, unless the caller has given the role to another."""
    if role is None or getattr(options, role) is None:
        raise ValueError(
            f"the column {name!r} may be a feature or hold a {role or 'label'}; "
            f"pass {option('features')}{f' or {option(role)}' if role else ''}"
        )


def _tells(cells: Cells, column: int, label: int | None) -> bool:
    """Whether a column has about as few values as the label, and halves the mistakes of guessing it."""
    if label is None:
        return False
    labels = cells(label)
    pairs = Counter(pair for pair in zip(cells(column), labels, strict=True) if pair[1])
    sizes = Counter(filter(None, labels))
    right = {cell: count for (cell, _), count in reversed(pairs.most_common())}
    mistakes, blind = (sizes.total() - hits for hits in (sum(right.values()), max(sizes.values(), default=0)))
    return len(right) <= len(sizes) + 1 and mistakes <= 1 + blind // 2
