"""Results of a few MiB, which the CPU kernels write past the caches on 1 or 2 threads, but not on 5."""

import pytest

from fastgat._runtime import cpu_module
from tests.problems import (
    assert_matches_reference,
    assert_same_bits_at_any_thread_count,
    every_score,
    hub_graph,
    make_problem,
)

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def streaming_on_any_processor():
    previous = cpu_module.allow_streaming(True)
    yield
    cpu_module.allow_streaming(previous)


@every_score
@pytest.mark.parametrize(
    ("heads", "width", "hub"), [(8, 8, 2100), (10, 8, 2100), (3, 48, 2100), (8, 32, 2100), (8, 32, 7000)]
)
@pytest.mark.redundant(
    "cuda", "only the CPU streams its stores", where=lambda heads, width: (heads, width) != (8, 8)
)
def test_streamed_results_are_those_of_ordinary_stores(target, score, heads, width, hub):
    graph = hub_graph([100, hub], 2**19 // (heads * width) + 1, target.device)
    problem = make_problem(graph, heads, width, score=score)
    if target.backend == "cpu":
        assert_same_bits_at_any_thread_count(problem)
    assert_matches_reference(problem)
