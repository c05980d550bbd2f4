"""The dot product's backward on the CPU keeps two numbers for each edge, unless the call is too large."""

import pytest
import torch

from fastgat._runtime import cpu_module
from tests.problems import assert_matches_reference, hub_graph, make_problem

pytestmark = pytest.mark.native


@pytest.fixture
def stop_keeping_edges():
    yield lambda: cpu_module.allow_keeping_edges(False)
    cpu_module.allow_keeping_edges(True)


@pytest.mark.parametrize("terms", [[], ["edge_term", "edge_bias", "edge_weight"]], ids=["plain", "terms"])
@pytest.mark.parametrize(
    ("heads", "width", "features", "dtype"),
    [(8, 8, 16, torch.float32), (11, 20, 13, torch.float32), (3, 8, 8, torch.float64)],
    ids=str,
)
def test_edges_found_again_have_the_bits_of_kept_ones(
    target, stop_keeping_edges, terms, heads, width, features, dtype
):
    if target.backend != "cpu":
        pytest.skip("only the CPU keeps edges")
    graph = hub_graph([100, 2100], 300, target.device)
    problem = make_problem(
        graph, heads, width, score="dot", terms=terms, features=features, dtype=dtype, batch=(2,), dropout=0.3
    )
    kept = problem.differentiate()
    stop_keeping_edges()
    torch.testing.assert_close(problem.differentiate(), kept, rtol=0, atol=0)
    assert_matches_reference(problem)
