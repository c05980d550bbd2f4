"""Delimited text as people save it: comments, blank rows and any common separator."""

import io
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastgat.data.options import Column
from fastgat.data.text import SPREADSHEET_ERROR, is_number, require, shown

# These start at the line break before their line, which is searched for far faster than `^`.
_COMMENT = re.compile(rf"\n[ \t]*(?!{SPREADSHEET_ERROR}(?![^\s,;|]))([#%].*)")
_EMPTY_ROW = re.compile(r'\n(?:[ \t,;|]|"")+(?![^\n])')
_ROW = re.compile(rb".+")
_SPACES = r"\s+"
TITLE = "if the line is a title or a note, start it with #"


class Table:
    """The rows of a text. Comments and empty rows become blank lines, so lines keep their numbers.

    `first_row` and `read` serve to find the header. After `load`, columns are numbered from 0.
    """

    def __init__(self, text: str) -> None:
        self._pandas = require("pandas")
        text = "\n" + text
        self._comments = [line.strip() for line in _COMMENT.findall(text)]
        self._bytes = _EMPTY_ROW.sub("\n", _COMMENT.sub("\n", text)).encode()[1:]
        if (first := _ROW.search(self._bytes)) is None:
            raise ValueError("the file has no rows")
        top = itertools.islice(re.finditer(r"\n.*", text), self.line(0) - 1)
        self.top_comments = [found[1].strip() for line in top if (found := _COMMENT.match(line[0]))]
        self._separator = _separator(first[0].decode())
        self.first_row: list[str] = [cell.strip() for cell in self.read(0, nrows=1, dtype=object).iloc[0]]
        self.names: list[str] = []

    def line(self, row: int) -> int:
        """The line number of a row, counting rows from 0."""
        match = next(itertools.islice(_ROW.finditer(self._bytes), row, None), None)
        return self._bytes.count(b"\n", 0, match.start() if match else None) + 1

    def split(self, line: str) -> list[str]:
        return [field.strip() for field in re.split(_separator(line).replace("|", r"\|"), line.strip())]

    def read(self, start: int, **options: Any) -> Any:
        """The rows from row 0 or 1 on, as a DataFrame. A missing cell is empty text."""
        pandas = self._pandas
        options |= {"header": None, "na_filter": False, "skipinitialspace": True, "low_memory": False}
        try:
            skipped = self.line(0) - 1 + start
            return pandas.read_csv(io.BytesIO(self._bytes), sep=self._separator, skiprows=skipped, **options)
        except pandas.errors.EmptyDataError:
            return pandas.DataFrame()
        except pandas.errors.ParserError as error:
            cause = str(error).rpartition("error: ")[2].strip()
            raise ValueError(f"its rows differ from line {self.line(start)} ({cause}); {TITLE}") from None

    def load(self, names: list[str], start: int, what: str) -> None:
        """Parse the rows from `start` on. A column for which `names` has none gets an empty name."""
        frame = self.read(start)
        if frame.empty:
            raise ValueError(f"the file has a header and no {what}")
        while frame.shape[1] > max(len(names), 1) and frame.iloc[:, -1].eq("").all():
            frame = frame.iloc[:, :-1]  # A separator ends each row.
        if names and frame.shape[1] > len(names):
            counts = f"the header has {len(names)} field(s), but the rows have {frame.shape[1]}"
            raise ValueError(f"line {self.line(0)}: {counts}; {TITLE}")
        self.names, self._start = names or [""] * frame.shape[1], start
        self.frame = frame.reindex(columns=range(len(self.names)), fill_value="")

    def text(self, column: int) -> np.ndarray:
        """A column as it is written, in an array of objects: one of fixed width pads to its longest cell."""
        cells = self.frame[column]
        if self._pandas.api.types.infer_dtype(cells) != "string":
            cells = self.read(self._start, usecols=[column], dtype=object)[column]
        return cells.to_numpy(object)

    def numbers(self, columns: Sequence[int], what: str, advice: str) -> np.ndarray:
        """`[rows, columns]` in float32."""
        found = np.empty((len(self.frame), len(columns)), np.float32)
        for place, column in enumerate(columns):
            cells = self.frame[column]
            values = self._pandas.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
            cause = f"in column {self.names[column] or column} is not a finite number like 1234.5; {advice}"
            self.refuse(~(np.abs(values) <= np.finfo(np.float32).max), cells, f"the {what} {{}} {cause}")
            found[:, place] = values
        return found

    def refuse(self, wrong: Any, cells: Any, message: str) -> None:
        """Raise for the first of the `cells` that is marked `wrong`. It takes the place of `{}`."""
        if (places := np.argwhere(np.asarray(wrong))).size:
            cause = message.replace("{}", shown(np.asarray(cells, object)[tuple(places[0])]), 1)
            raise ValueError(f"line {self.line(self._start + int(places[0][0]))}: {cause}")

    def refuse_rows_like_comments(self, what: str, has_integer_ids: bool) -> None:
        """Where ids are names, `#cats` could be one. Among numbers, `#lost,3` could be a row's remains."""
        for comment in self._comments[len(self.top_comments) if has_integer_ids else 0 :]:
            first, *rest = self.split(comment)
            if has_integer_ids:
                is_row = bool(first[1:] and not is_number(first[1:]) and rest and is_number(rest[0]))
            else:
                is_row = bool(re.match(r".\w", comment)) and self.split(comment[1:]) != self.names
            if is_row and len(rest) + 1 == len(self.first_row):
                advice = "quote the name, or put a space after the mark"
                raise ValueError(f"{shown(comment)} may be a comment or {what}; {advice}")


def locate(names: list[str], column: Column, option: str) -> int:
    """The position that `column` names. Case matters only where it tells two names apart."""
    wanted = str(column).strip()
    if isinstance(column, str) and wanted:
        found = [index for index, name in enumerate(names) if name == wanted]
        found = found or [index for index, name in enumerate(names) if name.lower() == wanted.lower()]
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


def _separator(line: str) -> str:
    if all(map(is_number, line.split())):
        return _SPACES
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in "\t;,|" if mark in unquoted), _SPACES)
