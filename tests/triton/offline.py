"""Triton's own launch path, up to the machine code, with a stand-in for the GPU driver."""

import contextlib
import inspect
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastgat
from fastgat.backends import triton as backend
from fastgat.backends.triton import launch, vendors
from fastgat.backends.triton.dense import listing, passes


class Launch(NamedTuple):
    kernel: triton.JITFunction
    grid: tuple
    args: tuple
    options: dict

    @property
    def name(self):
        return type(self.args[1]).__name__ + " merge" * (self.args[-1] is True)


def launches_of(problem):
    """The launches of forward and backward. None runs, so the results are garbage."""
    launches = []

    class Recorder:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **options: launches.append(Launch(self.kernel, grid, args, options))

    with (
        mock.patch.object(launch, "fastgat_rows", Recorder(launch.fastgat_rows)),
        mock.patch.object(passes, "fastgat_tiles", Recorder(passes.fastgat_tiles)),
        mock.patch.object(listing, "fastgat_list", Recorder(listing.fastgat_list)),
        mock.patch.object(backend, "missing", lambda device_type: None),
        fastgat.use_backend("triton"),
    ):
        problem.differentiate()
    return launches


def target_of(arch):
    """`arch` is a compute capability such as 90, or the name of an AMD GPU such as "gfx942"."""
    if isinstance(arch, int):
        return GPUTarget("cuda", arch, 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


@contextlib.contextmanager
def pretended_gpu(arch):
    target = target_of(arch)
    # Triton keeps compiled kernels by device, so each architecture is a device of its own.
    active = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    with (
        mock.patch.object(type(triton.runtime.driver), "active", active, create=True),
        mock.patch.object(torch.version, "hip", "7.0" if target.backend == "hip" else None),
        mock.patch.object(vendors, "warp_size", inspect.unwrap(vendors.warp_size)),  # without its cache
    ):
        yield


def compile_launch(launch, arch):
    """The kernel that this launch would run: specialised and compiled by Triton. It may hold no atomic."""
    with pretended_gpu(arch):
        kernel = launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.options)
    if "ptx" in kernel.asm:
        assert f".target sm_{arch}" in kernel.asm["ptx"], kernel.name
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), kernel.name
    else:
        code = kernel.asm["amdgcn"]
        assert f'-{arch}"' in code and amd_count(kernel, "wavefront_size") == target_of(arch).warp_size
        assert not re.search(r"^\s+\w+_atomic_", code, re.MULTILINE), kernel.name
        assert kernel.metadata.shared <= 64 << 10, kernel.name  # the most that a program gets on AMD
    return kernel


def compiled(problem, arch):
    """The kernel of each pass of forward and backward, by name."""
    kernels = {}
    with pretended_gpu(arch):
        for each in launches_of(problem):
            name = each.name + " again" * (each.name in kernels)  # aggregation sums in both directions
            kernels[name] = compile_launch(each, arch)
    return kernels


def cuobjdump(kernel, option):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        return subprocess.run([tool, option, file.name], check=True, capture_output=True, text=True).stdout


def resources(kernel):
    """REG, STACK, SHARED and so on. Spills show under STACK."""
    usage = cuobjdump(kernel, "--dump-resource-usage")
    return {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", usage)}


def amd_count(kernel, name):
    return int(re.search(rf"\.{name}:\s+(\d+)", kernel.asm["amdgcn"])[1])


class Costs(NamedTuple):
    registers: int  # of a thread; on AMD, its vector registers
    exchanges: int  # instructions that pass registers between threads: shuffles, or AMD's DPP and permutes
    spilled: int  # bytes


def costs(kernel):
    if "ptx" in kernel.asm:
        used = resources(kernel)
        return Costs(used["REG"], kernel.asm["ptx"].count("shfl."), used["STACK"])
    exchanges = re.findall(r"\b(v_\w+_dpp|v_permlane|ds_b?permute|ds_swizzle)", kernel.asm["amdgcn"])
    return Costs(
        amd_count(kernel, "vgpr_count"), len(exchanges), amd_count(kernel, "private_segment_fixed_size")
    )
