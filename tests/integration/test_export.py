"""Recorded programs: torch.export and torch.jit.trace."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fastgat
from tests.integration.subjects import assert_same_as_eager, every_subject, make_inputs, make_subject
from tests.nn.helpers import EXACT, leaf
from tests.problems import TERMS, make_problem, random_graph

pytestmark = [
    pytest.mark.usefixtures("fused_only"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.* is deprecated"),
]


def export_for_every_size(subject, form, **options):
    inputs, larger = make_inputs(form, 11), make_inputs(form, 17)
    if hasattr(torch.export, "AdditionalInputs"):
        sizes = torch.export.AdditionalInputs()
        sizes.add(inputs)
        sizes.add(larger)
    else:  # torch 2.7 has no AdditionalInputs
        sizes = torch.export.ShapesCollection()
        for a, b in zip(tree_leaves(inputs), tree_leaves(larger), strict=True):
            if a is not None:
                sizes[a] = {i: torch.export.Dim.DYNAMIC for i in range(a.dim()) if a.shape[i] != b.shape[i]}
    return torch.export.export(subject, inputs, dynamic_shapes=sizes, **options)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("gat_attention", "graph"),
        ("gatv2_attention", "adj"),
        ("GraphAttention", "edge_index"),
        ("GraphAttentionV2", "looped_graph"),
        ("GAT", "graph"),
        ("GATv2", "none"),
        ("pygat.GAT", "adj"),
        ("pygat.SpGAT", "dense_graph"),
    ],
)
@pytest.mark.quick_on_oldest(where=lambda name: name == "GraphAttention")
def test_a_loaded_program_trains_on_graphs_of_other_sizes(name, form):
    subject = make_subject(name)
    module = saved_and_loaded(export_for_every_size(subject, form)).module()
    for nodes in (8, 26):
        assert_same_as_eager(module, subject, make_inputs(form, nodes), module)


def test_strict_export_and_decomposition():
    subject = make_subject("GraphAttention")
    module = export_for_every_size(subject, "looped_graph", strict=True).run_decompositions().module()
    assert_same_as_eager(module, subject, make_inputs("looped_graph", 26), module)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.quick_on_oldest
def test_a_program_does_not_assume_that_every_row_has_an_edge(strict):
    subject, (x, graph, edge) = make_subject("pygat.GAT", 0.0), make_inputs("graph")
    edges = graph.edge_index
    edges[1, :9] = torch.arange(9)
    full = fastgat.Graph.from_edge_index(edges, 9)
    assert graph.has_empty_rows and not full.has_empty_rows
    module = torch.export.export(subject, (x, full, edge), strict=strict).module()
    assert_close(module(x, graph, edge), subject(x, graph, edge), **EXACT)


class Holder(torch.nn.Module):
    def __init__(self, subject, graph):
        super().__init__()
        self.subject, self.graph = subject, graph

    def forward(self, x, edge):
        return self.subject(x, self.graph, edge)


@pytest.mark.parametrize("form", ["graph", "looped_graph"])
def test_a_graph_held_by_the_module_is_saved_with_the_program(form):
    x, graph, edge = make_inputs(form)
    holder = Holder(make_subject("GraphAttention"), graph)
    module = saved_and_loaded(torch.export.export(holder, (x, edge))).module()
    assert_same_as_eager(module, holder, (leaf(*x.shape), leaf(*edge.shape)), module)


def test_another_process_needs_only_the_import(tmp_path):
    subject, inputs = make_subject("GAT").eval(), make_inputs("looped_graph")
    torch.export.save(torch.export.export(subject, inputs), tmp_path / "model.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    script = (
        "import fastgat, torch as t; t.save(t.export.load('model.pt2').module()(*t.load('inputs.pt')), 'out')"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(fastgat.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert_close(torch.load(tmp_path / "out"), subject(*inputs), **EXACT)


@every_subject
def test_a_trace_follows_new_edges_and_draws_new_dropout(name, form):
    subject, (x, graph, edge) = make_subject(name), make_inputs(form)
    traced = torch.jit.trace(subject, (x, graph, edge), check_trace=False)
    other = (graph.roll(1, 0), edge) if form == "adj" else (graph[:, 3:], leaf(*edge[3:].shape))
    assert_same_as_eager(traced, subject, (leaf(*x.shape), *other))


@every_subject
@pytest.mark.parametrize("nodes", [6, 40])
def test_a_trace_takes_another_number_of_nodes(name, form, nodes):
    subject = make_subject(name)
    traced = torch.jit.trace(subject, make_inputs(form), check_trace=False)
    assert_same_as_eager(traced, subject, make_inputs(form, nodes))


def test_a_trace_refuses_another_kind_of_graph():
    x, edges, edge = make_inputs("edge_index")
    traced = torch.jit.trace(make_subject("GAT", 0.0), (x, edges, edge))
    with pytest.raises(RuntimeError, match="recorded for an integer edge_index"):
        traced(x, edges.double(), edge)


@pytest.mark.parametrize("name", ["x_src", "x_dst", "att", "value", "edge_feat", "edge_bias", "edge_weight"])
def test_a_trace_refuses_a_tensor_that_the_kernel_would_overrun(name):
    problem = make_problem(random_graph(), score="gatv2", channels=2, terms=TERMS)
    names, tensors = zip(*problem.tensors.items(), strict=True)
    traced = torch.jit.trace(lambda *given: problem(**dict(zip(names, given, strict=True))), tensors)
    with pytest.raises(RuntimeError, match="recorded for other inputs"):
        traced(*{**problem.tensors, name: problem.tensors[name][:1]}.values())
