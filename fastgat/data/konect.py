"""What the two comments above a KONECT file say: `% sym dynamic`, then `% edges sources targets`."""

import re
from dataclasses import replace

import numpy as np
import torch

from fastgat.data.delimited import Delimited
from fastgat.data.graph_data import GraphData, with_reverse_edges
from fastgat.data.options import Options
from fastgat.data.text import require
from fastgat.graph import Graph
from fastgat.graph.structure import MAX_COUNT


def kind_of(table: Delimited) -> str | None:
    found = re.match(r"%\s*(sym|asym|bip)\b", "".join(table.top_comments[:1]))
    return found[1] if found else None


def as_described(data: GraphData, table: Delimited, options: Options) -> GraphData:
    """`data`, which has an edge for each row, with the events, node counts and symmetry of the header."""
    is_symmetric = kind_of(table) == "sym" and not data.bipartite
    if "dynamic" in table.top_comments[0].split():
        data = _remaining(data, table, is_symmetric)
    counts = re.fullmatch(r"%\s*\d+\s+(\d+)(?:\s+(\d+))?", "".join(table.top_comments[1:2]))
    if counts and not options.tables:  # A table lists the nodes itself.
        data = _with_all_nodes(data, int(counts[1]), int(counts[2] or counts[1]))
    return with_reverse_edges(data) if is_symmetric else data


def _remaining(data: GraphData, table: Delimited, is_symmetric: bool) -> GraphData:
    """The edges whose last event adds them. A row adds (+1) or removes (-1) one, at the time in column 4."""
    if len(table.names) < 3:
        return data
    signs, edges = table.values(2), data.graph.edge_index
    table.refuse(np.abs(signs) != 1, table.frame[2], "a dynamic network has +1 or -1 here, not {}")
    order = np.argsort(table.values(3), kind="stable") if len(table.names) > 3 else np.arange(len(signs))
    pairs = (edges.sort(dim=0).values if is_symmetric else edges).T.numpy()[order]
    last = order[~require("pandas").DataFrame(pairs).duplicated(keep="last").to_numpy()]
    kept = torch.from_numpy(np.sort(last[signs[last] > 0]))
    weight, attr = (None if part is None else part[kept] for part in (data.edge_weight, data.edge_attr))
    graph = Graph.from_edge_index(edges[:, kept], (data.graph.num_src, data.graph.num_dst))
    return replace(data, graph=graph, edge_weight=weight, edge_attr=attr)


def _with_all_nodes(data: GraphData, sources: int, targets: int) -> GraphData:
    """`data` with the header's numbers of nodes. Ids count from 1, and include nodes without edges."""
    counts = (sources, targets) if data.bipartite else (max(sources, targets),) * 2
    if counts == (data.graph.num_src, data.graph.num_dst):
        return data
    ends = []
    sides = (data.node_ids, data.dst_ids if data.bipartite else data.node_ids)
    for end, ids, count in zip(data.graph.edge_index.numpy(), sides, counts, strict=True):
        if ids is None or ids.dtype.kind != "i" or not 1 <= ids[0] <= ids[-1] <= count <= MAX_COUNT:
            raise ValueError(
                f"its second comment counts {count:,} nodes, which must be numbered from 1 and be at "
                f"most {MAX_COUNT:,}, but the edges name others; correct the comment, or remove it"
            )
        ends.append(ids[end] - 1)
    graph = Graph.from_edge_index(torch.from_numpy(np.stack(ends)), counts)
    src_ids, dst_ids = (np.arange(1, count + 1) for count in counts)
    return replace(data, graph=graph, node_ids=src_ids, dst_ids=dst_ids if data.bipartite else None)
