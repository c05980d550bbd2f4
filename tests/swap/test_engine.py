"""Hand-written layers that none of the tuned scores fits."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.swap.helpers import NODES, assert_same, features, graph, largest_saved, pair


@pytest.mark.parametrize("heads", [(), (3,)])
def test_scores_of_the_edges_that_are_written_into_a_filled_matrix_are_fused(heads):
    class Filling(nn.Module):
        def __init__(self):
            super().__init__()
            self.judge = nn.Linear(10, math.prod(heads))

        def forward(self, x, adj):
            i, j = adj.nonzero().t()
            scores = x.new_full((*adj.shape, *heads), -9e15)
            mask = (adj != 0).view(*adj.shape, *[1] * len(heads)).expand_as(scores)
            scores[mask] = F.leaky_relu(self.judge(torch.cat([x[i], x[j]], 1))).reshape(-1)
            return torch.einsum("ij...,jc->i...c", scores.softmax(1), x)

    plain, fast = pair(Filling)
    assert_same(plain, fast, features(), graph())
    assert_same(plain, fast, features(), graph(empty=True))
    assert largest_saved(fast, features(nodes=300), graph(nodes=300, density=0.02)) < 300 * 300 / 4


MESSAGES = {
    "v + W e": lambda m, x_i, x_j, e, softmax: softmax((x_i * x_j).sum(1, True)) * (x_j + m.edge(e)),
    "v * W e": lambda m, x_i, x_j, e, softmax: x_j * m.edge(e),
    "SAN": lambda m, x_i, x_j, e, softmax: softmax((x_i * x_j * m.edge(e)).sum(1, True).clamp(-5, 5)) * x_j,
    "gates": lambda m, x_i, x_j, e, softmax: (x_i + x_j + m.edge(e)).sigmoid() * x_j,
    "each channel": lambda m, x_i, x_j, e, softmax: softmax((x_i - x_j).tanh()) * x_j,
}


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_for_each_edge_runs_on_the_engine(name):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.edge = nn.Linear(2, 24)

        def forward(self, x, edges, attr):
            src, dst = edges

            def softmax(scores):
                return (
                    scores.exp() / x.new_zeros(len(x), scores.shape[1]).index_add(0, dst, scores.exp())[dst]
                )

            return torch.zeros_like(x).index_add(0, dst, MESSAGES[name](self, x[dst], x[src], attr, softmax))

    plain, fast = pair(Layer)
    inputs = features(width=24), torch.randint(NODES - 1, (2, 600)), features(nodes=600, width=2)
    assert_same(plain, fast, *inputs)
    assert largest_saved(fast, *inputs) < 600 * 24 / 4


@pytest.mark.parametrize("density", [0.08, 0.6, None], ids=["sparse", "dense", "all pairs"])
def test_a_network_as_the_score_needs_no_tensor_for_each_pair_and_channel(density):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.judge = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 1))

        def forward(self, x, adj):
            e = self.judge(torch.cat(torch.broadcast_tensors(x[:, None], x[None]), -1))[..., 0]
            return (e if adj is None else e.masked_fill(adj == 0, -1e9)).softmax(1) @ x

    (plain, fast), adj = pair(Layer), density and graph(density=density)
    assert_same(plain, fast, features(), adj)
    assert largest_saved(fast, features(), adj) < 2 * NODES * NODES
