"""GAT without edge terms, on the fast path that the CPU has for narrow heads."""

import pytest
import torch

from fastgat import Graph
from fastgat.backends import cpu
from tests.problems import (
    assert_matches_reference,
    assert_same_bits_at_any_thread_count,
    hub_graph,
    make_problem,
    random_graph,
)

pytestmark = pytest.mark.native
# Around the sums at which a row needs a shift, and far beyond them.
OFFSETS = [0.0, -900.0, -300.0, -55.0, 9.0, 14.0, 70.0, 200.0]


def with_offsets(problem):
    """Each target and head gets scores of another size."""
    scores = problem.tensors["score_dst"]
    offsets = torch.tensor(OFFSETS)[torch.randint(len(OFFSETS), scores.shape)]
    problem.tensors["score_dst"] = scores + offsets.to(scores)
    return problem


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("heads", [1, 2, 3, 5, 9])
def test_rows_of_every_length(target, dtype, heads):
    graph = random_graph(41, 37, 400, target.device)
    for width in (
        1,
        2,
        3,
        4,
        7,
        8,
        9,
        12,
        15,
        16,
        17,
        24,
        31,
        32,
        33,
        47,
        51,
        64,
        85,
        86,
        128,
        129,
        256,
        257,
    ):
        assert_matches_reference(make_problem(graph, heads, width, dtype=dtype))


@pytest.mark.parametrize("heads", [1, 2, 4, 8])
def test_every_degree(target, heads):
    dst = torch.arange(40).repeat_interleave(torch.arange(40))
    edges = torch.stack([dst[torch.randperm(len(dst))], dst]).to(target.device)
    assert_matches_reference(make_problem(Graph.from_edge_index(edges, 40), heads, 8, dropout=0.3))


@pytest.mark.parametrize("heads", [1, 3, 8])
@pytest.mark.quick_on_arm
def test_scores_of_every_size_side_by_side(target, heads):
    graph = hub_graph([40, 2100, 2200, 3100], 60, target.device)
    assert_matches_reference(with_offsets(make_problem(graph, heads, 8)))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_output_scales_with_extreme_values(target, size):
    problem = with_offsets(make_problem(random_graph(40, 40, 300, target.device), 8, 8))
    (out,) = problem(value=problem.tensors["value"] * size)
    torch.testing.assert_close(out / size, problem()[0])


@pytest.mark.parametrize("heads", [1, 8])
def test_sources_with_a_score_of_minus_infinity_are_left_out(target, heads):
    # Of the hub, only the last chunk has a finite score. Target 1 has none.
    src = torch.cat([torch.zeros(5000, dtype=torch.long), torch.tensor([1, 2, 0, 0, 1])])
    dst = torch.cat([torch.zeros(5002, dtype=torch.long), torch.tensor([1, 2, 2])])
    problem = make_problem(Graph.from_edge_index(torch.stack([src, dst]).to(target.device), 3), heads, 8)
    problem.tensors["score_src"] -= 1000
    problem.tensors["score_src"][0] = -torch.inf
    assert_matches_reference(problem)


@pytest.mark.parametrize(("heads", "width"), [(1, 7), (3, 20), (8, 32), (11, 8)])
def test_the_bits_do_not_depend_on_what_is_saved(target, monkeypatch, heads, width):
    graph = hub_graph([2100, 3100], 500, target.device)
    problem = with_offsets(make_problem(graph, heads, width, batch=(2,), dropout=0.3))
    saved = problem.differentiate()
    monkeypatch.setattr(cpu.ADDITIVE, "saves_sums", None)
    torch.testing.assert_close(problem.differentiate(), saved, rtol=0, atol=0)
    torch.manual_seed(1)
    assert torch.equal(problem()[0], saved["out"])


@pytest.mark.parametrize(
    ("targets", "edges", "width", "sums"),
    [(32_768, 3000, 16, 256), (32_769, 3000, 16, 0), (100, 801, 32, 512), (100, 800, 32, 0)],
)
def test_sums_are_saved_up_to_32_mib_unless_wide_heads_have_few_edges(target, targets, edges, width, sums):
    problem = make_problem(random_graph(50, targets, edges, target.device), 8, width)
    leaves, kept = {name: t.clone().requires_grad_() for name, t in problem.tensors.items()}, {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        problem(**leaves)
    saved = sum(t.numel() for t in kept.values()) - sum(t.numel() for t in leaves.values())
    # The GPU's kernels have their own rule for when sums pay.
    expected = [16 + sums] if target.backend == "cpu" else [16, 16 + 2 * 8 * width]
    assert saved / targets in expected
    assert_matches_reference(problem)


def test_the_bits_do_not_depend_on_the_layout_of_the_scores(target):
    problem = with_offsets(make_problem(hub_graph([70, 2100], 500, target.device), 16, 8, dropout=0.3))
    shared = problem.tensors["score_src"][:, :1].expand(-1, 16)
    results = []
    for scores in (shared, shared.contiguous()):
        torch.manual_seed(0)
        results += problem(score_src=scores)
    assert torch.equal(*results)


@pytest.mark.parametrize(("heads", "width"), [(8, 8), (3, 20)])
@pytest.mark.redundant("cuda", "the host's threads do not affect its kernels")
def test_the_bits_do_not_depend_on_where_the_threads_cut_the_rows(target, heads, width):
    graph = hub_graph(range(65, 265, 2), 8000, target.device)
    assert_same_bits_at_any_thread_count(with_offsets(make_problem(graph, heads, width)))
