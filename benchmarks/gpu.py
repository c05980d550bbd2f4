"""The measurements of `make gpu-check`. docs/benchmarking.md gives the method.

    bandwidth   the device's copy bandwidth
    quick       fastgat alone in a few cells, with one figure by which to rank builds
    table       fastgat and its peers, as Markdown on stdout and beside the JSON file

Everything is compared with the reference backend before it is timed. A graph that is not in FASTGAT_DATA is
replaced by a generated one of its size. Wall time includes the host's work, and replay time is that of the
step captured as a CUDA graph, which a step that waits for the GPU lacks. The share of bandwidth is the time
in which a copy moves the bytes that must move, over the replay time. A small graph stays in the L2 cache,
which the copy does not.

`table` saves after every cell. Each peer follows fastgat in a process of its own, with a share of the time
that is left, so one that fails or hangs loses only its own entries. `--device cpu --small` is a rehearsal.

The peer cudnn needs libcudnn_ext.so.9 of version 9.29, from the package nvidia-cudnn-cu13 or at the path in
FASTGAT_CUDNN. It compiles its kernels on first use, with NVRTC and the headers of the CUDA toolkit in
CUDA_HOME or /usr/local/cuda.

The JSON file has bytes_per_second for `bandwidth`; cells and geomean_seconds for `quick`; and cells, planned,
bytes_per_second and summary for `table`.

The exit status is 1 if fastgat fails or is wrong in any cell, and 2 if the device or the backend cannot run.
"""

import argparse
import contextlib
import json
import math
import os
import sys
import time
from pathlib import Path
from statistics import geometric_mean
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for benchmarks.harness

from benchmarks.harness.gpu import measure, plan, run, table
from benchmarks.harness.gpu.replay import capturable_stream
from fastgat.backends import selection, use_backend
from fastgat.bench import report
from fastgat.bench.case import Case
from fastgat.bench.cell import Cell
from fastgat.bench.contenders import OURS
from fastgat.bench.machine import describe

SECONDS, SMALL_SECONDS = 400.0, 120.0
SMALL_COPY_BYTES = 1 << 22
# Kept from the table's time for Python's start, and for ending the last peer.
MARGIN_SECONDS = 5.0


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("command", choices=COMMANDS)
    add("--output", type=Path, required=True, metavar="FILE.json")
    add("--backend", choices=selection.FUSED, help="time this one in every cell (default: fastgat's choice)")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add(
        "--seconds",
        type=float,
        help=f"the table's time (default: {SECONDS:g}, or {SMALL_SECONDS:g} if small)",
    )
    add("--small", action="store_true", help="a rehearsal on tiny graphs, whose figures mean nothing")
    add("--peers", nargs="*", choices=run.TURNS, default=list(run.TURNS), help="the table's (default: all)")
    args = parser.parse_args(words)
    if args.seconds is None:
        args.seconds = SMALL_SECONDS if args.small else SECONDS
    if not 0 < args.seconds < math.inf:
        parser.error(f"--seconds must be a positive number, got {args.seconds}")
    if args.output.suffix == ".md":
        parser.error("--output names the JSON file, and the Markdown goes beside it")
    args.budget = 0.0 if args.small else measure.BUDGET
    args.folder = os.environ.get("FASTGAT_DATA")
    return args


def bandwidth(args: argparse.Namespace) -> int:
    rate = copy_bandwidth(args)
    save(args.output, {"machine": describe(args.device), "bytes_per_second": rate})
    print(f"Copy bandwidth: {rate / 1e9:,.0f} GB/s, reads and writes together")
    return 0


def quick(args: argparse.Namespace) -> int:
    cells = []
    for cell in run.our_cells(plan.quick_cases(args.folder, args.device, args.small), args.budget, math.inf):
        print(progress(OURS, cell), flush=True)
        cells.append(cell)
    times = [seconds for cell in cells if (seconds := table.device_seconds(cell))]
    # A mean over fewer cells could rank a broken build first.
    mean = geometric_mean(times) if len(times) == len(cells) else None
    records = [to_json(cell) for cell in cells]
    save(args.output, {"machine": describe(args.device), "cells": records, "geomean_seconds": mean})
    print(f"Geometric mean: {report.milliseconds(mean)} ms")
    return int(mean is None)


def full_table(args: argparse.Namespace) -> int:
    start, seconds = time.monotonic(), args.seconds - MARGIN_SECONDS
    cases = plan.table_cases(args.folder, args.device, args.small)
    machine, rate = describe(args.device), copy_bandwidth(args)
    cells: list[Cell] = []

    def write() -> str:
        text = table.markdown(cells, machine, rate)
        if any(cell.case.pairs for cell in cells):
            text += f"\n\nDense masks ran on the {selection.select(args.device, is_dense=True)} backend."
        if len(cells) < len(cases):
            text += f"\n\nThis is {len(cells)} of the {len(cases)} planned cells."
        if args.small:
            text = f"A rehearsal on tiny graphs: these figures mean nothing.\n\n{text}"
        record = {
            "machine": machine,
            "bytes_per_second": rate,
            "planned": len(cases),
            "cells": [
                to_json(cell) | {"bandwidth_share": table.bandwidth_share(cell, rate)} for cell in cells
            ],
            "summary": table.summary(cells),
        }
        save(args.output, record)
        replace_text(args.output.with_suffix(".md"), text)
        return text

    for cell in run.our_cells(cases, args.budget, start + run.OUR_SHARE * seconds):
        cells.append(cell)
        write()
        print(progress(OURS, cell), file=sys.stderr, flush=True)
    turns = {name: turn for name, turn in run.TURNS.items() if name in args.peers}
    if args.small:  # In a rehearsal every peer's time goes to its start, so all get equal shares.
        turns = {name: turn._replace(weight=1) for name, turn in turns.items()}
    for name, cell in run.add_peers(cells, turns, args.budget, start + seconds, trace_only=args.small):
        write()
        if cell.entries[name].seconds:
            print(progress(name, cell), file=sys.stderr, flush=True)
    print(write())
    return int(any(cell.entries[OURS].seconds is None for cell in cells))


COMMANDS = {"bandwidth": bandwidth, "quick": quick, "table": full_table}


def copy_bandwidth(args: argparse.Namespace) -> float:
    size = SMALL_COPY_BYTES if args.small else measure.COPY_BYTES
    return measure.copy_bandwidth(args.device, size, args.budget)


def progress(name: str, cell: Cell) -> str:
    entry, case = cell.entries[name], cell.case
    wall, replay = map(report.milliseconds, (entry.seconds, entry.replay_seconds))
    place = f"{name}, {report.title(case)}, {cell.graph} {case.heads}×{case.dim}"
    return f"{place}: wall {wall} ms, replay {replay} ms" + (f"; {entry.note}" if entry.note else "")


def to_json(cell: Cell) -> dict[str, Any]:
    return cell.to_json() | {"backend": selection.select(cell.case.device, cell.case.pairs is not None)}


def save(path: Path, record: dict[str, Any]) -> None:
    replace_text(path, json.dumps(record, indent=1))


def replace_text(path: Path, text: str) -> None:
    """In one step, so that a run that is killed leaves a whole file."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(path)


def main(words: list[str] | None = None) -> int:
    args = parse(words)
    with use_backend(args.backend) if args.backend else contextlib.nullcontext():
        try:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.unlink(missing_ok=True)  # An earlier run's figures must not pass for this one's.
            Case(device=args.device)
            if args.command != "bandwidth" and selection.select(args.device) == "reference":
                raise RuntimeError(f"fastgat would run no fused backend on {args.device} tensors")
            describe(args.device)
        except (OSError, RuntimeError, ValueError) as error:
            print(f"gpu.py: {error}", file=sys.stderr)
            return 2
        with capturable_stream(args.device):
            return COMMANDS[args.command](args)


if __name__ == "__main__":
    sys.exit(main())
