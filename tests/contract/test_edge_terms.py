"""GAT's edge terms, which the CPU takes on its fast path, and GATv2's unprojected edge features."""

import pytest
import torch
from torch.testing import assert_close

from fastgat import Graph
from fastgat.backends import cpu, memory
from tests.contract.test_plain import with_offsets
from tests.problems import (
    DTYPES,
    TERMS,
    assert_matches_reference,
    assert_same_bits_at_any_thread_count,
    hub_graph,
    make_problem,
    random_graph,
)


@pytest.mark.native
@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize(("heads", "width"), [(1, 7), (2, 3), (3, 20), (4, 16), (8, 8), (8, 32), (11, 8)])
def test_each_term_at_every_degree_and_size_of_score(target, term, heads, width):
    dst = torch.arange(40).repeat_interleave(torch.arange(40))
    graph = Graph.from_edge_index(torch.stack([dst[torch.randperm(len(dst))], dst]).to(target.device), 40)
    assert_matches_reference(with_offsets(make_problem(graph, heads, width, terms=[term], dropout=0.3)))


@pytest.mark.native
@pytest.mark.parametrize("constant", [*TERMS, "saved sums"])
def test_the_bits_do_not_depend_on_what_is_wanted_or_saved(target, monkeypatch, constant):
    problem = make_problem(hub_graph([70, 2100], 300, target.device), 4, 16, terms=TERMS, dropout=0.3)
    expected = problem.differentiate()
    if constant == "saved sums":
        monkeypatch.setattr(cpu.ADDITIVE, "saves_sums", None)
    else:
        name = constant.replace("term", "score")
        problem.options[name] = problem.tensors.pop(name)
        del expected[f"d_{name}"]
    assert_close(problem.differentiate(), expected, rtol=0, atol=0)


def with_features(graph, heads=3, width=5, features=3, **options):
    problem = make_problem(graph, heads, width, score="gatv2", **options)
    like, edges = (
        problem.tensors["x_src"],
        (graph.num_dst, graph.num_src) if graph.is_dense else (graph.num_edges,),
    )
    problem.tensors["edge_attr"] = torch.randn(*edges, features).to(like)
    problem.tensors["edge_key"] = (torch.randn(*like.shape[-2:], features) / max(features, 1) ** 0.5).to(like)
    return problem


def test_gatv2_features_are_its_edge_feat_before_the_projection(target):
    problem = with_features(random_graph(device=target.device), dtype=torch.float64)
    feat = torch.einsum("hcf,ef->ehc", problem.tensors["edge_key"], problem.tensors["edge_attr"])
    assert_close(problem(), problem(edge_attr=None, edge_key=None, edge_feat=feat))


@pytest.mark.parametrize(
    ("heads", "width", "features"),
    [(1, 7, 1), (2, 9, 0)]
    + [pytest.param(*sizes, marks=pytest.mark.native) for sizes in [(8, 8, 16), (4, 32, 3), (11, 3, 37)]],
)
def test_any_number_of_gatv2_features(target, heads, width, features):
    assert_matches_reference(with_features(random_graph(device=target.device), heads, width, features))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gatv2_features_with_every_option(target, dtype):
    options = {"terms": TERMS[1:], "channels": 9, "batch": (2,), "dropout": 0.3, "return_attention": True}
    assert_matches_reference(with_features(random_graph(device=target.device), dtype=dtype, **options))


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_gatv2_features_off_a_masks_edges_are_not_read(target, batch):
    allowed = torch.rand(*batch, 6, 7, device=target.device) < 0.4
    problem = with_features(Graph.from_adjacency(allowed), batch=batch)
    problem.tensors["edge_attr"][~allowed.reshape(-1, 6, 7).any(0)] = torch.nan
    assert_matches_reference(problem)


@pytest.mark.native
def test_gatv2_features_on_hubs_and_at_any_thread_count(target):
    problem = with_features(hub_graph([3000], 700, target.device), 4, 16, 5)
    assert_matches_reference(problem)
    assert_same_bits_at_any_thread_count(problem)


@pytest.mark.native
def test_gatv2_features_make_no_tensor_of_messages(target, monkeypatch):
    graph, sizes, allocate = random_graph(50, 50, 4000, target.device), [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda *a, **k: sizes.append(a[1]) or allocate(*a, **k))
    with_features(graph, 4, 32, 8).differentiate()
    assert 4000 * 8 <= max(torch.Size(size).numel() for size in sizes) < 4000 * 4 * 32 / 3
