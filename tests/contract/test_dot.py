"""What only `dot_attention` has: a scale, edge features, and torch's fused attention for dense graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fastgat import Graph, dot_attention
from fastgat.backends import memory
from fastgat.backends.cpu import flash
from tests.contract.test_dense_masks import random_mask
from tests.problems import (
    DTYPES,
    TERMS,
    Problem,
    assert_matches_reference,
    assert_same_bits_at_any_thread_count,
    hub_graph,
    make_problem,
    random_graph,
    random_sizes,
    seeded_draws,
)


@pytest.mark.parametrize("scale", [None, 1.0, -0.3, 0.0])
def test_it_is_torchs_attention_under_a_mask(target, scale):
    allowed = (torch.rand(6, 9) < 0.5).index_fill_(1, torch.tensor([0]), True).to(target.device)
    graph = Graph.from_edge_index(allowed.nonzero().t().flip(0), (9, 6))
    problem = make_problem(graph, 2, 5, score="dot", channels=7, dtype=torch.float64, scale=scale)
    query, key, value = (t.transpose(0, 1) for t in problem.tensors.values())
    expected = F.scaled_dot_product_attention(query, key, value, allowed, scale=scale)
    assert_close(problem()[0], expected.transpose(0, 1))
    assert_matches_reference(problem)


def test_edge_features_are_keys_and_values_of_their_own(target):
    """Each edge gets a source of its own, which holds its features already."""
    graph = random_graph(device=target.device)
    problem = make_problem(graph, score="dot", channels=4, terms=["edge_term"], dtype=torch.float64)
    query, key, value, attr, edge_key, edge_value = problem.tensors.values()
    (src, dst), count = graph.edge_index, graph.num_edges
    own = Graph.from_edge_index(torch.stack([torch.arange(count).to(dst), dst]), (count, graph.num_dst))
    key, value = (x[src] + (w @ attr.t()).permute(2, 0, 1) for x, w in ((key, edge_key), (value, edge_value)))
    assert_close(problem()[0], dot_attention(query, key, value, own))


@pytest.mark.parametrize(
    ("heads", "width", "features"), [(8, 8, 16), (8, 32, 16), (4, 16, 3), (1, 7, 1), (11, 3, 37), (2, 9, 0)]
)
def test_any_number_of_edge_features(target, heads, width, features):
    graph = random_graph(device=target.device)
    assert_matches_reference(
        make_problem(graph, heads, width, score="dot", terms=["edge_term"], features=features)
    )


@pytest.mark.parametrize("absent", ["edge_key", "edge_value"])
def test_edge_features_may_enter_one_side_alone(target, absent):
    problem = make_problem(random_graph(device=target.device), score="dot", terms=["edge_term"], dropout=0.3)
    problem.tensors[absent] = None
    assert_matches_reference(problem)


@pytest.mark.parametrize("wanted", ["query", "value", "edge_attr", "edge_key", "edge_value"])
@pytest.mark.redundant(
    "triton",
    "these gradients take the launches of the others",
    where=lambda wanted: wanted not in ("query", "edge_attr"),
)
def test_one_gradient_alone_has_the_same_bits(target, wanted):
    problem = make_problem(random_graph(device=target.device), score="dot", terms=TERMS)
    grads = []
    for names in ([wanted], problem.tensors):
        leaves = {name: problem.tensors[name].clone().requires_grad_() for name in names}
        grads += torch.autograd.grad(problem(**leaves)[0].square().sum(), leaves[wanted])
    assert torch.equal(*grads)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_target_without_edges_reaches_no_gradient_of_the_projections(target, poison):
    problem = make_problem(random_graph(device=target.device), score="dot", terms=["edge_term"])
    weights = [problem.tensors[name].requires_grad_() for name in ("edge_key", "edge_value")]

    def gradients(fill):
        query, upstream = problem.tensors["query"].clone(), torch.ones_like(problem.tensors["query"])
        query[0] = upstream[0] = fill  # node 0 has no edge
        return torch.autograd.grad(problem(query=query), weights, upstream)

    assert_close(gradients(poison), gradients(1.0), atol=0, rtol=0)


def test_halves_take_edge_features_in_float32(target):
    problem = make_problem(random_graph(device=target.device), score="dot", terms=TERMS, dtype=torch.bfloat16)
    problem.tensors |= {name: t.float() for name, t in problem.tensors.items() if name.startswith("edge")}
    assert_matches_reference(problem)


def test_scores_in_the_thousands(target):
    assert_matches_reference(make_problem(random_graph(device=target.device), 8, 8, score="dot", scale=1000))


@pytest.mark.native
def test_edge_features_make_no_tensor_of_messages(target, monkeypatch):
    graph, heads, width, sizes = random_graph(50, 50, 4000, target.device), 4, 32, []
    problem = make_problem(graph, heads, width, score="dot", terms=["edge_term"], features=8)
    leaves = [t.requires_grad_() for t in problem.tensors.values()]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    # Under a mode, the call would be one registered operator and hide what it allocates.
    monkeypatch.setattr("fastgat.ops.differentiable.is_traced", lambda *tensors: False)
    with Watch():
        torch.autograd.grad(problem()[0].sum(), leaves)
    assert graph.num_edges * 8 <= max(sizes) < graph.num_edges * heads * width / 4


@pytest.mark.native
def test_edge_features_give_the_same_bits_at_any_thread_count(target):
    graph = hub_graph([3000], 700, target.device)
    assert_same_bits_at_any_thread_count(
        make_problem(graph, 4, 16, score="dot", terms=["edge_term"], features=16)
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_problems(target, seed):
    rng = seeded_draws(target, seed, slow_seeds=5)
    problem = make_problem(
        *random_sizes(target, rng),
        score="dot",
        channels=rng.choice([None, 2, 8, 17]),
        features=rng.choice([1, 8, 16, 21]),
        terms=[term for term in TERMS if rng.random() < 0.5],
        batch=rng.choice([(), (), (2,), (1, 2)]),
        dtype=rng.choice(DTYPES),
        dropout=rng.choice([0.0, 0.0, 0.1, 0.6]),
        return_attention=rng.random() < 0.3,
    )
    assert_matches_reference(problem)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("lead", "heads"), [(None, 1), ((), 1), ((), 3), ((2,), 2)], ids=str)
def test_plain_dense_calls_go_to_torch_in_blocks_of_targets(monkeypatch, dtype, lead, heads):
    calls, attend = [], flash.flash_attention
    monkeypatch.setattr(flash, "flash_attention", lambda *a, **k: calls.append(1) or attend(*a, **k))
    monkeypatch.setattr(flash, "_PAIRS_AT_ONCE", 1)
    allocate = memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda *a: allocate(*a).fill_(torch.nan))
    graph = random_mask(*(lead or ()), 75, 203)
    problem = make_problem(graph, heads, 9, score="dot", channels=16, batch=lead or (), dtype=dtype)
    problem = Problem(None, problem.tensors) if lead is None else problem
    assert_matches_reference(problem)
    assert len(calls) == 6  # three blocks, forward and again in backward
    assert_same_bits_at_any_thread_count(problem)
