"""Run benchmark presets: Markdown tables on stdout, and one JSON file that is rewritten after each cell.

Each option replaces that part of the chosen presets. docs/benchmarking.md gives the method, and
harness/presets.py the cases of each preset. A graph may also be synthetic-NxDEGREE, a generated
power-law graph of N nodes. With `--peers none`, nothing checks fastgat's results.

keys of the JSON file:
  machine    hardware, threads, backend and versions
  complete   whether every planned cell was measured
  cells      each cell's case, graph, nodes, edges, entries, stolen, best_peer, and speedup over that peer.
             An entry is a contender's median seconds, quartiles, repeats, peak_bytes, its relative error in
             the comparison, and a note if it was skipped or failed.
  summary    the geometric mean, minimum and maximum of each ratio in the tables

examples:
  python benchmarks/suite.py --workloads operator
  python benchmarks/suite.py --workloads operator forward --graphs tolokers --peers none
  python benchmarks/suite.py dropout odd large bfloat16 --output results/others.json
  python benchmarks/suite.py pyg molecules molecules-edges dgl
  python benchmarks/suite.py citations-step deep-step molecules-step
"""

import argparse
import itertools
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for benchmarks.harness

from benchmarks.harness import tables
from benchmarks.harness.presets import PRESETS, SYNTHETIC, Preset
from fastgat.bench import report
from fastgat.bench.agreement import Mismatch
from fastgat.bench.case import DROP_INS, DTYPES, WORKLOADS, Case
from fastgat.bench.cell import Cell, measure
from fastgat.bench.contenders import CHOICES, select
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.machine import describe
from fastgat.bench.scores import SCORES
from fastgat.cli import arguments

# Seconds of timing that each contender gets in a cell, unless --budget says otherwise.
_SHARE = 0.3


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[x×]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected heads and width such as 8x32, got {text!r}")
    return int(match[1]), int(match[2])


def _size(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"([1-9]\d*[x×]){3}[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected B, N, H and D such as 32x207x4x16, got {text!r}")
    return tuple(map(int, re.split("[x×]", text)))


def _presets(name: str) -> list[Preset]:
    if name not in (*PRESETS, "all"):
        raise argparse.ArgumentTypeError(f"expected all or one of {', '.join(PRESETS)}, got {name!r}")
    return list(PRESETS.values()) if name == "all" else [PRESETS[name]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "presets",
        nargs="*",
        type=_presets,
        metavar="PRESET",
        help=f"{', '.join(PRESETS)} or all (default: suite)",
    )
    add("--workloads", nargs="+", choices=WORKLOADS)
    add("--graphs", nargs="+", metavar="GRAPH", help=f"names in the data folder, paths, or {SYNTHETIC}")
    add("--shapes", nargs="+", type=_shape, metavar="HxD")
    add("--sizes", nargs="+", type=_size, metavar="BxNxHxD", help="of the dense workloads")
    add("--densities", nargs="+", type=arguments.density, metavar="P", help="of their masks; all for no mask")
    add("--score", nargs="+", choices=SCORES, dest="scores")
    add("--dropout", nargs="+", type=arguments.dropout_rate, dest="dropouts", metavar="P")
    add("--dtype", nargs="+", choices=DTYPES, dest="dtypes")
    add("--edge-terms", action="store_true", default=None, help="edge bias and weight, or edge features")
    add("--drop-in", choices=DROP_INS, help="measure fastgat's drop-in for this library's layer")
    add("--peers", nargs="+", choices=CHOICES, metavar="NAME", help=", ".join(CHOICES))
    add(
        "--memory",
        action="store_true",
        help="also measure peak memory, a process for each contender and cell",
    )
    add("--device", type=arguments.device, default="cpu")
    add("--threads", type=arguments.positive_int, help="default: PyTorch's")
    add(
        "--budget",
        type=arguments.non_negative_float,
        metavar="SECONDS",
        help=f"timing for each cell (default: {_SHARE} for each contender)",
    )
    add(
        "--data", default=os.environ.get("FASTGAT_DATA"), help="folder of .npz graphs (default: FASTGAT_DATA)"
    )
    add("--output", type=Path, help="the JSON file (default: results/suite-DATE-TIME.json)")
    return parser


def _plan(args: argparse.Namespace) -> dict[Case, list[str]]:
    """Each case to measure, with fastgat's rivals in it."""
    changes = {f.name: value for f in fields(Preset) if (value := getattr(args, f.name)) is not None}
    lacks_data = not args.data and not args.graphs
    if lacks_data:
        print("FASTGAT_DATA is not set: using synthetic graphs, and no molecules", file=sys.stderr)
    plan: dict[Case, list[str]] = {}
    for chosen in itertools.chain(*args.presets or [_presets("suite")]):
        preset = replace(chosen, **changes)
        if lacks_data and not preset.graphs[0].startswith(SYNTHETIC):
            preset = replace(
                preset, graphs=() if {"batches", "molecules"} & {*preset.workloads} else (SYNTHETIC,)
            )
        for case in preset.cases(args.data, str(args.device)):
            plan[case] = select([*plan.get(case, []), *preset.peers], case.workload)
    return plan


def _save(path: Path, machine: dict[str, Any], cells: list[Cell], planned: int) -> None:
    record = {
        "machine": machine,
        "complete": len(cells) == planned,
        "cells": [cell.to_json() for cell in cells],
        "summary": tables.summary(cells),
    }
    # Renamed into place, so that a killed run leaves a whole file.
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(record, indent=2), encoding="utf-8")
    partial.replace(path)


def _run(args: argparse.Namespace) -> None:
    if args.threads:
        torch.set_num_threads(args.threads)
    plan, machine = _plan(args), describe(str(args.device))
    output = args.output or Path("results", f"suite-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    cells: list[Cell] = []
    try:
        for case, others in plan.items():
            budget = _SHARE * (1 + len(others)) if args.budget is None else args.budget
            cell = measure(case, others, budget=budget, memory=args.memory)
            cells.append(cell)
            _save(output, machine, cells, len(plan))
            times = ", ".join(f"{name} {report.milliseconds(e.seconds)}" for name, e in cell.entries.items())
            place = f"{case.workload} {cell.graph} {case.heads}×{case.dim}"
            line = f"[{len(cells)}/{len(plan)}] {place}: {times} ms"
            print(line, *report.disturbances(cell.stolen), sep="; ", file=sys.stderr)
    finally:
        if cells:
            print(
                *(f"- {line}" for line in report.machine_lines(machine)), "", tables.markdown(cells), sep="\n"
            )
            print(f"wrote {output}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(_parser().parse_args(argv))
    except (Mismatch, Skipped, OSError, ValueError) as error:
        print(f"suite.py: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, Mismatch) else 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
