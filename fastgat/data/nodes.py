"""Join tables of labels and features to a graph that has only edges."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastgat.data.graph_data import MASKS, GraphData, one_hot
from fastgat.data.node_columns import find_id, find_label, key, named_features, other_features
from fastgat.data.options import Options, option
from fastgat.data.tables import Table, locate
from fastgat.data.text import (
    classes,
    is_gap,
    is_missing,
    kept_ids,
    naming,
    read_text,
    require,
    shown,
    whole_number,
)
from fastgat.graph import Graph

_PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
_FLAGS = {"1": 0, "1.0": 0, "true": 0, "0": -1, "0.0": -1, "false": -1}
_is_total = re.compile(r"(?i)(grand )?(totals?|sum):?").fullmatch
_is_padded = re.compile(r"\+|-?0\d").match


@dataclass
class _NodeTable:
    path: Path
    table: Table
    id_column: int
    written: np.ndarray  # the ids as they are spelt
    ids: np.ndarray  # as the graph has them
    rows: Any = None  # each node's row, or -1


def with_node_tables(data: GraphData, paths: list[Path], options: Options) -> GraphData:
    """The graph with its nodes in the tables' order. A node that no edge names is kept, without edges."""
    if data.bipartite or data.graph.num_src != data.graph.num_dst:
        raise ValueError(f"{data.name} is bipartite, and a table of {option('nodes')} needs one set of nodes")
    if data.x is not None or data.y is not None:
        raise ValueError(f"{data.name} has its own features or labels, so it takes no {option('nodes')}")
    pandas = require("pandas")
    known = np.arange(data.graph.num_dst) if data.node_ids is None else data.node_ids
    sources = [_read(path, known.dtype.kind == "i", options) for path in paths]
    every = pandas.Index(np.concatenate([source.ids for source in sources]), dtype=sources[0].ids.dtype)
    is_first = ~every.duplicated()
    ids, written = every[is_first], np.concatenate([source.written for source in sources])[is_first]
    for source in sources:
        source.rows = pandas.Index(source.ids, dtype=ids.dtype).get_indexer(ids)
    position = ids.get_indexer(known)
    if (position < 0).any():
        raise ValueError(
            f"{', '.join(map(str, paths))}: the graph's node {shown(known[position < 0][0])} has no row; "
            f"add one, or pass {option('node_id')} if the ids are in another column"
            f"{'' if ids.dtype.kind == 'i' else ', or header=True (--header) if it names a column'}"
        )
    for source in sources:
        if _is_total(last := source.written[-1]) and source.rows[position].max() < len(source.ids) - 1:
            raise ValueError(
                f"{source.path}: the last row, {last!r}, has no edge and looks like a sum; remove it"
            )
    return replace(
        data,
        graph=Graph.from_edge_index(torch.from_numpy(position)[data.graph.edge_index.long()], len(ids)),
        # A postcode keeps its zeros and a telephone number its plus.
        node_ids=written if any(map(_is_padded, written)) else kept_ids(ids.to_numpy(copy=True)),
        **_Columns(sources, written).fields(options),
    )


def _read(path: Path, has_integer_ids: bool, options: Options) -> _NodeTable:
    with naming(path):
        table = Table(read_text(path))
        with naming(f"line {table.line(0)}"):
            column = find_id(table.first_row, options.node_id, len(options.tables) == 1)
        table.load(table.first_row, 1, "nodes")
        ids = written = np.array([cell.strip() for cell in table.text(column)], object)
        table.refuse(
            [name[:1] in "#" and bool(is_missing(name)) for name in ids], ids, "the id is missing: {}"
        )
        if has_integer_ids:
            values = [whole_number(name) for name in ids]
            cause = f"the id {{}} is no integer, as the graph's are; correct it, or pass {option('node_id')}"
            table.refuse([value is None for value in values], ids, cause)
            ids = np.array(values, np.int64)
        table.refuse_rows_like_comments("a node", has_integer_ids)
        table.refuse(require("pandas").Index(ids).duplicated(), written, "the id {} is there twice")
    return _NodeTable(path, table, column, written, ids)


class _Columns:
    """The columns of all tables side by side, each with a cell for every node."""

    def __init__(self, sources: list[_NodeTable], ids: np.ndarray) -> None:
        self._sources, self._ids = sources, ids
        self._places = [(source, column) for source in sources for column in range(len(source.table.names))]
        self._names = [source.table.names[column] for source, column in self._places]

    def fields(self, options: Options) -> dict[str, Any]:
        names = self._names
        fields: dict[str, Any] = {}
        free = [index for index, (source, column) in enumerate(self._places) if column != source.id_column]
        with naming(", ".join(str(source.path) for source in self._sources)):
            features = named_features(names, free, options)
            free = sorted(set(free) - set(features))
            label = find_label(names, free, options.label) if options.labelled else None
            split = self._find_split([i for i in free if i != label], options) if options.labelled else []
            if options.features is None:
                features = other_features(
                    names, [i for i in free if i not in (label, *split)], label, options
                )
            roles = [*features, *split, *([] if label is None else [label])]
            if len(set(roles)) < len(roles):
                twice = names[max(roles, key=roles.count)]
                raise ValueError(f"the column {twice!r} can be only one of label, split and features")
            feature_names = tuple(names[index] for index in features)
            if len(set(feature_names) - {""}) < len(features):
                name = max(feature_names, key=lambda name: (not name, feature_names.count(name)))
                raise ValueError(f"each feature needs a name of its own, unlike {name!r}")
        if label is not None:
            with naming(f"{self._places[label][0].path}, column {names[label]!r} (--label)"):
                fields["y"], fields["class_names"] = classes(self._text(label))
        masks: dict[str, Any] = dict(zip(MASKS, self._masks(split), strict=False))
        return fields | masks | {"x": self._features(features), "feature_names": feature_names}

    def _text(self, index: int) -> list[str]:
        source, column = self._places[index]
        return [cell.strip() for cell in np.append(source.table.text(column), [""])[source.rows]]

    def _find_split(self, free: list[int], options: Options) -> list[int]:
        """A column of parts, or three masks, or none."""
        if options.split is not None:
            return [locate(self._names, options.split, option("split"))]
        keys = {key(self._names[index]): index for index in free}
        if "split" in keys and "train" in map(str.lower, self._text(keys["split"])):
            return [keys["split"]]
        return [keys[key(mask)] for mask in MASKS] if all(key(mask) in keys for mask in MASKS) else []

    def _masks(self, split: list[int]) -> Iterator[Tensor]:
        for index in split:
            source, column = self._places[index]
            cells = [cell.strip() for cell in source.table.text(column)]
            words, expected = (_PARTS, "train, val or test") if len(split) == 1 else (_FLAGS, "1 or 0")
            wrong = [not (cell.lower() in words or is_missing(cell) or is_gap(cell)) for cell in cells]
            with naming(source.path):
                cause = f"the split {{}} in column {self._names[index]} is not {expected}, or empty"
                source.table.refuse(wrong, cells, cause)
            parts = torch.tensor([*(words.get(cell.lower(), -1) for cell in cells), -1])[source.rows]
            yield from (parts == part for part in range(3 // len(split)))

    def _features(self, features: list[int]) -> Tensor:
        if not features:  # The model then learns a vector for each node.
            return one_hot(torch.arange(len(self._ids)), len(self._ids))
        x = np.empty((len(self._ids), len(features)), np.float32)
        advice = f"correct it, or choose the columns with {option('features')} and {option('label')}"
        for source in self._sources:
            own = {at: self._places[i][1] for at, i in enumerate(features) if self._places[i][0] is source}
            with naming(source.path):
                if own and (absent := source.rows < 0).any():
                    raise ValueError(f"the node {shown(self._ids[absent][0])} has no row, and so no features")
                x[:, list(own)] = source.table.numbers(list(own.values()), "feature", advice)[source.rows]
        return torch.from_numpy(x)
