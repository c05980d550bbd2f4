"""The layers with the rest of PyTorch: copies, autocast, compilation and transforms."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastgat.graph import Graph
from fastgat.nn import GAT, GraphAttention, GraphAttentionV2, GraphTransformer
from tests.nn.helpers import EXACT, assert_same_with_gradients, leaf, random_edges, randomised

every_layer = pytest.mark.parametrize("kind", [GraphAttention, GraphAttentionV2, GraphTransformer])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@every_layer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_computes_the_same_and_holds_no_graph(kind, clone):
    layer, x, edges = kind(5, 4, 3, residual=True), torch.randn(9, 5), random_edges(9, 9, 5000)
    out = layer(x, edges)
    assert torch.equal(clone(layer)(x, edges), out)
    assert len(pickle.dumps(layer)) < edges.numel()


@every_layer
@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_its_dtype_and_float32_gradients(kind, layout, dtype):
    layer, x, edges = kind(5, 4, 3, edge_dim=2, residual=True), torch.randn(9, 5), random_edges(9, 9, 30)
    terms = {"edge_attr": torch.randn(30, 2), "edge_bias": torch.randn(30, 3)}
    with torch.autocast("cpu", dtype):
        out = layer(x if layout == torch.strided else x.to_sparse(layout=layout), edges, **terms)
    assert out.dtype == dtype
    expected = layer(x, edges, **terms)
    assert (out - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
    for gradient in torch.autograd.grad(out.sum(), list(layer.parameters())):
        assert gradient.dtype == torch.float32 and gradient.isfinite().all()


@every_layer
@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("self_loops", [True, False])
def test_compiles_to_one_graph_with_edge_terms(kind, prepared, self_loops):
    layer = randomised(kind(5, 4, 3, edge_dim=2, residual=True, self_loops=self_loops))
    x, edges, attr, bias = leaf(9, 5), random_edges(9, 9, 30), leaf(30, 2), leaf(30, 3)
    graph = Graph.from_edge_index(edges, 9) if prepared else edges
    terms = {"edge_attr": attr, "edge_bias": bias, "return_attention": True}
    ours = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, graph, **terms)
    assert_same_with_gradients(ours, layer(x, graph, **terms), [x, attr, bias, *layer.parameters()])


@pytest.mark.parametrize("v2", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_model_compiles_once_for_graphs_of_every_size(v2):
    model = randomised(GAT(5, 4, 3, heads=2, v2=v2)).eval()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes in (9, 14, 23):
        x, edges = leaf(nodes, 5), random_edges(nodes, nodes, 3 * nodes + 1)
        assert_same_with_gradients(compiled(x, edges), model(x, edges), [x, *model.parameters()])


@every_layer
def test_exports(kind):
    layer, x, edges = randomised(kind(5, 4, 3)), leaf(9, 5), random_edges(9, 9, 30)
    exported = torch.export.export(layer, (leaf(9, 5), random_edges(9, 9, 30))).module()
    assert_close(exported(x, edges), layer(x, edges), **EXACT)


@every_layer
def test_checkpointing_replays_the_dropout(kind):
    layer, x = randomised(kind(5, 4, 3, dropout=0.5, value_dropout=0.5)), leaf(9, 5)
    edges = random_edges(9, 9, 30)
    torch.manual_seed(1)
    ours = checkpoint(layer, x, edges, use_reentrant=False)
    torch.manual_seed(1)
    assert_same_with_gradients(ours, layer(x, edges), [x, *layer.parameters()])


@every_layer
def test_training_can_follow_inference_mode_on_the_same_edges(kind):
    layer, x = randomised(kind(5, 4, 3, edge_dim=2)), leaf(9, 5)
    edges, attr = random_edges(9, 9, 33), leaf(33, 2)
    with torch.inference_mode():
        inferred = layer(x, edges, edge_attr=attr)
    ours = layer(x, edges, edge_attr=attr)
    assert_close(ours, inferred, **EXACT)
    assert_same_with_gradients(ours, layer(x, edges.flip(1), edge_attr=attr.flip(0)), [x, attr])


@every_layer
def test_function_transforms_agree_with_autograd(kind):
    layer, x, edges = randomised(kind(5, 4, 3)), leaf(2, 6, 5), random_edges(6, 6, 15)
    assert_close(torch.func.vmap(lambda one: layer(one, edges))(x), layer(x, edges), **EXACT)
    jacobian = torch.autograd.functional.jacobian(lambda one: layer(one, edges), x[0])
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(transform(lambda one: layer(one, edges))(x[0]), jacobian, **EXACT)
