"""Read a text with an edge on each line."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastgat.data.edge_columns import PAIRS, find_columns, find_header, may_be_two_kinds, names_both_ends
from fastgat.data.graph_data import GraphData
from fastgat.data.options import Options, option
from fastgat.data.tables import TITLE, Table, listed, locate
from fastgat.data.text import (
    SPREADSHEET_ERROR,
    is_gap,
    is_missing,
    is_number,
    kept_ids,
    naming,
    refuse_twins,
    require,
    whole_number,
)
from fastgat.graph import Graph

_KONECT = re.compile(r"%\s*(sym|asym|bip)\b")
# NetworkX ends each line with a dict of the edge's attributes.
_DICT = re.compile(r"[ \t,;|]\{(?:'.*)?\}[ \t]*$", re.MULTILINE)
_DICT_WEIGHT = re.compile(r"[{ ]'weight': (?:np\.\w+\()?([^,)}]*)")
# An error, or a long number of which a spreadsheet kept six digits.
_is_spoilt = re.compile(rf"{SPREADSHEET_ERROR}|\d([.,]\d{{1,5}})?E\+[1-9]\d").fullmatch
_is_joined = re.compile(r"\d+[\s;|]+\d[\d\s.;|]*").fullmatch
# Where words are under this share of the ids, they are a footer or a slip.
_RARE = 0.1


def read_edge_list(text: str, options: Options) -> GraphData:
    first = re.search(r"^[ \t]*[^#%\s].*", text, re.MULTILINE)
    has_dicts = first and _DICT.search(first[0])
    table = Table(_dicts_as_weights(text) if has_dicts else text)
    where = f"line {table.line(0)}"
    if sum(map(bool, table.first_row)) < 2:
        raise ValueError(f"{where}: expected two ids separated by spaces, a tab, ',', ';' or '|'; {TITLE}")
    names, start = find_header(table, options)
    table.load(names, start, "edges")
    konect = _KONECT.match("".join(table.top_comments[:1]))
    with naming(where):
        attributes = [locate(table.names, c, "--edge-attr") for c in options.edge_attr or ()]
        if options.columns is not None:
            columns = [locate(table.names, c, option("columns")) for c in options.columns]
        else:  # KONECT's fourth column is a time.
            columns = find_columns(table.names[:3] if konect else table.names, attributes)
    if len(set(columns)) < len(columns):
        raise ValueError(f"{option('columns')} names a column twice: {options.columns}")

    ends = columns[:2]
    bipartite = bool(konect and konect[1] == "bip") if options.bipartite is None else options.bipartite
    sides = [_number_nodes(table, side, options) for side in ([ends[:1], ends[1:]] if bipartite else [ends])]
    edges = np.concatenate([codes for codes, _ in sides]) if bipartite else sides[0][0]
    src_ids, dst_ids = sides[0][1], sides[-1][1]
    table.refuse_rows_like_comments("an edge", src_ids.dtype.kind == "i")
    # A table of nodes has no row for a header, and so refuses it.
    if options.header is None and not (names or konect or has_dicts or options.tables):
        _refuse_header_as_edge(table, columns, edges, bipartite)
    if options.bipartite is None and names and not bipartite:
        is_guess = src_ids.dtype.kind == "i" and options.columns is None and not options.tables
        if may_be_two_kinds(names[ends[0]], names[ends[1]], is_guess) and np.isin(*edges).any():
            raise ValueError(
                f"{where}: the columns {listed([names[end] for end in ends])} share ids, but may hold "
                f"two kinds of node; pass {option('bipartite')}"
            )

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


def _dicts_as_weights(text: str) -> str:
    """As in NetworkX, an edge without a weight has 1."""

    def weight(found: re.Match[str]) -> str:
        return found[0][0] + (value[1] if (value := _DICT_WEIGHT.search(found[0])) else "1")

    return _DICT.sub(weight if _DICT_WEIGHT.search(text) else "", text)


def _number_nodes(table: Table, columns: list[int], options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The nodes in these columns `[columns, E]`, and their sorted ids: whole numbers, or else names."""
    factorize = require("pandas").factorize
    if all(table.frame[column].dtype == np.int64 for column in columns):
        codes, ids = factorize(np.concatenate([table.frame[column] for column in columns]), sort=True)
        return codes.reshape(len(columns), -1), ids

    # Only the distinct cells are looked at one by one.
    codes, cells = factorize(np.concatenate([table.text(column) for column in columns]))
    codes, ids = codes.reshape(len(columns), -1), np.array([cell.strip() for cell in cells], object)

    def marked(test: Callable[[str], Any]) -> np.ndarray:
        return np.fromiter(map(bool, map(test, ids)), bool, len(ids))

    def refuse(wrong: np.ndarray, message: str) -> None:
        if wrong.any():
            table.refuse(wrong[codes.T], ids[codes.T], message)

    refuse(ids == "", f"an id is missing, or line {table.line(0)} has another separator; {TITLE}")
    refuse(marked(_is_spoilt), "the id {} is what a spreadsheet leaves of a lost value")
    refuse(marked(lambda name: "\n" in name), "the id {} spans lines; is a quote left open?")
    if not (is_word := ~marked(is_number)).any():
        if not any(table.names) and options.columns is None:
            refuse(
                marked(lambda name: float(name) % 1), f"the id {{}} is a fraction; pass {option('columns')}"
            )
        if None not in (values := [whole_number(name) for name in ids]):
            ids = np.array(values, np.int64)
    else:
        words = is_word[codes]
        is_stray = words.mean() < _RARE or (words.any(0).sum() == 1 and words.shape[1] > 2)
        # A table of nodes settles which ids there are.
        if (is_stray and not options.tables) or all(is_missing(s) or is_gap(s) for s in ids[is_word]):
            refuse(is_word, f"the id {{}} is not a number, as the others are; {TITLE}")
        refuse(marked(_is_joined), "the id {} is several numbers; use one separator, and '.' for decimals")
        if all(header := [table.names[column] for column in columns]) and len(columns) == 2:
            repeats = (ids == header[0])[codes[0]] & (ids == header[1])[codes[1]]
            table.refuse(repeats, repeats, "the header is here again; remove the line")
        refuse_twins((name for name in ids if not name.isascii()), str, "ids")
    order, ids = factorize(ids, sort=True)
    return order[codes], ids


def _refuse_header_as_edge(table: Table, columns: list[int], edges: np.ndarray, bipartite: bool) -> None:
    """A first row is surely an edge if it has a number where the others do, or if its nodes come again."""
    first = table.first_row
    has_number = any(
        is_number(cell) and table.frame[c].dtype.kind in "iuf" for c, cell in enumerate(first) if cell
    )
    if has_number and not names_both_ends(first, PAIRS):
        return
    later = edges[:, (edges != edges[:, :1]).any(0)]  # A header may be repeated, where files were joined.
    if not (later == edges[:, :1] if bipartite else np.isin(later, edges[:, 0])).any():
        cells = listed([first[column] for column in columns])
        raise ValueError(f"line {table.line(0)}: {cells} may be a header or an edge; pass {option('header')}")
