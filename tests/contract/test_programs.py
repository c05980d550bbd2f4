"""The general engine on each backend, and the second derivatives that it gives the tuned operators."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fastgat
from fastgat import Graph, edge_softmax, edge_sum
from fastgat.bench.formulas import FORMULAS
from fastgat.cli.check_cases import Case
from fastgat.graph import plan
from fastgat.testing import check_gradients
from tests.probes import forbid_the_reference
from tests.program.helpers import assert_same, derivatives, random_graph


@pytest.fixture(autouse=True)
def has_engine(target):
    if target.backend == "cuda" and "triton" not in fastgat.available_backends(target.device):
        pytest.skip("the CUDA kernels leave edge programs to Triton")


def everything(x_i, x_j, e_ij, kind_ij, table, w):
    """It has each kind of step."""
    hidden = F.dropout(torch.tanh(x_i * x_j + table[kind_ij]), 0.25).view(-1, 2, 3) @ w
    gate = torch.atan2(e_ij, F.softplus(x_j[:, :5])).unsqueeze(1) + hidden.amax(1, keepdim=True)
    weighted = edge_softmax(F.elu(hidden).sum(-1, keepdim=True)) * gate
    return weighted, gate - edge_sum(gate), hidden + (e_ij.abs() + 1).pow(x_i[:, :1]).unsqueeze(1)


@pytest.mark.parametrize("kind", ["hubs", "all pairs", "no edges"])
def test_every_step_matches_the_reference(target, kind, monkeypatch):
    monkeypatch.setattr(plan, "chunk_length", lambda: 2)
    edge_index = random_graph(4, 5, 0 if kind == "no edges" else 11).edge_index
    edge_index[1, :6], edge_index[0, 5:] = 2, 1
    graph = None if kind == "all pairs" else Graph.from_edge_index(edge_index, (4, 5)).to(target.device)
    count = 20 if graph is None else graph.num_edges
    shapes = (4, 6), (5, 6), (count, 5), (4, 6), (3, 5)
    tensors = [torch.randn(shape, dtype=torch.float64, device=target.device) for shape in shapes]

    def call(src, dst, e, table, w):
        kinds = torch.arange(count, device=target.device) % 4
        given = {"x": (src, dst), "e": e, "kind": kinds, "table": table, "w": w}
        return fastgat.propagate(everything, graph, reduce=("sum", None, "max"), **given)

    check_gradients(call, *tensors)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("san", torch.float32),
        ("gated_gcn", torch.bfloat16),
        ("gine", torch.float16),
        ("point_transformer", torch.float32),
    ],
    ids=str,
)
def test_formulas_keep_the_rounding_bound(target, name, dtype):
    function, inputs = FORMULAS[name].call(
        random_graph(), 11, torch.Generator().manual_seed(0), target.device, dtype
    )
    check_gradients(lambda own: function(**own), inputs)


TERMS = {"edge_terms": True, "return_attention": True, "dropout": 0.3}
SMALL = functools.partial(Case, "", heads=2, width=3, num_src=3, num_dst=4, num_edges=6)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(SMALL(batch=(2,), **TERMS), id="gat"),
        pytest.param(SMALL(score="gatv2", density=0.5, batch=(2,), mask_batch=(2,), **TERMS), id="gatv2"),
        pytest.param(SMALL(score="dot", all_pairs=True, **TERMS), id="dot"),
        pytest.param(SMALL(reduce="max", edge_terms=True), id="max"),
        pytest.param(SMALL(reduce="mean", edge_terms=True), id="mean"),
    ],
)
def test_second_derivatives_of_the_operators_stay_fused(target, case, monkeypatch):
    function, arguments = case.build(torch.device(target.device), torch.float64)
    leaves = [t.requires_grad_() for t in arguments.values() if torch.is_tensor(t)]
    torch.manual_seed(0)
    with fastgat.use_backend("reference"):
        expected = derivatives(function(**arguments), leaves, 2)
    forbid_the_reference(monkeypatch)
    torch.manual_seed(0)
    assert_same(derivatives(function(**arguments), leaves, 2), expected)
