"""Join a table of labels and features to a graph that has only edges."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastgat.data.graph_data import GraphData, csr_features
from fastgat.data.tables import Table, require
from fastgat.graph import Graph

_IDS = ("id", "node", "node_id", "name")
_LABELS = ("label", "class", "target", "y")


def with_node_table(data: GraphData, path: Path) -> GraphData:
    """The graph with its nodes in the table's order. A node that no edge names is kept, without edges."""
    if data.graph.num_src != data.graph.num_dst or data.x is not None or data.y is not None:
        raise ValueError(
            f"a table of nodes needs one set of nodes without features or labels, unlike {data.name}"
        )
    pandas, table = require("pandas"), Table(path)
    names = table.first_row
    id_column, label_column = _find(table, _IDS), _find(table, _LABELS)
    if not table.has_row(1):
        raise ValueError("the file has a header and no nodes")
    frame = table.read(1, dtype={id_column: str, label_column: str})
    if len(frame.columns) != len(names):
        raise ValueError(
            f"the header has {len(names)} fields, but line {table.line(1)} has {len(frame.columns)}"
        )

    known = np.arange(data.graph.num_dst) if data.node_ids is None else data.node_ids
    ids = frame[id_column].str.strip()
    if known.dtype.kind == "i":
        table.refuse(1, ~ids.str.fullmatch(r"-?\d{1,18}"), ids, "the id {} is no integer, as the graph's are")
        ids = ids.astype(np.int64)
    table.refuse(1, ids.duplicated(), ids, "the id {} is there twice")
    position = pandas.Index(ids).get_indexer(known)
    if (position < 0).any():
        raise ValueError(f"the graph's node {known[position < 0][0].item()!r} has no row")

    labels = frame[label_column].str.strip()
    y, class_names = pandas.factorize(labels.mask(labels.isin(("", "NA", "NaN", "nan", "-1"))), sort=True)
    columns = [c for c, name in enumerate(names) if name and c not in (id_column, label_column)]
    return replace(
        data,
        graph=Graph.from_edge_index(torch.from_numpy(position)[data.graph.edge_index.long()], len(ids)),
        x=_features(table, frame, columns),
        y=torch.tensor(y),
        node_ids=None if np.array_equal(ids, np.arange(len(ids))) else np.array(ids.tolist()),
        class_names=tuple(class_names),
    )


def _find(table: Table, choices: tuple[str, ...]) -> int:
    names = [name.lower().replace(" ", "_") for name in table.first_row]
    for choice in choices:
        if choice in names:
            return names.index(choice)
    raise ValueError(f"line {table.line(0)}: expected a header with a column named {' or '.join(choices)}")


def _features(table: Table, frame: Any, columns: list[int]) -> torch.Tensor:
    if not columns:  # one-hot, so that the model learns a vector for each node
        nodes = torch.arange(len(frame))
        return csr_features(nodes, nodes, torch.ones(len(frame)), (len(frame), len(frame)))
    return torch.from_numpy(np.stack([table.numbers(1, frame[c], "feature") for c in columns], 1))
