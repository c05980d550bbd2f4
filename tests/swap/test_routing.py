"""The dropout and ELU of a model around PyG's layers go to our kernels, and nothing else changes."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastgat

pyg = pytest.importorskip("torch_geometric.nn")
NODES, FEATURES = 1100, 300
FUSED = [f"Fused{name}" for name in ("Aggregate", "Attention", "DropElements", "Elu", "Layer")]


class Net(nn.Module):
    def __init__(self, rate=0.5, drop=F.dropout, conv=pyg.GATConv):
        super().__init__()
        self.first, self.last = conv(FEATURES, 60, 4), conv(240, 5, 2, concat=False)
        self.rate, self.drop = rate, drop

    def forward(self, x, edges):
        self.dropped = self.drop(x, self.rate, self.training)
        return self.last(F.dropout(F.elu(self.first(self.dropped, edges)), self.rate, self.training), edges)


@pytest.fixture
def inputs():
    return torch.randn(NODES, FEATURES) * (torch.rand(NODES, FEATURES) < 0.05), torch.randint(
        NODES, (2, 4000)
    )


def fused_operations(run):
    with torch.profiler.profile() as profile:
        run()
    return sorted(event.name[5:] for event in profile.events() if event.name in FUSED)


def gradients(model, *inputs, seed=0):
    torch.manual_seed(seed)
    out = model(*inputs)
    return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))


@pytest.mark.parametrize(("conv", "projections"), [(pyg.GATConv, 1), (pyg.GATv2Conv, 2)])
def test_the_step_is_the_stock_models_under_the_same_masks(monkeypatch, inputs, conv, projections):
    expected = ["Aggregate"] * projections + ["DropElements", "DropElements", "Elu", "Layer", "Layer"]
    stock = Net(conv=conv)
    fast = fastgat.accelerate(copy.deepcopy(stock))
    assert fused_operations(lambda: fast(*inputs)) == expected
    ours = gradients(fast, *inputs)
    stock.drop = fastgat.feature_dropout
    monkeypatch.setattr(F, "dropout", lambda x, p, training: fastgat.feature_dropout(x, p, training))
    assert_close(ours, gradients(stock, *inputs))
    assert [row.name for row in fastgat.fusion_report(fast)] == ["first", "last"]


@pytest.mark.parametrize("inplace", [False, True])
def test_routed_dropout_has_torchs_distribution(inputs, inplace):
    model = fastgat.accelerate(Net(0.6, lambda x, p, training: F.dropout(x, p, training, inplace)))
    x = torch.ones(NODES, FEATURES)
    model(x, inputs[1])
    assert (model.dropped is x) == inplace
    assert model.dropped.unique().tolist() == [0, 2.5]
    for axis, spread in ((0, (1.5 / NODES) ** 0.5), (1, (1.5 / FEATURES) ** 0.5)):
        means = model.dropped.mean(axis)
        assert (means.mean().item(), means.std().item()) == pytest.approx((1, spread), abs=0.01)


def test_dropout_modules_in_stock_containers_are_routed_and_restored(inputs):
    model = fastgat.accelerate(pyg.models.GAT(FEATURES, 240, 2, heads=4, dropout=0.5, act="elu"))
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert {"DropElements", "Elu"} <= set(fused_operations(lambda twin=twin: twin(*inputs)))
    assert type(fastgat.restore(model).dropout) is nn.Dropout
    assert not fused_operations(lambda: model(*inputs))


def test_nothing_is_routed_outside_the_models_forward_even_after_an_error(inputs):
    model, x = fastgat.accelerate(Net()), torch.randn(NODES, FEATURES, requires_grad=True)
    model(*inputs)
    with pytest.raises(IndexError):
        model(inputs[0], inputs[1] + NODES)
    assert not torch.overrides.has_torch_function((x,))
    assert not fused_operations(lambda: F.elu(F.dropout(x)))


def test_a_transposed_input_keeps_its_strides(inputs):
    model, x = fastgat.accelerate(Net()), torch.randn(FEATURES, NODES).t()
    model(x, inputs[1])
    assert model.dropped.stride() == F.dropout(x).stride()


class Checkpointed(Net):
    """Its checkpoint holds a function's dropout, which is not routed, and a module's, which is."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.module = wrap, nn.Dropout(0.5)

    def forward(self, x, edges):
        hidden = self.wrap(lambda x: self.module(F.dropout(x, 0.5)), self.first(x, edges))
        self.hidden = hidden
        return self.last(F.dropout(hidden, 0.5), edges)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_model_repeats_the_masks_that_it_drew(inputs, reentrant):
    seen = []

    def wrap(function, x):
        x.register_hook(seen.append)
        return checkpoint(function, x, use_reentrant=reentrant)

    model = fastgat.accelerate(Checkpointed(wrap))
    model(*inputs)
    model.hidden.sum().backward()
    assert torch.equal(seen[0], 4.0 * (model.hidden != 0))


def test_a_checkpoint_around_the_model_changes_nothing(inputs):
    model = fastgat.accelerate(Net())
    expected = gradients(model, *inputs)
    torch.manual_seed(0)
    out = checkpoint(model, *inputs, use_reentrant=False)
    assert_close(
        (out, torch.autograd.grad(out.square().mean(), list(model.parameters()))), expected, rtol=0, atol=0
    )


def test_the_model_compiles_whole_and_so_does_a_part_of_it(inputs):
    model = fastgat.accelerate(Net(0.0))
    expected = model(*inputs)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(*inputs), expected)
    model.first.compile(fullgraph=True, backend="eager")
    assert_close(model(*inputs), expected)


def test_a_traced_model_still_follows_eval_mode():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.5)

        def forward(self, x):
            return F.elu(self.dropout(x))

    model = fastgat.accelerate(nn.ModuleList([Block(), pyg.GATConv(2, 2)]))
    x = torch.rand(100, 100)
    assert torch.equal(torch.fx.symbolic_trace(model[0]).eval()(x), x)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_in_a_watched_module_gets_torchs_dropout():
    class Ragged(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5).softmax(-1)

    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)])
    assert [part.shape for part in fastgat.accelerate(Ragged())(x).unbind()] == [(2, 3), (4, 3)]
