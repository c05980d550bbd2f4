"""The options with which the commands read their data."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

from fastgat.cli import arguments
from fastgat.data import GraphData, load_graph_or_dataset, synthetic_citations
from fastgat.data.options import TASKS

GRAPH_OPTIONS = ("columns", "header", "bipartite")
_OPTIONS = (*GRAPH_OPTIONS, "nodes", "node_id", "label", "features", "split", "task", "unlabelled")


def add_graph_arguments(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    """`DATA` and the options of an edge list. Returns the function that adds more to their group."""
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
    return add


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = add_graph_arguments(parser), argparse.BooleanOptionalAction
    add("--directed", action="store_true", help="keep edges as stored, without adding their reverses")
    add(
        "--nodes",
        action="append",
        metavar="FILE",
        help="a table of ids, labels and features; may be repeated",
    )
    add("--node-id", metavar="C", help="its column of ids (default: id, node, node_id or name)")
    add("--label", metavar="C", help="its column of labels (default: label, labels, class, target or y)")
    add(
        "--features",
        type=arguments.names,
        metavar="A,B",
        help="its features, or patterns (default: the rest)",
    )
    add("--split", metavar="C", help="its column of train, val or test (default: split)")
    add(
        "--task",
        choices=TASKS,
        help="whether labels are classes or a quantity (default: classes, if they look so)",
    )
    add(
        "--unlabelled",
        type=arguments.names,
        metavar="A,B",
        help="the labels that stand for none, as an empty cell does (default: NA, None, -1 and the like)",
    )
    add(
        "--normalize",
        action=either,
        help="scale each node's features to sum to 1 (default: a bag of words; others are standardised)",
    )


def given_options(args: argparse.Namespace, names: Sequence[str] = _OPTIONS) -> dict[str, Any]:
    """The data options that were given, as `load_graph` takes them."""
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    if options and args.data is None:
        raise ValueError(f"--{next(iter(options)).replace('_', '-')} describes DATA, which is missing")
    return options


def load(args: argparse.Namespace, **changes: Any) -> GraphData:
    """`DATA`, read with the options given. `changes` override those."""
    options = {"undirected": not args.directed} | given_options(args) | changes
    return synthetic_citations() if args.data is None else load_graph_or_dataset(args.data, **options)
