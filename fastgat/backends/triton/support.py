"""Whether the Triton kernels can run here. Triton is imported last, when nothing else is in the way."""

import functools
import importlib
import importlib.util
import os
import re
import shutil
import sysconfig

import torch

OLDEST_TRITON = (3, 6)  # the oldest under which the kernels have been compiled and tested
OLDEST_NVIDIA_GPU = (8, 0)  # the oldest that Triton supports
AMD_GPUS = (
    "gfx90a",
    "gfx94",
    "gfx95",
    "gfx11",
    "gfx12",
)  # how the names of CDNA 2 to 4 and RDNA 3 and 4 begin


def is_amd() -> bool:
    return bool(torch.version.hip)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def missing(device_type: str) -> str | None:
    return _missing(device_type, is_interpreted())


@functools.cache
def _missing(device_type: str, interpreted: bool) -> str | None:
    if device_type != "cuda" and not (device_type == "cpu" and interpreted):
        return "it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1"
    # A folder named triton on the path is a namespace package, which has no origin.
    if getattr(importlib.util.find_spec("triton"), "origin", None) is None:
        return "Triton is not installed"
    if device_type == "cpu":
        return _bad_triton()
    return _bad_gpu() or _bad_toolchain() or _bad_triton() or _bad_driver()


def _bad_gpu() -> str | None:
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    # The backend is chosen for a type of device, so every visible GPU has to qualify.
    for index in range(torch.cuda.device_count()):
        if is_amd():
            name = torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
            if not name.startswith(AMD_GPUS):
                return f"GPU {index} is {name}, and the kernels need one of {'*, '.join(AMD_GPUS)}*"
        elif (capability := torch.cuda.get_device_capability(index)) < OLDEST_NVIDIA_GPU:
            return "GPU {} is sm_{}{}, and Triton needs sm_{}{}".format(
                index, *capability, *OLDEST_NVIDIA_GPU
            )
    return None


def _bad_toolchain() -> str | None:
    """Triton builds a small C extension to launch each kernel."""
    if os.name == "nt":  # the Windows port brings its own compiler
        return None
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler for its launcher, and finds no {' or '.join(compilers)}"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_path("include", scheme)
    if not os.path.exists(os.path.join(headers, "Python.h")):
        return f"Triton needs Python's headers for its launcher, and {headers} has no Python.h"
    return None


def triton_version() -> tuple[int, ...]:
    """Its first two numbers. This imports Triton."""
    return tuple(map(int, re.findall(r"\d+", importlib.import_module("triton").__version__)[:2]))


def _bad_triton() -> str | None:
    try:
        version = triton_version()
    except Exception as error:
        return f"Triton does not load: {error}"
    if version < OLDEST_TRITON:
        return "Triton {}.{} is too old: {}.{} or later is needed".format(*version, *OLDEST_TRITON)
    return None


def _bad_driver() -> str | None:
    try:
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot reach the GPU: {error}"
    return None
