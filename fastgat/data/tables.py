"""Delimited text as people save it: comments, blank rows, any common separator, possibly compressed."""

import bz2
import gzip
import importlib
import io
import itertools
import lzma
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_COMMENT = re.compile(r"^[ \t]*[#%].*", re.MULTILINE)
_EMPTY_ROW = re.compile(r'^[ \t,;|"]+$', re.MULTILINE)
_ROW = re.compile(r".+")
_SPACES = r"\s+"


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(f"reading it needs {package}: pip install {package}") from None


def read_text(path: Path) -> str:
    with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        try:
            text = file.read()
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text; save it as UTF-8") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"damaged, cut short, or not what its name says ({error})") from None
    if "\0" in text:  # the parsers would end a field there without a word
        raise ValueError("not UTF-8 text; save it as UTF-8")
    return text


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def column_key(name: str) -> str:
    """What is left of a column's name without case, punctuation and filler: `FromNodeId` is `from`."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return re.sub(r"node|vertex|edge|index|idx|ids?|name", "", letters)


class Table:
    """The rows of a text file. Comments and empty rows become blank lines, so lines keep their numbers."""

    def __init__(self, path: Path) -> None:
        self._pandas = require("pandas")
        text = read_text(path)
        self.comments = [line.strip() for line in _COMMENT.findall(text)]
        self._text = _EMPTY_ROW.sub("", _COMMENT.sub("", text))
        first = _ROW.search(self._text)
        if first is None:
            raise ValueError("the file has no rows")
        leading = [line.strip() for line in text.split("\n", self.line(0) - 1)[:-1] if _COMMENT.match(line)]
        self.last_comment = leading[-1] if leading else ""
        self.separator = _separator(first[0])
        self.first_row = [str(cell).strip() for cell in self.read(0, nrows=1, dtype=str).iloc[0]]

    def line(self, row: int) -> int:
        """The line number of a row, counting rows from 0."""
        match = next(itertools.islice(_ROW.finditer(self._text), row, None), None)
        return self._text.count("\n", 0, match.start() if match else None) + 1

    def split(self, line: str) -> list[str]:
        return [field.strip() for field in re.split(_separator(line).replace("|", r"\|"), line.strip())]

    def read(self, start: int, **options: Any) -> Any:
        """The rows from `start` on, as a DataFrame with numbered columns. A missing cell is empty text."""
        pandas, skipped = self._pandas, self.line(start) - 1
        body = self._text.split("\n", skipped)[-1]
        try:
            return pandas.read_csv(
                io.BytesIO(b"\n" * skipped + body.encode()),
                sep=self.separator,
                header=None,
                na_filter=False,
                skipinitialspace=True,
                low_memory=False,
                **options,
            )
        except pandas.errors.ParserError as error:
            cause = str(error).rpartition("error: ")[2].strip()
            raise ValueError(f"its rows differ from line {skipped + 1}, the first ({cause})") from None

    def has_row(self, row: int) -> bool:
        return next(itertools.islice(_ROW.finditer(self._text), row, None), None) is not None

    def refuse(self, start: int, wrong: Any, cells: Any, message: str) -> None:
        """Raise for the first of the `cells`, read from row `start` on, that is marked `wrong`."""
        if (places := np.argwhere(np.asarray(wrong))).size:
            cell = str(np.asarray(cells)[tuple(places[0])])
            raise ValueError(f"line {self.line(start + int(places[0][0]))}: {message.format(repr(cell))}")

    def numbers(self, start: int, column: Any, what: str) -> np.ndarray:
        values = self._pandas.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        advice = "is not a finite float32 number; write it as in 1234.5"
        self.refuse(start, ~(np.abs(values) <= np.finfo(np.float32).max), column, f"the {what} {{}} {advice}")
        return values.astype(np.float32)


def _separator(line: str) -> str:
    if all(map(is_number, line.split())):
        return _SPACES
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in "\t;,|" if mark in unquoted), _SPACES)
