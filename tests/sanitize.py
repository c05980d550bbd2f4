"""Runs the CPU module's tests under ASan and UBSan.

    python -m tests.sanitize [pytest's arguments]

This builds the module in build/sanitize, with GCC, for one instruction set: FASTGAT_ISA, or else the best
that the processor has. The kernels of all sets come from one source.
"""

import importlib.machinery
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "sanitize"
TESTS = ["tests/contract", "tests/graph", "tests/ops", "tests/sampling"]


def build(source, folder, *options):
    import pybind11

    python = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    subprocess.run(["cmake", "-S", source, "-B", folder, "-G", "Ninja", *python, *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)


def load(name, folder):
    spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    if spec is None:
        raise ModuleNotFoundError(f"there is no build of {name} for this Python in {folder}", name=name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def environment():
    """For a Python process that loads a sanitized module."""

    def runtime(name):
        compiler = os.environ.get("CXX", "c++")
        return subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()

    return os.environ | {
        # Python is built without ASan, which must come first, and must find C++'s exceptions when it does.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:redzone=64:"
        "allocator_may_return_null=1:handle_sigill=1",
    }


def best_instruction_set():
    import torch

    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


def run_tests(arguments):
    import pytest

    sys.modules["fastgat._cpu"] = load("_cpu", FOLDER)
    # A sanitizer ends the process, so its report must not wait in pytest's capture.
    return pytest.main(["-q", "--capture=sys", *arguments])


def main():
    if sys.argv[1:2] == ["--inside"]:
        return run_tests(sys.argv[2:] or [*TESTS, "-m", "not unsanitized"])
    isa = os.environ.get("FASTGAT_ISA") or best_instruction_set()
    options = [f"-DFASTGAT_INSTRUCTION_SETS={isa}", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={FOLDER}"]
    build(ROOT, FOLDER, "-DFASTGAT_SANITIZE=ON", *options)
    command = [sys.executable, "-m", "tests.sanitize", "--inside", *sys.argv[1:]]
    return subprocess.call(command, cwd=ROOT, env=environment() | {"FASTGAT_TEST_TARGETS": f"cpu-{isa}"})


if __name__ == "__main__":
    sys.exit(main())
