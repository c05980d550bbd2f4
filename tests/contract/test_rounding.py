"""Inputs on which sums cancel or overflow. The bound has no absolute part, as the gradients may be small."""

import pytest
import torch

import fastgat
from fastgat import Graph
from tests.problems import Problem, assert_same_bits_at_any_thread_count, largest, random_edges

# They lead to different kernels: narrow heads, wide ones on few edges, edge terms, and a dense mask.
ROUTES = {
    "8x8": (8, 8, None),
    "3x5": (3, 5, None),
    "2x64": (2, 64, None),
    "bias": (8, 8, "bias"),
    "dense": (8, 8, "dense"),
}
routes = pytest.mark.parametrize("route", ROUTES)
one_shape_for_triton = pytest.mark.redundant(
    "triton", "every shape has the same kernels", where=lambda route: route in ("3x5", "2x64")
)


def around_a_hub(nodes, degree):
    """Every target has node 0 and `degree - 1` other nodes as its sources."""
    src = torch.randint(1, nodes, (nodes, degree))
    src[:, 0] = 0
    return torch.stack([src.flatten(), torch.arange(nodes).repeat_interleave(degree)])


def make_graph(edges, num_src, num_dst, is_dense, device):
    if not is_dense:
        return Graph.from_edge_index(edges.to(device), (num_src, num_dst))
    mask = torch.zeros(num_dst, num_src, dtype=torch.bool)
    mask[edges[1], edges[0]] = True
    return Graph.from_adjacency(mask.to(device))


def gat_problem(route, edges, num_src, num_dst, device):
    heads, width, kind = ROUTES[route]
    shapes = {"value": (num_src, heads, width), "score_src": (num_src, heads), "score_dst": (num_dst, heads)}
    tensors = {name: torch.randn(shape).to(device) for name, shape in shapes.items()}
    if kind == "bias":
        tensors["edge_bias"] = torch.randn(edges.shape[1], heads).to(device)
    return Problem(make_graph(edges, num_src, num_dst, kind == "dense", device), tensors)


def gradients(problem, upstream, dtype=torch.float32):
    leaves = {name: t.detach().to(dtype).requires_grad_() for name, t in problem.tensors.items()}
    (out,) = problem(**leaves)
    grads = torch.autograd.grad(out, list(leaves.values()), upstream.to(out))
    return {name: grad.cpu() for name, grad in zip(leaves, grads, strict=True)}


def assert_within_bound(problem, upstream, *names):
    """Each gradient's error is at most three times plain PyTorch's, plus 4 ulps."""
    ours, on_cpu = gradients(problem, upstream), problem.on_cpu()
    with fastgat.use_backend("reference"):
        plain, exact = gradients(on_cpu, upstream), gradients(on_cpu, upstream, torch.float64)
    for name in names:
        allowed = 3 * largest(plain[name] - exact[name]) + 4 * torch.finfo().eps * largest(exact[name])
        error = largest(ours[name] - exact[name])
        assert error <= allowed, f"d_{name}: error {error:.3g}, allowed {allowed:.3g}"


@pytest.mark.parametrize(
    ("route", "nodes"),
    [(route, 150) for route in ROUTES]
    + [pytest.param(route, 2500, marks=pytest.mark.native) for route in ROUTES if route != "dense"],
)
@one_shape_for_triton
def test_a_source_with_most_of_the_attention(target, route, nodes):
    problem = gat_problem(route, around_a_hub(nodes, 4), nodes, nodes, target.device)
    problem.tensors["value"] += 3
    problem.tensors["score_src"][0] = 8
    assert_within_bound(problem, torch.randn(problem.tensors["value"].shape) + 1, *list(problem.tensors)[1:])


@routes
@one_shape_for_triton
def test_values_that_share_a_large_mean(target, route):
    problem = gat_problem(route, random_edges(12, 150, 900), 12, 150, target.device)
    problem.tensors["value"] += 100
    assert_within_bound(problem, torch.randn(150, *ROUTES[route][:2]) + 1, *list(problem.tensors)[1:])


@pytest.mark.parametrize("is_dense", [False, True], ids=["sparse", "dense"])
@pytest.mark.parametrize(("heads", "width"), [(4, 16), (8, 8)])
@pytest.mark.redundant("triton", "every shape has the same kernels", where=lambda heads: heads == 8)
def test_gatv2_features_that_nearly_cancel(target, is_dense, heads, width):
    # Each half of the graph has a mean of its own, so that no one shift removes both.
    edges = torch.cat([random_edges(30, 30, 400), random_edges(30, 30, 400) + 30], 1)
    means = torch.tensor([100.0, -30.0]).repeat_interleave(30)[:, None, None]
    x_src, x_dst, upstream = torch.randn(3, 60, heads, width)
    tensors = {"x_src": x_src + means, "x_dst": x_dst - means, "att": torch.randn(heads, width)}
    graph = make_graph(edges, 60, 60, is_dense, target.device)
    problem = Problem(graph, {name: t.to(target.device) for name, t in tensors.items()})
    assert_within_bound(problem, upstream, "att")


@routes
@pytest.mark.parametrize("is_hub", [False, pytest.param(True, marks=pytest.mark.native)])
@one_shape_for_triton
def test_a_saturated_softmax_gives_the_scores_no_gradient(target, route, is_hub):
    num_src, num_dst = (3000, 3) if is_hub else (100, 100)
    sources, targets = torch.arange(num_src if is_hub else 6), torch.arange(num_dst)
    problem = gat_problem(route, torch.cartesian_prod(sources, targets).T, num_src, num_dst, target.device)
    problem.tensors["score_src"][1:] -= 2000
    grads = gradients(problem, torch.randn(num_dst, *ROUTES[route][:2]))
    for name in grads.keys() - {"value"}:
        assert largest(grads[name]) == 0, name


@pytest.mark.parametrize(
    ("route", "count"),
    [(route, 150) for route in ROUTES]
    + [pytest.param(route, 150 * 1024, marks=pytest.mark.native) for route in ROUTES if route != "dense"],
)
@one_shape_for_triton
@pytest.mark.redundant(
    "cuda",
    "every route merges a hub's chunks alike",
    where=lambda route, count: route != "8x8" and count > 150,
)
def test_values_of_1e30_do_not_overflow(target, route, count):
    edges = torch.stack([torch.arange(count) % 150, torch.zeros(count, dtype=torch.long)])
    problem = gat_problem(route, edges, 150, 1, target.device)
    # Without a shift, the weights of the row, or of each 1,024 of its edges, add up to about 3 million.
    problem.tensors["score_src"].mul_(0.1).add_(8 if count > 1024 else 10)
    problem.tensors["score_dst"].zero_()
    problem.tensors["value"].uniform_(0.5, 1)
    upstream = torch.full((1, *ROUTES[route][:2]), 64.0)
    huge = Problem(problem.graph, problem.tensors | {"value": problem.tensors["value"] * 2.0**100})
    torch.testing.assert_close(huge()[0] / 2.0**100, problem()[0])
    ordinary, scaled = gradients(problem, upstream), gradients(huge, upstream)
    torch.testing.assert_close(scaled["value"], ordinary["value"])
    for name in ("score_src", "score_dst"):
        torch.testing.assert_close(scaled[name] / 2.0**100, ordinary[name])


@pytest.mark.native
@pytest.mark.parametrize("dropout", [0, 0.01])
def test_the_bits_of_sums_that_cancel_do_not_depend_on_the_threads(target, dropout):
    problem = gat_problem("8x8", around_a_hub(2500, 4), 2500, 2500, target.device)
    problem.tensors["value"] += 30
    problem.tensors["score_src"][0] = 8
    problem.options["dropout"] = dropout
    assert_same_bits_at_any_thread_count(problem)
