"""Train a GAT to classify nodes, and report its test accuracy.

The defaults are the GAT paper's recipe for Cora: two layers, 8 heads of 8,
dropout 0.6, Adam, and early stopping on validation loss and accuracy. Data
without masks is split at random, by --seed.

examples:
  fastgat train                           on a synthetic citation graph
  fastgat train cora.npz --runs 10        mean and spread over ten seeds
  fastgat train data/cora                 a folder with cora.content, cora.cites
  fastgat train edges.csv --nodes nodes.csv
  fastgat train pubmed.npz --out-heads 8 --lr 0.01 --weight-decay 0.001
"""

import argparse
import statistics
from dataclasses import fields
from typing import Any

import torch

from fastgat.cli import arguments
from fastgat.cli.fit import Result, fit
from fastgat.cli.output import print_json, print_table
from fastgat.cli.task import Task, make_task
from fastgat.data import load_graph_or_dataset, synthetic_citations
from fastgat.nn import GAT

# Name, type, default and help of each setting, which the JSON report repeats.
_SETTINGS = (
    ("layers", arguments.positive_int, 2, "attention layers"),
    ("heads", arguments.positive_int, 8, "heads in each hidden layer"),
    ("hidden", arguments.positive_int, 8, "features of each hidden head"),
    ("out_heads", arguments.positive_int, 1, "heads averaged in the last layer"),
    ("dropout", arguments.dropout_rate, 0.6, "dropout on features and attention"),
    ("lr", arguments.positive_float, 0.005, "Adam's learning rate"),
    ("weight_decay", arguments.non_negative_float, 5e-4, "L2 penalty"),
    ("epochs", arguments.positive_int, 2000, "most epochs in a run"),
    ("patience", arguments.positive_int, 100, "stop after this many epochs without progress"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        nargs="?",
        metavar="DATA",
        help="a graph file or folder, or a PyG dataset such as Planetoid/Cora (default: a synthetic graph)",
    )
    add("--nodes", metavar="FILE", help="for an edge list or a matrix: a table of id, label and features")
    add("--runs", type=arguments.positive_int, default=1, metavar="N", help="models to train (default: 1)")
    add("--seed", type=arguments.seed, default=0, metavar="N", help="the first run's seed (default: 0)")
    add("--device", type=arguments.device, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--directed", action="store_true", help="keep edges as stored, without adding their reverses")
    add(
        "--normalize",
        action=argparse.BooleanOptionalAction,
        help="scale each node's features to sum to 1 (default: only sparse, non-negative features)",
    )
    recipe = parser.add_argument_group("model and optimiser")
    for name, parse, default, text in _SETTINGS:
        recipe.add_argument(
            f"--{name.replace('_', '-')}",
            type=parse,
            default=default,
            metavar="N" if isinstance(default, int) else "X",
            help=f"{text} (default: {default})",
        )


def run(args: argparse.Namespace) -> int:
    backend = arguments.backend_for(args.device)
    if args.data is not None:
        data = load_graph_or_dataset(args.data, undirected=not args.directed, nodes=args.nodes)
    elif args.nodes is not None:
        raise ValueError("--nodes describes the nodes of DATA, which is missing")
    else:
        data = synthetic_citations()
    try:
        task = make_task(data, normalize=args.normalize, seed=args.seed, device=args.device)
    except ValueError as error:
        raise ValueError(f"{args.data}: {error}") from None

    report: dict[str, Any] = {
        "data": data.name,
        "synthetic": args.data is None,
        "nodes": task.graph.num_dst,
        "edges": task.graph.num_edges,
        "features": task.x.shape[1],
        "classes": task.num_classes,
        "normalized": task.normalized,
        "split": {
            "random": task.random_split,
            "train": len(task.train),
            "val": len(task.val),
            "test": len(task.test),
        },
        "device": str(args.device),
        "backend": backend,
        "settings": {name: getattr(args, name) for name, *_ in _SETTINGS},
    }
    if not args.json:
        _print_task(report, args.seed)

    results = [_train_once(task, args, index) for index in range(args.runs)]
    report["seeds"] = [args.seed + index for index in range(args.runs)]
    report |= {field.name: [getattr(result, field.name) for result in results] for field in fields(Result)}
    report["test_accuracy_mean"] = statistics.fmean(report["test_accuracy"])
    report["test_accuracy_std"] = statistics.stdev(report["test_accuracy"]) if args.runs > 1 else None
    if args.json:
        print_json(report)
    else:
        _print_results(report, results)
    return 0


def _train_once(task: Task, args: argparse.Namespace, index: int) -> Result:
    torch.manual_seed(args.seed + index)
    model = GAT(
        task.x.shape[1],
        args.hidden,
        task.num_classes,
        layers=args.layers,
        heads=args.heads,
        out_heads=args.out_heads,
        dropout=args.dropout,
    ).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr, weight_decay=args.weight_decay, fused=True)
    label = f"run {index + 1}/{args.runs}"
    return fit(model, optimizer, task, epochs=args.epochs, patience=args.patience, label=label)


def _print_task(report: dict[str, Any], seed: int) -> None:
    split = report["split"]
    scaling = "row-normalised" if report["normalized"] else "unscaled"
    origin = f"random with seed {seed}, as the data has no masks" if split["random"] else "from the data"
    print(
        f"Data: {report['data']}, {report['nodes']:,} nodes, {report['edges']:,} edges, "
        f"{report['features']:,} features ({scaling}), {report['classes']} classes\n"
        f"Split: {split['train']:,} train, {split['val']:,} validation, {split['test']:,} test ({origin})\n"
        f"Backend: {report['backend']}, on device {report['device']}\n",
        flush=True,
    )


def _print_results(report: dict[str, Any], results: list[Result]) -> None:
    print_table(
        ["seed", "epochs", "best epoch", "validation", "test", "seconds"],
        [
            (
                seed,
                r.epochs,
                r.best_epoch,
                f"{r.val_accuracy:.1%}",
                f"{r.test_accuracy:.1%}",
                f"{r.seconds:.1f}",
            )
            for seed, r in zip(report["seeds"], results, strict=True)
        ],
    )
    spread = f" +/- {100 * report['test_accuracy_std']:.1f} over {len(results)} runs" if results[1:] else ""
    print(f"\nTest accuracy on {report['data']}: {report['test_accuracy_mean']:.1%}{spread}")
