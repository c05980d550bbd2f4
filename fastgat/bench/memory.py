"""Peak memory above the inputs: from torch's counters on CUDA, and elsewhere in a fresh process."""

import ctypes
import gc
import multiprocessing
import platform
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import forkserver
from pathlib import Path

import torch

from fastgat._memory import proc_field
from fastgat.backends import default_backend, use_backend
from fastgat.bench.case import Case
from fastgat.bench.contenders import CONTENDERS
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.machine import synchronize
from fastgat.bench.workload import Step
from fastgat.bench.workloads import make_workload

_M_MMAP_THRESHOLD = -3  # mallopt's parameter, from <malloc.h>
_OWN_MAPPING_BYTES = 1 << 14
_PROBE_BYTES = 1 << 24


def needs_fresh_process(case: Case) -> bool:
    """CUDA's counters are exact in any process, and a forked one may be unable to use CUDA at all."""
    # A CPU's peak needs glibc, so elsewhere no process is started. Windows has no fork server anyway.
    return torch.device(case.device).type != "cuda" and platform.libc_ver()[0] == "glibc"


def peak(case: Case, name: str) -> int:
    """Peak bytes that one step of the named contender needs beyond its inputs and its graph."""
    if needs_fresh_process(case):
        return peak_in_fresh_process(case, name)
    return peak_bytes(make_workload(case).step(CONTENDERS[name]), case.device)


def peak_in_fresh_process(case: Case, name: str) -> int:
    with ProcessPoolExecutor(1, mp_context=_server()) as pool:
        return pool.submit(
            _measure, case, name, torch.get_num_threads(), default_backend(case.device)
        ).result()


@contextmanager
def server_starting() -> Iterator[None]:
    """Let the server do its imports during the body, and leave only when it is idle."""
    context = _server()
    forkserver.ensure_running()
    yield
    child = context.Process()
    child.start()
    child.join()


def _server() -> "multiprocessing.context.ForkServerContext":
    # It has imported torch and run nothing, so its children are fresh without that import's cost.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    return context


def _measure(case: Case, name: str, threads: int, backend: str) -> int:
    torch.set_num_threads(threads)
    # An allocator that kept freed pages would hide the step behind its own warm-up.
    probe = Step(lambda: {"probe": torch.ones(_PROBE_BYTES, dtype=torch.uint8, device=case.device)})
    if peak_bytes(probe, case.device) < _PROBE_BYTES / 2:
        raise Skipped("this allocator keeps freed memory, so a peak cannot be measured")
    with use_backend(backend):
        return peak_bytes(make_workload(case).step(CONTENDERS[name]), case.device)


def peak_bytes(step: Step, device: str) -> int:
    """Warm `step` up, then run it and return how far memory rose. On a CPU this retunes malloc for good."""
    kind = torch.device(device).type
    if kind == "cuda":
        _warm_up(step, device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step.run()
        return torch.cuda.max_memory_allocated(device) - before

    if kind != "cpu" or platform.libc_ver()[0] != "glibc":
        raise Skipped("peak memory is measured on CUDA, and on CPUs under Linux with glibc")
    map_each_tensor()
    _warm_up(step, device)
    before = reset_high_water_mark()
    step.run()
    return max(0, high_water_mark() - before)


def map_each_tensor() -> None:
    """With a mapping for each tensor, the resident size follows the live tensors and not the heap's holes."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)


def reset_high_water_mark() -> int:
    """Lowers it to the resident size, once malloc has returned what is free, and gives that size."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return high_water_mark()


def _warm_up(step: Step, device: str) -> None:
    step.once()
    step.setup()
    synchronize(device)
    gc.collect()


def high_water_mark() -> int:
    kibibytes, _ = str(proc_field("/proc/self/status", "VmHWM")).split()
    return int(kibibytes) * 1024
