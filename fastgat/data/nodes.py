"""Join tables of labels and features to a graph that has only edges."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fastgat.data.delimited import Delimited
from fastgat.data.graph_data import GraphData
from fastgat.data.ids import refuse_twin_ids, spelt_ids, whole_numbers
from fastgat.data.node_columns import find_id, is_known_header
from fastgat.data.node_fields import NodeFields, NodeTable
from fastgat.data.options import Options, option
from fastgat.data.tables import Table, is_parquet, locate, read_parquet
from fastgat.data.text import is_missing, is_number, naming, read_text, require, shown, whole_number
from fastgat.graph import Graph

_is_total = re.compile(r"(?i)(grand )?(totals?|sum):?").fullmatch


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
    written = np.array([cell for source in sources for cell in source.table.cells(source.id_column)], object)
    ids, written = every.unique(), written[~every.duplicated()]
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
    fields = NodeFields(sources, ids.to_numpy(), options).read()
    # A spreadsheet's last row may be a sum or a footnote, which would silently become a node.
    for source in sources:
        last, row = source.ids[-1], source.table.frame.iloc[-1]
        is_note = fields["feature_names"] and len(row) > 2 and row.ne("").sum() == 1
        if isinstance(last, str) and (is_note or _is_total(last)) and last not in known:
            cause = f"the last row, {shown(last)}, has no edge and looks like a sum or a note; remove it"
            raise ValueError(f"{source.path}: {cause}")
    return replace(
        data,
        graph=Graph.from_edge_index(torch.from_numpy(position)[data.graph.edge_index.long()], len(ids)),
        node_ids=spelt_ids(ids.to_numpy(copy=True), written),
        **fields,
    )


def _read(path: Path, known: np.ndarray, options: Options) -> NodeTable:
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
    return NodeTable(path, table, column, ids)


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
                made_up = ["id", "label"] if len(names) == 2 else [f"column {at}" for at in range(len(names))]
                names = commented if commented and table.is_under_marked_row else made_up
                start, given = 0, column
        column = find_id(names, given, len(options.tables) == 1)
    table.load(names, start, "nodes")
    table.refuse_rows_like_comments("a node", known.dtype.kind == "i")
    return table, column


def _starts_with_a_node(table: Delimited, column: int, known: np.ndarray) -> bool:
    """Whether the first row is no header: its id is a number or the graph's, or its last cell comes again."""
    first, rest = table.first_row, table.read(1, dtype=object)
    if rest.empty or rest.shape[1] < len(first):
        return False
    if first == [str(place) for place in range(len(first))]:  # the header of a DataFrame without names
        return not rest[column].eq(first[column]).any() and (len(first) == 2 or column in known)
    is_node = is_number(first[column]) or first[column] in known.tolist()
    return bool(is_node or (first[-1] and rest[len(first) - 1].eq(first[-1]).any()))
