"""`DenseGATConv` against PyG's."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from fastgat import Graph
from tests.compat.pyg.helpers import make, ours, stock
from tests.compat.twins import assert_same_call, assert_same_results, product
from tests.nn.helpers import EXACT, leaf
from tests.probes import LargestFloat


def adjacency(*batch):
    """Asymmetric, with negative weights and some loops, and an edge in every row."""
    adj = torch.randn(*batch, 9, 9) * (torch.rand(*batch, 9, 9) < 0.3)
    adj[..., torch.arange(9), torch.arange(9).roll(2)] = -0.5
    return adj


@pytest.mark.parametrize(
    ("x_batch", "adj_batch"), [((), ()), ((), (1,)), ((2,), ()), ((2,), (1,)), ((2,), (2,))]
)
def test_every_combination_of_options(x_batch, adj_batch):
    x, adj = leaf(*x_batch, 9, 5), adjacency(*adj_batch)
    before = adj.clone()
    for options in product(heads=(1, 3), concat=(True, False), bias=(True, False)):
        layers = [
            layer.eval() for layer in make("DenseGATConv", 5, 4, negative_slope=0.3, dropout=0.5, **options)
        ]
        for call in product(mask=(None, torch.rand(*x_batch, 9) < 0.7), add_loop=(True, False)):
            assert_same_call(*layers, x, adj, **call)
    assert torch.equal(adj, before)


def test_one_sample_on_several_graphs():
    assert_same_call(*make("DenseGATConv", 5, 4, 3, concat=False), leaf(9, 5), adjacency(2))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16])
def test_adj_of_any_dtype(dtype):
    assert_same_call(*make("DenseGATConv", 5, 4, 3), leaf(2, 9, 5), (adjacency(2) != 0).to(dtype))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_graph_stands_for_its_adjacency(batch):
    (theirs, mine), x, adj = make("DenseGATConv", 5, 4, 3), leaf(2, 9, 5), adjacency(*batch)
    assert_close(mine(x, Graph.from_adjacency(adj)), theirs(x, adj), **EXACT)


def test_a_row_without_edges_gives_the_bias_where_the_stock_layer_gives_nan():
    (theirs, mine), x, adj = make("DenseGATConv", 5, 4, 3), leaf(1, 9, 5), adjacency()
    adj[4] = 0
    expected, result = theirs(x, adj, add_loop=False), mine(x, adj, add_loop=False)
    assert expected[0, 4].isnan().all()
    assert_close(result, torch.where(expected.isnan(), theirs.bias, expected), **EXACT)
    assert torch.autograd.grad(result.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("heads", [1, 3])
def test_the_parameters_of_a_sparse_layer_fit(heads):
    sparse, dense = make("GATConv", 5, 4, heads)[0], ours.DenseGATConv(5, 4, heads)
    for name in ("lin", "att_src", "att_dst", "bias"):
        setattr(dense, name, getattr(sparse, name))
    x, adj = leaf(9, 5), adjacency()
    assert_close(dense(x, adj)[0], sparse(x, adj.nonzero().t().flip(0)), **EXACT)


@pytest.mark.parametrize(("batch", "nodes"), [(0, 4), (2, 0), (1, 1)])
def test_empty_and_tiny_inputs(batch, nodes):
    assert_same_call(*make("DenseGATConv", 5, 4, 3), leaf(batch, nodes, 5), torch.ones(batch, nodes, nodes))


def test_a_mask_of_sources_is_broadcast():
    adj = (torch.arange(9) % 2).expand(2, 1, 9)
    assert_same_call(*make("DenseGATConv", 5, 4, 3), leaf(2, 9, 5), adj, add_loop=False, fused=False)


def test_large_negative_weights_are_edges():
    assert_same_call(*make("DenseGATConv", 5, 4, 3), leaf(9, 5), -1e9 * (adjacency() != 0))


@pytest.mark.parametrize(("recorded", "batch"), [((), ()), ((1,), (3,)), ((2,), (1,))])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_takes_other_sizes(recorded, batch):
    theirs, mine = make("DenseGATConv", 5, 4, 3)
    traced = torch.jit.trace(mine, (leaf(*recorded, 9, 5), adjacency(*recorded)))
    x, adj = leaf(*batch, 40, 5), torch.rand(*batch, 40, 40).round()
    assert_same_results(theirs, mine, theirs(x, adj), traced(x, adj), x)


def test_dropout_applies_in_training():
    layer = ours.DenseGATConv(5, 4, dropout=1.0)
    assert not layer(torch.randn(9, 5), adjacency()).any()


def test_lazy_input_width():
    layers = [module.DenseGATConv(-1, 4, 3).double() for module in (stock, ours)]
    layers[1](leaf(9, 5), adjacency())
    layers[0].load_state_dict(layers[1].state_dict())
    assert_same_call(*layers, leaf(9, 5), adjacency())


def test_copies_and_torchscript():
    theirs, mine = make("DenseGATConv", 5, 4, 3)
    assert_same_call(theirs, torch.jit.script(mine), leaf(2, 9, 5), adjacency(2), fused=False)
    for layer in (mine, copy.deepcopy(mine), pickle.loads(pickle.dumps(mine))):
        assert_same_call(theirs, layer, leaf(9, 5), adjacency())


def test_compiles_into_one_graph():
    (theirs, mine), x, adj = make("DenseGATConv", 5, 4, 3), leaf(2, 9, 5), adjacency(2)
    compiled = torch.compile(mine, fullgraph=True, backend="aot_eager")
    assert_same_results(theirs, mine, theirs(x, adj), compiled(x, adj), x)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.data, torch.Tensor.numpy])
def test_adj_edited_in_place_is_seen(view):
    layers, adj = make("DenseGATConv", 5, 4, 3), adjacency()
    assert_same_call(*layers, leaf(9, 5), adj)
    view(adj)[3] = 1
    assert_same_call(*layers, leaf(9, 5), adj)


def test_a_large_ring_needs_no_square_float_tensor():
    nodes = torch.arange(10_242)
    adj = torch.zeros(1, len(nodes), len(nodes), dtype=torch.bool)
    adj[0, nodes, nodes.roll(1)] = True
    with LargestFloat() as largest:
        ours.DenseGATConv(4, 8, 8)(torch.randn(len(nodes), 4), adj).sum().backward()
    assert len(nodes) * 64 <= largest.numel < adj.numel() / 20


@pytest.mark.parametrize(
    ("x", "adj", "error", "message"),
    [
        (torch.zeros(5), torch.ones(9, 9), ValueError, "x must have shape"),
        (torch.zeros(9, 5), None, TypeError, "adj must be a tensor or a Graph"),
        (torch.zeros(9, 5), torch.ones(9, 8), ValueError, "adj must have shape"),
        (torch.zeros(2, 9, 5), torch.ones(3, 9, 9), ValueError, "adj"),
    ],
)
def test_bad_input_names_the_argument(x, adj, error, message):
    with pytest.raises(error, match=message):
        ours.DenseGATConv(5, 4)(x, adj)
