"""What the commands print: results on stdout, progress on stderr."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. A column whose cells all start with a digit is aligned to the right."""
    body = [[str(cell) for cell in row] for row in rows]
    columns = []
    for title, *cells in zip(header, *body, strict=True):
        width = max(len(cell) for cell in (title, *cells))
        align = str.rjust if all(cell[:1].isdigit() or cell in ("", "-") for cell in cells) else str.ljust
        columns.append([align(cell, width) for cell in (title, "-" * width, *cells)])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def print_json(obj: object) -> None:
    """Print strict JSON, which has no NaN or infinity: they become null."""
    print(json.dumps(_finite(obj), indent=2, allow_nan=False))


def progress(iterable: Iterable[Any], label: str, *, shown: bool = True) -> tqdm:
    """Wrap `iterable` in a progress bar, shown only where stderr is a terminal and erased at the end."""
    disable = None if shown else True
    return tqdm(iterable, desc=label, file=sys.stderr, leave=False, disable=disable, dynamic_ncols=True)


def _finite(obj: object) -> object:
    if isinstance(obj, dict):
        return {key: _finite(item) for key, item in obj.items()}
    if isinstance(obj, list | tuple):
        return [_finite(item) for item in obj]
    return None if isinstance(obj, float) and not math.isfinite(obj) else obj
