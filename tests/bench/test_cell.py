import importlib.util

import pytest
import torch

from fastgat.bench.agreement import Mismatch, compare
from fastgat.bench.case import Case
from fastgat.bench.cell import measure
from fastgat.bench.contenders import CONTENDERS
from fastgat.bench.contenders.fused import Fused


class Altered(Fused):
    """fastgat as a peer, with `alter` applied to its output."""

    role = "peer"

    def __init__(self, alter):
        self.alter = alter

    def operator(self, case, edge_index):
        attend = super().operator(case, edge_index)
        return lambda *tensors: self.alter(attend(*tensors))


def fail(out):
    raise RuntimeError("no kernel\nand a long trace")


@pytest.mark.parametrize("parameters", [{}, {"dropout": 0.5}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda out: 1.01 * out, "disagree on the output"),
        (lambda out: out * torch.nan, "disagree on the output"),
        (lambda out: 1.01 * out - 0.01 * out.detach(), "disagree on the gradient of value"),
    ],
)
def test_a_mismatch_is_an_error(graph_file, monkeypatch, alter, message, parameters):
    monkeypatch.setitem(CONTENDERS, "rival", Altered(alter))
    with pytest.raises(Mismatch, match=f"rival and fastgat {message}"):
        measure(Case(path=graph_file, **parameters), ["rival"], budget=0)


def test_a_large_output_does_not_hide_a_small_wrong_gradient():
    expected = {"output": torch.full((4,), 100.0), "gradient of W": torch.full((4,), 1e-4)}
    with pytest.raises(Mismatch, match="gradient of W"):
        compare({**expected, "gradient of W": torch.zeros(4)}, expected, "float32", "a and b")


def test_results_that_only_broadcast_do_not_agree():
    with pytest.raises(Mismatch, match="different results"):
        compare({"output": torch.ones(1, 3)}, {"output": torch.ones(2, 3)}, "float32", "a and b")


def test_failing_and_missing_peers_are_reported_and_the_rest_measured(graph_file, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "broken", Altered(fail))
    monkeypatch.setitem(CONTENDERS, "sound", Altered(lambda out: out))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "torch_geometric" else find_spec(name, *rest),
    )
    cell = measure(Case(path=graph_file), ["broken", "pyg", "sound"], budget=0)
    assert {name: (entry.note, entry.repeats) for name, entry in cell.entries.items()} == {
        "fastgat": (None, 3),
        "broken": ("failed: RuntimeError: no kernel", 0),
        "pyg": ("skipped: torch_geometric is not installed", 0),
        "sound": (None, 3),
    }
    assert cell.best_peer == "sound"


def test_a_failure_of_fastgat_is_raised(graph_file, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "fastgat", Altered(fail))
    with pytest.raises(RuntimeError, match="no kernel"):
        measure(Case(path=graph_file), [], budget=0)
