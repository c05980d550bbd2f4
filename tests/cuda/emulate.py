"""Runs the CUDA kernels on the host, under ASan and UBSan, in both thread orders.

    python tests/cuda/emulate.py [pytest's arguments]

This builds the emulated module in build/emulator, with GCC, and runs the contract suite and the tests of
this folder on it. fastgat itself knows nothing of it: only `install` puts it in the real module's place.
"""

import functools
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = ["tests/contract", "tests/cuda/test_kernels.py", "tests/cuda/test_emulator.py"]
# The folder of the build, in the processes that this script starts.
BUILD = os.environ.get("FASTGAT_CUDA_EMULATOR")
STREAM = 0x57  # emulator::kStream


@functools.cache
def install():
    """Give the cuda backend the emulated module, which takes CPU tensors."""
    from fastgat.backends import cuda

    spec = importlib.machinery.PathFinder.find_spec("_cuda", [BUILD])
    cuda.module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cuda.module)
    cuda.missing = lambda device_type: None if device_type == "cpu" else "it is emulated"
    cuda.current_stream = lambda device: STREAM


def build(folder):
    import pybind11

    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    source = Path(__file__).with_name("emulator")
    subprocess.run(["cmake", "-S", source, "-B", folder, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)


def runtime(name):
    compiler = os.environ.get("CXX", "c++")
    return subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()


def main():
    folder = ROOT / "build" / "emulator"
    build(folder)
    environment = os.environ | {
        "FASTGAT_CUDA_EMULATOR": str(folder),
        "FASTGAT_TEST_TARGETS": "cuda",
        # Python is built without ASan, which must come first, and must find C++'s exceptions when it does.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:redzone=64",
    }
    # A sanitizer ends the process, so its report must not wait in pytest's capture.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *(sys.argv[1:] or TESTS)]
    for order in ("forward", "reverse"):
        print(f"Threads in {order} order", flush=True)
        if subprocess.call(command, cwd=ROOT, env=environment | {"FASTGAT_EMULATOR_ORDER": order}):
            sys.exit(1)


if __name__ == "__main__":
    main()
