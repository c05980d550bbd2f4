"""Measurements as words and table cells."""

from collections.abc import Mapping
from typing import Any

from fastgat.bench.case import (
    BATCH_SIZE,
    DEEP_FEATURES,
    IN_FEATURES,
    LAYER_WORKLOADS,
    MOLECULES_IN_BATCH,
    Case,
)

MISSING = "-"
# Threads wait for each other, so even this share of lost CPU time can double a short call.
_STOLEN_LIMIT = 0.05

WORKLOAD_TITLES = {
    "operator": "operator, forward + backward",
    "forward": "operator, forward alone",
    "projected": "scores and operator from projected features, forward + backward",
    "layer": f"layer from {IN_FEATURES} features, forward + backward",
    "cold": f"layer from {IN_FEATURES} features, forward + backward, a new graph each call",
    "batches": f"layer from {IN_FEATURES} features, forward + backward, on batches of {BATCH_SIZE} graphs",
    "train": "training step of pyGAT's model",
    "dense": "operator, forward + backward, new dense masks or all pairs",
    "dense-layer": f"layer from {IN_FEATURES} features, forward + backward, new dense masks or all pairs",
    "citations": "training step of a PyG model, two layers on dense features",
    "deep": f"training step of a PyG model, three layers from {DEEP_FEATURES} features",
    "molecules": f"training step of a PyG model, three layers on batches of {MOLECULES_IN_BATCH} molecules",
}


def title(case: Case) -> str:
    """Everything about a case but its graph and shape."""
    parts = [f"{case.spec.title} {WORKLOAD_TITLES[case.workload]}", case.dtype]
    if case.dropout:
        parts.append(f"dropout {case.dropout:g}")
    if case.edge_terms:
        are_features = case.workload in LAYER_WORKLOADS or "edge_attr" in case.spec.edge_terms
        parts.append(f"{case.edge_dim} edge features" if are_features else " and ".join(case.spec.edge_terms))
    if case.drop_in:
        parts.append(f"fastgat.compat.{case.drop_in}")
    return ", ".join(parts)


def machine_lines(machine: Mapping[str, Any]) -> list[str]:
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] != 1)}"
    hardware = f"{machine['cpu']} ({machine['instruction_set']}), {threads}"
    return [
        f"{machine['gpu']}, host {hardware}" if machine["gpu"] else hardware,
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        + f"; {machine['backend']} backend on {machine['device']}",
    ]


def disturbances(stolen: float | None) -> list[str]:
    """What makes a cell's times unreliable, if anything."""
    is_disturbed = stolen is not None and stolen > _STOLEN_LIMIT
    return (
        [f"unreliable: this virtual machine's host took {stolen:.0%} of the CPU time"] if is_disturbed else []
    )


def milliseconds(seconds: float | None) -> str:
    return MISSING if seconds is None else _digits(seconds * 1e3)


def megabytes(size: float | None) -> str:
    return MISSING if size is None else f"{size / 1e6:,.1f}"


def times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{_digits(ratio)}×"


def _digits(number: float) -> str:
    """Three significant digits or all before the point, and never an exponent."""
    return f"{number:,.{sum(number < limit for limit in (0.1, 1, 10, 100))}f}"
