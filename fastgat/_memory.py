"""How much memory the host has left."""

import ctypes
import os
import sys
from pathlib import Path


def available_host_memory() -> int:
    """In bytes, within a container's limit. Where the system does not tell, all of its memory."""
    if sys.platform == "win32":
        # MEMORYSTATUSEX starts with its own size, and its third 64-bit word is the available physical memory.
        status = (ctypes.c_uint64 * 8)(64)
        if not ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return status[2]
    field = proc_field("/proc/meminfo", "MemAvailable")
    available = (
        int(field.split()[0]) * 1024 if field else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return available if limit == "max" else min(available, int(limit))


def proc_field(path: str, key: str) -> str | None:
    """The first value of `key` in one of Linux's "key: value" files, or None without either."""
    lines = Path(path).read_text().splitlines() if os.path.exists(path) else []
    fields = (line.partition(":") for line in lines)
    return next((value.strip() for name, _, value in fields if name.strip() == key), None)
