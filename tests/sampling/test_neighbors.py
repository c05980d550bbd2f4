"""sample_neighbors."""

import pickle
from collections import Counter

import pytest
import torch

from fastgat import Graph, sample_neighbors
from tests.sampling.exact import (
    assert_frequencies,
    assert_well_formed,
    count_rows,
    random_graph,
    sample_probabilities,
)


def draws(degree, weights, fanout, replace, targets):
    """The sources that each of many targets with the same edges gets."""
    edge_index = torch.cartesian_prod(torch.arange(degree), torch.arange(targets)).t()
    weight = None if weights is None else torch.tensor(weights, dtype=torch.float64)[edge_index[0]]
    graph = Graph.from_edge_index(edge_index, (degree, targets))
    return sample_neighbors(graph, fanout, replace=replace, weight=weight).edge_index[0].view(targets, fanout)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanout", [1, 2, 4])
@pytest.mark.parametrize(
    "weights",
    [None, [1, 2, 0, 3, 0.5, 8], [500, 1, 2, 3, 0, 4], [1e200, 1e-100, 3e-100, 1e100, 2e-100, 0]],
    ids=["uniform", "mixed", "one heavy", "far apart"],
)
def test_samples_have_the_exact_probabilities(weights, fanout, replace):
    counts = count_rows(draws(6, weights, fanout, replace, 20_000).sort().values)
    assert_frequencies(counts, sample_probabilities(weights or [1] * 6, fanout, replace))


@pytest.mark.parametrize("scale", [5e307, 5e-324])
def test_only_the_ratios_of_weights_matter(scale):
    counts = count_rows(draws(4, [scale * w for w in (1, 3, 2, 3)], 2, False, 10_000).sort().values)
    assert_frequencies(counts, sample_probabilities([1, 3, 2, 3], 2, False))


@pytest.mark.parametrize("weights", [None, [2.0] * 150])
def test_a_long_row_is_sampled_evenly_and_without_repeats(weights):
    sources = draws(150, weights, 140, False, 2_000)
    assert (sources.sort().values.diff() > 0).all()
    missing = torch.ones(2_000, 150).scatter(1, sources, 0).nonzero()[:, 1]
    assert_frequencies(Counter(missing.tolist()), dict.fromkeys(range(150), 1 / 150))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanout", [0, 3, 50, -1, None])
def test_each_target_gets_its_number_of_the_parents_edges(fanout, replace, weighted):
    graph = random_graph(90, 400)
    weight = torch.randint(3, (400,)) if weighted else None
    sample = sample_neighbors(graph, fanout, replace=replace, weight=weight)
    assert_well_formed(sample)
    assert (sample.num_src, sample.num_dst, sample.num_given_edges) == (90, 90, 400)
    assert torch.equal(sample.edge_index, graph.edge_index[:, sample.edge_ids])

    usable = weight > 0 if weighted else torch.ones(400, dtype=torch.bool)
    expected = graph.edge_index[1, usable].bincount(minlength=90)
    takes_all = fanout in (-1, None)
    if not takes_all:
        expected = (expected > 0) * fanout if replace else expected.clamp(max=fanout)
    assert torch.equal(sample.in_degree, expected) and usable[sample.edge_ids].all()
    if takes_all or not replace:
        assert len(sample.edge_ids.unique()) == sample.num_edges


def test_a_dense_graph_takes_weights_as_a_matrix_or_by_edge():
    adj = torch.rand(7, 11) * (torch.rand(7, 11) < 0.6)
    graph, samples = Graph.from_adjacency(adj), []
    for weight in (adj.masked_fill(adj == 0, torch.nan), adj.flatten()[graph.edge_ids]):
        torch.manual_seed(1)
        samples.append(sample_neighbors(graph, 3, weight=weight))
    assert_well_formed(samples[0])
    assert torch.equal(samples[0].edge_ids, samples[1].edge_ids)
    assert torch.equal(samples[0].edge_index, graph.edge_index[:, samples[0].edge_ids])


def test_edge_ids_count_the_parents_added_loops_and_survive_pickling():
    graph = Graph.from_edge_index(torch.randint(9, (2, 40)), 9, self_loops=True)
    sample = pickle.loads(pickle.dumps(sample_neighbors(graph, 2)))
    assert sample.num_given_edges == graph.num_edges
    assert torch.equal(sample.edge_index, graph.edge_index[:, sample.edge_ids])


def test_an_edit_to_the_weights_is_noticed():
    graph, weight = Graph.from_edge_index(torch.tensor([[1, 2], [0, 0]]), 3), torch.tensor([1.0, 0.0])
    assert sample_neighbors(graph, 1, weight=weight).edge_ids.tolist() == [0]
    weight.numpy()[:] = [0, 1]
    assert sample_neighbors(graph, 1, weight=weight).edge_ids.tolist() == [1]
