"""`GPSConv` against PyG's."""

import copy
import importlib
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastgat
from tests.compat.twins import arguments, assert_same_results
from tests.nn.helpers import EXACT, leaf, random_edges, randomised
from tests.probes import kernel_calls

pyg = pytest.importorskip("torch_geometric.nn")


@pytest.fixture(autouse=True)
def listed_when_small(monkeypatch):
    for name in ("MIN_WEIGHTS", "MIN_DROPPED_WEIGHTS"):
        monkeypatch.setattr(f"fastgat.compat.pyg.batched.{name}", 0)


def pair(conv=None, channels=8, heads=2, **options):
    stock = randomised(pyg.GPSConv(channels, conv, heads, **options))
    return stock, fastgat.accelerate(copy.deepcopy(stock), verbose=False)


def batch_of(*sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


def assert_same(stock, ours, x, batch, reason="", **kwargs):
    inputs = x, random_edges(len(x), len(x), 30), batch
    expected, result = stock(*inputs, **kwargs), ours(*inputs, **kwargs)
    row = fastgat.fusion_report(ours)[0]
    assert reason in row.reason and bool(row.unfused_calls) == bool(reason) != bool(row.fused_calls)
    assert_same_results(stock, ours, expected, result, (x, kwargs))
    assert_close(ours.state_dict(), stock.state_dict(), **EXACT)


# With heads of 64 channels, graphs of more than 8 nodes go to torch's attention.
@pytest.mark.parametrize(
    "sizes",
    [(3, 1, 7), (0, 4, 0, 0, 5), (40,), (20, 20), (17, 30, 29), (2, 100, 5, 14, 0, 98, 1, 15), None],
    ids=str,
)
def test_batches_of_any_sizes(sizes):
    stock, ours = pair(channels=128, norm="layer_norm")
    with torch.no_grad():
        for layer in (stock, ours):
            layer.attn.in_proj_weight /= 10
    assert_same(stock, ours, leaf(sum(sizes or [21]), 128), sizes and batch_of(*sizes))


def test_on_a_gpu_a_small_batch_is_padded_for_one_call(drop_ins_fused_when_small):
    sizes, (stock, ours) = (2, 150, 5, 14, 98, 40), pair()
    x, attend = leaf(sum(sizes), 8), torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attend) as padded:
        with kernel_calls() as calls:
            ours(x, None, batch_of(*sizes))
        assert (padded.call_count, calls.sums) == (1, 0)
    stock(x, None, batch_of(*sizes))  # the norms' running means
    assert_same(stock, ours, x, batch_of(*sizes))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"norm": None, "act": "gelu"}, {"norm": "graph_norm"}, {"attn_kwargs": {"bias": False}}]
)
def test_options_and_the_local_layer(options, is_training):
    stock, ours = pair(pyg.GATv2Conv(8, 4, 2, edge_dim=3), **options)
    assert arguments(ours) == arguments(stock)
    layers = stock.train(is_training), ours.train(is_training)
    assert_same(*layers, leaf(12, 8), batch_of(5, 3, 4), edge_attr=leaf(30, 3))
    assert [row.fused_calls for row in fastgat.fusion_report(ours)] == [1, 1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attn_type": "performer"}, "PerformerAttention"),
        ({"attn_kwargs": {"add_bias_kv": True}}, "add_bias_kv"),
        ({"attn_kwargs": {"add_zero_attn": True}}, "add_zero_attn"),
    ],
)
def test_other_attention_runs_the_stock_code(options, reason):
    assert_same(*pair(**options), leaf(9, 8), batch_of(5, 4), reason)


def test_an_unsorted_batch_gives_what_pyg_gives():
    assert_same(*pair(), leaf(4, 8), torch.tensor([1, 0, 1, 1]), "not sorted")


@pytest.mark.parametrize(("name", "reason"), [("attn", "a hook"), ("conv", ""), ("mlp", ""), ("norm2", "")])
def test_hooks_are_heeded(name, reason):
    def doubled(module, given, out):
        return (2 * out[0], out[1]) if isinstance(out, tuple) else 2 * out

    for layer in (layers := pair(pyg.GATConv(8, 8))):
        getattr(layer, name).register_forward_hook(doubled)
    assert_same(*layers, leaf(9, 8), batch_of(5, 4), reason)


def test_a_patch_of_the_padding_is_heeded_wherever_it_was_put(monkeypatch):
    original = importlib.import_module("torch_geometric.utils").to_dense_batch

    def reversed_channels(*given):
        rows, mask = original(*given)
        return rows.flip(-1), mask

    for home in ("torch_geometric.utils", pyg.GPSConv.__module__):
        monkeypatch.setattr(f"{home}.to_dense_batch", reversed_channels)
    assert_same(*pair(pyg.GATConv(8, 8)), leaf(9, 8), batch_of(5, 4), "a hook or a patch")


@pytest.mark.parametrize(("sizes", "channels"), [((3, 6), 8), ((9, 11), 128)], ids=["listed", "padded"])
def test_dropout_has_pygs_distribution(sizes, channels):
    torch.manual_seed(0)
    stock = pyg.GPSConv(channels, None, 2, dropout=0.02, norm=None, attn_kwargs={"dropout": 0.4}).double()
    ours, copies = fastgat.accelerate(copy.deepcopy(stock), verbose=False), 300
    x = (torch.randn(sum(sizes), channels, dtype=torch.float64) + 1).repeat(copies, 1)
    inputs = x, None, batch_of(*sizes * copies)
    with torch.no_grad():
        theirs, own = (layer(*inputs).view(copies, -1) for layer in (stock, ours))
        assert_close(ours.eval()(*inputs), stock.eval()(*inputs), **EXACT)
    assert ((own.mean(0) - theirs.mean(0)).abs() < 6 * (2 * theirs.var(0) / copies).sqrt()).all()
    assert own.var(0).sum() == pytest.approx(float(theirs.var(0).sum()), rel=0.06)


def test_nothing_is_padded_to_the_largest_graph():
    ours, batch = pair(attn_kwargs={"dropout": 0.5})[1], batch_of(60, *[2] * 100)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        ours(leaf(260, 8), None, batch)
    assert max(saved) < 101 * 60 * 8


def test_nan_stays_in_its_graph():
    x = torch.randn(50, 128, dtype=torch.float64)
    x[16] = torch.nan
    out = pair(channels=128, norm=None)[1](x, None, batch := batch_of(16, 17, 14, 3))
    assert torch.equal(out.isnan().any(1), batch == 1)


def test_bad_input_is_refused_as_by_pyg():
    (stock, ours), x, batch = pair(), leaf(9, 8), batch_of(5, 4)
    for call in [(x[:, :7], batch), (x, batch[1:]), (x, batch.double()), (x, batch - 1), (x.float(), batch)]:
        with pytest.raises((RuntimeError, AssertionError, IndexError, TypeError)) as refusal:
            stock(call[0], None, call[1])
        with pytest.raises(refusal.type):
            ours(call[0], None, call[1])


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = pyg.GPSConv(8, None, 2)

    def forward(self, x, batch):
        return pyg.global_mean_pool(self.layer(x, None, batch), batch)


def test_it_stays_fused_in_a_model_its_pickle_and_compiled_code():
    stock, inputs = Pooled().double(), (leaf(9, 8), batch_of(5, 4))
    ours = fastgat.accelerate(copy.deepcopy(stock), verbose=False)
    for model in (ours, pickle.loads(pickle.dumps(ours)), torch.compile(ours, backend="eager")):
        with kernel_calls() as calls:
            assert_close(model(*inputs), stock(*inputs), **EXACT)
        assert calls.sums == 1
    assert type(fastgat.restore(ours).layer) is pyg.GPSConv
