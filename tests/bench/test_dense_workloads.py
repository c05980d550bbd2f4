import json
import runpy
from pathlib import Path

import pytest
import torch

from fastgat.bench.case import Case, Pairs
from fastgat.bench.cell import measure
from fastgat.bench.contenders import plain
from fastgat.bench.contenders.fused import Fused
from fastgat.bench.scores import SCORES
from fastgat.bench.workloads import make_workload
from fastgat.cli import main

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def small(density=0.3, workload="dense", **parameters):
    return Case(workload=workload, pairs=Pairs(3, 37, density), heads=2, dim=5, dtype="float64", **parameters)


def assert_agree(case, *names):
    for name, entry in measure(case, names, budget=0).entries.items():
        assert entry.note is None and entry.error < 1e-12, name


@pytest.mark.parametrize("density", [0.0, 0.3, None])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("edge_terms", [False, True])
def test_the_plain_operator_agrees(density, score, edge_terms):
    assert_agree(small(density, score=score, edge_terms=edge_terms), "plain")


@pytest.mark.parametrize("score", ["gatv2", "dot"])
def test_the_form_that_is_compiled_agrees(monkeypatch, score):
    monkeypatch.setattr(plain, "compile_for", lambda function, case: function)
    assert_agree(small(score=score), "plain-compiled")


@pytest.mark.parametrize("density", [0.3, None])
def test_the_plain_layers_agree(density):
    assert_agree(small(density, "dense-layer"), "dense", "dense-pairwise")


def test_every_call_gets_new_masks_of_the_density():
    seen = []

    class Watching(Fused):
        def dense_operator(self, case):
            attend = super().dense_operator(case)
            return lambda *inputs: seen.append(inputs[-1]) or attend(*inputs)

    case = small()
    step = make_workload(case).step(Watching())
    step.once(), step.once()
    assert not torch.equal(*seen) and not torch.equal(seen[0][0], seen[0][1])
    assert int(seen[1].sum()) == pytest.approx(case.num_edges, rel=0.1)


def test_the_command_takes_sizes_and_all_pairs(capsys):
    words = "bench --workload dense --batch 2 --nodes 9 --density all --budget 0 --no-memory --json"
    assert main(words.split()) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["edges"], record["best_peer"]) == (2 * 9 * 9, "plain")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--nodes 9", "are for the workloads dense"),
        ("graph.npz --workload dense", "takes no graph file"),
        ("--workload dense-layer --edge-terms", "has no edge terms"),
        ("--workload dense --batch 1 --nodes 10000000", "the masks would need"),
    ],
)
def test_the_command_refuses_what_it_cannot_run(capsys, words, cause):
    assert main(["bench", "--no-memory", *words.split()]) == 2
    assert cause in capsys.readouterr().err


def test_the_suite_has_a_row_for_each_size_and_density(tmp_path, capsys):
    words = [
        "dense",
        "--sizes",
        "2x9x2x3",
        "1x11x1x4",
        "--densities",
        "0.5",
        "all",
        "--peers",
        "plain",
        "flex",
        "--budget",
        "0",
        "--output",
    ]
    assert runpy.run_path(str(BENCHMARKS / "suite.py"))["main"]([*words, str(tmp_path / "out.json")]) == 0
    assert [row["cells"] for row in json.loads((tmp_path / "out.json").read_text())["summary"]] == [4]
    text = capsys.readouterr().out
    assert "B=1 N=11 all pairs" in text and "flex (every cell): skipped" in text


def test_the_crossover_script_recovers_the_constants_of_a_known_cost(capsys):
    script = runpy.run_path(str(BENCHMARKS / "sorting.py"))["main"].__globals__
    assert min(script["measure"](small(None), 0)) > 0

    def cost(case, budget):
        rows = case.batch * case.heads * case.num_nodes
        return 500 * rows + 3e6, rows * case.num_nodes

    script["measure"] = cost
    script["main"]([])
    fitted = eval(capsys.readouterr().out.splitlines()[-1], {"Crossover": dict})
    assert fitted == pytest.approx({"nodes": 500, "pairs": 3e6}, rel=0.05)
