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
from fastgat.data.text import is_blank, naming, shown

_FLAGS = {"1": 0, "1.0": 0, "true": 0, "0": -1, "0.0": -1, "false": -1}


@dataclass(frozen=True)
class NodeTable:
    path: Path
    table: Table
    id_column: int
    rows: np.ndarray  # each node's row, or -1

    def for_nodes(self, cells: list[str]) -> list[str]:
        return np.array([*cells, ""], object)[self.rows].tolist()


class NodeFields:
    """The columns of all tables side by side, each with a cell for every node."""

    def __init__(self, sources: list[NodeTable], ids: np.ndarray, options: Options) -> None:
        self._ids, self._options = ids, options
        self._paths = ", ".join(str(source.path) for source in sources)
        self._places = [(source, column) for source in sources for column in range(len(source.table.names))]
        self._names = [source.table.names[column] for source, column in self._places]
        self._left_out: dict[str, str] = {}

    def read(self) -> dict[str, Any]:
        """As `GraphData` takes them."""
        with naming(self._paths):
            label, split, features = self._roles()
        fields: dict[str, Any] = dict(zip(MASKS, self._masks(split), strict=False))
        if label is not None:
            source, column = self._places[label]
            with naming(f"{source.path}, column {self._names[label]!r} (--label)"):
                fields |= read_labels(source.for_nodes(source.table.plain_cells(column)), self._options)
        return fields | self._features(features) | {"left_out": self._left_out}

    def _roles(self) -> tuple[int | None, list[int], dict[int, bool]]:
        """The label, the split, and the features, each with whether the caller asked for it by name."""
        names, options = self._names, self._options
        free = [index for index, (source, column) in enumerate(self._places) if column != source.id_column]
        features = columns.named_features(names, free, options)
        if not options.labelled:
            return None, [], features
        # A column without a name is an index, also once pandas has made one up.
        free = [i for i in free if i not in features and names[i] and not names[i].startswith("Unnamed: ")]
        reasons = {i: "names" for i in free if columns.holds_names(names, i, self._cells, options)}
        free = [index for index in free if index not in reasons]
        label = columns.find_label(names, free, options.label)
        split = self._find_split([index for index in free if index != label])
        taken = [*split, *([] if label is None else [label])]
        if options.features is None:
            free = [index for index in free if index not in taken]
            roles = columns.giveaways(names, free, label, self._cells, options)
            reasons |= {index: f"may hold a {role}" for index, role in roles.items()}
            features = {index: False for index in free if index not in roles}
            self._left_out = {names[index]: why for index, why in reasons.items() if index not in taken}
        if len(set(used := [*features, *taken])) < len(used):
            twice = names[max(used, key=used.count)]
            raise ValueError(f"the column {twice!r} can be only one of label, split and features")
        if len(set(used_names := [names[index] for index in features]) - {""}) < len(features):
            name = max(used_names, key=lambda name: (not name, used_names.count(name)))
            raise ValueError(f"each feature needs a name of its own, unlike {name!r}")
        return label, split, features

    def _cells(self, index: int) -> list[str]:
        source, column = self._places[index]
        return source.for_nodes(source.table.cells(column))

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
            source, column = self._places[index]
            cells = source.table.cells(column)
            words, expected = (PARTS, "train, val or test") if len(split) == 1 else (_FLAGS, "1 or 0")
            wrong = [not (cell.lower() in words or is_blank(cell)) for cell in cells]
            with naming(source.path):
                cause = f"the split {{}} in column {self._names[index]} is not {expected}, or empty"
                source.table.refuse(wrong, cells, cause)
            parts = torch.tensor([*(words.get(cell.lower(), -1) for cell in cells), -1])[source.rows]
            yield from (parts == part for part in range(3 // len(split)))

    def _features(self, asked: dict[int, bool]) -> dict[str, Any]:
        kept: list[str] = []
        count, categories = len(self._ids), {}
        x = np.empty((len(asked), count), np.float32)
        for index, is_named in asked.items():
            (source, column), name, text = (
                self._places[index],
                self._names[index],
                self._options.text_features,
            )
            with naming(source.path):
                feature = read_feature(source.table, column, None if text is None else name in text)
                if not is_named and (flaw := self._flaw(name, feature)):
                    self._left_out[name] = flaw
                    continue
                if (absent := source.rows < 0).any():
                    raise ValueError(f"the node {shown(self._ids[absent][0])} has no row, and so no features")
            x[len(kept)] = feature.values[source.rows]
            kept.append(name)
            if feature.categories is not None:
                categories[name] = feature.categories
        # Without features, the model learns a vector for each node.
        rows = torch.from_numpy(x[: len(kept)].T.copy()) if kept else one_hot(torch.arange(count), count)
        return {"x": rows, "feature_names": tuple(kept), "categories": categories}

    def _flaw(self, name: str, feature: Feature) -> str | None:
        parts = {PARTS.get(value.lower()) for value in feature.categories or () if not is_blank(value)}
        if 0 in parts and len(parts) > 1 and None not in parts and self._options.features is None:
            columns.check_named(name, "split", self._options)
            return "may hold a split"
        return feature.flaw()
