"""What the machine must have. As a program, prints what torch knows of the GPU."""

import importlib.util
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

from tests.gpu_check import ROOT, Failed
from tests.gpu_check.processes import Job, search_path

PACKAGES = ("torch", "numpy", "tqdm", "triton", "pytest", "pybind11", "setuptools")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_package(name):
    # A folder of that name on the path, such as tests/triton, is a namespace package and has no origin.
    return getattr(importlib.util.find_spec(name), "origin", None) is not None


def find_nvcc():
    return runpy.run_path(str(ROOT / "setup.py"))["find_nvcc"]()


def find_sanitizer():
    beside_nvcc = Path(find_nvcc() or "/usr/local/cuda/bin/nvcc").resolve().parent
    return shutil.which("compute-sanitizer", path=f"{search_path()}{os.pathsep}{beside_nvcc}")


def cora():
    return Path(os.environ["FASTGAT_DATA"], "cora.npz").resolve() if os.environ.get("FASTGAT_DATA") else None


def lacking(run):
    packages = [*PACKAGES, *(["torch_geometric"] if run.name == "report" else [])]
    absent = [name for name in packages if not has_package(name)]
    things = [f"the Python package {name}" for name in absent]
    programs = ("cmake", "ninja", os.environ.get("CXX", "c++").split()[0])
    things += [f"the program {name}" for name in programs if not shutil.which(name, path=search_path())]
    if run.name == "report" and cora() and not cora().exists():
        things.append(f"{cora()} (or unset FASTGAT_DATA)")
    return things


def inspect(run):
    if things := lacking(run):
        raise Failed(f"bring {', '.join(things)}")
    job = run.alone(Job([sys.executable, "-m", __name__])).checked()
    run.machine = machine = json.loads(job.last_line) | {"cores": CORES}
    if not run.is_rehearsal and not machine["gpu"]:
        raise Failed(f"gpu-check needs a GPU, and torch {machine['torch']} finds none; try --rehearse")
    run.has_cuda &= not machine["rocm"]
    if run.has_cuda and not run.is_rehearsal and not find_nvcc():
        raise Failed("bring nvcc (on the PATH, or named by CUDACXX or CUDA_HOME), or pass --only-triton")
    return ", ".join(f"{name} {value}" for name, value in machine.items() if value)


if __name__ == "__main__":
    import torch

    found = {"gpu": None, "architecture": None, "torch": str(torch.__version__), "rocm": torch.version.hip}
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        found |= {"gpu": torch.cuda.get_device_name(), "architecture": f"{major}{minor}"}
        if torch.version.hip:
            found["architecture"] = torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0]
    print(json.dumps(found))
