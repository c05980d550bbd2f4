import json

import torch

import fastgat
from fastgat import backends
from fastgat.backends import cpu
from fastgat.cli import main


def test_json_reports_what_will_run(capsys):
    slowest = cpu.instruction_sets()[-1]
    with fastgat.use_backend("reference"), cpu.use_instruction_set(slowest):
        assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["fastgat"] == fastgat.__version__
    assert report["versions"]["torch"] == torch.__version__
    assert report["backends"]["cpu"] == {"available": True, "reason": None}
    assert report["devices"][0]["backend"] == "reference"
    assert report["instruction_set"] == slowest


def test_text_says_why_a_backend_is_missing(capsys, monkeypatch):
    monkeypatch.setattr(backends, "backend_status", lambda: {"reference": None, "cpu": "it was not built"})
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert "missing: it was not built" in out
    assert "Instruction set" not in out


def test_a_bad_backend_setting_is_part_of_the_report(capsys, monkeypatch):
    monkeypatch.setenv("FASTGAT_BACKEND", "quantum")
    assert main(["info"]) == 0
    assert "none: FASTGAT_BACKEND must be one of" in capsys.readouterr().out
