"""The options with which `train` and `predict` read their data."""

import argparse
from typing import Any

from fastgat.cli import arguments
from fastgat.data import GraphData, load_graph_or_dataset, synthetic_citations

_OPTIONS = ("nodes", "columns", "header", "bipartite", "node_id", "label", "features", "split")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="a graph file or folder, or a PyG dataset such as Planetoid/Cora (default: a synthetic graph)",
    )
    add = parser.add_argument_group("data (a column is a name, or a position from 0)").add_argument
    either = argparse.BooleanOptionalAction
    add("--columns", type=arguments.columns, metavar="A,B[,W]", help="an edge list's source, target, weight")
    add("--header", action=either, help="whether an edge list's first row names its columns")
    add("--bipartite", action=either, help="whether an id is another node as a source than as a target")
    add("--directed", action="store_true", help="keep edges as stored, without adding their reverses")
    add(
        "--nodes",
        action="append",
        metavar="FILE",
        help="a table of ids, labels and features; may be repeated",
    )
    add("--node-id", metavar="C", help="its column of ids (default: id, node, node_id or name)")
    add("--label", metavar="C", help="its column of classes (default: label, class, target or y)")
    add(
        "--features",
        type=arguments.names,
        metavar="A,B",
        help="its features, or patterns (default: the rest)",
    )
    add("--split", metavar="C", help="its column of train, val or test (default: split)")
    add(
        "--normalize",
        action=either,
        help="scale each node's features to sum to 1 (default: only sparse, non-negative features)",
    )


def load(args: argparse.Namespace, **changes: Any) -> GraphData:
    """`DATA`, read with the options given, for which `changes` stand in."""
    options = {name: getattr(args, name) for name in _OPTIONS}
    if args.data is not None:
        return load_graph_or_dataset(args.data, **{"undirected": not args.directed} | options | changes)
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} describes DATA, which is missing")
    return synthetic_citations()
