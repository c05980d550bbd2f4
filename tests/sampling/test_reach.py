"""k_hop and walk_diffusion."""

from collections import Counter

import pytest
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path
from torch.testing import assert_close

from fastgat import Graph, k_hop, load_graph, walk_diffusion
from fastgat.sampling import checks, reach
from tests.sampling.exact import assert_well_formed, random_graph, walk_probabilities


def as_matrix(graph, values):
    """`[target, source]`, where an edge that occurred twice would add up."""
    assert_well_formed(graph)
    matrix = values.new_zeros(graph.num_dst, graph.num_src)
    return matrix.index_put(tuple(graph.edge_index.flip(0)), values, accumulate=True)


def distances(graph, k):
    src, dst = graph.edge_index.int().numpy()
    matrix = coo_array((torch.ones(len(src)).numpy(), (src, dst)), shape=(graph.num_src, graph.num_dst))
    found = torch.from_numpy(shortest_path(matrix.tocsr(), method="D", unweighted=True)).t()
    return found.masked_fill(found > k, 0).long()


def star(leaves, others=0):
    spokes = torch.stack([torch.zeros(leaves).long(), torch.arange(1, leaves + 1)])
    return Graph.from_edge_index(torch.cat([spokes, spokes.flip(0)], dim=1), leaves + 1 + others)


@pytest.mark.parametrize("k", [1, 2, 5, 10**30])
@pytest.mark.parametrize("num_edges", [100, 250, 2000])
def test_k_hop_equals_the_shortest_paths(num_edges, k):
    graph = random_graph(101, num_edges)
    wide, hops = k_hop(graph, k)
    assert hops.dtype == torch.int64 and hops.min() == 1
    assert torch.equal(as_matrix(wide, hops), distances(graph, float(k)))


def test_k_hop_equals_the_shortest_paths_on_cora(data_dir):
    graph = load_graph(data_dir / "cora.npz").graph
    assert torch.equal(as_matrix(*k_hop(graph, 3)), distances(graph, 3))


@pytest.mark.parametrize("most", [1, 4, 30, 10**30])
def test_max_neighbors_keeps_the_nearest(most):
    graph = random_graph(101, 300)
    kept, every = as_matrix(*k_hop(graph, 4, max_neighbors=most)), distances(graph, 4)
    assert torch.equal(kept, every * (kept > 0))
    for ours, all_ in zip(kept, every, strict=True):
        assert sorted(ours[ours > 0].tolist()) == sorted(all_[all_ > 0].tolist())[:most]


def test_a_hub_is_refused_from_a_few_targets_and_fits_with_max_neighbors(monkeypatch):
    graph, searched, kernel = star(300_000), [], reach.cpu_module.k_hop

    def counting(table, search, *rest):
        searched.append(len(search[0]))
        return kernel(table, search, *rest)

    monkeypatch.setattr(reach.cpu_module, "k_hop", counting)
    with pytest.raises(ValueError, match="set max_neighbors"):
        k_hop(graph, 2)
    assert searched == [512]
    assert k_hop(graph, 2, max_neighbors=2)[0].num_edges == 2 * 300_001


def test_a_result_past_int32_is_refused_whatever_the_memory(monkeypatch):
    monkeypatch.setattr(checks, "available_host_memory", lambda: 2**60)
    with pytest.raises(ValueError, match=r"2,147,483,646 edges that a Graph can hold.*max_neighbors"):
        k_hop(star(200_000), 2)


@pytest.mark.parametrize(("leaves", "others", "k"), [(40, 0, 2), (40, 5000, 2), (5000, 0, 1)])
def test_the_memory_limit_is_exact(monkeypatch, leaves, others, k):
    graph, edges = star(leaves, others), leaves * (leaves + 1 if k == 2 else 2)
    monkeypatch.setattr(checks, "_GRANTED_BYTES", 0)
    monkeypatch.setattr(checks, "available_host_memory", lambda: edges * checks.EDGE_BYTES)
    assert k_hop(graph, k)[0].num_edges == edges
    monkeypatch.setattr(checks, "available_host_memory", lambda: edges * checks.EDGE_BYTES - 1)
    with pytest.raises(ValueError, match=r"available memory.*max_neighbors"):
        k_hop(graph, k)


def test_a_diffusion_too_large_for_memory_names_top_k(monkeypatch):
    monkeypatch.setattr(checks, "_GRANTED_BYTES", 0)
    monkeypatch.setattr(checks, "available_host_memory", lambda: 6000 * checks.EDGE_BYTES)
    with pytest.raises(ValueError, match="set top_k"):
        walk_diffusion(star(2999), 4, 10)
    assert walk_diffusion(star(2999), 4, 10, top_k=2)[0].num_edges == 6000


@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 4), (5, 0.1)])
@pytest.mark.parametrize("weighted", [False, True])
def test_shares_are_those_of_walks_against_the_edges(weighted, p, q):
    graph, walks = random_graph(8, 22), 40_000
    weight = torch.rand(22) * (torch.arange(22) % 7 > 0) if weighted else None
    expected = torch.zeros(8, 8)
    for target in range(8):
        for walk, chance in walk_probabilities(graph.edge_index.flip(0), weight, target, 3, p, q).items():
            for node, visits in Counter(walk).items():
                expected[target, node] += chance * visits * (node not in (target, -1))
    visits = expected.sum(1, keepdim=True)
    assert ((visits == 0) | (visits > 0.7)).all() and (visits > 0).sum() >= 5
    expected = (expected / visits).nan_to_num()

    shares = as_matrix(*walk_diffusion(graph, 3, walks, weight=weight, p=p, q=q))
    assert (shares[expected == 0] == 0).all()
    assert_close(shares.sum(1), expected.sum(1))
    # A share's deviation is at most that of a coin tossed once for each walk that visits anything.
    assert_close(shares, expected, rtol=0, atol=4 * 0.5 / (walks * 0.7 / 3) ** 0.5)


def test_top_k_keeps_the_most_visited_with_their_shares():
    graph, results = random_graph(60, 200), []
    for top_k in (None, 3):
        torch.manual_seed(1)
        results.append(as_matrix(*walk_diffusion(graph, 4, 25, top_k=top_k)))
    every, kept = results
    assert torch.equal(kept, every * (kept > 0)) and (kept > 0).sum(1).max() == 3
    assert torch.equal(kept.topk(3).values, every.topk(3).values)


def test_top_k_favours_no_ids_in_a_tie():
    clique = Graph.from_adjacency(1 - torch.eye(300))
    sources = walk_diffusion(clique, 1, 5, top_k=1)[0].edge_index[0]
    # If ties favour no node, the mean of 300 ids is 149.5 with a standard deviation of 5.
    assert abs(sources.float().mean() - 149.5) < 25
