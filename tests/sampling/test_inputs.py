import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fastgat
from fastgat import Graph, NeighborLoader, random_walks, sample_neighbors
from tests.problems import random_edges

RING = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 0]])


def test_a_uint8_mask_is_not_read_as_ids():
    graph, mask = Graph.from_edge_index(RING, 5), torch.tensor([0, 0, 1, 0, 1], dtype=torch.uint8)
    for given in (mask, mask.numpy()):
        assert random_walks(graph, 1, given).tolist() == [[2, 3], [4, 0]]
        assert next(iter(NeighborLoader(graph, [1], given))).output_nodes.tolist() == [2, 4]
        assert NeighborLoader(graph, [1]).sample(given).output_nodes.tolist() == [2, 4]
    for ambiguous in (mask[:4], mask * 255):
        with pytest.raises(TypeError, match="starts is uint8"):
            random_walks(graph, 1, ambiguous)


def test_nothing_made_in_inference_mode_is_an_inference_tensor():
    with torch.inference_mode():
        graph = Graph.from_edge_index(RING, 5, self_loops=True)
        adj = torch.eye(5).roll(1, 0)
        made = [
            graph,
            graph.to("meta"),
            [Graph.from_adjacency(form) for form in (adj, adj.to_sparse_bsr((5, 1)))],
            [pickle.loads(pickle.dumps(graph)), copy.deepcopy(Graph.from_adjacency(adj))],
            [sample_neighbors(graph, 1), fastgat.k_hop(graph, 2), fastgat.walk_diffusion(graph, 2, 2)],
            [next(iter(NeighborLoader(graph, [1, 1], num_workers=n))) for n in (0, 1)],
            random_walks(graph, 2),
        ]
    assert not any(tensor.is_inference() for tensor in tree_leaves(made))


@pytest.mark.parametrize("self_loops", [False, True])
def test_a_compiled_layer_trains_on_a_graph_sampled_in_inference_mode(self_loops):
    with torch.inference_mode():
        sample = sample_neighbors(Graph.from_edge_index(random_edges(30, 30, 200), 30), 3)
    layer, x = fastgat.nn.GraphAttention(4, 3, self_loops=self_loops), torch.randn(30, 4, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(*(torch.autograd.grad(run(x, sample).square().sum(), x) for run in (compiled, layer)))
