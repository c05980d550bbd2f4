"""Rows with named columns, whichever kind of file they came from."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fastgat.data.options import Column
from fastgat.data.text import looks_like_number, require, shown

TITLE = "if the line is a title or a note, start it with #"
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # a decimal, or thousands
_FLAGS = {"true": "1", "false": "0"}
# For each decimal mark, the numbers that are written with it.
_NUMBERS = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{group}\s'’]\d{{3}})+|\d*)([{mark}]\d+)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}


class Table:
    """A DataFrame whose columns are numbered from 0, and their `names`."""

    def __init__(self, frame: Any) -> None:
        self.names = [str(name).strip() for name in frame.columns]
        self.frame = frame.set_axis(range(len(self.names)), axis=1)

    def place(self, row: int) -> str:
        """A row's place in the file, for an error message."""
        return f"row {row + 1}"

    def text(self, column: int) -> np.ndarray:
        """A column as it is written, in an array of objects: one of fixed width pads to its longest cell."""
        cells = self.frame[column]
        return cells.astype(object).where(cells.notna(), "").map(str).to_numpy(object)

    def cells(self, column: int) -> list[str]:
        return [cell.strip() for cell in self.text(column)]

    @cached_property
    def decimal_marks(self) -> str:
        """The decimal marks that the file's numbers may have: ".", "," or both."""
        return "."

    def is_unclear(self, cell: str) -> bool:
        return bool(re.fullmatch(GROUPED, cell)) and self.decimal_marks != "."

    def python_cells(self, column: int) -> list[str]:
        """The cells, with numbers as Python spells them. A column has one currency, or percent signs."""
        cells, marks = self.cells(column), self.decimal_marks
        amounts = [cell for cell in dict.fromkeys(cells) if looks_like_number(cell)]
        unit = "".join(re.findall(r"[$€£¥%]", "".join(amounts))[:1])
        bare = {cell: cell.replace(unit, "").replace("−", "-").strip() for cell in amounts}
        if marks == ".,":
            # Commas with no whole number among them are decimal, which is why the file has semicolons.
            has_whole = any(number.lstrip("+-").isdecimal() for number in bare.values())
            unclear = {c for c, number in bare.items() if self.is_unclear(number) and (has_whole or "." in c)}
            advice = "save thousands without their separator, or decimals with another number of digits"
            cause = f"{{}} may have a decimal mark or a thousands separator; {advice}"
            self.refuse([cell in unclear for cell in cells], cells, cause)
        spelt = {
            c: _with_point(number, marks) + "e-2" * (unit == "%" and unit in c) for c, number in bare.items()
        }
        return [spelt.get(cell, cell) for cell in cells]

    def values(self, column: int) -> np.ndarray:
        """A column in float64, with NaN where a cell is no number. True and False are 1 and 0."""
        pandas, cells = require("pandas"), self.frame[column]
        if cells.dtype.kind not in "biuf" or (cells.dtype.kind == "f" and self.decimal_marks != "."):
            spelt = [_FLAGS.get(cell.lower(), cell) for cell in self.python_cells(column)]
            cells = pandas.to_numeric(pandas.Series(spelt, dtype=object), errors="coerce")
        return cells.to_numpy(np.float64, na_value=np.nan)

    def finite(
        self, column: int, values: np.ndarray, what: str, flag: str, is_gap: Any = False
    ) -> np.ndarray:
        """A column's `values` in float32. The first that is no gap and does not fit is refused."""
        if (wrong := ~((np.abs(values) <= np.finfo(np.float32).max) | is_gap)).any():
            cause = f"the {what} {{}} in column {self.names[column] or column} is not a finite number"
            self.refuse(wrong, self.cells(column), f"{cause} like 1234.5; correct it, or pass {flag}")
        return values.astype(np.float32)

    def refuse(self, wrong: Any, cells: Any, message: str) -> None:
        """Raise for the first of the `cells` that is marked `wrong`, with that cell for the `{}` in
        `message`.
        """
        if (places := np.argwhere(np.asarray(wrong))).size:
            cause = message.replace("{}", shown(np.asarray(cells, object)[tuple(places[0])]), 1)
            raise ValueError(f"{self.place(int(places[0][0]))}: {cause}")


def _with_point(number: str, marks: str) -> str:
    for mark in reversed(marks):
        if _NUMBERS[mark].fullmatch(number):
            return re.sub(rf"[^-+\deE{mark}]", "", number).replace(mark, ".")
    return number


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
