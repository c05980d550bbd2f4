"""The CUDA kernels of csrc/cuda."""

import functools

import torch

from fastgat.backends.cuda import launch
from fastgat.backends.cuda.launch import ADDITIVE, GENERAL, SORT, edge_dots, gather, pack

__all__ = ["ADDITIVE", "DOT_TILES", "GENERAL", "SORT", "TILES", "edge_dots", "gather", "missing", "pack"]

TILES = DOT_TILES = None


def missing(device_type: str) -> str | None:
    return _obstacle() if device_type == "cuda" else "it takes CUDA tensors only"


@functools.cache
def _obstacle() -> str | None:
    if torch.version.hip:
        return "this torch is for ROCm, and the kernels are for NVIDIA GPUs"
    if not torch.version.cuda:
        return "this torch was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if launch.module is None:
        return f"{launch.not_loaded}; reinstall with nvcc on the PATH and FASTGAT_CUDA=1"
    # Machine code runs on any driver of its major version, but the driver compiles only PTX that it knows.
    driver, runtime = launch.module.driver_version(), launch.module.runtime_version
    too_old = (
        f"the driver is for CUDA {_version(driver)}, and the kernels were built with {_version(runtime)}"
    )
    if driver // 1000 < runtime // 1000:
        return too_old
    binaries, ptx = _architectures(without="virtual"), _architectures(without="real")
    for device in range(torch.cuda.device_count()):
        major, minor = capability = torch.cuda.get_device_capability(device)
        if any((major, 0) <= built <= capability for built in binaries):
            continue
        if not any(built <= capability for built in ptx):
            return (
                f"the kernels have no code for GPU {device}; "
                f"reinstall with {major}.{minor} in TORCH_CUDA_ARCH_LIST"
            )
        if driver < runtime:
            return too_old
    return None


def _architectures(without: str) -> list[tuple[int, int]]:
    """The compute capabilities in a list like '80-real 90a 90-virtual', less those of one kind."""
    names = (name.partition("-") for name in launch.module.architectures.split())
    return [divmod(int(number.rstrip("af")), 10) for number, _, kind in names if kind != without]


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
