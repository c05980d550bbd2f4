"""Fused graph attention for PyTorch: inspect, check, train, apply and time it.

examples:
  fastgat info                      what is installed, and which backend runs
  fastgat check                     every backend against the float64 reference
  fastgat train                     node classification on a synthetic graph
  fastgat train cora.npz --runs 10  the GAT paper's experiment
  fastgat predict model.pt cora.npz --out labels.csv
  fastgat bench cora.npz            time and memory beside other implementations

`fastgat COMMAND --help` lists a command's options.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from fastgat import __version__, _startup
from fastgat.cli import bench, check, info, predict, train

# A command is a module with `add_arguments(parser)` and `run(args) -> int`. Its docstring is its help: a
# summary, then optionally more text and an "examples:" section.
_COMMANDS = {"info": info, "check": check, "train": train, "predict": predict, "bench": bench}

_EXIT_MISTAKE = 2
# As a shell reports death by SIGPIPE.
_EXIT_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = _build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        _startup.finish()
        status = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(f"fastgat {args.command}: interrupted", file=sys.stderr)
        return _startup.EXIT_INTERRUPTED
    except BrokenPipeError:
        _flush_or_drop_stdout()
        return _EXIT_PIPE_CLOSED
    except Exception as error:
        if not _is_users_to_fix(error):
            raise
        _flush_or_drop_stdout()
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"fastgat {args.command}: error: {message}", file=sys.stderr)
        return _EXIT_MISTAKE


def _flush_or_drop_stdout() -> None:
    """Python flushes stdout once more at exit, which must not fail again on a closed pipe or a full disk."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _is_users_to_fix(error: Exception) -> bool:
    """Bad files, bad values and sizes beyond memory. Anything else is a bug, and keeps its traceback."""
    # PyTorch's CPU allocator raises a plain RuntimeError.
    too_large = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
    return too_large or isinstance(error, OSError | ValueError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_EXIT_MISTAKE, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastgat")
    _describe(parser, __doc__)
    parser.add_argument("--version", action="version", version=f"fastgat {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=(module.__doc__ or "").partition("\n")[0])
        _describe(command, module.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON object instead of text")
        module.add_arguments(command)
    return parser


def _describe(parser: argparse.ArgumentParser, docstring: str | None) -> None:
    description, heading, examples = (docstring or "").partition("examples:")
    parser.description, parser.epilog = description, heading + examples
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
