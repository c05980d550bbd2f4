"""Read a table with an edge in each row."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastgat.data import konect
from fastgat.data.delimited import Delimited
from fastgat.data.edge_columns import (
    find_columns,
    find_header,
    is_known_header,
    names_both_ends,
    refuse_two_kinds,
)
from fastgat.data.graph_data import GraphData
from fastgat.data.ids import kept_ids, number_nodes, spelt_ids
from fastgat.data.options import Options, option
from fastgat.data.tables import TITLE, Table, listed, locate
from fastgat.data.text import is_number, naming
from fastgat.graph import Graph

# NetworkX ends each line with a dict of the edge's attributes.
_DICT = re.compile(r"[ \t,;|]\{(?:'.*)?\}[ \t]*$", re.MULTILINE)
_DICT_WEIGHT = re.compile(r"[{ ]'weight': (?:np\.\w+\()?([^,)}]*)")


def read_edge_list(text: str, options: Options) -> GraphData:
    first = re.search(r"^[ \t]*[^#%\s].*", text, re.MULTILINE)
    has_dicts = first and _DICT.search(first[0])

    def is_header(row: list[str], below: list[str]) -> bool:
        return options.header is not False and is_known_header(row, options, all(map(is_number, below[:2])))

    table = Delimited(_dicts_as_weights(text) if has_dicts else text, is_header)
    where = f"line {table.line(0)}"
    if sum(map(bool, table.first_row)) < 2:
        raise ValueError(f"{where}: expected two ids separated by spaces, a tab, ',', ';' or '|'; {TITLE}")
    names, start = find_header(table, options)
    table.load(names, start, "edges")
    kind = konect.kind_of(table)
    if kind == "bip" and options.bipartite is None:
        options = replace(options, bipartite=True)
    with naming(where):  # KONECT's fourth column is a time.
        columns, attributes = choose_columns(table.names, options, 3 if kind else None)
    data = read_edges(table, columns, attributes, options)
    table.refuse_rows_like_comments("an edge", data.node_ids is None or data.node_ids.dtype.kind == "i")
    # With a table of nodes, a header taken for an edge is caught anyway: the table lacks its two ids.
    if options.header is None and not (names or kind or has_dicts or options.tables):
        _refuse_header_as_edge(table, columns, data)
    if kind and options.konect_header:
        return konect.as_described(data, table, options)
    return data


def choose_columns(
    names: list[str], options: Options, width: int | None = None
) -> tuple[list[int], list[int]]:
    """The ends and any weight, by default among the first `width` columns, and then the attributes."""
    attributes = [locate(names, column, "--edge-attr") for column in options.edge_attr or ()]
    if options.columns is None:
        return find_columns(names[:width], attributes), attributes
    columns = [locate(names, column, option("columns")) for column in options.columns]
    if len(set(columns)) < len(columns):
        raise ValueError(f"{option('columns')} names a column twice: {options.columns}")
    return columns, attributes


def read_edges(table: Table, columns: list[int], attributes: list[int], options: Options) -> GraphData:
    ends, bipartite = columns[:2], bool(options.bipartite)
    sides = [number_nodes(table, side, options) for side in ([ends[:1], ends[1:]] if bipartite else [ends])]
    edges = np.concatenate([codes for codes, _ in sides]) if bipartite else sides[0][0]
    src_ids, dst_ids = sides[0][1], sides[-1][1]
    if options.bipartite is None and any(table.names):
        refuse_two_kinds([table.names[end] for end in ends], edges, src_ids, options)
    node_ids = kept_ids(src_ids)
    if options.padded_ids and not (bipartite or options.tables):
        written = np.empty(len(src_ids), object)
        written[edges] = [table.cells(end) for end in ends]
        node_ids = spelt_ids(src_ids, written)
    return GraphData(
        graph=Graph.from_edge_index(torch.from_numpy(edges), (len(src_ids), len(dst_ids))),
        node_ids=node_ids,
        dst_ids=kept_ids(dst_ids) if bipartite else None,
        bipartite=bipartite,
        **edge_values(table, columns[2:], attributes),
    )


def edge_values(table: Table, weight: list[int], attributes: list[int]) -> dict[str, Any]:
    """`edge_weight` and `edge_attr`, where there are columns for them."""
    weights, attrs = (
        [torch.from_numpy(table.finite(c, table.values(c), what, option("columns"))) for c in columns]
        for what, columns in (("weight", weight), ("attribute", attributes))
    )
    return {
        "edge_weight": weights[0] if weights else None,
        "edge_attr": torch.stack(attrs, 1) if attrs else None,
    }


def _dicts_as_weights(text: str) -> str:
    """The text with each dict replaced by its weight. As in NetworkX, an edge without one has 1."""

    def weight(found: re.Match[str]) -> str:
        return found[0][0] + (value[1] if (value := _DICT_WEIGHT.search(found[0])) else "1")

    return _DICT.sub(weight if _DICT_WEIGHT.search(text) else "", text)


def _refuse_header_as_edge(table: Delimited, columns: list[int], data: GraphData) -> None:
    """A first row is surely an edge if it has a number where the others do, or if its nodes come again."""
    first = table.first_row
    has_number = any(
        is_number(cell) and table.frame[c].dtype.kind in "iuf" for c, cell in enumerate(first) if cell
    )
    if has_number and not names_both_ends(first):
        return
    edges = data.graph.edge_index.numpy()
    later = edges[:, (edges != edges[:, :1]).any(0)]  # A header may be repeated, where files were joined.
    if not (later == edges[:, :1] if data.bipartite else np.isin(later, edges[:, 0])).any():
        cells = listed([first[column] for column in columns])
        raise ValueError(f"line {table.line(0)}: {cells} may be a header or an edge; pass {option('header')}")
