"""A peer's cases in a process of its own, so that its crash or hang costs no other measurement.

The process gets a pickled `Job`, and appends a line of JSON to a file for each case that it finishes.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness.gpu.measure import measure_entry
from benchmarks.harness.gpu.replay import capturable_stream
from fastgat.bench.case import Case
from fastgat.bench.cell import Entry
from fastgat.bench.contenders import CONTENDERS
from fastgat.bench.contenders.base import Contender

OUT_OF_TIME = "not measured: its time ran out"
_POLL_SECONDS = 0.05


class Job(NamedTuple):
    """With `trace_only`, `torch.compile` traces but generates no code, which takes most of its time."""

    contender: Contender
    cases: Sequence[Case]
    budget: float
    trace_only: bool = False


def entries(job: Job, seconds: float) -> Iterator[Entry]:
    """An entry for each case as it arrives. Those lost to a crash or to the time limit have only a note."""
    deadline, count = time.monotonic() + seconds, 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job").write_bytes(pickle.dumps((job, torch.get_num_threads())))
        results = Path(folder, "results")
        results.touch()
        with _process(folder) as process:
            while count < len(job.cases):
                # The status is read first, so that no line written before the end is missed.
                status, is_late = process.poll(), time.monotonic() > deadline
                for line in results.read_text().split("\n")[count:-1]:
                    count += 1
                    yield Entry(**json.loads(line))
                if status is not None or is_late:
                    break
                time.sleep(_POLL_SECONDS)
    for _ in job.cases[count:]:
        yield Entry(note=OUT_OF_TIME if status is None else f"failed: its process ended {_how(status)}")


def _how(status: int) -> str:
    return f"with status {status}" if status >= 0 else f"by signal {-status} ({signal.strsignal(-status)})"


@contextlib.contextmanager
def _process(folder: str) -> Iterator["subprocess.Popen[bytes]"]:
    # It leads a process group, so that the compiler's workers end with it. Its prints go to stderr.
    with subprocess.Popen(
        [sys.executable, "-m", __name__, folder],
        stdin=subprocess.PIPE,
        stdout=2,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _end_with_parent() -> None:
    """The pipe closes when the parent ends, even if it is killed and cannot end this group itself."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(folder: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    job, threads = pickle.loads(Path(folder, "job").read_bytes())
    torch.set_num_threads(threads)
    if job.trace_only:
        torch.compiler.set_stance(force_backend="aot_eager")
    CONTENDERS[job.contender.name] = job.contender
    with capturable_stream(job.cases[0].device), Path(folder, "results").open("a") as results:
        for case in job.cases:
            entry = measure_entry(case, job.contender.name, job.budget)
            print(json.dumps(asdict(entry)), file=results, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
