"""Child processes that end by a deadline, and leave nothing behind to keep the GPU."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu_check import ROOT, Failed


@dataclass
class Job:
    command: list
    variables: dict = field(default_factory=dict)
    status: int | None = None  # None unless it ended by itself
    output: str = ""

    @property
    def last_line(self):
        return self.output.strip().rpartition("\n")[2]

    @property
    def fault(self):
        if self.status is None:
            return "ran out of time"
        return f"exit status {self.status}: {self.last_line}" if self.status else None

    def checked(self):
        if self.fault:
            raise Failed(self.fault)
        return self


def run_together(jobs, deadline, log):
    """Runs the jobs at once, until `deadline` on the monotonic clock, and adds what they print to `log`."""
    if time.monotonic() >= deadline:
        raise Failed("no time was left")
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_started(job, log)) for job in jobs]
        for job, process in zip(jobs, processes, strict=True):
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.status = process.wait(max(0, deadline - time.monotonic()))
    return jobs


@contextlib.contextmanager
def _started(job, log):
    command = list(map(str, job.command))
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | job.variables
    environment["PATH"] = search_path()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            yield process
        finally:
            kill_session(process.pid)
            process.wait()
            output.seek(0)
            job.output = output.read()
            settings = [f"{name}={value}" for name, value in job.variables.items()]
            with log.open("a", encoding="utf-8") as file:
                print("$", shlex.join([*settings, *command]), f"\n{job.output}", file=file)


def search_path():
    """CMake and ninja may be beside a Python whose environment is not activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def kill_session(leader):
    """Kills a session, and the sessions that its processes started.

    A process group is not enough: ninja gives each compiler its own, and a benchmark each peer. All are
    stopped before any is killed, so that none starts another or loses the parent by which it is found.
    """
    sessions, stopped = {leader}, set()
    while found := {
        pid: session
        for pid, parent, session in _processes()
        if pid not in stopped and (session in sessions or parent in stopped)
    }:
        _send(os.kill, found, signal.SIGSTOP)
        stopped.update(found)
        sessions.update(found.values())
    _send(os.kill, stopped, signal.SIGKILL)
    _send(os.killpg, [leader], signal.SIGKILL)  # for systems without /proc


def _processes():
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            _, parent, _, session, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            yield int(folder.name), int(parent), int(session)


def _send(send, pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            send(pid, number)


def interrupt_on_signals():
    """Turns a request to end into KeyboardInterrupt, once, so that a second cannot cut the clean-up short."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def interrupt(received, frame):
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt(signal.Signals(received).name)

    for number in numbers:
        signal.signal(number, interrupt)
