"""Write files whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

Writer = Callable[[BinaryIO], object]


def write_whole(writers: Mapping[str, Writer]) -> None:
    """Write each file beside its place, and rename them once all are complete.

    A kill or a full disk then leaves the old files. A device or a pipe cannot be replaced, and is written to.
    """
    partials: dict[Path, Path] = {}
    try:
        for name, write in writers.items():
            if name.startswith(("/dev/std", "/dev/fd/")) or (
                os.path.exists(name) and not os.path.isfile(name)
            ):
                with open(name, "ab") as file:
                    write(file)
                continue
            path = Path(name).resolve()  # A link keeps pointing at the file.
            partials[path] = path.with_name(path.name + ".partial")
            with _successor(path, partials[path]) as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {name}: {error.strerror or error}") from None
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()


def _successor(path: Path, partial: Path) -> BinaryIO:
    """A new file that nobody can read who could not read `path`, from its first byte on."""
    partial.unlink(missing_ok=True)
    if not path.exists():
        return partial.open("xb")
    file = open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    old = path.stat()
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(partial, *owner)
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        shutil.copystat(path, partial)  # with any access control list
        if partial.stat().st_gid != old.st_gid:
            partial.chmod(old.st_mode & ~0o070)
    return file


def check_outputs(outputs: Mapping[str, str], inputs: list[str]) -> None:
    """Refuse an output, given under its option, that would replace an input or another output."""
    taken = {Path(name).resolve(): f"the input {name}" for name in inputs}
    for option, name in outputs.items():
        path = Path(name).resolve()
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{option} {name} must name a file in a folder that exists")
        for other, what in taken.items():
            # The files of a citation graph are read in pairs, whichever one or folder was named.
            is_pair = path.suffix in (".content", ".cites") and path.parent in (other, other.parent)
            if path == other or is_pair or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"{option} {name} would overwrite {what}: name another file")
        taken[path] = option
