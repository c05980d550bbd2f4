import pytest

from benchmarks.harness import tables
from fastgat.bench.case import Case
from fastgat.bench.cell import Cell, Entry


def cell(graph, workload="forward", **seconds):
    entries = {name: Entry(time, note=None if time else "skipped: too big") for name, time in seconds.items()}
    return Cell(Case(path=graph, workload=workload), graph, 1, 1, entries)


CELLS = [
    cell("a", fastgat=0.001, floor=0.0005, pyg=0.002, dgl=0.005),
    cell("b", fastgat=0.001, floor=0.001, pyg=0.1, dgl=0.008),
    cell("c|d", fastgat=0.001, floor=0.002, pyg=None, dgl=None),
]


def test_the_table_has_every_cell_its_best_peer_and_means_that_admit_their_gaps():
    lines = tables.markdown(CELLS).splitlines()
    rows = [[field.strip() for field in line[1:-1].split(" | ")] for line in lines if line.startswith("|")]
    assert rows[:1] + rows[2:] == [
        [
            "graph",
            "H×D",
            "fastgat",
            "floor",
            "pyg",
            "dgl",
            "best peer",
            "fastgat / floor",
            "best peer / fastgat",
        ],
        ["a", "8×8", "1.00", "0.500", "2.00", "5.00", "pyg", "2.00×", "2.00×"],
        ["b", "8×8", "1.00", "1.00", "100", "8.00", "dgl", "1.00×", "8.00×"],
        [r"c\|d", "8×8", "1.00", "2.00", "-", "-", "-", "0.500×", "-"],
        ["geometric mean", "", "", "", "", "", "", "1.00×", "4.00× (2 of 3)"],
    ]
    assert "- dgl (c|d 8×8): skipped: too big" in lines


def test_workloads_are_averaged_apart():
    summary = tables.summary([*CELLS, cell("a", "layer", fastgat=1.0, pyg=3.0)])
    means = [row["geometric_mean"] for row in summary if row["ratio"] == "best peer / fastgat"]
    assert means == pytest.approx([4, 3])
