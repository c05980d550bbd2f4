"""A GPU backend proves its kernels on a device before it computes anything there for the user.

Kernels are compiled for a *variant*: an operator with its dtypes, the shape of its heads and the options
that are present. So each variant is checked at its first use, by a small problem of that same variant
(the other files here), and a program compiles few kernels that it would not have called anyway.

The check happens where a kernel is about to run, never where a tracer records one. A variant keeps the
backend that it got first, since backward and activation checkpointing must repeat forward's choice.
"""

import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import torch

from fastgat._torch import may_compile_frames, never_compiled
from fastgat.backends import selection

# The types of device on which kernels are checked.
DEVICES = {"cuda"}
UNCHECKED = ("cpu", "reference")

# Given a backend's name, it raises if that backend's results are wrong.
Trial = Callable[[str], None]

# For each (preferred backend, device, variant), the backend that runs it.
chosen: dict[tuple[str, torch.device, Hashable], str] = {}
_lock = threading.Lock()


class _Thread(threading.local):
    is_checking = False


_thread = _Thread()


def trusted(backend: str, device: torch.device, variant: Hashable, trial: Trial, alone: bool = False) -> str:
    """`backend` if it passes `trial` on `device`, and else the next that does, or the reference.

    With `alone`, no other fused backend has these kernels. A backend that the user named raises if it fails.
    """
    name = chosen.get((backend, device, variant))
    if name is None:
        if device.type not in DEVICES or _thread.is_checking:
            return backend
        choose = never_compiled(_choose) if may_compile_frames() else _choose
        name = choose(backend, device, variant, trial, alone)
    if name != backend and backend == selection.named():
        raise RuntimeError(_account(backend, device))
    return name


def trusted_for_graphs(device: torch.device, variant: Hashable, trial: Trial) -> str | None:
    """The GPU backend whose kernels may build a graph on `device`, or None if torch's operations must."""
    # Naming the CPU's backend is no error here, since the graph may be moved there afterwards.
    backend = "cpu" if selection.named() == "cpu" else selection.select(device.type)
    if backend not in UNCHECKED:
        backend = trusted(backend, device, variant, trial)
    return None if backend in UNCHECKED else backend


def _choose(backend: str, device: torch.device, variant: Hashable, trial: Trial, alone: bool) -> str:
    can_wait = device.type != "cuda" or not torch.cuda.is_current_stream_capturing()
    others = ["reference"] if alone else selection.available_backends(device)
    with _lock:
        for name in dict.fromkeys([backend, *others]):
            if name in UNCHECKED or chosen.get((name, device, variant)) == name:
                break
            if (name, device) not in selection.failures:
                if not can_wait:
                    warnings.warn(
                        f"fastgat's {name} kernels are captured in a CUDA graph before they could check "
                        "themselves on this GPU. Run the same step once before capturing it.",
                        RuntimeWarning,
                        stacklevel=2,
                    )
                    return name
                if (fault := _in_a_new_thread(trial, name, device)) is None:
                    chosen[name, device, variant] = name
                    break
                selection.failures[name, device] = fault
                if name != selection.named():
                    warnings.warn(
                        f"{_account(name, device)} The next backend takes over.", RuntimeWarning, stacklevel=2
                    )
            if name == selection.named():
                return "reference"  # which `trusted` turns into the error
        return chosen.setdefault((backend, device, variant), name)


def _in_a_new_thread(trial: Trial, backend: str, device: torch.device) -> str | None:
    """What is wrong with the backend, or None.

    A new thread has none of the caller's settings: grad mode, autocast, dispatch and function modes, hooks on
    saved tensors, tracers, `use_backend` and the tally of `accelerate` all belong to a thread.
    """

    def run() -> None:
        _thread.is_checking = True
        # The caller may be autograd's one thread for this device, which cannot work for us while it waits.
        with torch.autograd.set_multithreading_enabled(False):
            trial(backend)

    # This setting is the whole process's, and would make an error of reading the results.
    if sync_mode := device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        with ThreadPoolExecutor(1, "fastgat-self-check") as pool:
            error = pool.submit(run).exception()
    finally:
        if sync_mode:
            torch.cuda.set_sync_debug_mode(sync_mode)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):  # which says nothing of the kernels
        raise error
    return None if error is None else f"{type(error).__name__}: {str(error).strip()}"


def _account(backend: str, device: torch.device) -> str:
    return (
        f"fastgat's {backend} backend failed its self-check on {device} "
        f"({selection.failures[backend, device]}). "
        "Please report this message, with the output of `fastgat info --json`."
    )
