"""Runs the CUDA kernels on the host.

    python -m tests.cuda.emulate [--sanitized | --full-size] [pytest's arguments]
    python -m tests.cuda.emulate --run SCRIPT | -m MODULE [its arguments]

The first builds the emulated module with GCC, in build/, and runs the contract suite and the tests of this
folder on it. It does so twice, unless one run is named:

    --sanitized   under ASan and UBSan, on small problems and grids, with the threads in forward order
    --full-size   at a GPU's sizes and grids, with the threads in reverse order and a plan for every graph

Both runs find shuffles that part of a warp misses, missing barriers, and launches on the wrong stream. They
need GCC 12 or later, and give each CUDA thread a fiber.

The second runs any program with the emulated module as the cuda backend for CPU tensors. It takes the build
that FASTGAT_CUDA_EMULATOR names, or else makes the full-size one.

fastgat itself knows nothing of this: only `install` puts the module in the real one's place.
"""

import functools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

from tests import sanitize as sanitizers

ROOT = Path(__file__).resolve().parents[2]
TESTS = [
    "tests/contract",
    *(
        f"tests/cuda/test_{name}.py"
        for name in ("kernels", "emulator", "counts", "steps", "training", "on_gpu")
    ),
]
# The folder of the build, in the processes that this script starts.
BUILD = os.environ.get("FASTGAT_CUDA_EMULATOR")
# The one stream on which the emulator accepts launches: `emulator::kStream` in its C++.
STREAM = 0x57


def build(folder, *cmake_options, sanitize=True):
    option = f"-DFASTGAT_SANITIZE={'ON' if sanitize else 'OFF'}"
    sanitizers.build(Path(__file__).with_name("emulator"), folder, option, *cmake_options)


def build_option(folder, name):
    return re.search(f"^{name}:\\w+=(.*)$", Path(folder, "CMakeCache.txt").read_text(), re.MULTILINE)[1]


def is_sanitized(folder):
    return build_option(folder, "FASTGAT_SANITIZE") == "ON"


IS_FULL_SIZE = bool(BUILD) and not is_sanitized(BUILD)


def environment(folder):
    """For a Python process that loads this build."""
    inherited = sanitizers.environment() if is_sanitized(folder) else os.environ
    return inherited | {"FASTGAT_CUDA_EMULATOR": str(folder)}


def default_build(sanitize):
    folder = ROOT / "build" / ("emulator" if sanitize else "emulator-full-size")
    build(folder, sanitize=sanitize)
    return folder


@functools.cache
def install():
    """Give the cuda backend the emulated module, which takes CPU tensors."""
    from fastgat.backends import cuda
    from fastgat.graph import plan

    cuda.launch.module = sanitizers.load("_cuda", BUILD)
    cuda.missing = lambda device_type: None if device_type == "cpu" else "it is emulated"
    cuda.launch.current_cuda_stream = lambda device: STREAM
    plan.DEVICES.add("cpu")
    plan.chunk_length = lambda: cuda.launch.module.options["chunk"]


def enter(*arguments):
    """Installs the emulated module. If this process cannot load it, `python *arguments` replaces it."""
    if not BUILD or (not IS_FULL_SIZE and "libasan" not in os.environ.get("LD_PRELOAD", "")):
        folder = BUILD or default_build(sanitize=False)
        os.execve(sys.executable, [sys.executable, *arguments], environment(folder))
    install()


def run_program(arguments):
    """Does what `python *arguments` would, with the emulated kernels installed and selected."""
    enter("-m", "tests.cuda.emulate", "--run", *arguments)
    os.environ.setdefault("FASTGAT_BACKEND", "cuda")
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


def run_tests(arguments, sanitize):
    order = "forward" if sanitize else "reverse"
    settings = {"FASTGAT_TEST_TARGETS": "cuda", "FASTGAT_EMULATOR_ORDER": order}
    # A sanitizer ends the process, so its report must not wait in pytest's capture.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *(arguments or TESTS)]
    return subprocess.call(command, cwd=ROOT, env=environment(default_build(sanitize)) | settings)


def main():
    first, *rest = sys.argv[1:] or [None]
    if first == "--run":
        return run_program(rest) if rest else __doc__
    if first in ("--sanitized", "--full-size"):
        return run_tests(rest, sanitize=first == "--sanitized")
    return run_tests(sys.argv[1:], sanitize=True) or run_tests(sys.argv[1:], sanitize=False)


if __name__ == "__main__":
    # Programs import this module by name, and must share its one `install`.
    from tests.cuda import emulate

    sys.exit(emulate.main())
