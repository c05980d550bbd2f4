"""Train every aggregator and diffusion, and the GAT paper's recipes, and print a table of test scores.

A cell is five runs of `fastgat train`. Where it has several candidate settings, one run of each is made
first, and the best on the validation nodes is taken. Reports and checkpoints go to --out, so the script can
be stopped and started again. Scores are accuracy, or ROC AUC on tolokers.

examples:
  python benchmarks/accuracy.py
  python benchmarks/accuracy.py --graphs cora --cells mean max
  python benchmarks/accuracy.py --graphs citeseer pubmed --cells paper
"""

import argparse
import json
import os
import re
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

try:
    from fastgat.cli import arguments, train
except ModuleNotFoundError:  # A checkout that was built in place.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from fastgat.cli import arguments, train

from fastgat.nn.message_passing import AGGREGATORS

# Shorter schedules than the paper's, the same for all cells of a graph.
_CITATIONS = "--lr 0.01 --epochs 200 --patience 30"
SCHEDULES = {
    "cora": _CITATIONS,
    "citeseer": _CITATIONS,
    "tolokers": "--lr 0.03 --weight-decay 0 --dropout 0 --epochs 100 --patience 30",
}
PAPER = {"cora": "", "citeseer": "", "pubmed": "--out-heads 8 --lr 0.01 --weight-decay 0.001"}
CELLS = (*AGGREGATORS, "gat", "hops", "walk", "paper")


def candidates(graph: str, cell: str) -> list[str]:
    """Options for a cell. "gat", "hops" and "walk" are one model on three graphs."""
    if cell == "paper":
        return [PAPER[graph]] if graph in PAPER else []
    if graph not in SCHEDULES:
        return []
    if cell == "lstm" and graph == "tolokers":  # Unsampled, it would step through the largest hub.
        choices = ["--model mpnn --aggregator lstm --hidden 16 --fanout 5,5 --batch-size 8192"]
    elif cell in AGGREGATORS:
        choices = [f"--model mpnn --aggregator {cell} --hidden {hidden}" for hidden in (16, 32)]
    elif cell == "gat":
        choices = ["--heads 4", "--heads 8"]
    else:
        choices = [f"--heads 4 --diffusion {cell} --hops {hops}" for hops in (2, 3)]
    return [f"{choice} {SCHEDULES[graph]}" for choice in choices]


def trained(path: Path, options: str, runs: int, out: Path) -> dict[str, Any]:
    """Runs that the checkpoint has finished are not made again."""
    name = re.sub(r"[- ]+", "_", f"{path.stem} {options}".strip())
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    saving = ["--checkpoint", str(out / f"{name}.pt"), "--checkpoint-every", "200"]
    args = parser.parse_args([str(path), *options.split(), "--runs", str(runs), *saving])
    args.json = True
    return train.train(args, torch.device("cpu"))


def scores(report: dict[str, Any], part: str) -> list[float]:
    return report[f"{part}_{'auc' if report['classes'] == 2 else 'accuracy'}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, graphs = parser.add_argument, list({**SCHEDULES, **PAPER})
    add("--graphs", nargs="+", choices=graphs, default=graphs)
    add("--cells", nargs="+", choices=CELLS, default=CELLS[:-1], help="default: all but paper")
    add("--runs", type=arguments.positive_int, default=5)
    add("--threads", type=arguments.positive_int, help="default: PyTorch's")
    add("--out", type=Path, default=Path("build/accuracy"), help="default: build/accuracy")
    add("--data", default=os.environ.get("FASTGAT_DATA", "."), help="default: FASTGAT_DATA")
    args = parser.parse_args()
    if args.threads:
        torch.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"| graph | cell | validation, % | test, % | ms per epoch | options |\n{'|---' * 6}|")
    for graph, cell in ((g, c) for g in args.graphs for c in args.cells if candidates(g, c)):
        path = Path(args.data, f"{graph}.npz")
        tried = {text: scores(trained(path, text, 1, args.out), "val")[0] for text in candidates(graph, cell)}
        options = max(tried, key=tried.__getitem__)
        report = trained(path, options, args.runs, args.out)
        (args.out / f"{graph}_{cell}.json").write_text(json.dumps(report | {"candidates": tried}, indent=2))
        val, test = ([100 * score for score in scores(report, part)] for part in ("val", "test"))
        spread = f" ± {statistics.stdev(test):.1f}" if len(test) > 1 else ""
        epoch = 1000 * statistics.median(report["seconds_per_epoch"])
        figures = f"{statistics.fmean(val):.1f} | {statistics.fmean(test):.1f}{spread} | {epoch:.1f}"
        print(f"| {graph} | {cell} | {figures} | `{options or 'defaults'}` |", flush=True)


if __name__ == "__main__":
    main()
