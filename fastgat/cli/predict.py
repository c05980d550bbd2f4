"""Label every node of a graph with a model that `fastgat train` saved.

The graph may have new nodes, and needs no labels. Features are matched by name
and encoded as in training. Of several runs, the last one's model is used.

examples:
  fastgat predict model.pt edges.csv --nodes nodes.csv --out labels.csv
  fastgat predict model.pt cora.npz --out labels.csv --attention edges.csv
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgat.cli import arguments, checkpoint, format1, inputs, predictions, recipe
from fastgat.cli.encoding import (
    Encoding,
    edge_values,
    encoding_of,
    features,
    ids_as_trained,
    reverse,
    with_columns_as_trained,
)
from fastgat.cli.files import Writer, check_outputs, write_whole
from fastgat.cli.output import print_json
from fastgat.cli.task import Task, check_one_set, make_task
from fastgat.data import GraphData
from fastgat.data.text import naming
from fastgat.graph import Graph


@dataclass
class _Outputs:
    logits: Tensor
    embeddings: Tensor
    attention: list[Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="the file of train --checkpoint")
    inputs.add_arguments(parser)
    add("--out", required=True, metavar="FILE.csv", help="write id, label and probability, or id and value")
    add("--embeddings", metavar="FILE.npy", help="write the last layer's input, in the order of --out")
    add("--attention", metavar="FILE.csv", help="write each edge's attention, for each layer and head")
    add("--device", type=arguments.device, default="cpu", help="cpu, cuda or cuda:N (default: cpu)")


def run(args: argparse.Namespace) -> int:
    paths = {name: getattr(args, name) for name in ("out", "embeddings", "attention")}
    files = {f"--{name}": path for name, path in paths.items() if path is not None}
    check_outputs(files, [args.checkpoint, *filter(None, [args.data]), *(args.nodes or ())])
    arguments.backend_for(args.device)
    state = checkpoint.read(args.checkpoint)
    settings, weights = state["identity"], _weights(state, args.checkpoint)
    if args.embeddings and settings["layers"] == 1:
        raise ValueError("--embeddings needs a hidden layer, and this model has --layers 1")
    if args.attention and settings.get("aggregator") in ("max", "lstm"):
        raise ValueError(f"--attention needs a weight for each edge, and {settings['aggregator']} has none")

    stored = state["encoding"]
    encoding = Encoding.from_dict(stored) if stored else _encoding_of_format_1(args, state)
    data = with_columns_as_trained(_load(args, encoding, checkpoint.reading_options(state)), encoding)
    ids = ids_as_trained(data, encoding)
    with naming(args.data):
        check_one_set(data)
        x, values = features(data, ids, encoding), edge_values(data, encoding)
    for column, surprise in encoding.scaling.surprises(data) if encoding.scaling else ():
        name = repr(encoding.feature_names[column]) if encoding.feature_names else f"x[{column}]"
        print(f"In {name}, {surprise}", file=sys.stderr)
    graph = reverse(data.graph) if encoding.reversed else data.graph
    graph, values = recipe.diffused(graph, values, settings, settings["seed"])
    model = recipe.Model(encoding, settings)
    model.load_state_dict(weights)
    outputs = _apply(model, x, graph, values, args)
    if not outputs.logits.isfinite().all():
        raise ValueError(
            f"{args.data}: the model overflows on these features; are they in the units of training?"
        )

    writers: dict[str, Writer] = {
        args.out: lambda file: predictions.write_answers(
            file, ids, encoding, outputs.logits, state.get("class_weights")
        )
    }
    if args.embeddings:
        writers[args.embeddings] = lambda file: predictions.write_embeddings(file, outputs.embeddings)
    if args.attention:
        has_loops = settings["model"] != "mpnn"
        edges = Graph.from_edge_index(graph.edge_index, len(ids), self_loops=has_loops).edge_index
        writers[args.attention] = lambda file: predictions.write_attention(
            file, ids, edges, outputs.attention
        )
    write_whole(writers)
    if args.json:
        print_json({"data": data.name, "nodes": len(ids), "classes": encoding.class_names, **paths})
    else:
        print(
            f"Labelled {len(ids):,} nodes of {data.name}, and wrote {', '.join(files.values())}",
            file=sys.stderr,
        )
    return 0


def _weights(state: checkpoint.State, path: str) -> dict[str, Tensor]:
    if state["model"] is not None:
        return state["model"]
    if state["progress"] is None:
        raise ValueError(f"{path} holds no model yet: run fastgat train again")
    best = state["progress"]["run"]["best"]
    print(f"{path} is unfinished: using its best model so far, of epoch {best['epoch']}", file=sys.stderr)
    return best["model"]


def _encoding_of_format_1(args: argparse.Namespace, state: checkpoint.State) -> Encoding:
    """Format 1 does not say if a run was directed or normalised, so each is tried against its checksum."""

    def readings() -> Iterator[tuple[Task, Encoding]]:
        for directed in dict.fromkeys([args.directed, True]):
            options = argparse.Namespace(**vars(args) | {"directed": directed})
            data = inputs.load(options, **checkpoint.reading_options(state))
            fixed: Any = {"seed": state["identity"]["seed"], "task": "classification", "paper": True}
            for normalize in (True, False):
                with naming(args.data):
                    task = make_task(data, normalize=normalize, device=torch.device("cpu"), **fixed)
                yield task, encoding_of(data, task, options)

    return format1.as_trained(args.checkpoint, state, readings())[1]


def _load(args: argparse.Namespace, encoding: Encoding, earlier: dict[str, Any]) -> GraphData:
    """The data, read as in training. An option that would read it otherwise is refused."""
    names, task = encoding.feature_names, "regression" if encoding.quantity else "classification"
    if args.task not in (None, task):
        raise ValueError(f"the model was trained with --task {task}")
    if args.directed and not encoding.directed:
        raise ValueError("--directed differs from training, which added the reverse edges")
    if args.normalize not in (None, encoding.normalized):
        raise ValueError(f"the model was trained {'with' if encoding.normalized else 'without'} --normalize")
    suffixes = set(Path((args.data or "").lower()).suffixes)
    has_table = bool(args.nodes) or ".graphml" in suffixes
    if names and not has_table:
        raise ValueError("the model takes its features by name from a table: give one with --nodes")
    if names is None and has_table and args.features is None:
        raise ValueError("the model's features have no names: list the columns in its order with --features")
    named = {name.lower() for name in args.features or () if not re.search(r"^\d+$|[*?[]", name)}
    if names is not None and (others := named - set(map(str.lower, names))):
        raise ValueError(f"--features names {min(others)!r}, which the model was not trained on")
    columns = args.columns or (None if suffixes & {".npz", ".mtx", ".graphml"} else encoding.columns)
    options: dict[str, Any] = {"undirected": not encoding.directed, "labelled": names is None, "task": task}
    options |= {"columns": columns, "edge_attr": encoding.attr_columns or None}
    options |= {"text_features": encoding.text_features, "padded_ids": True}
    options["bipartite"] = encoding.bipartite if args.bipartite is None else args.bipartite
    if has_table:
        options["node_id"] = args.node_id or (encoding.node_id if args.nodes else None)
        options["features"] = args.features if names is None else encoding.needed_features
    return inputs.load(args, **options | earlier)


@torch.no_grad()
def _apply(model: recipe.Model, x: Tensor, graph: Graph, values: Any, args: argparse.Namespace) -> _Outputs:
    device, hidden = args.device, []
    model.to(device).eval().network.layers[-1].register_forward_pre_hook(
        lambda _, given: hidden.append(given[0])
    )
    values = None if values is None else values.to(device)
    result = model(x.to(device), graph.to(device), values, return_attention=bool(args.attention))
    logits, attention = result if args.attention else (result, [])
    return _Outputs(logits.cpu(), hidden[0].cpu(), [layer.cpu() for layer in attention])
