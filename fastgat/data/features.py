"""What a column of a node table holds: numbers, categories or free text."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from fastgat.data.options import option
from fastgat.data.tables import Table
from fastgat.data.text import FEW, folded, is_blank, is_missing, looks_like_number

# Text is free if it has more values than this, or if fewer nodes than `_NODES_PER_CATEGORY` share one.
MAX_CATEGORIES = 250
_NODES_PER_CATEGORY = 4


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
    """If `is_text` is None, the cells decide."""
    if is_text:
        return _categories(table.cells(column))
    values = table.values(column)
    is_gap = np.isnan(values)
    if is_gap.any() and not table.has_numbers(column):
        cells = np.array(table.cells(column), object)
        if words := {cell for cell in set(cells[is_gap]) if not is_blank(cell)}:
            is_gap &= np.array([cell not in words for cell in cells])
            if is_text is None and _is_text(Counter(cells[~is_gap]), words):
                return _categories(cells.tolist())
    advice = f"correct it, or choose the columns with {option('features')} and {option('label')}"
    table.check_numbers(column, values, is_gap, "feature", advice)
    return Feature(values)


def _is_text(counts: Counter[str], words: set[str]) -> bool:
    """Among numbers a word is a slip, unless it is one of a few levels that come again, as in 1, 2, 3+."""
    numbers = sum(count for cell, count in counts.items() if cell not in words or looks_like_number(cell))
    are_levels = len(counts) <= FEW and all(
        counts[word] > 1 and not looks_like_number(word) for word in words
    )
    return 2 * numbers <= counts.total() or are_levels


def _categories(cells: list[str]) -> Feature:
    """Spellings that are almost alike are one category, named by the commonest."""
    # NA and None may well be categories, such as North America.
    counts = Counter(cell for cell in cells if cell in ("NA", "None") or not is_missing(cell))
    keys = {cell: folded(cell) for cell, _ in reversed(counts.most_common())}
    names = sorted({key: cell for cell, key in keys.items()}.values())
    places = {keys[name]: place for place, name in enumerate(names)}
    return Feature(np.array([places[keys[cell]] if cell in keys else np.nan for cell in cells]), tuple(names))
