"""Choose the reader for a path."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastgat.data.edge_list import choose_columns, read_edge_list, read_edges
from fastgat.data.graph_data import GraphData, with_reverse_edges
from fastgat.data.graphml import read_graphml
from fastgat.data.linqs import read_linqs, read_linqs_zip
from fastgat.data.matrix import BANNER, read_matrix_market
from fastgat.data.nodes import with_node_tables
from fastgat.data.npz import read_npz
from fastgat.data.options import Column, Options, PathLike, option
from fastgat.data.pyg import family_of, read_dataset
from fastgat.data.tables import is_parquet, read_parquet
from fastgat.data.text import OPENERS, naming, read_text

_TEXTS = (".txt", ".csv", ".tsv", ".tab", ".dat", ".edges", ".edgelist", ".el", ".mtx", "")


def load_graph(
    path: PathLike,
    *,
    undirected: bool = False,
    nodes: PathLike | Sequence[PathLike] | None = None,
    columns: Sequence[Column] | None = None,
    header: bool | None = None,
    bipartite: bool | None = None,
    node_id: Column | None = None,
    label: Column | None = None,
    features: Sequence[Column] | None = None,
    split: Column | None = None,
    task: str | None = None,
    unlabelled: Sequence[str | float] | None = None,
) -> GraphData:
    """Read a graph, with the features, labels, masks and edge weights that the file has.

    A column is given by its name, or by its position from 0. An option that is None is taken from the file
    where that is certain. Otherwise the error says to pass it.

    Args:
        path: An edge list, a Matrix Market or a GraphML file, possibly compressed; a Parquet table of edges;
            an `.npz` archive; or `NAME.content` and `NAME.cites`, as their folder, either file or a `.zip`.
            Nothing is ever unpickled.
        undirected: Append the reverse of each edge that has none, with that edge's weight.
        nodes: A table with a row for each node, or several to join by id, for a `path` that has only edges.
        columns: Of an edge list: `(source, target)` or `(source, target, weight)`.
        header: Whether the first row of an edge list names its columns.
        bipartite: Whether sources and targets are different nodes, each side with ids of its own.
        node_id, label, split: Columns of `nodes`. `split` holds train, val or test.
        features: Columns of `nodes`, or patterns such as `word_*`. By default, all that have no other use.
        task: "regression" reads a table's labels as float64, with NaN for none. "classification" lets
            fractions be classes.
        unlabelled: The labels that stand for none, in place of `NA`, `None`, negative numbers and the like.

    Raises:
        OSError: The file is missing or cannot be read.
        ValueError: The file is malformed or ambiguous. The message names it and the cause.
    """
    edges: dict[str, Any] = {"columns": columns, "header": header, "bipartite": bipartite}
    table: dict[str, Any] = {"node_id": node_id, "label": label, "features": features, "split": split}
    options = Options(undirected=undirected, nodes=nodes, task=task, unlabelled=unlabelled, **edges, **table)
    data = _finish(_read(_existing(path), options), path, options)
    if data.y is not None and data.unlabelled is None:
        options.refuse(("task", "unlabelled"), f"is for a table's labels, and {path} has an array")
    return data


def load_graph_or_dataset(name: str, **options: Any) -> GraphData:
    """As `load_graph`, and also `Planetoid/Cora` and the like, which PyG downloads and may unpickle."""
    given = Options(**options)
    if family_of(name) is None:
        return _finish(_read(_existing(name), given), name, given)
    with naming(name):
        _refuse_columns(given)
        _refuse_node_columns(given)
        data = replace(read_dataset(Path(name)), name=Path(name).name)
    return _finish(data, name, given)


def _read(path: Path, options: Options) -> GraphData:
    suffix = path.suffix.lower()
    unpacked = path.with_suffix("") if suffix in OPENERS else path
    if unpacked.suffix.lower() == ".graphml":
        options.refuse(("columns", "header"), "is for the columns of an edge list, and this is GraphML")
        return replace(read_graphml(path, options), name=unpacked.stem)
    _refuse_node_columns(options)
    if is_parquet(path):
        with naming(path):
            options.refuse(("header",), "is for text, and Parquet always names its columns")
            table = read_parquet(path)
            return replace(read_edges(table, *choose_columns(table.names, options), options), name=path.stem)
    if path.is_dir() or suffix in (".content", ".cites", ".zip"):  # These readers name the file at fault.
        _refuse_columns(options)
        return (read_linqs_zip if suffix == ".zip" and path.is_file() else read_linqs)(path, options)
    is_text = unpacked.suffix.lower() in _TEXTS
    with naming(path):
        if suffix == ".npz":
            _refuse_columns(options)
            return replace(read_npz(path), name=path.stem)
        is_konect = not is_text and unpacked.name.startswith("out.")
        if not (is_text or is_konect or options.columns):
            raise ValueError(
                "unknown format; expected .txt, .csv, .tsv, .parquet, .graphml, .mtx, .npz, or a folder with "
                f"NAME.content and NAME.cites; for a text with an edge on each line, pass {option('columns')}"
            )
        text, name = read_text(path), unpacked.name[4:] if is_konect else unpacked.stem
        if unpacked.suffix.lower() == ".mtx" or BANNER.match(text):
            _refuse_columns(options)
            return replace(read_matrix_market(text), name=name)
        return replace(read_edge_list(text, options), name=name)


def _refuse_columns(options: Options) -> None:
    options.refuse(("columns", "header", "edge_attr"), "is for the columns of an edge list, and this is none")


def _refuse_node_columns(options: Options) -> None:
    if not options.tables:
        options.refuse(("node_id", "label", "features", "split"), f"needs a table of {option('nodes')}")


def _finish(data: GraphData, path: PathLike, options: Options) -> GraphData:
    if options.bipartite is not None:
        if not options.bipartite and data.graph.num_src != data.graph.num_dst:
            raise ValueError(f"{path}: bipartite=False (--no-bipartite) needs as many sources as targets")
        data = replace(data, bipartite=options.bipartite)
    if options.tables:
        data = with_node_tables(data, [_existing(table) for table in options.tables], options)
    with naming(path):
        return with_reverse_edges(data) if options.undirected else data


def _existing(path: PathLike) -> Path:
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path}: no such file or folder")
    return Path(path)
