"""A generated citation graph, for trying the library without downloading anything."""

from dataclasses import replace

import torch
from torch import Tensor

from fastgat.data.graph_data import GraphData, csr_features, with_reverse_edges
from fastgat.data.split import random_split
from fastgat.graph import Graph

_CITATIONS_PER_PAPER = 2
_WORDS_PER_PAPER = 18
# How often a citation or a word is drawn from the paper's own class and not from all of them. Together they
# set the difficulty: a paper's words alone are weak evidence, and its neighbours' words make up for it.
_CITATIONS_IN_CLASS = 0.75
_WORDS_IN_CLASS = 0.25


def synthetic_citations(
    seed: int = 0, *, num_nodes: int = 2708, num_features: int = 1433, num_classes: int = 7
) -> GraphData:
    """Generate an undirected citation graph with bag-of-words features, by default of Cora's size.

    Papers mostly cite their own class, a few papers collect many of the citations, and each class favours
    its own share of the vocabulary. The result depends on the arguments alone.
    """
    if not 1 <= num_classes <= num_features or num_nodes < 3 * num_classes:
        raise ValueError(
            "num_classes must be at least 1, at most num_features and at most a third of num_nodes; got "
            f"num_classes={num_classes}, num_features={num_features} and num_nodes={num_nodes}"
        )
    generator = torch.Generator().manual_seed(seed)
    y = torch.randperm(num_nodes, generator=generator) % num_classes

    citing, cited = _choose(y, y, _CITATIONS_PER_PAPER, _CITATIONS_IN_CLASS, generator)
    edge_index = torch.stack([citing, cited])[:, citing != cited]
    topics = torch.arange(num_features) % num_classes
    papers, words = _choose(y, topics, _WORDS_PER_PAPER, _WORDS_IN_CLASS, generator)

    data = GraphData(
        graph=Graph.from_edge_index(edge_index, num_nodes),
        x=csr_features(papers, words, torch.ones(len(words)), (num_nodes, num_features)),
        y=y,
        name="synthetic citations",
    )
    train, val, test = random_split(y, seed)
    return replace(with_reverse_edges(data), train_mask=train, val_mask=val, test_mask=test)


def _choose(
    y: Tensor, item_class: Tensor, count: int, in_class: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Let each paper draw `count` items, popular ones more often. Returns distinct (paper, item) pairs."""
    num_items = len(item_class)
    # Popularity falls with the square root of rank, which gives degrees a power-law tail.
    popularity = (torch.randperm(num_items, generator=generator) + 1).double().rsqrt()
    papers = torch.arange(len(y)).repeat_interleave(count)
    items = torch.empty_like(papers)
    for label in y.unique():
        own = popularity * (item_class == label)
        chance = in_class * own / own.sum() + (1 - in_class) * popularity / popularity.sum()
        slots = y[papers] == label
        draws = torch.rand(int(slots.sum()), dtype=torch.float64, generator=generator)
        items[slots] = torch.searchsorted(chance.cumsum(0), draws).clamp(max=num_items - 1)
    pairs = (papers * num_items + items).unique()
    return pairs // num_items, pairs % num_items
