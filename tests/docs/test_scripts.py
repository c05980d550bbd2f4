"""The scripts in examples/ run, and show what they claim to."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from fastgat.cli.task import make_task
from fastgat.data import synthetic_citations


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_one_gatv2_head_solves_dictionary_lookup_and_one_gat_head_does_not(capsys):
    example("dictionary_lookup")["main"]([])
    held_out = dict(re.findall(r"(\w+) +one head .* held out +([\d.]+)%", capsys.readouterr().out))
    assert float(held_out["GATv2"]) == 100 and float(held_out["GAT"]) < 90


@pytest.fixture
def drawing():
    pytest.importorskip("matplotlib")
    return example("draw_attention")


def test_attention_is_drawn(drawing, tmp_path):
    from matplotlib.image import imread

    drawing["main"](["--epochs", "2", "--out", str(tmp_path / "picture.png")])
    assert imread(tmp_path / "picture.png").std() > 0.05


def test_the_drawn_weights_are_those_of_the_node(drawing):
    task = make_task(synthetic_citations(), normalize=False, seed=0, device=torch.device("cpu"))
    node = drawing["choose_node"](task)
    view = drawing["look"](drawing["train"](task, 0, True)[0], task, node)
    src, dst = task.graph.edge_index
    assert set(view.sources) == {node, *src[dst == node].tolist()}
    torch.testing.assert_close(view.weights.sum(0), torch.ones(8))


def test_a_node_out_of_range_is_refused(drawing, capsys):
    with pytest.raises(SystemExit):
        drawing["main"](["--node", "99999"])
    assert "--node must be from 0 to" in capsys.readouterr().err


def test_attention_helps_to_forecast_on_metr_la(data_dir, capsys):
    example("traffic_forecast")["main"]([str(data_dir / "metr_la.npz"), "--steps", "40"])
    title, alone, attending = capsys.readouterr().out.splitlines()
    assert "SYNTHETIC" in title and "207 nodes, 1722 edges" in title
    assert float(attending.split()[-1]) < 0.8 * float(alone.split()[-1])


@pytest.mark.parametrize(
    ("name", "file", "epochs", "least"),
    [("hetero_papers", "acm_hetero", 6, 70), ("molecules", "molbace", 2, 55)],
)
def test_the_accelerated_model_learns_what_the_stock_one_does(
    data_dir, monkeypatch, capsys, name, file, epochs, least
):
    pytest.importorskip("torch_geometric")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example(name)["main"]([str(data_dir / f"{file}.npz"), "--epochs", str(epochs)])
    stock, accelerated = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert stock > least and accelerated == pytest.approx(stock, abs=1)


def test_the_forecast_needs_no_file(capsys):
    example("traffic_forecast")["main"](["--steps", "1"])
    assert "synthetic road network" in capsys.readouterr().out
