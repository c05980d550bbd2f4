"""What the operators promise beyond their formula."""

import pytest
import torch

import fastgat
from fastgat import Graph
from tests.probes import forbid_the_reference
from tests.problems import (
    TERMS,
    assert_same_bits_at_any_thread_count,
    every_score,
    hub_graph,
    make_problem,
    random_graph,
)


def as_function(problem):
    def function(*tensors):
        torch.manual_seed(3)
        return problem(**dict(zip(problem.tensors, tensors, strict=True)))

    return function, [tensor.requires_grad_() for tensor in problem.tensors.values()]


@every_score
@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("terms", [(), TERMS], ids=["plain", "terms"])
@pytest.mark.redundant("triton", "dropout only adds code", where=lambda terms, dropout: terms and not dropout)
def test_gradcheck(target, score, dropout, terms):
    options = {"dtype": torch.float64, "dropout": dropout, "terms": terms, "return_attention": bool(terms)}
    problem = make_problem(random_graph(4, 3, 7, target.device), 2, 3, score=score, channels=2, **options)
    assert torch.autograd.gradcheck(*as_function(problem), fast_mode=target.is_slow)


@every_score
def test_gradgradcheck(target, score):
    options = {"dtype": torch.float64, "dropout": 0.4, "terms": TERMS, "return_attention": True}
    problem = make_problem(random_graph(4, 3, 6, target.device), 2, 2, score=score, channels=2, **options)
    # The reference, which gives second derivatives, adds with atomics on a GPU.
    assert torch.autograd.gradgradcheck(*as_function(problem), fast_mode=True, nondet_tol=1e-12)


@pytest.mark.native
@every_score
@pytest.mark.parametrize("terms", [(), TERMS], ids=["plain", "terms"])
@pytest.mark.redundant(
    "cuda",
    "the host's threads do not affect its kernels",
    where=lambda score, terms: not (terms and score == "gat"),
)
def test_same_bits_at_any_thread_count(target, score, terms):
    graph = hub_graph([3000, 9000], 1500, target.device)
    problem = make_problem(graph, 8, 8, score=score, terms=terms, batch=(3,), dropout=0.5)
    if terms:
        problem.tensors["edge_bias"] = problem.tensors["edge_bias"][0, :, :1]
    assert_same_bits_at_any_thread_count(problem)


@every_score
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("heads", "width"), [(8, 8), (3, 9), (1, 7)])
def test_a_bad_node_reaches_only_its_neighbours(target, score, poison, heads, width):
    problem = make_problem(random_graph(9, 9, 20, target.device), heads, width, score=score)
    (clean,) = problem()
    src, dst = problem.graph.edge_index
    head = heads // 2
    reached = torch.isin(torch.arange(9, device=target.device), dst[src == src[0]])
    for name in {"gat": ("value", "score_src"), "gatv2": ("x_src",), "dot": ("value", "key")}[score]:
        tensor = problem.tensors[name].clone()
        tensor[src[0], head] = tensor[0] = poison  # node 0 has no edge
        (out,) = problem(**{name: tensor})
        # An infinite key may give a score of -inf, which removes its edge.
        assert not out[reached, head].isfinite().any() or (name, poison) == ("key", torch.inf)
        out[reached, head] = clean[reached, head]
        assert torch.equal(out, clean)


@every_score
def test_a_fully_masked_row_gives_zeros_and_zero_gradients(target, score):
    problem = make_problem(
        random_graph(device=target.device), score=score, terms=TERMS, return_attention=True
    )
    problem.tensors["edge_bias"].fill_(-torch.inf)
    for name, result in problem.differentiate().items():
        assert (result == 0).all(), name


@every_score
def test_the_output_may_be_edited_in_place(target, score):
    function, leaves = as_function(make_problem(random_graph(device=target.device), score=score))
    elu = torch.nn.functional.elu
    grads = [torch.autograd.grad(elu(function(*leaves)[0], inplace=flag).sum(), leaves) for flag in (0, 1)]
    torch.testing.assert_close(*grads)


@every_score
def test_what_is_saved_does_not_grow_with_the_edges(target, score):
    def saved_bytes(edges):
        graph, sizes = random_graph(count=edges, device=target.device), []
        function, leaves = as_function(make_problem(graph, score=score, dropout=0.5))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            function(*leaves)
        return sum(sizes)

    # From some degree on, a backend may save sums for each target.
    assert 0 < saved_bytes(10) <= saved_bytes(100) == saved_bytes(300)


def test_backward_runs_where_its_forward_did(target, monkeypatch):
    function, leaves = as_function(make_problem(random_graph(device=target.device)))
    (out,) = function(*leaves)
    forbid_the_reference(monkeypatch)
    with fastgat.use_backend("reference"):
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), leaves))


def test_each_call_drops_other_edges(target):
    problem = make_problem(random_graph(device=target.device), dropout=0.5)
    assert not torch.equal(problem()[0], problem()[0])


@pytest.mark.native
@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_dropout_is_independent_across_samples_edges_and_heads(target, rate):
    count = 50_000
    graph = Graph.from_edge_index(torch.arange(count, device=target.device).expand(2, -1), count)
    problem = make_problem(graph, 8, 1, batch=(3,), dropout=rate, return_attention=True)
    dropped = (problem()[1] == 0).double().transpose(1, 2).flatten(0, 1)
    shifted = torch.cat([dropped[:1].roll(lag, 1) for lag in (1, 2, 3, 8, 256, 4096)])
    noise = 5 / count**0.5
    assert (dropped.mean(1) - rate).abs().max() < noise / 2
    assert torch.cat([dropped, shifted]).corrcoef().fill_diagonal_(0).abs().max() < noise


@every_score
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_node_without_edges_reaches_no_result(target, score, poison):
    problem = make_problem(random_graph(device=target.device), 8, 8, score=score)
    clean = problem.differentiate()
    for name, tensor in problem.tensors.items():
        if name != "att":
            tensor[0] = poison
    torch.testing.assert_close(problem.differentiate(), clean, rtol=0, atol=0)
