"""Time fastgat and measure its peak memory, beside the plain layers and the installed peers.

All contenders get the same inputs and weights, and must agree before they are timed. Times are
medians. Memory is the peak above the inputs, in a fresh process.

examples:
  fastgat bench                                    one layer on a synthetic citation graph
  fastgat bench --workload citations --profile     a PyG model's whole step, before and after accelerate
  fastgat bench cora.npz --workload small --molecules molbace.npz
  fastgat bench cora.npz --workload train --heads 8 --dropout 0.6 --peers dense
  fastgat bench pubmed.npz --workload operator --heads 8 --dim 32 --peers all
  fastgat bench pubmed.npz --workload operator --score dot --edge-terms
  fastgat bench --workload dense --batch 32 --nodes 207 --density 0.3 --heads 4 --dim 16
  fastgat bench --workload dense --batch 1 --nodes 100000 --density all
"""

import argparse
import sys

from fastgat.bench import report
from fastgat.bench.agreement import Mismatch
from fastgat.bench.case import DTYPES, STEPS, WORKLOADS, Case, Pairs
from fastgat.bench.cell import Cell, measure
from fastgat.bench.contenders import CHOICES, select
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.machine import describe
from fastgat.bench.scores import SCORES
from fastgat.cli import arguments, bench_formulas, bench_small, inputs
from fastgat.cli.output import print_json, print_table, progress

_DEFAULT_PEERS = ("dense", "dense-pairwise", "plain", "pyg", "dgl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs.add_graph_arguments(parser)
    titles = {**report.WORKLOAD_TITLES, **{own.WORKLOAD: own.TITLE for own in (bench_small, bench_formulas)}}
    add(
        "--workload",
        choices=(*WORKLOADS, bench_small.WORKLOAD, bench_formulas.WORKLOAD),
        default="layer",
        help="; ".join(f"{name}: {text}" for name, text in titles.items()) + " (default: layer)",
    )
    of_steps = "or a training step's own"
    add("--heads", type=arguments.positive_int, metavar="H", help=f"heads (default: 1, {of_steps})")
    add("--dim", type=arguments.positive_int, metavar="D", help=f"width of a head (default: 8, {of_steps})")
    for name, kind, meaning in (
        ("batch", arguments.positive_int, "samples"),
        ("nodes", arguments.positive_int, "nodes of a sample"),
        ("density", arguments.density, "share of pairs that are edges, or all for no mask"),
    ):
        text = f"dense workloads: {meaning} (default: {getattr(Pairs, name)})"
        add(f"--{name}", type=kind, default=argparse.SUPPRESS, help=text)
    add("--dtype", choices=DTYPES, default="float32", help="of inputs and weights (default: float32)")
    add("--dropout", type=arguments.dropout_rate, metavar="P", help=f"its rate (default: 0, {of_steps})")
    add("--score", choices=SCORES, default="gat", help="the attention function (default: gat)")
    add(
        "--edge-terms",
        action="store_true",
        help="edge features for a layer or the dot score; edge_bias and edge_weight for other operators",
    )
    add(
        "--peers",
        nargs="+",
        choices=CHOICES,
        metavar="NAME",
        help=f"any of {', '.join(CHOICES)} (default: {' '.join(_DEFAULT_PEERS)})",
    )
    add("--device", type=arguments.device, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add(
        "--budget",
        type=arguments.non_negative_float,
        default=2.0,
        metavar="SECONDS",
        help="time to share among the contenders, each of which runs at least three times (default: 2)",
    )
    add("--no-memory", action="store_true", help="measure time only")
    add("--profile", action="store_true", help="also say where each contender's time on the host goes")
    bench_small.add_arguments(parser)
    bench_formulas.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    try:
        _run(args)
    except Mismatch as error:
        print(f"fastgat bench: error: {error}", file=sys.stderr)
        return 1
    return 0


def _run(args: argparse.Namespace) -> None:
    is_small = args.workload == bench_small.WORKLOAD
    _refuse_foreign_options(args, is_small)
    if args.workload == bench_formulas.WORKLOAD:
        return bench_formulas.run(args)
    sizes = {name: getattr(args, name) for name in ("batch", "nodes", "density") if name in args}
    reading = inputs.given_options(args, inputs.GRAPH_OPTIONS).items()
    heads, dim, dropout = STEPS.get(args.workload, (1, 8, 0.0))
    case = Case(
        path=args.data,
        reading=tuple((name, tuple(v) if isinstance(v, list) else v) for name, v in reading),
        pairs=Pairs(**sizes) if sizes else None,
        workload="layer" if is_small else args.workload,
        heads=args.heads or heads,
        dim=args.dim or dim,
        dtype=args.dtype,
        dropout=dropout if args.dropout is None else args.dropout,
        score=args.score,
        edge_terms=args.edge_terms,
        device=str(args.device),
    )
    if is_small:
        return bench_small.run(args, case)
    others = select(args.peers or _DEFAULT_PEERS, case.workload)
    # One that was asked for by name is listed even without this workload, and its entry says so.
    others += [name for name in args.peers or () if name not in (*others, "all", "none")]
    machine = describe(case.device)
    try:
        cell = measure(
            case,
            others,
            budget=args.budget,
            memory=not args.no_memory,
            profile=args.profile,
            progress=progress,
        )
    except Skipped as reason:
        raise ValueError(f"workload {case.workload!r} cannot run: {reason}") from None
    if args.json:
        print_json({"machine": machine, "synthetic": args.data is None, **cell.to_json()})
    else:
        print(report.title(case))
        print(
            f"{cell.graph}: {cell.nodes:,} nodes, {cell.edges:,} edges with self-loops; "
            f"H×D = {case.heads}×{case.dim}"
        )
        print(*report.machine_lines(machine), "", sep="\n")
        _print_entries(cell)
        _print_profiles(cell)


def _refuse_foreign_options(args: argparse.Namespace, is_small: bool) -> None:
    """The small models fix their own layers, dtypes and peers, and the other workloads lack their options."""
    fixed = {"dtype": "float32", "score": "gat", "device": "cpu", "dropout": "None", "peers": "None"}
    fixed |= {"edge_terms": "False", "profile": "False"}
    if is_small:
        foreign = [name for name, default in fixed.items() if str(getattr(args, name)) != default]
    else:
        foreign = [name for name in bench_small.OPTIONS if name in args]
    if args.workload != bench_formulas.WORKLOAD:
        foreign += [name for name in bench_formulas.OPTIONS if name in args]
    if foreign:
        raise ValueError(f"--{foreign[0].replace('_', '-')} is no option of the workload {args.workload!r}")


def _print_entries(cell: Cell) -> None:
    rows = [
        (
            name,
            report.milliseconds(entry.seconds),
            report.times(cell.ratio(name)),
            report.megabytes(entry.peak_bytes),
            report.times(cell.ratio(name, "peak_bytes")),
            entry.repeats or report.MISSING,
        )
        for name, entry in cell.entries.items()
    ]
    print_table(("", "time (ms)", "vs fastgat", "peak (MB)", "vs fastgat", "runs"), rows)
    notes = [f"{name}: {entry.note}" for name, entry in cell.entries.items() if entry.note]
    notes += report.disturbances(cell.stolen)
    if notes:
        print("", *notes, sep="\n")


def _print_profiles(cell: Cell) -> None:
    profiles = {name: entry.profile for name, entry in cell.entries.items() if entry.profile}
    if profiles:
        parts = dict.fromkeys(part for profile in profiles.values() for part in profile)
        rows = [(part, *(report.milliseconds(p.get(part)) for p in profiles.values())) for part in parts]
        print()
        print_table(("under the profiler (ms)", *profiles), rows)
