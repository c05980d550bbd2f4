"""The stages that measure, through benchmarks/gpu.py."""

import shutil

from tests.gpu_check import Failed
from tests.gpu_check.run import read_json

# The table plans to end this long before the deadline: it starts up first, and finishes the cell it is in.
TABLE_MARGIN = 20
REHEARSED_TABLE_SECONDS = 120


def benchmark_job(run, command, backend, output, *arguments, **settings):
    size = ["--small"] if run.is_rehearsal else []
    words = (command, "--output", output, "--device", run.device, *size, *arguments)
    return run.python(backend, "benchmarks/gpu.py", *words, **settings)


def quick_job(run, backend, output, **build):
    return benchmark_job(run, "quick", backend, output, "--backend", backend, **build)


def is_dense(cell):
    return cell["case"]["pairs"] is not None


def require_backend(backend, cells):
    if (found := {cell["backend"] for cell in cells}) != {backend}:
        raise Failed(f"it timed {' and '.join(sorted(found)) or 'nothing'}, where it should time {backend}")


def bandwidth(run):
    output = run.scratch("bandwidth.json")
    job = run.alone(benchmark_job(run, "bandwidth", "cuda", output)).checked()
    run.details["measured"] = read_json(output)
    return job.last_line


def quick(backend, run, at_most=float("inf"), **build):
    """Checks a few cells, then times them."""
    output = run.scratch("quick.json")
    run.alone(quick_job(run, backend, output, **build), at_most).checked()
    run.details["measured"] = measured = read_json(output)
    require_backend(backend, cells := measured["cells"])
    return f"{measured['geomean_seconds'] * 1e6:,.1f} µs, the geometric mean of {len(cells)} cells"


def table(run):
    """With the backends that users get: CUDA for edge lists, and on a GPU Triton for dense masks."""
    output, page = run.scratch("table.json"), run.scratch("table.md")
    if (seconds := int(run.seconds_left - TABLE_MARGIN)) <= 0:
        raise Failed("no time was left")
    if run.is_rehearsal:
        seconds = min(seconds, REHEARSED_TABLE_SECONDS)
    try:
        run.alone(benchmark_job(run, "table", "cuda", output, "--seconds", seconds)).checked()
    finally:  # also the cells of a table that did not finish
        if page.exists():
            shutil.copy(page, run.out)
            print(page.read_text(encoding="utf-8"), flush=True)
        if output.exists():
            run.details["measured"] = read_json(output)
    cells = run.details["measured"]["cells"]
    require_backend("cuda", [cell for cell in cells if not is_dense(cell)])
    return f"{len(cells)} cells, in {run.out / page.name}"
