"""Triton's own launch path, up to the machine code, with a stand-in for the GPU driver."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import fastgat
from fastgat.backends import triton as backend
from fastgat.backends.triton import launch
from fastgat.backends.triton.dense import passes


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
        mock.patch.object(backend, "missing", lambda device_type: None),
        fastgat.use_backend("triton"),
    ):
        problem.differentiate()
    return launches


@contextlib.contextmanager
def pretended_gpu(arch):
    # Triton keeps compiled kernels by device, so each architecture is a device of its own.
    active = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    with mock.patch.object(type(triton.runtime.driver), "active", active, create=True):
        yield


def compile_launch(launch, arch):
    """The kernel that this launch would run: specialised, looked up and compiled by Triton itself."""
    with pretended_gpu(arch):
        return launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.options)


def cuobjdump(kernel, option):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        return subprocess.run([tool, option, file.name], check=True, capture_output=True, text=True).stdout


def resources(kernel):
    """REG, STACK, SHARED and so on. Spills show under STACK."""
    usage = cuobjdump(kernel, "--dump-resource-usage")
    return {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", usage)}
