"""A GAT step stays as cheap as counts.py found it. tests/cuda/emulate.py runs this at full size."""

import pytest
import torch

from fastgat import Graph
from fastgat.graph import plan
from tests.cuda import counts, emulate

pytestmark = pytest.mark.skipif(not emulate.IS_FULL_SIZE, reason="runs under tests/cuda/emulate.py")


@pytest.mark.parametrize(("hub", "launches"), [(0, 3), (1000, 5), (20_000, 5)])
def test_launches_with_saved_sums(hub, launches):
    assert counts.launches(counts.synthetic_graph(hub)) == launches


@pytest.mark.parametrize(("hub", "launches"), [(0, 3), (1000, 6)])
def test_launches_with_a_walk_over_targets(hub, launches):
    assert counts.launches(counts.synthetic_graph(hub, degree=5)) == launches


@pytest.mark.parametrize("name", counts.SUITE)
def test_three_quarters_of_the_edge_slots_are_useful(data_dir, name):
    assert 0.75 <= counts.useful_slots(counts.suite_graph(data_dir, name)) <= 1


def test_a_block_counts_the_slots_of_its_longest_row():
    """Eight rows fill a block, whose longest takes three rounds of four edges."""
    dst = torch.arange(8).repeat_interleave(torch.tensor([1, 0, 4, 5, 2, 9, 1, 2]))
    assert counts.useful_slots(Graph.from_edge_index(torch.stack([dst, dst]), 8)) == 24 / (8 * 12)


@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize("hub", [0, 1000])
def test_only_hubs_take_scratch_for_their_edges(width, hub):
    graph = counts.synthetic_graph(hub, degree=5)
    memory = counts.memory(graph, width)
    # A chunk leaves at most six words in each thread, and backward keeps four for each target and head.
    threads = counts.HEADS * width // 4
    chunks = (hub // plan.chunk_length() + bool(hub)) * threads * 6 * 4
    targets = graph.num_dst * counts.HEADS * 4 * 4
    assert chunks / 2 <= memory.forward_scratch <= chunks
    assert targets <= memory.backward_scratch <= targets + 2 * chunks
    # The output, the statistics, three gradients, and one workspace for each call that needs any.
    assert memory.allocations == 6 + bool(hub)
