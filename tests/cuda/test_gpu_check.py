"""The runner behind `make gpu-check` reports what happened. Its stages are replaced by small ones."""

import json
import sys
from functools import partial

import pytest
import torch

from fastgat.backends import default_backend
from tests import gpu_check

ROOT = gpu_check.ROOT


@pytest.fixture
def check(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(stages, *words):
        monkeypatch.setattr(gpu_check, "STAGES", stages)
        status = gpu_check.main(["--rehearse", *words])
        return status, json.loads((tmp_path / "results" / "gpu-check.json").read_text())["stages"]

    return run


def python(code):
    return lambda stage: f"status {stage.run(sys.executable, '-c', code)}"


def results(stages):
    return {name: stage["result"] for name, stage in stages.items()}


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main([])
    assert "needs a GPU" in capsys.readouterr().err


def test_only_a_failed_build_stops_the_later_stages(check):
    broken = python("raise SystemExit('no such header')")
    status, stages = check({"build": broken, "next": python("")})
    assert (status, results(stages)) == (1, {"build": "FAILED"})
    assert "no such header" in stages["build"]["summary"]
    status, stages = check({"build": python(""), "broken": broken, "next": python("")})
    assert (status, results(stages)) == (1, {"build": "passed", "broken": "FAILED", "next": "passed"})


def test_a_stage_that_hangs_is_stopped(check):
    status, stages = check({"hangs": python("import signal; signal.pause()")}, "--limit", "0.1")
    assert (status, stages["hangs"]["summary"]) == (1, "ran out of time")


def test_stages_add_up_until_the_source_changes(check, tmp_path):
    both = {"first": python(""), "second": python("")}
    check(both, "first")
    assert list(check(both, "second")[1]) == ["first", "second"]
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc" / "new.cu").write_text("// new")
    assert list(check(both, "second")[1]) == ["second"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("pass", ("passed", "1 passed", 0)),
        ("assert False", ("FAILED", "1 failed; exit status 1", 1)),
        ("import pytest; pytest.skip()", ("FAILED", "1 skipped; exit status 0", 0)),
    ],
)
def test_a_suite_must_run_something_and_pass(check, tmp_path, body, expected):
    (tmp_path / "test_one.py").write_text(f"def test_one(): {body}")
    stage = check({"suite": lambda stage: stage.pytest("test_one.py")})[1]["suite"]
    assert (stage["result"], stage["summary"], len(stage["failed_tests"])) == expected


@pytest.mark.parametrize(
    ("script", "result", "summary"),
    [
        ("echo Device not supported; exit 1", "skipped", "cannot run here"),
        ('case "$*" in *pytest*) shift 6; "$@"; exit 99;; esac', "FAILED", "1 passed; exit status 99"),
        ('case "$*" in *pytest*) shift 6; "$@";; esac', "passed", "1 passed"),
    ],
    ids=["refuses", "finds a fault", "finds none"],
)
def test_the_sanitizers_verdict_is_reported(check, tmp_path, monkeypatch, script, result, summary):
    program = tmp_path / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    (tmp_path / "test_one.py").write_text("def test_hubs(): pass")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpu_check.Stage, "backends", lambda stage: ["cuda"])
    monkeypatch.setattr(gpu_check, "suite_of", lambda *backends: ["test_one.py"])
    stage = check({"memcheck": gpu_check.STAGES["memcheck"]})[1]["memcheck"]
    assert stage["result"] == result and summary in stage["summary"]


def test_a_benchmark_reaches_the_file_and_the_table(check, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch_geometric")
    for name in ("benchmarks", "fastgat"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.setattr(gpu_check, "GRAPHS", [(2_000, 5)])
    status, stages = check(
        {"bench": partial(gpu_check.bench, "--workloads operator --shapes 2x4 --budget 0")}
    )
    assert (status, stages["bench"]["summary"]) == (0, f"backend: {default_backend('cpu')}; cells: 1")
    assert stages["bench"]["suite"]["cells"][0]["entries"]["pyg"]["seconds"] > 0
    assert "gat synthetic-20x5 2×4" in capsys.readouterr().out
