"""What the header of an edge list says for certain. Whatever it leaves open is asked of the caller."""

import itertools
import re

import numpy as np

from fastgat.data.delimited import Delimited
from fastgat.data.options import Options, option
from fastgat.data.tables import bare, listed
from fastgat.data.text import is_missing, is_number

# Column names, as `_key` leaves them. The short ones could be nodes, and the times could be times.
PAIRS = (
    *(("source", "target"), ("src", "dst"), ("from", "to"), ("origin", "destination"), ("start", "end")),
    *(("sender", "receiver"), ("citing", "cited"), ("head", "tail"), ("src", "dest"), ("src", "tgt")),
    *(("source", "destination"), ("source", "dest"), ("origin", "dest")),
)
_ALL_PAIRS = (*PAIRS, ("u", "v"), ("1", "2"), ("a", "b"))
_SOURCES, _TARGETS = (set(names) for names in zip(*_ALL_PAIRS, strict=True))
_TIMES = {"start", "end"}
_WEIGHTS = ({"weight", "weights"}, {"w", "value"})
# A column of one of these names holds the same kind of node as the other end.
_ONE_KIND = (
    {"parent", "friend", "follower", "neighbor", "neighbour", "reference", "left"} | _SOURCES | _TARGETS
)
# Words that say which end of an edge a column holds, and not what kind of node.
_FROM, _TO = (re.compile(rf"^({words})|({words})$") for words in ("from|source|src", "to|target|dst"))
# The rows that are looked at for a column of numbers.
_SAMPLE = 1000


def _key(name: str) -> str:
    """What is left of a column's name without case, punctuation and filler: `FromNodeId` is `from`."""
    return re.sub(r"node|vertex|edge|index|idx|ids?|name", "", re.sub(r"[\W_]", "", name.lower()))


def _are_twins(one: str, other: str) -> bool:
    """Keys such as `user1` and `user2`, `caller` and `callee`, or `fromuser` and `touser`."""
    stems = {_TO.sub("", _FROM.sub("", key)).rstrip("0123456789") for key in (one, other)}
    return len(stems) == 1 or one[:-1] == other[:-1]


def names_both_ends(row: list[str], pairs: tuple[tuple[str, str], ...] = _ALL_PAIRS) -> bool:
    keys = {_key(cell) for cell in row if not is_number(cell)}
    return all(keys.intersection(side) for side in zip(*pairs, strict=True))


def _has_asked_names(row: list[str], options: Options) -> bool:
    asked = {bare(c) for c in options.columns or () if isinstance(c, str) and not c.isdecimal()}
    return bool(asked) and asked <= set(map(bare, row))


def is_known_header(row: list[str], below: list[str], options: Options) -> bool:
    pairs = _ALL_PAIRS if below and all(map(is_number, below[:2])) else PAIRS
    is_usual = names_both_ends(row, pairs) and not any(map(is_number, row))
    return options.header is not False and (is_usual or _has_asked_names(row, options))


def find_header(table: Delimited, options: Options) -> tuple[list[str], int]:
    """The names of the columns, if the file is known to have them, and the row of the first edge."""
    first, commented = table.first_row, table.commented_names()
    if is_known_header(first, [], options):
        return first, 1
    if options.header is not False and not any(map(is_number, first)):
        rows = table.read(1, nrows=_SAMPLE, dtype=object).to_numpy(object)
        for name, column in zip(first, rows.T, strict=False):
            is_word_above_numbers = not is_missing(name) and all(is_number(cell.strip()) for cell in column)
            if is_word_above_numbers and not (rows[:, :2] == name).any():
                return first, 1
    # SNAP and `numpy.savetxt` put the names in the last comment.
    is_named = names_both_ends(commented) or _has_asked_names(commented, options)
    is_above_numbers = options.header is None and is_number(first[0]) and not any(map(is_number, commented))
    if commented and (is_named or (table.is_under_marked_row and (options.header or is_above_numbers))):
        return commented, 0
    return (first, 1) if options.header else ([], 0)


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
        plain = [index for index in found if names[index].lower() == keys[index]]
        return plain if plain and len({keys[index] for index in found}) == 1 else found

    sources, targets = find(_SOURCES - _TIMES), find(_TARGETS - _TIMES)
    if not (sources and targets):
        sources, targets = find(_SOURCES), find(_TARGETS)
    weights = find(_WEIGHTS[0]) or find(_WEIGHTS[1])
    for found in (sources, targets, weights):
        if len(found) > 1:
            raise ValueError(f"{names[found[0]]!r} and {names[found[1]]!r} mean the same; {advice}")

    others = [index for index in keys if index not in sources + targets + weights]
    if sources and targets:
        # Two other columns may be the real ends, as in `caller,callee,start,end`.
        pair = (keys[sources[0]], keys[targets[0]])
        rivals = [keys[index] for index in others if index < min(sources + targets) or pair[0] in _TIMES]
        is_plain = pair[0] in ("source", "src")
        is_rivalled = any(not is_plain or _are_twins(*two) for two in itertools.pairwise(rivals))
        if not others or (pair in _ALL_PAIRS and not is_rivalled):
            return sources + targets + weights
    elif len(sources + targets + others) == 2:
        if len(others) == 2 and _TO.search(keys[others[0]]) and _FROM.search(keys[others[1]]):
            others.reverse()
        return (sources or [others.pop(0)]) + (targets or others) + weights
    raise ValueError(f"cannot tell which of the columns {listed(names)} hold the edges; {advice}")


def refuse_two_kinds(names: list[str], edges: np.ndarray, ids: np.ndarray, options: Options) -> None:
    """Under unrelated names such as `user_id,item_id`, an id in both columns may mean two nodes.

    Numbers are in doubt unless a table lists them, or the columns were chosen and do not both count from 1.
    """
    keys = [_key(name) for name in names]
    if _are_twins(*keys) or _ONE_KIND.intersection(keys):
        return
    is_numbered = ids.dtype.kind == "i" and not options.tables
    in_doubt = is_numbered and (options.columns is None or ids[edges.min(axis=1)].max() <= 1)
    if (in_doubt or all(name.lower().endswith("id") for name in names)) and np.isin(*edges).any():
        raise ValueError(
            f"the columns {listed(names)} share ids, but may hold two kinds of node; "
            f"pass {option('bipartite')}"
        )
