import pytest
import torch
import torch.nn.functional as F

from fastgat.data import synthetic_citations


def test_it_has_coras_size_and_says_that_it_is_synthetic():
    data = synthetic_citations()
    assert "synthetic" in data.name
    assert (data.x.shape, data.x.layout, int(data.y.max())) == ((2708, 1433), torch.sparse_csr, 6)
    assert 10_000 < data.graph.num_edges < 11_000
    assert [int(mask.sum()) for mask in (data.train_mask, data.val_mask, data.test_mask)] == [140, 500, 1000]


def test_edges_run_both_ways_without_loops_or_repeats():
    edges = [tuple(edge) for edge in synthetic_citations().graph.edge_index.T.tolist()]
    assert sorted(edges) == sorted({(dst, src) for src, dst in edges if src != dst})


def test_the_seed_alone_decides_the_graph():
    state = torch.get_rng_state()
    first, again, other = (synthetic_citations(seed, num_nodes=200) for seed in (1, 1, 2))
    assert torch.equal(first.graph.edge_index, again.graph.edge_index)
    assert torch.equal(first.x.to_dense(), again.x.to_dense())
    assert not torch.equal(first.x.to_dense(), other.x.to_dense())
    assert torch.equal(state, torch.get_rng_state())


def test_words_alone_are_weak_evidence_and_neighbours_add_to_it():
    data = synthetic_citations()
    adj = torch.eye(2708).index_put(tuple(data.graph.edge_index.long()), torch.tensor(1.0)).to_sparse()

    def nearest_centroid_accuracy(x):
        x = F.normalize(x)
        centroids = F.normalize(F.one_hot(data.y[data.train_mask]).float().T @ x[data.train_mask])
        return ((x @ centroids.T).argmax(dim=1) == data.y)[data.test_mask].float().mean()

    x = data.x.to_dense()
    assert 0.25 < nearest_centroid_accuracy(x) < 0.6
    assert 0.65 < nearest_centroid_accuracy(adj @ (adj @ x)) < 0.95


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match="num_nodes=5"):
        synthetic_citations(num_nodes=5)
