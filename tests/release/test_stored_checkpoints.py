"""Checkpoints of every format resume and predict. A sample is never changed or removed."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

from fastgat.cli import fit, main
from tests.release import commands

STORED = Path(__file__).with_name("stored")
TABLES = "ring.mtx --nodes nodes.csv"
RECIPE = "--directed --normalize --heads 2 --hidden 2 --dropout 0 --lr 0.1"
# The samples were trained on these. As text, the classes sort in another order.
CLASSES = [(2, 10, 33)[node * node // 7 % 3] for node in range(60)]


def save_tables():
    """A directed ring, on which each node's features tell the class of its neighbour on one side."""
    entries = "".join(f"{node + 1} {(node + 1) % 60 + 1}\n" for node in range(60))
    Path("ring.mtx").write_text(f"%%MatrixMarket matrix coordinate pattern general\n60 60 60\n{entries}")
    rows = [
        [node, *(1 + 9 * (CLASSES[node - 1] == c) for c in (2, 10, 33)), CLASSES[node]] for node in range(60)
    ]
    Path("nodes.csv").write_text("id,f,g,h,label\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main([*command.split(), "--json"]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


@pytest.fixture
def epochs(monkeypatch):
    found, step = [], fit._train_epoch
    monkeypatch.setattr(fit, "_train_epoch", lambda *args: (found.append(args[-1]), step(*args)))
    return found


def labels():
    with open("out.csv", newline="") as file:
        return [int(row["label"]) for row in csv.DictReader(file)]


def test_an_unfinished_run_of_format_1_predicts_and_resumes(run, epochs):
    shutil.copy(STORED / "checkpoint-1.pt", "run.pt")
    commands.save_ring("ring.npz")
    assert run("predict run.pt ring.npz --out out.csv")["nodes"] == len(labels()) == 60
    run("train ring.npz --heads 2 --hidden 2 --epochs 4 --checkpoint-every 2 --checkpoint run.pt")
    assert epochs == [3, 4]


@pytest.mark.parametrize(("name", "first_epoch"), [("checkpoint-1-tables.pt", 1), ("checkpoint-2.pt", 31)])
def test_a_finished_run_predicts_as_it_scored_and_takes_more_epochs(run, epochs, name, first_epoch):
    pytest.importorskip("pandas"), pytest.importorskip("scipy")
    shutil.copy(STORED / name, "run.pt")
    save_tables()
    expected = json.loads((STORED / "checkpoint-labels.json").read_text())[name]
    (result,) = torch.load("run.pt", weights_only=True)["results"]
    for _ in range(2):  # The second time, train has brought the file up to date.
        run(f"predict run.pt {TABLES} --out out.csv")
        assert labels() == expected
        report = run(f"train {TABLES} {RECIPE} --epochs 30 --checkpoint run.pt")
        assert (report["test_accuracy"], epochs) == ([result["test_accuracy"]], [])
    run(f"train {TABLES} {RECIPE} --epochs 32 --checkpoint run.pt")
    assert epochs == list(range(first_epoch, 33))


def test_format_1_predicts_on_no_other_data_than_its_own(run):
    pytest.importorskip("pandas"), pytest.importorskip("scipy")
    shutil.copy(STORED / "checkpoint-1-tables.pt", "run.pt")
    save_tables()
    assert "format 1" in run(f"predict run.pt {TABLES} --features g,f,h --out out.csv", status=2)
    assert not Path("out.csv").exists()
