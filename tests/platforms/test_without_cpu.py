"""What works where FASTGAT_CPU=0 left the compiled module out. Each case runs in a process that lacks it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastgat
from fastgat.cli import main
from tests.compat import plain_pygat
from tests.problems import SCORES, assert_matches_reference, make_problem, random_graph


def run_without_cpu(case, **variables):
    hide = "import sys; sys.modules['fastgat._cpu'] = None"
    command = [
        sys.executable,
        "-c",
        f"{hide}; from tests.platforms.test_without_cpu import *; {case.__name__}()",
    ]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | variables, check=True)


def use_the_package():
    assert fastgat.available_backends("cpu") == ["reference"]
    torch.manual_seed(0)
    adj = (torch.rand(40, 40) < 0.2).float().fill_diagonal_(1)
    x, edge_index = torch.randn(40, 6), adj.nonzero().T.flip(0)
    graph = fastgat.Graph.from_edge_index(edge_index, 40)
    with pytest.warns(RuntimeWarning, match="no fused kernels for cpu.*FASTGAT_CPU"):
        torch.testing.assert_close(fastgat.aggregate(x, graph, "sum"), adj @ x)
    for given in (adj, adj.bool(), adj.to_sparse_csr(), (adj - 1) * 1e9):
        torch.testing.assert_close(fastgat.aggregate(x, fastgat.Graph.from_adjacency(given), "sum"), adj @ x)

    model = fastgat.nn.GAT(6, 4, 3)
    for _ in range(2):  # the second call compares the edges with those of the cached graph
        model(x, edge_index).sum().backward()
    plain = plain_pygat.GAT(6, 4, 3, 0.6, 0.2, 2).eval()
    expected = plain(x, adj)
    torch.testing.assert_close(fastgat.accelerate(plain, (x, adj), strict=True)(x, adj), expected)

    for sample in (
        lambda: fastgat.k_hop(graph, 2),
        lambda: fastgat.random_walks(graph, 3),
        lambda: fastgat.walk_diffusion(graph, 3, 2),
        lambda: fastgat.sample_neighbors(graph, 2),
        lambda: fastgat.NeighborLoader(graph, [2]),
    ):
        with pytest.raises(RuntimeError, match=r"needs the compiled CPU module.*FASTGAT_CPU"):
            sample()
    assert main(["info"]) == main(["check"]) == main(["train", "--epochs", "2"]) == 0


def run_triton():
    assert fastgat.available_backends("cpu") == ["triton", "reference"]
    torch.manual_seed(0)
    for score in SCORES:
        assert_matches_reference(make_problem(random_graph(), 2, 4, score=score, dropout=0.3))


def test_all_but_the_samplers_runs_on_the_reference():
    run_without_cpu(use_the_package)


def test_the_triton_kernels_need_no_cpu_module():
    pytest.importorskip("triton")
    run_without_cpu(run_triton, TRITON_INTERPRET="1")
