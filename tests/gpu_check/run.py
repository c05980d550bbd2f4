"""One command: its deadline, its stages in order, and the two files that it leaves."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.gpu_check import ROOT, Failed, Skipped
from tests.gpu_check.processes import Job, run_together

TILES = "FASTGAT_TRITON_TILES"


class Stage(NamedTuple):
    name: str
    work: Callable  # takes the Run, and returns a summary of one line
    is_required: bool = False  # whether later stages mean nothing if this one fails


@dataclass
class Run:
    name: str
    out: Path
    work: Path  # builds and scratch, which a later command reuses if it finds them
    deadline: float
    is_rehearsal: bool
    options: dict  # of the CUDA build, by CMake's names
    tiles: str
    has_settings: bool = False  # whether the user gave any option or tile
    has_cuda: bool = True  # whether the cuda backend is checked beside Triton's
    machine: dict = field(default_factory=dict)
    stages: dict = field(default_factory=dict)
    details: dict = field(default_factory=dict)  # what the present stage saves beside its summary

    @property
    def device(self):
        return "cpu" if self.is_rehearsal else "cuda"

    @property
    def backends(self):
        """The first is the one that users get for edge lists."""
        return ("cuda", "triton") if self.has_cuda else ("triton",)

    @property
    def table(self):
        return self.out / "table.md"

    def add_to_table(self, text):
        """The page begins with the settings that all its figures are for."""
        head = "" if self.table.exists() else f"Measured with {self.stages['settings']['summary']}.\n\n"
        with self.table.open("a", encoding="utf-8") as page:
            page.write(f"{head}{text.strip()}\n\n")
        print(head + text, flush=True)

    @property
    def log(self):
        return self.out / f"{self.name}.log"

    @property
    def seconds_left(self):
        return self.deadline - time.monotonic()

    @property
    def cpu_folder(self):
        return self.work / "cpu"

    @property
    def triton_cache(self):
        return self.work / "triton"

    def cuda_folder(self, options):
        target = "emulated" if self.is_rehearsal else f"gpu_{self.machine['architecture']}"
        return self.work / "-".join([target, *map(str, options.values())])

    def scratch(self, name):
        """A path for a child's results, with nothing there from an earlier run."""
        (self.work / name).unlink(missing_ok=True)
        return self.work / name

    def python(self, backend, *arguments, options=None, tiles=None, **variables):
        """A job for `python *arguments` on one build, in a rehearsal with `backend` emulated."""
        folder = self.cuda_folder(options or self.options)
        paths = [Path(__file__).with_name("startup"), ROOT, os.environ.get("PYTHONPATH")]
        variables |= {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "FASTGAT_CHECKED_BUILD": f"{self.cpu_folder}{os.pathsep}{folder}",
            "TRITON_CACHE_DIR": str(self.triton_cache),
            TILES: self.tiles if tiles is None else tiles,
        }
        if self.is_rehearsal and backend == "cuda":
            arguments = ("-m", "tests.cuda.emulate", "--run", *arguments)
            variables["FASTGAT_CUDA_EMULATOR"] = str(folder)
        if self.is_rehearsal and backend == "triton":
            variables["TRITON_INTERPRET"] = "1"
        return Job([sys.executable, *arguments], variables)

    def together(self, jobs, at_most=float("inf")):
        return run_together(jobs, min(self.deadline, time.monotonic() + at_most), self.log)

    def alone(self, job, at_most=float("inf")):
        return self.together([job], at_most)[0]

    def perform(self, stages):
        """Whether no stage failed. `stages` may be a generator that reads the results so far."""
        for folder in (self.out, self.work):
            folder.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        for stage in stages:
            if self._perform(stage) == "FAILED" and stage.is_required:
                break
        failed = [name for name, stage in self.stages.items() if stage["result"] == "FAILED"]
        verdict = f"FAILED in {', '.join(failed)}" if failed else "passed"
        caveat = " (a rehearsal, with no GPU result)" if self.is_rehearsal else ""
        print(f"{self.name} {verdict}{caveat}; see {self.log.with_suffix('.json')} and .log\n", flush=True)
        return not failed

    def _perform(self, stage):
        start, logged, self.details = time.monotonic(), self.log.stat().st_size, {}
        self._save(stage.name, "FAILED", "did not finish", start)  # in case the driver is killed outright
        try:
            result, summary = "passed", stage.work(self)
        except Skipped as reason:
            result, summary = "skipped", str(reason)
        except Failed as reason:
            result, summary = "FAILED", str(reason)
        except Exception as error:  # such as a file that a child did not write: later stages can still run
            result, summary = "FAILED", repr(error)
            traceback.print_exc()
        except KeyboardInterrupt as reason:
            result, summary = "FAILED", f"interrupted by {reason}"
            raise
        finally:
            self._save(stage.name, result, summary, start)
            print(f"{stage.name:<20} {result:<7} {time.monotonic() - start:4.0f} s  {summary}", flush=True)
        if result == "FAILED":
            for line in self.log.read_bytes()[logged:].decode(errors="replace").strip().splitlines()[-8:]:
                print(f"    | {line[:160]}", flush=True)
        return result

    def _save(self, name, result, summary, start):
        seconds = round(time.monotonic() - start, 1)
        self.stages[name] = {"result": result, "summary": summary, "seconds": seconds, **self.details}
        settings = {"machine": self.machine, "options": self.options, "tiles": self.tiles}
        text = json.dumps({"rehearsal": self.is_rehearsal, **settings, "stages": self.stages}, indent=1)
        self.log.with_suffix(".json").write_text(text, encoding="utf-8")


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
