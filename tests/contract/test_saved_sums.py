"""The GPU backends' fast path for GAT, whose forward saves the sums that spare backward a walk."""

import pytest
import torch

from fastgat import Graph
from fastgat.backends import selection
from fastgat.graph import plan
from tests.contract.conftest import TARGETS
from tests.problems import assert_matches_reference, make_problem

pytestmark = pytest.mark.parametrize("target", [t for t in TARGETS if t in ("cuda", "triton")], indirect=True)
HUB = 2 * plan.chunk_length()


def with_degrees(degrees, device, num_src=6):
    dst = torch.arange(len(degrees)).repeat_interleave(torch.tensor(degrees))
    edges = torch.stack([torch.randint(num_src, dst.shape), dst]).to(device)
    return Graph.from_edge_index(edges, (num_src, len(degrees)))


@pytest.fixture
def walks_over_targets(target, monkeypatch):
    """For each backward, whether it had no saved sums."""
    general = selection.backend(target.backend).GENERAL
    seen, backward = [], general.backward

    def spy(call, *results):
        seen.append(call.sums is None)
        backward(call, *results)

    monkeypatch.setattr(general, "backward", spy)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "width", "dropout"), [(8, 8, 0.0), (3, 20, 0.4), (1, 128, 0.4)])
def test_saved_sums_replace_the_walk_over_targets(target, walks_over_targets, dtype, heads, width, dropout):
    graph = with_degrees([0, 1, 30, HUB + 3, 17], target.device)
    assert_matches_reference(make_problem(graph, heads, width, dtype=dtype, dropout=dropout, batch=(2,)))
    assert walks_over_targets == [False]


def test_few_edges_for_each_target_save_no_sums(target, walks_over_targets):
    make_problem(with_degrees([7, 7, 8], target.device)).differentiate()
    assert walks_over_targets == [True]


def test_a_head_of_several_pieces(target, walks_over_targets):
    assert_matches_reference(make_problem(with_degrees([9, 8], target.device, 3), 1, 1030))
    assert walks_over_targets == [target.backend == "cuda"]


def test_sums_found_again_give_the_same_bits(target, monkeypatch):
    problem = make_problem(with_degrees([0, 30, HUB], target.device), 2, 12, dropout=0.3)
    expected = problem.differentiate()
    monkeypatch.setattr(selection.backend(target.backend).ADDITIVE, "saves_sums", None)
    torch.testing.assert_close(problem.differentiate(), expected, atol=0, rtol=0)


# Triton's interpreter computes with NumPy, which warns of the NaN that this test makes.
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_saved_sums_keep_an_empty_rows_upstream_gradient_out(target):
    problem = make_problem(with_degrees([0, 40], target.device), 2, 8)
    leaves = [t.requires_grad_() for t in problem.tensors.values()]
    (out,) = problem()
    upstream = torch.ones_like(out)
    upstream[0] = torch.nan
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out, leaves, upstream))


@pytest.mark.parametrize("offset", [-20, 20])
def test_scores_of_one_sign_give_the_targets_score_no_gradient(target, walks_over_targets, offset):
    problem = make_problem(with_degrees([5, 30, HUB], target.device), 2, 8)
    problem.tensors["score_dst"] += offset
    assert not problem.differentiate()["d_score_dst"].any()
    assert walks_over_targets == [False]
