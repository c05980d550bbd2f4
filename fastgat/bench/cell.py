"""Measure one case: compare the contenders, time them in turns, then find each one's peak memory."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from fastgat.backends import use_backend
from fastgat.bench.agreement import Mismatch, comparable, compare
from fastgat.bench.case import Case
from fastgat.bench.contenders import CONTENDERS, OURS
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.machine import watch_stolen_time
from fastgat.bench.memory import needs_fresh_process, peak, server_starting
from fastgat.bench.profile import profile_step
from fastgat.bench.timing import interleave, time_once
from fastgat.bench.workload import Results, Step
from fastgat.bench.workloads import make_workload

Progress = Callable[[Sequence[str], str], Iterable[str]]


@dataclass
class Entry:
    """One contender's measurements. `note` says why any that were asked for are missing."""

    seconds: float | None = None
    quartiles: tuple[float, float] | None = None
    repeats: int = 0
    replay_seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    note: str | None = None
    profile: dict[str, float] | None = None  # seconds in each part of a step

    def record(self, samples: Sequence[float]) -> None:
        low, self.seconds, high = statistics.quantiles(samples, n=4, method="inclusive")
        self.quartiles, self.repeats = (low, high), len(samples)


@dataclass
class Cell:
    case: Case
    graph: str
    nodes: int
    edges: int
    entries: dict[str, Entry]
    stolen: float | None = None  # the share of CPU time that the host withheld during the timing

    @property
    def best_peer(self) -> str | None:
        times = {
            name: e.seconds
            for name, e in self.entries.items()
            if e.seconds and CONTENDERS[name].role == "peer"
        }
        return min(times, key=times.__getitem__, default=None)

    def ratio(self, name: str | None, field: str = "seconds") -> float | None:
        """The named contender's time or `peak_bytes` over fastgat's, if both were measured."""
        theirs = getattr(self.entries[name], field) if name in self.entries else None
        ours = getattr(self.entries[OURS], field)
        return theirs / ours if theirs and ours else None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "best_peer": self.best_peer, "speedup": self.ratio(self.best_peer)}


class Contest:
    """Hands out the steps of one case, each checked against fastgat's results and warmed up.

    With `by_reference`, the reference backend gives those results, so the kernels are checked too.
    """

    def __init__(self, case: Case, *, by_reference: bool = False) -> None:
        self.case, self._by_reference = case, by_reference
        self._workload = self._comparable = make_workload(case)
        if comparable(case) != case:
            self._comparable = make_workload(comparable(case), precision=case.torch_dtype)
        with use_backend("reference") if by_reference else nullcontext():
            self._expected = self._comparable.step(CONTENDERS[OURS]).once()

    def enter(self, name: str) -> tuple[Step, float | None]:
        """The contender's step and its relative error. Raises `Skipped` or `Mismatch`."""
        contender, checked = CONTENDERS[name], self._comparable
        who = f"{name} and {OURS}"
        if name == OURS:
            # Peers are compared with our float32 results, and so are our own in the dtype that is timed.
            who = f"{OURS} in {self.case.dtype} and in {checked.case.dtype}"
            if checked.case.dtype != self.case.dtype:
                checked = make_workload(replace(self.case, dropout=0.0))
        if self._by_reference:
            who = f"{name} and the reference"
        step = error = None
        if contender.role != "yardstick":
            step = checked.step(contender)
            error = compare(step.once(), self._expected, checked.case.dtype, who)
        if step is None or checked is not self._workload:
            step = self._workload.step(contender)
            step.once()
        if self._by_reference and name == OURS and self.case.dropout:
            # All backends drop the same edges from the same seed, so the timed kernels can be checked.
            with use_backend("reference"):
                expected = self._seeded_results()
            compare(self._seeded_results(), expected, self.case.dtype, f"with dropout, {who}")
        return step, error

    def _seeded_results(self) -> Results:
        torch.manual_seed(0)
        return self._workload.step(CONTENDERS[OURS]).once()


def measure(
    case: Case,
    others: Iterable[str],
    *,
    budget: float,
    memory: bool = False,
    profile: bool = False,
    progress: Progress = lambda names, label: names,
) -> Cell:
    """Measure fastgat and the named `others`, timing for about `budget` seconds in all.

    Another contender's failure becomes its entry's note. A failure of fastgat, or a `Mismatch`, is raised.
    """
    if not 0 <= budget < math.inf:
        raise ValueError(f"budget must be a finite number of seconds, at least 0, got {budget}")
    entries = {name: Entry() for name in (OURS, *others)}
    with server_starting() if memory and needs_fresh_process(case) else nullcontext():
        steps = _enter_all(case, entries, progress)
    stolen_share = watch_stolen_time()
    timings = interleave(
        {name: partial(time_once, step, case.device) for name, step in steps.items()}, budget
    )
    stolen = stolen_share()
    for name, samples in timings.items():
        entries[name].record(samples)
        entries[name].profile = profile_step(steps[name]) if profile else None

    timed = list(steps)
    del steps  # Frees the inputs, of which each measurement of memory makes its own.
    for name in progress(timed, "memory") if memory else ():
        with _noting(name, entries[name], "memory "):
            entries[name].peak_bytes = peak(case, name)
    return Cell(case, case.graph_name, case.num_nodes, case.num_edges, entries, stolen)


def _enter_all(case: Case, entries: dict[str, Entry], progress: Progress) -> dict[str, Step]:
    contest, steps = Contest(case), {}
    for name in progress(list(entries), "compare"):
        with _noting(name, entries[name]):
            steps[name], entries[name].error = contest.enter(name)
    return steps


@contextmanager
def _noting(name: str, entry: Entry, stage: str = "") -> Iterator[None]:
    try:
        yield
    except Skipped as reason:
        entry.note = f"{stage}skipped: {reason}"
    except Exception as error:
        if name == OURS or isinstance(error, Mismatch):
            raise
        entry.note = stage + failure(error)


def failure(error: Exception) -> str:
    """The note for an entry whose measurement raised `error`."""
    first_line = str(error).strip().partition("\n")[0]
    return f"failed: {type(error).__name__}: {first_line}"
