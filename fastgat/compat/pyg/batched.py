"""Dot-product attention within each graph of a batch.

Small graphs share one call of the sparse kernels, without padding. Matrix products are faster for large ones,
which go to torch's attention in groups of nearly one size.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.compat.sizes import ELEMENTS_OF_A_LAUNCH, is_launch_bound
from fastgat.graph.batch import pairs_within_graphs
from fastgat.graph.joined import derived
from fastgat.ops import dot_attention
from fastgat.ops.projection import project

# The sparse kernels are the faster while a graph's nodes times a head's width are at most this.
MAX_LISTED = 512
# With dropout, torch stores every weight. The sparse kernels then also win for heads up to this width, in
# graphs up to this size, beyond which the list of pairs takes too much memory.
MAX_DROPPED_WIDTH, MAX_DROPPED_NODES = 16, 1024
# Listing pairs has a fixed cost, which is repaid once padding would make this many weights: without dropout,
# and with it.
MIN_WEIGHTS, MIN_DROPPED_WEIGHTS = 1 << 16, 1 << 14
# A group is closed once padding has added this many pairs, which cost as much as one more call.
MAX_PADDED_PAIRS = 8192


def attend(
    x: Tensor, sizes: list[int], weight: Tensor, bias: Tensor | None, heads: int, rate: float
) -> Tensor:
    """The joined heads [N, C] of self-attention on `x` [N, C], whose graphs lie one after another.

    Args:
        sizes: the number of nodes in each graph, at least 1.
        weight, bias: the projections to queries, keys and values, [3 * C, C] and [3 * C].
        rate: of the dropout on the attention weights.
    """
    least_weights, most_padding = MIN_DROPPED_WEIGHTS if rate else MIN_WEIGHTS, MAX_PADDED_PAIRS
    if is_launch_bound(x):  # padding is free there until it takes as long as a launch
        least_weights, most_padding = ELEMENTS_OF_A_LAUNCH, ELEMENTS_OF_A_LAUNCH // heads
    most = _most_listed(sizes, heads, x.shape[1] // heads, rate, least_weights)

    def run(rows: Tensor, own: list[int]) -> Tensor:
        return (_listed if max(own) <= most else _padded)(rows, own, weight, bias, heads, rate)

    if max(sizes) <= most or min(sizes) == max(sizes):
        return run(x, sizes)
    groups = _groups(sizes, most, most_padding)
    lengths = [[sizes[g] if sizes[g] <= most else sizes[group[0]] for g in group] for group in groups]
    nodes, slots = _slots(np.array(sizes), np.concatenate(groups), np.concatenate(lengths))
    rows = x.index_select(0, torch.from_numpy(nodes).to(x.device))
    parts = rows.split([sum(own) for own in lengths]) if len(groups) > 1 else [rows]
    outs = [run(part, [sizes[g] for g in group]) for part, group in zip(parts, groups, strict=True)]
    return (torch.cat(outs) if len(outs) > 1 else outs[0]).index_select(
        0, torch.from_numpy(slots).to(x.device)
    )


def _most_listed(sizes: list[int], heads: int, width: int, rate: float, least_weights: int) -> int:
    """The size up to which a graph's pairs are listed for the sparse kernels."""
    most = MAX_DROPPED_NODES if rate and width <= MAX_DROPPED_WIDTH else MAX_LISTED // width
    small = [size for size in sizes if size <= most]
    weights = heads * len(small) * max(small, default=0) ** 2
    return most if weights >= least_weights else 0


def _slots(sizes: np.ndarray, order: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's node and each node's slot, where graph `order[k]` has the next `lengths[k]` slots.

    Padding repeats the graph's own last node, since another graph's could hold NaN.
    """
    first_node, first_slot = sizes.cumsum() - sizes, np.empty_like(sizes)
    first_slot[order] = lengths.cumsum() - lengths
    graph = order.repeat(lengths)
    nodes = first_node[graph] + np.minimum(np.arange(len(graph)) - first_slot[graph], sizes[graph] - 1)
    return nodes, np.arange(sizes.sum()) + (first_slot - first_node).repeat(sizes)


def _groups(sizes: list[int], most: int, most_padding: int) -> list[list[int]]:
    """The graphs of more than `most` nodes in groups, each with its largest first, and then all others."""
    groups: list[list[int]] = []
    padding = 0
    for graph in sorted((g for g, size in enumerate(sizes) if size > most), key=lambda g: -sizes[g]):
        if groups and (padding := padding + sizes[groups[-1][0]] ** 2 - sizes[graph] ** 2) <= most_padding:
            groups[-1].append(graph)
        else:
            groups.append([graph])
            padding = 0
    small = [graph for graph, size in enumerate(sizes) if size <= most]
    return [*groups, small] if small else groups


def _listed(
    x: Tensor, sizes: list[int], weight: Tensor, bias: Tensor | None, heads: int, rate: float
) -> Tensor:
    """Attention on the sparse kernels, over a list of each graph's pairs. All layers share that list."""

    def edges(counts: Tensor) -> Tensor:
        return pairs_within_graphs(torch.repeat_interleave(counts))

    graph = derived(edges, (torch.tensor(sizes, device=x.device),), "batch", len(x), len(x))
    maps = zip(weight.chunk(3), (None,) * 3 if bias is None else bias.chunk(3), strict=True)
    query, key, value = (project(x, *parts).unflatten(1, (heads, -1)) for parts in maps)
    return dot_attention(query, key, value, graph, dropout=rate).flatten(1)


def _padded(
    x: Tensor, sizes: list[int], weight: Tensor, bias: Tensor | None, heads: int, rate: float
) -> Tensor:
    """Attention by torch, where `x` holds as many rows for each graph as the largest has nodes."""
    size, mask = max(sizes), None
    if min(sizes) < size:
        mask = torch.from_numpy(np.arange(size) < np.reshape(sizes, (-1, 1, 1, 1))).to(x.device)
    query, key, value = (
        F.linear(x, weight, bias).view(len(sizes), size, 3, heads, -1).transpose(1, 3).unbind(2)
    )
    return F.scaled_dot_product_attention(query, key, value, mask, rate).transpose(1, 2).reshape(x.shape)
