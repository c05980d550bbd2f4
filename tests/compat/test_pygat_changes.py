"""The pyGAT drop-ins with a user's own code in them, their attention, their replicas and odd inputs."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.compat import pygat
from tests.compat import plain_pygat

SCORES = "_prepare_attentional_mechanism_input"
both_layers = pytest.mark.parametrize("name", ["GraphAttentionLayer", "SpGraphAttentionLayer"])
both_models = pytest.mark.parametrize("name", ["GAT", "SpGAT"])


def problem(*batch):
    return torch.randn(*batch, 6, 4), (torch.rand(6, 6) < 0.4) + torch.eye(6)


def layer_of(name, dropout=0.0):
    return getattr(pygat, name)(4, 3, dropout, 0.2, concat=False)


@pytest.mark.filterwarnings("ignore:fastgat.accelerate")
@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
def test_a_users_scores_count(where, accelerated, monkeypatch):
    @functools.wraps(getattr(pygat.GraphAttentionLayer, SCORES))
    def products(self, Wh):
        return Wh @ Wh.T

    model, (x, adj) = pygat.GAT(4, 3, 2, 0.0, 0.2, 2), problem()
    head = model.attention_1
    if where == "subclass":
        head.__class__ = type("Mine", (pygat.GraphAttentionLayer,), {SCORES: products})
    elif where == "class":
        monkeypatch.setattr(pygat.GraphAttentionLayer, SCORES, products)
    else:
        setattr(head, SCORES, functools.partial(products, head))
    model = fastgat.accelerate(model) if accelerated else model
    want = products(head, x @ head.W).masked_fill(adj == 0, -torch.inf).softmax(1)
    assert_close(model(x, adj, return_attention=True)[1][0][..., 1], want)
    assert_close(head(x, adj), nn.functional.elu(want @ x @ head.W))


@both_layers
@pytest.mark.parametrize("on_class", [False, True])
def test_another_activation_counts(name, on_class, monkeypatch):
    layer, (x, adj) = layer_of(name), problem()
    if on_class:
        monkeypatch.setattr(nn.LeakyReLU, "forward", nn.Tanh.forward)
    else:
        layer.leakyrelu = nn.Tanh()
    value, a = x @ layer.W, layer.a.view(2, 3)
    scores = ((value @ a[0])[:, None] + value @ a[1]).tanh() * (-1 if name.startswith("Sp") else 1)
    assert_close(layer(x, adj), scores.masked_fill(adj == 0, -torch.inf).softmax(1) @ value)


@pytest.mark.parametrize("form", ["dense", "sparse", "each", "all"])
@pytest.mark.parametrize(
    ("name", "child"),
    [("GAT", "leakyrelu"), *(("SpGAT", c) for c in ("", "leakyrelu", "dropout", "special_spmm"))],
)
def test_hooks_fire_and_change_nothing(name, child, form):
    model, (x, adj) = getattr(pygat, name)(4, 3, 2, 0.0, 0.2, 2).double(), problem(2)
    adj[1] = 0
    adj = {"dense": adj, "sparse": adj.to_sparse(), "each": torch.stack([adj, adj.T]), "all": None}[form]

    def results():
        out, attention = model(x.double(), adj, return_attention=True)
        return out, attention, torch.autograd.grad(out.square().sum(), list(model.parameters()))

    want, fired = results(), []
    model.attention_1.get_submodule(child).register_forward_hook(lambda *_: fired.append(1))
    assert_close(results(), want)
    assert len(fired) == (2 if child == "special_spmm" else 1)


@both_layers
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_attention_is_what_made_the_output(name, dropout):
    layer, (x, adj) = layer_of(name, dropout), problem()
    out, weights = layer(x, adj.to_sparse(), return_attention=True)
    src, dst = Graph.from_adjacency(adj.to_sparse()).edge_index
    assert_close(out, torch.zeros(6, 3).index_add(0, dst, weights * (x @ layer.W)[src]))
    adj[2] = 0
    torch.manual_seed(1)
    out, weights = layer(x, adj, return_attention=True)
    assert_close(out, weights[..., 0] @ x @ layer.W)
    torch.manual_seed(1)
    assert_close(out, layer(x, adj))


@both_models
def test_a_replica_computes_with_its_own_heads(name):
    model, other = (getattr(pygat, name)(4, 3, 2, 0.0, 0.2, 2) for _ in range(2))
    replica = model._replicate_for_data_parallel()
    for key, head in other.named_children():
        setattr(replica, key, head)
    x, adj = problem()
    assert list(replica.attentions) == other.attentions
    assert_close(replica(x, adj), other(x, adj))
    assert model.attentions == [model.attention_0, model.attention_1]


@pytest.mark.parametrize("shape", [(), (6,), (1, 6), (6, 1), (1, 1)], ids=str)
def test_the_dense_layer_broadcasts_adj(shape):
    layer, x, adj = layer_of("GraphAttentionLayer"), problem()[0], torch.randn(shape)
    assert_close(layer(x, adj), layer(x, adj.expand(6, 6).clone()))


@pytest.mark.parametrize("shape", [(6, 4), (8, 7)], ids=str)
def test_the_sparse_layer_reads_only_the_non_zeros(shape):
    layer, x, adj, square = (
        layer_of("SpGraphAttentionLayer"),
        problem()[0],
        torch.zeros(shape),
        torch.zeros(6, 6),
    )
    adj[:6, :3] = square[:, :3] = 1
    assert_close(layer(x, adj), layer(x, square))


@both_models
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("sizes", [(0, 3, 2), (4, 0, 2), (4, 3, 0), (4, 3, torch.tensor(2))], ids=str)
@pytest.mark.parametrize("nodes", [0, 1, 6])
def test_odd_sizes_give_the_originals_result(name, sizes, nodes):
    ours, theirs = (getattr(module, name)(*sizes, 0, 0.2, 2) for module in (pygat, plain_pygat))
    ours.load_state_dict(theirs.state_dict())
    x, adj = torch.randn(nodes, sizes[0]), torch.ones(nodes, nodes)
    assert_close(ours(x, adj), theirs(x, adj))
    ours(x, adj).sum().backward()
