"""Read a table with an edge in each row."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastgat.data import konect
from fastgat.data.delimited import TITLE, Delimited
from fastgat.data.edge_columns import (
    PAIRS,
    find_columns,
    find_header,
    is_known_header,
    names_both_ends,
    refuse_two_kinds,
)
from fastgat.data.graph_data import GraphData
from fastgat.data.options import Options, option
from fastgat.data.tables import Table, listed, locate
from fastgat.data.text import (
    SPREADSHEET_ERROR,
    is_blank,
    is_number,
    is_padded,
    kept_ids,
    naming,
    refuse_twin_ids,
    require,
    whole_numbers,
)
from fastgat.graph import Graph

# NetworkX ends each line with a dict of the edge's attributes.
_DICT = re.compile(r"[ \t,;|]\{(?:'.*)?\}[ \t]*$", re.MULTILINE)
_DICT_WEIGHT = re.compile(r"[{ ]'weight': (?:np\.\w+\()?([^,)}]*)")
# An error, or a long number of which a spreadsheet kept six digits. Either would join unrelated nodes.
_is_spoilt = re.compile(rf"{SPREADSHEET_ERROR}|\d([.,]\d{{1,5}})?E\+[1-9]\d").fullmatch
# Where words are under this share of the ids, they are a footer or a slip.
_RARE = 0.1


def read_edge_list(text: str, options: Options) -> GraphData:
    first = re.search(r"^[ \t]*[^#%\s].*", text, re.MULTILINE)
    has_dicts = first and _DICT.search(first[0])
    rows = _dicts_as_weights(text) if has_dicts else text
    table = Delimited(rows, lambda row, below: is_known_header(row, below, options))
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
    # A table of nodes has no row for a header, and so refuses it.
    if options.header is None and not (names or kind or has_dicts or options.tables):
        _refuse_header_as_edge(table, columns, data)
    if kind and options.konect_header:
        return konect.as_described(data, table, options)
    return _with_padded_ids(data, table, columns[:2]) if options.padded_ids and not options.tables else data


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
    sides = [_number_nodes(table, side, options) for side in ([ends[:1], ends[1:]] if bipartite else [ends])]
    edges = np.concatenate([codes for codes, _ in sides]) if bipartite else sides[0][0]
    src_ids, dst_ids = sides[0][1], sides[-1][1]
    if options.bipartite is None and any(table.names):
        refuse_two_kinds([table.names[end] for end in ends], edges, src_ids, options)

    def numbers(columns: list[int], what: str) -> Any:
        advice = f"correct it, or choose the columns with {option('columns')}"
        return torch.from_numpy(table.numbers(columns, what, advice)) if columns else None

    return GraphData(
        graph=Graph.from_edge_index(torch.from_numpy(edges), (len(src_ids), len(dst_ids))),
        edge_weight=numbers(columns[2:], "weight")[:, 0] if columns[2:] else None,
        edge_attr=numbers(attributes, "attribute"),
        node_ids=kept_ids(src_ids),
        dst_ids=kept_ids(dst_ids) if bipartite else None,
        bipartite=bipartite,
    )


def _with_padded_ids(data: GraphData, table: Table, ends: list[int]) -> GraphData:
    if data.bipartite or (data.node_ids is not None and data.node_ids.dtype.kind != "i"):
        return data
    written = np.empty(data.graph.num_dst, object)
    for nodes, column in zip(data.graph.edge_index.numpy(), ends, strict=True):
        written[nodes] = table.text(column)
    written = np.array([name.strip() for name in written], object)
    return replace(data, node_ids=written) if any(map(is_padded, written)) else data


def _dicts_as_weights(text: str) -> str:
    """As in NetworkX, an edge without a weight has 1."""

    def weight(found: re.Match[str]) -> str:
        return found[0][0] + (value[1] if (value := _DICT_WEIGHT.search(found[0])) else "1")

    return _DICT.sub(weight if _DICT_WEIGHT.search(text) else "", text)


def _number_nodes(table: Table, columns: list[int], options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The nodes in these columns `[columns, E]`, and their sorted ids: whole numbers, or else names."""
    factorize = require("pandas").factorize
    if all(table.frame[column].dtype in (np.int64, np.int32) for column in columns):
        ends = np.concatenate([table.frame[column] for column in columns], dtype=np.int64)
        codes, ids = factorize(ends, sort=True)
        return codes.reshape(len(columns), -1), ids

    # Only the distinct cells are looked at one by one.
    codes, cells = factorize(np.concatenate([table.text(column) for column in columns]))
    codes, ids = codes.reshape(len(columns), -1), np.array([cell.strip() for cell in cells], object)

    def marked(test: Callable[[str], Any]) -> np.ndarray:
        return np.fromiter(map(bool, map(test, ids)), bool, len(ids))

    def refuse(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            table.refuse(wrong[codes.T], ids[codes.T], message)

    refuse(ids == "", f"an id is missing, or the first line has another separator; {TITLE}")
    refuse(marked(_is_spoilt), "the id {} is what a spreadsheet leaves of a lost value")
    refuse(marked(lambda name: "\n" in name), "the id {} spans lines; is a quote left open?")
    is_guess = not any(table.names) and options.columns is None
    if not (is_word := ~marked(is_number)).any():
        refuse(marked(table.may_be_thousands), "the id {} may have a thousands separator; save it without")
        if is_guess:
            advice = f"pass {option('columns')}"
            refuse(marked(lambda name: float(name) % 1), f"the id {{}} is a fraction; {advice}")
        ids = whole_numbers(ids)
    else:
        words = is_word[codes]
        is_stray = words.mean() < _RARE or (words.any(0).sum() == 1 and words.shape[1] > 2)
        # A table of nodes settles which ids there are.
        if (is_stray and not options.tables) or all(map(is_blank, ids[is_word])):
            refuse(is_word, f"the id {{}} is not a number, as the others are; {TITLE}")
        if is_guess and all(all(map(is_number, re.split(r"[\s;|]+", name))) for name in ids[is_word]):
            refuse(is_word, "the id {} is several numbers; use one separator, and '.' for decimals")
        if all(header := [table.names[column] for column in columns]) and len(columns) == 2:
            repeats = (ids == header[0])[codes[0]] & (ids == header[1])[codes[1]]
            table.refuse(repeats, repeats, "the header is here again; remove the line")
        refuse_twin_ids(ids)
    order, ids = factorize(ids, sort=True)
    return order[codes], ids


def _refuse_header_as_edge(table: Delimited, columns: list[int], data: GraphData) -> None:
    """A first row is surely an edge if it has a number where the others do, or if its nodes come again."""
    first = table.first_row
    has_number = any(
        is_number(cell) and table.frame[c].dtype.kind in "iuf" for c, cell in enumerate(first) if cell
    )
    if has_number and not names_both_ends(first, PAIRS):
        return
    edges = data.graph.edge_index.numpy()
    later = edges[:, (edges != edges[:, :1]).any(0)]  # A header may be repeated, where files were joined.
    if not (later == edges[:, :1] if data.bipartite else np.isin(later, edges[:, 0])).any():
        cells = listed([first[column] for column in columns])
        raise ValueError(f"line {table.line(0)}: {cells} may be a header or an edge; pass {option('header')}")
