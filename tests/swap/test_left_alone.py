"""Layers that look like GAT and are not keep their class, and the table says why."""

import collections
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastgat
from tests.swap.helpers import features, graph
from tests.swap.layers import Dense, Flat, Sparse, variant

LOG = []
Board = collections.namedtuple("Board", "post")
HIDDEN = collections.deque()
BOARD = Board(HIDDEN.append)


def scores(function):
    return variant("Scores", Flat, score=function)


def weights(function):
    return variant("Weights", normalise=lambda self, e, adj: function(partial(Dense.normalise, self), e, adj))


def mixing(function):
    return variant("Mixing", Flat, mix=function)


def after(effect):
    return mixing(lambda self, attention, wh: (effect(self, attention), attention @ wh)[1])


def drop(self, tensor):
    return F.dropout(tensor, self.rate, self.training)


def renormalised(self, attention, wh):
    attention = drop(self, attention)
    return attention / attention.sum(-1, keepdim=True) @ wh


def capped(softmax, e, adj):
    return softmax(e.masked_fill(e < e.topk(min(50, e.shape[-1])).values[..., -1:], -9e15), adj)


def register(self, attention):
    if attention.requires_grad:
        attention.register_hook(lambda grad: None)


SCORES, VALUES, DROPS = "not a softmax", "adjacency's values", "drops something other"
LAYERS = {
    "softmax over targets": (weights(lambda softmax, e, adj: softmax(e.mT, adj.mT).mT), SCORES),
    "scores times adjacency": (weights(lambda softmax, e, adj: softmax(e * adj, adj)), VALUES),
    "weights times adjacency": (weights(lambda softmax, e, adj: softmax(e, adj) * adj), VALUES),
    "threshold": (weights(lambda softmax, e, adj: softmax(e, adj > 1e-6)), VALUES),
    "adds loops": (weights(lambda softmax, e, adj: softmax(e, adj + torch.eye(adj.shape[-1]))), SCORES),
    "symmetrises": (weights(lambda softmax, e, adj: softmax(e, adj + adj.mT)), SCORES),
    "clamped scores": (weights(lambda softmax, e, adj: softmax(e.clamp(max=80), adj)), "very large"),
    "small fill": (partial(Flat, fill=-1e3), "very large"),
    "fill for float16": (partial(Dense, fill=-1e4), "very large"),
    "50 best sources": (weights(capped), "calls topk"),
    "large graphs": (weights(lambda f, e, adj: f(e / 2 if e.shape[-1] > 5000 else e, adj)), "large graph"),
    "tiny graphs": (weights(lambda f, e, adj: f(e / 2 if e.shape[-1] < 4 else e, adj)), "large graph"),
    "clamped output": (
        variant("Clamp", Sparse, forward=lambda self, x, adj: Sparse.forward(self, x, adj).clamp(max=900)),
        "very large",
    ),
    "dense graphs": (weights(lambda f, e, adj: f(e / 2 if (adj > 0).sum() > 999 else e, adj)), "in Python"),
    "detached scores": (weights(lambda f, e, adj: f((e + e.detach()) / 2, adj)), "gradients"),
    "tanh before scoring": (scores(lambda self, wh: Dense.score(self, wh.tanh())), SCORES),
    "sigmoid scores": (scores(lambda self, wh: Dense.score(self, wh).sigmoid()), SCORES),
    "dot products": (scores(lambda self, wh: self.act(wh @ wh.T)), "no attention vector"),
    "warmer in training": (scores(lambda self, wh: Dense.score(self, wh) / (1 + self.training)), "training"),
    "noise": (scores(lambda self, wh: Dense.score(self, wh) + 1e-12 * torch.rand(())), "random numbers"),
    "dropout on Wh too": (mixing(lambda self, a, wh: drop(self, a) @ drop(self, wh)), DROPS),
    "dropout on Wh only": (mixing(lambda self, a, wh: a @ drop(self, wh)), DROPS),
    "dropout on scores": (scores(lambda self, wh: drop(self, Dense.score(self, wh))), DROPS),
    "dropout twice": (mixing(lambda self, a, wh: drop(self, drop(self, a)) @ wh), DROPS),
    "dropout of sources": (mixing(lambda self, a, wh: a * drop(self, torch.ones(len(a))) @ wh), DROPS),
    "dropout, renormalised": (mixing(renormalised), DROPS),
    "stores attention": (after(lambda self, a: setattr(self, "last", a)), "stores last"),
    "stores in eval": (after(lambda self, a: self.training or setattr(self, "last", a)), "stores last"),
    "appends to a global": (after(lambda self, a: LOG.append(a.shape)), "stores LOG"),
    "hands it over": (after(lambda self, a: BOARD.post(a.detach())), "stores a result"),
    "hooks attention": (after(register), "register_hook"),
    "prints": (after(lambda self, a: print("called")), "prints"),
    "edits adj": (weights(lambda f, e, adj: f(e, adj.clamp_(min=0))), "in place"),
    "returns more": (
        variant("Both", forward=lambda self, h, adj: (Dense.forward(self, h, adj), adj)),
        "tuple",
    ),
}


def assert_left_alone(layer, reason, capsys, example_inputs=None):
    kind, attributes = type(layer), set(vars(layer))
    with pytest.warns(UserWarning, match="swapped no layer"):
        fastgat.accelerate(nn.ModuleDict({"gat": layer}) if example_inputs is None else layer, example_inputs)
    assert type(layer) is kind and set(vars(layer)) == attributes
    _, row = capsys.readouterr().out.splitlines()
    assert row.split()[1:3] == [kind.__name__, "no"] and reason in row


@pytest.mark.parametrize("name", LAYERS)
def test_a_lookalike_is_left_alone_with_its_reason(name, capsys):
    make, reason = LAYERS[name]
    assert_left_alone(make().eval(), reason, capsys)
    assert not LOG


def test_a_softmax_over_time_is_left_alone(capsys):
    class OverTime(Dense):
        def normalise(self, e, adj):
            batch, time, nodes, _ = e.shape
            return e.masked_fill(adj <= 0, -1e9).softmax(1).view(batch, time, nodes, nodes)

    assert_left_alone(OverTime(), "no attention vector", capsys)


def test_examples_show_that_a_softmax_fit_for_one_graph_gets_a_batch(capsys):
    layer = variant("Axis", normalise=lambda self, e, adj: e.masked_fill(adj <= 0, -1e9).softmax(1))()
    assert_left_alone(layer, "is called with ([2, 9, 5], [9, 9])", capsys, (features(2), graph()))


def test_a_counter_in_a_buffer_is_a_side_effect(capsys):
    layer = after(lambda self, a: self.steps.add_(1))()
    layer.register_buffer("steps", torch.tensor(0))
    assert_left_alone(layer, "stores steps", capsys)
    assert layer.steps == 0


def test_a_factor_that_is_1_for_now_is_not_overlooked(capsys):
    layer = mixing(lambda self, a, wh: a @ wh * self.gain)()
    layer.gain = nn.Parameter(torch.ones(4))
    assert_left_alone(layer, "not a weighted sum", capsys)
    del layer.gain
    layer.register_buffer("gain", torch.ones(4))
    assert_left_alone(layer, "neither an input nor a weight", capsys)


def test_a_hook_inside_the_layer_keeps_it(capsys):
    layer = Flat()
    layer.act.register_forward_hook(lambda *_: None)
    assert_left_alone(layer, "hook on act", capsys)
