"""What is built on PyG's layers keeps working: containers, hooks, explainers, copies and compilers."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.compat.pyg.helpers import GATS, VERSION, both_layers, make, ours, stock, swapped, to_hetero
from tests.compat.twins import assert_same_call, assert_same_results
from tests.nn.helpers import EXACT, leaf, random_edges, randomised
from tests.probes import kernel_calls

pyg = pytest.importorskip("torch_geometric")
both_scores = pytest.mark.parametrize("v2", [False, True])


def inputs(nodes=9):
    return leaf(nodes, 5), random_edges(nodes, nodes, 3 * nodes + 1)


def models(v2=False, **options):
    model = randomised(stock.GAT(5, 6, 2, 3, heads=2, v2=v2, **options))
    return model, swapped(model)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@both_scores
def test_models_gat(v2):
    assert_same_call(*models(v2, edge_dim=2, jk="cat"), *inputs(), edge_attr=leaf(28, 2))


@both_layers
def test_sequential(name):
    built = [stock.Sequential("x, e", [(layer, "x, e -> x"), nn.ELU()]) for layer in make(name, 5, 4, 3)]
    assert_same_call(*built, *inputs())


def hetero_inputs():
    x = {"user": leaf(9, 5), "item": leaf(7, 5)}
    return x, {
        ("user", "buys", "item"): random_edges(9, 7, 20),
        ("item", "of", "user"): random_edges(7, 9, 20),
    }


@both_layers
def test_hetero_conv(name):
    x, edges = hetero_inputs()
    pairs = {kind: make(name, (5, 5), 4, 3, add_self_loops=False) for kind in edges}
    built = [stock.HeteroConv({kind: pair[i] for kind, pair in pairs.items()}) for i in (0, 1)]
    assert_same_call(*built, x, edges)


class Two(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first = kind((-1, -1), 4, 2, add_self_loops=False)
        self.second = kind((-1, -1), 3, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


@both_layers
def test_to_hetero_with_lazy_layers(name):
    if VERSION < (2, 7) and not hasattr(torch.fx._symbolic_trace, "Union"):
        pytest.skip("this PyG's to_hetero needs an older torch")
    x, edges = hetero_inputs()
    built, results = [], []
    for module in (stock, ours):
        torch.manual_seed(1)
        built.append(to_hetero(Two(getattr(module, name)), (list(x), list(edges))).double())
        with kernel_calls() as calls:
            results.append(built[-1](x, edges))
    assert calls.sums == 4
    assert_same_results(*built, *results, x)
    assert_same_call(built[0], swapped(built[0]), x, edges)


@pytest.mark.parametrize("wrap", [lambda e: e, lambda e: pyg.EdgeIndex(e, sparse_size=(9, 9))])
def test_trim_to_layer(wrap):
    edges = wrap(torch.tensor([[2, 3, 4, 4, 5, 6, 7, 8], [0, 0, 0, 1, 2, 3, 4, 4]]))
    hops = {"num_sampled_nodes_per_hop": [2, 3, 4], "num_sampled_edges_per_hop": [4, 4]}
    assert_same_call(*models(), leaf(9, 5), edges, **hops)


@both_scores
@pytest.mark.parametrize("algorithm", ["GNNExplainer", "AttentionExplainer"])
def test_explainers_find_the_same_edges(v2, algorithm):
    explain = pytest.importorskip("torch_geometric.explain")
    theirs, by_class = (model.float() for model in models(v2))
    built = copy.deepcopy(theirs)
    for i, conv in enumerate(theirs.convs):
        built.convs[i] = type(by_class.convs[i])(conv.in_channels, conv.out_channels, 2, conv.concat)
    built.load_state_dict(theirs.state_dict())
    x, edges, masks = torch.randn(9, 5), random_edges(9, 9, 30), []
    edges = edges[:, edges[0] != edges[1]]
    for model in (theirs, by_class, built):
        torch.manual_seed(1)
        explainer = explain.Explainer(
            model,
            explain.GNNExplainer(epochs=3) if algorithm == "GNNExplainer" else explain.AttentionExplainer(),
            explanation_type="model",
            edge_mask_type="object",
            model_config={"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"},
        )
        masks.append(explainer(x, edges, index=int(edges[1, 0])).edge_mask)
        with kernel_calls() as calls:
            model(x, edges)
        assert calls.sums == (0 if model is theirs else 2)
    assert masks[0].count_nonzero()
    assert_close(masks[1:], [masks[0]] * 2)


@both_layers
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate", "edge_update"])
@pytest.mark.parametrize("when", ["forward", "forward_pre"])
def test_hooks_on_message_passing_run_until_removed(name, step, when):
    layers, called = make(name, 5, 4, 3), []

    def hook(module, arguments, out=None):
        called.append(module)
        return None if out is None else 2 * out

    handles = [getattr(layer, f"register_{step}_{when}_hook")(hook) for layer in layers]
    assert_same_call(*layers, *inputs(), fused=False)
    assert called == list(layers)
    for handle in handles:
        handle.remove()
    assert_same_call(*layers, *inputs())


@both_layers
@pytest.mark.parametrize("options", [{"flow": "target_to_source"}, {"aggr": "mean"}, {"aggr": "max"}])
def test_other_message_passing_runs_the_stock_code(name, options):
    assert_same_call(*make(name, 5, 4, 3, **options), *inputs(), fused=False)


@both_layers
def test_decomposed_layers_have_nothing_to_save(name):
    theirs, mine = make(name, 5, 4, 3)
    mine.decomposed_layers = 2
    assert_same_call(theirs, mine, *inputs())


@both_layers
def test_a_method_replaced_on_the_instance_is_called(name):
    layers = make(name, 5, 4, 3)
    for layer in layers:
        layer.message = lambda x_j, alpha: x_j * alpha.unsqueeze(-1) ** 2
    assert_same_call(*layers, *inputs(), fused=False)


class Renamed(ours.GATConv):
    pass


class Differences(ours.GATConv):
    def message(self, x_j: torch.Tensor, x_i: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
        return alpha.unsqueeze(-1) * (x_j - x_i)


@pytest.mark.skipif(pyg.__version__ == "2.5.0", reason="it cannot build subclasses of its own layers")
def test_subclasses_are_fused_unless_they_change_the_messages():
    theirs, (x, edges) = make("GATConv", 5, 4, 3)[0], inputs()
    renamed, differences = Renamed(5, 4, 3).double(), Differences(5, 4, 3).double()
    for layer in (renamed, differences):
        layer.load_state_dict(theirs.state_dict())
    assert_same_call(theirs, renamed, x, edges)
    assert_close(differences(x, edges), theirs(x, edges) - theirs.lin(x), **EXACT)
    set_masks = pytest.importorskip("torch_geometric.explain.algorithm.utils").set_masks
    mask = torch.randn(edges.shape[1], dtype=torch.float64)
    for layer in (theirs, renamed):
        set_masks(layer, mask, edges)
    assert_same_call(theirs, renamed, x, edges)


@both_layers
@pytest.mark.parametrize("change", ["hook", "wrap", "parametrize"])
def test_changed_projections_are_called(name, change):
    layers = make(name, 5, 4, 3, edge_dim=2)
    for layer in layers:
        for key, child in list(layer.named_children()):
            if key.startswith("lin") and change == "hook":
                child.register_forward_hook(lambda module, args, out: out.tanh())
            elif key.startswith("lin") and change == "wrap":
                setattr(layer, key, nn.Sequential(child, nn.Tanh()))
            elif key.startswith("lin"):
                nn.utils.parametrize.register_parametrization(child, "weight", nn.Tanh())
    x, edges = inputs()
    assert_same_call(*layers, x, edges, leaf(28, 2))
    assert_same_call(*layers, (x, leaf(9, 5)), edges, leaf(28, 2))


@both_layers
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_stay_fused_and_can_be_swapped_back(name, clone):
    theirs, mine = make(name, 5, 4, 3)
    mine(*inputs())
    mine = clone(mine)
    assert_same_call(theirs, mine, *inputs())
    mine.__class__ = type(theirs)
    assert_same_call(theirs, mine, *inputs(), fused=False)
    assert b"fastgat" not in pickle.dumps(mine)


@pytest.mark.skipif(VERSION < (2, 6), reason="PyG 2.5 generates no code when it unpickles a layer")
def test_the_stock_code_works_where_no_stock_layer_was_ever_built():
    # PyG generates code when it first builds or unpickles a class, so only a new process shows this.
    script = """
import pickle, sys, torch, tests.without_torchscript
from fastgat.compat.pyg import GATv2Conv
layer, x, edges = pickle.load(sys.stdin.buffer), torch.ones(3, 5), torch.tensor([[1, 2], [0, 4]])
assert layer((x, None), edges, size=(3, 5)).shape == (5, 4)
assert GATv2Conv(5, 4, aggr="max")((x, torch.ones(5, 5)), edges).shape == (5, 4)
"""
    layer = pickle.dumps(ours.GATConv(5, 4, aggr="max"))
    subprocess.run([sys.executable, "-c", script], input=layer, cwd=Path(__file__).parents[3], check=True)


@both_layers
def test_function_transforms(name):
    (x, edges), tangent = inputs(), leaf(9, 5)

    def transforms(layer):
        call = lambda x: layer(x, edges)  # noqa: E731
        grad = torch.func.grad(lambda x: call(x).square().sum())
        return torch.func.jvp(call, (x,), (tangent,)), torch.vmap(grad)(torch.stack([x, tangent]))

    theirs, mine = make(name, 5, 4, 3)
    assert_close(transforms(mine), transforms(theirs), **EXACT)


@both_scores
@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_model_compiles_once_into_one_graph_for_every_size(v2):
    theirs, mine = models(v2, edge_dim=4)
    compiled = torch.compile(mine, fullgraph=True, dynamic=True, backend="eager")
    for nodes in (9, 14, 23):
        (x, edges), attr = inputs(nodes), leaf(3 * nodes + 1, 4)
        results = [model(x, edges, edge_attr=attr) for model in (theirs, compiled)]
        assert_same_results(theirs, mine, *results, (x, attr))


@both_layers
@pytest.mark.quick_on_oldest
def test_compiled_layers_call_the_fused_operator_and_return_attention(name):
    (theirs, mine), (x, edges), graphs = make(name, 5, 4, 3), inputs(), []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(mine, fullgraph=True, backend=backend)
    results = [layer(x, edges, return_attention_weights=True) for layer in (theirs, compiled)]
    assert_same_results(theirs, mine, *results, x)
    assert "fastgat.attention" in graphs[0].code


class Typed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.layer(x, edge_index)


@both_layers
def test_torchscript_works_where_it_does_for_the_stock_layer(name):
    theirs, mine = map(Typed, make(name, 5, 4, 3))
    if VERSION >= (2, 8):
        with pytest.raises(RuntimeError, match="Could not cast"):
            torch.jit.script(theirs)
        with pytest.raises(RuntimeError, match=f"cannot compile fastgat's {name}, .*use torch.compile"):
            torch.jit.script(mine)
    else:
        with pytest.warns(UserWarning, match=f"compiles PyG's own {name}"):
            scripted = torch.jit.script(mine)
        assert_same_call(theirs, scripted, *inputs(), fused=False)


@both_layers
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_is_fused_and_takes_other_sizes(name):
    theirs, mine = make(name, 5, 4, 3, edge_dim=2)
    traced = torch.jit.trace(mine, (*inputs(), leaf(28, 2)))
    assert "fastgat::attention" in str(traced.inlined_graph)
    for nodes in (1, 6, 40):
        call = (*inputs(nodes), leaf(3 * nodes + 1, 2))
        assert_same_results(theirs, mine, theirs(*call), traced(*call), call)


@both_layers
def test_torch_export_takes_other_edges(name):
    theirs, mine = make(name, 5, 4, 3)
    exported, call = torch.export.export(mine, inputs()).module(), inputs()
    assert_close(exported(*call), theirs(*call), **EXACT)


@pytest.mark.parametrize("name", GATS)
def test_onnx_export_uses_standard_operators(name):
    if VERSION < (2, 6) and name != "DenseGATConv":
        pytest.skip("PyG 2.5's own layers cannot be exported")
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    theirs, mine = (layer.float().eval() for layer in make(name, 5, 4, 3))
    graph = torch.rand(1, 9, 9).round() if name == "DenseGATConv" else random_edges(9, 9, 30)
    x, file = torch.randn(9, 5), io.BytesIO()
    model = stock.Sequential("x, graph", [(mine, "x, graph -> x")])
    torch.onnx.export(model, (x, graph), file, input_names=["x", "graph"], opset_version=18, dynamo=False)
    (result,) = evaluator(file.getvalue()).run(None, {"x": x.numpy(), "graph": graph.numpy()})
    assert_close(torch.from_numpy(result), theirs(x, graph))
