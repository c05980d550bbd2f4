"""The last lines of a run."""

import os
import subprocess
import sys
from pathlib import Path

from fastgat.backends import cpu
from tests import untested


def test_a_run_ends_with_what_it_left_out():
    case = "tests/contract/test_against_reference.py::test_scores_in_the_thousands"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", case],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"FASTGAT_TEST_TARGETS": "cpu-baseline"},
        capture_output=True,
        text=True,
    )
    expected = untested.reasons({"cpu-baseline"}, set())
    assert {"cuda", "triton"} < expected.keys() and "cpu-baseline" not in expected
    *_, count = lines = result.stdout.splitlines()
    assert "passed" in count
    assert lines[-1 - len(expected) : -1] == [f"Not tested: {name}: {why}" for name, why in expected.items()]


def test_an_avx2_machine_names_avx512_and_emulation_is_no_test(monkeypatch):
    monkeypatch.setattr(untested, "IS_ARM", False)
    monkeypatch.setattr(cpu, "instruction_sets", lambda: ["avx2", "baseline"])
    reasons = untested.reasons({"cpu-avx2", "cpu-baseline", "triton"}, {"cuda"})
    assert list(reasons) == ["cpu-avx512", "cpu on ARM (NEON)", "cuda"]
    assert "cannot run it" in reasons["cpu-avx512"] and "only emulated" in reasons["cuda"]
