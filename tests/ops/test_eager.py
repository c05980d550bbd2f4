"""The operations that make an eager step on the CPU faster, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.backends import cpu
from fastgat.backends.cpu import features
from fastgat.nn.edges import means_on_loops
from fastgat.ops import linear
from fastgat.ops.elu import elu
from fastgat.ops.projected_attention import LayerInputs, projected_attention
from tests.problems import hub_graph, random_edges


@pytest.fixture(params=cpu.instruction_sets())
def isa(request):
    with cpu.use_instruction_set(request.param):
        yield


def differentiate(function, tensors, dtype):
    leaves = [t if t is None else t.to(dtype, copy=True).requires_grad_() for t in tensors]
    torch.manual_seed(1)
    out = function(*leaves)
    grads = torch.autograd.grad(out, [t for t in leaves if t is not None], torch.randn(out.shape).to(dtype))
    return [t.double() for t in (out.detach(), *grads)]


@pytest.mark.parametrize("alpha", [1.0, 0.3])
def test_elu_is_right_to_a_few_ulps_at_every_size(isa, alpha):
    sizes = torch.logspace(-30, 1.9, 20_001)
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, -1e30, 1e30])])
    ours = differentiate(lambda x: elu(x, alpha), [x], torch.float32)
    out, grad = differentiate(lambda x: F.elu(x, alpha), [x], torch.float64)
    assert_close(ours[0], out, rtol=4 * torch.finfo().eps, atol=0)
    # An ulp of the exponent's argument is |x| ulps of its result.
    assert ((ours[1] - grad).abs() <= torch.finfo().eps * (4 + x.abs().clamp(max=99)) * grad.abs()).all()
    assert elu(torch.tensor([torch.nan]), alpha).isnan().all()


def test_elu_and_linear_have_second_derivatives(monkeypatch):
    monkeypatch.setattr(linear, "_MIN_ELEMENTS", 0)
    tensors, results = (torch.randn(9, 5), torch.randn(4, 5)), []
    for activate, multiply in ((elu, linear.linear), (F.elu, F.linear)):
        x, weight = (t.clone().requires_grad_() for t in tensors)
        out = activate(multiply(x, weight), 1.0)
        first = torch.autograd.grad(out.sum(), (x, weight), retain_graph=True)
        (d_x,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        results.append((out, first, torch.autograd.grad(d_x.square().sum(), (x, weight))))
    assert results[0][0].grad_fn.next_functions[0][0].name() == "FusedLinearBackward"
    assert_close(*results)


def make_layer(nodes, edge_index, heads, width, averages=False, features=3, loops=True, dropout=0.3):
    graph, row = Graph.from_edge_index(edge_index, nodes, self_loops=loops), heads * width
    att = torch.randn(3, 1, heads, width) / width**0.5
    tensors = [torch.randn(nodes, row), att[0], att[1], torch.randn(width if averages else row)]
    if features:
        tensors += [
            torch.randn(edge_index.shape[1], features),
            torch.randn(row, features) / features**0.5,
            att[2],
        ]

    def ours(*tensors):
        return projected_attention(LayerInputs(*tensors), graph, averages, 0.1, dropout)

    def apart(value, att_src, att_dst, bias, attr=None, matrix=None, att_edge=None):
        value, options = value.view(-1, heads, width), {"negative_slope": 0.1, "dropout": dropout}
        if features:
            projected = F.linear(means_on_loops(attr, graph) if loops else attr, matrix)
            options["edge_score"] = (projected.view(-1, heads, width) * att_edge).sum(-1)
        with fastgat.use_backend("reference"):
            out = fastgat.gat_attention(
                value, (value * att_src).sum(-1), (value * att_dst).sum(-1), graph, **options
            )
        return (out.mean(1) if averages else out.flatten(1)) + bias

    return ours, apart, tensors


@pytest.mark.parametrize(
    ("edges", "averages", "features", "loops"),
    [(600, False, 3, True), (2000, True, 37, False), (900, True, 0, True)],
)
@pytest.mark.parametrize(("heads", "width"), [(1, 7), (2, 1), (3, 20), (4, 48), (8, 8), (11, 31), (2, 160)])
def test_projected_attention_equals_its_steps_taken_apart(
    isa, heads, width, edges, averages, features, loops
):
    ours, apart, tensors = make_layer(
        301, random_edges(301, 301, edges), heads, width, averages, features, loops
    )
    exact = differentiate(apart, tensors, torch.float64)
    if width >= 8:
        assert_close(differentiate(ours, tensors, torch.float64), exact, rtol=1e-11, atol=1e-11)
    plain = differentiate(apart, tensors, torch.float32)
    for single, torchs, truth in zip(differentiate(ours, tensors, torch.float32), plain, exact, strict=True):
        allowed = 3 * (torchs - truth).abs().max() + 4 * torch.finfo().eps * truth.abs().max().clamp(min=1)
        assert (single - truth).abs().max() <= allowed


def test_projected_attention_has_second_derivatives_and_an_output_that_may_be_edited():
    ours, _, tensors = make_layer(4, random_edges(4, 4, 7), 2, 8, features=2, dropout=0.0)
    leaves = [t.double().requires_grad_() for t in tensors]
    assert torch.autograd.gradgradcheck(ours, leaves, fast_mode=True)
    assert torch.autograd.gradcheck(lambda *given: ours(*given).mul_(3), leaves, fast_mode=True)
    eager, differentiable = (
        torch.autograd.grad(ours(*leaves).sum(), leaves, create_graph=c) for c in (False, True)
    )
    assert_close(eager, differentiable)


def test_projected_attention_gives_the_same_bits_at_any_thread_count():
    ours, _, tensors = make_layer(900, hub_graph([2100], 900).edge_index, 4, 16)
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(differentiate(ours, tensors, torch.float32))
    torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("position", range(7))
def test_projected_attention_declines_a_tensor_that_does_not_fit(position):
    ours, _, tensors = make_layer(5, random_edges(5, 5, 12), 2, 3)
    for unfit in (tensors[position][..., :1], tensors[position].double()):
        assert ours(*tensors[:position], unfit, *tensors[position + 1 :]) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_non_zeros_are_listed_row_by_row_up_to_the_limit(isa, dtype):
    x = (torch.randn(900, 1001) * (torch.rand(900, 1001) < 0.05)).to(dtype)[:, 3:]  # some zeros are negative
    count = int(x.count_nonzero())
    entries, values = features.non_zeros(x, count)
    assert torch.equal(entries.long(), x.nonzero().t().flip(0)) and torch.equal(values, x[x != 0])
    assert features.non_zeros(x, count - 1) is None


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("nodes", [(30, 30), (20, 30), (30, 20)], ids=str)
def test_a_new_loop_gets_the_mean_of_its_nodes_other_edges(nodes):
    edges, attr = random_edges(*nodes, 200), torch.randn(200, 3, dtype=torch.float64)
    kept = edges[0] != edges[1]
    means = (
        torch.zeros(nodes[1], 3)
        .double()
        .index_reduce_(0, edges[1, kept], attr[kept], "mean", include_self=False)
    )
    graph = Graph.from_edge_index(edges, nodes, self_loops=True)
    assert_close(
        features.features_with_loops(attr, graph._rows()), torch.cat([attr[kept], means[: min(nodes)]])
    )
