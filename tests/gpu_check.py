"""Build, test, sanitize and benchmark on a GPU. Writes one JSON file and prints a short table.

It downloads nothing and reads no data. It needs torch, pytest, pybind11, CMake and ninja, and uses nvcc,
Triton, compute-sanitizer, PyG and pytest-xdist if they are there. The stages that are named, or else all, run
in order, each for at most --limit seconds. Results of the others stay in the file while the code is the same.

examples:
  python tests/gpu_check.py
  python tests/gpu_check.py build contract-cuda memcheck
  python tests/gpu_check.py --rehearse       the same steps on the CPU, with small graphs
"""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
# Name: nodes and edges. Nodes of low degree, like a citation graph's, then two sizes of social graph.
GRAPHS = [(300_000, 4), (12_000, 100), (200_000, 20)]  # nodes and mean degree
# A sanitizer slows a kernel a hundredfold, so it gets the small cases that reach every kernel.
SANITIZED = "every_dtype or all_edge_terms or hubs or any_strides or wider or aggregat"
FAULT_STATUS = 99


class Skipped(Exception):
    """A stage cannot run on this machine."""


class Failed(Exception):
    pass


class Stage:
    """Runs the commands of one stage, within its time and into its log."""

    def __init__(self, name, folder, limit, device):
        self.device, self.folder, self.log = device, folder, folder / f"{name}.log"
        self.deadline = time.monotonic() + limit
        self.details = {}
        self.log.write_text("")

    def run(self, *command, check=True, **variables):
        """The command's exit status."""
        paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT}
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        for name, first in paths.items():
            environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            status = process.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise Failed("ran out of time") from None
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its workers would keep the GPU.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status and check:
            raise Failed(f"exit status {status}: {self.last_line()}")
        return status

    def last_line(self):
        return self.log.read_text(errors="replace").strip().rpartition("\n")[2]

    def fresh(self, suffix):
        """A path for a command's results, with nothing there from an earlier run."""
        path = self.log.with_suffix(suffix)
        path.unlink(missing_ok=True)
        return path

    def backends(self):
        """The device's fused backends. A new process finds them, as `build` may replace them."""
        path = self.fresh(".backends")
        found = f"' '.join(fastgat.available_backends('{self.device}'))"
        code = f"import fastgat, pathlib; pathlib.Path({str(path)!r}).write_text({found})"
        self.run(sys.executable, "-c", code)
        if not (names := path.read_text().split()[:-1]):
            raise Failed("no fused backend runs here; `python -m fastgat info` says why")
        return names

    def pytest(self, *arguments, under=(), **variables):
        report = self.fresh(".xml")
        command = (*under, sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}")
        status = self.run(*command, *arguments, check=False, **variables)
        if not report.exists():
            raise Failed(f"exit status {status}: {self.last_line()}")
        outcomes = {"passed": [], "skipped": [], "failed": []}
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            kind = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
            outcomes[kind].append(f"{case.get('classname')}::{case.get('name')}")
        self.details["failed_tests"] = outcomes["failed"]
        summary = ", ".join(f"{len(names)} {kind}" for kind, names in outcomes.items() if names)
        if status or not outcomes["passed"]:
            raise Failed(f"{summary or 'no tests ran'}; exit status {status}")
        return summary


def build(stage):
    """In place and by CMake alone, since the installed setuptools may be too old for pyproject.toml."""
    import pybind11

    setup, folder = runpy.run_path(str(ROOT / "setup.py")), ROOT / "build" / "gpu-check"
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    options += ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'fastgat'}"]
    nvcc = setup["find_nvcc"]()
    options += setup["cuda_options"](nvcc) if nvcc else ["-DFASTGAT_CUDA=OFF"]
    stage.run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options)
    stage.run("cmake", "--build", folder)
    stage.run(sys.executable, "-m", "fastgat", "info")
    stage.details["backends"] = backends = stage.backends()
    if nvcc and stage.device == "cuda" and "cuda" not in backends:
        raise Failed("the CUDA kernels were built but cannot run; the log says why")
    return f"backends: {', '.join(backends)}" + ("" if nvcc else "; nvcc was not found")


def require(stage, backend):
    if backend not in stage.backends():
        raise Skipped(f"the {backend} backend does not run here; `python -m fastgat info` says why")


def contract(backend, stage):
    if stage.device == "cpu" and backend == "cuda":
        backend = "cpu"
    require(stage, backend)
    # Most of the time goes to the host: the reference's launches, and Triton's compiler.
    workers = min(8, (os.cpu_count() or 1) // 2) if importlib.util.find_spec("xdist") else 0
    spread = [f"--numprocesses={workers}"] if workers > 1 else []
    return stage.pytest(*suite_of(backend), *spread, FASTGAT_TEST_TARGETS=backend, OMP_NUM_THREADS="1")


def suite_of(*backends):
    return [
        "tests/contract",
        *(f"tests/{name}/test_kernels.py" for name in ("cuda", "triton") if name in backends),
    ]


def runtime(stage):
    if stage.device == "cpu":
        raise Skipped("it needs a GPU")
    return stage.pytest("tests/cuda/test_on_gpu.py", "tests/cuda/test_binary.py")


def commands(stage):
    fastgat, device = (sys.executable, "-m", "fastgat"), ("--device", stage.device)
    stage.run(*fastgat, "check")
    stage.run(*fastgat, "bench", *device, "--peers", "none", "--budget", "0.1")
    stage.run(*fastgat, "train", *device, "--epochs", "100")
    return stage.last_line()


def sanitize(tool, stage):
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    places = ["compute-sanitizer", *(f"{home}/bin/compute-sanitizer" for home in homes if home)]
    if not (program := next(filter(None, map(shutil.which, places)), None)):
        raise Skipped("compute-sanitizer cannot run here: it is not installed")
    # Libraries try calls that they expect to fail, and fastgat checks its own.
    under = (program, "--tool", tool, "--report-api-errors", "no", "--error-exitcode", str(FAULT_STATUS))
    trial = f"import torch; assert torch.ones(2, device='{stage.device}').sum() == 2"
    if stage.run(*under, sys.executable, "-c", trial, check=False):
        raise Skipped(
            f"compute-sanitizer cannot run here: it fails on torch alone, as {stage.log.name} shows"
        )
    backends = stage.backends()
    return stage.pytest(
        *suite_of(*backends),
        *("-m", "not native", "-k", SANITIZED),
        under=under,
        FASTGAT_TEST_TARGETS=",".join(backends),
        # In torch's pool, a read past one tensor would land in the next and go unseen.
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )


def bench(options, stage, *, backend=None, is_small=False):
    if backend:
        require(stage, backend)
    shrink = 1 if stage.device == "cuda" else 100
    graphs = ["synthetic"] if is_small else [f"synthetic-{n // shrink}x{degree}" for n, degree in GRAPHS]
    output, variables = stage.fresh(".json"), {"FASTGAT_BACKEND": backend} if backend else {}
    command = (sys.executable, "benchmarks/suite.py", "--device", stage.device, "--output", output)
    peers = ["pyg", "pyg-compiled"] if stage.device == "cuda" else ["pyg"]
    try:
        stage.run(*command, "--peers", *peers, *options.split(), "--graphs", *graphs, **variables)
    finally:
        if output.exists():  # Also the cells of a run that did not finish.
            stage.details["suite"] = suite = json.loads(output.read_text(encoding="utf-8"))
    return f"backend: {suite['machine']['backend']}; cells: {len(suite['cells'])}"


STAGES = {
    "build": build,
    "contract-cuda": partial(contract, "cuda"),
    "contract-triton": partial(contract, "triton"),
    "runtime": runtime,
    "commands": commands,
    "memcheck": partial(sanitize, "memcheck"),
    "racecheck": partial(sanitize, "racecheck"),
    "bench-gat": partial(bench, "--workloads operator forward --memory"),
    "bench-gatv2": partial(bench, "--workloads operator --score gatv2 --memory"),
    "bench-triton": partial(bench, "--workloads operator --score gat gatv2", backend="triton"),
    "bench-layer": partial(bench, "--workloads layer --score gat gatv2", is_small=True),
}


def run_stage(name, *setting):
    stage, start = Stage(name, *setting), time.monotonic()
    try:
        result, summary = "passed", STAGES[name](stage)
    except Skipped as reason:
        result, summary = "skipped", str(reason)
    except (Failed, OSError, ImportError, ValueError) as reason:
        result, summary = "FAILED", str(reason)
        stage.details["end_of_log"] = stage.log.read_text(errors="replace")[-20_000:]
    return {"result": result, "seconds": round(time.monotonic() - start), "summary": summary, **stage.details}


def source_digest():
    files = (path for folder in ("csrc", "fastgat") for path in sorted((ROOT / folder).rglob("*")))
    sources = (path.read_bytes() for path in files if path.suffix in (".py", ".h", ".cpp", ".cuh", ".cu"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def cell_row(name, cell):
    case, entries = cell["case"], cell["entries"]

    def ratio(peer, field):
        theirs, ours = entries.get(peer, {}).get(field), entries["fastgat"][field]
        return f"{theirs / ours:.1f}×" if theirs and ours else "-"

    what = f"{case['score']} {cell['graph']} {case['heads']}×{case['dim']}"
    ratios = ratio("pyg", "seconds"), ratio("pyg-compiled", "seconds"), ratio("pyg", "peak_bytes")
    return name, what, f"{cell['edges']:,}", f"{entries['fastgat']['seconds'] * 1e3:.3f}", *ratios


def print_tables(stages):
    results = [("stage", "result", "seconds", "")]
    results += [(name, s["result"], str(s["seconds"]), s["summary"]) for name, s in stages.items()]
    cells = [("stage", "forward + backward", "edges", "ms", "PyG", "compiled PyG", "PyG's memory")]
    for name, stage in stages.items():
        measured = stage.get("suite", {}).get("cells", ())
        cells += [cell_row(name, cell) for cell in measured if cell["case"]["workload"] != "forward"]
    for rows in (results, cells):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if rows[1:]:
            print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--output", type=Path, default=ROOT / "results" / "gpu-check.json")
    parser.add_argument("--limit", type=float, default=570, help="seconds for each stage (default: 570)")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, to try this script")
    args = parser.parse_args(argv)
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"no stage {min(unknown)!r}; the stages are {', '.join(STAGES)}")

    import torch

    if not args.rehearse and not torch.cuda.is_available():
        parser.exit(2, f"gpu-check needs a GPU, and torch {torch.__version__} finds none\n")
    device, gpu = ("cpu", None) if args.rehearse else ("cuda", torch.cuda.get_device_name())
    subject = {"gpu": gpu, "torch": str(torch.__version__), "source": source_digest()}
    earlier = json.loads(args.output.read_text(encoding="utf-8")) if args.output.exists() else {}
    stages = earlier["stages"] if subject.items() <= earlier.items() else {}
    folder = ROOT / "build" / "gpu-check-logs"
    for path in (folder, args.output.parent):
        path.mkdir(parents=True, exist_ok=True)

    for name in (name for name in STAGES if name in (args.stages or STAGES)):
        print(f"{name}: logging to {folder / name}.log", file=sys.stderr)
        stages[name] = run_stage(name, folder, args.limit, device)
        args.output.write_text(json.dumps({**subject, "stages": stages}, indent=2), encoding="utf-8")
        if name == "build" and stages[name]["result"] == "FAILED":
            break
    print(f"{gpu or 'A rehearsal on the CPU, with no GPU result'}; torch {torch.__version__}; {args.output}")
    print_tables({name: stages[name] for name in STAGES if name in stages})
    return int(any(stage["result"] == "FAILED" for stage in stages.values()))


if __name__ == "__main__":
    sys.exit(main())
