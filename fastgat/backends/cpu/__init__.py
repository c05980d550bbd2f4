"""The C++ SIMD kernels, and the choice of their instruction set."""

import contextlib
import functools
import os
from collections.abc import Iterator

from fastgat._runtime import cpu_missing, cpu_module
from fastgat.backends.cpu.flash import FLASH as DOT_TILES
from fastgat.backends.cpu.sparse import ADDITIVE, GENERAL, edge_dots, gather
from fastgat.backends.cpu.tiles import TILES

__all__ = ["ADDITIVE", "DOT_TILES", "GENERAL", "TILES", "edge_dots", "gather", "missing"]


def missing(device_type: str) -> str | None:
    _obey_environment()
    return cpu_missing if device_type == "cpu" else "it takes CPU tensors only"


def instruction_sets() -> list[str]:
    """The builds that this processor can run, best first."""
    return cpu_module.instruction_sets() if cpu_module else []


def instruction_set() -> str:
    """The build in use: the best, unless FASTGAT_ISA or `use_instruction_set` names another."""
    _obey_environment()
    return cpu_module.instruction_set() if cpu_module else "none"


@contextlib.contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the named build, in all threads."""
    previous = instruction_set()
    _select(name, "name")
    try:
        yield
    finally:
        cpu_module.select_instruction_set(previous)


def _select(name: str, argument: str) -> None:
    if name not in instruction_sets():
        raise ValueError(f"{argument} must be one of {instruction_sets()} on this processor, got {name!r}")
    cpu_module.select_instruction_set(name)


@functools.cache
def _obey_environment() -> None:
    """Applies FASTGAT_ISA on first use, not on import, so the command can report a bad value in one line."""
    if cpu_module and os.environ.get("FASTGAT_ISA"):
        _select(os.environ["FASTGAT_ISA"], "FASTGAT_ISA")
