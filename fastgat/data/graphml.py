"""Read GraphML through NetworkX. The nodes' attributes are their table."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fastgat.data.edge_list import edge_values
from fastgat.data.graph_data import GraphData
from fastgat.data.ids import kept_ids, refuse_twin_ids, spelt_ids, whole_numbers
from fastgat.data.node_fields import NodeFields, NodeTable
from fastgat.data.options import Options
from fastgat.data.tables import Table, locate
from fastgat.data.text import OPENERS, naming, require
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
        edges = Table(pandas.DataFrame([graph.graph["edge_default"] | e for *_, e in graph.edges(data=True)]))
        weight = [column for column, name in enumerate(edges.names) if name.lower() == "weight"][:1]
        edges.frame[weight] = edges.frame[weight].fillna(1)  # as in NetworkX
        attributes = [locate(edges.names, column, "--edge-attr") for column in options.edge_attr or ()]
        data = GraphData(
            graph=Graph.from_edge_index(ends.reshape(-1, 2).T, len(ids)),
            node_ids=kept_ids(ids) if options.tables else spelt_ids(ids, written),
            **edge_values(edges, weight, attributes),
        )
    nodes = pandas.DataFrame([graph.graph["node_default"] | given for given in graph.nodes.values()])
    if {"x", "y"} <= set(nodes) and "y" not in (options.label, *(options.features or ())):
        nodes = nodes.drop(columns=["x", "y"])  # where an editor drew the node
    if options.tables or (nodes.columns.empty and not (options.features or options.label or options.split)):
        return data
    options.refuse(("node_id",), "is for a table, and GraphML has ids of its own")
    nodes.insert(0, "Id", written, allow_duplicates=True)
    source = NodeTable(path, Table(nodes), 0, ids)
    return replace(data, **NodeFields([source], ids, options).read())
