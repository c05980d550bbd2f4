"""Train a GAT or an MPNN to predict the nodes' classes or a quantity, and test it.

A bag of words gets the GAT paper's recipe for Cora: two layers, 8 heads of 8,
dropout 0.6, Adam, and early stopping. A table's numbers are standardised, its
text becomes categories, and its layers get a residual and dropout 0.1. Data
without a split is split at random, by --seed.

examples:
  fastgat train                           on a synthetic citation graph
  fastgat train cora.npz --runs 10        mean and spread over ten seeds
  fastgat train data/cora                 a folder with cora.content, cora.cites
  fastgat train edges.csv --nodes nodes.csv --checkpoint model.pt
  fastgat train edges.csv --nodes houses.csv --label price --task regression
  fastgat train pubmed.npz --out-heads 8 --lr 0.01 --weight-decay 0.001
  fastgat train cora.npz --model mpnn --aggregator max --diffusion hops
  torchrun --nproc-per-node 2 -m fastgat train cora.npz --fanout 10,10
"""

import argparse
import os
from dataclasses import replace
from typing import Any

import torch

from fastgat.cli import arguments, format1, inputs, job, recipe, report
from fastgat.cli.checkpoint import Checkpoint, State, fingerprint, read, reading_options
from fastgat.cli.encoding import Encoding, edge_values, encoding_of
from fastgat.cli.feeds import MiniBatches, WholeGraph
from fastgat.cli.fit import fit
from fastgat.cli.output import print_json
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
        outcome = train(args, device)
        if job.rank() == 0:
            (print_json if args.json else report.print_results)(outcome)
    return 0


def train(args: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    """Do all runs, and return the report."""
    recipe.settings_of(args)  # A mistake in the options is found before the data is read.
    backend = arguments.backend_for(device)
    if args.partition is not None and args.fanout:
        raise ValueError("--partition trains on the whole graph and --fanout on samples: choose one")
    if job.size() > 1 and args.partition is None and not args.fanout:
        raise ValueError("several processes share the work by --partition or by --fanout: give one")
    if job.size() == 1 and args.partition:
        raise ValueError(f"--partition {args.partition} needs several processes: launch with torchrun")
    partition = read_partition(args.partition) if args.partition else None
    is_there = args.checkpoint is not None and job.rank() == 0 and os.path.exists(args.checkpoint)
    found = job.from_first(read(args.checkpoint) if is_there else None)
    data, task, encoding = _prepare(args, found)
    settings = recipe.settings_of(args, task)
    identity = {"data": args.checkpoint and fingerprint(task), "seed": args.seed, "ranks": job.size()}
    identity |= {"partition": args.partition, "fanout": None} | settings
    checkpoint = Checkpoint(args.checkpoint, identity, encoding, found, task.class_weights)
    outcome = report.describe_task(data, task) | {"synthetic": args.data is None, "settings": settings}
    outcome |= {"device": str(device), "backend": backend, "ranks": job.size()}
    del data  # Its unscaled features would stay in memory beside the task's.
    if not args.json and job.rank() == 0:
        report.print_task(outcome, args.seed)

    graph, values = recipe.diffused(task.graph, task.edge_values, settings, args.seed)
    task = replace(task, graph=graph, edge_values=values)
    task = (own_part(task, partition) if job.size() > 1 and not args.fanout else task).to(device)
    for index in checkpoint.unfinished(args.runs):
        seed = args.seed + index
        torch.manual_seed(seed)
        model = recipe.Model(encoding, settings).to(device)
        feed = (
            MiniBatches(task, args.fanout, settings["batch_size"], seed) if args.fanout else WholeGraph(task)
        )
        label, every = f"run {index + 1}/{args.runs}", args.checkpoint_every
        fit(model, feed, settings, seed=seed, label=label, checkpoint=checkpoint, save_every=every)

    outcome["seeds"] = [args.seed + index for index in range(args.runs)]
    return outcome | report.describe_results(checkpoint.state["results"][: args.runs])


def _prepare(args: argparse.Namespace, found: State | None) -> tuple[GraphData, Task, Encoding]:
    """The data, as the run that was `found` in the checkpoint has read and encoded them."""
    reading = reading_options(found)
    options = {name: getattr(args, name) for name in ("normalize", "seed", "task", "unlabelled", "balance")}
    if found and found["began_in"] < 3:  # Formats 1 and 2 gave all data the paper's recipe and classes.
        options |= {"paper": True, "task": args.task or "classification"}
        if args.nodes and args.features is None and found["encoding"]:
            reading["features"] = found["encoding"]["feature_names"]
    data = inputs.load(args, edge_attr=args.edge_attr or None, **reading)
    with naming(args.data):
        task = make_task(data, device=torch.device("cpu"), **options)
        encoding = encoding_of(data, task, args)
        task = replace(task, edge_values=edge_values(data, encoding))
    if found and found["began_in"] == 1:
        task, encoding = format1.as_trained(args.checkpoint, found, [(task, encoding)])
    return data, task, encoding
