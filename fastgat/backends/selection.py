"""Which backend runs a call."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from typing import cast

import torch
from torch.compiler import is_compiling

from fastgat._torch import constant_when_compiled
from fastgat.backends import request
from fastgat.backends.interface import Backend

# In order of preference. Each but the reference is a folder of this package, and an `interface.Backend`.
FUSED = ("cpu", "cuda", "triton")
NAMES = (*FUSED, "reference")

SELECTION_RULE = (
    "use_backend(name) decides, or else FASTGAT_BACKEND, or else the first of "
    f"{', '.join(NAMES)} that runs on the tensors' device. "
    "For a dense graph on a GPU, triton comes before cuda."
)

# Why a backend failed its self-check on a device.
failures: dict[tuple[str, torch.device], str] = {}


@functools.cache
def backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"fastgat.backends.{name}"))


def _missing(name: str, device_type: str) -> str | None:
    return None if name == "reference" else backend(name).missing(device_type)


def backend_status() -> dict[str, str | None]:
    """For each backend, why it cannot run on this machine, or None if it can."""
    failed = {
        name: f"it failed its self-check on {device} ({why})" for (name, device), why in failures.items()
    }
    return {name: failed.get(name) or _missing(name, "cpu" if name == "cpu" else "cuda") for name in NAMES}


def available_backends(device: torch.device | str = "cpu") -> list[str]:
    """The backends that run on `device`, the preferred first. The reference runs everywhere."""
    return [name for name in NAMES if _missing(name, torch.device(device).type) is None]


def default_backend(device: torch.device | str) -> str:
    """The backend that a call on `device` gets now."""
    device = torch.device(device)
    name = select(device.type)
    failed = [
        own for own, where in failures if where.type == device.type and device.index in (None, where.index)
    ]
    if name in failed and not named():
        return next(other for other in available_backends(device) if other not in failed)
    return name


def named() -> str | None:
    """The backend that the user has asked for."""
    return request.current() or os.environ.get("FASTGAT_BACKEND")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's operators on one backend. Backward runs where its forward did.

    So does a forward that activation checkpointing repeats.
    """
    _check_name(name, "backend name")
    with request.block(name):
        yield


def select(device_type: str, is_dense: bool = False) -> str:
    requested = (request.state.traced or request.name) if is_compiling() else request.current()
    return resolve(requested, device_type, is_dense)


@constant_when_compiled
def resolve(requested: str | None, device_type: str, is_dense: bool) -> str:
    name = requested or os.environ.get("FASTGAT_BACKEND")
    if not name:
        return preferred(device_type, is_dense and device_type == "cuda")
    _check_name(name, "FASTGAT_BACKEND")
    if reason := _missing(name, device_type):
        raise RuntimeError(f"the {name} backend cannot run on {device_type} tensors: {reason}")
    return name


@functools.cache
def preferred(device_type: str, wants_triton: bool) -> str:
    if wants_triton:
        return preferred(device_type, False) if _missing("triton", device_type) else "triton"
    reasons = []
    for name in FUSED:
        reason = _missing(name, device_type)
        if reason is None:
            return name
        reasons.append(f"{name}: {reason}")
    if device_type != "meta":
        warnings.warn(
            f"fastgat has no fused kernels for {device_type} tensors ({'; '.join(reasons)}). "
            "It uses the reference backend, which is slower and holds E×H×D tensors.",
            RuntimeWarning,
            stacklevel=2,
        )
    return "reference"


def _check_name(name: object, argument: str) -> None:
    if name not in NAMES:
        raise ValueError(f"{argument} must be one of {', '.join(NAMES)}, got {name!r}")
