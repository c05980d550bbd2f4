"""Which columns of the node tables hold ids, labels, the split and features."""

import fnmatch
import re
from collections.abc import Sequence

from fastgat.data.options import Column, Options, option
from fastgat.data.tables import TITLE, listed, locate

# Column names, as `key` leaves them.
_IDS = ("id", "node", "nodeid")
_LABELS = ("label", "labels", "class", "target", "y")
PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
# With these words beside it, the name of a label or a part is still one: `class_id`, `is_train`.
_BESIDE_LABEL = r"(?:id|idx|index|name|code|num|encoded|true|gold|pred|predicted|node|(?<!y)\d)*"
_BESIDE_PART = r"(?:is|in|set|idx|split|masks?|\d)*"


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_known_header(row: list[str], given: Column | None) -> bool:
    asked = key(given) if isinstance(given, str) and not given.isdecimal() else None
    return any(is_name(name) or key(name) == asked for name in row)


def find_id(names: list[str], given: Column | None, is_only_table: bool) -> int:
    """The column of ids. Of several tables, one that lacks the column `given` may use a usual name."""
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


def is_name(name: str) -> bool:
    return key(name) in (*_IDS, "name")


def find_label(names: list[str], free: Sequence[int], given: Column | None) -> int | None:
    if given is not None:
        return locate(names, given, option("label"))
    found = [index for index in free if key(names[index]) in _LABELS]
    if len(found) > 1:
        raise ValueError(
            f"any of {listed([names[i] for i in found])} may be the label; pass {option('label')}"
        )
    return found[0] if found else None


def named_features(names: list[str], free: Sequence[int], options: Options) -> list[int]:
    """The columns that `features` asks for. A name that no column has may be a pattern, such as `word_*`."""
    found, present = [], set(map(str.lower, names))
    places = {name: index for index, name in enumerate(names)} if len(present) == len(names) else {}
    for column in options.features or ():
        if column in places:  # A search for each of a vocabulary's words would take long.
            found.append(places[str(column)])
            continue
        is_absent = str(column).lower() not in present
        if is_absent and not options.labelled:
            raise ValueError(f"the model needs the feature {column!r}, but the columns are {listed(names)}")
        matches = [i for i in free if fnmatch.fnmatchcase(names[i], str(column))] if is_absent else []
        found += matches or [locate(names, column, option("features"))]
    return list(dict.fromkeys(found))


def giveaway(name: str, label: str | None) -> str | None:
    """The role, label or split, that a column is named for. As a feature it would leak the answer."""
    labels = "|".join([*_LABELS, "classes", "groundtruth", *([key(label)] if label else [])])
    words = re.split(r"[\W_]", name.lower())
    if "label" in words or re.fullmatch(f"{_BESIDE_LABEL}(?:{labels}){_BESIDE_LABEL}", key(name)):
        return "label"
    parts = "train|training|val|valid|validation|test|split|mask|k?fold|.*(?:train|val|test)mask"
    return "split" if re.fullmatch(f"{_BESIDE_PART}(?:{parts}){_BESIDE_PART}", key(name)) else None
