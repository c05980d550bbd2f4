"""`fastgat bench --workload formulas`."""

import argparse
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from fastgat.bench import formula_cells, report
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.formula_cells import NAMES, PEERS, FormulaCell
from fastgat.bench.formulas import FORMULAS
from fastgat.bench.machine import describe
from fastgat.cli import arguments
from fastgat.cli.output import print_json, print_table

WORKLOAD = "formulas"
TITLE = "published attentions through propagate, forward and backward"
OPTIONS = ("formulas", "against", "all_pairs", "first_graph")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, text: str, **options: Any) -> None:
        parser.add_argument(name, default=argparse.SUPPRESS, help=f"{WORKLOAD}: {text}", **options)

    add(
        "--formulas",
        f"any of {', '.join(NAMES)} (default: the first six)",
        nargs="+",
        choices=NAMES,
        metavar="NAME",
    )
    add(
        "--against",
        f"any of {', '.join(PEERS)}, or nothing (default: eager dgl)",
        nargs="*",
        choices=PEERS,
        metavar="NAME",
    )
    add("--all-pairs", "all pairs of N nodes, in place of a graph", type=arguments.positive_int, metavar="N")
    add("--first-graph", "only the first graph of a dataset, such as one molecule", action="store_true")


def run(args: argparse.Namespace) -> None:
    fixed = {"heads": None, "dim": None, "dtype": "float32", "dropout": None, "score": "gat", "peers": None}
    for name, default in (fixed | {"edge_terms": False, "profile": False}).items():
        if getattr(args, name) != default:
            raise ValueError(f"--{name.replace('_', '-')} is no option of the workload {WORKLOAD!r}")
    if any(name in args for name in ("batch", "nodes", "density")):
        raise ValueError(f"the workload {WORKLOAD!r} draws no masks: for all pairs, give --all-pairs")
    nodes, rows = getattr(args, "all_pairs", None), []
    for name in getattr(args, "formulas", FORMULAS):
        if nodes and (args.data or name in formula_cells.FORCES):
            raise ValueError("--all-pairs takes no graph file, and no force loss")
        cell = FormulaCell(name, args.data, nodes, "first_graph" in args, str(args.device))
        peers = cell.peers(getattr(args, "against", ("eager", "dgl")))
        try:
            # With no budget, memory is measured alone.
            seconds = formula_cells.seconds(cell, peers, args.budget) if args.budget or args.no_memory else {}
            peaks = {
                own: formula_cells.peak(cell, own) for own in ["fastgat", *peers[:1]] if not args.no_memory
            }
        except Skipped as reason:
            raise ValueError(f"{name} cannot run: {reason}") from None
        rows.append({"formula": name, "seconds": seconds, "peak_bytes": peaks})
    machine, graph = describe(str(args.device)), Path(args.data or "synthetic").stem
    graph = f"all pairs of {nodes:,} nodes" if nodes else graph
    if args.json:
        return print_json({"machine": machine, "graph": graph, "cells": rows})
    print(f"{TITLE}: {graph}", *report.machine_lines(machine), "", sep="\n")
    _print(rows)


def _print(rows: list[dict[str, Any]]) -> None:
    """Each peer's time, and the first one's memory, as a multiple of fastgat's."""
    ratios = []
    for row in rows:
        own = {name: time / row["seconds"]["fastgat"] for name, time in list(row["seconds"].items())[1:]}
        peaks = list(row["peak_bytes"].values())
        own |= {"best peer": min(own.values())} if len(own) > 1 else {}
        ratios.append(own | ({"memory": peaks[1] / max(peaks[0], 1)} if len(peaks) > 1 else {}))
    columns = list(dict.fromkeys(name for own in ratios for name in own))
    table = [
        (
            row["formula"],
            report.milliseconds(row["seconds"].get("fastgat")),
            report.megabytes(row["peak_bytes"].get("fastgat")),
            *[report.times(own.get(name)) for name in columns],
        )
        for row, own in zip(rows, ratios, strict=True)
    ]
    means = [geometric_mean(max(own[name], 1e-9) for own in ratios if name in own) for name in columns]
    print_table(
        ("", "time (ms)", "peak (MB)", *columns),
        [*table, ("geometric mean", "", "", *map(report.times, means))],
    )
