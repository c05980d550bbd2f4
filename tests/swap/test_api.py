"""What stays as it was around a swap, and which calls go back to the layer's own code."""

import copy
import functools
import inspect
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastgat
from tests.swap import layers
from tests.swap.helpers import assert_same, features, fused_calls, graph

ROOT = Path(__file__).parents[2]


@functools.cache
def _proved(kind):
    plain = kind().double().eval()
    return plain, fastgat.accelerate(copy.deepcopy(plain))


def pair(kind=layers.Model):
    return copy.deepcopy(_proved(kind))


def test_parameters_buffers_hooks_and_random_state_are_untouched(capsys):
    model, seen = layers.Model(), []
    model.last.register_forward_hook(lambda *_: seen.append("last"))
    x, adj = features().float(), graph()
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), random.getstate()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert fastgat.accelerate(model, (x, adj)) is model
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(p.grad is None for p in parameters) and model.training and not seen
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with fused_calls() as calls:
        model(x, adj)
    assert calls.call_count == 3 and seen == ["last"]
    assert [line.split()[:3] for line in capsys.readouterr().out.splitlines()] == [
        ["layer", "class", "swapped"],
        *([name, "Flat", "yes"] for name in ("head_0", "head_1", "last")),
    ]


def test_twice_is_harmless_and_restore_undoes_it():
    plain, fast = pair(layers.Flat)
    kind = type(fast)
    assert isinstance(fast, layers.Flat) and inspect.signature(fast.forward) == inspect.signature(
        plain.forward
    )
    assert type(fastgat.accelerate(fast)) is kind
    assert_same(plain, fast, features(), graph())
    assert type(fastgat.restore(fast)) is layers.Flat and vars(fast).keys() == vars(plain).keys()


def test_restore_reaches_heads_in_a_plain_list():
    plain, fast = pair()
    for model in (plain, fast):
        del model.head_0
    assert_same(plain, fastgat.restore(fast), features(), graph(), fused=0)


def test_a_pickle_is_still_fused_in_a_fresh_process(tmp_path):
    plain, fast = pair()
    x, adj = features(), graph()
    assert_same(plain, pickle.loads(pickle.dumps(fast)), x, adj, fused=3)
    torch.save((plain, fast, x, adj), tmp_path / "model.pt")
    code = "import sys, torch; saved = torch.load(sys.argv[1], weights_only=False)\n"
    code += "from tests.swap.helpers import assert_same; assert_same(*saved, fused=3)"
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True, env=environment)


def test_ddp_trains_the_swapped_model():
    plain, fast = pair()
    x, adj = features(), graph()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(fast)
        with fused_calls() as calls:
            for model in (plain, wrapped) * 2:
                model(x, adj).square().sum().backward()
    finally:
        dist.destroy_process_group()
    assert calls.call_count == 6
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (fast, plain)))


def test_compiled_code_is_one_graph_and_sees_a_changed_setting():
    plain, fast = pair(layers.Flat)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    x, adj = features(), graph(empty=True)
    torch.testing.assert_close(compiled(x, adj), plain(x, adj))
    plain.act.negative_slope = fast.act.negative_slope = 0.7
    with torch._dynamo.config.patch(error_on_recompile=False):
        torch.testing.assert_close(compiled(x, adj), plain(x, adj))


def test_autocast_is_fused_with_the_originals_type():
    plain, fast = (model.float() for model in pair(layers.Flat))
    x, adj = features().float(), graph()
    with torch.autocast("cpu"), fused_calls() as calls:
        torch.testing.assert_close(fast(x, adj), plain(x, adj), rtol=0.05, atol=0.05)
    assert calls.call_count == 1


def widen(layer):
    layer.W, layer.a = (
        nn.Parameter(torch.linspace(-1, 1, n * m).view(n, m).double()) for n, m in ((5, 6), (12, 1))
    )
    layer.fout = 6


CHANGES = {
    "slope": lambda layer: setattr(layer.act, "negative_slope", 0.7),
    "rate": lambda layer: setattr(layer, "rate", 0.0),
    "concat": lambda layer: setattr(layer, "concat", False),
    "submodule": lambda layer: setattr(layer, "act", nn.Tanh().eval()),
    "submodule's mode": lambda layer: layer.act.train(),
    "submodule's hook": lambda layer: layer.act.register_forward_hook(lambda _, __, out: -out),
    "method": lambda layer: setattr(layer, "mix", lambda attention, wh: attention.mT @ wh),
    "shape": widen,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_layer_runs_its_own_code(name):
    plain, fast = pair(layers.Written)
    for layer in (plain, fast):
        CHANGES[name](layer)
    assert_same(plain, fast, features(), graph(), fused=0)


def test_accelerating_again_proves_the_new_settings():
    plain, fast = pair(layers.Flat)
    plain.act.negative_slope = fast.act.negative_slope = 0.7
    assert_same(plain, fastgat.accelerate(fast), features(), graph())


def test_changed_globals_and_methods_run_the_original(monkeypatch):
    with monkeypatch.context() as patch:
        models = pair(layers.Split)
        patch.setattr(layers.CONFIG, "slope", 0.9)
        assert_same(*models, features(), graph(), fused=0)
    models = pair(layers.Flat)
    monkeypatch.setattr(layers.Dense, "mix", lambda self, attention, wh: attention.mT @ wh)
    assert_same(*models, features(), graph(), fused=0)


def test_a_global_that_shares_its_name_with_a_tensor_method_is_no_setting(monkeypatch):
    monkeypatch.setattr(layers, "softmax", 0, raising=False)
    models = pair(layers.Flat)
    monkeypatch.setattr(layers, "softmax", 1)
    assert_same(*models, features(), graph())


def test_calls_outside_the_proof_run_the_original():
    plain, fast = pair(layers.Split)
    assert_same(plain, fast, features(), adj=graph(), return_attention=False)
    assert_same(plain, fast, features(), fused=0)
    assert_same(plain, fast, features(), graph()[:1], fused=0)
    assert_same(plain, fast, features(nodes=1), graph(nodes=1), fused=0)
    assert len(fast(features(), graph(), True)) == 2
    with pytest.raises(TypeError, match="multiple values"):
        fast(features(), graph(), adj=graph())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(features(width=6), graph())


class LargestFloat(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.is_floating_point() and not (out.is_meta or out._is_view()):
            self.size = max(self.size, out.numel())
        return out


def test_no_square_tensor_is_made_by_the_proof_or_the_step():
    nodes = 10_242
    adj, ids = torch.zeros(nodes, nodes, dtype=torch.bool), torch.arange(nodes)
    adj[ids, ids.roll(1)] = adj[ids, ids.roll(-1)] = True
    model, x = layers.Model(layers.Pairs), torch.randn(nodes, 5)
    with LargestFloat() as largest:
        fastgat.accelerate(model, (x, adj))(x, adj).sum().backward()
    assert 0 < largest.size < 100 * nodes


def test_a_model_without_attention_warns_and_bad_arguments_raise():
    with pytest.warns(UserWarning, match="swapped no layer of Linear"):
        fastgat.accelerate(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="example_inputs must be a tuple"):
        fastgat.accelerate(layers.Flat(), features())
    for function in (fastgat.accelerate, fastgat.restore):
        with pytest.raises(TypeError, match="model must be"):
            function(layers.Flat)
