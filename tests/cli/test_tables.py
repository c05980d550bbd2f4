"""An ordinary table trains a good model with no options."""

import json

import numpy as np
import pytest

from fastgat.cli import main

pandas = pytest.importorskip("pandas")

COUNT = 600
NODES = np.arange(COUNT)
DATA = "e.csv --nodes n.csv"
QUICK = "--lr 0.05 --epochs 40"


@pytest.fixture
def random(tmp_path, monkeypatch):
    """The edges say nothing about the labels, so a model must use each node's own row."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    pandas.DataFrame(random.integers(COUNT, size=(1500, 2)), columns=["from", "to"]).to_csv(
        "e.csv", index=False
    )
    return random


@pytest.fixture
def run(capsys, random):
    def run(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in command else out + err

    return run


def save(**columns):
    pandas.DataFrame({"id": NODES, **columns}).to_csv("n.csv", index=False)


def predicted(run):
    run(f"predict m.pt {DATA} --out out.csv")
    return pandas.read_csv("out.csv")


def test_units_make_no_difference(run, random):
    x, y = random.normal(size=(2, COUNT)) + np.outer([5, 0], NODES % 3), NODES % 3
    save(age=x[0], income=x[1], label=y)
    twin = run(f"train {DATA} {QUICK} --json")
    save(age=30 + 3 * x[0], income=60000 + 20000 * x[1], label=y)
    report = run(f"train {DATA} {QUICK} --json")
    assert report["test_accuracy_mean"] == pytest.approx(twin["test_accuracy_mean"], abs=0.01)
    assert report["test_accuracy_mean"] > 0.9 and report["test_macro_f1_mean"] > 0.9
    assert report["split"] == {"random": True, "train": 360, "val": 120, "test": 120}
    assert report["baseline"] == pytest.approx({"accuracy": 1 / 3, "macro_f1": 1 / 6})


@pytest.mark.parametrize("spoil", [np.exp, lambda x: np.where(NODES % 97 == 0, 1e9, x)])
def test_a_long_tail_or_a_few_wild_values_hide_nothing(run, random, spoil):
    save(f=spoil(random.normal(5 * (NODES % 3))), label=NODES % 3)
    assert "standardised and ranked: f" in run(f"train {DATA} {QUICK} --checkpoint m.pt")
    assert (predicted(run).label == NODES % 3).mean() > 0.9


def test_predict_needs_only_the_columns_in_use_and_clips_a_wild_value(run, random):
    f, teams = random.normal(size=COUNT), np.array(["a", "b"])[NODES % 2]
    save(same=1, f=f, team=teams, label=NODES % 2)
    run(f"train {DATA} --epochs 2 --checkpoint m.pt")
    before = predicted(run)
    save(TEAM=teams, F=f)
    assert predicted(run).equals(before)
    save(team=teams, f=np.where(NODES == 0, 1e30, f))
    assert "'f', 1 value(s) far from training's are clipped" in run(f"predict m.pt {DATA} --out out.csv")


def test_a_tables_few_flags_keep_the_nodes_own_row(run):
    save(**{f"f{k}": (k == NODES % 12).astype(int) for k in range(12)}, label=NODES % 3)
    report = run(f"train {DATA} {QUICK} --json")
    assert report["normalized"] and report["test_accuracy_mean"] > 0.95


def test_a_rare_class_is_found(run, random):
    is_fraud = NODES % 33 == 0
    save(amount=random.normal(500 + 250 * is_fraud, 100), label=np.where(is_fraud, "fraud", "ok"))
    assert "Rare classes, each weighted like the largest: fraud" in run(
        f"train {DATA} {QUICK} --checkpoint m.pt"
    )
    found = predicted(run).label == "fraud"
    assert found[is_fraud].mean() > 0.75 and found[~is_fraud].mean() < 0.2
    assert run(f"train {DATA} --epochs 1 --no-balance --json")["rare_classes"] == []


def test_the_probability_of_a_rare_class_is_not_overstated(run, random):
    is_fraud = NODES % 12 == 0
    save(amount=random.normal(500 + 150 * is_fraud, 100), label=np.where(is_fraud, "fraud", "ok"))
    run(f"train {DATA} {QUICK} --checkpoint m.pt")
    alarms = predicted(run).query("label == 'fraud'")
    assert len(alarms) > 50 and abs(alarms.probability.mean() - is_fraud[alarms.id].mean()) < 0.1


def test_categories_and_gaps_are_learnt_and_predict_encodes_alike(run, random):
    """The class is the team, unless the age is missing."""
    teams, has_gap = np.array(["1", "2", "3+"])[NODES % 3], NODES % 4 == 0
    columns = {"age": np.where(has_gap, np.nan, random.normal(40, 9, COUNT)), "team": teams}
    save(**columns, bio=[f"note {k}" for k in NODES], label=(y := np.where(has_gap, 3, NODES % 3)))
    said = run(f"train {DATA} {QUICK} --checkpoint m.pt")
    for line in (
        "standardised, gaps filled and marked: age",
        "3 categories: team",
        "left out (free text): bio",
    ):
        assert line in said
    assert "(baseline, the largest class: 25.0%)" in said
    assert (predicted(run).label == y).mean() > 0.95
    # Now the teams look like numbers and have other places, one is new, and other columns are gone.
    save(team=np.where(teams == "3+", "0", teams), age=columns["age"])
    assert "'team', the model has learnt nothing about '0'" in run(f"predict m.pt {DATA} --out out.csv")
    assert (predicted(run).label == y)[teams != "3+"].mean() > 0.95
    save(team=teams, age="old")
    assert "the feature 'old'" in run(f"predict m.pt {DATA} --out out.csv", status=2)


@pytest.mark.parametrize("options", ["", "--fanout 3,3 --batch-size 400", "--model mpnn"])
def test_a_quantity_is_predicted_in_its_units(run, random, options):
    area, part = random.normal(100, 30, COUNT), np.array(["train", "val", "test"])[NODES % 3]
    price = 3000 * area - 280_000
    save(area=area, price=np.where(NODES == 0, np.nan, price), split=np.where(NODES == 0, "", part))
    report = run(f"train {DATA} {QUICK} --label price --task regression --checkpoint m.pt --json {options}")
    errors = (predicted(run).value - price)[part == "test"]
    assert np.sqrt((errors**2).mean()) < 0.3 * price.std() and report["unlabelled"] == {"": 1}
    mean_errors = price[1:][part[1:] != "test"].mean() - price[part == "test"]
    assert report["baseline"]["mae"] == pytest.approx(abs(mean_errors).mean())
    if "fanout" not in options:
        assert report["test_rmse"] == pytest.approx([np.sqrt((errors**2).mean())], rel=1e-4)


@pytest.mark.parametrize("mean", [6, 300])
def test_a_count_is_classes_only_on_request(run, random, mean):
    save(f=NODES, label=random.poisson(mean, COUNT))
    assert "--task" in run(f"train {DATA}", status=2)
    assert run(f"train {DATA} --epochs 1 --task classification --json")["classes"] > 10
    save(f=NODES, label=random.integers(40, size=COUNT))
    assert run(f"train {DATA} --epochs 1 --json")["classes"] == 40


@pytest.mark.parametrize("labels", [18 + NODES % 15, NODES % 90, [f"${k % 15}" for k in NODES]])
def test_ages_and_evenly_spread_amounts_need_the_task_too(run, labels):
    save(f=NODES, label=labels)
    assert "--task" in run(f"train {DATA}", status=2)


def test_unlabelled_nodes_are_counted_and_their_spellings_can_be_classes(run):
    save(f=NODES, label=(labels := np.array(["-1", "0", "1", "None", ""])[NODES % 5]))
    assert "unlabelled: 360 (120 as 'None', 120 empty, 120 as '-1')" in run(f"train {DATA} --epochs 1")
    report = run(f"train {DATA} --epochs 1 --unlabelled None --json")
    assert (report["classes"], report["unlabelled"]) == (3, {"None": 120, "": 120})
    save(
        f=NODES, label=labels, split=np.where(labels == "", "", np.array(["train", "val", "test"])[NODES % 3])
    )
    assert "120 as '-1'" in run(f"train {DATA}", status=2)
    assert run(f"train {DATA} --epochs 1 --unlabelled= --json")["split"]["train"] == 160
