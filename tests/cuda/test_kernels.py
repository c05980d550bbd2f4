"""Cases at the seams of the CUDA kernels' design, on a GPU or under tests/cuda/emulate.py."""

import dataclasses

import pytest
import torch

from fastgat import Graph, aggregate
from fastgat.backends import cuda
from fastgat.graph import plan
from fastgat.graph.structure import Structure
from tests.contract.test_aggregate import every_reduction
from tests.contract.test_aggregate import make as make_aggregation
from tests.contract.test_dense_masks import EVERYTHING
from tests.contract.test_edge_terms import with_features
from tests.contract.test_gpu_masks import long_masks
from tests.contract.test_rounding import assert_within_bound
from tests.cuda import emulate
from tests.problems import (
    DTYPES,
    TERMS,
    assert_matches_reference,
    every_score,
    hub_graph,
    make_problem,
    random_graph,
)

pytestmark = [
    pytest.mark.skipif(not emulate.BUILD and bool(cuda.missing("cuda")), reason="needs a GPU or emulation"),
    pytest.mark.parametrize("target", ["cuda"], indirect=True),
]
CHUNK = plan.chunk_length()


def both_ways(degrees, device, others=20):
    """A graph whose targets have these degrees, and one whose sources have."""
    dst = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees))
    edges, sizes = torch.stack([torch.randint(others, dst.shape), dst]).to(device), (others, len(degrees))
    return Graph.from_edge_index(edges, sizes), Graph.from_edge_index(edges.flip(0), sizes[::-1])


@every_score
@pytest.mark.parametrize("offset", [0, 1, CHUNK - 1])
def test_rows_around_the_size_of_a_hub(target, score, offset):
    degrees = [offset, 2 * CHUNK, 0, 2 * CHUNK - 1, 2 * CHUNK + 1, 3 * CHUNK - 1, 3 * CHUNK, 0]
    for graph in both_ways(degrees, target.device):
        assert_matches_reference(make_problem(graph, 2, 8, score=score, dropout=0.3, return_attention=True))


@every_score
def test_a_graph_that_is_one_smallest_hub(target, score):
    for graph in both_ways([2 * CHUNK], target.device):
        assert_matches_reference(make_problem(graph, score=score))


@every_score
def test_hubs_whose_chunks_grow_with_them(target, score):
    degrees = [3, 64 * 256, 64 * 257, 64 * 515 + 5]
    for graph in both_ways(degrees, target.device, others=2000):
        assert_matches_reference(make_problem(graph, 1, 4, score=score, batch=(3,)))


@every_score
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("terms", [(), TERMS], ids=["plain", "terms"])
def test_hubs_in_every_variant(target, score, dtype, terms):
    graph = hub_graph([200], 7, target.device)
    assert_matches_reference(make_problem(graph, 3, 12, score=score, dtype=dtype, terms=terms, dropout=0.2))


@every_score
def test_a_graph_that_came_without_its_plan(target, score):
    """As when its tensors are moved one by one."""
    graph = hub_graph([300], 9, target.device)
    bare = Structure.of(graph._structure.tensors()[:6])
    assert_matches_reference(make_problem(dataclasses.replace(graph, _structure=bare), score=score))


@every_score
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "channels"), [(300, None), (300, 5), (5, 300), (520, 260)])
@pytest.mark.parametrize("terms", [(), TERMS], ids=["plain", "terms"])
def test_heads_wider_than_a_warp(target, score, dtype, width, channels, terms):
    graph = random_graph(4, 3, 9, target.device)
    options = {"dtype": dtype, "terms": terms, "return_attention": bool(terms), "dropout": 0.2}
    assert_matches_reference(make_problem(graph, 2, width, score=score, channels=channels, **options))


@every_score
def test_wide_hubs(target, score):
    graph = hub_graph([130], 4, target.device)
    assert_matches_reference(make_problem(graph, 1, 140, score=score, terms=TERMS, return_attention=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "features"), [(5, 300), (300, 5), (260, 259), (8, 12)])
def test_edge_features_and_heads_wider_than_a_warp(target, dtype, width, features):
    graph, options = random_graph(4, 3, 9, target.device), {"dtype": dtype, "dropout": 0.2}
    assert_matches_reference(
        make_problem(graph, 2, width, score="dot", terms=TERMS, features=features, **options)
    )
    assert_matches_reference(with_features(graph, 2, width, features, **options))


@pytest.mark.parametrize("features", [3, 8])
def test_edge_features_that_start_inside_a_pack(target, features):
    graph = hub_graph([200], 7, target.device)
    dot = make_problem(graph, 2, 8, score="dot", terms=["edge_term"], features=features)
    for problem in (dot, with_features(graph, 2, 8, features)):
        attr = problem.tensors["edge_attr"]
        expected = problem.differentiate()
        problem.tensors["edge_attr"] = torch.nn.functional.pad(attr, (1, 0), value=torch.nan)[:, 1:]
        torch.testing.assert_close(problem.differentiate(), expected, atol=0, rtol=0)


@every_score
def test_a_masks_long_rows_are_cut(target, score):
    for graph in long_masks(target):
        assert_matches_reference(make_problem(graph, 1, 4, score=score, batch=(2,), **EVERYTHING))
        plain = make_problem(graph, 1, 4, score=score, batch=(2,), dropout=0.3)
        assert_matches_reference(dataclasses.replace(plain, graph=None))


@every_score
def test_more_rows_and_samples_than_an_emulated_grid_holds(target, score):
    graph = random_graph(900, 800, 1500, target.device)
    assert_matches_reference(make_problem(graph, 1, 8, score=score, batch=(3,), return_attention=True))


@pytest.mark.parametrize(("heads", "width"), [(8, 8), (2, 32), (1, 300)])
@every_score
@pytest.mark.parametrize("return_attention", [False, True])
def test_every_pass_sees_the_same_scores(target, score, heads, width, return_attention):
    """Rows have one edge, and scores are so large that their last bit changes a weight by percents."""
    graph = Graph.from_edge_index(torch.arange(20, device=target.device).expand(2, -1), 20)
    problem = make_problem(graph, heads, width, score=score, return_attention=return_attention)
    for name in {"gat": ("score_src", "score_dst"), "gatv2": ("att",), "dot": ("query",)}[score]:
        problem.tensors[name] *= 1e6
    value = problem.tensors["x_src" if score == "gatv2" else "value"].requires_grad_()
    out, *attention = problem()
    upstream = torch.randn_like(out)
    assert torch.equal(out, value)
    assert all((weights == 1).all() for weights in attention)
    assert torch.equal(torch.autograd.grad(out, value, upstream)[0], upstream)


@pytest.mark.parametrize("shifted", ["key", "value"])
def test_the_querys_gradient_survives_a_large_mean(target, shifted):
    """The walk over targets finds it as a difference of two sums of keys."""
    problem = make_problem(hub_graph([1000], 100, target.device), 8, 8, score="dot")
    problem.tensors[shifted] += 100
    assert_within_bound(problem, torch.randn(100, 8, 8) + 1, "query", "key")


@every_score
@pytest.mark.parametrize("terms", [(), TERMS], ids=["plain", "terms"])
def test_idle_threads_keep_node_0_out_of_all_gradients(target, score, terms):
    problem = make_problem(random_graph(device=target.device), 3, 12, score=score, terms=terms)
    nodes = {name: t for name, t in problem.tensors.items() if name != "att" and not name.startswith("edge")}

    def gradients(poison):
        leaves = {name: t.clone() for name, t in problem.tensors.items()}
        for name in nodes:
            leaves[name][0] = poison  # node 0 has no edge
        (out,) = problem(**{name: t.requires_grad_() for name, t in leaves.items()})
        upstream = torch.ones_like(out)
        upstream[0] = poison
        return out, *torch.autograd.grad(out, list(leaves.values()), upstream)

    torch.testing.assert_close(gradients(torch.nan), gradients(1.0), atol=0, rtol=0)


@every_score
def test_rows_and_upstream_gradients_that_start_inside_a_pack(target, score):
    def uneven(t):
        return torch.nn.functional.pad(t.flatten(-2), (0, 1))[..., :-1].unflatten(-1, t.shape[-2:])

    problem = make_problem(random_graph(device=target.device), 2, 8, score=score, terms=TERMS, batch=(2,))
    leaves = [t.requires_grad_() for t in problem.tensors.values()]
    (out,) = problem()
    (other,) = problem(**{name: uneven(t) for name, t in problem.tensors.items()})
    upstream = torch.randn_like(out)
    expected = out, *torch.autograd.grad(out, leaves, upstream)
    found = other, *torch.autograd.grad(other, leaves, uneven(upstream))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@every_reduction
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_aggregation_over_hubs(target, reduce, dtype, weighted):
    for graph in both_ways([1, 2 * CHUNK, 0, 2 * CHUNK - 1, 3 * CHUNK + 1], target.device):
        assert_matches_reference(make_aggregation(graph, 20, reduce, weighted, (3,), dtype))


@every_reduction
def test_aggregation_over_a_hub_of_long_chunks(target, reduce):
    for graph in both_ways([3, 64 * 257 + 5], target.device, others=2000):
        assert_matches_reference(make_aggregation(graph, 4, reduce, True))


@every_reduction
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_aggregation_wider_than_a_warp(target, reduce, dtype):
    graph = random_graph(4, 3, 9, target.device)
    assert_matches_reference(make_aggregation(graph, 300, reduce, True, dtype=dtype))


@every_reduction
def test_aggregation_of_rows_that_start_inside_a_pack(target, reduce):
    problem = make_aggregation(random_graph(device=target.device), 8, reduce, True)
    value, weight = (t.requires_grad_() for t in problem.tensors.values())
    upstream = torch.randn(problem.graph.num_dst, 8, device=target.device)

    def results(layout):
        out = aggregate(layout(value), problem.graph, reduce, edge_weight=weight)
        return out, *torch.autograd.grad(out, (value, weight), layout(upstream))

    uneven = results(lambda t: torch.nn.functional.pad(t, (0, 1))[:, :-1])
    torch.testing.assert_close(uneven, results(torch.clone), atol=0, rtol=0)


def test_the_first_largest_message_wins_across_chunks(target):
    """Columns: all equal, all -inf, NaN in two later chunks after inf, a tie between later chunks."""
    sources = torch.arange(4 * CHUNK, device=target.device)
    graph = Graph.from_edge_index(torch.stack([sources, sources * 0]), (len(sources), 1))
    value = torch.tensor([1, -torch.inf, 0, 0], device=target.device).repeat(len(sources), 1)
    value[0, 2] = torch.inf
    value[[CHUNK + 1, 3 * CHUNK], 2:] = value.new_tensor([torch.nan, 7])
    out = aggregate(value.requires_grad_(), graph, "max")
    torch.testing.assert_close(out, value.new_tensor([[1, -torch.inf, torch.nan, 7]]), equal_nan=True)
    (grad,) = torch.autograd.grad(out, value, torch.ones_like(out))
    assert grad.t().nonzero()[:, 1].tolist() == [0, 0, CHUNK + 1, CHUNK + 1]
