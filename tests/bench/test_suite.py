import json
import runpy
from pathlib import Path

import pytest

from benchmarks.harness.presets import PRESETS, SYNTHETIC
from fastgat.bench import cell
from fastgat.bench.contenders import CONTENDERS


@pytest.fixture
def suite(graph_file, tmp_path):
    def run(*words):
        main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "suite.py"))["main"]
        data = ["--data", str(Path(graph_file).parent), "--graphs", "tiny"]
        return main([*data, "--budget", "0", "--output", str(tmp_path / "out.json"), *words])

    return run


def test_presets_give_tables_and_json(suite, tmp_path, capsys):
    assert suite("dropout", "train", "--shapes", "2x3", "1x7") == 0
    record = json.loads((tmp_path / "out.json").read_text())
    assert record["complete"]
    assert [(c["case"]["workload"], c["case"]["dim"], list(c["entries"])) for c in record["cells"]] == [
        ("operator", 3, ["fastgat", "no-dropout"]),
        ("operator", 7, ["fastgat", "no-dropout"]),
        ("train", 3, ["fastgat", "dense"]),
        ("train", 7, ["fastgat", "dense"]),
    ]
    assert [row["ratio"] for row in record["summary"]] == ["fastgat / no-dropout", "dense / fastgat"]
    text = capsys.readouterr().out
    assert record["machine"]["cpu"] in text
    assert text.count("geometric mean") == 2


def test_an_interrupted_run_keeps_its_finished_cells(suite, tmp_path, monkeypatch, capsys):
    measure = cell.measure

    def interrupted(case, *others, **options):
        if case.dim == 32:
            raise KeyboardInterrupt
        return measure(case, *others, **options)

    monkeypatch.setattr(cell, "measure", interrupted)
    assert suite("--workloads", "forward", "--peers", "none") == 130
    record = json.loads((tmp_path / "out.json").read_text())
    assert not record["complete"]
    assert [list(c["entries"]) for c in record["cells"]] == [["fastgat", "floor"]]
    assert "8×8" in capsys.readouterr().out


def test_a_missing_graph_stops_the_run_before_it_starts(suite, tmp_path, capsys):
    assert suite("--graphs", SYNTHETIC, "corra") == 2
    assert "has no corra.npz" in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()


def test_every_preset_finds_its_graphs(data_dir):
    assert all(preset.cases(str(data_dir), "cpu") for preset in PRESETS.values())


def test_the_scaling_plot_marks_what_does_not_fit(suite, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(CONTENDERS["dense"], "footprint", lambda case: 2**60 * (case.num_nodes > 50))
    assert suite("scaling", "--graphs", "synthetic-90x4", "synthetic-40x4", "--peers", "dense") == 0
    plot = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "plot.py"))
    cells = plot["scaling_cells"](json.loads((tmp_path / "out.json").read_text()))
    drawn = [(line.get_marker(), list(line.get_xdata())) for line in plot["draw"](cells).axes[0].lines]
    assert drawn[:3] == [("o", [40]), ("X", [90]), ("o", [40, 90])]
