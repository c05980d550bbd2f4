"""Finds the OpenMP runtime that torch has loaded. csrc/cpu/team.h runs the kernels on its threads."""

import ctypes
import sys
from functools import partial
from typing import Any

from fastgat._torch import EXTENSION_FILE


def share_torchs_threads(module: Any) -> bool:
    """Gives torch's runtime to the compiled CPU module. False if torch has none that it can use."""
    return any(module.use_openmp(partial(address, library)) for library in _libraries())


def address(library: ctypes.CDLL, name: str) -> int:
    """The address of the named function in the library, or 0."""
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        return 0


def _libraries() -> list[ctypes.CDLL]:
    """Where torch's own calls of OpenMP are looked up, in order. Nothing new gets loaded."""
    if sys.platform == "win32":
        handle_of = ctypes.WinDLL("kernel32").GetModuleHandleW
        handle_of.restype = ctypes.c_void_p
        handles = {name: handle_of(name) for name in ("libiomp5md.dll", "libomp.dll")}
        return [ctypes.CDLL(name, handle=handle) for name, handle in handles.items() if handle]
    # A search of a library goes on in those that it depends on, whatever their names are in this release.
    linked = ctypes.CDLL(EXTENSION_FILE)
    # macOS binds each call to the library that was linked. Linux prefers a global one, as from LD_PRELOAD.
    return [linked] if sys.platform == "darwin" else [ctypes.CDLL(None), linked]
