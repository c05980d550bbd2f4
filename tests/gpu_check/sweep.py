"""`tune`: each build option and each setting of Triton's tiles is checked, then timed against the start."""

import json
import runpy
import shlex
from functools import partial
from statistics import geometric_mean

from tests.gpu_check import ROOT, Failed, builds, checks, timings
from tests.gpu_check.run import TILES, Stage, read_json

PREFIX = "FASTGAT_CUDA_"
VALUES = {
    "BLOCK": (64, 128, 256),
    "IN_FLIGHT": (2, 4, 8),
    "REGISTERS": (0, 64, 96, 128),
    "CHUNK": (32, 64, 128, 256),
}
# A smaller gain over the start is taken for noise.
LEAST_GAIN = 0.02
# The most for one timing on a GPU, so that a build which hangs does not cost the rest of the sweep.
TIMING_SECONDS = 60


def variants_of(start):
    """By name: the start, and the builds that differ from it in one option."""
    changes = [(name, value) for name in VALUES for value in VALUES[name] if value != start[PREFIX + name]]
    return {"start": start} | {
        f"{name.lower()}={value}": start | {PREFIX + name: value} for name, value in changes
    }


def tile_settings(start):
    swept = runpy.run_path(str(ROOT / "fastgat" / "backends" / "triton" / "tuning.py"))["SWEEP"]
    return {"start": start} | {str(number): tiles for number, tiles in enumerate(swept, 1) if tiles != start}


def fastest(seconds):
    """The name of the winner, among times by name."""
    best = min(seconds, key=seconds.get)
    return best if seconds[best] < (1 - LEAST_GAIN) * seconds["start"] else "start"


def combination(variants, seconds):
    """The start, with the winning value of each option."""
    combined = dict(variants["start"])
    for option, value in variants["start"].items():
        rivals = {name: seconds[name] for name in seconds if variants[name][option] != value}
        combined[option] = variants[fastest(rivals | {"start": seconds["start"]})][option]
    return combined


def winners_file(run):
    """Beside the builds, since a machine may empty --out between commands."""
    return run.work / "winners.json"


def take_winners(run):
    """Sets the options and tiles of `report`, and says what they are and where they come from."""
    source = "as given" if run.has_settings else "the defaults, as `tune` has left no winners for this GPU"
    for path in () if run.has_settings else (run.out / "tune.json", winners_file(run)):
        saved = read_json(path) if path.exists() else {}
        winner = saved["stages"].get("winner", {}) if "stages" in saved else saved
        if winner.get("target") == target_of(run):
            run.options, run.tiles, source = winner["options"], winner["tiles"], f"the winners in {path}"
            break
    return f"`{as_variables(run, run.options, run.tiles)}`: {source}"


def target_of(run):
    return "emulated" if run.is_rehearsal else run.machine["gpu"]


def as_variables(run, options, tiles):
    cmake = [f"CMAKE_ARGS={shlex.quote(' '.join(builds.as_arguments(options)))}"] * run.has_cuda
    return " ".join([*cmake, f"{TILES}={shlex.quote(tiles)}"])


class Sweep:
    def __init__(self, run):
        self.run = run
        count = 2 if run.is_rehearsal else None
        self.variants = dict(list(variants_of(run.options).items())[:count]) if run.has_cuda else {}
        self.tiles = dict(list(tile_settings(run.tiles).items())[:count])
        self.faults = {}  # of stages that are yet to run, from the builds and checks that precede them

    def stages(self):
        winners_file(self.run).unlink(missing_ok=True)
        build = partial(self.build, list(self.variants)) if self.variants else builds.build
        yield Stage("build", build, is_required=True)
        for name in self.variants:
            yield Stage(f"cuda {name}", partial(self.time_cuda, name))
        # Options interact, so the best of each is only one more candidate.
        seconds = self.seconds("cuda", self.variants)
        if "start" in seconds and (best := combination(self.variants, seconds)) not in self.variants.values():
            self.variants["combined"] = best
            yield Stage("cuda combined", self.time_combined)
        yield Stage("triton compile", self.compile_triton)
        for name in self.tiles:
            yield Stage(f"triton {name}", partial(self.time_triton, name))
        yield Stage("winner", self.winner)

    def build(self, names, run):
        jobs = builds.compile_all(run, [self.variants[name] for name in names])
        built = self.survivors("cuda", names, jobs)
        jobs = run.together(
            [checks.smoke_job(run, "cuda", self.variants[name]) for name in built], self.limit
        )
        right = self.survivors("cuda", built, jobs)
        if names[0] not in right:
            raise Failed(self.faults[f"cuda {names[0]}"])
        return f"{len(right)} of {len(names)} builds compile and match float64"

    def compile_triton(self, run):
        """All at once and with the times ignored, so that the timings find their kernels in the cache."""
        jobs = [
            timings.quick_job(run, "triton", run.scratch(f"tiles-{name}.json"), tiles=tiles)
            for name, tiles in self.tiles.items()
        ]
        right = self.survivors("triton", self.tiles, run.together(jobs, 2 * self.limit))
        if not right:
            raise Failed(self.faults["triton start"])
        return f"{len(right)} of {len(jobs)} settings compile and are right"

    @property
    def limit(self):
        return float("inf") if self.run.is_rehearsal else TIMING_SECONDS

    def survivors(self, backend, names, jobs):
        self.faults |= {f"{backend} {name}": job.fault for name, job in zip(names, jobs, strict=True)}
        return [name for name in names if not self.faults[f"{backend} {name}"]]

    def time(self, backend, name, **build):
        self.run.details |= build
        if fault := self.faults.get(f"{backend} {name}"):
            raise Failed(f"not timed: {fault}")
        return timings.quick(backend, self.run, self.limit, **build)

    def time_cuda(self, name, run):
        return self.time("cuda", name, options=self.variants[name])

    def time_combined(self, run):
        self.build(["combined"], run)
        return (
            f"{self.time_cuda('combined', run)}: {shlex.join(builds.as_arguments(self.variants['combined']))}"
        )

    def time_triton(self, name, run):
        return f"{self.time('triton', name, tiles=self.tiles[name])}: {self.tiles[name] or 'the defaults'}"

    def seconds(self, backend, names, is_dense=False):
        """By name, the geometric mean of the sparse or of the dense cells, for those that have one."""
        means = {}
        for name in names:
            stage = self.run.stages[f"{backend} {name}"]
            cells = stage["measured"]["cells"] if stage["result"] == "passed" else []
            if ours := [cell["entries"]["fastgat"] for cell in cells if timings.is_dense(cell) == is_dense]:
                means[name] = geometric_mean(entry["replay_seconds"] or entry["seconds"] for entry in ours)
        return means

    def best_tiles(self, is_dense):
        """Sparse and dense kernels share no option, so each kind has its own winner. Untimed, it has none."""
        seconds = self.seconds("triton", self.tiles, is_dense)
        entries = self.tiles[fastest(seconds) if "start" in seconds else "start"].replace(" ", "").split(",")
        return [entry for entry in entries if entry and entry.startswith("dense_") == is_dense]

    def winner(self, run):
        """Starts no process, so it also names the best of a sweep that ran out of time."""
        backend = run.backends[0]
        seconds = self.seconds(backend, self.variants or self.tiles)
        if "start" not in seconds:
            raise Failed("the start was not timed, so nothing can be compared with it")
        best, tiles = fastest(seconds), ",".join(self.best_tiles(False) + self.best_tiles(True))
        options = self.variants[best] if run.has_cuda else run.options
        run.details |= {"options": options, "tiles": tiles, "target": target_of(run)}
        winners_file(run).write_text(json.dumps(run.details), encoding="utf-8")
        words = ["report", *builds.as_arguments(options) * run.has_cuda, f"--tiles={tiles}"]
        words += ["--only-triton"] * (not run.has_cuda) + ["--rehearse"] * run.is_rehearsal
        return "\n".join(
            [
                f"{backend} {best}, at {seconds['start'] / seconds[best]:.2f}× the start's speed",
                f"make gpu-check ARGS={shlex.quote(shlex.join(words))}",
                as_variables(run, options, tiles),
            ]
        )
