"""Ctrl-C while the `fastgat` command is importing torch, which takes seconds and precedes `main`.

Importing the package from any other program changes nothing.
"""

import os
import signal
import sys
from typing import NoReturn

# As a shell reports death by SIGINT.
EXIT_INTERRUPTED = 130


def _is_command() -> bool:
    # What follows Python's own options is the script's path, or the module of `-m`.
    program = sys.orig_argv[-len(sys.argv)] if 0 < len(sys.argv) < len(sys.orig_argv) else ""
    # On Windows, the script is inside an executable.
    return os.path.basename(program).removesuffix(".exe") in ("fastgat", "-mfastgat")


def _stop(*_: object) -> NoReturn:
    # An exception would be swallowed, or abort the process, inside some of torch's imports.
    os.write(2, b"fastgat: interrupted\n")
    os._exit(EXIT_INTERRUPTED)


def finish() -> None:
    """From here on, Ctrl-C raises `KeyboardInterrupt` again."""
    if signal.getsignal(signal.SIGINT) is _stop:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _stop)
