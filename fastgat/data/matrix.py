"""Read an adjacency matrix with SciPy. As in NetworkX and PyG, an edge runs from its row to its column."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastgat.data.graph_data import GraphData, as_float32
from fastgat.data.text import NUMBER, require
from fastgat.graph import Graph
from fastgat.graph.structure import MAX_COUNT

BANNER = re.compile(r"\s*(?:[%#].*\n\s*)*?%%?MatrixMarket\b(.*)", re.IGNORECASE)
_VALUES = {"pattern": "", "integer": r"[-+]?\d+", "real": NUMBER}
_BLANK_LINES = re.compile(r"^\s+", re.MULTILINE)


def read_matrix_market(original: str) -> GraphData:
    scipy_io, text = require("scipy.io"), _BLANK_LINES.sub("", original + "\n")
    if banner := BANNER.match(text):  # Collections differ from the standard in the spelling of this line.
        text = "%%MatrixMarket" + banner[1].lower().replace("double", "real") + text[banner.end() :]
    content = text.encode()
    try:
        rows, columns, entries, layout, field, _ = scipy_io.mminfo(io.BytesIO(content))
        _check_shape((rows, columns))
        if field not in _VALUES:
            raise ValueError(f"edge weights must be real numbers, and its entries are {field}")
        # SciPy allocates what the header promises. A symmetric array lists about half of its entries.
        if entries > text.count("\n") * (1 if layout == "coordinate" else 4):
            raise ValueError(f"its header promises {entries:,} entries, and it has too few lines for them")
        _check_entries(original, [r"\d+", r"\d+"] * (layout == "coordinate") + [_VALUES[field]], field)
        matrix = scipy_io.mmread(io.BytesIO(content))
    except OverflowError as error:
        raise ValueError(f"a number is too large ({error})") from None
    return _from_matrix(matrix, weighted=field != "pattern")


def _check_entries(text: str, fields: list[str], kind: str) -> None:
    """Refuse a malformed entry. SciPy reads as much of a line as makes sense, so "0,5" would be 0."""
    entry = r"[ \t]+".join(filter(None, fields))
    sizes = re.search(r"^[ \t]*\d.*", text, re.MULTILINE)
    other = re.compile(rf"^(?![ \t]*({entry})?[ \t]*$).*", re.MULTILINE).search(
        text, sizes.end() if sizes else 0
    )
    if other:
        line = text.count("\n", 0, other.start()) + 1
        raise ValueError(f"line {line}: {other[0][:60]!r} is not an entry of a {kind} matrix")


def read_scipy_npz(path: Path) -> GraphData:
    sparse = require("scipy.sparse")
    try:
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # SciPy's conversions trust the indices
    except Exception as error:  # Damage surfaces from zipfile, zlib and NumPy, which share no base class.
        raise ValueError(f"cannot read its sparse matrix ({error})") from None
    _check_shape(matrix.shape)
    return _from_matrix(matrix, weighted=matrix.dtype != bool)


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or max(shape) > MAX_COUNT:
        raise ValueError(f"expected a matrix of at most {MAX_COUNT:,} rows and columns, got {list(shape)}")


def _from_matrix(matrix: Any, weighted: bool) -> GraphData:
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"edge weights must be real numbers, and its entries are {matrix.dtype}")
    entries = require("scipy.sparse").coo_array(matrix)
    entries.sum_duplicates()
    entries.eliminate_zeros()
    if not np.isfinite(entries.data).all():
        raise ValueError("edge weights must be finite, and it holds NaN, infinity or a number past float64")
    edge_index = torch.from_numpy(np.stack([entries.row, entries.col]))
    return GraphData(
        graph=Graph.from_edge_index(edge_index, entries.shape),
        edge_weight=as_float32(entries.data, "the matrix") if weighted else None,
    )
