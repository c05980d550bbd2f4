"""random_walks."""

from collections import Counter

import pytest
import torch

from fastgat import Graph, random_walks
from tests.sampling.exact import assert_frequencies, count_rows, random_graph, walk_probabilities

BIASES = [(1, 1), (0.25, 4), (4, 0.25), (0.1, 1), (3, 2), (0.2, 0.5), (1e-9, 1), (1e9, 1e9), (1e9, 1e-9)]
BIASES += [(1e-100, 1e100), (1e100, 1e-100)]


def both_ways(pairs):
    edge_index = torch.tensor(pairs).t()
    return torch.cat([edge_index, edge_index.flip(0)], dim=1)


def assert_exact(edge_index, weight, start, length, p, q, walks=20_000):
    graph = Graph.from_edge_index(edge_index, int(edge_index.max()) + 1)
    result = random_walks(graph, length, torch.full((walks,), start), weight=weight, p=p, q=q)
    assert_frequencies(count_rows(result), walk_probabilities(edge_index, weight, start, length, p, q))


@pytest.mark.parametrize(("p", "q"), BIASES)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
def test_walks_have_the_exact_probabilities(parallel, weighted, p, q):
    # A clique with a tail, one-way edges, loops and a dead end at 6.
    clique = both_ways([(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3), (3, 4)])
    parts = [clique, torch.tensor([[0, 5, 5, 4, 4, 1, 5, 5], [5, 2, 4, 6, 4, 1, 6, 3]])]
    edge_index = torch.cat(parts + [clique[:, [0, 0, 6, 7, 9]]] * parallel, dim=1)
    weight = torch.rand(edge_index.shape[1]).add(0.1).index_fill(0, torch.tensor([1]), 0)
    order = torch.randperm(len(weight))
    assert_exact(edge_index[:, order], weight[order] if weighted else None, 0, 3, p, q)


@pytest.mark.parametrize(("p", "q"), [(1e6, 30), (20, 1e6), (2, 1e-6), (0.02, 10)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("start", [0, 7])
def test_steps_between_a_hub_and_its_leaves_are_exact(start, weighted, p, q):
    spokes = [(0, leaf) for leaf in range(1, 80)]
    edge_index = both_ways([*spokes, (7, 20), (7, 61), (7, 80), (20, 21), (20, 80)])
    assert_exact(edge_index, torch.rand(edge_index.shape[1]) + 0.1 if weighted else None, start, 2, p, q)


@pytest.mark.parametrize("p", [1, 0.5])
def test_a_long_row_is_drawn_in_proportion_to_weight(p):
    graph = Graph.from_edge_index(torch.stack([torch.zeros(300).long(), torch.arange(300)]), 300)
    weight = torch.rand(300, dtype=torch.float64) ** 4
    steps = random_walks(graph, 1, torch.zeros(100_000).int(), weight=weight, p=p)[:, 1]
    assert_frequencies(Counter(steps.tolist()), dict(enumerate((weight / weight.sum()).tolist())))


@pytest.mark.parametrize("q", [1, 2])
def test_walks_go_from_source_to_target_and_pad_after_a_dead_end(q):
    path = Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]), 3)
    walks = random_walks(path, 3, q=q)
    assert walks.dtype == torch.int64
    assert walks.tolist() == [[0, 1, 2, -1], [1, 2, -1, -1], [2, -1, -1, -1]]
    assert random_walks(path, 2, [0], weight=[1, 0], q=q).tolist() == [[0, 1, -1]]


def test_starts_are_ids_or_a_mask():
    graph = random_graph(5, 20)
    for starts in ([1, 3], range(1, 5, 2), torch.arange(5)[1::2], torch.arange(5) % 2 == 1):
        assert random_walks(graph, 0, starts).tolist() == [[1], [3]]
    assert random_walks(graph, 4, []).shape == (0, 5)


def test_a_long_walk_keeps_to_the_edges_of_a_dense_graph():
    adj = (torch.rand(30, 30) < 0.2) | torch.eye(30).roll(1, 0).bool()
    walks = random_walks(Graph.from_adjacency(adj), 20_000, p=0.5, q=3)
    assert walks.min() >= 0 and adj[walks[:, 1:], walks[:, :-1]].all()
