"""Outputs and gradients of every fused backend, against the float64 reference."""

import pytest
import torch

from fastgat import Graph
from tests.problems import (
    DTYPES,
    TERMS,
    Problem,
    assert_matches_reference,
    every_score,
    hub_graph,
    make_problem,
    random_graph,
    random_sizes,
    seeded_draws,
)

all_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
SHAPES = [(8, 8), (8, 32), (1, 7), (3, 20), (6, 121), (4, 256), (1, 1), (16, 16), (11, 3), (2, 32)]


@every_score
@pytest.mark.parametrize(("heads", "width"), SHAPES)
def test_any_heads_and_width(target, score, heads, width):
    assert_matches_reference(make_problem(random_graph(device=target.device), heads, width, score=score))


@every_score
@all_dtypes
@pytest.mark.parametrize(("heads", "width"), [(8, 8), (2, 32), (3, 20)])
@pytest.mark.quick_on_arm
def test_every_dtype_with_dropout(target, score, dtype, heads, width):
    graph = random_graph(device=target.device)
    assert_matches_reference(make_problem(graph, heads, width, score=score, dtype=dtype, dropout=0.6))


@every_score
@all_dtypes
@pytest.mark.quick_on_arm
def test_all_edge_terms_and_returned_attention(target, score, dtype):
    graph = random_graph(device=target.device)
    options = {"terms": TERMS, "dropout": 0.3, "return_attention": True}
    assert_matches_reference(make_problem(graph, 3, 10, score=score, channels=19, dtype=dtype, **options))


@every_score
@pytest.mark.parametrize("term", [*TERMS, "return_attention"])
def test_each_edge_term_alone(target, score, term):
    options = {"return_attention": True} if term == "return_attention" else {"terms": [term]}
    assert_matches_reference(make_problem(random_graph(device=target.device), 8, 8, score=score, **options))


@pytest.mark.parametrize("absent", [["score_src"], ["score_dst"], ["score_src", "score_dst"]], ids="+".join)
def test_scores_may_be_none(target, absent):
    problem = make_problem(random_graph(device=target.device), 8, 8, terms=["edge_bias"])
    problem.tensors |= dict.fromkeys(absent)
    assert_matches_reference(problem)


@pytest.mark.parametrize("score", ["gat", "gatv2"])
@pytest.mark.parametrize("slope", [0.0, -0.5, 1.0, 2.5])
def test_any_slope_also_at_zero(target, score, slope):
    problem = make_problem(random_graph(device=target.device), score=score, negative_slope=slope)
    # With whole numbers, many edges lie exactly on the activation's bend.
    problem.tensors = {name: tensor.round() for name, tensor in problem.tensors.items()}
    assert_matches_reference(problem)


@pytest.mark.parametrize("heads", [3, 8])
def test_scores_in_the_thousands(target, heads):
    problem = make_problem(random_graph(device=target.device), heads, 8)
    problem.tensors["score_src"] *= 1000
    problem.tensors["score_dst"] *= 1000
    assert_matches_reference(problem)


@every_score
@pytest.mark.parametrize("variant", ["plain", "everything", "half"])
@pytest.mark.redundant(
    "triton",
    "every score merges hubs alike, and tests/triton has hubs with edge features",
    where=lambda score, variant: score == "dot" and variant != "plain",
)
@pytest.mark.quick_on_arm(where=lambda score, variant: (score, variant) == ("gat", "plain"))
def test_hubs_of_targets_and_sources(target, score, variant):
    graph = hub_graph([1100] if target.is_slow else [2040, 2100, 5000], 9, target.device)
    everything = {"terms": TERMS, "dropout": 0.3, "return_attention": True, "batch": (2,), "heads": 3}
    options = {"plain": {"heads": 8, "width": 8}, "everything": everything, "half": {"dtype": torch.float16}}
    assert_matches_reference(make_problem(graph, score=score, **options[variant]))


@pytest.mark.native
@pytest.mark.parametrize(("heads", "width"), [(1, 7), (1, 20), (8, 32), (10, 64)])
def test_hubs_in_each_layout_of_plain_gat(target, heads, width):
    graph = hub_graph([5, 8, 17, 2100], 300, target.device)
    assert_matches_reference(make_problem(graph, heads, width, batch=(2,), dropout=0.3))


def test_a_hub_whose_first_chunks_are_masked(target):
    degree = 1100 if target.is_slow else 5000
    edges = torch.stack([torch.arange(degree) % 3, torch.zeros(degree, dtype=torch.long)])
    problem = make_problem(Graph.from_edge_index(edges.to(target.device), (3, 1)), terms=["edge_bias"])
    problem.tensors["edge_bias"] -= 200
    problem.tensors["edge_bias"][:-10] = -torch.inf
    problem.tensors["edge_bias"][:, 0] = -torch.inf
    assert_matches_reference(problem)


@every_score
@pytest.mark.parametrize("batch", [(1,), (3,), (2, 1, 2)], ids=str)
def test_leading_dimensions(target, score, batch):
    graph = random_graph(5, 4, 13, target.device)
    assert_matches_reference(
        make_problem(graph, score=score, batch=batch, dropout=0.5, return_attention=True)
    )


@every_score
def test_edge_terms_shared_by_samples_or_heads(target, score):
    problem = make_problem(random_graph(5, 4, 13, target.device), score=score, batch=(2, 3), terms=TERMS)
    tensors, term = problem.tensors, {"gat": "edge_score", "gatv2": "edge_feat", "dot": "edge_attr"}[score]
    tensors[term] = tensors[term][0, 0] if score == "dot" else tensors[term][0, 0, :, :1]
    tensors["edge_bias"] = tensors["edge_bias"][:, :1]
    tensors["edge_weight"] = tensors["edge_weight"][:1, :1, :, :1]
    assert_matches_reference(problem)


@every_score
def test_dense_graphs_take_dense_edge_terms(target, score):
    graph = Graph.from_adjacency((torch.rand(6, 9) < 0.4).to(target.device), self_loops=True)
    options = {"terms": TERMS, "dropout": 0.4, "return_attention": True, "batch": (2,)}
    assert_matches_reference(make_problem(graph, score=score, **options))


@every_score
def test_no_graph_means_all_pairs(target, score):
    complete = Graph.from_adjacency(torch.ones(4, 6, device=target.device))
    problem = make_problem(complete, score=score, dropout=0.4)
    all_pairs = Problem(None, problem.tensors, problem.options)
    assert_matches_reference(all_pairs)
    torch.testing.assert_close(all_pairs.differentiate(), problem.differentiate())


def transposed(t):
    return t.transpose(0, -1).contiguous().transpose(0, -1)


def with_gaps(t):
    return torch.stack([t, t * torch.nan], dim=-1)[..., 0]


def wide_rows(t):
    return torch.cat([t * torch.nan, t], dim=1)[:, t.shape[1] :]


def misaligned(t):
    return torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)


def expanded(t):
    return t[:1].expand_as(t)


def negated_view(t):
    return t._neg_view()


LAYOUTS = [transposed, with_gaps, wide_rows, misaligned, expanded, negated_view]


@every_score
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(target, score, layout):
    problem = make_problem(
        random_graph(device=target.device), 8, 8, score=score, terms=["edge_bias"] * (score != "gat")
    )
    problem.tensors = {name: layout(tensor) for name, tensor in problem.tensors.items()}
    assert_matches_reference(problem)


@every_score
@pytest.mark.parametrize("empty", ["edges", "sources", "targets", "heads", "width", "channels", "batch"])
def test_empty_dimensions(target, score, empty):
    size = {
        "edges": 9,
        "sources": 4,
        "targets": 3,
        "heads": 2,
        "width": 3,
        "channels": 2,
        "batch": 2,
        empty: 0,
    }
    edges = torch.randint(3, (2, size["edges"] if size["sources"] and size["targets"] else 0))
    graph = Graph.from_edge_index(edges.to(target.device), (size["sources"], size["targets"]))
    options = {"channels": size["channels"], "batch": (size["batch"],), "terms": TERMS, "dropout": 0.2}
    assert_matches_reference(
        make_problem(graph, size["heads"], size["width"], score=score, return_attention=True, **options)
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_problems(target, seed):
    rng = seeded_draws(target, seed, slow_seeds=15)
    problem = make_problem(
        *random_sizes(target, rng),
        score="gatv2" if rng.random() < 0.5 else "gat",
        channels=rng.choice([None, 2, 8, 17]),
        terms=[term for term in TERMS if rng.random() < 0.3],
        batch=rng.choice([(), (), (2,), (1, 2)]),
        dtype=rng.choice(DTYPES),
        dropout=rng.choice([0.0, 0.0, 0.1, 0.6]),
        negative_slope=rng.choice([0.2, 0.2, 0.0, -1.0, 1.5]),
        return_attention=rng.random() < 0.3,
    )
    layouts = [torch.clone, transposed, with_gaps, wide_rows, misaligned]
    problem.tensors = {name: rng.choice(layouts)(tensor) for name, tensor in problem.tensors.items()}
    assert_matches_reference(problem)


@pytest.mark.native
@every_score
@pytest.mark.parametrize("dropout", [0.0, 0.6])
def test_a_graph_of_many_tasks(target, score, dropout):
    graph = random_graph(3000, 2500, 40_000, target.device)
    assert_matches_reference(make_problem(graph, 8, 8, score=score, dropout=dropout))


@pytest.mark.native
def test_a_hub_of_a_million_sources(target):
    sources = torch.arange(1_000_000, device=target.device)
    graph = Graph.from_edge_index(torch.stack([sources, torch.zeros_like(sources)]), (len(sources), 2))
    assert_matches_reference(make_problem(graph, 2, 8))
