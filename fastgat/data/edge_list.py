"""Read a text file with an edge on each line."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastgat.data.graph_data import GraphData
from fastgat.data.tables import Table, column_key, is_number, require
from fastgat.graph import Graph

# Column names, as `column_key` leaves them. The short ones could be nodes, except above numbers.
_PAIRS = (
    *(("source", "target"), ("src", "dst"), ("from", "to"), ("origin", "destination"), ("start", "end")),
    *(("sender", "receiver"), ("citing", "cited"), ("head", "tail"), ("src", "dest"), ("src", "tgt")),
)
_SHORT_PAIRS = (("u", "v"), ("1", "2"), ("a", "b"))
_SOURCES, _TARGETS = (set(names) for names in zip(*_PAIRS, *_SHORT_PAIRS, strict=True))
_WEIGHTS = ({"weight", "weights"}, {"w", "value"})
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
# The rows that are looked at to tell a header from an edge.
_SAMPLE = 1000
# Where more than this share of the ids are numbers, a word among them is a footer or a slip.
_MOSTLY = 0.9
_ADVICE = "add a header that names the columns source, target and, if there is one, weight"


def read_edge_list(path: Path) -> GraphData:
    table = Table(path)
    if sum(map(bool, table.first_row)) < 2:
        raise _no_edge(table)
    names, start = _header(table)
    if not table.has_row(start):
        raise ValueError("the file has a header and no edges")
    frame = table.read(start)
    while len(frame.columns) > 1 and frame.iloc[:, -1].eq("").all():  # a separator at the end of each row
        frame = frame.iloc[:, :-1]
    ends, weight = _columns(table, names, len(frame.columns))
    ids = frame[ends].to_numpy()
    if ids.dtype != np.int64:
        ids = _other_ids(table, start, ends, named=names is not None)

    codes, node_ids = require("pandas").factorize(ids.T.ravel(), sort=True)
    node_ids = node_ids if ids.dtype == np.int64 else node_ids.astype(str)
    is_range = ids.dtype == np.int64 and node_ids[0] == 0 and node_ids[-1] == len(node_ids) - 1
    weights = None if weight is None else torch.from_numpy(table.numbers(start, frame[weight], "weight"))
    return GraphData(
        graph=Graph.from_edge_index(torch.from_numpy(codes).view(2, -1), len(node_ids)),
        edge_weight=weights,
        node_ids=None if is_range else node_ids,
    )


def _no_edge(table: Table) -> ValueError:
    return ValueError(
        f"line {table.line(0)}: expected two ids separated by spaces, a tab, ',', ';' or '|'; "
        "if this line is a title or a note, start it with #"
    )


def _names_both_ends(names: list[str]) -> bool:
    keys = {column_key(name) for name in names if not is_number(name)}
    return bool(keys & _SOURCES and keys & _TARGETS)


def _header(table: Table) -> tuple[list[str] | None, int]:
    """The names of the columns, if the file has them, and the row of the first edge."""
    first = table.first_row
    if not any(map(is_number, first)):
        keys = set(map(column_key, first))
        if all(keys.intersection(side) for side in zip(*_PAIRS, strict=True)):
            return first, 1
        if table.has_row(1):
            rest = table.read(1, nrows=_SAMPLE, dtype=str).to_numpy(str)
            has_numbers = any(all(is_number(cell.strip()) for cell in column) for column in rest.T)
            if has_numbers and not np.isin(list(filter(None, first)), rest).any():
                return first, 1
    # SNAP and `numpy.savetxt` put the names in the last comment.
    names = table.split(table.last_comment.lstrip("#%"))
    return (names if len(names) == len(first) and _names_both_ends(names) else None), 0


def _columns(table: Table, names: list[str] | None, width: int) -> tuple[list[int], int | None]:
    """The columns of the source and the target, and that of the weight."""
    where = f"line {table.line(0)}"
    if width < 2:
        raise _no_edge(table)
    if names is None:
        if width > 3:
            raise ValueError(f"{where}: cannot tell which of {width} columns hold the edges; {_ADVICE}")
        return [0, 1], 2 if width == 3 else None
    if len(names) < width:
        raise ValueError(f"{where}: the header has {len(names)} field(s), but the rows have {width}")

    def find(keys: set[str]) -> int | None:
        found = [index for index, name in enumerate(names) if column_key(name) in keys]
        # `source_id` beside `source_name`, or `source` beside `start`: only the plainest name decides.
        plain = [index for index in found if names[index].lower() in ("source", "target", "weight")]
        if len(found := plain or found) > 1:
            raise ValueError(f"{where}: {names[found[0]]!r} and {names[found[1]]!r} mean the same; {_ADVICE}")
        if found and found[0] >= width:
            raise ValueError(f"{where}: the column {names[found[0]]!r} is empty")
        return found[0] if found else None

    ends = [find(_SOURCES), find(_TARGETS)]
    weight = next((column for keys in _WEIGHTS if (column := find(keys)) is not None), None)
    others = [index for index, name in enumerate(names[:width]) if name and index not in (*ends, weight)]
    if None in ends and len(others) != ends.count(None):
        raise ValueError(f"{where}: cannot tell which of the columns {names} hold the edges; {_ADVICE}")
    return [others.pop(0) if end is None else end for end in ends], weight


def _other_ids(table: Table, start: int, ends: list[int], named: bool) -> np.ndarray:
    """Ids `[E, 2]` that are not plain integers: whole numbers written as floats, or else names."""
    pandas = require("pandas")
    cells: Any = table.read(start, dtype=str)[ends].apply(lambda column: column.str.strip())
    ids = cells.to_numpy(object)
    cause = f"an id is missing, or line {table.line(0)} has another separator or is a title (start it with #)"
    table.refuse(start, ids == "", ids, cause)
    values = cells.apply(pandas.to_numeric, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    is_word = ~np.isfinite(values)
    if not is_word.any():
        if not named:
            table.refuse(start, values % 1 != 0, ids, f"the id {{}} is a fraction; {_ADVICE}")
        # float64 holds whole numbers exactly below 2^53.
        return values.astype(np.int64) if ((values % 1 == 0) & (np.abs(values) < 2**53)).all() else ids

    if is_word.mean() < 1 - _MOSTLY or all(word.lower() in _MISSING for word in ids[is_word]):
        table.refuse(start, is_word, ids, "the id {} is not a number, as the others are")
    joined = cells.apply(lambda column: column.str.fullmatch(r"\d+[\s;|]+\d[\d\s.;|]*"))
    table.refuse(start, joined, ids, "the id {} is several numbers; use one separator, and '.' for decimals")
    for comment in table.comments:
        is_header = named and not start and comment == table.last_comment
        if re.match(r".\w", comment) and len(table.split(comment)) == len(table.first_row) and not is_header:
            raise ValueError(
                f"{comment!r} may be a comment or an edge; quote the name, or put a space after the mark"
            )
    if not named and len(ids) > 2 and not any((ids[1:] == name).any() for name in ids[0]):
        message = f"line {table.line(0)}, {table.first_row}, was read as an edge; if it is none, {_ADVICE}"
        warnings.warn(message, stacklevel=4)
    return ids
