"""The file that `fastgat train` resumes and `fastgat predict` applies. Only the first rank touches it."""

import io
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from fastgat.cli import job
from fastgat.cli.encoding import Encoding
from fastgat.cli.files import write_whole
from fastgat.cli.task import Task

FORMAT_VERSION = 3
State = dict[str, Any]


class Checkpoint:
    """Holds the `results` of finished runs, the `progress` of the next, and the last finished `model`.

    `at_limit` has the last state of each run that only `--epochs` ended, by its number, to go on from.
    `began_in` is the format of the first save, whose way of reading and training a run keeps.
    `class_weights` are those of the loss, or None. An older file lacks them until it is resumed.

    Args:
        path: None keeps nothing.
        identity: all that decides the results. A state `found` at `path` with another is refused.
    """

    def __init__(
        self,
        path: str | None,
        identity: State,
        encoding: Encoding | None = None,
        found: State | None = None,
        class_weights: tuple[float, ...] | None = None,
    ) -> None:
        self._path, self._run = path if job.rank() == 0 else None, 0
        for name in (identity | found["identity"]) if found else ():
            earlier, value = found["identity"].get(name), identity.get(name)  # type: ignore[index]
            if earlier != value and not (name == "epochs" and earlier < value):
                advice = "--epochs can only grow" if name == "epochs" else "name another file"
                raise ValueError(f"{path} was written with {name} {earlier}, not {value}: {advice}")
        blank: State = {
            "results": [],
            "progress": None,
            "model": None,
            "at_limit": {},
            "began_in": FORMAT_VERSION,
        }
        self.state: State = found or {"format_version": FORMAT_VERSION, **blank}
        current = {
            "identity": identity,
            "encoding": encoding and asdict(encoding),
            "class_weights": class_weights,
        }
        # A path that cannot be written fails now, and not after the first epochs.
        if any(self.state.get(name) != value for name, value in current.items()):
            self._update(**current)

    def unfinished(self, runs: int) -> Iterator[int]:
        """The runs that have epochs left. The other methods apply to the one last yielded."""
        for self._run in range(runs):
            results, epochs = self.state["results"], self.state["identity"]["epochs"]
            if self._is_new or (
                self._run in self.state["at_limit"] and results[self._run]["epochs"] < epochs
            ):
                yield self._run

    @property
    def _is_new(self) -> bool:
        return self._run >= len(self.state["results"])

    @property
    def progress(self) -> State | None:
        return self.state["progress"] if self._is_new else self.state["at_limit"].get(self._run)

    def save(self, progress: State) -> None:
        if self._is_new:
            self._update(progress=progress)
        else:
            self._update(at_limit=self.state["at_limit"] | {self._run: progress})

    def finish(self, result: State, model: State, end: State | None) -> None:
        """Record a run's result and the weights that it kept. `end` is None if it stopped early."""
        changes: State = {"progress": None} if self._is_new else {}
        results, at_limit = list(self.state["results"]), dict(self.state["at_limit"])
        results[self._run : self._run + 1] = [result]
        if self._run == len(results) - 1:
            changes["model"] = model
        at_limit.pop(self._run, None)
        if end and self._path:
            at_limit[self._run] = end
        self._update(results=results, at_limit=at_limit, **changes)

    def _update(self, **changes: Any) -> None:
        self.state |= changes
        if self._path is not None:
            # On a file, torch.save would turn the error of a full disk into a failed assertion.
            torch.save(self.state, content := io.BytesIO())
            write_whole({self._path: lambda file: file.write(content.getbuffer())})


def fingerprint(task: Task) -> str:
    """A checksum of the edges, features, labels and split."""
    x = task.x
    features = [x] if x.layout == torch.strided else [x.crow_indices(), x.col_indices(), x.values()]
    values = [] if task.edge_values is None else [task.edge_values]
    checksum = 0
    for tensor in (task.graph.edge_index, *features, task.y, task.train, task.val, task.test, *values):
        checksum = zlib.crc32(tensor.cpu().flatten().contiguous().numpy().data, checksum)
    return f"{checksum:08x}"


def read(path: str) -> State:
    """A checkpoint of any format, in the latest. One of format 1 has no `encoding` yet."""
    with open(path, "rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # A foreign file fails in any of the unpickler's ways.
            state = None
    version = state.get("format_version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}: it needs a newer fastgat")
    keys = {"identity", "results", "progress", "model"}
    added = {1: set(), 2: {"encoding", "at_limit", "from_format_1"}, 3: {"encoding", "at_limit", "began_in"}}
    if version not in (1, 2, 3) or not state.keys() >= keys | added[version]:
        raise ValueError(f"{path} is damaged, or not a checkpoint of fastgat train: name another file")
    if version == 1:
        # Format 1 kept no state of a finished run, so one that gets more epochs starts again from its seed.
        limit = state["identity"]["epochs"]
        at_limit = {run: None for run, result in enumerate(state["results"]) if result["epochs"] == limit}
        state |= {"encoding": None, "at_limit": at_limit, "began_in": 1}
    if version == 2:
        state["began_in"] = 1 if state.pop("from_format_1") else 2
    return state | {"format_version": FORMAT_VERSION}


def reading_options(state: State | None) -> dict[str, Any]:
    """The reader's options under which a run of an earlier format finds the data that it knew."""
    if state is None or state["began_in"] >= 3:
        return {}
    return {"konect_header": False, "text_features": (), "bipartite": False}
