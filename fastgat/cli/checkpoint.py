"""The file from which `fastgat train` resumes. Only the first rank touches it."""

import os
import zlib
from pathlib import Path
from typing import Any

import torch

from fastgat.cli import job
from fastgat.cli.task import Task

FORMAT_VERSION = 1


class Checkpoint:
    """Holds the `results` of finished runs, the `progress` of the next, and the last finished `model`.

    Args:
        path: None keeps nothing.
        identity: all that decides the results. A file that was written for another is refused.
    """

    def __init__(self, path: str | None, identity: dict[str, Any]) -> None:
        self._path = Path(path) if path is not None and job.rank() == 0 else None
        blank = {"format_version": FORMAT_VERSION, "identity": identity, "results": []}
        found = _read(self._path, identity) if self._path and self._path.exists() else None
        self.state: dict[str, Any] = job.from_first(found or {**blank, "progress": None, "model": None})
        if not found:
            self.update()  # A path that cannot be written fails now, and not after the first epochs.

    def update(self, **changes: Any) -> None:
        """Replace the file in one step, so that a kill at any moment leaves the old one or the new."""
        self.state |= changes
        if self._path is None:
            return
        partial = self._path.with_name(self._path.name + ".partial")
        with partial.open("wb") as file:
            torch.save(self.state, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)


def fingerprint(task: Task) -> str:
    """A checksum of the edges, features, labels and split."""
    x = task.x
    features = [x] if x.layout == torch.strided else [x.crow_indices(), x.col_indices(), x.values()]
    checksum = 0
    for tensor in (task.graph.edge_index, *features, task.y, task.train, task.val, task.test):
        checksum = zlib.crc32(tensor.cpu().flatten().contiguous().numpy().data, checksum)
    return f"{checksum:08x}"


def _read(path: Path, identity: dict[str, Any]) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # A foreign file fails in any of the unpickler's ways.
            state = None
    version = state.get("format_version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}: it needs a newer fastgat")
    if version != FORMAT_VERSION or not state.keys() >= {"identity", "results", "progress", "model"}:
        raise ValueError(f"{path} is damaged, or not a checkpoint of fastgat train: name another file")
    for name, value in identity.items():
        if (earlier := state["identity"].get(name)) != value:
            raise ValueError(f"{path} was written with {name} {earlier}, not {value}: name another file")
    return state
