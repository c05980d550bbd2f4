"""Choose the reader for a path."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from fastgat.data.edge_list import read_edge_list
from fastgat.data.graph_data import GraphData, with_reverse_edges
from fastgat.data.linqs import read_linqs, read_linqs_zip
from fastgat.data.matrix import read_matrix_market
from fastgat.data.nodes import with_node_table
from fastgat.data.npz import read_npz
from fastgat.data.pyg import family_of, read_dataset
from fastgat.data.tables import OPENERS

Reader = Callable[[Path], GraphData]
PathLike = str | os.PathLike[str]

_EDGE_LISTS = (".txt", ".csv", ".tsv", ".tab", ".dat", ".edges", ".edgelist", ".el", "")
_TEXT_READERS: dict[str, Reader] = {".mtx": read_matrix_market, **dict.fromkeys(_EDGE_LISTS, read_edge_list)}


def load_graph(path: PathLike, *, undirected: bool = False, nodes: PathLike | None = None) -> GraphData:
    """Read a graph, with the features, labels, masks and edge weights that the file has.

    Args:
        path: An edge list or a Matrix Market file, possibly compressed; an `.npz` archive with an
            `edge_index` array or a SciPy matrix; or `NAME.content` and `NAME.cites`, as their folder,
            either file or a `.zip`. Nothing is ever unpickled.
        undirected: Append the reverse of each edge that has none.
        nodes: A table with an id, a label and features for each node, for a `path` that has only edges.

    Raises:
        OSError: The file is missing or cannot be read.
        ValueError: The file is malformed. The message names it and the cause.
    """
    path = _existing(path)
    # These name whichever of their two files is at fault.
    if path.is_dir() or path.suffix.lower() in (".content", ".cites"):
        data = read_linqs(path)
    elif path.suffix.lower() == ".zip":
        data = read_linqs_zip(path)
    else:
        plain = path.with_suffix("") if path.suffix.lower() in OPENERS else path
        reader = read_npz if path.suffix.lower() == ".npz" else _TEXT_READERS.get(plain.suffix.lower())
        with _naming(path):
            if reader is None:
                raise ValueError(
                    "unknown format; expected an edge list (.txt, .csv, .tsv), .mtx, .npz, "
                    "or a folder with NAME.content and NAME.cites"
                )
            data = replace(reader(path), name=plain.stem)
    return _finish(data, path, undirected, nodes)


def load_graph_or_dataset(name: str, *, undirected: bool = False, nodes: str | None = None) -> GraphData:
    """As `load_graph`, and also `Planetoid/Cora` and the like, which PyG downloads and may unpickle."""
    if family_of(name) is None:
        return load_graph(name, undirected=undirected, nodes=nodes)
    path = Path(name)
    with _naming(path):
        data = replace(read_dataset(path), name=path.name)
    return _finish(data, path, undirected, nodes)


def _finish(data: GraphData, path: Path, undirected: bool, nodes: PathLike | None) -> GraphData:
    if nodes is not None:
        with _naming(table := _existing(nodes)):
            data = with_node_table(data, table)
    with _naming(path):
        return with_reverse_edges(data) if undirected else data


def _existing(path: PathLike) -> Path:
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path}: no such file or folder")
    return Path(path)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path}{',' if str(error).startswith('line ') else ':'} {error}") from None
