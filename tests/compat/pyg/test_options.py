"""`GATConv` and `GATv2Conv` against PyG's, over their constructor and forward arguments."""

import pytest
import torch
from torch.testing import assert_close

from fastgat import Graph
from tests.compat.pyg.helpers import GATS, RESIDUAL, VERSION, both_layers, make, ours, stock
from tests.compat.twins import arguments, assert_same_call, assert_same_results, product
from tests.nn.helpers import EXACT, leaf, random_edges
from tests.probes import LargestFloat, kernel_calls

pytestmark = pytest.mark.quick_on_oldest
EdgeIndex = pytest.importorskip("torch_geometric").EdgeIndex
with_and_without_loops = pytest.mark.parametrize("loops", [True, False])
FLAG = (True, False)


def edges(num_src=9, num_dst=9):
    """31 unsorted edges with a repeated edge and a repeated loop. The last target has no source."""
    return torch.cat([torch.tensor([[2, 0, 2, 0], [2, 1, 2, 1]]), random_edges(num_src, num_dst - 1, 27)], 1)


@pytest.mark.parametrize("name", GATS)
def test_signatures_and_repr_are_the_stock_layers(name):
    theirs, mine = make(name, 5, 4, heads=3)
    assert isinstance(mine, type(theirs)) and repr(mine) == repr(theirs)
    assert arguments(mine) == arguments(theirs)


@both_layers
@with_and_without_loops
@pytest.mark.parametrize("sides", ["one", "one, two weights", "pair", "pair, two widths"])
def test_every_combination_of_options(name, loops, sides):
    in_channels = {"one, two weights": (5, 5), "pair, two widths": (5, 2)}.get(sides, 5)
    shared = {"share_weights": FLAG} if name == "GATv2Conv" and sides != "pair, two widths" else {}
    shared |= dict.fromkeys(RESIDUAL, FLAG)
    x = leaf(9, 5) if sides.startswith("one") else (leaf(9, 5), leaf(7, 2 if "widths" in sides else 5))
    index = edges(9, 9 if sides.startswith("one") else 7)
    for options in product(concat=FLAG, bias=FLAG, edge_dim=(None, 2), **shared):
        layers = make(name, in_channels, 4, 3, negative_slope=0.3, add_self_loops=loops, **options)
        attr = leaf(31, 2) if options["edge_dim"] else None
        for attention in (None, False, True):
            assert_same_call(*layers, x, index, attr, return_attention_weights=attention)


@both_layers
@pytest.mark.parametrize(("width", "heads", "concat"), [(20, 3, True), (5, 1, True), (5, 1, False)])
def test_wide_inputs_and_single_heads(name, width, heads, concat):
    layers = make(name, width, 4, heads, concat, dropout=0.5)
    assert_same_call(*(layer.eval() for layer in layers), leaf(9, width), edges().int(), None)


@both_layers
@pytest.mark.parametrize("has_loops", [True, False])
@pytest.mark.parametrize(
    "fill", ["mean", "add", "min", "max", "mul", 0, 1.5, None, torch.tensor(2.0), torch.tensor([0.5, -1.0])]
)
def test_fill_values(name, fill, has_loops):
    index = edges()
    index = index if has_loops else index[:, index[0] != index[1]]
    layers = make(name, 5, 4, 3, edge_dim=2, fill_value=fill)
    assert_same_call(*layers, leaf(9, 5), index, leaf(index.shape[1], 2), return_attention_weights=True)


@both_layers
def test_edge_features_may_be_a_vector(name):
    assert_same_call(*make(name, 5, 4, 3, edge_dim=1), leaf(9, 5), edges(), leaf(31))


@both_layers
def test_more_targets_than_sources(name):
    layers = make(name, 5, 4, 3, edge_dim=2, fill_value=0.5)
    assert_same_call(
        *layers, (leaf(6, 5), leaf(9, 5)), edges(6, 9), leaf(31, 2), return_attention_weights=True
    )


@pytest.mark.parametrize("aggr", ["add", "max"])
def test_gat_warns_that_it_ignores_edge_features_without_edge_dim(aggr):
    with pytest.warns(UserWarning, match="edge_attr is ignored: .* without edge_dim"):
        assert_same_call(
            *make("GATConv", 5, 4, 3, aggr=aggr), leaf(9, 5), edges(), leaf(31, 2), fused=aggr == "add"
        )


@with_and_without_loops
@pytest.mark.parametrize("in_channels", [5, (5, 2)])
@pytest.mark.parametrize("size", [None, (9, 7), (9, 12)])
def test_targets_without_features(loops, in_channels, size):
    layers = make("GATConv", in_channels, 4, 3, add_self_loops=loops, **RESIDUAL)
    assert_same_call(*layers, (leaf(9, 5), None), edges(9, size[1] if size else 9), size=size)


def test_size_must_fit_the_features():
    layers, x = make("GATConv", 5, 4, 3), (leaf(9, 5), leaf(7, 5))
    assert_same_call(*layers, x, edges(9, 7), size=(9, 7))
    with pytest.raises(ValueError, match="expected size 8"):
        layers[1](x, edges(9, 7), size=(9, 8))


@both_layers
@pytest.mark.parametrize("in_channels", [-1, (-1, -1)])
def test_lazy_weights_are_drawn_as_the_stock_layer_draws_them(name, in_channels):
    x = leaf(9, 5) if in_channels == -1 else (leaf(9, 5), leaf(9, 2))
    inputs, layers, results = (x, edges(), leaf(31, 2)), [], []
    for module in (stock, ours):
        torch.manual_seed(1)
        layers.append(getattr(module, name)(in_channels, 4, 3, edge_dim=-1, **RESIDUAL).double())
        with kernel_calls() as calls:
            results.append(layers[-1](*inputs))
    assert calls.sums == 1
    assert_same_results(*layers, *results, inputs)
    assert_same_call(*layers, *inputs)


@both_layers
@with_and_without_loops
@pytest.mark.parametrize("order", [None, "row", "col"])
def test_edge_index_class(name, loops, order):
    index = EdgeIndex(edges(9, 7), sparse_size=(9, 7))
    index = index.sort_by(order)[0] if order else index
    layers, x = make(name, 5, 4, 3, add_self_loops=loops, edge_dim=2), (leaf(9, 5), leaf(7, 5))
    with kernel_calls() as calls:
        expected, result = (
            layer(x, index, torch.ones(31, 2).double(), return_attention_weights=True) for layer in layers
        )
    assert calls.sums == (VERSION >= (2, 6) or not loops)
    assert type(result[1][0]) is EdgeIndex and result[1][0].sparse_size() == expected[1][0].sparse_size()
    assert_close(result, expected, **EXACT)
    assert_same_call(*layers, x, index, leaf(31, 2))


@with_and_without_loops
def test_edge_index_class_counts_the_targets(loops):
    index = EdgeIndex(edges(9, 7), sparse_size=(9, 7))
    layers = make("GATConv", 5, 4, 3, add_self_loops=loops)
    assert_same_call(*layers, (leaf(9, 5), None), index, fused=VERSION >= (2, 6) and not loops)


@both_layers
@with_and_without_loops
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("features", [False, True])
def test_sparse_adj_t_whose_stored_zeros_are_edges(name, loops, layout, features):
    index = edges(9, 7).flip(0).unique(dim=1)
    values = torch.randn(index.shape[1], *[2] * features, dtype=torch.float64)
    values[::3] = 0
    shape = (7, 9, *values.shape[1:])
    adj = torch.sparse_coo_tensor(index, values, shape, is_coalesced=True, check_invariants=True)
    if layout == torch.sparse_csr:
        rows = torch.searchsorted(index[0].contiguous(), torch.arange(8))
        adj = torch.sparse_csr_tensor(rows, index[1].contiguous(), values, shape, check_invariants=True)
    layers = make(name, 5, 4, 3, add_self_loops=loops, edge_dim=2 if features else None)
    # With vectors as entries, the stock layer cannot put the weights into a matrix.
    assert_same_call(
        *layers, (leaf(9, 5), leaf(7, 5)), adj, return_attention_weights=None if features else True
    )


@both_layers
@with_and_without_loops
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("attr_batch", [(), (1,), (2,)])
def test_a_batch_on_one_graph_equals_its_samples(name, loops, fused, attr_batch):
    options = {"add_self_loops": loops, "edge_dim": 2, "aggr": "add" if fused else "max", **RESIDUAL}
    theirs, mine = make(name, 5, 4, 3, **options)
    x, index, attr = leaf(2, 9, 5), edges(), leaf(*attr_batch, 31, 2)
    samples = [theirs(x[b], index, attr.expand(2, 31, 2)[b], return_attention_weights=True) for b in (0, 1)]
    expected = (
        torch.stack([s[0] for s in samples]),
        (samples[0][1][0], torch.stack([s[1][1] for s in samples])),
    )
    with kernel_calls() as calls:
        result = mine(x, index, attr, return_attention_weights=True)
    assert calls.sums == fused
    assert_same_results(theirs, mine, expected, result, (x, attr))


@both_layers
@with_and_without_loops
@pytest.mark.parametrize("aggr", ["add", "mean"])
@pytest.mark.parametrize("dense", [False, True])
def test_a_graph_stands_for_its_edge_index(name, loops, aggr, dense):
    graph = (
        Graph.from_adjacency(torch.rand(7, 9) < 0.4) if dense else Graph.from_edge_index(edges(9, 7), (9, 7))
    )
    theirs, mine = make(name, 5, 4, 3, add_self_loops=loops, edge_dim=2, aggr=aggr)
    x = leaf(9, 5), leaf(7, 5)
    for call in product(edge_attr=(None, leaf(graph.num_edges, 2)), return_attention_weights=FLAG):
        assert_close(mine(x, graph, **call), theirs(x, graph.edge_index, **call), **EXACT)


@both_layers
@with_and_without_loops
@pytest.mark.parametrize("sparse", [False, True])
def test_the_returned_attention_is_on_the_path_to_the_output(name, loops, sparse):
    x, index, upstream, found = leaf(9, 5), edges(), torch.randn(9, 12).double(), []
    if sparse:
        index = torch.zeros(9, 9).index_put_(tuple(index.flip(0)), torch.tensor(1.0)).to_sparse()
    for layer in make(name, 5, 4, 3, add_self_loops=loops):
        with kernel_calls() as calls:
            out, (_, weights) = layer(x, index, return_attention_weights=True)
        weights.register_hook(torch.tanh)
        found.append(torch.autograd.grad(out, [weights, x, *layer.parameters()], upstream))
    assert calls.sums == 1
    assert_close(found[1], found[0], **EXACT)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_asking_for_the_attention_leaves_the_output_as_it_is(name, edge_dim):
    layer = getattr(ours, name)(
        8, 32, 2, edge_dim=edge_dim, **{"beta": True} if "Trans" in name else RESIDUAL
    )
    inputs = torch.randn(9, 8), edges(), edge_dim and torch.randn(31, edge_dim)
    assert torch.equal(layer(*inputs, return_attention_weights=True)[0], layer(*inputs))


def test_the_returned_attention_is_the_dropped_one_that_the_output_used():
    layer, x = make("GATConv", 5, 4, 3, dropout=0.5, bias=False)[1], leaf(9, 5)
    out, ((src, dst), weights) = layer(x, edges(), return_attention_weights=True)
    messages = weights.unsqueeze(-1) * layer.lin(x).view(9, 3, 4)[src]
    assert 0.3 < (weights == 0).double().mean() < 0.7
    assert_close(out, torch.zeros_like(out).index_add(0, dst, messages.flatten(1)), **EXACT)


@both_layers
@with_and_without_loops
@pytest.mark.parametrize("sizes", [(0, 0), (1, 1), (4, 4), (0, 4), (4, 0)])
@pytest.mark.parametrize("attention", [None, True])
def test_no_edges_or_no_nodes(name, loops, sizes, attention):
    layers = make(name, 5, 4, 3, add_self_loops=loops, edge_dim=2)
    x, index = (leaf(sizes[0], 5), leaf(sizes[1], 5)), torch.zeros(2, 0).long()
    assert_same_call(*layers, x, index, leaf(0, 2), return_attention_weights=attention)


@pytest.mark.parametrize("shape", [(0,), (0, 7), (3, 2), (0, 0)])
def test_gat_reads_no_edge_features_without_an_edge(shape):
    layers = make("GATConv", 5, 4, 3, edge_dim=2, add_self_loops=False)
    assert_same_call(*layers, leaf(9, 5), torch.zeros(2, 0).long(), torch.zeros(shape).double(), fused=False)


@both_layers
def test_odd_inputs_that_the_stock_layer_takes(name):
    layers, x = make(name, 5, 4, 3, edge_dim=2, add_self_loops=False), leaf(9, 5)
    assert_same_call(*layers, x, edges(), leaf(1, 2), fused=False)
    assert_same_call(*layers, x, edges(), leaf(31, 1, 2), fused=False)
    for layer in layers:
        layer.negative_slope = torch.tensor(0.25)
    assert_same_call(*layers, x, edges(), fused=False)
    types, key = torch.nn.Embedding(4, 12).double(), "att" if name == "GATv2Conv" else "att_src"
    for layer in layers:
        layer.negative_slope, layer.lin_edge = 0.2, types
        setattr(layer, key, torch.nn.Parameter(getattr(layer, key)[0, 0].detach()))
    assert_same_call(*layers, x, edges(), torch.randint(4, (31,)), fused=False)
    assert_same_call(*layers, x, edges())


@both_layers
def test_float64_as_the_default_dtype(name, float64_default):
    layers = make(name, 5, 4, 3, edge_dim=2)
    for attention in (None, True):
        assert_same_call(*layers, leaf(9, 5), edges(), leaf(31, 2), return_attention_weights=attention)


@both_layers
def test_sparse_features(name):
    x = (torch.randn(9, 5) * (torch.rand(9, 5) < 0.5)).double().to_sparse_csr()
    assert_same_call(*make(name, 5, 4, 3), x, edges())


@both_layers
@pytest.mark.parametrize("bias", [True, False])
def test_autocast_gives_the_stock_dtypes(name, bias):
    layers = [layer.float() for layer in make(name, 5, 4, 3, edge_dim=2, bias=bias, **RESIDUAL)]
    inputs = 0.3 * torch.randn(9, 5), edges(), 0.3 * torch.randn(31, 2)
    with torch.autocast("cpu", torch.bfloat16):
        expected, result = (layer(*inputs, return_attention_weights=True) for layer in layers)
    assert_close(result, expected, rtol=0, atol=2**-6)  # a few roundings to bfloat16 of numbers below 2
    result[0].sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in layers[1].parameters())


@pytest.mark.parametrize(("name", "edge_dim"), [("GATConv", None), ("GATConv", 2), ("GATv2Conv", None)])
@pytest.mark.parametrize("attention", [None, True])
def test_no_tensor_has_a_message_for_each_edge(name, edge_dim, attention):
    layer, attr = getattr(ours, name)(5, 16, 4, edge_dim=edge_dim), edge_dim and torch.randn(2000, edge_dim)
    with LargestFloat() as largest:
        out = layer(torch.randn(50, 5), random_edges(50, 50, 2000), attr, return_attention_weights=attention)
        (out[0] if attention else out).sum().backward()
    assert 50 * 64 <= largest.numel <= 2050 * 4


@both_layers
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(5)}, ValueError, "x must have shape"),
        ({"edge_index": torch.zeros(2, 31)}, ValueError, "'edge_index' to be of integer type"),
        ({"edge_index": torch.zeros(3, 31).long()}, ValueError, r"edge_index must be .* \[2, E\]"),
        ({"edge_index": None}, ValueError, "argument `edge_index`"),
        ({"edge_index": Graph.from_edge_index(torch.zeros(2, 31).long(), 8)}, ValueError, "has 8 sources"),
        ({"edge_attr": torch.zeros(30, 2)}, ValueError, "edge_attr must have a row for each edge"),
        ({"edge_attr": torch.zeros(31, 2).long()}, TypeError, "edge_attr must be a dense floating-point"),
    ],
)
def test_bad_input_names_the_argument(name, change, error, message):
    layer = getattr(ours, name)(5, 4, 3, edge_dim=2, add_self_loops=False)
    with pytest.raises(error, match=message):
        layer(**{"x": torch.zeros(9, 5), "edge_index": edges(), "edge_attr": torch.zeros(31, 2), **change})


def test_gatv2_says_what_it_lacks():
    layer, x = ours.GATv2Conv(5, 4), torch.zeros(9, 5)
    with pytest.raises(ValueError, match="without edge_dim"):
        layer(x, edges(), torch.zeros(31, 2))
    with pytest.raises(ValueError, match=r"\(x_src, None\)"):
        layer((x, None), edges())
