"""What the text readers share: a file's text, and what a cell says as a number, an id or a label."""

import bz2
import contextlib
import gzip
import importlib
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
SPREADSHEET_ERROR = r"#(?:N/[ABD]|NV|[¡¿A-Z/0]+[!?])"
is_number = re.compile(NUMBER, re.ASCII).fullmatch
is_missing = re.compile(rf"|NA|None|<NA>|\\N|\?|(?i:n/a|nan|null)|{SPREADSHEET_ERROR}").fullmatch
# Beside other words these may be names, as "none" is beside "mild". Beside numbers they mark a gap.
is_gap = re.compile(r"(?i)na|n\.a\.|none|nil|unknown|missing|unlabell?ed|[-–—.]+").fullmatch
_is_integer = re.compile(r"[-+]?[0-9]{1,19}").fullmatch
# Up to this many labels count as classes even if few nodes share each.
_FEW_CLASSES = 10


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(f"reading it needs {package}: pip install {package}") from None


@contextlib.contextmanager
def naming(place: object) -> Iterator[None]:
    """Say in which file, or on which line, an error arose."""
    try:
        yield
    except (ValueError, IndexError) as error:
        raise ValueError(f"{place}{',' if str(error).startswith('line ') else ':'} {error}") from None


def read_text(path: Path) -> str:
    with OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        try:
            text = file.read()
        except UnicodeDecodeError:
            raise ValueError("not UTF-8 text; save it as UTF-8") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"damaged, cut short, or not what its name says ({error})") from None
    if "\0" in text:  # The parsers would end a field there without a word.
        raise ValueError("not UTF-8 text, or it holds a NUL character; save it as UTF-8")
    return text


def shown(cell: object) -> str:
    """A cell as a message quotes it."""
    return repr(cell[:60] + "..." * (len(cell) > 60)) if isinstance(cell, str) else str(cell)


def whole_number(cell: str) -> int | None:
    """The value of `7`, `007` or `7.0`, if int64 holds it exactly."""
    if _is_integer(cell):
        return int(cell) if abs(int(cell)) < 2**63 else None
    exact = is_number(cell) and float(cell).is_integer() and abs(float(cell)) < 2**53
    return int(float(cell)) if exact else None


def kept_ids(ids: np.ndarray) -> np.ndarray | None:
    """`GraphData.node_ids`, which is None for 0..N-1."""
    return None if ids.dtype.kind == "i" and np.array_equal(ids, np.arange(len(ids))) else ids


def refuse_twins(names: Iterable[str], fold: Callable[[str], str], what: str) -> None:
    """Two spellings of one name would silently be two classes or nodes."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(fold(unicodedata.normalize("NFC", name)), name)) != name:
            raise ValueError(f"the {what} {shown(other)} and {shown(name)} are spelt almost alike; use one")


def classes(labels: Sequence[str]) -> tuple[Tensor, tuple[str, ...]]:
    """Each label's class, or -1 if it is missing, and the classes' names: numbers by value, then words."""
    given = sorted((label for label in set(labels) if not is_missing(label)), key=lambda s: (len(s), s))
    numbers = {label: float(label) for label in given if is_number(label)}
    words = [label for label in given if label not in numbers]
    if numbers and all(map(is_gap, words)):
        words = []
    if len(numbers) > len(words) and (fraction := next((s for s, n in numbers.items() if n % 1), None)):
        raise ValueError(f"the label {shown(fraction)} is a fraction; classes are integers or names")
    if {-1, -2} <= set(numbers.values()):
        raise ValueError("the labels -1 and -2 would both mean unlabelled; number the classes from 0")

    # Short codes, such as the genotypes Aa and AA, do differ by case.
    long_words = (word for word in words if len(word) > 2)
    refuse_twins(long_words, lambda word: unicodedata.normalize("NFKC", word).lower().rstrip("."), "labels")

    keys: dict[str, tuple[int, Any]] = {word: (1, word) for word in words}
    keys |= {s: (0, int(s) if _is_integer(s) else n) for s, n in numbers.items() if n >= 0}
    names = {keys[label]: label for label in reversed(given) if label in keys}  # The shortest spelling wins.
    number = {key: index for index, key in enumerate(sorted(names))}
    y = torch.tensor([number[keys[label]] if label in keys else -1 for label in labels], dtype=torch.int64)
    if len(names) > max(_FEW_CLASSES, (labelled := int((y >= 0).sum())) // 2):
        raise ValueError(f"{labelled:,} nodes have {len(names):,} different labels, which cannot be classes")
    return y, tuple(names[key] for key in number)
