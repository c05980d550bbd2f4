"""The paths of the Triton kernels that the contract suite's small problems miss."""

import pytest
import torch

import fastgat
from fastgat import Graph
from fastgat.backends.triton import launch
from fastgat.backends.triton.arguments import CHUNK
from fastgat.backends.triton.dense import kernels as tiles
from fastgat.backends.triton.support import is_interpreted, missing
from tests.contract.test_aggregate import make
from tests.problems import TERMS, assert_matches_reference, make_problem, random_graph

pytestmark = [
    pytest.mark.skipif(bool(missing("cpu") and missing("cuda")), reason="needs a GPU or TRITON_INTERPRET=1"),
    pytest.mark.parametrize("target", ["triton"], indirect=True),
]
both_scores = pytest.mark.parametrize("v2", [False, True], ids=["gat", "gatv2"])


def banded(device):
    """Three by three tiles, the last ones partial. Four of them are empty, among them a whole column."""
    adj = torch.rand(70, 67) < 0.3
    adj[:, 32:64] = adj[32:64, :32] = False
    return Graph.from_adjacency(adj.to(device))


@both_scores
def test_several_tiles_each_way(target, v2):
    options = {"terms": TERMS, "dropout": 0.3, "return_attention": True}
    assert_matches_reference(make_problem(banded(target.device), 1, 3, v2=v2, **options))


@pytest.mark.skipif(not is_interpreted(), reason="counts calls in the interpreter")
def test_empty_tiles_are_skipped(target, monkeypatch):
    visits, pairs_of = [], tiles.pairs_of
    monkeypatch.setattr(tiles, "pairs_of", lambda *args: visits.append(1) or pairs_of(*args))
    make_problem(banded(target.device), 1, 3, terms=["edge_bias"], return_attention=True).differentiate()
    assert len(visits) == 5 * 5  # tiles with edges, times passes


@pytest.mark.parametrize(("width", "channels"), [(1030, None), (3, 1030), (1030, 2)])
def test_a_head_wider_than_a_program(target, width, channels):
    graph = random_graph(3, 2, 3, target.device)
    options = {"v2": channels is not None, "channels": channels, "terms": TERMS, "return_attention": True}
    assert_matches_reference(make_problem(graph, 1, width, **options))


@pytest.mark.parametrize(("width", "channels"), [(3, 70), (70, 2)])
def test_a_head_wider_than_a_tile(target, width, channels):
    graph = Graph.from_adjacency(torch.rand(4, 5, device=target.device) < 0.7)
    assert_matches_reference(make_problem(graph, 1, width, v2=True, channels=channels))


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_aggregating_more_features_than_a_program_holds(target, reduce):
    assert_matches_reference(make(random_graph(3, 2, 5, target.device), 1030, reduce, True))


def test_the_first_largest_wins_across_a_hubs_chunks(target):
    degree = 9 * CHUNK + 5  # merging takes two steps
    sources = torch.arange(degree, device=target.device)
    graph = Graph.from_edge_index(torch.stack([sources, sources * 0]), (degree, 1))
    value = torch.zeros(degree, 3, device=target.device)
    value[[CHUNK, -1], 0], value[[2 * CHUNK, -1], 1], value[:, 2] = 7, torch.nan, -torch.inf
    value[3, 1] = torch.inf
    out, winner = torch.empty_like(value[:1]), torch.empty_like(value[:1], dtype=torch.int32)
    call = fastgat.backends.interface.Gather(graph._structure.by_dst, "max", value, None, None, None)
    fastgat.backends.triton.gather(call, out, winner)
    torch.testing.assert_close(out, value.new_tensor([[7, torch.nan, -torch.inf]]), equal_nan=True)
    assert winner.tolist() == [[CHUNK, 2 * CHUNK, 0]]


def test_more_samples_and_heads_than_a_grid_holds(target, monkeypatch):
    monkeypatch.setattr(launch, "MAX_GRID", 2)
    problem = make_problem(random_graph(2, 2, 3, target.device), 3, 130, batch=(3,), dropout=0.3)
    assert_matches_reference(problem)
