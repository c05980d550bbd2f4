"""Read a citation graph in the LINQS text form, in which pyGAT ships Cora.

A line of NAME.content is `id feature... label`, and a line of NAME.cites is `cited citing`.
"""

import re
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastgat.data.graph_data import GraphData, csr_features
from fastgat.data.labels import read_labels
from fastgat.data.options import Options
from fastgat.data.text import is_number, naming, read_text
from fastgat.graph import Graph

# Only ids that survive the trip to int64 and back are numbers: "007" stays text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

Lines = list[tuple[int, str]]


def read_linqs(path: Path, options: Options) -> GraphData:
    """Read the pair of files in a folder, or the pair that `path` is one of."""
    content, cites = _find_pair(path)
    lines = _read_lines(content)
    if not lines:
        raise ValueError(f"{content}: the file is empty")
    ids, x, labels = _read_nodes(content, lines)

    node_ids: np.ndarray | None = np.array(ids, np.int64 if all(map(_INTEGER.fullmatch, ids)) else object)
    if set(ids) == set(map(str, range(len(ids)))):  # Already 0..N-1, in some order: nodes keep their ids.
        order = np.argsort(np.array(ids, np.int64))
        ids, x, labels, node_ids = [ids[i] for i in order], x[order], [labels[i] for i in order], None

    if not any(labels):
        raise ValueError(
            f"{content}: the label column is empty; fill it, or remove the tab that ends each line"
        )
    with naming(content):
        fields = read_labels(labels, options)
    rows, columns = x.nonzero(as_tuple=True)
    return GraphData(
        graph=Graph.from_edge_index(_read_edges(cites, ids), len(ids)),
        x=csr_features(rows, columns, x[rows, columns], (x.shape[0], x.shape[1])),
        node_ids=node_ids,
        name=content.stem,
        **fields,
    )


def read_linqs_zip(path: Path, options: Options) -> GraphData:
    with tempfile.TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(path) as archive:
                members = [name for name in archive.namelist() if name.endswith((".content", ".cites"))]
                for member in members:
                    (Path(folder) / Path(member).name).write_bytes(archive.read(member))
        except Exception as error:  # Damage surfaces from zipfile and zlib, which share no base class.
            raise ValueError(f"{path}: cannot be unpacked ({error})") from None
        if sum(name.endswith(".content") and not Path(name).name.startswith(".") for name in members) != 1:
            raise ValueError(
                f"{path}: expected one NAME.content with its NAME.cites; unpack any other archive"
            )
        try:
            return read_linqs(Path(folder), options)
        except (OSError, ValueError) as error:
            raise ValueError(str(error).replace(folder, str(path))) from None


def _find_pair(path: Path) -> tuple[Path, Path]:
    if path.is_dir():
        # Archives made on macOS leave a hidden "._NAME.content" beside each file.
        found = sorted(file for file in path.glob("*.content") if not file.name.startswith("."))
        if not found:
            raise FileNotFoundError(f"{path}: the folder has no NAME.content file")
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise ValueError(f"{path}: the folder has several graphs ({names}); give the path of one")
        path = found[0]
    content, cites = path.with_suffix(".content"), path.with_suffix(".cites")
    for file in (content, cites):
        if not file.is_file():
            raise FileNotFoundError(f"{file}: no such file, and {path.name} needs it")
    return content, cites


def _read_lines(path: Path) -> Lines:
    """The lines that are not blank, with their numbers."""
    with naming(path):
        text = read_text(path)
    return [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def _node_fields(line: str) -> list[str]:
    """A line's fields. Where tabs separate them, the label may contain spaces, or be empty."""
    if line.rstrip(" ").endswith("\t") and is_number(line.rsplit(None, 1)[-1]):
        return [*line.split(), ""]
    rest, _, label = line.strip().rpartition("\t")
    return [*rest.split(), label.strip()] if "\t" in rest else line.split()


def _read_nodes(path: Path, lines: Lines) -> tuple[list[str], Tensor, list[str]]:
    first_number, width = lines[0][0], len(_node_fields(lines[0][1]))
    if width < 3:
        raise ValueError(
            f"{path}, line {first_number}: expected an id, features and a label separated by tabs or "
            f"spaces, got {width} field(s)"
        )
    line_of: dict[str, int] = {}
    labels = []
    x = np.empty((len(lines), width - 2), np.float32)
    for row, (number, line) in enumerate(lines):
        fields = _node_fields(line)
        where = f"{path}, line {number}"
        if len(fields) != width:
            raise ValueError(f"{where}: {len(fields)} fields, but line {first_number} has {width}")
        if line_of.setdefault(fields[0], number) != number:
            raise ValueError(f"{where}: node {fields[0]!r} is already on line {line_of[fields[0]]}")
        try:
            with np.errstate(over="raise"):
                x[row] = fields[1:-1]
        except (ValueError, FloatingPointError) as error:
            raise ValueError(f"{where}: a feature is not a number that float32 holds ({error})") from None
        labels.append(fields[-1])
    return list(line_of), torch.from_numpy(x), labels


def _read_edges(path: Path, ids: list[str]) -> Tensor:
    """An edge runs from the citing paper to the cited one."""
    index = {node: position for position, node in enumerate(ids)}
    edges = []
    for number, line in _read_lines(path):
        fields = line.split()
        if len(fields) != 2:
            raise ValueError(
                f"{path}, line {number}: expected two ids separated by a tab or spaces, "
                f"got {len(fields)} field(s)"
            )
        for node in fields:
            if node not in index:
                raise ValueError(
                    f"{path}, line {number}: node {node!r} is not in {path.stem}.content; "
                    "add it there, or remove this line"
                )
        cited, citing = fields
        edges.append((index[citing], index[cited]))
    return torch.tensor(edges, dtype=torch.int64).reshape(-1, 2).T.contiguous()
