"""Random layers equal their originals, and are fused. FASTGAT_SEEDS=300 tries more of them."""

import os

import pytest
import torch
from torch.testing import assert_close

import fastgat
from fastgat.swap import gain
from tests.swap.composed import BATCH, HEADS, WIDTH, OnEdges, OnMask
from tests.swap.helpers import NODES, assert_same, largest_saved, pair

pytestmark = pytest.mark.parametrize("kind", [OnMask, OnEdges])
SEEDS = int(os.environ.get("FASTGAT_SEEDS", 24))
# With these seeds `OnMask` draws no mask and a table of biases, which few seeds do.
WITH_A_DENSE_TABLE = 209, 243


def giving(kind, count):
    """The layer, with only its first results."""
    return type("Giving", (kind,), {"forward": lambda self, *args: kind.forward(self, *args)[:count]})


def state_of(layer):
    return layer.calls, layer.norm.running_mean, layer.peak


@pytest.mark.parametrize("seed", [*range(SEEDS), *WITH_A_DENSE_TABLE])
def test_outputs_gradients_and_side_effects_are_the_originals(kind, seed):
    plain, fast = pair(lambda: giving(kind, 1 + seed % 3 // 2)(seed))
    inputs = kind.inputs(NODES + seed % 5, empty=False)
    plain(*inputs), fast(*inputs)
    assert fast.choices == plain.choices
    try:
        assert_same(plain, fast, *inputs, fused="DLPack" not in plain.choices)
        assert_same(plain, fast, *kind.inputs(NODES + 7, empty=True), fused=None, equal_nan=True)
        assert_close(state_of(fast), state_of(plain), equal_nan=True)
        assert "failed" not in fastgat.fusion_report(fast)[0].reason
    except Exception as error:
        raise AssertionError(plain.choices) from error


@pytest.mark.parametrize("seed", range(100, 100 + SEEDS // 4))
def test_dropped_attention_is_the_one_that_was_used(kind, seed):
    plain, layer = pair(lambda: kind(seed, rate=0.4))
    whole = plain(*(inputs := kind.inputs(NODES)))[1]
    out, weights, *others = layer.train()(*inputs)
    expected, parameters = kind.weighted_sum(weights, *others, inputs[1]), list(layer.parameters())
    assert_close(out, expected)
    grads = [
        torch.autograd.grad(t.cos().sum(), parameters, None, True, materialize_grads=True)
        for t in (out, expected)
    ]
    assert_close(*grads)
    assert_close(weights, whole / 0.6 * (weights != 0))
    assert 0.25 < (weights[whole != 0] == 0).double().mean() < 0.55
    assert fastgat.fusion_report(layer)[0].fused_calls == ("DLPack" not in plain.choices), plain.choices


@pytest.mark.parametrize("seed", [*range(200, 200 + SEEDS // 4), *WITH_A_DENSE_TABLE])
def test_nothing_of_the_size_of_the_messages_is_saved(kind, seed, real_limits):
    layer, inputs = giving(kind, 1)(seed, rate=0.3).double(), kind.inputs(400)
    layer.show = lambda weights: None  # weights that a layer hands out have to be made whole
    saved = largest_saved(fastgat.accelerate(layer, verbose=False, strict=True), *inputs)
    messages = 400 * 400 if kind is OnMask else inputs[1].shape[1] * HEADS * WIDTH
    # With no mask, every entry of a learned bias [N, N, H] enters a score, and backward computes the scores
    # again. So that one tensor is kept, and nothing larger, such as the scores of both samples.
    is_dense_table = kind is OnMask and layer.choices[1] is False and "table" in layer.choices
    assert saved <= 400 * 400 * HEADS if is_dense_table else saved < messages / 2, layer.choices
    assert fastgat.fusion_report(layer)[0].fused_calls == 1


@pytest.mark.parametrize("nodes", [BATCH, HEADS, WIDTH, 2 * WIDTH, HEADS * WIDTH])
def test_as_many_nodes_as_another_axis_has_mislead_no_result(kind, nodes, monkeypatch):
    monkeypatch.setattr(gain, "LEAST_ELEMENTS", dict.fromkeys(gain.LEAST_ELEMENTS, 0))
    for seed in range(300 + nodes, 300 + nodes + SEEDS // 24):
        models = pair(lambda seed=seed: giving(kind, 1)(seed))
        for count in (nodes, NODES):
            assert_same(*models, *kind.inputs(count, empty=False), fused=None)
