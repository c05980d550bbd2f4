"""Draw time and peak memory against the number of nodes, from the `scaling` cells of the suite's JSON.

example:
  python benchmarks/suite.py scaling --memory --output results/scaling.json
  python benchmarks/plot.py results/scaling.json docs/scaling.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

LINES = {
    "dense-pairwise": ("plain, N×N×2d'", "#7f7f7f"),
    "dense": ("plain, N×N", "#9467bd"),
    "pyg": ("PyG", "#1f77b4"),
    "dgl": ("DGL", "#2ca02c"),
    "fastgat": ("fastgat", "#d62728"),
}
PANELS = (("seconds", 1e3, "time (ms)"), ("peak_bytes", 1e-6, "peak memory above the inputs (MB)"))


def scaling_cells(record: dict[str, Any]) -> list[dict[str, Any]]:
    cells = [
        c for c in record["cells"] if c["graph"].startswith("synthetic-") and c["case"]["workload"] == "layer"
    ]
    return sorted(cells, key=lambda cell: cell["nodes"])


def draw(cells: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (field, unit, label) in zip(figure.subplots(1, 2), PANELS, strict=True):
        for name, (title, colour) in LINES.items():
            entries = [(cell["nodes"], cell["entries"][name]) for cell in cells if name in cell["entries"]]
            points = [(nodes, entry[field] * unit) for nodes, entry in entries if entry[field]]
            if not points:
                continue
            axes.plot(*zip(*points, strict=True), "o-", color=colour, markersize=4, label=title)
            too_large = [
                nodes for nodes, entry in entries if not entry["seconds"] and "memory" in entry["note"]
            ]
            if too_large:  # on the top edge, as there is no value
                edge = axes.get_xaxis_transform()
                axes.plot(too_large[0], 1, "X", color=colour, markersize=9, transform=edge, clip_on=False)
        axes.set(xscale="log", yscale="log", xlabel="nodes", ylabel=label)
        axes.grid(alpha=0.3)
    figure.axes[0].plot([], [], "kX", markersize=8, label="does not fit in memory")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    case = cells[0]["case"]
    figure.suptitle(
        f"One GAT layer of {case['heads']}×{case['dim']}, forward + backward, on {case['device']}"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="a JSON file of benchmarks/suite.py")
    parser.add_argument("picture", type=Path, help="the file to write, such as an .svg or a .png")
    args = parser.parse_args()
    try:
        cells = scaling_cells(json.loads(args.results.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.results} is not a result of benchmarks/suite.py: {error}")
    if not cells:
        parser.error(f"{args.results} has no cell of the preset 'scaling'")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(cells).savefig(args.picture)


if __name__ == "__main__":
    main()
