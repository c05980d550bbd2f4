import json
import math

import pytest
import torch

from fastgat.backends import cpu
from fastgat.cli import check, main
from fastgat.cli.check_cases import CASES
from fastgat.ops.attention_call import ATTENTION


@pytest.fixture
def plant(monkeypatch):
    """Spoil the gradient of `value` in the kernels of one instruction set, and check a single case."""
    backward = ATTENTION.backward
    monkeypatch.setattr(check, "CASES", CASES[:1])

    def plant(fault, instruction_set):
        def faulty(*args, **kwargs):
            gradients = backward(*args, **kwargs)
            if cpu.instruction_set() == instruction_set and gradients[0].is_cpu:
                fault(gradients[0])
            return gradients

        monkeypatch.setattr(ATTENTION, "backward", faulty)

    return plant


def test_every_instruction_set_passes_every_case_in_every_dtype(capsys):
    status = main(["check", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [t for result in report["results"] for t in result["tensors"] if not t["passed"]] == []
    assert (status, report["passed"]) == (0, True)
    assert {(r["instruction_set"], r["dtype"]) for r in report["results"] if r["backend"] == "cpu"} == {
        (name, dtype)
        for name in cpu.instruction_sets()
        for dtype in ("float64", "float32", "float16", "bfloat16")
    }
    for result in report["results"]:
        assert {tensor["case"] for tensor in result["tensors"]} == {case.name for case in CASES}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda gradient: gradient.mul_(1.1), id="a tenth too large"),
        pytest.param(lambda gradient: gradient.view(-1)[-1].add_(1), id="one wrong entry"),
        pytest.param(lambda gradient: gradient.view(-1)[-1].fill_(math.nan), id="one NaN"),
    ],
)
def test_a_planted_fault_fails_exactly_where_it_is(capsys, plant, fault):
    spoiled = cpu.instruction_sets()[-1]
    plant(fault, spoiled)
    assert main(["check", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["passed"]
    for result in report["results"]:
        failed = [tensor["tensor"] for tensor in result["tensors"] if not tensor["passed"]]
        assert failed == (["grad value"] if result["instruction_set"] == spoiled else [])
        assert result["passed"] == (not failed)


def test_the_table_shows_a_nan_and_names_the_case(capsys, plant):
    plant(lambda gradient: gradient.fill_(math.nan), cpu.instruction_set())
    assert main(["check"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert ["nan" in line for line in lines if line.endswith("FAILED")] == [True] * 4
    assert f"{CASES[0].name}; grad value: error nan" in lines[-1]


def test_a_missing_backend_is_said_to_be_unchecked(capsys, monkeypatch):
    monkeypatch.setattr(check, "CASES", CASES[:1])
    monkeypatch.setattr(check, "backend_status", lambda: {"reference": None, "cuda": "no driver"})
    assert main(["check"]) == 0
    assert "The cuda backend was not checked: no driver" in capsys.readouterr().out


def test_hub_cases_have_a_hub_each_way_and_an_empty_row():
    for case in (case for case in CASES if case.hub):
        src, dst = case.graph(torch.Generator().manual_seed(0)).edge_index
        assert len(src[dst == 0].unique()) == 5000
        assert (src == 0).sum() >= 5000
        assert dst.max() < case.num_dst - 1
