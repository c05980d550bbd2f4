"""Models, diffusions, mini-batches and checkpoints of `fastgat train`."""

import json

import numpy as np
import pytest
import torch

from fastgat.cli import main
from fastgat.cli.objectives import Classes, balancing_weights, roc_auc
from fastgat.cli.task import take_rows
from tests.probes import trained_epochs

NODES = np.arange(80)


@pytest.fixture
def rings(tmp_path):
    """Two rings. A node's class shows only in the features of every other node on its ring."""
    x = np.eye(2)[NODES % 2] * (NODES // 2 % 2)[:, None] + np.random.default_rng(0).normal(0, 0.05, (80, 2))
    np.savez(tmp_path / "rings.npz", edge_index=[NODES, (NODES + 2) % 80], num_nodes=80, x=x, y=NODES % 2)
    return tmp_path / "rings.npz"


@pytest.fixture
def train(capsys, rings):
    def train(options, status=0):
        assert main(["train", str(rings), "--json", *options.split()]) == status
        out, err = capsys.readouterr()
        return err if status else {k: v for k, v in json.loads(out).items() if not k.startswith("seconds")}

    return train


@pytest.mark.parametrize(
    "options",
    [
        "--model gatv2 --diffusion hops",
        "--model transformer --diffusion hops",
        "--model mpnn --aggregator transformer",
        "--diffusion walk --fanout 3,all --batch-size 16",
        "--model mpnn --aggregator mean --fanout 2,2",
        "--model mpnn --aggregator max --diffusion walk",
        "--model mpnn --aggregator lstm",
        "--model mpnn --aggregator attention --diffusion hops --fanout 4,4",
        "--model mpnn --aggregator attention_v2",
    ],
)
def test_each_model_learns_from_the_neighbours(train, options):
    report = train(f"{options} --epochs 15 --lr 0.05 --dropout 0.1")
    assert report["test_accuracy"][0] > 0.95 and report["test_auc_mean"] > 0.95


def test_roc_auc_counts_pairs():
    score, is_positive = torch.randint(5, (50,)).float(), torch.rand(50) < 0.3
    gaps = score[is_positive, None] - score[~is_positive]
    assert roc_auc(score, is_positive) == pytest.approx(float((gaps.sign() + 1).mean() / 2))
    assert roc_auc(score, score < 0) is None


def test_macro_f1_averages_the_classes_that_are_there_or_guessed():
    y, guesses = torch.tensor([[0, 0, 0, 1], [0, 0, 2, 1]])
    scores = Classes(tuple("abcd")).scores(torch.eye(4)[guesses], y)
    assert scores == {"accuracy": 0.75, "macro_f1": pytest.approx((0.8 + 1 + 0) / 3), "auc": None}


def test_only_a_rare_class_is_weighted():
    assert balancing_weights(torch.tensor([0] * 8 + [1] * 2), 3) is None
    assert balancing_weights(torch.tensor([0] * 8 + [1] * 4 + [2]), 3) == pytest.approx((0.65, 0.65, 5.2))
    common, stray = balancing_weights(torch.tensor([0] * 500 + [1]), 2)
    assert stray / common == pytest.approx(10)


def test_rows_of_sparse_features():
    x, rows = torch.randn(6, 4).relu() * torch.arange(6)[:, None], torch.tensor([5, 0, 2, 5])
    assert torch.equal(take_rows(x.to_sparse_csr(), rows).to_dense(), x[rows])


@pytest.mark.parametrize("options", ["--diffusion walk", "--model mpnn --aggregator lstm --fanout 1,1"])
def test_an_interrupted_write_resumes_to_the_same_weights(train, tmp_path, monkeypatch, options):
    options += f" --runs 2 --epochs 6 --checkpoint-every 2 --checkpoint {tmp_path}/"
    expected, save = train(options + "whole.pt"), torch.save

    def failing(state, file):
        if state["results"] and state["progress"] and state["progress"]["run"]["epoch"] == 4:
            file.write(b"half")
            raise KeyboardInterrupt
        save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", failing)
        train(options + "cut.pt", status=130)
    epochs = trained_epochs(monkeypatch)
    assert train(options + "cut.pt") == expected == train(options + "cut.pt")
    assert epochs == [3, 4, 5, 6]
    whole, cut = (torch.load(tmp_path / name, weights_only=True) for name in ("whole.pt", "cut.pt"))
    assert cut["format_version"] == 3
    torch.testing.assert_close(cut["model"], whole["model"], atol=0, rtol=0)


@pytest.mark.parametrize("options", ["--runs 2", "--runs 3 --lr 0.5 --patience 1"])
def test_more_epochs_give_the_run_that_had_them_from_the_start(train, tmp_path, monkeypatch, options):
    options += f" --checkpoint-every 3 --checkpoint {tmp_path}/"
    expected, short = train(f"{options}whole.pt --epochs 8"), train(f"{options}grown.pt --epochs 4")
    epochs = trained_epochs(monkeypatch)
    assert train(f"{options}grown.pt --epochs 8") == expected
    assert len(epochs) == sum(expected["epochs"]) - sum(short["epochs"])
    whole, grown = (torch.load(tmp_path / name, weights_only=True) for name in ("whole.pt", "grown.pt"))
    torch.testing.assert_close(grown["model"], whole["model"], atol=0, rtol=0)
    assert "can only grow" in train(f"{options}grown.pt --epochs 4", status=2)


def test_a_full_disk_gets_one_line_and_keeps_the_checkpoint(train, tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "run.pt"
    train(f"--epochs 1 --checkpoint {path}")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = train(f"--epochs 2 --checkpoint {path}", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {path}" in message and message.count("\n") == 1
    assert path.read_bytes() == before and not list(tmp_path.glob("*.partial"))


def test_a_file_for_something_else_is_refused_and_kept(train, tmp_path, rings):
    path = tmp_path / "run.pt"
    options = f"--epochs 1 --checkpoint {path}"
    train(options)
    assert "lr 0.005, not 0.1" in train(f"{options} --lr 0.1", status=2)
    np.savez(rings, **{**np.load(rings), "y": NODES // 40})
    assert "written with data" in train(options, status=2)
    torch.save({"format_version": 4}, path)
    assert "newer fastgat" in train(options, status=2)
    path.write_text("notes")
    assert "not a checkpoint" in train(options, status=2)
    assert path.read_text() == "notes"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--aggregator max", "--aggregator needs --model mpnn"),
        ("--model mpnn --heads 2", "--heads needs --model gat or gatv2"),
        ("--hops 3", "--hops needs --diffusion"),
        ("--batch-size 5", "--batch-size needs --fanout"),
        ("--edge-weight", "--edge-weight needs weights"),
        ("--edge-attr", "--edge-attr needs attributes"),
        ("--edge-weight --model mpnn", "--aggregator mean has none"),
        ("--edge-attr --diffusion hops", "choose one"),
        ("--columns a,b", "an edge list"),
        ("--fanout 5", "each of 2 layers"),
        ("--fanout 5,5 --partition", "choose one"),
        ("--partition parts.txt", "launch with torchrun"),
        ("--checkpoint no/such/folder.pt", "no/such/folder.pt"),
    ],
)
def test_options_that_cannot_work_are_refused(train, options, cause):
    assert cause in train(options, status=2)
