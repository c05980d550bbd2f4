"""What the text readers share: a file's text, and what a cell says as a number or a name."""

import bz2
import contextlib
import gzip
import importlib
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
SPREADSHEET_ERROR = r"#(?:N/[ABD]|NV|[¡¿A-Z/0]+[!?])"
is_number = re.compile(NUMBER, re.ASCII).fullmatch
is_missing = re.compile(rf"|NA|None|<NA>|\\N|\?|(?i:n/a|nan|null)|{SPREADSHEET_ERROR}").fullmatch
# Beside other words these may be names, as "none" is beside "mild". Beside numbers they mark a gap.
is_gap = re.compile(r"(?i)na|n\.a\.|none|nil|unknown|missing|unlabell?ed|[-–—.]+").fullmatch
# A number as a spreadsheet may show it: with a currency, a percent sign, or separators.
looks_like_number = re.compile(
    r"[-+−(]?[$€£¥]?\s?-?(?=[.,]?\d)(\d{1,3}([\s,.'’]\d{3})+|\d*)([.,]\d*)?([eE][-+]?\d+)?\s?[%$€£¥)-]?"
).fullmatch
_is_integer = re.compile(r"[-+]?[0-9]{1,19}").fullmatch
_LOOKALIKES = str.maketrans("‘’“”‐‑", "''\"\"--", "\u00ad\u200b\u200e\u200f\u2060\ufeff")
# Up to this many values count as classes or categories even if few nodes share each.
FEW = 10


def is_blank(cell: str) -> bool:
    """Whether the cell stands for no value, in a column of numbers."""
    return bool(is_missing(cell) or is_gap(cell))


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ValueError(f"reading it needs {package}: pip install {package}") from None
    except AttributeError as error:
        raise ValueError(f"reading it needs {module}, which does not load here: {error}") from None


@contextlib.contextmanager
def naming(place: object) -> Iterator[None]:
    """Say in which file, or on which line, an error arose."""
    try:
        yield
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"{place}{',' if str(error).startswith(('line ', 'row ')) else ':'} {error}"
        ) from None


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


def refuse_twins(names: Iterable[str], fold: Callable[[str], str], what: str) -> None:
    """Raise if two names are alike under `fold`, since they would silently be two classes or nodes."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(fold(name), name)) != name:
            both = " and ".join(ascii(twin[:60]) for twin in (other, name))
            raise ValueError(f"the {what} {both} are spelt almost alike; use one")


def as_it_looks(name: str) -> str:
    """One spelling for all that the eye cannot tell apart: accents, spaces, quotes and invisible marks."""
    return " ".join(unicodedata.normalize("NFC", name).translate(_LOOKALIKES).split())


def folded(word: str) -> str:
    """`as_it_looks`, without case or a last full stop.

    Short codes, like the genotypes Aa and AA, keep both.
    """
    word = as_it_looks(word)
    return unicodedata.normalize("NFKC", word).lower().rstrip(".") if len(word) > 2 else word


def is_few(distinct: int, count: int) -> bool:
    """Whether so many different values among `count` can be classes."""
    return distinct <= max(FEW, count // 2)
