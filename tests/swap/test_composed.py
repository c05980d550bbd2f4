"""Random layers are fused, and equal their originals."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastgat
from fastgat.swap import calls
from tests.swap.composed import BATCH, HEADS, WIDTH, OnEdges, OnMask
from tests.swap.helpers import NODES, assert_same, largest_saved, pair

pytestmark = pytest.mark.parametrize("kind", [OnMask, OnEdges])


class Tensors(nn.Module):
    def __init__(self, layer, count):
        super().__init__()
        self.layer, self.count = layer, count

    def forward(self, *args):
        return self.layer(*args)[: self.count]


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_outputs_attention_and_gradients_are_the_originals(kind, first):
    for seed in range(first, first + 30):
        plain, fast = pair(lambda seed=seed: Tensors(kind(seed), 1 + seed % 2))
        try:
            assert_same(plain, fast, *kind.inputs(NODES + seed % 5))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {fast.layer.choices}") from error


def test_dropped_attention_is_the_one_that_was_used(kind):
    for seed in range(40):
        layer, inputs = pair(lambda seed=seed: kind(seed, rate=0.4), strict=True)[1], kind.inputs(NODES)
        whole = layer(*inputs)[1]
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


def test_nothing_of_the_size_of_the_messages_is_saved(kind, real_limits):
    for seed in range(12):
        layer, inputs = pair(lambda seed=seed: kind(seed, rate=0.3))[1].train(), kind.inputs(400)
        messages = 400 * 400 if kind is OnMask else inputs[1].shape[1] * HEADS * WIDTH
        is_dense_table = layer(*inputs) and layer.choices[0] is False and "table" in layer.choices
        # With no mask, a bias for each pair and head is itself that large.
        assert is_dense_table or largest_saved(layer, *inputs) < messages / 2, layer.choices
        assert fastgat.fusion_report(layer)[0].unfused_calls == 0


@pytest.mark.parametrize("nodes", [BATCH, HEADS, WIDTH, 2 * WIDTH, HEADS * WIDTH])
def test_as_many_nodes_as_another_axis_has_mislead_no_result(kind, nodes, monkeypatch):
    monkeypatch.setattr(calls, "LIMITS", calls.Limits(0, 0, 1))
    for seed in range(20):
        assert_same(*pair(lambda seed=seed: Tensors(kind(seed), 2)), *kind.inputs(nodes), fused=None)
