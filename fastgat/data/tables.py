"""Rows with named columns, whichever kind of file they came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastgat.data.options import Column
from fastgat.data.text import require, shown

_FLAGS = {"true": "1", "false": "0"}


class Table:
    """A DataFrame whose columns are numbered from 0, and their `names`."""

    def __init__(self, frame: Any) -> None:
        self.names = [str(name).strip() for name in frame.columns]
        self.frame = frame.set_axis(range(len(self.names)), axis=1)

    def place(self, row: int) -> str:
        """Where a message says that a row is."""
        return f"row {row + 1}"

    def text(self, column: int) -> np.ndarray:
        """A column as it is written, in an array of objects: one of fixed width pads to its longest cell."""
        cells = self.frame[column]
        return cells.astype(object).where(cells.notna(), "").map(str).to_numpy(object)

    def cells(self, column: int) -> list[str]:
        return [cell.strip() for cell in self.text(column)]

    def plain_cells(self, column: int) -> list[str]:
        """The cells, with any numbers among them spelt as in Python."""
        return self.cells(column)

    def may_be_thousands(self, cell: str) -> bool:
        """Whether this file leaves it open that a cell like 1.048 is a whole number."""
        return False

    def has_numbers(self, column: int) -> bool:
        """Whether `frame` holds the column as the numbers that it means."""
        return self.frame[column].dtype.kind in "biuf"

    def values(self, column: int) -> np.ndarray:
        """A column in float64, with NaN where a cell is no number. True and False are 1 and 0."""
        pandas, cells = require("pandas"), self.frame[column]
        if not self.has_numbers(column):
            plain = [_FLAGS.get(cell.lower(), cell) for cell in self.plain_cells(column)]
            cells = pandas.to_numeric(pandas.Series(plain, dtype=object), errors="coerce")
        return cells.to_numpy(np.float64, na_value=np.nan)

    def numbers(self, columns: Sequence[int], what: str, advice: str) -> np.ndarray:
        """`[rows, columns]` in float32, without gaps."""
        found = np.empty((len(self.frame), len(columns)), np.float32)
        for place, column in enumerate(columns):
            values = self.values(column)
            self.check_numbers(column, values, False, what, advice)
            found[:, place] = values
        return found

    def check_numbers(self, column: int, values: np.ndarray, is_gap: Any, what: str, advice: str) -> None:
        """Refuse the first of a column's `values` that is no gap, and that float32 does not hold."""
        if (wrong := ~((np.abs(values) <= np.finfo(np.float32).max) | is_gap)).any():
            cause = f"in column {self.names[column] or column} is not a finite number like 1234.5; {advice}"
            self.refuse(wrong, self.cells(column), f"the {what} {{}} {cause}")

    def refuse(self, wrong: Any, cells: Any, message: str) -> None:
        """Raise for the first of the `cells` that is marked `wrong`. It takes the place of `{}`."""
        if (places := np.argwhere(np.asarray(wrong))).size:
            cause = message.replace("{}", shown(np.asarray(cells, object)[tuple(places[0])]), 1)
            raise ValueError(f"{self.place(int(places[0][0]))}: {cause}")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_parquet(path: Path) -> Table:
    pandas, pyarrow = require("pandas"), require("pyarrow")
    try:
        frame = pandas.read_parquet(path.resolve())
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot be read as Parquet ({error})") from None
    if frame.empty:
        raise ValueError("the file has no rows")
    return Table(frame.reset_index([name for name in frame.index.names if name and name not in frame]))


def bare(name: str) -> str:
    """A column's name without its case, or the `#` that starts some headers."""
    return name.lstrip("# ").lower()


def locate(names: list[str], column: Column, option: str) -> int:
    """The position that `column` names. Case matters only where it tells two names apart."""
    wanted = str(column).strip()
    if isinstance(column, str) and wanted:
        found = [index for index, name in enumerate(names) if name == wanted]
        found = found or [index for index, name in enumerate(names) if name and bare(name) == bare(wanted)]
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are named {shown(wanted)}; rename one")
        if found:
            return found[0]
    if wanted.isdecimal() and int(wanted) < len(names):
        return int(wanted)
    raise ValueError(f"{option} asks for the column {shown(wanted)}, but the columns are {listed(names)}")


def listed(names: list[str]) -> str:
    some = ", ".join(shown(name) if name else str(index) for index, name in enumerate(names[:12]))
    return some + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")
