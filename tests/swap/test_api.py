"""What stays as it was around `accelerate`, and what it reports."""

import copy
import gc
import inspect
import os
import pickle
import random
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastgat
from fastgat.swap import capture
from tests.probes import LargestFloat
from tests.swap import layers
from tests.swap.helpers import assert_same, features, fused_calls, graph, largest_saved, pair, results

ROOT = Path(__file__).parents[2]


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
    model(x, adj)
    assert fused_calls(model) == 3 and seen == ["last"]
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split() == ["layer", "class", "note"] and all("found on the example" in row for row in rows)
    assert [row.split()[:2] for row in rows] == [[name, "Flat"] for name in ("head_0", "head_1", "last")]
    fastgat.accelerate(model, verbose=False)
    assert not capsys.readouterr().out


def test_the_class_stays_and_twice_is_harmless_and_restore_undoes_it():
    plain, fast = pair(layers.Flat)
    assert type(fastgat.accelerate(fast)) is layers.Flat
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    assert_same(plain, fast, features(), graph())
    assert vars(fastgat.restore(fast)).keys() == vars(plain).keys()
    assert_same(plain, fast, features(), graph(), fused=0)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, nn.Module._replicate_for_data_parallel])
def test_a_copy_is_fused_and_uses_its_own_settings(duplicate):
    plain, fast = pair(layers.Flat)
    twin = duplicate(fast) if duplicate.__name__.endswith("copy") else fast._replicate_for_data_parallel()
    vars(twin).update({} if twin._parameters else fast._parameters)
    plain.concat = twin.concat = False
    before, (x, adj) = fused_calls(twin), (features(), graph())
    torch.testing.assert_close(twin(x, adj), plain(x, adj))
    torch.testing.assert_close(twin.forward(x, adj), plain(x, adj))
    assert fused_calls(twin) == before + 2 and fast.concat


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_a_forward_that_is_wrapped_on_the_instance_is_fused_and_survives_restore(wrapped_first):
    def wrap(layer):
        inner = layer.forward
        layer.forward = lambda *args: 2 * inner(*args)

    plain = layers.Flat().double().eval()
    fast = copy.deepcopy(plain)
    steps = [wrap, lambda layer: fastgat.accelerate(layer, verbose=False)]
    for step in steps if wrapped_first else steps[::-1]:
        step(fast)
    wrap(plain)
    assert_same(plain, fast, features(), graph())
    for layer in (plain, fast):
        layer.act.negative_slope = 0.7
    assert_same(plain, fast, features(), graph())
    for layer in (plain, fast):
        layer.act = nn.Tanh()
    assert_same(plain, fast, features(), graph())
    assert_same(plain, fastgat.restore(fast), features(), graph(), fused=0)


def test_restore_reaches_heads_in_a_plain_list():
    plain, fast = pair(layers.Model)
    for model in (plain, fast):
        del model.head_0
    assert_same(plain, fastgat.restore(fast), features(), graph(), fused=0)


def test_a_pickle_is_still_fused_in_a_fresh_process(tmp_path):
    plain, fast = pair(layers.Model)
    x, adj = features(), graph()
    assert_same(plain, pickle.loads(pickle.dumps(fast)), x, adj, fused=3)
    torch.save((plain, fast, x, adj), tmp_path / "model.pt")
    code = "import sys, torch; saved = torch.load(sys.argv[1], weights_only=False)\n"
    code += "from fastgat.swap import gain; gain.LEAST_ELEMENTS['pairs'] = 500\n"
    code += "from tests.swap.helpers import assert_same; assert_same(*saved, fused=3)"
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True, env=environment)


def test_ddp_trains_the_swapped_model():
    plain, fast = pair(layers.Model)
    x, adj = features(), graph()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(fast)
        for model in (plain, wrapped) * 2:
            model(x, adj).square().sum().backward()
    finally:
        dist.destroy_process_group()
    assert fused_calls(fast) == 6
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (fast, plain)))


def test_compiled_code_is_one_graph_and_sees_a_changed_setting():
    plain, fast = pair(layers.Flat)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    x, adj = features(), graph(empty=True)
    torch.testing.assert_close(compiled(x, adj), plain(x, adj))
    plain.act.negative_slope = fast.act.negative_slope = 0.7
    with torch._dynamo.config.patch(error_on_recompile=False):
        torch.testing.assert_close(compiled(x, adj), plain(x, adj))


def test_compiled_code_that_may_break_its_graph_is_fused():
    plain, fast = pair(layers.Model)
    torch.compiler.reset()
    compiled, x, adj = torch.compile(fast, backend="aot_eager"), features(), graph(empty=True)
    for _ in range(2):
        torch.testing.assert_close(results(compiled, x, adj), results(plain, x, adj))
    assert fused_calls(fast) == 6


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_gives_the_originals_result(strict):
    plain, fast = pair(layers.Linears)
    inputs = graph(empty=True), features().detach()
    program = torch.export.export(fast, inputs, strict=strict).module()
    torch.testing.assert_close(program(*inputs), plain(*inputs), equal_nan=True)


def test_the_compiler_backend_fuses_a_whole_graph():
    plain, x, adj = layers.Flat().double().eval(), features(nodes=200), graph(nodes=200, density=0.02)
    compiled = torch.compile(plain, backend="fastgat", fullgraph=True)
    torch.testing.assert_close(results(compiled, x, adj), results(plain, x, adj))
    assert largest_saved(compiled, x, adj) < 200 * 200 / 4


def test_autocast_is_fused_with_the_originals_type():
    plain, fast = (model.float() for model in pair(layers.Flat))
    x, adj = features().float(), graph()
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(x, adj), plain(x, adj), rtol=0.05, atol=0.05)
    assert fused_calls(fast) == 1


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
    "method": lambda layer: setattr(layer, "mix", lambda attention, wh: 2 * attention @ wh),
    "shape": widen,
    "submodule's forward": lambda layer: setattr(layer.act, "forward", torch.tanh),
    "parametrization": lambda layer: nn.utils.parametrizations.weight_norm(layer, "W"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_layer_is_still_fused(name):
    plain, fast = pair(layers.Written)
    assert_same(plain, fast, features(), graph())
    for layer in (plain, fast):
        CHANGES[name](layer)
    assert_same(plain, fast, features(), graph())


def test_a_patched_class_a_hook_for_all_modules_and_a_cast_are_seen(monkeypatch):
    models, x, adj = pair(layers.Written), features(), graph()
    assert_same(*models, x, adj)
    monkeypatch.setattr(layers.Dense, "mix", lambda self, attention, wh: 2 * attention @ wh)
    assert_same(*models, x, adj)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 1.5):
        assert_same(*models, x, adj, fused=None)
    torch.testing.assert_close(*[model.float()(x.float(), adj) for model in models])


def test_a_bias_that_is_unfrozen_gets_its_gradient():
    def score(self, wh):
        return layers.Dense.score(self, wh) + self.bias.detach() + self.bias

    models, x, adj = pair(layers.variant("Biased", layers.Flat, score=score)), features(), graph()
    for model in models:
        model.bias = nn.Parameter(adj.cos(), requires_grad=False)
        model(x, adj)
        model.bias.requires_grad_()
    assert_same(*models, x, adj)


def test_other_arguments_and_wrong_ones_behave_as_in_the_original():
    plain, fast = pair(layers.Split)
    assert_same(plain, fast, features(), adj=graph(), return_attention=True)
    assert_same(plain, fast, features())
    assert_same(plain, fast, features(), graph()[:1])
    assert_same(plain, fast, features(nodes=1), graph(nodes=1), fused=0)
    with pytest.raises(TypeError, match="multiple values"):
        fast(features(), graph(), adj=graph())
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(features(), graph(nodes=30))


def test_the_report_counts_calls_and_names_the_line_in_the_way():
    def mix(self, attention, wh):
        return (attention.cumsum(-1) if self.is_summed else attention) @ wh

    model = nn.ModuleDict(
        {"gat": layers.variant("Summing", layers.Flat, mix=mix, is_summed=False)().double()}
    )
    layer = fastgat.accelerate(model, verbose=False)["gat"]
    assert fastgat.fusion_report(model) == [("gat", 0, 0, "no call was seen")]
    (
        layer(features(nodes=4), graph(nodes=4)),
        layer(features(nodes=3), graph(nodes=3)),
        layer(features(), graph()),
    )
    assert fastgat.fusion_report(model) == [("gat", 1, 2, "too small to gain")]
    layer.is_summed = True
    layer(features(), graph())
    (row,) = report = fastgat.fusion_report(model)
    assert (row.name, row.fused_calls, row.unfused_calls) == ("gat", 1, 3)
    assert row.reason == f"`cumsum` needs the whole tensor, at {__file__}:{mix.__code__.co_firstlineno + 1}"
    assert str(report).splitlines()[1].split()[:3] == ["gat", "1", "3"]

    fastgat.accelerate(model, verbose=False, strict=True)
    layer(features(nodes=4), graph(nodes=4))
    with pytest.raises(RuntimeError, match="`cumsum` needs the whole tensor"):
        layer(features(), graph())


@pytest.fixture
def captures(monkeypatch):
    made, original = [], capture.capture
    monkeypatch.setattr(capture, "capture", lambda *args: made.append(None) or original(*args))
    return made


def test_new_sizes_a_counter_and_another_instance_capture_nothing_more(captures, real_limits):
    def forward(self, h, adj):
        self.calls += 1
        return layers.Flat.forward(self, h, adj)

    kind = layers.variant("Counting", layers.Flat, forward=forward)
    for layer in (kind().double(), kind().double()):
        layer.calls = 0
        fastgat.accelerate(layer, verbose=False)
        for nodes in (5, 32, 8, 400, 411, 32):
            layer(features(nodes=nodes), graph(nodes=nodes))
        assert layer.calls == 6 and fastgat.fusion_report(layer) == [("(model)", 2, 4, "too small to gain")]
    assert len(captures) == 1


def test_many_widths_of_one_class_are_all_fused_and_leave_the_users_compiler_alone():
    settings = torch._dynamo.config.get_config_copy()
    for width in range(2, 12):
        assert_same(*pair(lambda width=width: layers.Flat(5, width)), features(), graph())
    assert torch._dynamo.config.get_config_copy() == settings


@pytest.mark.skipif(torch.__version__ < "2.8", reason="it takes a module's float for a constant")
def test_an_annealed_float_is_not_captured_for_each_value(captures):
    def score(self, wh):
        return layers.Dense.score(self, wh) / self.temperature

    models = pair(layers.variant("Annealed", layers.Flat, score=score))
    for step in range(8):
        for model in models:
            model.temperature, model.act.negative_slope = 0.9**step, 0.1 + step / 100
        assert_same(*models, features(), graph())
    assert len(captures) == 3


def test_a_layer_that_logs_each_call_runs_as_written_and_holds_only_its_log(captures):
    def mix(self, attention, wh):
        self.log.append(attention.detach().mean())
        return attention @ wh

    plain, fast = models = pair(layers.variant("Logging", layers.Flat, mix=mix))
    plain.log, fast.log = [], []
    for _ in range(6):
        assert_same(*models, features(), graph(), fused=None)
    torch.testing.assert_close(fast.log, plain.log)
    assert len(captures) <= 2 and all(entry.untyped_storage().nbytes() == 8 for entry in fast.log)


def test_nothing_of_a_call_outlives_it():
    layer, x, adj = pair(layers.Flat)[1], features(), graph()
    out = layer(x, adj)
    references = [weakref.ref(thing) for thing in (x, adj, out, layer)]
    del x, adj, out, layer
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_the_reference_and_the_authors_code_under_vmap_do_not_count_as_fused():
    layer, x, adj = pair(layers.Flat)[1], features(), graph()
    torch.func.vmap(layer, (0, None))(x[None], adj)
    assert fused_calls(layer) == 0 and "torch.func" in fastgat.fusion_report(layer)[0].reason
    with fastgat.use_backend("reference"):
        layer(x, adj)
    assert fastgat.fusion_report(layer) == [("(model)", 0, 2, "it ran the reference")]


def test_a_models_own_dropout_of_large_features_keeps_no_mask(real_limits):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layers.Flat(700).double()

        def forward(self, x, adj=None):
            self.dropped = nn.functional.dropout(x, 0.6)
            return self.dropped if adj is None else self.layer(self.dropped, adj)

    model, x = fastgat.accelerate(Dropping(), verbose=False), features(nodes=200, width=700)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        model(x)
    assert max(saved) < x.numel() / 100 and 0.59 < (model.dropped == 0).double().mean() < 0.61
    torch.testing.assert_close(model.dropped, x / 0.4 * (model.dropped != 0))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its compiler is off under a dispatch mode")
def test_no_square_tensor_is_made_by_the_example_or_the_step(real_limits):
    nodes = 10_242
    adj, ids = torch.zeros(nodes, nodes, dtype=torch.bool), torch.arange(nodes)
    adj[ids, ids.roll(1)] = adj[ids, ids.roll(-1)] = True
    model, x = layers.Model(layers.Pairs), torch.randn(nodes, 5)
    with LargestFloat() as largest:
        fastgat.accelerate(model, (x, adj))(x, adj).sum().backward()
    assert 0 < largest.numel < 100 * nodes


def test_a_model_without_attention_warns_and_bad_arguments_raise():
    with pytest.warns(UserWarning, match="swapped no layer of Linear"):
        fastgat.accelerate(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="example_inputs must be a tuple"):
        fastgat.accelerate(layers.Flat(), features())
    for function in (fastgat.accelerate, fastgat.restore, fastgat.fusion_report):
        with pytest.raises(TypeError, match="model must be"):
            function(layers.Flat)


def test_a_layer_from_a_file_that_was_run_and_not_imported_is_found():
    names = runpy.run_path(layers.__file__)
    assert_same(*pair(names["Split"]), features(), graph())


@pytest.mark.parametrize("is_training", [False, True])
def test_a_call_without_gradients_is_fused_later_unless_it_draws_masks(is_training, real_limits):
    layer = fastgat.accelerate(layers.Flat(), verbose=False).double().train(is_training)
    x, adj = features(nodes=420), graph(nodes=420, density=0.02)
    with torch.no_grad():
        layer(x, adj)
    assert fused_calls(layer) == is_training
    layer(x, adj)
    assert fused_calls(layer) == 1 + is_training


def test_a_narrow_projection_of_wide_features_gives_the_same_gradients():
    plain, fast = pair(lambda: layers.Flat(fin=2000))
    assert_same(plain, fast, torch.randn(80, 2000, dtype=torch.float64) / 40, graph(nodes=80))
