"""PyG's and DGL's layers are swapped by exact type."""

import copy
import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastgat
from tests.swap import layers
from tests.swap.helpers import NODES, assert_same, features, pair


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric.nn")


@pytest.fixture
def dgl(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
    return pytest.importorskip("dgl")


def homes(model):
    return [
        type(m).__module__.split(".")[0]
        for m in model.modules()
        if "GAT" in type(m).__name__[:8] and m is not model
    ]


def assert_round_trip(plain, count, *inputs):
    fast = fastgat.accelerate(fastgat.accelerate(copy.deepcopy(plain), inputs))
    assert homes(fast) == ["fastgat"] * count
    torch.testing.assert_close(fast(*inputs), plain(*inputs))
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert homes(fastgat.restore(fast)) == homes(plain)
    torch.testing.assert_close(fast(*inputs), plain(*inputs))


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.quick_on_oldest
def test_pyg_layers_are_swapped_inside_its_models(pyg, v2):
    model = pyg.models.GAT(5, 8, 2, heads=2, v2=v2)
    assert_round_trip(model, 2, torch.randn(9, 5), torch.randint(9, (2, 30)))


def test_pyg_layers_are_swapped_inside_to_hetero(pyg):
    edges = {kind: torch.randint(6, (2, 20)) for kind in [("a", "to", "b"), ("b", "back", "a")]}
    x = {"a": torch.randn(6, 5), "b": torch.randn(7, 5)}
    try:
        model = pyg.to_hetero(pyg.models.GAT(5, 8, 1, add_self_loops=False), (list(x), list(edges)))
    except (TypeError, AttributeError):
        pytest.skip("this PyG's to_hetero does not work with this torch")
    assert_round_trip(model, 2, x, edges)


def test_pygs_dense_layer_is_swapped(pyg):
    model = pyg.Sequential("x, adj", [(pyg.DenseGATConv(5, 4, heads=2), "x, adj -> x")])
    assert_round_trip(model, 1, torch.randn(2, 9, 5), (torch.rand(2, 9, 9) < 0.3).float())


def test_the_report_counts_the_calls_of_drop_ins(pyg):
    model, inputs = fastgat.accelerate(pyg.GATConv(5, 4)), (torch.randn(9, 5), torch.randint(9, (2, 30)))
    model(*inputs)
    model.aggr_module = pyg.MaxAggregation()
    model(*inputs)
    assert fastgat.fusion_report(model) == [("(model)", 1, 1, "it aggregates with MaxAggregation")]
    with pytest.raises(RuntimeError, match="it aggregates with MaxAggregation"):
        fastgat.accelerate(model, strict=True)(*inputs)


def test_a_layer_with_an_option_that_its_drop_in_lacks_is_captured(pyg):
    models = pair(lambda: pyg.GATConv(5, 4, heads=2, aggr="max"))
    assert_same(*models, features(), torch.randint(NODES, (2, 200)))
    assert type(models[1]) is pyg.GATConv


@pytest.mark.parametrize("loops", [0, 3, NODES], ids=["no loop", "some loops", "all loops"])
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "SAGEConv"])
def test_an_explainers_edge_mask_stays_fused_and_gets_its_gradient(pyg, name, loops):
    from torch_geometric.explain.algorithm.utils import set_masks

    edges = torch.randint(NODES, (2, 200))
    edges = torch.cat([torch.arange(loops).expand(2, -1), edges[:, edges[0] != edges[1]]], 1)
    models, mask = pair(lambda: getattr(pyg, name)(5, 4)), torch.randn(edges.shape[1]).double()
    for model in models:
        set_masks(model, nn.Parameter(mask.clone()), edges)
    assert_same(*models, features(), edges)


def test_a_drop_in_under_vmap_is_not_counted_as_fused(pyg):
    model, edges = fastgat.accelerate(pyg.GATConv(5, 4)), torch.randint(9, (2, 30))
    torch.func.vmap(model, (0, None))(torch.randn(2, 9, 5), edges)
    (row,) = fastgat.fusion_report(model)
    assert (row.fused_calls, row.unfused_calls) == (0, 1) and "torch.func" in row.reason


def test_subclasses_and_drop_ins_keep_their_class(pyg):
    from fastgat.compat.pyg import GATConv
    from tests.swap.passing import Derived

    model = fastgat.accelerate(nn.ModuleList([GATConv(5, 4), pyg.GATConv(5, 4), Derived()]))
    assert [type(layer) for layer in model[:2]] == [GATConv, GATConv]
    assert isinstance(model[2], Derived) and not isinstance(model[2], GATConv)
    loaded = fastgat.restore(pickle.loads(pickle.dumps(model[:2])))
    assert [type(layer) for layer in loaded] == [GATConv, pyg.GATConv]


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.quick_on_oldest
def test_dgl_layers_are_swapped(dgl, name):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = getattr(dgl.nn.pytorch, name)(5, 4, 2)

        def forward(self, graph, x):
            return self.conv(graph, x)

    pytest.importorskip("dgl.nn.pytorch")
    assert_round_trip(Net(), 1, dgl.add_self_loop(dgl.rand_graph(9, 30)), torch.randn(9, 5))


def test_neither_library_is_imported_for_a_model_without_them(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("torch_geometric", "dgl"))]:
        monkeypatch.delitem(sys.modules, name)
    fastgat.accelerate(layers.Flat())
    assert not {"torch_geometric", "dgl"} & sys.modules.keys()


def test_a_pyg_model_and_its_accelerated_copy_follow_one_loss_curve_on_cora(pyg, data_dir):
    data = fastgat.load_graph(data_dir / "cora.npz", undirected=True)
    x, edges = data.x.to_dense().double(), data.graph.edge_index
    plain = pyg.models.GAT(x.shape[1], 16, 2, 7, heads=4).double()
    curves = []
    for model in (fastgat.accelerate(copy.deepcopy(plain)), plain):
        optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
        for _ in range(15):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x, edges), data.y))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    torch.testing.assert_close(*curves, rtol=1e-9, atol=0)
    assert curves[0][-1] < 0.5 * curves[0][0]
