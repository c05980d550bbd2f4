"""Layers that compute GAT are swapped, and go on giving their own numbers."""

import copy
from functools import partial

import pytest
import torch

import fastgat
from tests.swap import layers
from tests.swap.helpers import assert_same, features, fused_calls, graph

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
    "fixed number of nodes": (layers.FixedSize, SINGLE),
    "softmax written out": (layers.Written, SINGLE),
    "masked again after softmax": (layers.Zeroed, SINGLE),
}


def pair(make):
    plain = make().double().eval()
    return plain, fastgat.accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_and_gradients_are_the_originals(name):
    make, shapes = LAYERS[name]
    plain, fast = pair(make)
    for x_lead, adj_lead in shapes:
        adj = graph(*adj_lead, empty=True)
        for form in (adj, adj > 0, adj.sign().long()):
            assert_same(plain, fast, features(*x_lead), form)


@pytest.mark.parametrize("bias", [False, True])
def test_an_infinite_fill_gives_zeros_for_the_originals_nan(bias):
    plain, fast = pair(partial(layers.Linears, bias=bias))
    assert_same(plain, fast, graph(3), features(3))
    assert_same(plain, fast, nodes=features(), links=graph())
    adj, x = graph(empty=True), features()
    assert plain(adj, x)[3].isnan().all()
    torch.testing.assert_close(fast(adj, x), plain(adj, x).nan_to_num())


def test_the_sparse_layer_keeps_its_sign_and_no_longer_asserts():
    plain, fast = pair(layers.Sparse)
    assert_same(plain, fast, features(), graph())
    x, adj = 1e4 * features(), graph(empty=True)
    with pytest.raises(AssertionError):
        plain(x, adj)
    assert fast(x, adj).isfinite().all() and not fast(x, adj)[3].any()


def test_a_held_adjacency_is_read_at_every_call():
    plain, fast = pair(lambda: layers.Holding(graph()))
    assert_same(plain, fast, features())
    plain.links[2] = fast.links[2] = 0
    assert_same(plain, fast, features())


def test_an_additive_mask_is_fused_only_where_every_row_has_an_edge():
    plain, fast = pair(layers.Additive)
    assert_same(plain, fast, features(), graph())
    assert_same(plain, fast, features(), graph(empty=True), fused=0)


def test_a_layer_for_boolean_masks_is_swapped():
    assert_same(*pair(layers.BoolOnly), features(), graph() > 0)


def test_a_layer_that_casts_is_fused_in_float32():
    plain = layers.Casting().eval()
    fast = fastgat.accelerate(copy.deepcopy(plain))
    assert_same(plain, fast, features().float(), graph())
    assert_same(plain, fast, features(), graph(), fused=0)


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (layers.Flat, [0, 0.4]),
        (layers.Sparse, [0, 0.4]),
        (layers.Closure, [0, 0.4]),
        (layers.AlwaysDrops, [0.4, 0.4]),
        (partial(layers.Flat, rate=1.0), [0, 1]),
    ],
)
def test_attention_is_dropped_at_the_layers_rate_in_each_mode(make, rates):
    fast = fastgat.accelerate(make().double())
    for training, rate in enumerate(rates):
        with fused_calls() as calls:
            fast.train(bool(training))(features(), graph())
        assert calls.call_args.kwargs["dropout"] == rate


def test_dropout_on_the_input_and_in_empty_rows_has_the_originals_distribution():
    plain, fast = (model.train() for model in pair(layers.Split))
    x, adj = features().detach().expand(4000, -1, -1), graph(empty=True)
    with fused_calls() as calls:
        expected, actual = plain(x, adj), fast(x, adj)
    assert calls.call_count == 1
    spread = expected.std(0)
    assert ((actual.mean(0) - expected.mean(0)).abs() < 0.1 * spread).all()
    assert ((actual.std(0) / spread).log().abs() < 0.2).all()


@pytest.mark.parametrize("register", [True, False])
def test_heads_in_a_plain_list_are_swapped(register):
    plain = layers.Model(lambda *sizes: layers.Flat(*sizes, rate=0.0).double(), register=register).double()
    x, adj = features(), graph()
    assert_same(plain, fastgat.accelerate(copy.deepcopy(plain), (x, adj)), x, adj, fused=3)
