"""What holds for each drop-in beyond GAT."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import fastgat
from tests.compat.pyg.helpers import make, ours, stock
from tests.compat.pyg.layers import LAYERS, build, combinations, every_layer, inputs_of
from tests.compat.twins import arguments, assert_same_call, assert_same_results
from tests.probes import kernel_calls

pytestmark = pytest.mark.usefixtures("drop_ins_fused_when_small")
WITH_DROPOUT = ["TransformerConv", "HANConv", "RGATConv"]
PASSING_MESSAGES = [name for name in LAYERS if name != "AttentionalAggregation"]


@every_layer
def test_signatures_are_the_stock_layers(name):
    plain, fast = build(name)
    assert arguments(fast) == arguments(plain)
    assert isinstance(fast, type(plain)) and repr(fast) == repr(plain)


@every_layer
@pytest.mark.parametrize("training", [True, False])
def test_every_combination_of_options(name, training):
    for options in combinations(name):
        # In eval mode, dropout must do nothing.
        rate = {"dropout": 0.5} if name in WITH_DROPOUT and not training else {}
        layers = [layer.train(training) for layer in build(name, **options, **rate)]
        assert_same_call(*layers, *inputs_of(name, layers[0]))


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_dropout_acts_on_the_attention_in_training(name):
    layers = build(name, dropout=1.0)
    inputs = inputs_of(name, layers[0])
    assert_same_call(*layers, *inputs)
    layers[1].dropout = 0.5
    assert not torch.equal(*(tree_leaves(layers[1](*inputs))[0] for _ in range(2)))


@every_layer
@pytest.mark.quick_on_oldest(where=lambda name: name == "TransformerConv")
def test_compiled_layers_are_fused_and_take_other_sizes(name):
    plain, fast = build(name)
    torch.compiler.reset()
    calls = []

    def backend(module, examples):
        calls.extend(str(node.target) for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(module, examples)

    # PyG's `Aggregation.__call__` has a handler that torch.compile does not follow in every version.
    compiled = torch.compile(fast, backend=backend, fullgraph=name in PASSING_MESSAGES, dynamic=True)
    for nodes in (9, 13):
        inputs = inputs_of(name, plain, nodes)
        assert_same_results(plain, fast, plain(*inputs), compiled(*inputs), inputs)
    assert {"fastgat.attention", "fastgat.layer"} & set(calls)


@every_layer
def test_accelerate_swaps_nested_layers_and_copies_keep_them(name, capsys):
    plain = build(name)[0]
    model = fastgat.accelerate(torch.nn.ModuleDict({"inner": torch.nn.ModuleList([copy.deepcopy(plain)])}))
    assert f"{name}  " in capsys.readouterr().out
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin["inner"][0]) is getattr(ours, name)
        assert_same_call(plain, twin["inner"][0], *inputs_of(name, plain))
        assert type(fastgat.restore(copy.deepcopy(twin))["inner"][0]) is getattr(stock, name)


@pytest.mark.parametrize("name", PASSING_MESSAGES)
def test_a_hook_on_the_messages_runs_the_stock_code(name):
    layers = build(name)
    for layer in layers:
        layer.register_message_forward_hook(lambda module, inputs, message: message * 2)
    assert_same_call(*layers, *inputs_of(name, layers[0]), fused=False)


@every_layer
def test_a_patched_softmax_is_called(name, monkeypatch):
    layers = build(name)
    home = "torch_geometric.nn.aggr.basic" if name == "GENConv" else type(layers[0]).__module__
    monkeypatch.setattr(f"{home}.softmax", lambda scores, *_: scores.sigmoid())
    assert_same_call(*layers, *inputs_of(name, layers[0]), fused=False)


@every_layer
def test_hooks_on_submodules_count(name):
    layers = build(name)
    for layer in layers:
        for module in layer.modules():
            if isinstance(module, (torch.nn.Linear, stock.Linear, stock.HeteroLinear)):
                module.register_forward_hook(lambda module, inputs, out: out.tanh())
    assert_same_call(*layers, *inputs_of(name, layers[0]))


@every_layer
def test_autocast_gives_the_stock_layers_dtype(name):
    layers = [layer.float() for layer in build(name)]
    inputs = tree_map_only(
        torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, inputs_of(name, layers[0])
    )
    with torch.autocast("cpu", torch.bfloat16), kernel_calls() as calls:
        expected, found = (layer(*inputs) for layer in layers)
    assert calls.sums
    assert_close(found, expected, atol=0.15, rtol=0.1)


@pytest.mark.parametrize("name", PASSING_MESSAGES)
def test_no_edges(name):
    layers = build(name)

    def emptied(t):
        is_index = t.dim() == 2 and not t.is_floating_point()
        return t[:, :0] if is_index else t[:0].detach() if len(t) == 30 else t

    inputs = tree_map_only(torch.Tensor, emptied, inputs_of(name, layers[0]))
    assert_close(layers[1](*inputs), layers[0](*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.jit.script compiles PyG's own")
@pytest.mark.parametrize(
    ("name", "arguments"), [("TransformerConv", (5, 4)), ("GENConv", (5, 5)), ("AGNNConv", ())]
)
def test_what_scripts_as_a_stock_layer_scripts_as_a_drop_in(name, arguments):
    class Typed(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
            return self.layer(x, edge_index)

    plain, fast = map(Typed, make(name, *arguments))
    inputs = torch.randn(9, 5).double(), torch.randint(9, (2, 30))
    assert_close(torch.jit.script(fast)(*inputs), plain(*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.jit.script compiles PyG's own")
def test_attention_pooling_scripts():
    (plain, fast), x, index = (
        build("AttentionalAggregation"),
        torch.randn(9, 5).double(),
        torch.arange(9) // 4,
    )
    assert_close(torch.jit.script(fast)(x, index, dim_size=3), plain(x, index))


def test_the_benchmark_compares_and_times_every_layer(dgl, capsys):
    main = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/drop_ins.py"))["main"]
    main.__globals__["SMALL"] = (40,)
    main(["--small", "--dims", "2", "--budget", "0.001"])
    assert capsys.readouterr().out.count("geometric mean") == len(main.__globals__["LAYERS"])
