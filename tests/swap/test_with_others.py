"""`accelerate` beside libraries that read tensors behind torch's back, and tools that change modules."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import fastgat
from tests.swap import layers
from tests.swap.helpers import NODES, assert_same, features, fused_calls, graph, pair


def accelerate(model):
    return fastgat.accelerate(model, verbose=False)


def edges():
    return torch.randint(NODES, (2, 200))


@pytest.fixture(params=["hand-written", "pyg"])
def subject(request):
    """A layer, the name of a parameter, and its arguments."""
    if request.param == "hand-written":
        return layers.Flat().double().eval(), "a", (features(), graph())
    conv = pytest.importorskip("torch_geometric.nn").GATConv(5, 4, heads=2)
    return conv.double(), "att_src", (features(), edges())


@pytest.fixture
def shard(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda module: fully_shard(module, mesh=mesh)
    dist.destroy_process_group()


@pytest.mark.parametrize("accelerated_first", [True, False])
@pytest.mark.parametrize("tool", ["parametrization", "fully_shard"])
def test_a_tool_that_derives_a_class_works_in_either_order_and_survives_restore(
    subject, tool, accelerated_first, request
):
    plain, name, args = subject
    layer, expected = copy.deepcopy(plain), plain(*args)
    change = request.getfixturevalue("shard") if tool == "fully_shard" else lambda own: weight_norm(own, name)
    for step in [accelerate, change] if accelerated_first else [change, accelerate]:
        step(layer)
    bases = [base for base in type(layer).__mro__[1:] if base.__module__.startswith("torch.")]
    out = layer(*args)
    out.sum().backward()
    assert_close(out, expected)
    assert fused_calls(layer) == 1
    assert_close(fastgat.restore(layer)(*args), expected)
    assert all(isinstance(layer, base) for base in bases) and not fastgat.fusion_report(layer)
    assert not any(base.__module__.startswith("fastgat") for base in type(layer).__mro__)


def test_a_library_layer_whose_forward_was_wrapped_is_captured():
    layer = pytest.importorskip("torch_geometric.nn").GATConv(5, 4, heads=2).double()
    args, inner = (features(), edges()), layer.forward
    layer.forward = lambda *args: inner(*args)
    assert_close(fastgat.accelerate(layer, strict=True)(*args), inner(*args))
    assert fused_calls(layer) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("accelerated_first", [True, False])
def test_dynamic_quantisation_gives_the_same_numbers(accelerated_first):
    def quantised(model):
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})

    plain, args = layers.Split().eval(), (features().detach().float(), graph())
    twin = copy.deepcopy(plain)
    fast = quantised(accelerate(twin)) if accelerated_first else accelerate(quantised(twin))
    assert_close(fast(*args), quantised(plain)(*args))


def test_a_hand_written_layer_on_dgl_runs_as_written(dgl):
    class Layer(nn.Module):
        def forward(self, graph, x):
            src, dst = graph.edges()
            weights = dgl.ops.edge_softmax(graph, (x[src] * x[dst]).sum(1, keepdim=True))
            return dgl.ops.u_mul_e_sum(graph, x, weights)

    models = pair(Layer)
    assert_same(*models, dgl.add_self_loop(dgl.rand_graph(NODES, 200)), features(), fused=0)
    assert "DGL" in fastgat.fusion_report(models[1])[0].reason


def test_a_weight_that_is_clipped_through_data_is_kept():
    def forward(self, h, adj):
        self.W.data = self.W.data.clamp(-0.1, 0.1)
        return layers.Flat.forward(self, h, adj)

    plain, fast = pair(layers.variant("Clipping", layers.Flat, forward=forward))
    assert_same(plain, fast, features(), graph(), fused=None)
    assert_close(fast.W, plain.W)


@pytest.mark.parametrize("nodes", [5, NODES], ids=["too small", "fused"])
def test_a_call_that_gives_nan_has_its_side_effects_once(nodes):
    class Recurrent(layers.Flat):
        def __init__(self):
            super().__init__(fill=-math.inf)
            self.norm, self.cell, self.state = nn.BatchNorm1d(5), nn.GRUCell(5, 5), None

        def forward(self, x, adj):
            x += 1
            self.state = self.cell(self.norm(x), self.state)
            return super().forward(self.state, adj)

    x, adj, found = features(nodes=nodes).detach(), graph(nodes=nodes, empty=True), []
    for layer in (models := pair(Recurrent)):
        layer.norm.train()
        found.append((layer(own := x.clone(), adj), own, layer.state, layer.norm.state_dict()))
    assert_close(*found, equal_nan=True)
    assert found[0][0].isnan().any() and fused_calls(models[1]) == (nodes == NODES)


@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"sparse": True}, {"scale_grad_by_freq": True}])
def test_an_embedding_keeps_its_options(options):
    class Relational(layers.Flat):
        def __init__(self):
            super().__init__()
            self.kinds = nn.Embedding(4, 1, **options)

        def normalise(self, e, adj):
            return super().normalise(e + self.kinds((adj.abs() * 7).long() % 4)[..., 0], adj)

        forward = layers.Dense.forward

    x, adj, grads = features(), graph(), []
    for layer in (models := pair(Relational)):
        grads += torch.autograd.grad(layer(x, adj).square().sum(), layer.kinds.weight)
    assert grads[0].layout == grads[1].layout and fused_calls(models[1]) == 1
    assert_close(*[grad.to_dense() for grad in grads])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_encoder_keeps_its_path_for_padding():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

        def forward(self, tokens, padding):
            return self.encoder(tokens, src_key_padding_mask=padding).mean(1).softmax(-1)

    args = torch.randn(20, 10, 8).double(), torch.arange(10) >= torch.randint(3, 11, (20, 1))
    with torch.no_grad():
        assert_close(*[model(*args) for model in pair(Classifier)])


def test_a_dropout_module_keeps_its_exact_type():
    model = accelerate(nn.ModuleList([nn.Dropout(0.5), layers.Flat()]))
    assert [type(module) for module in model] == [nn.Dropout, layers.Flat]
