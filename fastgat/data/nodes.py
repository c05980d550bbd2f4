"""Join tables of labels and features to a graph that has only edges."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fastgat.data.delimited import Delimited
from fastgat.data.graph_data import GraphData
from fastgat.data.node_columns import find_id, is_known_header
from fastgat.data.node_fields import NodeFields, NodeTable
from fastgat.data.options import Options, option
from fastgat.data.tables import Table, is_parquet, locate, read_parquet
from fastgat.data.text import (
    is_missing,
    is_number,
    naming,
    read_text,
    refuse_twin_ids,
    require,
    shown,
    spelt_ids,
    whole_number,
    whole_numbers,
)
from fastgat.graph import Graph

_is_total = re.compile(r"(?i)(grand )?(totals?|sum):?").fullmatch


class _Listing(NamedTuple):
    table: Table
    id_column: int
    written: np.ndarray  # the ids as they are spelt
    ids: np.ndarray  # as the graph has them


def with_node_tables(data: GraphData, paths: list[Path], options: Options) -> GraphData:
    """The graph with its nodes in the tables' order. A node that no edge names is kept, without edges."""
    if data.bipartite or data.graph.num_src != data.graph.num_dst:
        raise ValueError(f"{data.name} is bipartite, and a table of {option('nodes')} needs one set of nodes")
    if data.x is not None or data.y is not None:
        raise ValueError(f"{data.name} has its own features or labels, so it takes no {option('nodes')}")
    pandas = require("pandas")
    known = np.arange(data.graph.num_dst) if data.node_ids is None else data.node_ids
    sources = [_read(path, known, options) for path in paths]
    every = pandas.Index(np.concatenate([source.ids for source in sources]), dtype=sources[0].ids.dtype)
    is_first = ~every.duplicated()
    ids, written = every[is_first], np.concatenate([source.written for source in sources])[is_first]
    position = ids.get_indexer(known)
    with naming(", ".join(map(str, paths))):
        if ids.dtype.kind != "i":
            refuse_twin_ids(np.concatenate([written, known[position < 0]]))
        if (position < 0).any():
            raise ValueError(
                f"the graph's node {shown(known[position < 0][0])} has no row; "
                f"add one, or pass {option('node_id')} if the ids are in another column"
                f"{'' if ids.dtype.kind == 'i' else ', or header=True (--header) if it names a column'}"
            )
    rows = [pandas.Index(source.ids, dtype=ids.dtype).get_indexer(ids) for source in sources]
    tables = [NodeTable(p, s.table, s.id_column, r) for p, s, r in zip(paths, sources, rows, strict=True)]
    fields = NodeFields(tables, written, options).read()
    for table, source in zip(tables, sources, strict=True):
        if table.rows[position].max() < len(source.ids) - 1:  # The last row has no edge.
            last, has_features = source.written[-1], bool(fields["feature_names"])
            is_note = has_features and ids.dtype.kind != "i" and _is_bare(source.table.frame.iloc[-1])
            if _is_total(last) or is_note:
                cause = f"the last row, {shown(last)}, has no edge and looks like a sum or a note; remove it"
                raise ValueError(f"{table.path}: {cause}")
    return replace(
        data,
        graph=Graph.from_edge_index(torch.from_numpy(position)[data.graph.edge_index.long()], len(ids)),
        node_ids=spelt_ids(ids.to_numpy(copy=True), written),
        **fields,
    )


def _is_bare(row: Any) -> bool:
    """Whether only one of several cells is filled."""
    return len(row) > 2 and row.eq("").sum() == len(row) - 1


def _read(path: Path, known: np.ndarray, options: Options) -> _Listing:
    with naming(path):
        if is_parquet(path):
            table = read_parquet(path)
            column = find_id(table.names, options.node_id, len(options.tables) == 1)
        else:
            table, column = _read_text(path, known, options)
        ids = written = np.array(table.cells(column), object)
        is_lost = [name[:1] in "#" and bool(is_missing(name)) for name in ids]
        table.refuse(is_lost, ids, "the id is missing: {}")
        if known.dtype.kind == "i":
            cause = f"the id {{}} is no integer, as the graph's are; correct it, or pass {option('node_id')}"
            if (ids := whole_numbers(written)) is written:
                table.refuse([whole_number(name) is None for name in ids], ids, cause)
        table.refuse(require("pandas").Index(ids).duplicated(), written, "the id {} is there twice")
    return _Listing(table, column, written, ids)


def _read_text(path: Path, known: np.ndarray, options: Options) -> tuple[Table, int]:
    """The table, and its column of ids."""
    given = options.node_id
    table = Delimited(read_text(path), lambda row, _: is_known_header(row, given))
    names, commented, start = table.first_row, table.commented_names(), 1
    with naming(f"line {table.line(0)}"):
        if not is_known_header(names, given):
            is_position = str(given).isdecimal()
            column = locate(names, int(str(given)), option("node_id")) if is_position else 0
            is_headless = _starts_with_a_node(table, column, known)
            if is_known_header(commented, given) and (is_headless or not is_position):
                names, start = commented, 0
            elif is_headless:
                names = commented if commented and table.is_under_marked_row else _made_up_names(names)
                start, given = 0, column
        column = find_id(names, given, len(options.tables) == 1)
    table.load(names, start, "nodes")
    table.refuse_rows_like_comments("a node", known.dtype.kind == "i")
    return table, column


def _made_up_names(row: list[str]) -> list[str]:
    return ["id", "label"] if len(row) == 2 else [f"column {place}" for place in range(len(row))]


def _starts_with_a_node(table: Delimited, column: int, known: np.ndarray) -> bool:
    """Whether the first row is no header: its id is a number or the graph's, or its last cell comes again."""
    first, rest = table.first_row, table.read(1, dtype=object)
    if rest.empty or rest.shape[1] < len(first):
        return False
    if first == [str(place) for place in range(len(first))]:  # the header of a DataFrame without names
        return not rest[column].eq(first[column]).any() and (len(first) == 2 or column in known)
    is_node = is_number(first[column]) or first[column] in known.tolist()
    return bool(is_node or (first[-1] and rest[len(first) - 1].eq(first[-1]).any()))
