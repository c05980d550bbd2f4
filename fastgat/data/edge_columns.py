"""What the header of an edge list says for certain. Whatever it leaves open is asked of the caller."""

import re

import numpy as np

from fastgat.data.delimited import Delimited
from fastgat.data.options import Options, option
from fastgat.data.tables import bare, listed
from fastgat.data.text import is_missing, is_number

# Usual names of a source and a target, as `_key` leaves them. `_ALL_PAIRS` adds short ones, which could also
# be ids of nodes. `_TIMES` could also head columns of times.
PAIRS = (
    *(("source", "target"), ("src", "dst"), ("from", "to"), ("origin", "destination"), ("start", "end")),
    *(("sender", "receiver"), ("citing", "cited"), ("head", "tail"), ("src", "dest"), ("src", "tgt")),
    *(("source", "destination"), ("source", "dest"), ("origin", "dest")),
)
_ALL_PAIRS = (*PAIRS, ("u", "v"), ("1", "2"), ("a", "b"))
_SOURCES, _TARGETS = (set(names) for names in zip(*_ALL_PAIRS, strict=True))
_TIMES = {"start", "end"}
# A column with one of these in its name holds the same kind of node as the other end.
_ROLES = {"parent", "child", "manager", "friend", "follow", "neighbo", "caller", "reference", "left"}
# Words that say which end of an edge a column holds, and not what kind of node.
_FROM, _TO = (re.compile(rf"^({words})|({words})$") for words in ("from|source|src", "to|target|dst"))
# This many rows are read to decide whether a column holds numbers.
_SAMPLE = 1000


def _key(name: str) -> str:
    """What is left of a column's name without case, punctuation and filler: `FromNodeId` is `from`."""
    return re.sub(r"node|vertex|edge|index|idx|ids?|name", "", re.sub(r"[\W_]", "", name.lower()))


def names_both_ends(row: list[str], pairs: tuple[tuple[str, str], ...] = PAIRS) -> bool:
    keys = {_key(cell) for cell in row if not is_number(cell)}
    return all(keys.intersection(side) for side in zip(*pairs, strict=True))


def is_known_header(row: list[str], options: Options, may_be_short: bool) -> bool:
    """Whether the row has the names that `columns` asks for, or usual ones."""
    asked = {bare(c) for c in options.columns or () if isinstance(c, str) and not c.isdecimal()}
    is_usual = names_both_ends(row, _ALL_PAIRS if may_be_short else PAIRS) and not any(map(is_number, row))
    return is_usual or (bool(asked) and asked <= set(map(bare, row)))


def find_header(table: Delimited, options: Options) -> tuple[list[str], int]:
    """The names of the columns, if the file is known to have them, and the row of the first edge."""
    first, commented = table.first_row, table.commented_names()
    if options.header is not False and (is_known_header(first, options, False) or _is_above_numbers(table)):
        return first, 1
    # SNAP and `numpy.savetxt` put the names in the last comment.
    is_marked = table.is_under_marked_row and (options.header or is_number(first[0]))
    if commented and (is_known_header(commented, options, True) or is_marked):
        return commented, 0
    return (first, 1) if options.header else ([], 0)


def _is_above_numbers(table: Delimited) -> bool:
    """Whether the first row has only words, and one that is no node heads a column of numbers."""
    if any(map(is_number, table.first_row)):
        return False
    rows = table.read(1, nrows=_SAMPLE, dtype=object).to_numpy(object)
    return any(
        not (is_missing(name) or name in rows[:, :2]) and all(is_number(cell.strip()) for cell in column)
        for name, column in zip(table.first_row, rows.T, strict=False)
    )


def find_columns(names: list[str], attributes: list[int]) -> list[int]:
    """The source, the target and any weight. `attributes` are columns that have another use."""
    advice = f"pass {option('columns')} with the source, the target and any weight"
    keys = {index: _key(name) for index, name in enumerate(names) if name and index not in attributes}
    if not any(names):
        rest = [index for index in range(len(names)) if index not in attributes]
        if len(rest) not in (2, 3):
            raise ValueError(f"cannot tell which of {len(names)} columns hold the edges; {advice}")
        return rest

    def find(wanted: set[str]) -> list[int]:
        found = [index for index, key in keys.items() if key in wanted]
        # Beside `source`, `source_name` only describes the node.
        found = [i for i in found if names[i].lower() == keys[i] or keys[i] not in map(str.lower, names)]
        if len(found) > 1:
            raise ValueError(f"{names[found[0]]!r} and {names[found[1]]!r} mean the same; {advice}")
        return found

    source, target = (find(side - _TIMES) or find(side) for side in (_SOURCES, _TARGETS))
    weight = find({"weight", "weights"}) or find({"w", "value"})
    others = [index for index in keys if index not in source + target + weight]
    if len(source + target + others) == 2:
        if len(others) == 2 and _TO.search(keys[others[0]]) and _FROM.search(keys[others[1]]):
            others.reverse()
        return (source or [others.pop(0)]) + (target or others) + weight
    if source and target and (keys[source[0]], keys[target[0]]) in _ALL_PAIRS:
        # Two other columns may be the real ends, as in `boss,employee,from,to`.
        rivals = [keys[i] for i in others if i < min(source + target) or keys[source[0]] in _TIMES]
        if len(rivals) < 2 or (keys[source[0]] in ("source", "src") and _ROLES.isdisjoint(rivals)):
            return source + target + weight
    raise ValueError(f"cannot tell which of the columns {listed(names)} hold the edges; {advice}")


def refuse_two_kinds(names: list[str], edges: np.ndarray, ids: np.ndarray, options: Options) -> None:
    """Under unrelated names such as `user_id,item_id`, an id in both columns may mean two nodes.

    Numbers are in doubt unless a table lists them, or the columns were chosen and do not both count from 1.
    """
    one, other = (_TO.sub("", _FROM.sub("", _key(name))) for name in names)
    are_twins = one[:-1] == other[:-1] or one.rstrip("0123456789") == other.rstrip("0123456789")
    has_role = any(role in one or role in other for role in _ROLES)
    if are_twins or has_role or (_SOURCES | _TARGETS).intersection(map(_key, names)):
        return
    is_numbered = ids.dtype.kind == "i" and not options.tables
    in_doubt = is_numbered and (options.columns is None or ids[edges.min(axis=1)].max() <= 1)
    if (in_doubt or all(name.lower().endswith("id") for name in names)) and np.isin(*edges).any():
        cause = f"the columns {listed(names)} share ids, but may hold two kinds of node"
        raise ValueError(f"{cause}; pass {option('bipartite')}")
