"""A GPU run as Markdown and JSON: fastgat's times, and each peer's as a multiple of them."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from benchmarks.harness import tables
from fastgat.bench import report
from fastgat.bench.cell import Cell
from fastgat.bench.contenders import OURS
from fastgat.bench.contenders.floor import bytes_moved

_CLOCKS = {"seconds": "wall", "replay_seconds": "replay"}
_LEGEND = (
    "Wall time includes the host's work. Replay time is that of the step as a CUDA graph. "
    "A peer's columns give its time over fastgat's. "
    "The share of bandwidth is the time in which a copy moves the bytes that must move, over fastgat's."
)


def device_seconds(cell: Cell) -> float | None:
    """fastgat's replay time, or its wall time where there is none."""
    return cell.entries[OURS].replay_seconds or cell.entries[OURS].seconds


def bandwidth_share(cell: Cell, bandwidth: float) -> float | None:
    """Only for the sparse operator: the others have matrix products, which traffic does not bound."""
    seconds = device_seconds(cell)
    return (
        bytes_moved(cell.case) / bandwidth / seconds if seconds and cell.case.workload == "operator" else None
    )


def summary(cells: Sequence[Cell]) -> list[dict[str, Any]]:
    """For each kind of case, peer and clock, the geometric mean of the peer's time over fastgat's."""
    return [
        {
            "title": report.title(kind),
            "peer": name,
            "clock": _CLOCKS[field],
            "geometric_mean": geometric_mean(ratios),
            "cells": len(ratios),
            "of": len(group),
        }
        for kind, group in tables.by_kind(cells).items()
        for (name, field), ratios in _columns(group).items()
    ]


def markdown(cells: Sequence[Cell], machine: Mapping[str, Any], bandwidth: float) -> str:
    head = [*report.machine_lines(machine), f"Copy bandwidth: {bandwidth / 1e9:,.0f} GB/s"]
    blocks = ["\n".join(f"- {line}" for line in head), _LEGEND]
    for kind, group in tables.by_kind(cells).items():
        blocks += [f"### {report.title(kind)}", _table(group, bandwidth), tables.list_notes(group)]
    return "\n\n".join(filter(None, blocks))


def _columns(cells: Sequence[Cell]) -> dict[tuple[str, str], list[float]]:
    """The ratios of each peer and clock that has any."""
    return {
        (name, field): ratios
        for name in tables.contender_names(cells)
        for field in _CLOCKS
        if name != OURS and (ratios := [ratio for cell in cells if (ratio := cell.ratio(name, field))])
    }


def _table(cells: Sequence[Cell], bandwidth: float) -> str:
    columns = _columns(cells)
    own = ["graph", "H×D", *(f"{clock} (ms)" for clock in _CLOCKS.values()), "of bandwidth"]
    rows = [[*own, *(f"{name}, {_CLOCKS[field]}" for name, field in columns)]]
    for cell in cells:
        share = bandwidth_share(cell, bandwidth)
        rows.append(
            [
                cell.graph.replace("|", r"\|"),
                f"{cell.case.heads}×{cell.case.dim}",
                *(report.milliseconds(getattr(cell.entries[OURS], field)) for field in _CLOCKS),
                report.MISSING if share is None else f"{share:.1%}",
                *(report.times(cell.ratio(*column)) for column in columns),
            ]
        )
    if columns and len(cells) > 1:
        means = [tables.mean_ratio(ratios, len(cells)) for ratios in columns.values()]
        rows.append(["geometric mean", *[""] * (len(own) - 1), *means])
    return tables.layout(rows)
