"""The example and the benchmark of `propagate`."""

import json

import pytest

from fastgat import cli
from tests.docs.test_scripts import example


def test_the_new_attention_learns_what_its_plain_twin_does(data_dir, capsys):
    example("new_attention")["main"]([str(data_dir / "cora.npz"), "--epochs", "8"])
    plain, fused = (line.split()[-2:] for line in capsys.readouterr().out.splitlines()[-2:])
    assert float(plain[1]) > 50 and [*map(float, fused)] == pytest.approx([*map(float, plain)], rel=0.01)


def test_the_benchmark_times_each_formula_beside_its_peer(capsys):
    options = [
        "--all-pairs",
        "9",
        "--formulas",
        "gine",
        "gat",
        "--against",
        "eager",
        "--budget",
        "0",
        "--no-memory",
    ]
    assert cli.main(["bench", "--workload", "formulas", *options, "--json"]) == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert [list(cell["seconds"]) for cell in cells] == [["fastgat", "eager"], ["fastgat", "tuned"]]
