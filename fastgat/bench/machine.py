"""The machine that a measurement runs on: what it is, and how much of it is free."""

import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fastgat
from fastgat._memory import available_host_memory, proc_field
from fastgat.backends import default_backend
from fastgat.backends.cpu import instruction_set
from fastgat.bench.contenders.base import Skipped

# Footprints are estimates, and the kernel kills a process that overshoots.
_USABLE_SHARE = 0.85
_CPU_TIMES = Path("/proc/stat")


def describe(device: str) -> dict[str, Any]:
    """Hardware, threads and versions, for the head of a report."""
    versions = {
        "python": platform.python_version(),
        "fastgat": fastgat.__version__,
        "torch": torch.__version__,
    }
    for package in ("torch_geometric", "pyg_lib", "torch_scatter", "dgl", "triton"):
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    on_gpu = torch.device(device).type == "cuda"
    return {
        "cpu": proc_field("/proc/cpuinfo", "model name") or platform.machine(),
        "instruction_set": instruction_set(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "device": device,
        "backend": default_backend(device),
        "versions": versions,
    }


def watch_stolen_time() -> Callable[[], float | None]:
    """A function that gives the share of CPU time since now that a virtual machine's host has withheld.

    It gives None outside Linux, and before the system's clock has ticked.
    """

    def ticks() -> list[int]:
        # Of /proc/stat's counters, the eighth is the stolen time. Later ones repeat parts of the first two.
        return [int(word) for word in _CPU_TIMES.read_text().split()[1:9]] if _CPU_TIMES.exists() else []

    def share() -> float | None:
        passed = [now - then for now, then in zip(ticks(), start, strict=True)]
        return passed[7] / sum(passed) if sum(passed) else None

    start = ticks()
    return share


def synchronize(device: str) -> None:
    """Wait for the work queued on `device`."""
    if not device.startswith("cpu"):
        torch.accelerator.synchronize(device)


def require_memory(size: int, device: str) -> None:
    """Raise `Skipped` unless `size` more bytes fit on `device`."""
    available = available_memory(device)
    if size > _USABLE_SHARE * available:
        raise Skipped(
            f"would need about {size / 1e9:,.1f} GB of memory, of {available / 1e9:,.1f} GB available"
        )


def available_memory(device: str) -> int:
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return available_host_memory()
