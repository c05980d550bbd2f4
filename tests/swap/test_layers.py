"""Hand-written layers are fused, and go on giving their own numbers."""

import pickle
from functools import partial

import pytest
import torch

import fastgat
from tests.swap import layers
from tests.swap.helpers import NODES, assert_same, features, fused_calls, graph, largest_saved, pair

SINGLE, BATCHED = [((), ())], [((4,), ()), ((4,), (4,)), ((1,), (1,))]
LAYERS = {
    "two vectors": (layers.Flat, SINGLE),
    "pairs": (layers.Pairs, SINGLE),
    "batched": (layers.Dense, [*SINGLE, *BATCHED, ((4,), (1,)), ((2, 3), ())]),
    "no activation, negative slope": (partial(layers.Flat, slope=-0.5, fill=-1e9), SINGLE),
    "split Linears, biases, global settings": (layers.Split, SINGLE + BATCHED),
    "one output": (partial(layers.Split, 5, 1), SINGLE),
    "one output, split vectors": (layers.OneOutput, SINGLE),
    "convolutions": (layers.Convolutions, SINGLE),
    "heads concatenated": (layers.Heads, SINGLE + BATCHED),
    "heads averaged, all sizes equal": (partial(layers.Heads, 5, 5, 5, concat=False), SINGLE),
    "heads of width 1": (partial(layers.Heads, 5, 1, 2), SINGLE),
    "heads last": (layers.HeadsLast, BATCHED),
    "one vector for all heads": (partial(layers.HeadsLast, shared=True), BATCHED),
    "heads in a loop": (layers.HeadLoop, SINGLE),
    "fixed number of nodes": (partial(layers.FixedSize, NODES), SINGLE),
    "softmax written out": (layers.Written, SINGLE),
    "masked again after softmax": (layers.Zeroed, SINGLE),
    "additive mask": (layers.Additive, SINGLE),
}


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients_are_the_originals(name):
    make, shapes = LAYERS[name]
    plain, fast = pair(make)
    for k, (x_lead, adj_lead) in enumerate(shapes, len(name)):
        adj = graph(*adj_lead, empty=True)
        assert_same(plain, fast, features(*x_lead), (adj, adj > 0, adj.sign().long())[k % 3])


@pytest.mark.parametrize("nodes", [5, NODES], ids=["too small", "fused"])
def test_an_infinite_fill_gives_the_originals_nan(nodes):
    plain, fast = pair(layers.Linears)
    adj, x = graph(empty=True, nodes=nodes), features(nodes=nodes)
    assert plain(adj, x)[3].isnan().all()
    assert_same(plain, fast, nodes=x, links=adj, fused=nodes == NODES, equal_nan=True)


@pytest.mark.parametrize("place", ["x", "a"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_or_an_infinity_spreads_as_in_the_original(place, value):
    models, x = pair(layers.Flat), features()
    for tensor in [x] if place == "x" else [model.a for model in models]:
        tensor.data[2, 0] = value
    assert_same(*models, x, graph(), fused=0, equal_nan=True)
    assert "test" in fastgat.fusion_report(models[1])[0].reason


def test_the_sparse_layer_runs_as_written_and_the_report_names_its_drop_in():
    plain, fast = pair(layers.Sparse)
    assert_same(plain, fast, features(), graph(), fused=0)
    assert "fastgat.compat.pygat.SpGraphAttentionLayer" in fastgat.fusion_report(fast)[0].reason
    with pytest.raises(AssertionError):
        fast(features(), graph(empty=True))


def test_a_held_adjacency_is_read_at_every_call():
    plain, fast = pair(lambda: layers.Holding(graph()))
    assert_same(plain, fast, features())
    plain.links[2] = fast.links[2] = 0
    assert_same(plain, fast, features())


def test_a_layer_for_boolean_masks_is_swapped():
    assert_same(*pair(layers.BoolOnly), features(), graph() > 0)


def test_a_layer_that_casts_is_fused_in_float32():
    plain, fast = (model.float() for model in pair(layers.Casting))
    x, adj = features(), graph()
    torch.testing.assert_close(fast(x, adj), plain(x, adj))
    assert fused_calls(fast) == 1


@pytest.mark.parametrize("make", [layers.Flat, layers.Closure, layers.AlwaysDrops])
def test_attention_is_dropped_at_the_layers_rate(make):
    layer = fastgat.accelerate(make().double(), verbose=False)
    # With one edge into each node, its output is zero exactly if that weight is dropped.
    out = layer(features(nodes=2000), torch.eye(2000).roll(1, 0))
    assert 0.35 < (out == 0).all(1).double().mean() < 0.45
    assert fused_calls(layer) == 1


def test_dropout_on_the_input_and_in_empty_rows_has_the_originals_distribution():
    plain, fast = (model.train() for model in pair(layers.Split))
    x, adj = features(nodes=9).detach().expand(4000, -1, -1), graph(empty=True, nodes=9, density=0.5)
    expected, actual = plain(x, adj), fast(x, adj)
    assert fused_calls(fast) == 1
    spread = expected.std(0)
    assert ((actual.mean(0) - expected.mean(0)).abs() < 0.1 * spread).all()
    assert ((actual.std(0) / spread).log().abs() < 0.2).all()


@pytest.mark.parametrize("register", [True, False])
def test_heads_in_a_plain_list_are_fused(register):
    models = pair(
        lambda: layers.Model(lambda *sizes: layers.Flat(*sizes, rate=0.0).double(), register=register)
    )
    for _ in range(2):
        assert_same(*models, features(), graph(), fused=3)


@pytest.mark.parametrize("stock", [False, True], ids=["own messages", "a subclass of GATConv"])
def test_a_subclass_of_message_passing_is_fused_and_pickles(stock):
    pytest.importorskip("torch_geometric")
    from tests.swap import passing

    plain, fast = pair(passing.Derived if stock else passing.Passing)
    x, edges = features(), torch.randint(NODES - 1, (2, 200))
    for model in (fast, pickle.loads(pickle.dumps(fast))):
        assert_same(plain, model, x, edges)
        assert largest_saved(model, x, edges) < 200 * 12 / 2
