"""One contender in one case, checked against the reference and then timed; and the copy bandwidth."""

import statistics
import traceback
from functools import partial

import torch

from benchmarks.harness.gpu.replay import replay_seconds
from fastgat.bench.case import Case
from fastgat.bench.cell import Contest, Entry, failure
from fastgat.bench.contenders import OURS
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.timing import interleave, time_once
from fastgat.bench.workload import Step
from fastgat.graph import cache

# Seconds of wall timing for a cell, and again of replays: hundreds of calls of a typical step.
BUDGET = 0.1
# Twenty times an H100's L2 cache, so that the copy goes through memory.
COPY_BYTES = 1 << 30
_COPIES = 8


def measure_entry(case: Case, name: str, budget: float) -> Entry:
    """Whatever goes wrong becomes the entry's note, and a wrong result leaves it no times."""
    entry = Entry()
    try:
        step, entry.error = Contest(case, by_reference=True).enter(name)
        entry.record(_wall_times(step, case.device, budget))
        if torch.device(case.device).type == "cuda":
            entry.replay_seconds = replay_seconds(step, case, budget)
    except Skipped as reason:
        entry.note = f"{'replay ' if entry.seconds else ''}skipped: {reason}"
    except Exception as error:
        traceback.print_exc()
        # A peer whose replay fails keeps its wall time. A failure of ours leaves the cell without any time.
        if entry.seconds and name != OURS:
            entry.note = f"replay {failure(error)}"
        else:
            entry = Entry(note=failure(error))
    cache.clear()
    return entry


def copy_bandwidth(device: str, size: int, budget: float) -> float:
    """Bytes read and written in a second by a copy of `size` bytes within the device."""
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    step = Step(lambda: {str(turn): target.copy_(source) for turn in range(_COPIES)})
    step.once()
    return 2 * _COPIES * source.nbytes / statistics.median(_wall_times(step, device, budget))


def _wall_times(step: Step, device: str, budget: float) -> list[float]:
    return interleave({"wall": partial(time_once, step, device)}, budget)["wall"]
