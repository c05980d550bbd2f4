"""Layers that a careless rewrite gets wrong. Fused or not, each gives its author's result."""

import copy
import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastgat
from tests.swap import layers
from tests.swap.helpers import NODES, assert_same, features, fused_calls, graph, largest_saved, pair
from tests.swap.layers import Dense, Flat, variant

pytestmark = pytest.mark.quick_on_oldest


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class WrongProduct(layers.SparseProduct):
    @staticmethod
    def backward(ctx, grad):
        return tuple(None if part is None else 2 * part for part in layers.SparseProduct.backward(ctx, grad))


def scripted(e):
    return torch.jit.CompilationUnit("def f(e: Tensor):\n    return e.sin() * 2\n").f(e)


def weights(function):
    return variant("Weights", normalise=lambda self, e, adj: function(partial(Dense.normalise, self), e, adj))


def mixing(function):
    return variant("Mixing", Flat, mix=function)


def edited_through_a_view(softmax, e, adj):
    e.diagonal().add_(1)
    return softmax(e, adj)


def edited_through_data(softmax, e, adj):
    e = e * 1
    e.data.masked_fill_(adj < 0, -3)
    return softmax(e, adj)


def masked_through_data(softmax, e, adj):
    e = e * 1
    e.data.masked_fill_((adj == 0) & (LOOPS == 0), -math.inf)
    return torch.dropout(e.softmax(-1), 0.5, train=False)


def edited_without_grad(softmax, e, adj):
    e = e * 1
    with torch.no_grad():
        e -= 1
    return softmax(e, adj)


def assigned_by_mask(softmax, e, adj):
    e = e * 1
    e[adj == 0] = -1e9
    return e.softmax(-1)


def adjacency_edited_early(softmax, e, adj):
    adj = adj.clone()
    attention = softmax(e, adj)
    adj.fill_(1)
    return attention


def edited_after_use(softmax, e, adj):
    later = e * 2
    e.cumsum(0)
    e.zero_()
    return softmax(later, adj)


def expanded_then_edited(softmax, e, adj):
    row = torch.linspace(0, 1, len(adj), dtype=e.dtype)
    view = row.expand(adj.shape)
    before = e + view
    row.mul_(3)
    return softmax(before + view, adj)


def first_read_without_grad(self, attention, wh):
    with torch.no_grad():
        self.largest = float(attention.max())
    return attention @ wh


def alone_keeps_itself(self, attention, wh):
    out = attention @ wh
    return torch.where(out.isnan(), wh, out)


def padded_by_a_product(softmax, e, adj):
    is_real = (torch.arange(len(adj)) > 0).to(e.dtype)
    return (e + (1 - is_real[:, None] * is_real) * -1e4).softmax(-1)


def filled(e, adj):
    return e.masked_fill(adj == 0, -1e9)


def written_through_a_mask(softmax, e, adj):
    scores, mask = torch.full_like(e, -9e15), adj > 0
    scores[mask] = 2 * e[mask].tanh()
    return scores.softmax(1)


def masked_where_scores_are_zero(softmax, e, adj):
    e = e * adj
    e.data.masked_fill_(e.data.eq(0), -math.inf)
    return e.softmax(-1)


def by_kind_of_edge(softmax, e, adj):
    scores = torch.where(adj == 0.5, e, -9e15 * torch.ones_like(e))
    return torch.where(adj < 0, 2 * e.tanh(), scores).softmax(-1)


def divided_last(self, h, adj):
    wh = h @ self.W
    mass = self.score(wh).exp() * adj.abs()
    return mass @ wh / (mass.sum(1, keepdim=True) + 1e-6)


def hooked(self, attention, wh):
    attention.register_hook(lambda grad: 3 * grad)
    return attention @ wh


def wrong_sparse():
    layer = layers.Sparse()
    layer.product = variant("Wrong", nn.Module, forward=lambda self, *args: WrongProduct.apply(*args))()
    return layer


LOOPS = torch.eye(NODES)
# The layer, and whether it is fused.
TRAPS = {
    "custom Function": (weights(lambda f, e, adj: f(Halved.apply(e), adj)), False),
    "custom Function on the weights": (mixing(lambda self, a, wh: Halved.apply(a) @ wh), False),
    "a sparse product with another gradient": (wrong_sparse, False),
    "TorchScript": (weights(lambda f, e, adj: f(scripted(e), adj)), False),
    "edited through a view": (weights(edited_through_a_view), False),
    "edited through data": (weights(edited_through_data), False),
    "masked through data": (weights(masked_through_data), True),
    "a fill for each pair": (
        weights(lambda f, e, adj: e.where(adj > 0, -1e9 * (LOOPS * 0 + 1)).softmax(1)),
        None,
    ),
    "a fill of ones": (
        weights(lambda f, e, adj: e.where(adj > 0, -1e9 * torch.ones(NODES, NODES)).softmax(1)),
        True,
    ),
    "PReLU": (weights(lambda f, e, adj: f(F.prelu(e, torch.tensor([0.3], dtype=e.dtype)), adj)), True),
    "edited without grad": (weights(edited_without_grad), False),
    "assigned by a mask": (weights(assigned_by_mask), True),
    "adjacency edited before the sum": (weights(adjacency_edited_early), True),
    "scores edited after their use": (weights(edited_after_use), None),
    "an expanded tensor edited": (weights(expanded_then_edited), None),
    "first read without grad": (mixing(first_read_without_grad), True),
    "half detached": (weights(lambda f, e, adj: f((e + e.detach()) / 2, adj)), True),
    "detached weights": (mixing(lambda self, a, wh: a.detach() @ wh), True),
    "symmetrised": (weights(lambda f, e, adj: f(e + e.T, adj + adj.T)), True),
    "loops added": (weights(lambda f, e, adj: f(e, adj.abs() + LOOPS)), True),
    "scores times adjacency": (weights(lambda f, e, adj: f(e * adj, adj)), True),
    "a maximum with its places": (weights(lambda f, e, adj: f(e - e.flatten().max(0)[0], adj)), None),
    "arguments by name": (weights(lambda f, e, adj: torch.softmax(input=e, dim=1)), True),
    "clamped": (weights(lambda f, e, adj: f(e.clamp(max=0.5), adj)), True),
    "scores below the fill": (
        weights(lambda f, e, adj: f(e - 1e16 * LOOPS[0, :, None].double(), adj)),
        False,
    ),
    "a fill of zero": (partial(Flat, fill=0.0), False),
    "padding by a product": (weights(padded_by_a_product), None),
    "the best sources": (
        weights(lambda f, e, adj: f(e.masked_fill(e < e.topk(3)[0][:, 2:], -9.0), adj)),
        False,
    ),
    "squared weights": (mixing(lambda self, a, wh: (a * a) @ wh), None),
    "two hops": (mixing(lambda self, a, wh: a @ (a @ wh)), True),
    "transposed weights": (mixing(lambda self, a, wh: a.T @ wh), None),
    "NaN replaced": (lambda: mixing(alone_keeps_itself)(fill=-math.inf), None),
    "NaN cleaned": (lambda: mixing(lambda self, a, wh: a.nan_to_num() @ wh)(fill=-math.inf), True),
    "scores through a mask": (weights(written_through_a_mask), True),
    "the mask from the scores": (weights(masked_where_scores_are_zero), True),
    "a score for each kind of edge": (weights(by_kind_of_edge), True),
    "logsumexp": (weights(lambda f, e, adj: ((e := filled(e, adj)) - e.logsumexp(1, True)).exp()), True),
    "log_softmax": (weights(lambda f, e, adj: filled(e, adj).log_softmax(-1).exp()), True),
    "einsum with a tuple": (mixing(lambda self, a, wh: torch.einsum("ts,sc->tc", (a, wh))), True),
    "along the targets, most pairs": (weights(lambda f, e, adj: filled(e, adj < 0.9).softmax(0)), True),
    "along the targets, all pairs": (weights(lambda f, e, adj: e.softmax(0)), True),
    "divided last": (variant("Late", forward=divided_last), True),
    "entropy": (mixing(lambda self, a, wh: (a * a.log()) @ wh), False),
    "an assertion": (mixing(layers.asserting), True),
    "a hook on the weights": (mixing(hooked), None),
    "NumPy reads the weights": (mixing(lambda self, a, wh: a @ wh * a.detach().numpy().max()), False),
    "degrees": (mixing(lambda self, a, wh: a @ wh / (1 + (a > 0).sum(1, keepdim=True))), True),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_gives_the_authors_result(name):
    make, is_fused = TRAPS[name]
    plain, fast = pair(make)
    assert_same(plain, fast, features(), graph(), fused=is_fused, equal_nan=name == "entropy")
    if make is not wrong_sparse:  # it asserts that no row is empty
        x, adj = features(), graph(empty=True)
        assert_same(plain, fast, x, adj, fused=None, equal_nan=True)
    if is_fused is False:
        assert ".py:" in fastgat.fusion_report(fast)[0].reason


class Keeping(Flat):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, h, adj):
        wh = h @ self.W
        self.attention = self.normalise(self.scale * self.score(wh), adj) * adj
        return self.mix(self.attention, wh)


def test_stored_attention_is_a_plain_tensor_that_dlpack_reads():
    (plain, fast), x, adj = pair(Keeping), features(), graph()
    assert_same(plain, fast, x, adj)
    assert type(fast.attention) is torch.Tensor
    assert_close(torch.from_dlpack(fast.attention.detach()), plain.attention)


def test_a_layer_with_stored_attention_can_be_copied_and_saved():
    (plain, fast), x, adj, file = pair(Keeping), features(), graph(), io.BytesIO()
    with torch.no_grad():
        plain(x, adj), fast(x, adj)
        copied = copy.deepcopy(fast)
        fast(x, adj)
    torch.save(fast, file)
    for layer in (copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert type(layer.attention) is torch.Tensor
        assert_close(layer.attention, plain.attention)


def test_the_gradient_of_the_loss_for_stored_attention_is_the_originals():
    x, adj, found = features(), graph(), []
    for layer in pair(Keeping):
        loss = layer(x, adj).square().sum()
        (direct,) = torch.autograd.grad(loss, layer.attention, retain_graph=True)
        layer.attention.retain_grad()
        loss.backward()
        found.append((direct, layer.attention.grad, layer.W.grad))
    assert_close(*found)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["around the layer", "inside it"])
def test_a_checkpoint_repeats_the_same_dropout(reentrant, inside):
    run = partial(checkpoint, use_reentrant=reentrant)
    kind = (
        variant("Saving", Flat, forward=lambda self, h, adj: run(Flat.forward, self, h, adj))
        if inside
        else Flat
    )
    layer, x, adj = pair(partial(kind, slope=1.0))[1].train(), features(), graph()
    nn.init.zeros_(layer.a)
    # With equal scores the layer before its ELU is linear in x, and its gradient shows the mask.
    out = layer(x, adj) if inside else run(layer, x, adj)
    total = torch.where(out > 0, out, (1 + out).log()).sum()
    total.backward()
    assert_close((x.grad * x).sum(), total)
    assert bool(fused_calls(layer)) != inside


def test_two_hops_share_one_mask_of_dropout():
    def forward(self, h, adj):
        wh = h @ self.W
        attention = F.dropout(self.normalise(self.score(wh), adj), 0.5)
        return attention @ (attention @ wh), attention, wh

    out, attention, wh = pair(variant("Hops", forward=forward))[1](features(), graph(empty=True))
    assert_close(out, attention @ (attention @ wh))


def test_second_derivatives_are_the_originals():
    x, adj, found = features(), graph(), []
    for layer in pair(weights(lambda f, e, adj: f(e.tanh(), adj))):
        (grad,) = torch.autograd.grad(layer(x, adj).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), list(layer.parameters())))
    assert_close(*found)


def test_scores_of_one_module_and_the_sum_of_another_are_fused_at_every_call():
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = variant("Scores", forward=lambda self, h: Dense.score(self, h @ self.W))()
            self.sum = variant("Sum", forward=lambda self, e, h, adj: self.normalise(e, adj) @ h)()

        def forward(self, h, adj):
            return self.sum(self.scores(h), h, adj)

    models = pair(Whole)
    for _ in range(2):
        assert_same(*models, features(), graph())
    assert [(row.name, row.fused_calls) for row in fastgat.fusion_report(models[1])][-1] == ("sum", 2)
    for model in models:  # the parent's capture sees a change in a child
        model.scores.act.negative_slope, model.sum.fill = 0.6, -1e5
        model.scores.a = nn.Parameter(torch.linspace(-1, 1, 8).double()[:, None])
    assert_same(*models, features(), graph())


def test_a_gaussian_basis_in_the_parent_does_not_stop_its_child():
    class Geometric(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.mix = Flat(), nn.Linear(3, 5)

        def forward(self, h, adj):
            distances = torch.cdist(h, h).detach()[..., None]
            basis = (-((distances - torch.arange(3)) ** 2)).exp()
            return self.layer(h + self.mix(basis.mean(1)), adj)

    models = pair(Geometric, strict=True)
    assert_same(*models, features(), graph())
    assert fastgat.fusion_report(models[1]) == [("layer", 1, 0, "")]


def test_weights_that_are_sliced_for_each_head_are_fused():
    def forward(self, h, adj):
        z = h @ self.w
        e = F.leaky_relu(z @ self.left + (z @ self.right).mT, 0.2)
        attention = self.drop(filled(e, adj).softmax(-1))
        return torch.cat([attention[k] @ z[k] for k in range(3)], 1)

    plain, fast = pair(variant("Sliced", layers.Heads, forward=forward), strict=True)
    assert_same(plain, fast, features(), graph())
    assert largest_saved(fast.train(), features(nodes=200), graph(nodes=200, density=0.02)) < 200 * 200 / 4


def test_a_result_keeps_the_strides_on_which_a_later_view_relies():
    mix = mixing(lambda self, a, wh: (wh.t() @ a.t()).view(-1))
    assert_same(*pair(mix), features(), graph())


def test_degrees_that_are_edited_in_place_are_read_after_the_edit():
    class Normalised(nn.Module):
        def forward(self, x, edges):
            src, dst = edges
            weights = (x[src] * x[dst]).sum(1).sigmoid()
            scale = x.new_ones(len(x)).index_add(0, dst, weights).pow_(-0.5)
            return torch.zeros_like(x).index_add(
                0, dst, (scale[src] * weights * scale[dst])[:, None] * x[src]
            )

    assert_same(*pair(Normalised), features(), torch.randint(NODES, (2, 200)))


def test_a_sum_in_place_reaches_a_view_that_was_taken_before():
    class Summing(nn.Module):
        def forward(self, x, edges):
            out = torch.zeros_like(x)
            view = out.t()
            out.index_add_(0, edges[1], x[edges[0]]).mul_(2)
            return view

    assert_same(*pair(Summing), features(), torch.randint(NODES, (2, 200)))


def test_an_input_may_be_edited_between_forward_and_backward():
    class Summing(nn.Module):
        def forward(self, x, edges):
            return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])

    leaf, edges, grads = features(), torch.randint(NODES, (2, 200)), []
    for layer in (models := pair(Summing)):
        x = leaf * 2
        x += layer(x, edges)
        grads.append(torch.autograd.grad(x.square().sum(), leaf))
    assert_close(*grads)
    assert fused_calls(models[1]) == 1


@pytest.mark.parametrize("first", [-3, NODES], ids=["negative", "out of range"])
def test_an_unusual_index_does_what_it_does_in_the_original(first):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x, edges):
            self.calls += 1
            return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])

    (plain, fast), edges = pair(Counting), torch.randint(NODES, (2, 200))
    edges[0, 0] = first
    if first < 0:
        assert_same(plain, fast, features(), edges, fused=0)
    else:
        with pytest.raises(IndexError, match="out of bounds"):
            fast(features(), edges)
    assert fast.calls == 1
