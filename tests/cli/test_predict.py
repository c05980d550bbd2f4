import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from fastgat.cli import main

pytest.importorskip("pandas")

KINDS = ("=even", "odd, or so")
PARTS = ("train", "val", "test")
IDS = ["@zero", "Zoë", *(f"n{k}" for k in range(2, 60))]
DATA = "edges.csv --nodes nodes.csv --label kind --split part"


def write(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def nodes(tmp_path, monkeypatch):
    """Two rings, one for each class, with features so noisy that a model makes mistakes."""
    monkeypatch.chdir(tmp_path)
    x = np.eye(2)[np.arange(60) % 2] + np.random.default_rng(0).normal(0, 1.5, (60, 2))
    rows = [
        ["id", "f", "g", "kind", "part"],
        *([IDS[k], *x[k], KINDS[k % 2], PARTS[k % 3]] for k in range(60)),
    ]
    write("nodes.csv", rows)
    write("edges.csv", [["from", "to"], *([IDS[k], IDS[(k + 2) % 60]] for k in range(60))])
    return rows


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main([*command.split(), "--json"]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


def chances(name):
    return {
        row["id"]: (row["label"], pytest.approx(float(row["probability"]), abs=1e-5)) for row in read(name)
    }


@pytest.mark.parametrize(
    "options", ["", "--directed --normalize", "--diffusion walk --seed 3", "--model mpnn --aggregator lstm"]
)
def test_the_file_has_the_accuracy_that_train_reported(run, options):
    report = run(f"train {DATA} --epochs 5 --lr 0.05 --checkpoint model.pt {options}")
    assert report["split"] == {"random": False, "train": 20, "val": 20, "test": 20}
    assert run("predict model.pt edges.csv --nodes nodes.csv --out out.csv")["nodes"] == 60
    rows = read("out.csv")
    assert [row["id"] for row in rows] == ["'@zero", *IDS[1:]]
    right = [row["label"] == ("'=even", KINDS[1])[k % 2] for k, row in enumerate(rows)]
    assert [np.mean(right[1::3]), np.mean(right[2::3])] == report["val_accuracy"] + report["test_accuracy"]
    assert all(0.5 <= float(row["probability"]) <= 1 for row in rows)


@pytest.mark.parametrize("columns", [[0, 1, 2, 3, 4], [0, 3, 4]], ids=["features", "one-hot"])
def test_new_nodes_and_another_order_of_rows_and_columns_change_nothing(run, nodes, columns):
    write("nodes.csv", [[row[c] for c in columns] for row in nodes])
    run(f"train {DATA} --epochs 3 --normalize --checkpoint model.pt")
    run(f"predict model.pt {DATA} --out before.csv")
    write("nodes.csv", [[g, "note", f, name] for name, f, g, *_ in [nodes[0], ["new", 1, 2], *nodes[:0:-1]]])
    run(f"predict model.pt {DATA} --out after.csv")
    after = {row["id"]: (row["label"], float(row["probability"])) for row in read("after.csv")}
    assert after.pop("new") and after == chances("before.csv")


def test_features_without_names_are_taken_in_the_order_given(run, nodes):
    x, k = [row[1:3] for row in nodes[1:]], np.arange(60)
    np.savez("rings.npz", edge_index=[k, (k + 2) % 60], x=x, y=k % 2 * 5)
    run("train rings.npz --epochs 2 --checkpoint model.pt")
    run("predict model.pt rings.npz --out archive.csv")
    assert "--features" in run(f"predict model.pt {DATA} --out tables.csv", status=2)
    run(f"predict model.pt {DATA} --features 1,g --out tables.csv")
    assert [(row["label"], float(row["probability"])) for row in read("tables.csv")] == list(
        chances("archive.csv").values()
    )
    assert {row["label"] for row in read("tables.csv")} == {"0", "5"}


def test_embeddings_and_attention_belong_to_their_nodes_and_edges(run):
    rows = [[IDS[k], IDS[(k + 2) % 60], int(k != 4), 1] for k in range(60)]
    write(
        "edges.csv", [["a", "b", "strength", "other"], *rows, [IDS[1], IDS[9], 1, 1], [IDS[1], IDS[9], 3, 1]]
    )
    run(
        f"train {DATA} --columns a,b,strength --edge-weight --directed --heads 2 --epochs 1 --checkpoint m.pt"
    )
    run(f"predict m.pt {DATA} --out out.csv --embeddings hidden.npy --attention attention.csv")
    assert np.load("hidden.npy").shape == (60, 16)
    rows = read("attention.csv")
    assert list(rows[0]) == ["source", "target", "layer1_head1", "layer1_head2", "layer2_head1"]
    weights = np.array([list(row.values())[2:] for row in rows], float)
    pairs = [(row["source"], row["target"]) for row in rows]
    assert len(pairs) == 122 and ("'@zero", "n2") in pairs and ("n2", "n2") in pairs
    assert weights[[target == "n9" for _, target in pairs]].sum(axis=0) == pytest.approx(1, abs=1e-5)
    assert weights[pairs.index(("n4", "n6"))] == pytest.approx(0)
    assert weights[61] == pytest.approx(3 * weights[60], rel=1e-4)


@pytest.mark.parametrize(
    "options",
    ["--edge-weight", "--edge-weight --fanout all", "--edge-attr weight", "--edge-attr --model transformer"],
)
def test_edges_tell_what_the_nodes_do_not(run, options):
    """Every node hears from both hubs, and the weight says which of them has its class."""
    table = [[k, int(k == 0), int(k == 1), k % 2, PARTS[k % 3] if k > 1 else ""] for k in range(60)]
    write("nodes.csv", [["id", "f", "g", "kind", "part"], *table])
    edges = [[hub, k, 900 if hub == k % 2 else 100] for k in range(2, 60) for hub in (0, 1)]
    write("edges.csv", [["from", "to", "weight"], *edges])
    options += " --directed --layers 1 --dropout 0 --lr 0.2 --epochs 25 --checkpoint model.pt"
    assert run(f"train {DATA} {options}")["test_accuracy"] == [1]
    # Scaled by the figures of training, a part of the edges gives the same answer.
    run(f"predict model.pt {DATA} --out all.csv")
    write("edges.csv", [["from", "to", "weight"], *edges[:3]])
    run(f"predict model.pt {DATA} --out part.csv")
    assert read("part.csv")[2] == read("all.csv")[2]


@pytest.mark.parametrize("form", ["{:03d}", "{}"], ids=["padded", "bare"])
def test_padded_ids_are_known_and_kept_without_the_table(run, form):
    write("nodes.csv", [["id", "label"], *([f"{7 * k:03d}", k % 2] for k in range(60))])
    edges = [[form.format(7 * k), form.format((k + 2) % 60 * 7)] for k in range(60)]
    write("edges.csv", edges)
    run("train edges.csv --nodes nodes.csv --epochs 3 --checkpoint model.pt")
    run("predict model.pt edges.csv --nodes nodes.csv --out table.csv")
    write("edges.csv", [*edges, ["001", "001"]])
    run("predict model.pt edges.csv --out edges_alone.csv")
    alone = {row["id"]: (row["label"], float(row["probability"])) for row in read("edges_alone.csv")}
    assert alone.pop("001") and alone == chances("table.csv")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_replaced_file_keeps_its_permissions(run):
    run(f"train {DATA} --epochs 1 --checkpoint model.pt")
    Path("out.csv").touch()
    modes = {"model.pt": 0o600, "out.csv": 0o666}
    for name, mode in modes.items():
        Path(name).chmod(mode)
    run(f"train {DATA} --epochs 2 --checkpoint model.pt")
    run(f"predict model.pt {DATA} --out out.csv")
    assert {name: Path(name).stat().st_mode & 0o777 for name in modes} == modes and len(read("out.csv")) == 60


def test_a_mistake_gets_one_line_and_touches_no_file(run, nodes):
    run(f"train {DATA} --epochs 1 --layers 1 --checkpoint model.pt")
    write("few.csv", [row[:2] for row in nodes])
    Path("link.csv").symlink_to("nodes.csv")
    Path("out.csv").write_text("earlier")
    mistakes = {
        "model.pt edges.csv --nodes few.csv": "needs the feature 'g'",
        "model.pt edges.csv": "--nodes",
        f"nodes.csv {DATA}": "not a checkpoint",
        f"model.pt {DATA} --out link.csv": "would overwrite the input nodes.csv",
        f"model.pt {DATA} --attention model.pt": "would overwrite the input model.pt",
        f"model.pt {DATA} --attention out.csv": "would overwrite --out",
        f"model.pt {DATA} --attention no/folder.csv": "a folder that exists",
        f"model.pt {DATA} --embeddings e.npy": "hidden layer",
        f"model.pt {DATA} --features f,kind": "'kind', which the model was not trained on",
        f"model.pt {DATA} --normalize": "without --normalize",
        f"model.pt {DATA} --task regression": "trained with --task classification",
        f"model.pt {DATA} --directed": "differs from training",
    }
    if Path("/dev/full").exists():
        mistakes[f"model.pt {DATA} --attention /dev/full"] = "cannot write /dev/full: No space"
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for options, cause in mistakes.items():
        (line,) = run(f"predict --out out.csv {options}", status=2).splitlines()
        assert cause in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
