"""`aggregate` on every backend."""

import pytest
import torch

import fastgat
from fastgat import Graph, aggregate
from tests.problems import DTYPES, Problem, assert_matches_reference, hub_graph, random_graph

every_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
weighted_or_not = pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])


class Aggregation(Problem):
    def __call__(self, **replaced):
        return (aggregate(graph=self.graph, **self.options, **{**self.tensors, **replaced}),)


def make(graph, width, reduce, weighted, batch=(), dtype=torch.float32):
    """For "max", numbers lie on a grid: ties are common, and products are exact, so every dtype sees them."""

    def normal(*shape):
        tensor = torch.randn(shape)
        return ((tensor * 8).round() / 8 if reduce == "max" else tensor).to(graph.device, dtype)

    tensors = {"value": normal(*batch, graph.num_src, width)}
    if weighted:
        edges = (graph.num_dst, graph.num_src) if graph.is_dense else (graph.num_edges,)
        tensors["edge_weight"] = normal(*batch, *edges)
    return Aggregation(graph, tensors, {"reduce": reduce})


@every_reduction
@weighted_or_not
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.quick_on_arm
def test_dtypes(target, reduce, weighted, dtype):
    assert_matches_reference(make(random_graph(device=target.device), 19, reduce, weighted, dtype=dtype))


@every_reduction
def test_widths(target, reduce):
    graph = random_graph(5, 4, 13, target.device)
    for width in (0, 1, 8, 33, 150) if target.is_slow else (0, 1, 7, 8, 12, 16, 33, 64, 100, 128, 150, 300):
        assert_matches_reference(make(graph, width, reduce, width % 2 == 0))


@every_reduction
@pytest.mark.parametrize("lead", [(), (1, 1), (2, 1), (2, 2)], ids=str)
def test_batches_and_strides(target, reduce, lead):
    problem = make(random_graph(5, 4, 13, target.device), 20, reduce, True, batch=(2, 2))
    value, weight = problem.tensors.values()
    weight = weight[: lead[0], : lead[1]] if lead else weight[0, 0].repeat_interleave(2)[::2]
    value = value[..., 1:12] if lead else value.mT.contiguous().mT
    problem.tensors = {"value": value, "edge_weight": weight}
    assert_matches_reference(problem)


@every_reduction
@pytest.mark.parametrize("masks", [(), (2,)], ids=["one_mask", "a_mask_each"])
@pytest.mark.parametrize("shared_weight", [False, True])
def test_dense_graphs(target, reduce, masks, shared_weight):
    adj = torch.rand(*masks, 4, 5, device=target.device) < 0.5
    adj[..., 1, :] = adj[..., 0, 0] = False
    problem = make(Graph.from_adjacency(adj), 9, reduce, True, batch=(2,))
    problem.tensors["edge_weight"][..., 0, 0] = torch.nan  # off the edges, it may hold anything
    if shared_weight:
        problem.tensors["edge_weight"] = problem.tensors["edge_weight"][0]
    assert_matches_reference(problem)


@every_reduction
@pytest.mark.parametrize("sizes", [(3, 2), (0, 2), (3, 0)], ids=str)
def test_no_edges(target, reduce, sizes):
    graph = Graph.from_edge_index(torch.empty(2, 0, dtype=torch.long, device=target.device), sizes)
    results = make(graph, 8, reduce, True).differentiate()
    assert results["out"].shape == (sizes[1], 8)
    assert not any(tensor.any() for tensor in results.values())


@every_reduction
def test_long_rows(target, reduce):
    assert_matches_reference(make(hub_graph([70, 300], 6, target.device), 8, reduce, True))


@pytest.mark.native
@every_reduction
@weighted_or_not
def test_hubs_give_the_same_bits_at_any_thread_count(target, reduce, weighted):
    problem = make(hub_graph([2047, 2048, 5000], 300, target.device), 20, reduce, weighted, batch=(2,))
    assert_matches_reference(problem)
    threads, first = torch.get_num_threads(), problem.differentiate()
    try:
        torch.set_num_threads(3)
        torch.testing.assert_close(problem.differentiate(), first, atol=0, rtol=0)
    finally:
        torch.set_num_threads(threads)


def test_known_answers(target):
    graph = Graph.from_edge_index(torch.tensor([[2, 0, 1, 1], [0, 0, 2, 0]], device=target.device), 3)
    value = torch.tensor([[1.0, -4.0], [2.0, -5.0], [6.0, -3.0]], device=target.device)
    weight = torch.tensor([0.5, 1.0, -1.0, 2.0], device=target.device)
    assert aggregate(value, graph, "sum").tolist() == [[9, -12], [0, 0], [2, -5]]
    assert aggregate(value, graph).tolist() == [[3, -4], [0, 0], [2, -5]]
    assert aggregate(value, graph, "max").tolist() == [[6, -3], [0, 0], [2, -5]]
    assert aggregate(value, graph, "max", edge_weight=weight).tolist() == [[4, -1.5], [0, 0], [-2, 5]]
    assert aggregate(value, None, "max").tolist() == [[6, -3]] * 3


@pytest.mark.parametrize("degree", [5, pytest.param(4500, marks=pytest.mark.native)])
def test_the_first_of_the_largest_wins(target, degree):
    """Columns: all equal, all -inf, two NaN after inf, a late tie. Edges run from the last source down."""
    sources = torch.arange(degree, device=target.device).flip(0)
    graph = Graph.from_edge_index(torch.stack([sources, sources * 0]), (degree, 1))
    value = torch.tensor([1, -torch.inf, 0, 0], device=target.device).repeat(degree, 1)
    value[[-1, degree // 2, 0], 2] = value.new_tensor([torch.inf, torch.nan, torch.nan])
    value[[1, 0], 3] = 7
    for backend in (target.backend, "reference"):
        with fastgat.use_backend(backend):
            out = aggregate(value.requires_grad_(), graph, "max")
        expected = value.new_tensor([[1, -torch.inf, torch.nan, 7]])
        torch.testing.assert_close(out, expected, equal_nan=True)
        (grad,) = torch.autograd.grad(out, value, torch.ones_like(out))
        assert grad.t().nonzero()[:, 1].tolist() == [degree - 1, degree - 1, degree // 2, 1]


def test_a_loser_gets_no_gradient_even_beside_infinities(target):
    graph = Graph.from_edge_index(torch.tensor([[0, 1], [0, 0]], device=target.device), (2, 1))
    value = torch.tensor([[-torch.inf], [1.0]], device=target.device, requires_grad=True)
    weight = torch.ones(2, device=target.device, requires_grad=True)
    out = aggregate(value, graph, "max", edge_weight=weight)
    d_value, d_weight = torch.autograd.grad(out, (value, weight), torch.full_like(out, torch.inf))
    assert d_value.flatten().tolist() == d_weight.tolist() == [0, torch.inf]


@every_reduction
def test_gradcheck_twice(target, reduce):
    graph = random_graph(4, 3, 6, target.device)
    inputs = [torch.randn(s, dtype=torch.float64).to(target.device).requires_grad_() for s in ((4, 2), (6,))]

    def function(value, weight):
        return aggregate(value, graph, reduce, edge_weight=weight).tanh_()

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("weight_heads", [0, 1, 3])
@pytest.mark.parametrize("is_dense", [False, True])
def test_a_head_axis_gives_what_each_head_gives_alone(reduce, weight_heads, is_dense):
    mask = torch.rand(2, 6, 7) < 0.5
    graph = Graph.from_adjacency(mask if is_dense else mask[0].to_sparse())
    value, edges = torch.randn(2, 7, 3, 4), (6, 7) if is_dense else (graph.num_edges,)
    weight = torch.randn(*edges, weight_heads) if weight_heads else None
    out = aggregate(value, graph, reduce, edge_weight=weight, heads=True)
    for head in range(3):
        own = None if weight is None else weight[..., head % weight_heads]
        torch.testing.assert_close(
            out[:, :, head], aggregate(value[:, :, head], graph, reduce, edge_weight=own)
        )
    with pytest.raises(ValueError, match="edge_weight must have a last axis of H = 3 or 1"):
        aggregate(value, graph, edge_weight=torch.ones(*edges, 2), heads=True)
