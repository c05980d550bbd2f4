"""What `fastgat train` says about its data and its results, as JSON and as text."""

import statistics
import textwrap
from collections import defaultdict
from dataclasses import fields
from typing import Any

import torch

from fastgat.cli.fit import Result
from fastgat.cli.output import print_table
from fastgat.cli.targets import spelt
from fastgat.cli.task import Task
from fastgat.data import GraphData

Report = dict[str, Any]
# Each score's title and format.
_SCORES = {
    "accuracy": ("accuracy", ".1%"),
    "macro_f1": ("macro F1", ".1%"),
    "auc": ("ROC AUC", ".1%"),
    "rmse": ("RMSE", ",.6g"),
    "mae": ("MAE", ",.6g"),
    "r2": ("R2", ".3f"),
}
_NAMES_SHOWN = 40


def describe_task(data: GraphData, task: Task) -> Report:
    sizes = {"train": len(task.train), "val": len(task.val), "test": len(task.test)}
    weights = task.class_weights or ()
    rare = [name for name, weight in zip(task.class_names, weights, strict=False) if weight > min(weights)]
    return {
        "data": data.name,
        "task": "classification" if task.class_names else "regression",
        "nodes": task.graph.num_dst,
        "edges": task.graph.num_edges,
        "features": task.x.shape[1],
        "classes": task.num_classes or None,
        "rare_classes": rare,
        "normalized": task.normalized,
        "columns": [{"name": name, "treatment": done} for name, done in _treatments(data, task)],
        "unlabelled": task.unlabelled,
        "split": {"random": task.random_split, **sizes},
        "baseline": task.objective.baseline(task.y[torch.cat([task.train, task.val])], task.y[task.test]),
    }


def _treatments(data: GraphData, task: Task) -> list[tuple[str, str]]:
    names = data.feature_names or ()
    if task.scaling:
        names, done = (
            names or tuple(f"x[{at}]" for at in range(task.scaling.width)),
            task.scaling.treatments(),
        )
    else:
        done = ["row-normalised" if task.normalized else "unscaled"] * len(names)
    left_out = [(name, f"left out ({reason})") for name, reason in (data.left_out or {}).items()]
    return [*zip(names, done, strict=True), *left_out]


def describe_results(results: list[dict[str, Any]]) -> Report:
    """Each field of `Result` as a list over the runs, with None where an older checkpoint lacks it."""
    report: Report = {field.name: [result.get(field.name) for result in results] for field in fields(Result)}
    for name in (f"test_{score}" for score in _SCORES):
        scores = [] if None in report[name] else report[name]
        report[f"{name}_mean"] = statistics.fmean(scores) if scores else None
        report[f"{name}_std"] = statistics.stdev(scores) if len(scores) > 1 else None
    return report


def print_task(report: Report, seed: int) -> None:
    scaling = " (row-normalised)" if report["normalized"] else "" if report["columns"] else " (unscaled)"
    target = f"{report['classes']} classes" if report["classes"] else "a quantity to predict"
    lines = [
        f"Data: {report['data']}, {report['nodes']:,} nodes, {report['edges']:,} edges, "
        f"{report['features']:,} features{scaling}, {target}"
    ]
    groups = defaultdict(list)
    for column in report["columns"]:
        groups[column["treatment"]].append(column["name"])
    lines += [f"  {treatment}: {_some(names)}" for treatment, names in groups.items()]
    if unlabelled := report["unlabelled"]:
        lines.append(f"Nodes unlabelled: {sum(unlabelled.values()):,} ({spelt(unlabelled)})")
    if report["rare_classes"]:
        lines.append(f"Rare classes, each weighted like the largest: {_some(report['rare_classes'])}")
    split, ranks = report["split"], f", in {report['ranks']} processes" if report["ranks"] > 1 else ""
    origin = f"random with seed {seed}, as the data has no masks" if split["random"] else "from the data"
    lines += [
        f"Split: {split['train']:,} train, {split['val']:,} validation, {split['test']:,} test ({origin})",
        f"Backend: {report['backend']}, on device {report['device']}{ranks}",
    ]
    print(*(textwrap.fill(line, 120, subsequent_indent="    ") for line in lines), "", sep="\n", flush=True)


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def print_results(report: Report) -> None:
    scores = [name for name in _SCORES if report[f"test_{name}_mean"] is not None]
    main = scores[0]
    columns = {"validation": ("val", main), "test": ("test", main)}
    columns |= {f"test {_SCORES[name][0]}": ("test", name) for name in scores[1:]}
    cells = {"seed": report["seeds"], "epochs": report["epochs"], "best epoch": report["best_epoch"]}
    for title, (part, name) in columns.items():
        cells[title] = [format(score, _SCORES[name][1]) for score in report[f"{part}_{name}"]]
    cells["seconds"] = [f"{seconds:.1f}" for seconds in report["seconds"]]
    print_table(list(cells), zip(*cells.values(), strict=True))
    print()
    trivial = "the largest class" if report["classes"] else "the mean"
    for name in scores:
        (title, form), std, baseline = _SCORES[name], report[f"test_{name}_std"], report["baseline"].get(name)
        line = f"Test {title} on {report['data']}: {report[f'test_{name}_mean']:{form}}"
        if std is not None:
            line += f" +/- {format(std, form).rstrip('%')} over {len(report['seeds'])} runs"
        print(line if baseline is None else f"{line} (baseline, {trivial}: {baseline:{form}})")
