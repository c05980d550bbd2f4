"""Self-loops are added by default only where the targets are the first sources."""

import pytest
import torch
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.nn import GAT, GraphAttention, GraphAttentionV2, GraphTransformer

EDGES = torch.tensor([[2, 1, 1, 0], [0, 1, 2, 2]])
every_layer = pytest.mark.parametrize("kind", [GraphAttention, GraphAttentionV2, GraphTransformer])


def assert_loops(layer, x, graph, loops, run=None, **options):
    got = (layer if run is None else run)(x, graph, **options)
    layer.self_loops = loops
    assert_close(got, layer(x, graph, **options))
    layer.self_loops = not loops
    assert not torch.allclose(got, layer(x, graph, **options))
    layer.self_loops = "auto"


def forms(num_src, num_dst):
    adj = torch.zeros(num_dst, num_src).index_put_((EDGES[1], EDGES[0]), torch.tensor(1.0))
    return (
        EDGES,
        Graph.from_edge_index(EDGES, (num_src, num_dst)),
        adj,
        adj.to_sparse(),
        Graph.from_adjacency(adj),
        Graph.from_adjacency(adj.to_sparse()),
    )


@every_layer
@pytest.mark.parametrize("num_dst", [3, 5, 7])
def test_two_kinds_of_node_get_no_loops(kind, num_dst):
    both = torch.randn(5 + num_dst, 4)
    for graph in forms(5, num_dst):
        assert_loops(kind(4, 3), (both[:5].clone(), both[5:].clone()), graph, False)
        assert_loops(kind(4, 3), (both[:5], both[5:]), graph, False)
    assert_loops(kind(4, 3, edge_dim=2), (both[:5], both[5:]), EDGES, False, edge_attr=torch.randn(4, 2))


@every_layer
@pytest.mark.parametrize("num_dst", [3, 5])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_first_rows_keep_their_loops(kind, num_dst, mode):
    layer = kind(4, 3)
    with mode():
        x = torch.randn(2, 5, 4)
        for graph in forms(5, num_dst):
            assert_loops(layer, (x, x[:, :num_dst]), graph, True)


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_loaders_block_keeps_its_loops_whatever_the_features(batch_size):
    loader = fastgat.NeighborLoader(Graph.from_edge_index(EDGES, 3), [-1], batch_size=batch_size)
    (block,) = next(iter(loader)).blocks
    assert_loops(
        GraphAttention(4, 3), (torch.randn(block.num_src, 4), torch.randn(block.num_dst, 4)), block, True
    )


@pytest.mark.parametrize("layout", [torch.Tensor.clone, torch.Tensor.to_sparse])
def test_a_models_blocks_keep_their_loops(layout):
    model, x = GAT(4, 3, 2, layers=1).eval(), torch.randn(5, 4)
    assert_close(model(layout(x), [Graph.from_edge_index(EDGES, (5, 3))]), model(x, EDGES)[:3])


def test_a_hook_that_copies_the_features_costs_a_block_no_loops():
    model, x = GAT(4, 3, 2, layers=1).eval(), torch.randn(5, 4)
    want = model(x, EDGES)[:3]
    model.layers[0].register_forward_pre_hook(lambda _, args: (tuple(map(torch.clone, args[0])), args[1]))
    assert_close(model(x, [Graph.from_edge_index(EDGES, (5, 3))]), want)


def test_one_row_repeated_for_both_sides_is_no_sign_of_the_same_nodes():
    layer, row = GraphAttention(4, 3), torch.randn(4)
    assert len(layer((row.expand(5, 4), row.expand(3, 4)), EDGES, return_attention=True)[1]) == EDGES.shape[1]


@pytest.mark.parametrize("loops", [False, True])
def test_compiled_code_tells_the_first_rows_from_other_nodes(loops):
    torch.compiler.reset()
    layer, x = GraphAttention(4, 3), torch.randn(5, 4)
    compiled, targets = torch.compile(layer, backend="aot_eager", fullgraph=True), [torch.randn(3, 4), x[:3]]
    assert_loops(layer, (x, targets[loops]), EDGES, loops, compiled)
    with pytest.raises(RuntimeError, match="give the layer self_loops"):
        compiled((x, targets[not loops]), EDGES)


def test_compiled_code_knows_a_slice_of_its_own():
    layer, x = GraphAttention(4, 3), torch.randn(5, 4, requires_grad=True)
    run = torch.compile(lambda x, graph: layer((x[0], x[0][:3]), graph), backend="aot_eager", fullgraph=True)
    assert_loops(layer, (x, x[:3]), EDGES, True, run)


def test_vmap_tells_them_too():
    layer, x = GraphAttention(4, 3), torch.randn(2, 5, 4)
    assert_close(torch.vmap(lambda x: layer((x, x[:3]), EDGES))(x), layer(x, EDGES)[:, :3])


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="self_loops must be"):
        GraphAttention(4, 3, self_loops="no")
