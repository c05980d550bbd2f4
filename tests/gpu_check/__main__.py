"""Proves, tunes and measures the GPU kernels, on a machine that needs no network.

commands (with none, all three in turn):
  prove    a smoke test with the self-check, first timings, the contract, the runtime tests and memcheck
  tune     times a dozen CUDA builds and some of Triton's tiles, and prints the winners
  report   the winners' contract, training on Cora, whole steps, `propagate`, and the table against the peers

Each command builds what it needs. It starts from the build options in -D or CMAKE_ARGS and the tiles in
--tiles or FASTGAT_TRITON_TILES. If none is given, `report` takes the winners that `tune` left for this GPU
in --out or in --work, and else the defaults. Its table says which. A setting must gain 2% to win. `tune`
prints the winners twice: as a command for `report`, and as the variables to put before `pip install .`.
Keep FASTGAT_TRITON_TILES set at run time.

It needs torch, Triton, pytest, pybind11, setuptools, CMake, ninja and nvcc, and for `report` PyG, and first
names any that is missing. On AMD's GPUs only Triton is checked, and nvcc is not needed. It uses pytest-xdist
and compute-sanitizer if they are there, and leaves the installed modules alone. With FASTGAT_DATA, ten seeds
on cora.npz must average 82%.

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
from tests.gpu_check.run import TILES, Run, Stage
from tests.gpu_check.sweep import Sweep, take_winners

SECONDS = 530


def for_each_backend(run, name, work, is_required=False):
    return [Stage(f"{name} {backend}", partial(work, backend), is_required) for backend in run.backends]


def prove(run):
    """The cheap and the essential first, so that a command which runs out of time still brings them back."""
    first, *others = for_each_backend(run, "contract", checks.contract)
    return [
        Stage("build", builds.build, is_required=True),
        *for_each_backend(run, "smoke", checks.smoke),
        Stage("bandwidth", timings.bandwidth),
        *for_each_backend(run, "baseline", timings.quick),
        first,
        Stage("runtime", checks.runtime),
        *others,
        Stage("memcheck", checks.memcheck),
    ]


def tune(run):
    return Sweep(run).stages()


def report(run):
    """No table is made of a build that is wrong. Triton's tiles were proven already, unless they are new."""
    run.table.unlink(missing_ok=True)
    yield Stage("settings", take_winners, is_required=True)
    yield Stage("build", builds.build, is_required=True)
    yield from for_each_backend(run, "smoke", checks.smoke, is_required=True)
    for backend in run.backends:
        if backend == "cuda" or run.tiles:
            yield Stage(f"contract {backend}", partial(checks.contract, backend), is_required=True)
    yield Stage("train", checks.train)
    yield Stage("whole steps", timings.whole_steps)
    yield Stage("propagate", timings.formulas)
    yield Stage("table", timings.table)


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
    add("--tiles", default=os.environ.get(TILES, ""), help=f"Triton's options, as in {TILES}")
    add("--only-triton", action="store_true", help="leave the CUDA kernels out, as on AMD's GPUs")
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


def stages_of(run):
    yield Stage("machine", machine.inspect, is_required=True)
    yield from COMMANDS[run.name](run)


def main(argv=None):
    args = parse(argv)
    interrupt_on_signals()
    try:
        for name in [args.command] if args.command else COMMANDS:
            deadline = time.monotonic() + args.seconds
            options = builds.default_options() | args.options
            run = Run(
                name, args.out.resolve(), args.work.resolve(), deadline, args.rehearse, options, args.tiles
            )
            run.has_settings, run.has_cuda = bool(args.options or args.tiles), not args.only_triton
            if not run.perform(stages_of(run)):
                return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
