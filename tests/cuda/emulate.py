"""Runs the CUDA kernels on the host, under ASan and UBSan, in both thread orders.

    python -m tests.cuda.emulate [pytest's arguments]

This builds the emulated module in build/emulator, with GCC, and runs the contract suite and the tests of
this folder on it. fastgat itself knows nothing of it: only `install` puts it in the real module's place.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

from tests import sanitize

ROOT = Path(__file__).resolve().parents[2]
TESTS = ["tests/contract", "tests/cuda/test_kernels.py", "tests/cuda/test_emulator.py"]
# The folder of the build, in the processes that this script starts.
BUILD = os.environ.get("FASTGAT_CUDA_EMULATOR")
STREAM = 0x57  # emulator::kStream


@functools.cache
def install():
    """Give the cuda backend the emulated module, which takes CPU tensors."""
    from fastgat.backends import cuda

    cuda.module = sanitize.load("_cuda", BUILD)
    cuda.missing = lambda device_type: None if device_type == "cpu" else "it is emulated"
    cuda.current_stream = lambda device: STREAM


def main():
    folder = ROOT / "build" / "emulator"
    sanitize.build(Path(__file__).with_name("emulator"), folder)
    environment = sanitize.environment() | {
        "FASTGAT_CUDA_EMULATOR": str(folder),
        "FASTGAT_TEST_TARGETS": "cuda",
    }
    # A sanitizer ends the process, so its report must not wait in pytest's capture.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *(sys.argv[1:] or TESTS)]
    for order in ("forward", "reverse"):
        print(f"Threads in {order} order", flush=True)
        if subprocess.call(command, cwd=ROOT, env=environment | {"FASTGAT_EMULATOR_ORDER": order}):
            sys.exit(1)


if __name__ == "__main__":
    main()
