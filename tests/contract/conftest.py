"""The contract suite runs once for each target: a backend, or `cpu-ISA`.

By default these are the CPU's instruction sets and the backends of a GPU if there is one.
FASTGAT_TEST_TARGETS names others, separated by commas; one that cannot run is then an error.
tests/cuda/emulate.py runs the target `cuda` on the host.

Emulation is slow, so it leaves out the tests marked `native` or `redundant`: see pyproject.toml.
"""

import contextlib
import os
import zlib
from dataclasses import dataclass

import pytest
import torch

import fastgat
from fastgat.backends import cpu, memory, self_check
from fastgat.graph import cache, plan
from tests import untested
from tests.cuda import emulate
from tests.problems import as_on_gpu

if emulate.BUILD:
    emulate.install()

NAMED = [name for name in os.environ.get("FASTGAT_TEST_TARGETS", "").split(",") if name]
ON_GPU = fastgat.available_backends("cuda")[:-1] if torch.cuda.is_available() else []
TARGETS = NAMED or ["cpu-avx512", "cpu-avx2", "cpu-baseline", *ON_GPU]


@dataclass
class Target:
    backend: str
    device: str

    @property
    def is_emulated(self):
        """Whether GPU kernels are running on the host."""
        return self.backend != "cpu" and self.device == "cpu"

    @property
    def is_slow(self):
        """Whether only small problems finish: under Triton's interpreter, or emulated with sanitizers."""
        return self.is_emulated and not (self.backend == "cuda" and emulate.IS_FULL_SIZE)


def plan_as_on_a_gpu(target, request, monkeypatch):
    """Gives CPU graphs plans. Small graphs go without, so half of the emulated tests plan every graph."""
    monkeypatch.setattr(plan, "DEVICES", plan.DEVICES | {"cpu"})
    if emulate.IS_FULL_SIZE if target.backend == "cuda" else zlib.crc32(request.node.name.encode()) % 2:
        monkeypatch.setattr(plan, "MIN_EDGES", 0)
    # A cached graph keeps the plan that it was built with.
    cache.clear()
    request.addfinalizer(cache.clear)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs the test on one target, with fresh results full of NaN so that an unwritten one fails."""
    backend, _, isa = request.param.partition("-")
    if isa and isa not in cpu.instruction_sets() and not NAMED:
        assert cpu.instruction_sets(), cpu.missing("cpu")
        pytest.skip(f"this processor has no {isa}")
    target = Target(backend, "cpu" if backend in fastgat.available_backends("cpu") else "cuda")
    if target.is_slow and request.node.get_closest_marker("native"):
        pytest.skip("too large for this emulation")
    if target.is_emulated:
        for marker in request.node.iter_markers("redundant"):
            if marker.args[0] == backend:
                pytest.skip(f"other cases run the same {backend} code: {marker.args[1]}")
        plan_as_on_a_gpu(target, request, monkeypatch)

    # On a GPU, the self-check's launches would reach the spies of these tests, and its verdict their errors.
    monkeypatch.setattr(self_check, "DEVICES", set())
    untested.record(request.node, request.param, target.is_emulated)
    allocate = memory.allocate

    def poisoned(like, shape, dtype, zeroed=False):
        tensor = allocate(like, shape, dtype, zeroed)
        return tensor if zeroed else tensor.fill_(torch.nan)

    monkeypatch.setattr(memory, "allocate", poisoned)
    with fastgat.use_backend(backend), cpu.use_instruction_set(isa) if isa else contextlib.nullcontext():
        yield target


@pytest.fixture
def device(target):
    """For tests of what only the GPU backends have. Emulated ones take none of the CPU's shortcuts."""
    if target.backend == "cpu":
        pytest.skip("only the GPU backends have this")
    with as_on_gpu():
        yield target.device
