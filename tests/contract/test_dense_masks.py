"""Dense masks and all pairs, on every fused backend, against the float64 reference."""

import pytest
import torch

import fastgat
from fastgat import Graph
from tests.problems import (
    DTYPES,
    PARAMETERS,
    TERMS,
    Problem,
    assert_matches_reference,
    assert_same_bits_at_any_thread_count,
    every_score,
    make_problem,
    seeded_draws,
)

EVERYTHING = {"terms": TERMS, "dropout": 0.3, "return_attention": True}


def random_mask(*shape, density=0.5, device="cpu"):
    """Target 1 and source 1 have no edge, where they exist."""
    adj = torch.rand(shape) < density
    adj[..., 1:2, :] = adj[..., 1:2] = False
    return Graph.from_adjacency(adj.to(device))


def per_edge(tensors):
    return {name: t for name, t in tensors.items() if name.startswith("edge") and name not in PARAMETERS}


def sizes(target):
    """(N_dst, N_src): several tiles of each, and no multiple of one."""
    return (19, 37) if target.is_slow else (75, 203)


@every_score
@pytest.mark.parametrize(("heads", "width"), [(4, 16), (8, 8), (1, 7), (3, 20), (2, 121), (2, 1)])
def test_any_heads_and_width(target, score, heads, width):
    assert_matches_reference(
        make_problem(random_mask(*sizes(target), device=target.device), heads, width, score=score)
    )


@every_score
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.quick_on_arm
def test_a_mask_for_each_sample_with_every_option(target, score, dtype):
    graph = random_mask(2, *sizes(target), device=target.device)
    assert_matches_reference(
        make_problem(graph, 2, 5, score=score, channels=3, batch=(2,), dtype=dtype, **EVERYTHING)
    )


@every_score
@pytest.mark.parametrize("lead", [(), (1, 1), (2, 1), (1, 3), (2, 3)], ids=str)
def test_masks_shared_along_some_leading_dimensions(target, score, lead):
    graph = random_mask(*lead, 9, 6, device=target.device)
    assert_matches_reference(
        make_problem(graph, 2, 3, score=score, batch=(2, 3), dropout=0.4, return_attention=True)
    )


@every_score
@pytest.mark.parametrize("shared", ["samples", "heads", "both"])
def test_edge_terms_shared_by_samples_or_heads(target, score, shared):
    graph = random_mask(2, *sizes(target), device=target.device)
    problem = make_problem(graph, 3, 4, score=score, batch=(2,), terms=TERMS)
    for name, tensor in per_edge(problem.tensors).items():
        tensor = tensor if shared == "samples" or name == "edge_attr" else tensor[:, :, :, :1]
        problem.tensors[name] = tensor if shared == "heads" else tensor[0]
    assert_matches_reference(problem)


@every_score
def test_a_batch_equals_its_samples_as_edge_lists(target, score):
    adj = (torch.rand(2, 9, 12) < 0.5).to(target.device)
    problem = make_problem(Graph.from_adjacency(adj), 2, 3, score=score, batch=(2,), terms=TERMS)
    (out,) = problem()
    for sample, mask in enumerate(adj):
        own = {name: t if name in PARAMETERS else t[sample] for name, t in problem.tensors.items()}
        own |= {name: t[mask] for name, t in per_edge(own).items()}
        with fastgat.use_backend("reference"):
            (expected,) = Problem(Graph.from_edge_index(mask.nonzero().t().flip(0), (12, 9)), own)()
        torch.testing.assert_close(out[sample], expected)


@every_score
def test_edge_terms_may_hold_anything_off_the_edges(target, score):
    adj = (torch.rand(9, 12) < 0.5).to(target.device)
    problem = make_problem(Graph.from_adjacency(adj), 2, 3, score=score, **EVERYTHING)
    clean = problem.differentiate()
    for tensor in per_edge(problem.tensors).values():
        tensor[~adj] = torch.nan
    torch.testing.assert_close(problem.differentiate(), clean, atol=0, rtol=0)


@every_score
def test_an_additive_mask_on_all_pairs_equals_the_mask(target, score):
    graph = random_mask(*sizes(target), device=target.device)
    masked = make_problem(graph, 2, 3, score=score, dropout=0.4)
    bias = torch.full((graph.num_dst, graph.num_src, 1), -torch.inf, device=target.device)
    bias[graph.edge_index[1], graph.edge_index[0]] = 0
    additive = Problem(None, masked.tensors | {"edge_bias": bias}, masked.options)
    assert_matches_reference(additive)
    results = additive.differentiate()
    assert results.pop("d_edge_bias")[bias.isinf()].abs().max() == 0
    torch.testing.assert_close(results, masked.differentiate())


@pytest.mark.parametrize("scale", [10, 100, 1000])
@pytest.mark.parametrize("slope", [0.2, -0.5])
def test_large_scores(target, scale, slope):
    problem = make_problem(random_mask(*sizes(target), device=target.device), 2, 4, negative_slope=slope)
    problem.tensors["score_src"] *= scale
    problem.tensors["score_dst"] *= scale
    assert_matches_reference(problem)


@pytest.mark.parametrize("score", ["gat", "gatv2"])
@pytest.mark.parametrize("slope", [0.0, -0.5, 1.0, 2.5])
def test_any_slope_also_at_zero(target, score, slope):
    problem = make_problem(random_mask(9, 12, device=target.device), 2, 3, score=score, negative_slope=slope)
    # With whole numbers, many edges lie exactly on the activation's bend.
    problem.tensors = {name: tensor.round() for name, tensor in problem.tensors.items()}
    assert_matches_reference(problem)


@every_score
@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (2, 5, 0)], ids=str)
def test_empty_dimensions(target, score, shape):
    graph = random_mask(*shape, device=target.device)
    assert_matches_reference(make_problem(graph, score=score, batch=shape[:1], **EVERYTHING))


@pytest.mark.native
@every_score
@pytest.mark.parametrize("density", [0.003, 0.05, 1.0])
@pytest.mark.parametrize("lead", [(), (2,)], ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_any_density(target, score, density, lead, dropout):
    graph = random_mask(*lead, 300, 530, density=density, device=target.device)
    assert_matches_reference(make_problem(graph, 2, 4, score=score, batch=(2,), dropout=dropout))


@pytest.mark.native
@every_score
@pytest.mark.redundant("cuda", "the host's threads do not affect its kernels")
def test_same_bits_at_any_thread_count(target, score):
    graph = random_mask(3, 210, 150, device=target.device)
    problem = make_problem(graph, 2, 8, score=score, batch=(3,), **EVERYTHING)
    problem.tensors["edge_bias"] = problem.tensors["edge_bias"][0, :, :, :1]
    assert_same_bits_at_any_thread_count(problem)


@pytest.mark.parametrize("seed", range(40))
def test_random_problems(target, seed):
    rng = seeded_draws(target, seed, slow_seeds=6)
    batch = rng.choice([(), (2,), (1, 2)])
    shape = (*rng.choice([(), batch]), *(rng.randint(1, size) for size in sizes(target)))
    problem = make_problem(
        random_mask(*shape, density=rng.choice([0.02, 0.3, 1.0]), device=target.device),
        rng.choice([1, 2, 3]),
        rng.choice([1, 4, 8, 9, 16, 33]),
        score="gatv2" if rng.random() < 0.5 else "gat",
        channels=rng.choice([None, 2, 9]),
        terms=[term for term in TERMS if rng.random() < 0.3],
        batch=batch,
        dtype=rng.choice(DTYPES),
        dropout=rng.choice([0.0, 0.0, 0.6]),
        negative_slope=rng.choice([0.2, 0.2, 0.0, -1.0, 1.5]),
        return_attention=rng.random() < 0.3,
    )
    for name, tensor in problem.tensors.items():
        if rng.random() < 0.3:
            problem.tensors[name] = tensor.transpose(0, -1).contiguous().transpose(0, -1)
    assert_matches_reference(problem)
