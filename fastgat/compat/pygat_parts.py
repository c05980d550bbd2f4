"""What pyGAT's layers make of odd arguments, of rows without edges, and of submodules that a user changed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._torch import is_eager
from fastgat.backends import selection
from fastgat.graph import Graph
from fastgat.graph.convert import adjacency_graph, empty_rows_graph
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.graph.packing import pack_filling_empty_rows
from fastgat.graph.shard import Shard
from fastgat.nn.checks import check_size
from fastgat.ops import gat_attention
from fastgat.ops.dropout import draw_seed


def number(given: Any) -> Any:
    """pyGAT hands its arguments straight to torch, which takes `labels.max() + 1` or `False` as a number."""
    given = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
    return int(given) if isinstance(given, bool) else given


def width(given: Any, name: str) -> int:
    return check_size(number(given), name, least=0)


def broadcast(adj: Tensor, num_nodes: int) -> Tensor:
    """The dense layer broadcasts `adj` against its scores."""
    fits = all(size in (1, num_nodes) for size in adj.shape)
    return adj.expand(num_nodes, num_nodes) if fits else adj


def resized(adj: Tensor, num_nodes: int) -> Tensor:
    """The sparse layer only lists the non-zeros: last columns may be missing, and zeros may lie beyond."""
    if adj.dim() != 2 or len(adj) < num_nodes:
        return adj
    inside = adj[:num_nodes, :num_nodes]
    fits = inside.count_nonzero() == adj.count_nonzero()
    return F.pad(inside, (0, num_nodes - inside.shape[1])) if fits else adj


def filled_by_kernels(adj: Any, x: Tensor) -> Any:
    """A dense `adj` as a graph whose empty rows a GPU's kernels let attend to all nodes. Any other as it is.

    The host cannot know there whether a row is empty, so every call would otherwise pay for `attend_to_all`.
    """
    if not is_eager(x) or selection.select("cpu" if x.is_cpu else x.device.type, True) in (
        "cpu",
        "reference",
    ):
        return adj
    count = x.shape[-2]
    if isinstance(adj, Tensor) and adj.layout == torch.strided and not adj.is_nested:
        if adj.shape[-2:] != (count, count):
            return adj
        if (packed := pack_filling_empty_rows(adj, positive=True)) is not None:
            bits, is_level = packed
            return mask_graph(Mask.of([bits, bits.new_empty(count, 0), is_level], has_empty_rows=False))
        adj = adjacency_graph(adj, count, count, positive=True)
    if isinstance(adj, Graph) and isinstance(adj._structure, Mask) and adj.has_empty_rows:
        return mask_graph(adj._structure.filling_empty_rows())
    return adj


def attend_to_all(out: Tensor, value: Tensor, graph: Graph, dropout: float) -> Tensor:
    """Let the empty rows of `graph`, which are zero in `out`, attend equally to all nodes."""
    if not graph.has_empty_rows:
        if dropout:
            # The calls below draw a seed. Later random numbers must not depend on whether they are skipped.
            draw_seed(out.device)
        return out
    if not dropout:
        return torch.where((graph.in_degree == 0)[..., None, None], value.mean(-3, keepdim=True), out)
    # Each such row drops its own sources, at O(N) a row: so only those rows are computed.
    if graph.is_dense:
        return out + gat_attention(value, None, None, empty_rows_graph(graph), dropout=dropout)
    rows = (graph.in_degree == 0).nonzero().squeeze(1)
    scores = value.new_zeros(*value.shape[:-3], rows.shape[0], value.shape[-2])
    return out.index_add(-3, rows, gat_attention(value, None, scores, None, dropout=dropout))


def check_whole(graph: Graph | None) -> None:
    if isinstance(graph, Shard):
        raise ValueError(
            "adj cannot be a Shard where a layer's scoring method or submodules have been changed"
        )


def listed_edges(graph: Graph | None, value: Tensor) -> Tensor:
    """pyGAT's `adj.nonzero().t()` for `value [..., N, D]`, each sample's nodes after those of the last."""
    batch, count = value.shape[:-2], value.shape[-2]
    structure = Mask.all_pairs(count, count, value.device) if graph is None else graph._structure
    if isinstance(structure, Mask):
        structure = structure.for_batch(batch)
    edges = structure.edge_index().long().flip(0)
    if structure.batch_shape:
        return edges
    starts = count * torch.arange(math.prod(batch), device=edges.device)
    return (edges[:, None] + starts[:, None]).flatten(1)


def as_attention(weights: Tensor, edges: Tensor, graph: Graph | None, value: Tensor) -> Tensor:
    """The weights of `listed_edges`, in the shape that the operators return."""
    batch, count = value.shape[:-2], value.shape[-2]
    if graph is not None and not graph.is_dense:
        return weights.view(*batch, graph.num_edges, 1)
    matrix = weights.new_zeros(math.prod(batch) * count, count).index_put(
        (edges[0], edges[1] % count), weights
    )
    return matrix.view(*batch, count, count, 1)


class ReplicaHeads(Sequence[Any]):
    """A replica's `attentions`. `DataParallel` replaces registered submodules, but not those in a list."""

    def __init__(self, heads: Sequence[Any], children: dict[str, Any]) -> None:
        names = {id(child): name for name, child in children.items()}
        self._children, self._heads = children, [(names.get(id(head), ""), head) for head in heads]

    def __len__(self) -> int:
        return len(self._heads)

    def __getitem__(self, index: Any) -> Any:
        return [self._children.get(name, head) for name, head in self._heads][index]
