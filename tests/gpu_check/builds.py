"""The compiled modules, by CMake alone: pip would want the network, and build for every processor and GPU."""

import os
import re
import shlex
import sys

from tests.gpu_check import ROOT
from tests.gpu_check.machine import CORES, find_nvcc
from tests.gpu_check.processes import Job

EMULATED = "import sys; from tests.cuda import emulate; emulate.build(*sys.argv[1:], sanitize=False)"


def default_options():
    text = (ROOT / "csrc" / "cuda" / "options.cmake").read_text(encoding="utf-8")
    return {name: int(value) for name, value in re.findall(r"^set\((FASTGAT_CUDA_\w+) (\d+) ", text, re.M)}


def user_arguments():
    return shlex.split(os.environ.get("CMAKE_ARGS", ""))


def as_arguments(options):
    return [f"-D{name}={value}" for name, value in options.items()]


def cmake_job(folder, target, *arguments):
    import pybind11

    configure = [
        *("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"),
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        *user_arguments(),
        *arguments,
    ]
    steps = (configure, ["cmake", "--build", folder, "--target", target])
    return Job(["sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)])


def cpu_job(run):
    """The tests build graphs and dropout masks on the CPU too, which one instruction set can do."""
    return cmake_job(run.cpu_folder, "_cpu", "-DFASTGAT_CUDA=OFF", "-DFASTGAT_INSTRUCTION_SETS=baseline")


def cuda_job(run, options):
    folder, arguments = run.cuda_folder(options), as_arguments(options)
    if run.is_rehearsal:
        return Job([sys.executable, "-c", EMULATED, folder, *arguments])
    architecture = f"-DCMAKE_CUDA_ARCHITECTURES={run.machine['architecture']}-real"
    compiler = f"-DCMAKE_CUDA_COMPILER={find_nvcc()}"
    return cmake_job(folder, "_cuda", "-DFASTGAT_CUDA=ON", compiler, architecture, *arguments)


def compile_all(run, variants):
    """Builds the CPU module and each variant at once. Returns the variants' jobs, which may have failed."""
    jobs = [cpu_job(run), *(cuda_job(run, options) for options in variants)]
    for job in jobs:
        # Twice a fair share, as the builds do not end together.
        job.variables["CMAKE_BUILD_PARALLEL_LEVEL"] = str(min(CORES, -(-2 * CORES // len(jobs))))
    cpu, *others = run.together(jobs)
    cpu.checked()
    return others


def build(run):
    if not run.has_cuda:
        compile_all(run, [])
        return "the CPU module alone"
    compile_all(run, [run.options])[0].checked()
    return shlex.join(as_arguments(run.options))
