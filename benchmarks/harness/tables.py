"""Many cells as Markdown tables: one for each kind of case, with a row for each graph and shape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

from fastgat.bench import report
from fastgat.bench.case import Case
from fastgat.bench.cell import Cell
from fastgat.bench.contenders import CONTENDERS, OURS

Ratio = Callable[[Cell], float | None]

_QUANTITIES = {
    "seconds": ("Time (ms)", report.milliseconds),
    "peak_bytes": ("Peak memory (MB)", report.megabytes),
}


def markdown(cells: Iterable[Cell]) -> str:
    blocks = []
    for kind, group in by_kind(cells).items():
        blocks.append(f"## {report.title(kind)}")
        for field, (caption, _) in _QUANTITIES.items():
            if any(getattr(entry, field) is not None for cell in group for entry in cell.entries.values()):
                blocks += [f"{caption}:", _table(group, field)]
        if notes := list_notes(group):
            blocks.append(notes)
    return "\n\n".join(blocks)


def summary(cells: Iterable[Cell]) -> list[dict[str, Any]]:
    """The geometric mean and the range of every ratio in the tables."""
    return [
        {
            "title": report.title(kind),
            "quantity": field,
            "ratio": label,
            "cells": len(values),
            "geometric_mean": geometric_mean(values),
            "min": min(values),
            "max": max(values),
        }
        for kind, group in by_kind(cells).items()
        for field in _QUANTITIES
        for label, ratio in _ratios(group, field).items()
        if (values := _values(group, ratio))
    ]


def by_kind(cells: Iterable[Cell]) -> dict[Case, list[Cell]]:
    groups: dict[Case, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(replace(cell.case, path=None, pairs=None, heads=1, dim=1), []).append(cell)
    return groups


def contender_names(cells: Sequence[Cell]) -> list[str]:
    return [name for name in CONTENDERS if any(name in cell.entries for cell in cells)]


def _ratios(cells: Sequence[Cell], field: str) -> dict[str, Ratio]:
    """The ratios to show. Each is turned so that the one expected to cost more is on top."""

    def theirs_over_ours(name: str | None, cell: Cell) -> float | None:
        return cell.ratio(name or cell.best_peer, field)

    def ours_over_theirs(name: str, cell: Cell) -> float | None:
        return 1 / ratio if (ratio := cell.ratio(name, field)) else None

    ratios: dict[str, Ratio] = {}
    for name in contender_names(cells):
        role = CONTENDERS[name].role
        if role == "peer":
            ratios[f"best peer / {OURS}"] = partial(theirs_over_ours, None)
        elif role == "plain":
            ratios[f"{name} / {OURS}"] = partial(theirs_over_ours, name)
        elif role == "yardstick":
            ratios[f"{OURS} / {name}"] = partial(ours_over_theirs, name)
    return ratios


def _values(cells: Sequence[Cell], ratio: Ratio) -> list[float]:
    return [value for cell in cells if (value := ratio(cell)) is not None]


def _table(cells: Sequence[Cell], field: str) -> str:
    names, ratios, show = contender_names(cells), _ratios(cells, field), _QUANTITIES[field][1]
    peer = ["best peer"] if any(cell.best_peer for cell in cells) else []
    rows = [["graph", "H×D", *names, *peer, *ratios]]
    for cell in cells:
        rows.append(
            [
                cell.graph.replace("|", r"\|"),
                f"{cell.case.heads}×{cell.case.dim}",
                *(
                    show(getattr(cell.entries[name], field) if name in cell.entries else None)
                    for name in names
                ),
                *(cell.best_peer or report.MISSING for _ in peer),
                *(report.times(ratio(cell)) for ratio in ratios.values()),
            ]
        )
    if ratios and len(cells) > 1:
        means = [mean_ratio(_values(cells, ratio), len(cells)) for ratio in ratios.values()]
        rows.append(["geometric mean", *[""] * (len(rows[0]) - len(means) - 1), *means])
    return layout(rows)


def layout(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table whose first row is its head."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])], *rows[1:]]
    return "\n".join(
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |" for row in rows
    )


def mean_ratio(values: Sequence[float], cells: int) -> str:
    if not values:
        return report.MISSING
    return report.times(geometric_mean(values)) + (
        f" ({len(values)} of {cells})" if len(values) < cells else ""
    )


def list_notes(cells: Sequence[Cell]) -> str:
    places: dict[tuple[str, str], list[str]] = {}
    for cell in cells:
        for name, entry in cell.entries.items():
            if entry.note:
                places.setdefault((name, entry.note), []).append(
                    f"{cell.graph} {cell.case.heads}×{cell.case.dim}"
                )
    return "\n".join(
        f"- {name} ({'every cell' if len(where) == len(cells) else ', '.join(where)}): {note}"
        for (name, note), where in places.items()
    )
