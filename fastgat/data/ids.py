"""The ids of nodes: whole numbers if all are, and else names."""

import re
from collections.abc import Callable

import numpy as np

from fastgat.data.options import Options, option
from fastgat.data.tables import TITLE, Table
from fastgat.data.text import (
    SPREADSHEET_ERROR,
    as_it_looks,
    is_blank,
    is_number,
    refuse_twins,
    require,
    whole_number,
)

# A spreadsheet's error, or a long number of which it kept six digits. Either would join unrelated nodes.
_is_spoilt = re.compile(rf"{SPREADSHEET_ERROR}|\d([.,]\d{{1,5}})?E\+[1-9]\d").fullmatch
_is_padded = re.compile(r"\+|-?0\d").match
_is_grouped = re.compile(r"[1-9]\d{0,2}([,\s]\d{3})+").fullmatch
_THOUSANDS = "the id {} may have a thousands separator; save it without"
# Where words are under this share of the ids, they are a footer or a slip.
_RARE = 0.1


def number_nodes(table: Table, columns: list[int], options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The node in each cell of these columns, as `[columns, E]`, and the nodes' sorted ids."""
    factorize = require("pandas").factorize
    if all(table.frame[column].dtype in (np.int64, np.int32) for column in columns):
        ends = np.concatenate([table.frame[column] for column in columns], dtype=np.int64)
        codes, ids = factorize(ends, sort=True)
        return codes.reshape(len(columns), -1), ids

    # Only the distinct cells are looked at one by one.
    codes, cells = factorize(np.concatenate([table.text(column) for column in columns]))
    codes, ids = codes.reshape(len(columns), -1), np.array([cell.strip() for cell in cells], object)

    def marked(test: Callable[[str], object]) -> np.ndarray:
        return np.fromiter(map(bool, map(test, ids)), bool, len(ids))

    def refuse(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            table.refuse(wrong[codes.T], ids[codes.T], message)

    refuse(ids == "", f"an id is missing, or the first line has another separator; {TITLE}")
    refuse(marked(_is_spoilt), "the id {} is what a spreadsheet leaves of a lost value")
    refuse(marked(lambda name: "\n" in name), "the id {} spans lines; is a quote left open?")
    is_guess = not any(table.names) and options.columns is None
    if not (is_word := ~marked(is_number)).any():
        refuse(marked(table.is_unclear), _THOUSANDS)
        if is_guess:
            advice = f"pass {option('columns')}"
            refuse(marked(lambda name: float(name) % 1), f"the id {{}} is a fraction; {advice}")
        ids = whole_numbers(ids)
    else:
        words = is_word[codes]
        is_stray = words.mean() < _RARE or (words.any(0).sum() == 1 and words.shape[1] > 2)
        # A table of nodes settles which ids there are.
        if (is_stray and not options.tables) or all(map(is_blank, ids[is_word])):
            refuse(is_word, f"the id {{}} is not a number, as the others are; {TITLE}")
        if is_guess and all(all(map(is_number, re.split(r"[\s;|]+", name))) for name in ids[is_word]):
            refuse(is_word, "the id {} is several numbers; use one separator, and '.' for decimals")
        if all(map(_is_grouped, ids[is_word])):
            refuse(is_word, _THOUSANDS)
        if all(header := [table.names[column] for column in columns]) and len(columns) == 2:
            repeats = (ids == header[0])[codes[0]] & (ids == header[1])[codes[1]]
            table.refuse(repeats, repeats, "the header is here again; remove the line")
        refuse_twin_ids(ids)
    order, ids = factorize(ids, sort=True)
    return order[codes], ids


def whole_numbers(ids: np.ndarray) -> np.ndarray:
    """The ids as int64 if all are whole numbers, and else as they are."""
    values = [whole_number(name) for name in ids]
    return ids if None in values else np.array(values, np.int64)


def spelt_ids(ids: np.ndarray, written: np.ndarray) -> np.ndarray | None:
    """As `kept_ids`, but a postcode keeps its zeros and a telephone number its plus."""
    return written if any(map(_is_padded, written)) else kept_ids(ids)


def kept_ids(ids: np.ndarray) -> np.ndarray | None:
    """`GraphData.node_ids`, which is None for 0..N-1."""
    return None if ids.dtype.kind == "i" and np.array_equal(ids, np.arange(len(ids))) else ids


def refuse_twin_ids(ids: np.ndarray) -> None:
    if any(not name.isascii() or "  " in name for name in ids):
        refuse_twins(ids, as_it_looks, "ids")
