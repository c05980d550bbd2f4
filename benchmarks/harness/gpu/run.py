"""The order of a run, and each contender's share of its time."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.harness.gpu import isolated
from benchmarks.harness.gpu.measure import measure_entry
from fastgat.bench.case import Case
from fastgat.bench.cell import Cell, Entry
from fastgat.bench.contenders import CONTENDERS, OURS


class Turn(NamedTuple):
    """A peer's weight in the sharing of the time, and the workload that it starts with."""

    weight: float
    first: str | None = None


# What a peer leaves of its share goes to those after it, so the ones that compile for each cell come last.
TURNS = {
    "pyg": Turn(3),
    "cudnn": Turn(3),
    "plain": Turn(1),
    "flex": Turn(3, first="dense"),
    "pyg-compiled": Turn(8),
}
# fastgat starts no further cell after this part of the time.
OUR_SHARE = 0.4


def our_cells(cases: Sequence[Case], budget: float, deadline: float) -> Iterator[Cell]:
    """fastgat's cells, measured in this process: the first, and those that start before `deadline`."""
    for case in cases:
        entry = measure_entry(case, OURS, budget)
        yield Cell(case, case.graph_name, case.num_nodes, case.num_edges, {OURS: entry})
        if time.monotonic() > deadline:
            return


def add_peers(
    cells: Sequence[Cell], turns: Mapping[str, Turn], budget: float, deadline: float, trace_only: bool = False
) -> Iterator[tuple[str, Cell]]:
    """Give the cells the peers' entries, one peer at a time, and yield the name and cell of each new one."""
    waiting = {name: own for name, turn in turns.items() if (own := _admitted(name, turn, cells))}
    for name, own in list(waiting.items()):
        share = turns[name].weight / sum(turns[other].weight for other in waiting)
        del waiting[name]
        job = isolated.Job(CONTENDERS[name], [cell.case for cell in own], budget, trace_only)
        for entry, cell in zip(
            isolated.entries(job, share * (deadline - time.monotonic())), own, strict=True
        ):
            cell.entries[name] = entry
            yield name, cell


def _admitted(name: str, turn: Turn, cells: Sequence[Cell]) -> list[Cell]:
    """The cells that the peer will try, in its order. Those that it refuses get its reason."""
    contender, admitted = CONTENDERS[name], []
    for cell in cells:
        if cell.entries[OURS].seconds and cell.case.workload in contender.workloads:
            if reason := contender.refusal(cell.case):
                cell.entries[name] = Entry(note=f"skipped: {reason}")
            else:
                admitted.append(cell)
    return sorted(admitted, key=lambda cell: cell.case.workload != turn.first)
