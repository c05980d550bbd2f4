"""The stages that measure, through benchmarks/gpu.py."""

import os
from pathlib import Path

from tests.gpu_check import Failed
from tests.gpu_check.run import read_json

# The table plans to end this long before the deadline: it starts up first, and finishes the cell it is in.
TABLE_MARGIN = 20
REHEARSED_TABLE_SECONDS = 120
# The most for each stage that precedes the table, which gets the time that they leave.
STAGE_SECONDS = 90
TINY_GRAPH = "synthetic-7x2"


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
    job = run.alone(benchmark_job(run, "bandwidth", run.backends[0], output)).checked()
    run.details["measured"] = read_json(output)
    return job.last_line


def quick(backend, run, at_most=float("inf"), **build):
    """Checks a few cells, then times them."""
    output = run.scratch("quick.json")
    run.alone(quick_job(run, backend, output, **build), at_most).checked()
    run.details["measured"] = measured = read_json(output)
    require_backend(backend, cells := measured["cells"])
    return f"{measured['geomean_seconds'] * 1e6:,.1f} µs, the geometric mean of {len(cells)} cells"


def whole_steps(run):
    """Stock PyG models against themselves after `accelerate`, which runs the layer operator."""
    words = ["citations-step", "deep-step", "molecules-step"]
    if run.is_rehearsal:
        words = ["deep-step", "--graphs", TINY_GRAPH, "--shapes", "2x5", "--budget", 0]
    words += ["--peers", "pyg", "--device", run.device, "--output", run.scratch("steps.json")]
    job = run.python(run.backends[0], "benchmarks/suite.py", *words, FASTGAT_BACKEND=run.backends[0])
    lines = run.alone(job, STAGE_SECONDS).checked().output.splitlines()
    run.add_to_table("\n".join(line for line in lines if line[:1] in ("", "#", "|", "-")))
    return f"in {run.table}"


def formulas(run):
    """`propagate` against eager PyTorch. Its kernels are Triton's, which compiles several for a message."""
    real = Path(os.environ.get("FASTGAT_DATA", ""), "amazon_photo.npz").resolve()
    graph = TINY_GRAPH if run.is_rehearsal else real if real.exists() else "synthetic-7700x31"
    names = ["res_gated"] if run.is_rehearsal else ["san", "res_gated", "gine"]
    words = ["--workload", "formulas", "--formulas", *names, "--against", "eager", "--no-memory"]
    words += ["--device", run.device, "--budget", 0 if run.is_rehearsal else 0.5]
    job = run.python("triton", "-m", "fastgat", "bench", graph, *words, FASTGAT_BACKEND="triton")
    run.add_to_table(f"## propagate\n\n```text\n{run.alone(job, STAGE_SECONDS).checked().output}```")
    return f"in {run.table}"


def table(run):
    """With the backends that users get: the first for edge lists, and on a GPU Triton for dense masks."""
    output, page = run.scratch("table.json"), run.scratch("table.md")
    if (seconds := int(run.seconds_left - TABLE_MARGIN)) <= 0:
        raise Failed("no time was left")
    if run.is_rehearsal:
        seconds = min(seconds, REHEARSED_TABLE_SECONDS)
    backend = run.backends[0]
    named = [] if run.has_cuda else ["--backend", backend]
    try:
        run.alone(benchmark_job(run, "table", backend, output, "--seconds", seconds, *named)).checked()
    finally:  # also the cells of a table that did not finish
        if page.exists():
            run.add_to_table("## Operators and layers\n\n" + page.read_text(encoding="utf-8"))
        if output.exists():
            run.details["measured"] = read_json(output)
    cells = run.details["measured"]["cells"]
    require_backend(backend, [cell for cell in cells if not is_dense(cell)])
    return f"{len(cells)} cells, in {run.table}"
