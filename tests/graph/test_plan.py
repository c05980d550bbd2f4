"""The GPU's plans, made here for CPU graphs."""

import pickle

import pytest
import torch

import fastgat
from fastgat import Graph
from fastgat.backends import native
from fastgat.graph import as_graph, cache, plan
from fastgat.graph.structure import sort_by_torch
from tests.problems import hub_graph, random_edges, random_graph


@pytest.fixture
def planning(monkeypatch):
    monkeypatch.setattr(plan, "DEVICES", {"cpu"})
    cache.clear()
    yield
    cache.clear()


@pytest.mark.parametrize("degrees", [[], [127], [128], [130, 191, 192, 5000, 100_000]], ids=str)
def test_a_plan_covers_each_slot_once_and_each_row_once(planning, degrees):
    structure = hub_graph(degrees, 4500)._structure
    for rows in (structure.by_dst, structure.by_src):
        row, begin, count, parts = rows.plan.long().t()
        chunks, degree = rows.num_chunks, rows.ptr.diff().long()
        slots = torch.cat(
            [torch.arange(b, b + n) for b, n in zip(begin.tolist(), count.tolist(), strict=True)]
        )
        assert torch.equal(slots.sort().values, torch.arange(structure.num_edges))
        assert torch.equal(torch.searchsorted(rows.ptr, slots, right=True) - 1, row.repeat_interleave(count))
        assert torch.equal(row[chunks:].sort().values, torch.arange(4500))
        assert (degree[row[chunks:]].diff() <= 0).all()

        hubs = parts.nonzero().flatten()
        assert hubs.tolist() == list(range(chunks, chunks + (degree >= 2 * plan.chunk_length()).sum()))
        assert torch.equal(row[hubs].repeat_interleave(parts[hubs]), row[:chunks])
        assert torch.equal(begin[hubs], parts[hubs].cumsum(0) - parts[hubs])
        assert (parts[hubs] >= 2).all() and (parts[hubs] ** 2 <= degree[row[hubs]]).all()
        same_hub = row[:chunks].diff() == 0
        assert torch.equal(begin[:chunks].diff()[same_hub], count[:chunks][:-1][same_hub])


def test_a_small_graph_is_planned_only_on_the_side_that_has_a_hub(planning):
    assert len(random_graph(500, 500, plan.MIN_EDGES - 1)._structure.by_dst.plan) == 0
    sources = torch.arange(300)
    star = Graph.from_edge_index(torch.stack([sources, sources * 0]), 300)._structure
    assert (star.by_dst.num_chunks, len(star.by_src.plan)) == (300 // plan.chunk_length(), 0)


def test_a_cpu_graph_has_no_plan():
    assert hub_graph([300], 5000)._structure.by_dst.plan is None


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("many_edges", [12_000, plan.MANY_EDGES])
def test_the_devices_sort_makes_the_same_plans(planning, monkeypatch, self_loops, many_edges):
    monkeypatch.setattr(plan, "MANY_EDGES", many_edges)  # the loops take the graph past the first
    edges = hub_graph([127, 700], 5000).edge_index
    expected = Graph.from_edge_index(edges, 5000, self_loops=self_loops)._structure.tensors()
    assert len(expected) == 8 + self_loops
    torch.testing.assert_close(sort_by_torch(edges, 5000, 5000, self_loops).tensors(), expected)


def test_plans_are_made_and_dropped_as_a_graph_moves(monkeypatch):
    graph = hub_graph([300], 50)
    stored, bare = pickle.dumps(graph), graph._structure
    monkeypatch.setattr(plan, "DEVICES", {"cpu"})
    planned = bare.to(torch.device("cpu"))
    assert planned.by_dst.num_chunks and planned.by_src.num_chunks
    torch.testing.assert_close(pickle.loads(stored)._structure.tensors(), planned.tensors())
    assert graph.to("meta")._structure.by_dst.plan is None
    assert planned.to(torch.device("meta")).by_dst.plan is None


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("self_loops", [False, True])
def test_compiled_code_hands_the_plans_to_the_kernels(planning, monkeypatch, prepared, self_loops):
    edges, x, seen = hub_graph([300], 50).edge_index, torch.randn(1, 50, 4), []  # a batch takes a GPU's steps
    graph = Graph.from_edge_index(edges, 50, self_loops=self_loops)
    problem = native.problem
    monkeypatch.setattr(native, "problem", lambda call: seen.append(call) or problem(call))
    layer = fastgat.nn.GraphAttention(4, 3, self_loops=self_loops)
    torch.compiler.reset()
    torch.compile(layer, backend="aot_eager", fullgraph=True)(
        x, graph if prepared else edges
    ).sum().backward()
    assert len(seen) == 2
    for call in seen:
        torch.testing.assert_close(call.structure.tensors(), graph._structure.tensors())


def test_each_stream_has_its_own_cached_graphs(monkeypatch):
    edges, found = random_edges(9, 9, 30), []
    for stream in (1, 2, 1):
        monkeypatch.setattr(cache, "_stream", lambda tensor, stream=stream: stream)
        found.append(as_graph(edges, 9, 9)._structure)
    assert found[0] is found[2] and found[0] is not found[1]
