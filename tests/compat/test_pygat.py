"""The four pyGAT classes against a plain restatement of the originals."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastgat.compat import pygat
from fastgat.graph import Graph
from tests.compat import plain_pygat
from tests.nn.helpers import EXACT, assert_same_with_gradients, leaf

LAYERS, MODELS = ["GraphAttentionLayer", "SpGraphAttentionLayer"], ["GAT", "SpGAT"]
every_class = pytest.mark.parametrize("name", LAYERS + MODELS)
both_models = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def build(name, source=pygat, features=5, dropout=0.0, alpha=0.2):
    arguments = (features, 4, 6, dropout, alpha, 3) if name in MODELS else (features, 4, dropout, alpha)
    return getattr(source, name)(*arguments)


def twins(name, **options):
    ours, plain = build(name, **options).double(), build(name, plain_pygat, **options).double()
    ours.load_state_dict(plain.state_dict(), strict=True)
    return ours, plain


def adjacency(nodes):
    """Directed and signed. Row 1 is negative, so only the sparse layer finds edges there."""
    adj = torch.randn(nodes, nodes) * (torch.rand(nodes, nodes) < 0.4) + torch.eye(nodes)
    adj[1] = -adj[1].abs()
    return adj


def assert_twins_agree(ours, plain, x, adj, our_adj=None):
    out = ours(x, adj if our_adj is None else our_adj)
    assert_same_with_gradients(out, plain(x, adj), [x, *ours.parameters()], [x, *plain.parameters()])


@every_class
@pytest.mark.parametrize("features", [3, 17])
@pytest.mark.parametrize("alpha", [0.2, 0, -0.5, 1.5])
def test_outputs_and_gradients_are_the_originals(name, features, alpha):
    assert_twins_agree(*twins(name, features=features, alpha=alpha), leaf(11, features), adjacency(11))


@every_class
def test_a_seed_gives_the_same_weights_and_leaves_the_same_generator(name):
    made = []
    for source in (pygat, plain_pygat):
        torch.manual_seed(3)
        made.append((build(name, source).state_dict(), torch.get_rng_state()))
    assert list(made[0][0]) == list(made[1][0])
    assert_close(*made, rtol=0, atol=0)


@every_class
def test_our_checkpoint_loads_into_the_original(name, tmp_path):
    ours, plain = (build(name, source, dropout=0.6).double().eval() for source in (pygat, plain_pygat))
    torch.save(ours.state_dict(), tmp_path / "model.pkl")
    plain.load_state_dict(torch.load(tmp_path / "model.pkl"), strict=True)
    assert_twins_agree(ours, plain, leaf(11, 5), adjacency(11))


def test_attributes_and_repr_are_the_originals():
    dense, sparse = (
        pygat.GraphAttentionLayer(5, 4, 0.6, 0.1),
        pygat.SpGraphAttentionLayer(5, 4, 0.6, 0.1, False),
    )
    assert (dense.in_features, dense.out_features, dense.dropout, dense.alpha) == (5, 4, 0.6, 0.1)
    assert (dense.concat, sparse.concat, sparse.dropout.p) == (True, False, 0.6)
    assert [name for name, _ in dense.named_children()] == ["leakyrelu"]
    assert [name for name, _ in sparse.named_children()] == ["dropout", "leakyrelu", "special_spmm"]
    assert repr(sparse) == "SpGraphAttentionLayer (5 -> 4)"
    model = pygat.GAT(nfeat=5, nhid=4, nclass=3, dropout=0.6, alpha=0.2, nheads=2)
    assert model.attentions == [model.attention_0, model.attention_1] and model.dropout == 0.6
    assert repr(model).splitlines() == [
        "GAT(",
        "  (attention_0): GraphAttentionLayer (5 -> 4)",
        "  (attention_1): GraphAttentionLayer (5 -> 4)",
        "  (out_att): GraphAttentionLayer (8 -> 3)",
        ")",
    ]


def test_special_spmm_is_a_differentiable_sparse_product():
    indices, values, b = torch.tensor([[0, 0, 2], [1, 3, 1]]), leaf(3), leaf(4, 2)
    ours = build("SpGraphAttentionLayer").special_spmm(indices, values, torch.Size([3, 4]), b)
    assert_same_with_gradients(ours, b.new_zeros(3, 4).index_put(tuple(indices), values) @ b, [values, b])


@every_class
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.bool,
        torch.Tensor.long,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        Graph.from_adjacency,
    ],
)
@pytest.mark.parametrize("nodes", [2, 9])  # an integer 2×2 adjacency has the shape of an edge_index
def test_every_form_of_adjacency(name, form, nodes):
    adj = (adjacency(nodes) != 0).float()
    assert_twins_agree(*twins(name), leaf(nodes, 5), adj, form(adj))


@every_class
def test_sparse_features(name):
    (ours, plain), x, adj = twins(name), torch.randn(9, 5).double().relu(), adjacency(9)
    out = ours(x.to_sparse_csr(), adj)
    assert_same_with_gradients(out, plain(x, adj), list(ours.parameters()), list(plain.parameters()))


@every_class
def test_a_batch_of_features_shares_the_adjacency(name):
    (ours, plain), x, adj = twins(name), leaf(2, 9, 5), adjacency(9)
    assert_same_with_gradients(ours(x, adj), torch.stack([plain(sample, adj) for sample in x]), [x])


@every_class
def test_training_outputs_are_distributed_as_the_originals(name):
    (ours, plain), x, adj = twins(name, dropout=0.4), torch.randn(6, 5).double(), adjacency(6)
    with torch.no_grad():
        a = ours(x.expand(3000, 6, 5), adj)
        b = torch.func.vmap(plain, (0, None), randomness="different")(x.expand(3000, 6, 5), adj)
    centre = b.mean(0)
    for first, second in ((a, b), ((a - centre).abs(), (b - centre).abs())):
        error = ((first.var(0) + second.var(0)) / 3000).sqrt()
        assert ((first.mean(0) - second.mean(0)).abs() < 5 * error).all()


@both_models
def test_a_model_looks_up_one_graph_and_makes_one_call_for_each_layer(name, monkeypatch):
    calls = []

    def record(function, tensor_of):
        original = getattr(pygat, function)

        def recorded(*args, **options):
            calls.extend([] if isinstance(args[0], Graph) else [tuple(tensor_of(args).shape)])
            return original(*args, **options)

        monkeypatch.setattr(pygat, function, recorded)

    record("adjacency_graph", lambda args: args[0])
    record("layer", lambda args: args[0].att)
    build(name, dropout=0.5)(torch.randn(9, 5), torch.eye(9))
    assert calls == [(9, 9), (3, 4), (1, 6)]


def halve_input(module, arguments):
    assert isinstance(arguments[1], torch.Tensor)
    return arguments[0] / 2, arguments[1]


def other_slope(head):
    head.alpha = 0.7
    if hasattr(head, "leakyrelu"):
        head.leakyrelu.negative_slope = 0.7


CHANGES = {
    "forward hook": lambda head: head.register_forward_hook(lambda module, arguments, out: 2 * out),
    "forward pre-hook": lambda head: head.register_forward_pre_hook(halve_input),
    "backward hook": lambda head: head.register_full_backward_hook(lambda _, into, out: (2 * into[0], None)),
    "backward pre-hook": lambda head: head.register_full_backward_pre_hook(lambda _, out: (2 * out[0],)),
    "patched forward": lambda head: setattr(
        head, "forward", lambda x, adj: -type(head).forward(head, x, adj)
    ),
    "no ELU": lambda head: setattr(head, "concat", False),
    "other slope": other_slope,
}


@both_models
@pytest.mark.parametrize("part", ["attention_1", "out_att"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_head_takes_effect(name, part, change):
    models = twins(name)
    for model in models:
        CHANGES[change](getattr(model, part))
    assert_twins_agree(*models, leaf(9, 5), adjacency(9))


@both_models
def test_forward_uses_the_heads_in_the_list(name):
    (ours, plain), x, adj = twins(name), leaf(9, 5), adjacency(9)
    ours.attentions.reverse()
    plain.names.reverse()
    assert_close(ours(x, adj), plain(x, adj), **EXACT)
    ours.attentions[1] = plain.attention_1 = plain.head(5, 4, 0.0, 0.9).double()
    assert_close(ours(x, adj), plain(x, adj), **EXACT)


@both_models
def test_one_head_can_train_while_the_others_evaluate(name):
    model, x, adj = build(name, dropout=0.5).eval(), torch.randn(9, 5), adjacency(9)
    model.attention_2.train()
    assert not torch.equal(model(x, adj), model(x, adj))


@both_models
def test_global_hooks_see_every_head(name):
    model, seen = build(name), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.randn(9, 5), adjacency(9))
    assert set(seen) == set(model.modules())


@every_class
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_parameters(name, clone):
    ours, plain = twins(name)
    assert_twins_agree(clone(ours), plain, leaf(9, 5), adjacency(9))


@every_class
@pytest.mark.parametrize("training", [False, True])
def test_autocast(name, training):
    # A rate so small that nothing is dropped still takes the code that drops.
    module, x, adj = build(name, dropout=1e-7).train(training), torch.randn(9, 5), adjacency(9)
    with torch.autocast("cpu", torch.bfloat16):
        out = module(x, adj)
    expected = module(x, adj)
    assert (out - expected).norm() < 2 * torch.finfo(torch.bfloat16).eps * expected.norm()
    for gradient in torch.autograd.grad(out.sum(), list(module.parameters())):
        assert gradient.dtype == torch.float32 and gradient.isfinite().all()


@both_models
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_to_one_graph_for_every_size(name, dropout):
    model = build(name, dropout=dropout).double()
    model.dropout = 0.0  # compiled code draws other masks for the features
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for adj in (adjacency(9), adjacency(14), adjacency(17).abs()):
        x, results = leaf(len(adj), 5), []
        for run in (compiled, model):
            torch.manual_seed(1)
            results.append(run(x, adj))
        assert_same_with_gradients(*results, [x, *model.parameters()])


@every_class
@pytest.mark.parametrize(
    ("x", "adj", "error", "message"),
    [
        (torch.ones(3, 4), torch.eye(3), ValueError, r"must have shape \[..., rows, 5\]"),
        (torch.ones(3, 5).double(), torch.eye(3), TypeError, "is torch.float64"),
        ([[1.0] * 5], torch.eye(1), TypeError, "must be a tensor"),
        (torch.ones(3, 5), torch.eye(4), ValueError, "adj"),
        (torch.ones(3, 5), torch.ones(4), ValueError, "adj"),
        (torch.ones(3, 5), "cora", TypeError, "adj"),
    ],
)
def test_bad_inputs_are_named(name, x, adj, error, message):
    with pytest.raises(error, match=message):
        build(name)(x, adj)


@every_class
@pytest.mark.parametrize(("option", "value"), [("dropout", 1.5), ("alpha", float("inf")), ("features", -1)])
def test_bad_settings_are_named(name, option, value):
    with pytest.raises(ValueError, match="feat" if option == "features" else option):
        build(name, **{option: value})


def test_the_model_learns_three_communities():
    labels = torch.arange(150) % 3
    features = nn.functional.one_hot(labels, 16) + 0.5 * torch.randn(150, 16)
    adj = (torch.rand(150, 150) < 0.2) * (labels[:, None] == labels) + torch.eye(150)
    model = pygat.GAT(nfeat=16, nhid=8, nclass=3, dropout=0.6, alpha=0.2, nheads=8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.nll_loss(model(features, adj)[:60], labels[:60]).backward()
        optimizer.step()
    assert (model.eval()(features, adj).argmax(1) == labels)[60:].float().mean() > 0.9
