"""Show versions, backends and the CPU instruction set.

For each backend that cannot run here, it says why. Each that runs on a GPU checks GAT's kernels there against
the reference, for which Triton takes some seconds to compile.

examples:
  fastgat info
  fastgat info --json    to attach to a bug report
"""

import argparse
import platform
from importlib import metadata
from typing import Any

import torch

from fastgat import Graph, __version__, backends, gat_attention
from fastgat._runtime import shares_openmp
from fastgat.backends import cpu, selection, self_check
from fastgat.cli.arguments import available_devices, backend_for
from fastgat.cli.output import print_json, print_table

_OTHER_PACKAGES = ("numpy", "scipy", "triton", "torch_geometric", "dgl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no options of its own."""


def run(args: argparse.Namespace) -> int:
    report = _gather()
    if args.json:
        print_json(report)
    else:
        _print_text(report)
    return 0


def _gather() -> dict[str, Any]:
    devices = [_describe(device) for device in available_devices()]  # first, as a check may fail
    status = backends.backend_status()
    has_cpu = status["cpu"] is None
    return {
        "versions": {
            "fastgat": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: _installed_version(name) for name in _OTHER_PACKAGES},
        },
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "shares_openmp": shares_openmp,
        "instruction_set": cpu.instruction_set() if has_cpu else None,
        "instruction_sets": cpu.instruction_sets() if has_cpu else [],
        "backends": {name: {"available": why is None, "reason": why} for name, why in status.items()},
        "devices": devices,
        "selection_rule": backends.SELECTION_RULE,
    }


def _describe(device: torch.device) -> dict[str, str | None]:
    names = backends.available_backends(device) if device.type in self_check.DEVICES else []
    outcomes = [f"{name} {_outcome(name, device)}" for name in names if name not in self_check.UNCHECKED]
    try:
        backend = backend_for(device)
    except ValueError as error:  # A bad setting is what this command is run to find.
        backend = f"none: {error}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "device": str(device),
        "name": name,
        "backend": backend,
        "self_check": ", ".join(outcomes) or None,
    }


def _outcome(backend: str, device: torch.device) -> str:
    """Of the self-check that a first call of GAT sets off."""
    value = torch.zeros((1, 8, 8), device=device, requires_grad=True)
    try:
        with backends.use_backend(backend):
            graph = Graph.from_edge_index(torch.zeros((2, 1), dtype=torch.long, device=device), 1)
            gat_attention(value, value[..., 0], value[..., 0], graph)
    except RuntimeError as error:
        return "failed" if (backend, device) in selection.failures else f"could not be checked ({error})"
    return "passed"


def _installed_version(name: str) -> str | None:
    """Read from the package's metadata, since importing an optional package is slow and can fail."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _print_text(report: dict[str, Any]) -> None:
    print_table(
        ["package", "version"],
        [(name, version or "not installed") for name, version in report["versions"].items()],
    )
    print()
    print_table(
        ["backend", "status"],
        [
            (name, "available" if backend["available"] else f"missing: {backend['reason']}")
            for name, backend in report["backends"].items()
        ],
    )
    print()
    columns = ["device", "name", "backend", *["self_check"] * any(d["self_check"] for d in report["devices"])]
    print_table(columns, [[device[column] or "" for column in columns] for device in report["devices"]])
    print(f"\n{report['selection_rule']}\n")
    print(f"Platform: {report['platform']}")
    print(f"Threads: {report['threads']}")
    if report["instruction_set"]:
        own = "none found in torch, so the kernels start their own threads"
        print("OpenMP:", "shared with torch" if report["shares_openmp"] else own)
        print(
            f"Instruction set: {report['instruction_set']} (usable: {', '.join(report['instruction_sets'])})"
        )
