import json
import platform

import numpy as np
import pytest
import torch

from fastgat.bench.contenders import dense
from fastgat.cli import main


@pytest.fixture
def ring(tmp_path):
    nodes = np.arange(300)
    np.savez(tmp_path / "ring.npz", edge_index=np.stack([nodes, np.roll(nodes, 1)]), num_nodes=300)
    return str(tmp_path / "ring.npz")


def bench(*words):
    return main(["bench", "--budget", "0", *words])


def test_json_has_time_memory_and_the_machine(ring, capsys):
    assert bench(ring, "--peers", "dense", "--heads", "4", "--json") == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["nodes"], record["edges"], record["synthetic"]) == (300, 600, False)
    assert record["case"]["heads"] == 4
    assert record["machine"]["threads"] == torch.get_num_threads()
    assert record["machine"]["versions"]["torch"] == torch.__version__
    assert {name: entry["repeats"] for name, entry in record["entries"].items()} == {"fastgat": 3, "dense": 3}
    if platform.libc_ver()[0] == "glibc":
        assert record["entries"]["dense"]["peak_bytes"] > 4 * 300 * 300 * 4


def test_without_data_the_graph_is_labelled_synthetic(capsys):
    assert bench("--workload", "forward", "--peers", "none", "--no-memory") == 0
    lines = capsys.readouterr().out.splitlines()
    assert "synthetic" in lines[1]
    assert [line.split()[0] for line in lines[-2:]] == ["fastgat", "floor"]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--score", "gatv2"], "the plain layer has only GAT's score"),
        (["--workload", "operator"], "it has no operator"),
    ],
)
def test_a_contender_that_cannot_run_is_listed_with_its_reason(ring, capsys, words, reason):
    assert bench(ring, "--peers", "dense", "--edge-terms", "--no-memory", *words) == 0
    assert f"dense: skipped: {reason}" in capsys.readouterr().out


def test_a_mismatch_fails_the_command_and_prints_no_times(ring, capsys, monkeypatch):
    adjacency = dense.adjacency
    monkeypatch.setattr(dense, "adjacency", lambda *arguments: adjacency(*arguments).T)
    assert bench(ring, "--peers", "dense") == 1
    output = capsys.readouterr()
    assert not output.out
    assert "dense and fastgat disagree on the output" in output.err


def test_training_needs_features_and_labels(ring, capsys):
    assert bench(ring, "--workload", "train") == 2
    assert "needs features and a class" in capsys.readouterr().err


def test_a_bipartite_graph_is_refused(tmp_path, capsys):
    np.savez(tmp_path / "two.npz", edge_index=np.array([[0, 2], [1, 0]]), num_src=3, num_dst=2)
    assert bench(str(tmp_path / "two.npz")) == 2
    assert "3 sources and 2 targets" in capsys.readouterr().err


def test_an_edge_lists_columns_can_be_named(tmp_path, capsys):
    (tmp_path / "calls.csv").write_text("src,dst,target\n0,1,5\n1,2,5\n")
    words = str(tmp_path / "calls.csv"), "--peers", "none", "--no-memory", "--json"
    assert bench(*words) == 2 and "--columns" in capsys.readouterr().err
    assert bench(*words, "--columns", "src,dst") == 0
    assert json.loads(capsys.readouterr().out)["nodes"] == 3


@pytest.mark.parametrize("own", [[], ["--own-layers"]])
def test_the_small_models_have_a_cell_for_each_choice(ring, capsys, dgl, own):
    pytest.importorskip("torch_geometric")
    words = "--workload", "small", "--heads", "2", "--dim", "4", "--sizes", "molecule", "graph", *own
    assert bench(ring, *words, "--modes", "autocast", "--json") == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert len({(cell["size"], cell["layer"]) for cell in cells}) == len(cells) == 14
    assert all(cell["ours"] or (own and cell["layer"] == "dgl.GATConv") for cell in cells)


def test_the_small_models_are_compared_first_and_summed_up(capsys, monkeypatch):
    pytest.importorskip("torch_geometric")
    words = "--workload", "small", "--dim", "2", "--sizes", "protein", "batch", "--layers", "GATConv"
    assert bench(*words) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[-2:]] == ["protein", "batch"]
    monkeypatch.setattr("fastgat.compat.pyg.conv.attention_dropout", lambda layer: 0.5)
    assert bench(*words) == 1 and "disagree" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--own-layers"], ["--workload", "small", "--dtype", "float64"]])
def test_an_option_of_another_workload_is_refused(words, capsys):
    assert bench(*words) == 2 and "is no option of the workload" in capsys.readouterr().err
