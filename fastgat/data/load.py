"""Choose the reader for a path."""

import os
from pathlib import Path

from fastgat.data.graph_data import GraphData
from fastgat.data.linqs import read_linqs
from fastgat.data.npz import read_npz

# Each reader takes (path, undirected), and raises a ValueError that names the file and the cause.
_READERS = {".npz": read_npz, ".content": read_linqs, ".cites": read_linqs}


def load_graph(path: str | os.PathLike[str], *, undirected: bool = False) -> GraphData:
    """Read a graph, with the features, labels, masks and edge weights that the file has.

    Args:
        path: An `.npz` archive with an `edge_index` array, or a folder with `NAME.content` and
            `NAME.cites` (or either of those two files). Nothing is ever unpickled.
        undirected: Append the reverse of each edge that has none.

    Raises:
        OSError: The file is missing or cannot be read.
        ValueError: The file is malformed. The message names it and the cause.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    reader = read_linqs if path.is_dir() else _READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(
            f"{path}: unknown format; expected an .npz file, or a folder with NAME.content and NAME.cites"
        )
    return reader(path, undirected)
