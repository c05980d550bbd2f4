"""Delimited text as people save it: titles, comments, blank rows and any common separator."""

import csv
import io
import itertools
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fastgat.data.tables import GROUPED, TITLE, Table
from fastgat.data.text import SPREADSHEET_ERROR, is_number, require, shown

IsHeader = Callable[[list[str], list[str]], bool]
# These patterns start at the line break before their line, which is found far faster than `^`.
_COMMENT = re.compile(rf"\n[ \t]*(?!{SPREADSHEET_ERROR}(?![^\s,;|]))([#%].*)")
_EMPTY_ROW = re.compile(r'\n(?:[ \t,;|]|"")+(?![^\n])')
_SEPARATOR_LINE = re.compile(r'\A(\n+)"?sep=."?[\t;,|]*(?![^\n])')  # Excel's
_ROW = re.compile(rb".+")
_SPACES = r"\s+"
_TOP = 12  # the rows among which a header is looked for
# A cell between semicolons that shows its decimal mark, as 1.048 and 1,048 do not.
_DECIMAL = rf'[;\n][ "]*(?!{GROUPED}(?![\d.,]))[-+]?(?:%b)(?:[eE][-+]?\d+)?[ "]*(?![^;\n])'.encode()
_DECIMALS = {".": _DECIMAL % rb"\d*\.\d+", ",": _DECIMAL % rb"[\d.]*,\d+"}


class Delimited(Table):
    """The rows of a text. Titles, comments and empty rows become blank lines, so lines keep their numbers.

    `first_row`, `commented_names` and `read` serve to find the header. It is a `Table` after `load`.

    Args:
        is_header: whether a row surely names the columns, given the row below. Any above it are a title.
    """

    def __init__(self, text: str, is_header: IsHeader) -> None:
        text = _SEPARATOR_LINE.sub(r"\1", "\n" + text)
        body, self._comments = _without_comments(text)
        self._bytes = _without_title(_EMPTY_ROW.sub("\n", body).encode()[1:], is_header)
        if (first := _ROW.search(self._bytes)) is None:
            raise ValueError("the file has no rows")
        top = itertools.islice(re.finditer(r"\n.*", text), self.line(0) - 1)
        self.top_comments = [found[1].strip() for line in top if (found := _COMMENT.match(line[0]))]
        self._separator = _separator(first[0].decode())
        self.first_row: list[str] = [cell.strip() for cell in self.read(0, nrows=1, dtype=object).iloc[0]]

    def line(self, row: int) -> int:
        """The line number of a row, counting rows from 0."""
        match = next(itertools.islice(_ROW.finditer(self._bytes), row, None), None)
        return self._bytes.count(b"\n", 0, match.start() if match else None) + 1

    def commented_names(self) -> list[str]:
        """The cells of the last comment above the rows, if it has one for each column."""
        for comment in self.top_comments[-1:]:
            # In `#,from,to`, the mark is the title of a column of row numbers.
            for names in _split(comment.lstrip("#%")), _split(comment.lstrip("#%").strip()):
                if len(names) <= len(self.first_row) and not any(self.first_row[len(names) :]):
                    return names
        return []

    @property
    def is_under_marked_row(self) -> bool:
        """Whether a header such as `#user,friend` is above the rows. A note would have a space in it."""
        return any(re.match(r"[#%][^ \t,;|]*[\t,;|]\S", comment) for comment in self.top_comments[-1:])

    def read(self, start: int, **options: Any) -> Any:
        """The rows from row 0 or 1 on, as a DataFrame. A missing cell is empty text."""
        pandas = require("pandas")
        options |= {"header": None, "na_filter": False, "skipinitialspace": True, "low_memory": False}
        try:
            skipped = self.line(0) - 1 + start
            # Arrow's strings would be copied into an object for each cell, where these share the equal ones.
            with pandas.option_context("mode.string_storage", "python"):
                return pandas.read_csv(
                    io.BytesIO(self._bytes), sep=self._separator, skiprows=skipped, **options
                )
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
        names, self._start = names or [""] * frame.shape[1], start
        super().__init__(frame.reindex(columns=range(len(names)), fill_value="").set_axis(names, axis=1))

    def place(self, row: int) -> str:
        return f"line {self.line(self._start + row)}"

    def text(self, column: int) -> np.ndarray:
        cells = self.frame[column]
        if require("pandas").api.types.infer_dtype(cells) != "string":
            cells = self.read(self._start, usecols=[column], dtype=object)[column]
        return cells.to_numpy(object)

    @cached_property
    def decimal_marks(self) -> str:
        if self._separator != ";":
            return "."
        return "".join(mark for mark in ".," if re.search(_DECIMALS[mark], b"\n" + self._bytes)) or ".,"

    def refuse_rows_like_comments(self, what: str, has_integer_ids: bool) -> None:
        """Raise if a comment could be a row: `#cats,dogs` where ids are names, or `#lost,3` among numbers."""
        top = len(self.top_comments)
        has_commented_header = self._start == 0 and any(self.names) and bool(self.commented_names())
        above = [] if has_integer_ids else self._comments[: top - has_commented_header]
        for comment in above + self._comments[top:]:
            first, *rest = _split(comment)
            if has_integer_ids:
                is_row = bool(first[1:] and not is_number(first[1:]) and rest and is_number(rest[0]))
            else:
                is_row = bool(re.match(r".\w", comment))
            if is_row and len(rest) + 1 == len(self.first_row):
                advice = "quote the name, put a space after the mark, or remove the mark from a header"
                raise ValueError(f"{shown(comment)} may be a comment or {what}; {advice}")


def _without_comments(text: str) -> tuple[str, list[str]]:
    """The text with blank lines for its comments, and the comments.

    A line inside a quoted cell is not one.
    """
    comments, quotes, end = [], 0, 0

    def blank(found: re.Match[str]) -> str:
        nonlocal quotes, end
        quotes += text.count('"', end, found.start())
        if quotes % 2:
            end = found.start()
            return found[0]
        end = found.end()
        comments.append(found[1].strip())
        return "\n"

    return _COMMENT.sub(blank, text), comments


def _without_title(content: bytes, is_header: IsHeader) -> bytes:
    """Blank the rows above a known header, if they are surely no rows of the table."""
    for at, (row, following) in enumerate(itertools.pairwise(itertools.islice(_ROW.finditer(content), _TOP))):
        line, below = row[0].decode(), following[0].decode()
        separator, header = _separator(line), _split(line)
        fits = separator in below or separator == _separator(below)
        if not (fits and sum(map(bool, header)) > 1 and is_header(header, _split(below, separator))):
            continue
        above = [_split(title, separator) for title in content[: row.start()].decode().split("\n") if title]
        as_wide = [cells for cells in above if len(cells) == len(header) and sum(map(bool, cells)) > 1]
        if at == 0 or (as_wide and any(_may_be_data(cells, content) for cells in [*as_wide, header])):
            break
        return b"\n" * content.count(b"\n", 0, row.start()) + content[row.start() :]
    return content


def _may_be_data(cells: list[str], content: bytes) -> bool:
    """Whether these cells may be data: they start with a number, or a word of theirs comes again."""
    words = [re.escape(cell.encode()) for cell in cells if cell and not is_number(cell)]
    found = re.finditer(rb'(?<![^\s,;|"])(?:%b)(?![^\s,;|"])' % b"|".join(words), content)
    return bool(is_number(cells[0]) or next(itertools.islice(found, len(words), None), None))


def _split(line: str, separator: str | None = None) -> list[str]:
    """One line's cells, for finding the header. pandas splits the table itself."""
    separator, line = separator or _separator(line), line[: csv.field_size_limit()]
    if separator == _SPACES:
        separator, line = " ", " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _separator(line: str) -> str:
    if all(map(is_number, line.split())):
        return _SPACES
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in "\t;,|" if mark in unquoted), _SPACES)
