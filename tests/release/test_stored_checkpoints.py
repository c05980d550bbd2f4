"""Checkpoints of every format resume and predict. A sample is never changed or removed."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

from fastgat.cli import main
from tests.probes import trained_epochs
from tests.release import commands, tables

STORED = Path(__file__).with_name("stored")
TABLES = "ring.mtx --nodes nodes.csv"
RECIPE = "--directed --normalize --heads 2 --hidden 2 --dropout 0 --lr 0.1"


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
    return trained_epochs(monkeypatch)


def labels():
    with open("out.csv", newline="") as file:
        return [float(row.get("label") or row["value"]) for row in csv.DictReader(file)]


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
    tables.save()
    expected = json.loads((STORED / "checkpoint-labels.json").read_text())[name]
    (result,) = torch.load("run.pt", weights_only=True)["results"]
    for _ in range(2):  # The second time, train has brought the file up to date.
        run(f"predict run.pt {TABLES} --out out.csv")
        assert labels() == expected
        report = run(f"train {TABLES} {RECIPE} --epochs 30 --checkpoint run.pt")
        assert (report["test_accuracy"], epochs) == ([result["test_accuracy"]], [])
    run(f"train {TABLES} {RECIPE} --epochs 32 --checkpoint run.pt")
    assert epochs == list(range(first_epoch, 33))


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("checkpoint-2-units.pt", "out.ring --nodes people.csv", "--directed"),
        ("checkpoint-3.pt", "out.ring --nodes pay.csv", "--label pay --task regression"),
    ],
)
def test_a_run_on_natural_units_predicts_and_goes_on_as_it_began(run, epochs, name, data, options):
    pytest.importorskip("pandas")
    shutil.copy(STORED / name, "run.pt")
    tables.save()
    expected = json.loads((STORED / "checkpoint-labels.json").read_text())[name]
    run(f"predict run.pt {data} --out out.csv")
    assert labels() == pytest.approx(expected, rel=1e-4)
    for limit in 22, 24:  # The second time, train has brought the file up to date.
        report = run(
            f"train {data} {options} --heads 2 --hidden 2 --lr 0.05 --epochs {limit} --checkpoint run.pt"
        )
    assert epochs == [21, 22, 23, 24]
    assert report["settings"]["dropout"] == (0.1 if name == "checkpoint-3.pt" else 0.6)


def test_format_1_predicts_on_no_other_data_than_its_own(run):
    pytest.importorskip("pandas"), pytest.importorskip("scipy")
    shutil.copy(STORED / "checkpoint-1-tables.pt", "run.pt")
    tables.save()
    assert "format 1" in run(f"predict run.pt {TABLES} --features g,f,h --out out.csv", status=2)
    assert not Path("out.csv").exists()
