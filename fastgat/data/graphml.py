"""Read GraphML through NetworkX. The nodes' attributes are their table."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastgat.data.graph_data import GraphData
from fastgat.data.node_fields import NodeFields, NodeTable
from fastgat.data.options import Options
from fastgat.data.tables import Table, locate
from fastgat.data.text import OPENERS, kept_ids, naming, refuse_twin_ids, require, spelt_ids, whole_numbers
from fastgat.graph import Graph


def read_graphml(path: Path, options: Options) -> GraphData:
    with naming(path), OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        networkx, pandas = require("networkx"), require("pandas")
        try:
            graph = networkx.read_graphml(file)
        except Exception as error:  # The XML parser, NetworkX and the decompressors share no base class.
            raise ValueError(f"cannot be read as GraphML ({type(error).__name__}: {error})") from None
        # An undirected edge becomes two.
        graph = graph if graph.is_directed() else graph.to_directed(as_view=True)
        written = np.array(list(graph), object)
        refuse_twin_ids(written)
        ids = whole_numbers(written)
        ids = ids if len(set(ids)) == len(ids) else written  # The file says that 7 and 007 are two nodes.
        places = {name: place for place, name in enumerate(written)}
        ends = torch.tensor([(places[src], places[dst]) for src, dst in graph.edges()], dtype=torch.int64)
        edges = [graph.graph["edge_default"] | given for *_, given in graph.edges(data=True)]
        data = GraphData(
            graph=Graph.from_edge_index(ends.reshape(-1, 2).T, len(ids)),
            node_ids=kept_ids(ids) if options.tables else spelt_ids(ids, written),
            **_edge_values(Table(pandas.DataFrame(edges)), options),
        )
    nodes = pandas.DataFrame([graph.graph["node_default"] | given for given in graph.nodes.values()])
    if {"x", "y"} <= set(nodes) and "y" not in (options.label, *(options.features or ())):
        nodes = nodes.drop(columns=["x", "y"])  # where an editor drew the node
    if options.tables or (nodes.columns.empty and not (options.features or options.label or options.split)):
        return data
    options.refuse(("node_id",), "is for a table, and GraphML has ids of its own")
    nodes.insert(0, "Id", written, allow_duplicates=True)
    source = NodeTable(path, Table(nodes), 0, np.arange(len(ids)))
    return replace(data, **NodeFields([source], written, options).read())


def _edge_values(table: Table, options: Options) -> dict[str, Any]:
    """As in NetworkX, an edge without a weight has 1."""
    fields = {}
    if weights := [column for column, name in enumerate(table.names) if name.lower() == "weight"][:1]:
        table.frame[weights] = table.frame[weights].fillna(1)
        fields["edge_weight"] = table.numbers(weights, "weight", "correct it")[:, 0]
    if options.edge_attr:
        columns = [locate(table.names, column, "--edge-attr") for column in options.edge_attr]
        fields["edge_attr"] = table.numbers(columns, "attribute", "correct it")
    return {name: torch.from_numpy(values) for name, values in fields.items()}
