"""The emulator finds the bugs that it is there for. tests/cuda/emulate.py runs this."""

import ctypes
import os
import subprocess
from pathlib import Path

import pytest
import torch

from fastgat.backends import cuda
from tests.cuda import emulate
from tests.problems import every_score, hub_graph, make_problem, random_graph

pytestmark = pytest.mark.skipif(not emulate.BUILD, reason="runs under tests/cuda/emulate.py")
sanitized = pytest.mark.skipif(emulate.IS_FULL_SIZE, reason="needs the sanitizers")
emulated = pytest.mark.parametrize("target", ["cuda"], indirect=True)


def run_planted(kernel, version, order):
    environment = os.environ | {"FASTGAT_EMULATOR_ORDER": order}
    command = [Path(emulate.BUILD, "planted"), kernel, version]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@sanitized
@pytest.mark.parametrize(
    ("kernel", "order", "report"),
    [
        ("out_of_bounds", "forward", "heap-buffer-overflow"),
        ("misaligned_load", "forward", "misaligned address"),
        ("misaligned_store", "forward", "misaligned address"),
        ("divergent_shuffle", "forward", "divergent shuffle"),
        ("divergent_barrier", "forward", "divergent barrier"),
        ("missing_barrier", "reverse", "wrong result"),
    ],
)
def test_a_planted_bug_is_caught_and_its_cure_passes(kernel, order, report):
    right, wrong = (run_planted(kernel, version, order) for version in ("right", "wrong"))
    assert right.returncode == 0, right.stderr
    assert wrong.returncode != 0 and report in wrong.stderr


@sanitized
def test_the_module_is_instrumented_and_tensors_have_guards():
    is_poisoned = ctypes.CDLL(None)["__asan_address_is_poisoned"]
    tensor = torch.empty(5)
    assert [is_poisoned(ctypes.c_void_p(tensor.data_ptr() + at)) for at in (-1, 0, 19, 20)] == [1, 0, 0, 1]
    binary = Path(cuda.launch.module.__file__).read_bytes()
    assert b"__asan_report_load16" in binary and b"__ubsan_handle_type_mismatch" in binary


@emulated
def test_a_failed_launch_raises(target, monkeypatch):
    monkeypatch.setattr(cuda.launch, "current_cuda_stream", lambda device: 0)
    with pytest.raises(RuntimeError, match="could not launch a CUDA kernel: invalid resource handle"):
        make_problem(random_graph())()


@emulated
def test_running_out_of_scratch_raises_torchs_error(target, monkeypatch):
    allocate = cuda.launch.memory.allocate

    def results_only(like, shape, *rest):
        if len(shape) == 1:
            raise torch.OutOfMemoryError
        return allocate(like, shape, *rest)

    monkeypatch.setattr(cuda.launch.memory, "allocate", results_only)
    with pytest.raises(torch.OutOfMemoryError):
        make_problem(hub_graph([200], 5))()


@emulated
@every_score
def test_the_order_of_threads_changes_no_bit(target, monkeypatch, score):
    problem = make_problem(hub_graph([300], 300), 2, 8, score=score, batch=(3,), dropout=0.3)
    results = []
    for order in ("forward", "reverse"):
        monkeypatch.setenv("FASTGAT_EMULATOR_ORDER", order)
        results.append(problem.differentiate())
    torch.testing.assert_close(*results, atol=0, rtol=0)
