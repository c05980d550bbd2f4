"""The GAT model."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastgat.graph import Graph
from fastgat.nn import GAT, GraphAttention, GraphAttentionV2
from tests.nn.helpers import EXACT, assert_same_with_gradients, leaf, random_edges, randomised


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_hidden_layers_concatenate_and_the_last_averages(v2, layers):
    model = randomised(GAT(5, 4, 3, layers=layers, heads=2, out_heads=6, v2=v2)).eval()
    x, edges, kind = leaf(9, 5), random_edges(9, 9, 25), GraphAttentionV2 if v2 else GraphAttention
    expected = x
    for index in range(layers):
        last, width = index == layers - 1, expected.shape[1]
        layer = (kind(width, 3, 6, concat=False) if last else kind(width, 4, 2)).double()
        layer.load_state_dict(model.layers[index].state_dict())
        expected = layer(expected, edges) if last else F.elu(layer(expected, edges))
    assert_same_with_gradients(model(x, edges), expected, [x])


@pytest.mark.parametrize("drop_values", [True, False])
def test_dropout_reaches_inputs_weights_and_values_of_every_layer(drop_values):
    model, dropped = GAT(50, 8, 3, dropout=0.3, drop_values=drop_values), []
    for layer in model.layers:
        assert (layer.dropout, layer.value_dropout) == (0.3, 0.3 if drop_values else 0)
        torch.nn.init.ones_(layer.bias)  # so that only dropout makes zeros
        layer.register_forward_pre_hook(lambda _, args: dropped.append((args[0] == 0).float().mean().item()))
    model(torch.randn(400, 50), random_edges(400, 400, 2000))
    assert dropped == pytest.approx([0.3, 0.3], abs=0.02)


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr], ids=str)
def test_blocks_give_the_logits_of_the_whole_graph(v2, layout):
    model, x = randomised(GAT(5, 4, 3, heads=2, v2=v2)).eval(), torch.randn(12, 5).double().relu()
    # Nodes 0..2 read from 0..6, which read from 0..11.
    inner, outer = random_edges(7, 3, 9), random_edges(12, 4, 15) + torch.tensor([[0], [3]])
    edges = torch.hstack([inner, outer])
    blocks = [Graph.from_edge_index(edges, (12, 7)), Graph.from_edge_index(inner, (7, 3))]
    ours = model(x if layout == torch.strided else x.to_sparse(layout=layout), blocks)
    assert_same_with_gradients(ours, model(x, edges)[:3], list(model.parameters()))


def test_a_layer_keeps_its_own_loop_setting():
    model, x, edges = randomised(GAT(5, 4, 3)).eval(), leaf(9, 5), random_edges(9, 9, 25)
    first, last = model.layers
    last.self_loops = False
    assert_close(model(x, edges), last(F.elu(first(x, edges)), edges), **EXACT)


@pytest.mark.parametrize("v2", [False, True])
def test_learns_labels_that_only_the_neighbours_show(v2):
    labels = torch.arange(60) % 3
    x = (F.one_hot(labels) * (torch.arange(60) < 30)[:, None]).float().to_sparse_csr()
    adj = (labels[:, None] == labels) & (torch.rand(60, 60) < 0.6)
    model = GAT(3, 4, 3, heads=2, dropout=0.2, v2=v2)
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(40):
        optimiser.zero_grad()
        F.cross_entropy(model(x, adj)[30:45], labels[30:45]).backward()
        optimiser.step()
    assert torch.equal(model.eval()(x, adj)[45:].argmax(1), labels[45:])
