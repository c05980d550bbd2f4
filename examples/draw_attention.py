"""Train a graph attention network briefly, and draw where one node looks.

The picture shows the node among its sources, with arrows as wide as the first layer's mean attention, and
beside it the weights of each head. It needs matplotlib.
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

import fastgat
from fastgat.cli.task import Task, make_task
from fastgat.data import synthetic_citations

MAX_DRAWN = 16  # more sources than this cannot be read
INK, UNLABELLED = "#33415c", "#cccccc"


@dataclass
class Neighbourhood:
    node: int
    sources: list[int]  # the most attended first
    weights: Tensor  # [sources, heads]; each column sums to 1


def train(task: Task, epochs: int, v2: bool) -> tuple[fastgat.nn.GAT, float]:
    """The model, and its accuracy on the test nodes."""
    model = fastgat.nn.GAT(task.x.shape[1], 8, task.num_classes, v2=v2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(task.x, task.graph)[task.train], task.y[task.train]).backward()
        optimizer.step()
    right = model.eval()(task.x, task.graph).argmax(1) == task.y
    return model, float(right[task.test].float().mean())


@torch.no_grad()
def look(model: fastgat.nn.GAT, task: Task, node: int) -> Neighbourhood:
    # With its loops already in place, the graph lists its edges in the order of the returned weights.
    graph = fastgat.Graph.from_edge_index(task.graph.edge_index, len(task.y), self_loops=True)
    _, weights = model.layers[0](task.x, graph, return_attention=True)
    src, dst = graph.edge_index
    src, weights = src[dst == node], weights[dst == node]
    order = weights.mean(1).argsort(descending=True)
    return Neighbourhood(node, src[order].tolist(), weights[order])


def choose_node(task: Task) -> int:
    """The test node whose sources have the most classes, among those with about ten sources."""
    src, dst = task.graph.edge_index
    seen = torch.zeros(len(task.y), task.num_classes + 1)
    seen[dst, task.y[src]] = 1
    merit = seen.sum(1) - 2 * (task.graph.in_degree - 10).abs()
    return int(task.test[merit[task.test].argmax()])


def colour(label: int) -> str | tuple[float, float, float, float]:
    return UNLABELLED if label < 0 else colormaps["Set3"]((0, 3, 4, 5, 6, 2, 11, 7, 9, 10, 1)[label % 11])


def draw_star(axes: Axes, view: Neighbourhood, labels: list[int]) -> None:
    shown = dict(enumerate(view.weights.mean(1).tolist()[:MAX_DRAWN]))
    largest = shown[0]
    for place, weight in shown.items():
        source, angle = view.sources[place], 2 * math.pi * place / len(shown)
        x, y = math.sin(angle), math.cos(angle)
        width = 0.003 + 0.045 * weight / largest
        shape = {"width": width, "head_width": 0.03 + 1.7 * width, "head_length": 0.09}
        axes.arrow(
            0.86 * x, 0.86 * y, -0.6 * x, -0.6 * y, length_includes_head=True, color=INK, lw=0, **shape
        )
        axes.scatter(x, y, s=1150, color=colour(labels[source]), edgecolors=INK)
        axes.text(x, y, "self" if source == view.node else str(source), ha="center", va="center", size=9)
        axes.text(1.33 * x, 1.25 * y, f"{weight:.1%}", ha="center", va="center", size=10, color=INK)
    axes.scatter(0, 0, s=2600, color=colour(labels[view.node]), edgecolors=INK, linewidths=2)
    axes.text(0, 0, str(view.node), ha="center", va="center", size=12, weight="bold")
    axes.set(xlim=(-1.5, 1.5), ylim=(-1.4, 1.4), aspect="equal", title="Mean over the heads")
    axes.set_axis_off()


def draw_heads(axes: Axes, view: Neighbourhood, labels: list[int]) -> None:
    weights, sources = view.weights[:MAX_DRAWN], view.sources[:MAX_DRAWN]
    largest = float(weights.max())
    axes.imshow(weights.numpy(), cmap="Blues", vmin=0, vmax=largest, aspect="auto")
    for row, heads in enumerate(weights.tolist()):
        for head, weight in enumerate(heads):
            ink = "white" if weight > 0.6 * largest else INK
            axes.text(head, row, f"{100 * weight:.1f}", ha="center", va="center", size=9, color=ink)
    axes.set_yticks(range(len(sources)), ["self" if s == view.node else str(s) for s in sources])
    for tick, source in zip(axes.get_yticklabels(), sources, strict=True):
        tick.set_bbox({"facecolor": colour(labels[source]), "edgecolor": "none", "boxstyle": "round"})
    axes.set_xticks(range(weights.shape[1]))
    axes.set(title="Each head, in %", xlabel="head", ylabel="source")
    axes.tick_params(length=0, pad=8)
    axes.spines[:].set_visible(False)


def draw(view: Neighbourhood, labels: list[int], caption: str) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    star, heads = figure.subplots(1, 2, width_ratios=(5, 4))
    draw_star(star, view, labels)
    draw_heads(heads, view, labels)
    count = len(view.sources)
    part = f"the {MAX_DRAWN} largest of {count} weights; " if count > MAX_DRAWN else ""
    figure.suptitle(
        f"Where node {view.node} looks ({part}equal attention would be {1 / count:.1%})\n{caption}"
    )
    classes = sorted({labels[node] for node in (view.node, *view.sources[:MAX_DRAWN])})
    dots = [Line2D([], [], marker="o", ms=11, ls="", color=colour(label), mec=INK) for label in classes]
    names = [f"class {label}" if label >= 0 else "no label" for label in classes]
    figure.legend(dots, names, loc="outside lower center", ncols=8, frameon=False)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", nargs="?", help="a file for load_graph (default: a synthetic graph)")
    parser.add_argument("--node", type=int, help="numbered from 0 (default: a test node with mixed sources)")
    parser.add_argument(
        "--out", type=Path, default="attention.png", help="the picture (default: %(default)s)"
    )
    parser.add_argument("--epochs", type=int, default=100, help="of training (default: %(default)s)")
    parser.add_argument("--v2", action="store_true", help="use GATv2")
    parser.add_argument("--seed", type=int, default=0, help="for weights and dropout (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.epochs < 0:
        parser.error(f"--epochs must be at least 0, got {options.epochs}")

    torch.manual_seed(options.seed)
    try:
        data = (
            fastgat.load_graph(options.dataset, undirected=True) if options.dataset else synthetic_citations()
        )
        # On features scaled to sum to 1 the scores stay tiny, and every source gets nearly the same weight.
        task = make_task(data, normalize=False, seed=options.seed, device=torch.device("cpu"))
        node = choose_node(task) if options.node is None else options.node
        if not 0 <= node < len(task.y):
            raise ValueError(f"--node must be from 0 to {len(task.y) - 1}, got {node}")
        model, accuracy = train(task, options.epochs, options.v2)
        kind = "GATv2" if options.v2 else "GAT"
        caption = (
            f"First layer of a {kind} on {data.name}: {options.epochs} epochs, test accuracy {accuracy:.1%}"
        )
        draw(look(model, task, node), task.y.tolist(), caption).savefig(options.out, dpi=130)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{caption}\nWrote the attention of node {node} to {options.out}")


if __name__ == "__main__":
    main()
