"""Which columns of the node tables hold ids, labels, the split and features."""

import fnmatch
import re
from collections import Counter
from collections.abc import Sequence

from fastgat.data.options import Column, Options, option
from fastgat.data.tables import TITLE, listed, locate

# Column names, as `key` leaves them.
_IDS = ("id", "node", "nodeid")
_LABELS = ("label", "class", "target", "y")
_ANSWER = r"(true|gold|pred|predicted|node)?({})(s|es|id|idx|index|name|code|num|true|pred|enc.*|(?<!y)\d+)?"
_PART = "(train|training|val|valid|validation|test)"
_SPLIT = re.compile(rf"((is|in)?{_PART}(set|idx|split)?|.*{_PART}masks?|mask{_PART}?|split|k?fold)\d*")
# A column without a name is an index, also once pandas has made one up.
_NO_FEATURE = re.compile(rf"|unnamed\d+|name|{'|'.join(_IDS)}")


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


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
    places = {name: index for index, name in enumerate(names) if name}
    counts, found = Counter(names), []
    for column in options.features or ():
        if isinstance(column, str) and column in places and counts[column] == 1:
            found.append(places[column])
        elif not options.labelled and str(column).lower() not in map(str.lower, places):
            raise ValueError(f"the model needs the feature {column!r}, but the columns are {listed(names)}")
        else:
            is_pattern = re.search(r"[*?[]", str(column)) and column not in places
            matches = [i for i in free if is_pattern and fnmatch.fnmatchcase(names[i], str(column))]
            found += matches or [locate(names, column, option("features"))]
    return list(dict.fromkeys(found))


def other_features(names: list[str], free: Sequence[int], label: int | None, options: Options) -> list[int]:
    """All `free` columns but those that would give the answer away.

    One that looks like a label or a mask is left out if the caller has named the real one, else refused.
    """
    own = [] if label is None or not key(names[label]) else [re.escape(key(names[label]))]
    answer = re.compile(_ANSWER.format("|".join([*_LABELS, "groundtruth", *own])))
    keys = {index: key(names[index]) for index in free}
    found = []
    for index, name in keys.items():
        is_answer = answer.fullmatch(name) or "label" in re.split(r"[\W_]", names[index].lower())
        role = "label" if is_answer else "split" if _SPLIT.fullmatch(name) else None
        may_be_coordinate = name == "y" and "x" in keys.values()
        if role and (getattr(options, role) is None or may_be_coordinate):
            raise ValueError(
                f"the column {names[index]!r} may be a feature or hold a {role}; "
                f"pass {option('features')}{'' if may_be_coordinate else f' or {option(role)}'}"
            )
        if not role and not (_NO_FEATURE.fullmatch(name) and (name or not names[index])):
            found.append(index)
    return found
