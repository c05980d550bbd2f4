"""What a column of a node table holds: numbers, dates, categories or free text."""

import contextlib
from collections import Counter
from typing import NamedTuple

import numpy as np

from fastgat.data.options import option
from fastgat.data.tables import Table
from fastgat.data.text import FEW, folded, is_blank, is_missing, looks_like_number, require, shown

# Text is free if it has more values than this, or if fewer nodes than `_NODES_PER_CATEGORY` share one.
MAX_CATEGORIES = 250
_NODES_PER_CATEGORY = 4
_DATES = ("ISO8601", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%b %d, %Y")


class Feature(NamedTuple):
    values: np.ndarray  # for each row a number or the place among `categories`, and NaN for a gap
    categories: tuple[str, ...] | None = None

    def flaw(self) -> str | None:
        """Why the column is of no use to a model, if so."""
        filled = int((~np.isnan(self.values)).sum())
        if len(self.categories or ()) > min(MAX_CATEGORIES, max(FEW, filled // _NODES_PER_CATEGORY)):
            return "free text"
        if len(self.categories or ()) == 1 and filled == len(self.values):
            return "the same for all nodes"
        return None if filled else "empty"


def read_feature(table: Table, column: int, is_text: bool | None) -> Feature:
    """A column as categories if `is_text`, and else as numbers or dates. With None, its cells decide."""
    if is_text:
        return _categories(table.cells(column))
    values = table.values(column)
    is_gap = np.isnan(values)
    if is_gap.any():
        cells = np.array(table.cells(column), object)
        is_gap &= np.array([bool(is_blank(cell)) for cell in cells])
        if (is_word := np.isnan(values) & ~is_gap).any():
            if (days := _days(cells[~is_gap], table.names[column])) is not None:
                values = np.full(len(cells), np.nan)
                values[~is_gap] = days
            elif is_text is None and _is_text(cells[~is_gap], cells[is_word]):
                return _categories(cells.tolist())
    return Feature(table.finite(column, values, "feature", option("features"), is_gap))


def _days(cells: np.ndarray, name: str) -> np.ndarray | None:
    """If all are dates of one form, their days since 1899-12-30: the numbers that spreadsheets save."""
    pandas, readings = require("pandas"), []
    for form in _DATES:
        with contextlib.suppress(ValueError, OverflowError):
            dates = pandas.to_datetime(cells, format=form, utc=True) - pandas.Timestamp("1899-12-30T00Z")
            readings.append(np.asarray(dates / pandas.Timedelta(days=1)))
    if readings and (differ := readings[0] != readings[-1]).any():
        cause = f"the date {shown(cells[differ][0])} in column {name} may start with its day or its month"
        raise ValueError(f"{cause}; save dates like 2024-01-31, or pass {option('features')}")
    return readings[0] if readings else None


def _is_text(cells: np.ndarray, words: np.ndarray) -> bool:
    """Whether a column of numbers and `words` is text.

    One word is a slip, and so are a few, unless the column has few values, as in 1, 2, 3+.
    """
    count = sum(not looks_like_number(word) for word in words)
    return 2 * count > len(cells) or (count > 1 and (10 * count >= len(cells) or len(set(cells)) <= FEW))


def _categories(cells: list[str]) -> Feature:
    """Spellings that are almost alike are one category, named by the commonest."""
    # NA and None may well be categories, such as North America.
    counts = Counter(cell for cell in cells if cell in ("NA", "None") or not is_missing(cell))
    keys = {cell: folded(cell) for cell, _ in reversed(counts.most_common())}
    names = sorted({key: cell for cell, key in keys.items()}.values())
    places = {keys[name]: place for place, name in enumerate(names)}
    return Feature(np.array([places[keys[cell]] if cell in keys else np.nan for cell in cells]), tuple(names))
