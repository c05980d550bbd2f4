"""Train a GAT or an MPNN to classify nodes, and report its test accuracy.

The defaults are the GAT paper's recipe for Cora: two layers, 8 heads of 8,
dropout 0.6, Adam, and early stopping on validation loss and accuracy. Data
without masks is split at random, by --seed.

examples:
  fastgat train                           on a synthetic citation graph
  fastgat train cora.npz --runs 10        mean and spread over ten seeds
  fastgat train data/cora                 a folder with cora.content, cora.cites
  fastgat train edges.csv --nodes nodes.csv --checkpoint model.pt
  fastgat train pubmed.npz --out-heads 8 --lr 0.01 --weight-decay 0.001
  fastgat train cora.npz --model mpnn --aggregator max --diffusion hops
  torchrun --nproc-per-node 2 -m fastgat train cora.npz --fanout 10,10
"""

import argparse
import os
import statistics
from dataclasses import fields, replace
from typing import Any

import torch

from fastgat.cli import arguments, format1, inputs, job, recipe
from fastgat.cli.checkpoint import Checkpoint, fingerprint, read
from fastgat.cli.encoding import Encoding, edge_values, encoding_of
from fastgat.cli.feeds import MiniBatches, WholeGraph
from fastgat.cli.fit import Result, fit
from fastgat.cli.output import print_json, print_table
from fastgat.cli.task import Task, make_task, own_part, read_partition
from fastgat.data import GraphData
from fastgat.data.text import naming

_SAVE_EVERY = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs.add_arguments(parser)
    add("--runs", type=arguments.positive_int, default=1, metavar="N", help="models to train (default: 1)")
    add("--seed", type=arguments.seed, default=0, metavar="N", help="the first run's seed (default: 0)")
    add("--device", type=arguments.device, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add(
        "--partition",
        nargs="?",
        const="",
        metavar="FILE",
        help="under torchrun, give each rank a part of the graph: as in FILE, or a range balanced by edges",
    )
    add("--checkpoint", metavar="FILE", help="save the model here, and resume from it if it exists")
    add(
        "--checkpoint-every",
        type=arguments.positive_int,
        default=_SAVE_EVERY,
        metavar="N",
        help=f"epochs between saves (default: {_SAVE_EVERY})",
    )
    recipe.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with job.joined(args.device) as device:
        report = train(args, device)
        if job.rank() == 0:
            (print_json if args.json else _print_results)(report)
    return 0


def train(args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """Do all runs, and return the report."""
    settings, backend = recipe.settings_of(args), arguments.backend_for(device)
    if args.partition is not None and args.fanout:
        raise ValueError("--partition trains on the whole graph and --fanout on samples: choose one")
    if job.size() > 1 and args.partition is None and not args.fanout:
        raise ValueError("several processes share the work by --partition or by --fanout: give one")
    if job.size() == 1 and args.partition:
        raise ValueError(f"--partition {args.partition} needs several processes: launch with torchrun")
    partition = read_partition(args.partition) if args.partition else None
    data = inputs.load(args, edge_attr=args.edge_attr or None)
    with naming(args.data):
        task = make_task(data, normalize=args.normalize, seed=args.seed, device=torch.device("cpu"))
        encoding = encoding_of(data, task, args)
        task = replace(task, edge_values=edge_values(data, encoding))
    report = _describe(args, data, task)
    report |= {"device": str(device), "backend": backend, "ranks": job.size(), "settings": settings}
    checkpoint, task, encoding = _open_checkpoint(args, settings, task, encoding)
    del data  # Its unscaled features would stay in memory beside the task's.
    if not args.json and job.rank() == 0:
        _print_task(report, args.seed)

    graph, values = recipe.diffused(task.graph, task.edge_values, settings, args.seed)
    task = replace(task, graph=graph, edge_values=values)
    task = (own_part(task, partition) if job.size() > 1 and not args.fanout else task).to(device)
    for index in checkpoint.unfinished(args.runs):
        seed = args.seed + index
        torch.manual_seed(seed)
        model = recipe.Classifier(encoding, settings).to(device)
        feed = (
            MiniBatches(task, args.fanout, settings["batch_size"], seed) if args.fanout else WholeGraph(task)
        )
        label, every = f"run {index + 1}/{args.runs}", args.checkpoint_every
        fit(model, feed, settings, seed=seed, label=label, checkpoint=checkpoint, save_every=every)

    results = checkpoint.state["results"][: args.runs]
    report["seeds"] = [args.seed + index for index in range(args.runs)]
    report |= {field.name: [result[field.name] for result in results] for field in fields(Result)}
    for name in ("test_accuracy", "test_auc"):
        scores = [] if None in report[name] else report[name]
        report[f"{name}_mean"] = statistics.fmean(scores) if scores else None
        report[f"{name}_std"] = statistics.stdev(scores) if len(scores) > 1 else None
    return report


def _open_checkpoint(
    args: argparse.Namespace, settings: dict[str, Any], task: Task, encoding: Encoding
) -> tuple[Checkpoint, Task, Encoding]:
    """The checkpoint, and the data as the run that it holds has read them."""
    is_there = args.checkpoint is not None and job.rank() == 0 and os.path.exists(args.checkpoint)
    found = job.from_first(read(args.checkpoint) if is_there else None)
    if found and found["from_format_1"]:
        task, encoding = format1.as_trained(args.checkpoint, found, [(task, encoding)])
    identity = {"data": args.checkpoint and fingerprint(task), "seed": args.seed, "ranks": job.size()}
    identity |= {"partition": args.partition, "fanout": None} | settings
    return Checkpoint(args.checkpoint, identity, encoding, found), task, encoding


def _describe(args: argparse.Namespace, data: GraphData, task: Task) -> dict[str, Any]:
    return {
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
    }


def _print_task(report: dict[str, Any], seed: int) -> None:
    split = report["split"]
    ranks = f", in {report['ranks']} processes" if report["ranks"] > 1 else ""
    scaling = "row-normalised" if report["normalized"] else "unscaled"
    origin = f"random with seed {seed}, as the data has no masks" if split["random"] else "from the data"
    print(
        f"Data: {report['data']}, {report['nodes']:,} nodes, {report['edges']:,} edges, "
        f"{report['features']:,} features ({scaling}), {report['classes']} classes\n"
        f"Split: {split['train']:,} train, {split['val']:,} validation, {split['test']:,} test ({origin})\n"
        f"Backend: {report['backend']}, on device {report['device']}{ranks}\n",
        flush=True,
    )


def _print_results(report: dict[str, Any]) -> None:
    columns = {"seed": "seeds", "epochs": "epochs", "best epoch": "best_epoch"}
    scores = {"validation": "val_accuracy", "test": "test_accuracy", "test AUC": "test_auc"}
    cells = {title: report[key] for title, key in columns.items()}
    cells |= {
        title: [f"{x:.1%}" for x in report[key]] for title, key in scores.items() if None not in report[key]
    }
    cells["seconds"] = [f"{seconds:.1f}" for seconds in report["seconds"]]
    print_table(list(cells), zip(*cells.values(), strict=True))
    print()
    for title, name in (("accuracy", "test_accuracy"), ("ROC AUC", "test_auc")):
        mean, std = report[f"{name}_mean"], report[f"{name}_std"]
        if mean is not None:
            spread = "" if std is None else f" +/- {100 * std:.1f} over {len(report['seeds'])} runs"
            print(f"Test {title} on {report['data']}: {mean:.1%}{spread}")
