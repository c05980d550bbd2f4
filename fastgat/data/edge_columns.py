"""What the header of an edge list says for certain. Whatever it leaves open is asked of the caller."""

import re

from fastgat.data.options import Options, option
from fastgat.data.tables import Table, listed
from fastgat.data.text import is_missing, is_number

# Column names, as `_key` leaves them. The short ones could be nodes, and the times could be times.
PAIRS = (
    *(("source", "target"), ("src", "dst"), ("from", "to"), ("origin", "destination"), ("start", "end")),
    *(("sender", "receiver"), ("citing", "cited"), ("head", "tail"), ("src", "dest"), ("src", "tgt")),
    *(("source", "destination"), ("source", "dest"), ("origin", "dest")),
)
_SHORT_PAIRS = (("u", "v"), ("1", "2"), ("a", "b"))
_SOURCES, _TARGETS = (set(names) for names in zip(*PAIRS, *_SHORT_PAIRS, strict=True))
_TIMES = {"start", "end"}
_WEIGHTS = ({"weight", "weights"}, {"w", "value"})
# Words that say which end of an edge a column holds, and not what kind of node.
_FROM, _TO = (re.compile(rf"^({words})|({words})$") for words in ("from|source|src", "to|target|dst"))
_END = re.compile(rf"{_FROM.pattern}|{_TO.pattern}|(\d+|[abuvij])$")
_ROLE = re.compile(r"parent|child|friend|neighbo|follow|calle[re]|manager|reference|left|right")
_KIND = re.compile(r"(user|item|movie|film|product|customer|author|paper|book|song|tag|group|drug|gene)s?")
# The rows that are looked at for a column of numbers.
_SAMPLE = 1000


def _key(name: str) -> str:
    """What is left of a column's name without case, punctuation and filler: `FromNodeId` is `from`."""
    return re.sub(r"node|vertex|edge|index|idx|ids?|name", "", re.sub(r"[\W_]", "", name.lower()))


def names_both_ends(row: list[str], pairs: tuple[tuple[str, str], ...] = PAIRS + _SHORT_PAIRS) -> bool:
    keys = {_key(cell) for cell in row if not is_number(cell)}
    return all(keys.intersection(side) for side in zip(*pairs, strict=True))


def find_header(table: Table, options: Options) -> tuple[list[str], int]:
    """The names of the columns, if the file is known to have them, and the row of the first edge."""
    first, header = table.first_row, options.header
    asked = {c.lower() for c in options.columns or () if isinstance(c, str) and not c.isdecimal()}
    if header is None and asked and asked <= {name.lower() for name in first}:
        header = True
    elif header is None and not any(map(is_number, first)):
        rows = table.read(1, nrows=_SAMPLE, dtype=object).to_numpy(object)
        header = names_both_ends(first, PAIRS) or any(
            not is_missing(name) and all(is_number(cell.strip()) for cell in column)
            for name, column in zip(first, rows.T, strict=False)
            if not (rows[:, :2] == name).any()
        )
    if header:
        return first, 1
    # SNAP and `numpy.savetxt` put the names in the last comment.
    names = table.split(table.top_comments[-1].lstrip("#%")) if table.top_comments else []
    is_named = asked <= {name.lower() for name in names} if asked else names_both_ends(names)
    return (names if is_named and len(names) == len(first) else []), 0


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
        rivals = [index for index in others if index < min(sources + targets) or pair[0] in _TIMES]
        is_rivalled = len(rivals) > 1 and pair[0] not in ("source", "src")
        is_rivalled |= sum(bool(_ROLE.search(keys[i]) or _KIND.fullmatch(keys[i])) for i in others) > 1
        if not others or (pair in PAIRS + _SHORT_PAIRS and not is_rivalled):
            return sources + targets + weights
    elif len(sources + targets + others) == 2:
        if len(others) == 2 and _TO.search(keys[others[0]]) and _FROM.search(keys[others[1]]):
            others.reverse()
        return (sources or [others.pop(0)]) + (targets or others) + weights
    raise ValueError(f"cannot tell which of the columns {listed(names)} hold the edges; {advice}")


def may_be_two_kinds(source: str, target: str, is_guess: bool) -> bool:
    """Whether one id may mean two nodes under these names. For a guess, unknown names are reason enough."""
    keys = (_key(source), _key(target))
    stems = {_END.sub("", key) for key in keys}
    if len(stems) == 1 or keys[0] in _SOURCES or keys[1] in _TARGETS or any(map(_ROLE.search, keys)):
        return False
    are_keys = all(name.lower().endswith("id") for name in (source, target))
    return is_guess or are_keys or all(map(_KIND.fullmatch, keys))
