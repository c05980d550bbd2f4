"""The loader takes PyG's `Data`, and PyG's accelerated layers take its blocks."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastgat
from fastgat import Graph, NeighborLoader
from tests.nn.helpers import assert_same_with_gradients, leaf, random_edges, randomised

pyg = pytest.importorskip("torch_geometric")


def accelerated(layer):
    return fastgat.accelerate(copy.deepcopy(layer), verbose=False)


def first_block(data):
    return NeighborLoader(data, [-1]).sample(torch.tensor([7, 2, 5])).blocks[0]


@pytest.fixture
def data():
    return pyg.data.Data(leaf(40, 4), random_edges(39, 39, 200))


def test_a_data_gives_the_batches_of_its_graph(data):
    graph = Graph.from_edge_index(data.edge_index, 40)
    loaders = [NeighborLoader(own, [3, 2], batch_size=16, shuffle=True, seed=1) for own in (data, graph)]
    for found, expected in zip(*loaders, strict=True):
        assert_close(found[:2], expected[:2])
        assert_close(*[[(b.edge_index, b.edge_ids) for b in own.blocks] for own in (found, expected)])


def test_a_data_may_hold_a_transposed_adjacency(data):
    data = data.coalesce().sort(sort_by_row=False)
    sparse = pyg.transforms.ToSparseTensor(layout=torch.sparse_csr)(data)
    assert_close(first_block(sparse).edge_index, first_block(data).edge_index)


def test_a_data_without_one_graph_is_refused():
    with pytest.raises(ValueError, match="graph is a Data with neither an edge_index"):
        NeighborLoader(pyg.data.Data(torch.ones(3, 1)), [2])
    with pytest.raises(TypeError, match="to_homogeneous"):
        NeighborLoader(pyg.data.HeteroData(), [2])


@pytest.mark.parametrize(
    ("build", "has_attr"),
    [
        (lambda: pyg.nn.SAGEConv(4, 4), False),
        (lambda: pyg.nn.GraphConv(4, 4, aggr="max"), False),
        (lambda: pyg.nn.GINEConv(nn.Linear(4, 4)), True),
        (lambda: pyg.nn.ResGatedGraphConv(4, 4), False),
    ],
    ids=["SAGEConv", "GraphConv", "GINEConv", "ResGatedGraphConv"],
)
def test_blocks_give_the_stock_layers_output_on_the_whole_graph(data, build, has_attr):
    stock, attr = randomised(build()), leaf(200, 4)
    ours, batch = accelerated(stock), NeighborLoader(data, [-1, -1]).sample(torch.tensor([7, 39, 5]))
    whole, h = data.x, data.x[batch.input_nodes]
    for block in batch.blocks:
        whole = stock(whole, data.edge_index, *[attr] * has_attr)
        h = ours((h, h[: block.num_dst]), block, *[attr[block.edge_ids]] * has_attr)
    leaves = [data.x, *[attr] * has_attr]
    expected = whole[batch.output_nodes]
    assert_same_with_gradients(h, expected, [*leaves, *ours.parameters()], [*leaves, *stock.parameters()])


def test_a_block_tells_the_number_of_targets_that_have_no_features(data):
    stock, block = pyg.nn.SAGEConv(4, 4).double(), first_block(data)
    x = leaf(block.num_src, 4), None
    expected = stock(x, block.edge_index, (block.num_src, 3))
    assert_close(accelerated(stock)(x=x, edge_index=block), expected)
    assert_close(accelerated(stock)(x, block, None), expected)


def test_features_that_do_not_fit_the_block_are_refused(data):
    ours, block = accelerated(pyg.nn.SAGEConv(4, 4).double()), first_block(data)
    x = leaf(block.num_src, 4)
    for given in (x, (x, x[:4]), (data.x, x[:3])):
        with pytest.raises(ValueError, match=r"3 targets, but x has .* the pair \(x, x\[:block.num_dst\]\)"):
            ours(given, block)


def test_a_users_own_forward_gets_the_graph(data):
    class Own(pyg.nn.MessagePassing):
        def forward(self, x, edge_index):
            return x * edge_index.num_dst

    assert_close(accelerated(Own())(data.x, first_block(data)), 3 * data.x)
