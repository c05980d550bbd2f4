"""Keeps a forked child from waiting for its parent's OpenMP threads, which do not survive a fork.

The wait would be in torch's operators as well as in our kernels, so the child's torch gets one thread.
Only Linux needs this: on macOS, torch brings LLVM's runtime, which starts afresh in a child.
"""

import os
import sys
from pathlib import Path

import torch

# Linux sets this flag of a process at `fork`, and clears it at `exec` (PF_FORKNOEXEC).
_FORKED = 0x40


def guard_against_forks() -> None:
    """Limits torch's threads now, as this process may be a forked child already, and after every fork."""
    if sys.platform == "linux" and os.path.exists("/proc/self/stat"):
        _limit_threads()
        os.register_at_fork(after_in_child=_limit_threads)


def _limit_threads() -> None:
    if _status(Path("/proc/self"))[0] and _parent_may_have_a_pool():
        torch.set_num_threads(1)


def _parent_may_have_a_pool() -> bool:
    """Whether the parent may have started OpenMP's threads. A fork server has not, so its children can."""
    parent = Path(f"/proc/{os.getppid()}")
    try:
        # The process that forked this one has the same `auxv`. With another, it has died, and we cannot tell.
        if (parent / "auxv").read_bytes() != Path("/proc/self/auxv").read_bytes():
            return True
        is_forked, threads = _status(parent)
        return (is_forked or threads > 1) and b"libtorch" in (parent / "maps").read_bytes()
    except OSError:
        return True


def _status(process: Path) -> tuple[bool, int]:
    """Whether it is a forked child, and its number of threads. See proc_pid_stat(5)."""
    fields = (process / "stat").read_bytes().rpartition(b")")[2].split()  # after the name, which is free text
    return bool(int(fields[6]) & _FORKED), int(fields[17])
