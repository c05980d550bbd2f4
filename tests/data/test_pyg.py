"""PyG's own loader runs, on files in its layout. Nothing is downloaded."""

import json
import pickle
from unittest import mock

import numpy as np
import pytest

from fastgat import load_graph
from fastgat.cli import main


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    pyg = pytest.importorskip("torch_geometric")
    monkeypatch.setattr(pyg, "get_home_dir", lambda: str(tmp_path))
    monkeypatch.setattr(pyg.datasets.Planetoid, "download", mock.Mock(side_effect=ConnectionError("offline")))


def test_train_takes_a_planetoid_name_and_load_graph_does_not(tmp_path, capsys):
    sparse = pytest.importorskip("scipy.sparse")
    raw = tmp_path / "Planetoid" / "Cora" / "raw"
    raw.mkdir(parents=True)
    y = np.eye(2)[np.arange(530) % 2]
    parts = {"graph": {node: [(node + 2) % 530] for node in range(530)}}
    for prefix, part in (("", y[:10]), ("all", y[:510]), ("t", y[510:])):
        parts |= {f"{prefix}x": sparse.csr_matrix(part), f"{prefix}y": part}
    for name, part in parts.items():
        (raw / f"ind.cora.{name}").write_bytes(pickle.dumps(part))
    (raw / "ind.cora.test.index").write_text("".join(f"{node}\n" for node in range(510, 530)))

    assert main(["train", "Planetoid/Cora", "--epochs", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["data"], report["nodes"], report["edges"]) == ("Cora", 530, 1060)
    assert report["split"] == {"random": False, "train": 10, "val": 500, "test": 20}
    with pytest.raises(FileNotFoundError):
        load_graph("Planetoid/Cora")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Planetoid/Cora", "offline"),
        ("Amazon/Fotos", "no dataset named 'Fotos'"),
        ("data/cora", "no such file"),
    ],
)
def test_a_dataset_that_cannot_be_had_gets_one_line(capsys, name, cause):
    assert main(["train", name]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and cause in line
