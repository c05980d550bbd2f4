"""Proves, tunes and measures the GPU kernels, on a machine that needs no network.

commands (with none, all three in turn):
  prove    a smoke test, first timings, the contract, the runtime tests and memcheck
  tune     times a dozen CUDA builds and some of Triton's tiles, and prints the winners
  report   the winners' contract, training on Cora, and the table against the peers

Each command builds what it needs. The build options in CMAKE_ARGS and the tiles in
FASTGAT_TRITON_TILES are where it starts. If no option and no tile is given, `report`
takes the winners that `tune` left in --out. A setting must gain 2% to win. The line that
`tune` prints also goes before `pip install .`; keep FASTGAT_TRITON_TILES set at run time.

It needs torch, Triton, pytest, pybind11, setuptools, CMake, ninja and nvcc, and for
`report` PyG, and first names any that is missing. It uses pytest-xdist and
compute-sanitizer if they are there, and leaves the installed modules alone. With
FASTGAT_DATA, ten seeds on cora.npz must average 82%.

After each stage it saves COMMAND.json and COMMAND.log, and `report` adds table.md. At the
deadline, or on Ctrl-C or SIGTERM, it kills all that it started. A missing backend fails,
and so does a test run that skips everything. A rehearsal's timings mean nothing.
"""

import argparse
import os
import sys
import time
from functools import partial
from pathlib import Path

from tests.gpu_check import ROOT, builds, checks, machine, timings
from tests.gpu_check.processes import interrupt_on_signals
from tests.gpu_check.run import TILES, Run, Stage, read_json
from tests.gpu_check.sweep import Sweep

SECONDS = 530


def prove(run):
    """The cheap and the essential first, so that a command which runs out of time still brings them back."""
    return [
        Stage("build", builds.build, is_required=True),
        Stage("smoke cuda", partial(checks.smoke, "cuda")),
        Stage("smoke triton", partial(checks.smoke, "triton")),
        Stage("bandwidth", timings.bandwidth),
        Stage("baseline cuda", partial(timings.quick, "cuda")),
        Stage("baseline triton", partial(timings.quick, "triton")),
        Stage("contract cuda", checks.cuda_contract),
        Stage("runtime", checks.runtime),
        Stage("contract triton", checks.triton_contract),
        Stage("memcheck", checks.memcheck),
    ]


def tune(run):
    return Sweep(run).stages()


def report(run):
    """No table is made of a build that is wrong. Triton's tiles were proven already, unless they are new."""
    (run.out / "table.md").unlink(missing_ok=True)
    triton = checks.triton_contract if run.tiles else partial(checks.smoke, "triton")
    return [
        Stage("build", builds.build, is_required=True),
        Stage("smoke cuda", partial(checks.smoke, "cuda"), is_required=True),
        Stage("contract cuda", checks.cuda_contract, is_required=True),
        Stage("contract triton" if run.tiles else "smoke triton", triton, is_required=True),
        Stage("train", checks.train),
        Stage("table", timings.table),
    ]


COMMANDS = {"prove": prove, "tune": tune, "report": report}


def parse(argv):
    parser = argparse.ArgumentParser(
        "python -m tests.gpu_check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("command", nargs="?", choices=COMMANDS)
    add("--out", type=Path, default=ROOT / "results" / "gpu-check", help="for results and logs")
    add("--work", type=Path, default=ROOT / "build" / "gpu-check", help="for builds, which are reused")
    add("--seconds", type=float, default=SECONDS, help=f"each command's deadline (default: {SECONDS})")
    add("--rehearse", action="store_true", help="on the CPU: emulated kernels, small sizes, two builds")
    add("-D", action="append", default=[], metavar="NAME=VALUE", help="a build option, as for CMake")
    args = parser.parse_args(argv)

    known, args.options = builds.default_options(), {}
    inherited = [word[2:] for word in builds.user_arguments() if word.startswith("-DFASTGAT_CUDA_")]
    for name, _, value in (setting.partition("=") for setting in [*inherited, *args.D]):
        if name not in known or not value.isdecimal():
            parser.error(f"-D{name}={value} must give a whole number to one of {', '.join(known)}")
        args.options[name] = int(value)
    if not args.seconds > 0:
        parser.error(f"--seconds must be positive, got {args.seconds}")
    return args


def start_of(name, args):
    """The build options and the tiles."""
    options, tiles, tuned = args.options, os.environ.get(TILES, ""), args.out / "tune.json"
    if name == "report" and not options and not tiles and tuned.exists():
        saved = read_json(tuned)
        winner = saved["stages"].get("winner", {})
        if winner.get("result") == "passed" and saved["rehearsal"] == args.rehearse:
            print(f"Taking the winners of {tuned}")
            options, tiles = winner["options"], winner["tiles"]
    return builds.default_options() | options, tiles


def stages_of(run):
    yield Stage("machine", machine.inspect, is_required=True)
    yield from COMMANDS[run.name](run)


def main(argv=None):
    args = parse(argv)
    interrupt_on_signals()
    try:
        for name in [args.command] if args.command else COMMANDS:
            deadline = time.monotonic() + args.seconds
            run = Run(
                name, args.out.resolve(), args.work.resolve(), deadline, args.rehearse, *start_of(name, args)
            )
            if not run.perform(stages_of(run)):
                return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
