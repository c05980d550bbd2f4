"""What every reader and generator returns."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fastgat.graph import Graph

MASKS = ("train_mask", "val_mask", "test_mask")


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphData:
    """A graph and what is known about its nodes and edges. What the source lacks is None.

    Attributes:
        graph: The edges, without added self-loops.
        x: Node features `[N, F]` in float32, unscaled: dense, or sparse CSR. NaN marks a table's gap.
        y: Labels, a row for each node (in a collection of graphs, possibly for each graph).
        train_mask, val_mask, test_mask: Boolean `[N]`, or `[N, splits]` where there are several splits.
        edge_weight: `[E]`, in the order of `graph.edge_index`.
        edge_attr: `[E, ...]`, in the same order.
        batch: In a collection of graphs, the graph that each node belongs to.
        node_ids: Each node's id in the file (integers or strings), where those are not 0..N-1.
            In a bipartite graph, the ids of the sources.
        dst_ids: In a bipartite graph, the ids of the targets likewise.
        feature_names: The column that each feature came from, in a table of nodes. Empty if `x` is one-hot.
        class_names: The label that each value of `y` stands for, where the file names its classes.
        categories: For each feature that is text, by name, its sorted values. `x` has the place among them.
        left_out: The columns of a table that are no features, by name, each with the reason.
        unlabelled: How many nodes have no label, by its spelling in the file. An empty cell has "".
        bipartite: The file says that sources and targets are different nodes, even if equally many.
        name: What to call the graph in a report.
    """

    graph: Graph
    x: Tensor | None = None
    y: Tensor | None = None
    train_mask: Tensor | None = None
    val_mask: Tensor | None = None
    test_mask: Tensor | None = None
    edge_weight: Tensor | None = None
    edge_attr: Tensor | None = None
    batch: Tensor | None = None
    node_ids: np.ndarray | None = None
    dst_ids: np.ndarray | None = None
    feature_names: tuple[str, ...] | None = None
    class_names: tuple[str, ...] | None = None
    bipartite: bool = False
    name: str = "graph"
    categories: dict[str, tuple[str, ...]] | None = None
    left_out: dict[str, str] | None = None
    unlabelled: dict[str, int] | None = None


def with_reverse_edges(data: GraphData) -> GraphData:
    """Append the reverse of each edge that has none, with that edge's weight and attributes."""
    num_nodes = data.graph.num_dst
    if data.graph.num_src != num_nodes or data.bipartite:
        raise ValueError("a bipartite graph cannot be made undirected")
    edge_index = data.graph.edge_index.long()
    src, dst = edge_index
    one_way = ~torch.isin(dst * num_nodes + src, src * num_nodes + dst)

    def extended(per_edge: Tensor | None) -> Tensor | None:
        return None if per_edge is None else torch.cat([per_edge, per_edge[one_way]])

    both_ways = torch.cat([edge_index, edge_index[:, one_way].flip(0)], dim=1)
    return replace(
        data,
        graph=Graph.from_edge_index(both_ways, num_nodes),
        edge_weight=extended(data.edge_weight),
        edge_attr=extended(data.edge_attr),
    )


def as_float32(array: np.ndarray, what: str) -> Tensor:
    """The array in float32. A number past that range is refused, since it would silently become infinite."""
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32, order="C", copy=False)
    if array.itemsize > 4 and (lost := np.isinf(narrow) & np.isfinite(array)).any():
        raise ValueError(f"{what} holds {array[lost][0]:g}, which is too large for float32; rescale it")
    return torch.from_numpy(narrow)


def one_hot(columns: Tensor, width: int) -> Tensor:
    """Sparse rows with a 1 in the given column, or with nothing where that is negative."""
    rows = (columns >= 0).nonzero().flatten()
    return csr_features(rows, columns[rows], torch.ones(len(rows)), (len(columns), width))


def csr_features(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """Build a sparse CSR matrix from entries in any order. Repeated entries add up."""
    with warnings.catch_warnings():
        # PyTorch announces the status of its sparse layouts on first use, which is no news about the data.
        warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")
        entries = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape, check_invariants=True)
        return entries.coalesce().to_sparse_csr()
