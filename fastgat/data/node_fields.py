"""The labels, the split and the features in tables whose rows have been matched to the nodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastgat.data import node_columns as columns
from fastgat.data.features import Feature, read_feature
from fastgat.data.graph_data import MASKS, one_hot
from fastgat.data.labels import read_labels
from fastgat.data.node_columns import PARTS, key
from fastgat.data.options import Options, option
from fastgat.data.tables import Table, locate
from fastgat.data.text import is_blank, is_few, looks_like_number, naming, require, shown

_FLAGS = {"1": 0, "1.0": 0, "true": 0, "0": -1, "0.0": -1, "false": -1}


@dataclass(frozen=True)
class NodeTable:
    path: Path
    table: Table
    id_column: int
    ids: np.ndarray  # each row's node id, of the type that the graph's ids have


class NodeFields:
    """The columns of all tables side by side, each with a cell for every node."""

    def __init__(self, sources: list[NodeTable], ids: np.ndarray, options: Options) -> None:
        self._ids, self._options = ids, options
        self._paths = ", ".join(str(source.path) for source in sources)
        # Each column's table and place in it, and each node's row there, or -1.
        self._places: list[tuple[NodeTable, int, np.ndarray]] = []
        for source in sources:
            rows = require("pandas").Index(source.ids, dtype=ids.dtype).get_indexer(ids)
            self._places += [(source, column, rows) for column in range(len(source.table.names))]
        self._names = [source.table.names[column] for source, column, _ in self._places]
        self._left_out: dict[str, str] = {}

    def read(self) -> dict[str, Any]:
        """The fields of `GraphData` that the tables hold."""
        with naming(self._paths):
            label, split, features = self._roles()
        fields: dict[str, Any] = dict(zip(MASKS, self._masks(split), strict=False))
        if label is not None:
            with naming(f"{self._places[label][0].path}, column {self._names[label]!r} (--label)"):
                fields |= read_labels(self._cells(label, self._options.task == "regression"), self._options)
        return fields | self._features(features) | {"left_out": self._left_out}

    def _roles(self) -> tuple[int | None, list[int], list[int]]:
        """The label, the split and the features."""
        names, options = self._names, self._options
        free = [index for index, (source, column, _) in enumerate(self._places) if column != source.id_column]
        features = columns.named_features(names, free, options)
        if not options.labelled:
            return None, [], features
        # A column without a name is a row index, also if pandas has called it "Unnamed: 0".
        free = [i for i in sorted({*free} - {*features}) if names[i] and not names[i].startswith("Unnamed: ")]
        titles = [index for index in free if self._holds_names(index)]
        label = columns.find_label(names, [index for index in free if index not in titles], options.label)
        split = self._find_split([index for index in free if index != label])
        taken = [*split, *([] if label is None else [label])]
        if options.features is None:
            for index in (index for index in free if index not in taken):
                if index in titles:
                    self._left_out[names[index]] = "names"
                elif role := columns.giveaway(names[index], None if label is None else names[label]):
                    self._left_out[names[index]] = self._suspect(names[index], role)
                else:
                    features.append(index)
        if len(set(used := [*features, *taken])) < len(used):
            twice = names[max(used, key=used.count)]
            raise ValueError(f"the column {twice!r} can be only one of label, split and features")
        if len(set(used_names := [names[index] for index in features]) - {""}) < len(features):
            name = max(used_names, key=lambda name: (not name, used_names.count(name)))
            raise ValueError(f"each feature needs a name of its own, unlike {name!r}")
        return label, split, features

    def _holds_names(self, index: int) -> bool:
        """Whether a column says what to call a node. Gephi's `Label` does, beside its `Id`."""
        if key(name := self._names[index]) != "label":
            return columns.is_name(name)
        cells = list(filter(None, self._cells(index)))
        is_gephi = name == "Label" and "Id" in self._names and self._options.task is None
        if is_gephi and len(set(cells)) == len(cells):
            return True
        numbers = sum(map(bool, map(looks_like_number, cells)))
        return not (is_few(len(set(cells)), len(cells)) or 2 * numbers > len(cells))

    def _suspect(self, name: str, role: str) -> str:
        """The reason to leave out a column that looks like a label or a split.

        Unless the caller named the real one, it raises.
        """
        is_coordinate = key(name) == "y" and "x" in map(key, self._names)
        if is_coordinate or getattr(self._options, role) is None:
            advice = option("features") + ("" if is_coordinate else f" or {option(role)}")
            raise ValueError(f"the column {name!r} may be a feature or hold a {role}; pass {advice}")
        return f"may hold a {role}"

    def _cells(self, index: int, as_numbers: bool = False) -> list[str]:
        source, column, rows = self._places[index]
        cells = source.table.python_cells(column) if as_numbers else source.table.cells(column)
        return np.array([*cells, ""], object)[rows].tolist()

    def _find_split(self, free: list[int]) -> list[int]:
        """A column of parts, or three masks, or none."""
        if self._options.split is not None:
            return [locate(self._names, self._options.split, option("split"))]
        keys = {key(self._names[index]): index for index in free}
        if "split" in keys and any(cell.lower() in PARTS for cell in self._cells(keys["split"])):
            return [keys["split"]]
        return [keys[key(mask)] for mask in MASKS] if all(key(mask) in keys for mask in MASKS) else []

    def _masks(self, split: list[int]) -> Iterator[Tensor]:
        for index in split:
            source, column, rows = self._places[index]
            cells = source.table.cells(column)
            words, expected = (PARTS, "train, val or test") if len(split) == 1 else (_FLAGS, "1 or 0")
            wrong = [not (cell.lower() in words or is_blank(cell)) for cell in cells]
            with naming(source.path):
                cause = f"the split {{}} in column {self._names[index]} is not {expected}, or empty"
                source.table.refuse(wrong, cells, cause)
            parts = torch.tensor([*(words.get(cell.lower(), -1) for cell in cells), -1])[rows]
            yield from (parts == part for part in range(3 // len(split)))

    def _features(self, asked: list[int]) -> dict[str, Any]:
        kept: list[str] = []
        count, categories, texts = len(self._ids), {}, self._options.text_features
        x = np.empty((len(asked), count), np.float32)
        for at, index in enumerate(asked):
            (source, column, rows), name = self._places[index], self._names[index]
            with naming(source.path):
                feature = read_feature(source.table, column, None if texts is None else at in texts)
                if self._options.features is None and (flaw := self._flaw(name, feature)):
                    self._left_out[name] = flaw
                    continue
                if len(absent := self._ids[rows < 0]):
                    raise ValueError(f"the node {shown(str(absent[0]))} has no row, and so no features")
            x[len(kept)] = feature.values[rows]
            kept.append(name)
            if feature.categories is not None:
                categories[name] = feature.categories
        # Without features, the model learns a vector for each node.
        matrix = torch.from_numpy(x[: len(kept)].T.copy()) if kept else one_hot(torch.arange(count), count)
        return {"x": matrix, "feature_names": tuple(kept), "categories": categories}

    def _flaw(self, name: str, feature: Feature) -> str | None:
        parts = {PARTS.get(value.lower()) for value in feature.categories or () if not is_blank(value)}
        return self._suspect(name, "split") if {0} < parts <= {0, 1, 2} else feature.flaw()
