"""The driver of `make gpu-check` ends in time, cleans up, and turns red when it should. Nothing is built."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.harness.gpu import plan
from fastgat._runtime import cpu_module
from tests import sanitize
from tests.gpu_check import ROOT, Failed, builds, cases, checks, machine, sweep
from tests.gpu_check import __main__ as driver
from tests.gpu_check.processes import Job
from tests.gpu_check.run import TILES, Run, Stage, read_json

DEFAULTS, INSPECT = builds.default_options(), machine.inspect
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in ("CMAKE_ARGS", "FASTGAT_DATA", TILES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(driver, "interrupt_on_signals", lambda: None)
    return Run("prove", tmp_path / "out", tmp_path / "work", time.monotonic() + 300, True, DEFAULTS, "")


def python(code, *arguments):
    return lambda run: run.alone(Job([sys.executable, "-c", code, *arguments])).checked().last_line


def outcomes(run):
    return {
        name: (s["result"], s["summary"]) for name, s in read_json(run.out / "prove.json")["stages"].items()
    }


def outcome(run, work):
    passed = run.perform([Stage("only", work)])
    result, summary = outcomes(run)["only"]
    assert passed == (result != "FAILED")
    return result, summary


def test_each_stage_is_saved_and_only_a_required_one_stops_the_rest(run, capsys):
    broken = python("raise SystemExit('no such header')")
    stages = [
        Stage("first", broken),
        Stage("second", lambda run: " ".join(outcomes(run)["first"])),
        Stage("third", broken, is_required=True),
        Stage("fourth", python("")),
    ]
    assert not run.perform(stages)
    assert list(outcomes(run)) == ["first", "second", "third"]
    assert outcomes(run)["second"] == ("passed", "FAILED exit status 1: no such header")
    assert "prove FAILED in first, third" in capsys.readouterr().out


def test_all_stages_share_one_deadline(run):
    run.deadline = time.monotonic() + 1
    assert not run.perform(
        [Stage("hangs", python("import signal; signal.pause()")), Stage("late", python(""))]
    )
    assert outcomes(run) == {"hangs": ("FAILED", "ran out of time"), "late": ("FAILED", "no time was left")}


# Like ninja and the benchmarks, this has children outside its process group. It signals the driver.
FAMILY = """
import os, signal, subprocess, sys
sleep = [sys.executable, "-c", "import time; time.sleep(120)"]
children = subprocess.Popen(sleep, start_new_session=True), subprocess.Popen(sleep, preexec_fn=os.setpgrp)
print(os.getpid(), *(child.pid for child in children), flush=True)
os.kill(os.getppid(), int(sys.argv[1]))
signal.pause()
"""
DRIVER = """
import sys
from tests.gpu_check import __main__ as driver, processes
job = processes.Job([sys.executable, "-c", *sys.argv[2:]])
driver.stages_of = lambda run: [driver.Stage("hangs", lambda run: run.alone(job))]
sys.exit(driver.main(["--out", sys.argv[1], "--work", sys.argv[1]]))
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


@on_linux
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_ends_every_descendant_and_keeps_the_results(run, number):
    command = [sys.executable, "-c", DRIVER, run.out, FAMILY, str(number.value)]
    assert subprocess.run(command, cwd=ROOT, timeout=60).returncode == 130
    assert outcomes(run) == {"hangs": ("FAILED", f"interrupted by {number.name}")}
    assert not (run.out / "tune.json").exists()
    family, patience = list(map(int, run.log.read_text().split()[-3:])), time.monotonic() + 30
    while any(map(is_running, family)):
        assert time.monotonic() < patience
        time.sleep(0.01)


def test_what_the_machine_lacks_is_named(run, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "has_package", lambda name: name != "pybind11")
    monkeypatch.setattr(machine, "search_path", lambda: str(tmp_path))
    result, summary = outcome(run, machine.inspect)
    assert result == "FAILED"
    assert summary.startswith("bring the Python package pybind11, the program cmake, the program ninja")


def test_without_a_gpu_it_says_so(run, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(machine, "lacking", lambda run: [])
    assert driver.main(["--out", str(run.out), "--work", str(run.work)]) == 1
    assert "needs a GPU" in capsys.readouterr().out and list(outcomes(run)) == ["machine"]


def smoke_on_the_cpu(run, prelude=""):
    program = f"{prelude}\nimport sys, tests.gpu_check.smoke as smoke; sys.exit(smoke.main('cpu', 'cpu'))"
    return run.alone(run.python("cpu", "-c", program)).checked().last_line


def test_a_missing_module_fails_though_the_checkout_has_one(run):
    result, summary = outcome(run, smoke_on_the_cpu)
    assert result == "FAILED" and f"fastgat._cpu does not load: it is not in {run.cpu_folder}" in summary


def test_a_missing_emulated_build_names_its_folder(tmp_path):
    with pytest.raises(ModuleNotFoundError, match=f"_cuda .* in {re.escape(str(tmp_path))}$"):
        sanitize.load("_cuda", tmp_path)


def test_an_installed_package_named_tests_does_not_hide_the_driver(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "__init__.py").write_text("raise SystemExit('the stray package')")
    command = [sys.executable, "-m", "tests.gpu_check", "--help"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert "--rehearse" in subprocess.check_output(command, cwd=ROOT, env=variables, text=True)


PLANTED = """
from fastgat.backends import cpu
right = cpu.ADDITIVE.forward
cpu.ADDITIVE.forward = lambda call, out: (right(call, out), out.mul_(1.001))[0]
"""


def test_a_planted_wrong_result_fails(run):
    run.cpu_folder.mkdir(parents=True)
    (run.cpu_folder / Path(cpu_module.__file__).name).symlink_to(cpu_module.__file__)
    result, summary = outcome(run, partial(smoke_on_the_cpu, prelude=PLANTED))
    assert result == "FAILED" and "AssertionError: out: error" in summary


@pytest.mark.parametrize(
    ("body", "under", "expected"),
    [
        ("pass", [], ("passed", "1 passed")),
        ("assert False", [], ("FAILED", "1 failed; exit status 1")),
        ("import pytest; pytest.skip()", [], ("FAILED", "1 skipped; exit status 0")),
        ("pass", ["sh", "-c", '"$@"; exit 99', "sanitizer"], ("FAILED", "1 passed; exit status 99")),
    ],
    ids=["passes", "fails", "skips everything", "a sanitizer objects"],
)
def test_a_suite_must_run_something_and_pass(run, tmp_path, body, under, expected):
    (tmp_path / "test_one.py").write_text(f"def test_one(): {body}")
    suite = (tmp_path / "test_one.py", "--noconftest", f"--rootdir={tmp_path}")
    assert outcome(run, lambda run: checks.pytest(run, "cpu", *suite, under=under)) == expected


def test_a_sanitizer_that_refuses_the_machine_is_reported(run, monkeypatch):
    monkeypatch.setattr(machine, "find_sanitizer", lambda: "false")
    result, summary = outcome(run, checks.sanitizer)
    assert result == "skipped" and "cannot run here" in summary


def test_the_chosen_cases_exist(monkeypatch):
    monkeypatch.setenv("FASTGAT_TEST_TARGETS", "cuda")
    chosen = cases.of("cuda", {*cases.TRITON, *cases.MEMCHECK, *cases.MEMCHECK_TRITON})
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", *chosen]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert [case for case in chosen if case not in listed] == []


def timed_cell(backend, pairs, seconds):
    entry = {"seconds": 1, "replay_seconds": seconds}
    return {"backend": backend, "case": {"pairs": pairs}, "entries": {"fastgat": entry}}


@pytest.fixture
def pretended(run, monkeypatch):
    """A GPU on which no process runs. A block of 256 and a chunk of 32 gain, and 8 in flight is wrong.

    In Triton, 4 rows and 64 dense targets gain, and 2 dense warps lose more than those rows gain.
    """
    timed = []

    def together(run, jobs, at_most=None):
        for job in jobs:
            folder, words = job.variables.get("FASTGAT_CHECKED_BUILD", ""), list(map(str, job.command))
            options = dict(zip(DEFAULTS, folder.split("-")[-len(DEFAULTS) :], strict=False))
            job.status = int(options.get("FASTGAT_CUDA_IN_FLIGHT") == "8")
            if "--output" in words:
                gains = options["FASTGAT_CUDA_BLOCK"] == "256", options["FASTGAT_CUDA_CHUNK"] == "32"
                noise = options["FASTGAT_CUDA_REGISTERS"] == "96"
                seconds = 1 - 0.1 * sum(gains) - 0.01 * noise - 0.1 * ("max_rows=4" in job.variables[TILES])
                output = Path(words[words.index("--output") + 1])
                backend = words[words.index("--backend") + 1] if "--backend" in words else "cuda"
                cells = [timed_cell(os.environ.get("PRETENDED_BACKEND", backend), None, seconds)]
                if backend == "triton":
                    tiles = job.variables[TILES]
                    dense = 1 + 0.5 * ("dense_warps=2" in tiles) - 0.1 * ("dense_targets=64" in tiles)
                    cells.append(timed_cell(backend, [2, 9, 0.3], dense))
                output.write_text(json.dumps({"cells": cells, "geomean_seconds": seconds}))
                output.with_suffix(".md").write_text("| a table |")
                timed.append((words[2], backend, options, job.variables[TILES]))
        return jobs

    def inspect(run):
        run.machine = {"architecture": "90", "gpu": os.environ.get("PRETENDED_GPU", "first")}
        return "pretended"

    start = dict(zip(DEFAULTS, (128, 64, 4, 0), strict=True))
    monkeypatch.setattr(builds, "default_options", lambda: start)
    monkeypatch.setattr(Run, "together", together)
    monkeypatch.setattr(machine, "inspect", inspect)
    monkeypatch.setattr(checks, "pytest", lambda *args, **options: "1 passed")
    tiles = {"1": "max_rows=4,dense_warps=2", "2": "max_edges=4,dense_targets=64"}
    monkeypatch.setattr(sweep, "tile_settings", lambda start: {"start": start} | tiles)
    return lambda *words: driver.main([*words, "--out", str(run.out), "--work", str(run.work)]), timed


WINNER = dict(zip(DEFAULTS, ("256", "32", "4", "0"), strict=True))


def test_the_sweep_combines_real_gains_and_times_no_wrong_build(run, pretended):
    main, timed = pretended
    assert main("tune") == 1
    stages = read_json(run.out / "tune.json")["stages"]
    assert [name for name in stages if stages[name]["result"] == "FAILED"] == ["cuda in_flight=8"]
    built = [options for _, backend, options, _ in timed if backend == "cuda"]
    assert len(built) == 11 and all(options["FASTGAT_CUDA_IN_FLIGHT"] != "8" for options in built)
    assert {name: str(value) for name, value in stages["winner"]["options"].items()} == built[-1] == WINNER


@pytest.mark.parametrize("way", ["--out", "--work", "variables", "command"])
def test_report_takes_the_winners_and_names_them(run, pretended, monkeypatch, capsys, way):
    main, timed = pretended
    main("tune")
    words, (command, variables) = ["report"], capsys.readouterr().out.splitlines()[-4:-2]
    if way != "--out":
        shutil.rmtree(run.out)
    if way != "--work":
        shutil.rmtree(run.work)
    for setting in shlex.split(variables) if way == "variables" else ():
        monkeypatch.setenv(*setting.split("=", 1))
    if way == "command":
        words = shlex.split(shlex.split(command)[-1].removeprefix("ARGS="))
    assert main(*words) == 0
    assert timed[-1] == ("table", "cuda", WINNER, "max_rows=4,dense_targets=64")
    source = "the winners in" if way.startswith("--") else "as given"
    assert run.table.read_text().startswith(f"Measured with `{variables}`: {source}")


@pytest.mark.parametrize("was_tuned", [False, True], ids=["never tuned", "tuned on another GPU"])
def test_report_says_when_it_has_no_winners(run, pretended, monkeypatch, was_tuned):
    main, timed = pretended
    if was_tuned:
        main("tune")
        monkeypatch.setenv("PRETENDED_GPU", "second")
    assert main("report") == 0 and timed[-1][2]["FASTGAT_CUDA_BLOCK"] == "128"
    assert "BLOCK=128" in (head := run.table.read_text().splitlines()[0]) and "the defaults" in head


def test_on_rocm_all_three_commands_need_only_triton(run, pretended, monkeypatch):
    main, timed = pretended
    found = {"gpu": "MI300X", "architecture": "gfx942", "rocm": "7.0"}
    monkeypatch.setattr(machine, "inspect", INSPECT)
    monkeypatch.setattr(machine, "lacking", lambda run: [])
    monkeypatch.setattr(machine, "find_nvcc", lambda: None)
    monkeypatch.setattr(Job, "last_line", json.dumps(found))
    monkeypatch.setattr(builds, "cuda_job", None)
    assert main() == 0
    stages = [
        name for command in driver.COMMANDS for name in read_json(run.out / f"{command}.json")["stages"]
    ]
    assert {"contract triton", "runtime", "winner", "propagate"} <= set(stages) and "cuda" not in str(stages)
    assert (timed[-1][:2], timed[-1][3]) == (("table", "triton"), "max_rows=4,dense_targets=64")


@pytest.mark.parametrize(
    ("dense_seconds", "expected"),
    [((1, 0.5), ["dense_warps=2"]), ((1, 0.99), []), ((1, 2), []), ((None, None), [])],
    ids=["faster", "noise", "slower", "untimed"],
)
def test_dense_tiles_are_ranked_by_the_dense_cells_alone(run, dense_seconds, expected):
    swept = sweep.Sweep(run)
    swept.tiles = {"start": "", "1": "max_rows=4,dense_warps=2"}
    for name, sparse, dense in zip(swept.tiles, (1, 0.1), dense_seconds, strict=True):
        cells = [
            timed_cell("triton", None, sparse),
            *[timed_cell("triton", [2, 9, 0.3], dense)] * bool(dense),
        ]
        run.stages[f"triton {name}"] = {"result": "passed", "measured": {"cells": cells}}
    assert swept.best_tiles(is_dense=True) == expected
    assert swept.best_tiles(is_dense=False) == ["max_rows=4"]


@pytest.mark.parametrize("small", [False, True])
@pytest.mark.parametrize(("backend", "dtypes"), [("triton", ["float32", "bfloat16"]), ("cuda", [])])
def test_only_triton_is_timed_on_dense_masks(monkeypatch, backend, dtypes, small):
    monkeypatch.setattr(plan.selection, "select", lambda device, is_dense: backend)
    assert [case.dtype for case in plan.quick_cases(None, "cpu", small) if case.pairs] == dtypes


def test_all_three_commands_leave_seven_files(run, pretended, monkeypatch):
    monkeypatch.setitem(sweep.VALUES, "IN_FLIGHT", (2, 4))
    assert pretended[0]() == 0
    expected = [f"{name}.{suffix}" for name in driver.COMMANDS for suffix in ("json", "log")]
    assert sorted(path.name for path in run.out.rglob("*")) == sorted([*expected, "table.md"])


def test_no_table_is_made_of_a_build_that_fails_its_contract(run, pretended, monkeypatch):
    def fail(*args, **options):
        raise Failed("1 failed")

    main, timed = pretended
    monkeypatch.setattr(checks, "pytest", fail)
    assert main("report") == 1 and not timed


@pytest.mark.parametrize(("command", "stage"), [("prove", "baseline cuda"), ("report", "table")])
def test_timing_triton_in_place_of_cuda_fails(run, pretended, monkeypatch, capsys, command, stage):
    monkeypatch.setenv("PRETENDED_BACKEND", "triton")
    assert pretended[0](command) == 1
    assert f"{command} FAILED in {stage};" in capsys.readouterr().out


@pytest.mark.parametrize("word", ["-DFASTGAT_CUDA_BLOK=64", "-DFASTGAT_CUDA_BLOCK=big", "--seconds=0"])
def test_a_bad_option_is_named(run, capsys, word):
    with pytest.raises(SystemExit, match="2"):
        driver.main(["report", word])
    assert word.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
