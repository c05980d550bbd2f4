"""The whole training steps, and their profile."""

import json

import numpy as np
import pytest
import torch

from fastgat.bench import profile
from fastgat.bench.case import STEPS, Case
from fastgat.bench.cell import Contest
from fastgat.cli import main
from tests.probes import kernel_calls

pytest.importorskip("torch_geometric")


@pytest.fixture
def files(tmp_path):
    """A labelled graph, and 60 molecules of 5 atoms."""
    rng = np.random.default_rng(0)
    edges = rng.integers(5, size=(2, 600)) + 5 * rng.integers(60, size=600)
    arrays = {"edge_index": edges, "x": rng.random((300, 6), dtype=np.float32)}
    np.savez(tmp_path / "one.npz", y=rng.integers(3, size=300), **arrays)
    many = {"y": rng.integers(2, size=60), "batch": np.arange(300) // 5, "edge_attr": rng.random((600, 2))}
    np.savez(tmp_path / "many.npz", **arrays, **many)
    return {
        workload: str(tmp_path / ("many.npz" if workload == "molecules" else "one.npz")) for workload in STEPS
    }


@pytest.mark.parametrize(("workload", "layers"), [("citations", 2), ("deep", 3), ("molecules", 3)])
def test_the_accelerated_model_takes_the_stock_models_step(files, workload, layers):
    contest = Contest(Case(path=files[workload], workload=workload, heads=2, dim=8, dtype="float64"))
    (ours, _), (stock, error) = contest.enter("fastgat"), contest.enter("pyg")
    with kernel_calls() as calls:
        results = ours.once()
    with kernel_calls() as stock_calls:
        stock.once()
    assert error < 1e-12 and (calls.sums, stock_calls.sums) == (layers, 0)
    assert len(results["output"]) == (50 if workload == "molecules" else 300)
    assert not torch.equal(results["output"], ours.once()["output"])  # it learns, or gets another batch


def test_the_command_uses_a_steps_own_recipe_and_profiles_it(files, capsys):
    words = [
        "bench",
        files["deep"],
        "--workload",
        "deep",
        "--budget",
        "0",
        "--no-memory",
        "--profile",
        "--json",
    ]
    assert main(words) == 0
    record = json.loads(capsys.readouterr().out)
    assert [record["case"][name] for name in ("heads", "dim", "dropout")] == [4, 48, 0.3]
    ours, stock = (record["entries"][name]["profile"] for name in ("fastgat", "pyg"))
    shared = {"dropout", "ELU", "optimizer", profile.REST}
    assert ours.keys() >= shared | {"layers, fused"} and stock.keys() >= shared | {
        "gathers and scatters",
        "matrix products",
    }
    assert "layers, fused" not in stock and min(*ours.values(), *stock.values()) > 0


def test_molecules_need_a_collection(files, capsys):
    assert main(["bench", files["deep"], "--workload", "molecules"]) == 2
    assert "needs a collection of graphs" in capsys.readouterr().err
