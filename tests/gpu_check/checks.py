"""The stages that show results to be right."""

import json
import sys
from xml.etree import ElementTree

from tests.gpu_check import Failed, Skipped, cases, machine
from tests.gpu_check.processes import Job

FAULT_STATUS = 99
# One seed's accuracy has a deviation of 0.8 points about 82.9%, and so misses the mark one time in eight.
CORA_RUNS, CORA_ACCURACY = 10, 0.82
REHEARSED_EPOCHS = 10


def smoke_job(run, backend, options=None):
    built = [json.dumps(options or run.options)] if backend == "cuda" else []
    arguments = ("-m", "tests.gpu_check.smoke", backend, run.device, *built)
    return run.python(backend, *arguments, options=options, OMP_NUM_THREADS="1")


def smoke(backend, run):
    return run.alone(smoke_job(run, backend)).checked().last_line


def pytest(run, backend, *arguments, is_parallel=True, may_skip=False, under=(), **variables):
    """A summary, if nothing failed and something passed. FASTGAT_TEST_TARGETS forbids a missing backend."""
    report = run.scratch("pytest.xml")
    options = ["-q", "--tb=short", "--maxfail=30", "-p", "no:cacheprovider", f"--junitxml={report}"]
    # Most of the time goes to the host: the reference's launches, and Triton's compiler.
    workers = min(12, machine.CORES * 3 // 4)
    if is_parallel and workers > 1 and not run.is_rehearsal and machine.has_package("xdist"):
        options += [f"--numprocesses={workers}", "--dist=worksteal"]
    variables |= {"FASTGAT_TEST_TARGETS": backend, "OMP_NUM_THREADS": "1"}
    job = run.python(backend, "-m", "pytest", *options, *arguments, **variables)
    job.command[:0] = under
    if run.alone(job).status is None or not report.exists():
        raise Failed(job.fault or "pytest wrote no report")
    outcomes = {"passed": [], "skipped": [], "failed": []}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        kind = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[kind].append(f"{case.get('classname')}::{case.get('name')}")
    for kind in ("skipped", "failed"):
        run.details.setdefault(f"{kind}_tests", []).extend(outcomes[kind])
    summary = ", ".join(f"{len(names)} {kind}" for kind, names in outcomes.items() if names)
    if job.status or not (outcomes["passed"] or may_skip):
        raise Failed(f"{summary or 'no tests ran'}; exit status {job.status}")
    return summary


def contract(backend, run):
    if run.is_rehearsal:  # `make emulate-cuda` and `make emulate-triton` run them all
        return pytest(run, backend, *cases.of(backend, cases.REHEARSED))
    if backend == "cuda":
        return pytest(run, "cuda", "tests/contract", "tests/cuda/test_kernels.py")
    before = compiled_kernels(run)
    summary = pytest(run, "triton", *cases.of("triton", cases.TRITON))
    return f"{summary}; compiled {compiled_kernels(run) - before} kernels"


def compiled_kernels(run):
    return sum(path.suffix in (".cubin", ".hsaco") for path in run.triton_cache.glob("*/*"))


def runtime(run):
    if run.is_rehearsal and not run.has_cuda:
        raise Skipped("these tests are emulated on the CUDA kernels alone")
    # Triton's launches do not depend on the score or its terms, and each variant would be compiled.
    chosen, huge = "not (triton and (gatv2 or dot or everything))", "two_to_the_31"
    tests = (run.backends[0], "tests/cuda/test_on_gpu.py", "-k")
    summary = pytest(run, *tests, f"{chosen} and not {huge}")
    # Each of these takes most of a large GPU's memory, and skips itself on a small one.
    alone = pytest(run, *tests, f"{chosen} and {huge}", is_parallel=False, may_skip=True)
    return f"{summary}; over 2³¹ elements: {alone}"


def memcheck(run):
    if not run.has_cuda:
        raise Skipped("compute-sanitizer is part of the CUDA toolkit")
    under = [] if run.is_rehearsal else sanitizer(run)
    # In torch's pool, a read past one tensor would land in the next and go unseen.
    settings = {"is_parallel": False, "under": under, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    summary = pytest(run, "cuda", *cases.of("cuda", cases.MEMCHECK), **settings)
    if run.is_rehearsal:
        return f"{summary}, without compute-sanitizer"
    triton = pytest(run, "triton", *cases.of("triton", cases.MEMCHECK_TRITON), **settings)
    return f"cuda: {summary}; triton: {triton}"


def sanitizer(run):
    """The words to put before a command. Some virtual machines have the program and do not let it work."""
    if not (program := machine.find_sanitizer()):
        raise Skipped("compute-sanitizer is not installed")
    # Libraries try calls that they expect to fail, and fastgat checks its own.
    under = [program, "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", FAULT_STATUS]
    trial = "import torch; assert torch.ones(2, device='cuda').sum() == 2"
    job = run.alone(Job([*under, sys.executable, "-c", trial]))
    if job.status:
        raise Skipped(f"compute-sanitizer cannot run here, even on torch alone: {job.fault}")
    job.checked()
    return under


def train(run):
    if not machine.cora():
        raise Skipped("FASTGAT_DATA is not set")
    if run.is_rehearsal and not run.has_cuda:
        raise Skipped("Cora is too large for Triton's interpreter")
    if run.is_rehearsal:  # too short to learn much, but with the CPU's dropout, and so with its accuracy
        ours, cpu = (accuracy(run, backend, "--epochs", REHEARSED_EPOCHS) for backend in ("cuda", "cpu"))
        summary = f"{ours:.1%} on Cora after {REHEARSED_EPOCHS} epochs, and the CPU kernels give {cpu:.1%}"
        is_right = ours == cpu
    else:
        mean = accuracy(run, run.backends[0], "--runs", CORA_RUNS)
        summary = f"{mean:.2%} on Cora over {CORA_RUNS} seeds, which must average {CORA_ACCURACY:.0%}"
        is_right = mean >= CORA_ACCURACY
    if not is_right:
        raise Failed(summary)
    return summary


def accuracy(run, backend, *options):
    arguments = ("-m", "fastgat", "train", machine.cora(), "--device", run.device, *options, "--json")
    output = run.alone(run.python(backend, *arguments, FASTGAT_BACKEND=backend)).checked().output
    # Warnings may stand on either side of the report.
    run.details[backend] = report = json.JSONDecoder().raw_decode(output, ("\n" + output).index("\n{"))[0]
    if report["backend"] != backend:
        raise Failed(f"it trained on the {report['backend']} backend, and not on {backend}")
    return report["test_accuracy_mean"]
