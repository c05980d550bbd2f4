import contextlib
import json
import math
import os
import runpy
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from types import SimpleNamespace

import pytest
import torch

from benchmarks.harness.gpu import isolated, measure, plan, replay, run, table
from fastgat.backends import selection
from fastgat.bench.agreement import Mismatch
from fastgat.bench.case import Case
from fastgat.bench.cell import Cell, Entry
from fastgat.bench.contenders import CONTENDERS
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.contenders.floor import bytes_moved
from fastgat.bench.contenders.fused import Fused
from fastgat.bench.scores import SCORES
from fastgat.bench.workload import Step
from fastgat.bench.workloads import make_workload
from tests.bench.faulty_peers import Faulty

TINY = Case(path="synthetic-19x2", heads=2, dim=3)


@pytest.fixture
def gpu(tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))["main"]
    output = tmp_path / "out.json"

    def call(*words):
        status = main([*words, "--device", "cpu", "--small", "--output", str(output)])
        return status, json.loads(output.read_text()) if output.exists() else None

    return call


def plant_error(monkeypatch, where):
    """Put the kernels off by 1% in the cases that `where` accepts, and leave the reference right."""
    operator = Fused.operator

    def wrong(self, case, edge_index):
        attend = operator(self, case, edge_index)
        factor = 1.01 if where(case) and selection.select("cpu") != "reference" else 1
        return lambda *tensors, **terms: factor * attend(*tensors, **terms)

    monkeypatch.setattr(Fused, "operator", wrong)


def test_bandwidth_counts_reads_and_writes(gpu, monkeypatch):
    copied = []
    monkeypatch.setattr(measure, "time_once", lambda step, device: copied.append(step.run()) or 2.0)
    status, record = gpu("bandwidth")
    assert status == 0 and record["bytes_per_second"] == sum(t.nbytes for t in copied[0].values())


def test_quick_gives_the_mean_of_checked_cells(gpu):
    status, record = gpu("quick", "--backend", "cpu")
    ours = [cell["entries"]["fastgat"] for cell in record["cells"]]
    assert status == 0 and {cell["case"]["score"] for cell in record["cells"]} == set(SCORES)
    assert all(0 < entry["error"] < 1e-5 for entry in ours)
    assert record["geomean_seconds"] == pytest.approx(geometric_mean(entry["seconds"] for entry in ours))


def test_a_wrong_result_fails_quick_and_leaves_no_mean(gpu, monkeypatch):
    plant_error(monkeypatch, lambda case: case.score == "gatv2")
    status, record = gpu("quick")
    assert status == 1 and record["geomean_seconds"] is None


def test_a_result_that_is_wrong_only_with_dropout_fails_the_table(gpu, monkeypatch, tmp_path, capsys):
    plant_error(monkeypatch, lambda case: case.dropout)
    status, record = gpu("table", "--seconds", "1e6", "--peers")
    assert status == 1 and len(record["cells"]) == record["planned"]
    for cell in record["cells"]:
        assert (cell["entries"]["fastgat"]["seconds"] is None) == bool(cell["case"]["dropout"])
    text = capsys.readouterr().out
    assert "fastgat and the reference disagree" in text and text == (tmp_path / "out.md").read_text()


def test_a_backend_that_cannot_run_fails_and_leaves_no_old_figures(gpu, capsys):
    assert gpu("bandwidth")[0] == 0
    assert gpu("quick", "--backend", "cuda") == (2, None)
    assert "the cuda backend cannot run" in capsys.readouterr().err


def test_the_named_backend_is_the_one_timed(gpu, monkeypatch):
    monkeypatch.setenv("FASTGAT_BACKEND", "reference")
    assert gpu("quick")[0] == 2
    timed = set()
    monkeypatch.setattr(measure, "time_once", lambda step, device: timed.add(selection.select(device)) or 1.0)
    assert gpu("quick", "--backend", "cpu")[0] == 0 and timed == {"cpu"}


def test_a_table_without_time_has_its_first_cell(gpu, capsys):
    status, record = gpu("table", "--seconds", "1e-9")
    assert status == 0 and len(record["cells"]) == 1
    assert record["cells"][0]["entries"]["pyg"]["note"] == isolated.OUT_OF_TIME
    assert f"1 of the {record['planned']} planned cells" in capsys.readouterr().out


def test_a_peer_that_hangs_errs_or_crashes_loses_only_its_own_entries(tmp_path, monkeypatch):
    faults = {"first": {4: "hang"}, "second": {3: "wrong", 5: "crash"}}
    for name in faults:
        monkeypatch.setitem(CONTENDERS, name, Faulty(name, faults[name], tmp_path))
    # The clock stands still, and passes the hanging peer's share at the moment that it hangs.
    clock = SimpleNamespace(monotonic=lambda: 60 * (tmp_path / "hanging").exists(), sleep=isolated.time.sleep)
    monkeypatch.setattr(isolated, "time", clock)
    monkeypatch.setattr(run, "time", clock)
    cells = list(run.our_cells([replace(TINY, dim=dim) for dim in (3, 4, 5)], 0, math.inf))
    list(run.add_peers(cells, dict.fromkeys(faults, run.Turn(1)), 0, deadline=100))

    timed = [[name for name, entry in cell.entries.items() if entry.seconds] for cell in cells]
    assert timed == [["fastgat", "first"], ["fastgat", "second"], ["fastgat"]]
    assert "ended by signal 9" in cells[2].entries["second"].note
    assert cells[1].entries["first"].note == isolated.OUT_OF_TIME
    assert "second and the reference disagree" in cells[0].entries["second"].note
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_the_table_gives_each_peers_means_and_the_share_of_bandwidth():
    def cell(dim, **peers):
        return Cell(replace(TINY, dim=dim), "g", 19, 0, {"fastgat": Entry(2.0, replay_seconds=1.0), **peers})

    cells = [cell(3, pyg=Entry(4.0, replay_seconds=3.0)), cell(4, pyg=Entry(16.0), cudnn=Entry(1.0))]
    means = {(row["peer"], row["clock"]): row["geometric_mean"] for row in table.summary(cells)}
    assert means == pytest.approx({("pyg", "wall"): 4, ("pyg", "replay"): 3, ("cudnn", "wall"): 0.5})
    assert table.bandwidth_share(cells[0], 4 * bytes_moved(TINY)) == 0.25


@pytest.mark.parametrize("edge_terms", [False, True])
@pytest.mark.parametrize("score", SCORES)
def test_the_bytes_that_must_move_are_those_of_the_steps_tensors(score, edge_terms):
    case = replace(TINY, score=score, edge_terms=edge_terms)
    workload = make_workload(case)
    tensors = workload.tensors | workload.edge_terms
    inputs = sum(tensor.nbytes for name, tensor in tensors.items() if name not in ("att", "edge_matrix"))
    graph = 4 * (workload.edge_index.shape[1] + 19)
    assert bytes_moved(case) == 3 * inputs + 2 * workload.upstream.nbytes + 2 * graph


def test_real_graphs_replace_their_stand_ins(tmp_path):
    (tmp_path / "pubmed.npz").touch()
    for cases in (plan.quick_cases, plan.table_cases):
        paths = {case.path for case in cases(str(tmp_path), "cpu", False) if case.path}
        assert [path for path in paths if not path.startswith("synthetic-")] == [str(tmp_path / "pubmed.npz")]


@pytest.mark.parametrize("fault", [None, "escapes", "waits"])
def test_a_replay_counts_only_if_it_writes_the_results(monkeypatch, fault):
    out, mode = torch.ones(3), []

    def step():
        if fault == "waits" and mode[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        return {"output": out if mode[-1] == "capture" else torch.ones(3)}

    @contextlib.contextmanager
    def capture(graph, stream):
        mode.append("capture")
        yield
        mode.append("done")

    graph = SimpleNamespace(replay=lambda: fault == "escapes" or out.fill_(1))
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None, elapsed_time=lambda end: 30.0)
    cuda = {"CUDAGraph": lambda: graph, "graph": capture, "Event": lambda enable_timing: event}
    for name, fake in (cuda | {"current_stream": lambda: None, "set_sync_debug_mode": mode.append}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    if fault is None:
        assert replay.replay_seconds(Step(step), TINY, 0) == pytest.approx(0.003)
    else:
        with pytest.raises(Skipped if fault == "waits" else Mismatch):
            replay.replay_seconds(Step(step), TINY, 0)
    assert mode[:2] == ["error", "default"]
