"""`fastgat bench --workload small`: the small models, as one table with a mean for each size of graph."""

import argparse
import itertools
import statistics

from fastgat.bench import report, small
from fastgat.bench.case import Case
from fastgat.bench.machine import describe
from fastgat.cli.output import print_json, print_table, progress

WORKLOAD = "small"
TITLE = "two layers with a ReLU, stock against accelerated, on a molecule, a protein, a batch and the graph"
OPTIONS = ("molecules", "sizes", "layers", "modes", "own_layers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the small models", argument_default=argparse.SUPPRESS).add_argument
    add("--molecules", metavar="FILE", help="a collection of graphs (default: generated molecules)")
    for name, choices in (("sizes", small.SIZES), ("layers", small.LAYERS), ("modes", small.MODES)):
        add(
            f"--{name}",
            nargs="+",
            choices=choices,
            metavar="NAME",
            help=f"of {', '.join(choices)} (default: all)",
        )
    add("--own-layers", action="store_true", help="time PyG's drop-ins against the layers of fastgat.nn")


def run(args: argparse.Namespace, case: Case) -> None:
    """`case` names the graph. Without --heads or --dim, both of the usual shapes are timed."""
    shapes = [(args.heads or 4, args.dim or 16)] if args.heads or args.dim else small.SHAPES
    own, graph = "own_layers" in args, case.data
    molecules = Case(path=args.molecules).data if "molecules" in args else None
    pools = {size: small.samples(size, graph, molecules) for size in getattr(args, "sizes", small.SIZES)}
    models = list(itertools.product(pools, getattr(args, "layers", small.LAYERS), shapes))
    modes = getattr(args, "modes", small.MODES)
    cells = [
        cell
        for size, layer, shape in progress(models, "models")
        for cell in small.measure(size, pools[size], layer, shape, modes, args.budget / len(small.MODES), own)
    ]
    machine = describe("cpu")
    if args.json:
        print_json({"machine": machine, "graph": graph.name, "cells": [cell._asdict() for cell in cells]})
        return
    names = {"graph": graph.name}
    print("drop-ins against fastgat.nn" if own else TITLE, *report.machine_lines(machine), "", sep="\n")
    baseline, ours = ("drop-in", "fastgat.nn") if own else ("stock", "accelerated")
    rows = [
        (
            *(names.get(cell.size, cell.size), cell.layer, f"{cell.heads}×{cell.dim}", cell.mode),
            *(report.milliseconds(cell.baseline), report.milliseconds(cell.ours), report.times(cell.ratio)),
        )
        for cell in cells
    ]
    print_table(("graph", "layer", "H×D", "mode", f"{baseline} (ms)", f"{ours} (ms)", "ratio"), rows)
    ratios = {size: [cell.ratio for cell in cells if cell.size == size and cell.ratio] for size in pools}
    means = [
        (names.get(size, size), report.times(statistics.geometric_mean(found)), report.times(min(found)))
        for size, found in ratios.items()
        if found
    ]
    print()
    print_table(("graph", "geometric mean", "least"), means)
    if notes := dict.fromkeys(f"{cell.layer}: {cell.note}" for cell in cells if cell.note):
        print("", *notes, sep="\n")
