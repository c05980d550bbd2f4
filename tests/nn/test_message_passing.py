"""MPNNLayer, MPNN and the biases of a diffusion."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.nn import GAT, MPNN, HopBias, MPNNLayer
from fastgat.nn.message_passing import AGGREGATORS
from tests.nn.helpers import EXACT, assert_same_with_gradients, leaf, random_edges, randomised

every_aggregator = pytest.mark.parametrize("aggregator", AGGREGATORS)


def lstm_of(layer):
    ours, cell = layer.message, torch.nn.LSTM(layer.in_features, layer.out_features).double()
    weights = {"weight_ih_l0": ours.weight_ih, "weight_hh_l0": ours.weight_hh, "bias_ih_l0": ours.bias}
    weights["bias_hh_l0"] = torch.zeros_like(ours.bias)
    return lambda rows: torch.func.functional_call(cell, weights, (rows,))[0][-1]


def message_of(layer, own, rows):
    """The docstring's formula for one target."""
    part = layer.message
    if layer.aggregator == "mean":
        return (part.weight @ rows.mean(0)).tanh()
    if layer.aggregator == "max":
        return part(rows).tanh().amax(0)
    values = rows @ part.weight.t()
    if layer.aggregator == "attention":
        return (
            F.leaky_relu(values @ part.att[0, 0] + part.weight @ own @ part.att[1, 0], 0.2).softmax(0)
            @ values
        )
    if layer.aggregator == "transformer":
        scores = rows @ part.weight_key.t() @ (part.weight_dst @ own) / layer.out_features**0.5
        return scores.softmax(0) @ values
    return (F.leaky_relu(values + part.weight_dst @ own, 0.2) @ part.att[0]).softmax(0) @ values


def updated(layer, x, messages):
    return F.linear(torch.hstack([x, messages]), torch.hstack([layer.weight, layer.weight_message])).tanh()


@pytest.mark.parametrize("aggregator", [name for name in AGGREGATORS if name != "lstm"])
@pytest.mark.parametrize("width", [3, 9])
def test_layers_follow_their_formula(aggregator, width):
    layer = randomised(MPNNLayer(5, width, aggregator=aggregator, activation=torch.tanh))
    x_src, x_dst, edges = leaf(9, 5), leaf(7, 5), random_edges(9, 6, 20)
    sources = [x_src[edges[0, edges[1] == i]] for i in range(7)]
    messages = [
        message_of(layer, own, rows) if len(rows) else own.new_zeros(width)
        for own, rows in zip(x_dst, sources, strict=True)
    ]
    expected = updated(layer, x_dst, torch.stack(messages))
    assert_same_with_gradients(layer((x_src, x_dst), edges), expected, [x_src, x_dst, *layer.parameters()])


def test_the_lstm_reads_each_source_once_in_an_order_that_only_training_changes():
    layer = randomised(MPNNLayer(5, 4, aggregator="lstm", activation=torch.tanh))
    sources, x = [[4], [0, 2, 3], [], [1, 4], [3, 3]], leaf(5, 5)
    edges = torch.tensor([(j, i) for i, row in enumerate(sources) for j in row]).t()
    graph, lstm = Graph.from_edge_index(edges, 5), lstm_of(layer)
    states = [
        {order: lstm(x[list(order)]) if row else x.new_zeros(4) for order in itertools.permutations(row)}
        for row in sources
    ]

    def orders():
        pairs = zip(states, layer.message(x, graph), strict=True)
        return [next(order for order in known if torch.allclose(known[order], h)) for known, h in pairs]

    assert len({orders()[1] for _ in range(40)}) == 6
    layer.eval()
    generator, first = torch.get_rng_state(), orders()
    assert orders() == first and torch.equal(torch.get_rng_state(), generator)
    messages = torch.stack([known[order] for known, order in zip(states, first, strict=True)])
    assert_same_with_gradients(layer(x, graph), updated(layer, x, messages), [x, *layer.parameters()])


def test_the_lstm_does_not_pad_rows_to_the_hub():
    edges = torch.stack([torch.arange(2000), torch.arange(2000).where(torch.arange(2000) >= 100, 0)])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        MPNNLayer(4, 4, aggregator="lstm")(torch.randn(2000, 4), edges)
    assert sum(saved) < 2000 * 100 * 4 / 2


@every_aggregator
def test_every_form_of_input_gives_the_same(aggregator):
    model, x = randomised(MPNN(5, 4, 3, aggregator=aggregator)).eval(), torch.randn(2, 6, 5).double()
    # One source each, so that the LSTM's order has no say.
    adj = F.one_hot(torch.randint(6, (2, 6)), 6).bool()
    each = [model(x[b], adj[b].nonzero().t().flip(0)) for b in range(2)]
    assert_close(model(x, adj), torch.stack(each), **EXACT)
    assert_close(model(x, adj[1])[1], each[1], **EXACT)
    assert_close(model(x[0].to_sparse_csr(), adj[0]), each[0], **EXACT)
    assert_close(model(x[0], None), model(x[0], torch.ones(6, 6)), **EXACT)
    inputs, outputs, blocks = fastgat.NeighborLoader(Graph.from_adjacency(adj[0]), [-1, -1]).sample([4, 1])
    assert_close(model(x[0, inputs], blocks), each[0][outputs], **EXACT)


@every_aggregator
def test_without_edges_every_parameter_gets_a_gradient(aggregator):
    model = MPNN(5, 4, 3, aggregator=aggregator)
    model(torch.randn(6, 5), torch.empty(2, 0, dtype=torch.long)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_aggregator
def test_autocast(aggregator):
    model, x, edges = MPNN(5, 4, 3, aggregator=aggregator).eval(), torch.randn(9, 5), random_edges(9, 9, 20)
    with torch.autocast("cpu"):
        out = model(x, edges)
    assert_close(out, model(x, edges).bfloat16(), atol=0.05, rtol=0.05)


def test_a_hop_bias_can_hide_the_second_hop():
    graph = Graph.from_adjacency((torch.rand(20, 20) < 0.1).fill_diagonal_(False))
    wide, hops = fastgat.k_hop(graph, 2)
    model, bias, x = randomised(GAT(5, 4, 3)).eval(), HopBias(2).double(), leaf(20, 5)
    model(x, wide, edge_bias=bias(hops)).square().sum().backward()
    assert bias.weight.grad.abs().min() > 0
    bias.weight.data[1] = -torch.inf
    assert_close(model(x, wide, edge_bias=bias(hops)), model(x, graph), **EXACT)


def test_blocks_take_a_bias_each():
    wide, share = fastgat.walk_diffusion(Graph.from_edge_index(random_edges(20, 20, 60), 20), 3, 10)
    model, x, bias = randomised(GAT(5, 4, 3)).eval(), leaf(20, 5), share.double().log()[:, None]
    inputs, outputs, blocks = fastgat.NeighborLoader(wide, [-1, -1]).sample([3, 8])
    ours = model(x[inputs], blocks, edge_bias=[bias[block.edge_ids] for block in blocks])
    assert_close(ours, model(x, wide, edge_bias=bias)[outputs], **EXACT)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: MPNNLayer(2, 2, aggregator="sum"), "aggregator must be one of"),
        (lambda: MPNNLayer(2, 2, activation="relu"), "activation must be"),
        (lambda: MPNNLayer(2, 2)(torch.ones(3, 4), None), "x must have shape"),
        (lambda: MPNNLayer(2, 2)(torch.ones(3, 2), None, edge_bias=torch.ones(3, 3, 1)), "'mean' has none"),
        (lambda: GAT(2, 2, 2)(torch.ones(3, 2), None, edge_bias=[None]), "each of the 2 layers"),
        (lambda: HopBias(2)(torch.tensor([0, 1])), "between 1 and 2"),
        (lambda: HopBias(2)(torch.tensor([3])), "between 1 and 2"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
