"""`accelerate` fuses a call where that gains on its device, and costs nothing more where it does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastgat
from fastgat.compat import sizes
from tests.swap import layers
from tests.swap.helpers import assert_same, features, graph, pair


class Unmasked(layers.Flat):
    def forward(self, h, adj):
        wh = h @ self.W
        return self.score(wh).softmax(1) @ wh


class UnmaskedDot(layers.Flat):
    def forward(self, h, adj):
        wh = h @ self.W
        return (wh @ wh.T).softmax(1) @ wh


class Returning(layers.Flat):
    def forward(self, h, adj):
        wh = h @ self.W
        weights = self.score(wh).masked_fill(adj <= 0, self.fill).softmax(1)
        return weights @ wh, weights


class NeighbourSum(nn.Linear):
    def forward(self, x, edge_index):
        x = super().forward(x)
        return torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]])


@pytest.fixture
def as_on_a_gpu(monkeypatch, real_limits):
    """A class keeps its captures, so those that take the CPU for a GPU are kept from other tests."""
    monkeypatch.setattr(sizes, "LAUNCH_BOUND", {"cpu"})
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(("kind", "least"), [(layers.Flat, 450), (Unmasked, 800), (Returning, 800)])
def test_a_layer_whose_fused_call_has_work_for_every_pair_is_fused_later(kind, least, real_limits):
    models = pair(kind)
    for nodes in (300, 450, 800):
        assert_same(*models, features(nodes=nodes), graph(nodes=nodes, density=0.02), fused=nodes >= least)


def test_a_large_call_is_fused_however_few_steps_it_has(real_limits):
    assert_same(*pair(UnmaskedDot), features(nodes=1000), None)


@pytest.mark.parametrize("kind", [layers.Flat, Unmasked])
def test_on_a_gpu_attention_is_fused_at_any_size(kind, as_on_a_gpu):
    assert_same(*pair(kind), features(nodes=12), graph(nodes=12, density=0.02))


def test_on_a_gpu_a_call_that_would_save_no_launch_is_fused_only_when_large(as_on_a_gpu):
    assert_same(*pair(Returning), features(), graph(), fused=0)
    models = pair(lambda: NeighbourSum(5, 64))
    for count, fused in ((10_000, 0), (70_000, 1)):
        assert_same(*models, features(), torch.randint(29, (2, count)), fused=fused)


def test_an_example_on_a_gpu_is_not_called_too_small(as_on_a_gpu, capsys):
    fastgat.accelerate(layers.Flat().double(), (features(), graph()))
    assert "its attention was found" in capsys.readouterr().out


class Dropping(nn.Module):
    """It notes whether its operations pass through a mode."""

    def __init__(self):
        super().__init__()
        self.layer = fastgat.nn.GraphAttention(4, 4)

    def forward(self, x):
        x = x["x"] if isinstance(x, dict) else x
        self.has_mode = torch.overrides.has_torch_function((x,))
        return F.dropout(x, 0.5)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}], ids=["tensor", "dict"])
@pytest.mark.parametrize(("inputs", "parameters"), [("cpu", "cpu"), ("meta", "cpu"), ("cpu", "meta")])
def test_dropout_is_routed_only_on_the_cpu(wrap, inputs, parameters):
    model = fastgat.accelerate(Dropping().to(parameters), verbose=False)
    model(wrap(torch.ones(300, 300, device=inputs)))
    assert model.has_mode == (inputs == parameters == "cpu")


def test_a_size_that_was_too_small_on_the_cpu_is_judged_anew_on_another_device(real_limits, monkeypatch):
    monkeypatch.setattr(sizes, "LAUNCH_BOUND", {"meta"})
    layer, x, adj = pair(layers.Flat)[1], features(), graph()
    layer(x, adj)
    layer.to("meta")(x.to("meta"), adj.to("meta"))
    assert fastgat.fusion_report(layer)[0][1:3] == (1, 1)
