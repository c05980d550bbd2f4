"""The options of `fastgat train` that describe a model, and the model and graph that they describe."""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

from fastgat.cli import arguments
from fastgat.cli.encoding import Encoding
from fastgat.cli.objectives import Classes
from fastgat.cli.task import Task
from fastgat.graph import Graph
from fastgat.nn import GAT, MPNN, GraphTransformer, HopBias
from fastgat.nn.message_passing import AGGREGATORS, ATTENTIONS
from fastgat.sampling import k_hop, walk_diffusion

_count = arguments.positive_int
# The options of `GAT` for each model that it builds.
_ATTENTIONS: dict[str, dict[str, Any]] = {
    "gat": {},
    "gatv2": {"v2": True},
    "transformer": {"layer": GraphTransformer, "drop_values": False},
}
_GATS, _WIDER = ("model", *_ATTENTIONS), ("diffusion", "hops", "walk")
# Name, type or choices, default, help, and the values of an earlier setting without which it has no use.
_SETTINGS: tuple[tuple[str, Any, Any, str, tuple[str, ...] | None], ...] = (
    ("model", (*_ATTENTIONS, "mpnn"), "gat", "the kind of layers", None),
    ("aggregator", AGGREGATORS, "mean", "of mpnn", ("model", "mpnn")),
    ("layers", _count, 2, "layers, the last included", None),
    ("heads", _count, 8, "heads in each hidden layer", _GATS),
    ("hidden", _count, 8, "features of each hidden head, or layer of mpnn", None),
    ("out_heads", _count, 1, "heads averaged in the last layer", _GATS),
    ("dropout", arguments.dropout_rate, 0.6, "dropout on features and attention", None),
    ("diffusion", ("none", "hops", "walk"), "none", "widen the neighbourhoods", None),
    ("hops", _count, 2, "longest distance, or steps in a walk", _WIDER),
    ("max_neighbors", _count, 32, "nearest or most visited sources kept", _WIDER),
    ("walks", _count, 200, "walks from each node", ("diffusion", "walk")),
    ("lr", arguments.positive_float, 0.005, "Adam's learning rate", None),
    ("weight_decay", arguments.non_negative_float, 5e-4, "L2 penalty", None),
    ("epochs", _count, 2000, "most epochs in a run", None),
    ("patience", _count, 100, "stop after this many epochs without progress", None),
)
_MPNN_DEFAULTS = {"hidden": 64, "dropout": 0.5}
# Dropout loses little of a bag of words, but a lot of a table's few columns.
_TABLE_DEFAULTS = {"dropout": 0.1}
_BATCH_SIZE = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model and optimiser").add_argument
    add(
        "--no-balance",
        dest="balance",
        action="store_false",
        help="give rare classes no extra weight: fewer of them are found, with fewer false alarms",
    )
    for name, kind, default, text, _ in _SETTINGS:
        metavar = "N" if isinstance(default, int) else "X"
        parsing: Any = {"choices": kind} if isinstance(kind, tuple) else {"type": kind, "metavar": metavar}
        others = {"mpnn": _MPNN_DEFAULTS, "a table": _TABLE_DEFAULTS}
        other = "".join(f"; {case}: {values[name]}" for case, values in others.items() if name in values)
        add(_flag(name), help=f"{text} (default: {default}{other})", **parsing)
    add = parser.add_argument_group("edges").add_argument
    add(
        "--edge-weight",
        action="store_true",
        help="multiply attention by the edges' weights before it is normalised; a loop has the mean weight",
    )
    add(
        "--edge-attr",
        nargs="?",
        const=[],
        type=arguments.columns,
        metavar="A,B",
        help="use standardised edge features: these columns of an edge list, else edge_attr or the weight",
    )
    add = parser.add_argument_group("mini-batches").add_argument
    add("--fanout", type=_fanouts, metavar="N,N", help="neighbours sampled for each layer, or 'all'")
    add("--batch-size", type=_count, metavar="N", help=f"nodes in a rank's batch (default: {_BATCH_SIZE})")


def settings_of(args: argparse.Namespace, task: Task | None = None) -> dict[str, Any]:
    """The settings that apply, with their defaults. One that was given and does not apply is a mistake."""
    settings: dict[str, Any] = {}
    defaults = _MPNN_DEFAULTS if args.model == "mpnn" else {}
    if task and task.is_tabular:
        defaults = defaults | _TABLE_DEFAULTS
    for name, _, default, _, needs in _SETTINGS:
        given = getattr(args, name)
        if needs is None or settings[needs[0]] in needs[1:]:
            settings[name] = defaults.get(name, default) if given is None else given
        elif given is not None:
            raise ValueError(f"{_flag(name)} needs {_flag(needs[0])} {' or '.join(needs[1:])}")
    settings |= _edge_settings(args, settings) | (_task_settings(task) if task else {})
    if args.fanout is None:
        if args.batch_size is not None:
            raise ValueError("--batch-size needs --fanout")
        return settings
    if len(args.fanout) != settings["layers"]:
        raise ValueError(
            f"--fanout needs an entry for each of {settings['layers']} layers, got {args.fanout}"
        )
    return settings | {"fanout": args.fanout, "batch_size": args.batch_size or _BATCH_SIZE}


def _task_settings(task: Task) -> dict[str, Any]:
    """The settings in which the data made training depart from the paper's recipe."""
    found: dict[str, Any] = {"tabular": True} if task.is_tabular else {}
    if not isinstance(task.objective, Classes):
        return found | {"task": "regression"}
    return found | ({"balance": True} if task.objective.weights else {})


def _edge_settings(args: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    asked = {"edge_weight": args.edge_weight, "edge_attr": args.edge_attr is not None}
    found = {name: True for name, is_asked in asked.items() if is_asked}
    if found and settings["diffusion"] != "none":
        raise ValueError(
            f"{_flag(next(iter(found)))} describes the edges that --diffusion replaces: choose one"
        )
    if "edge_weight" in found and not _has_scores(settings):
        raise ValueError(
            f"--edge-weight scales attention, and --aggregator {settings['aggregator']} has none"
        )
    if "edge_attr" in found and settings["model"] == "mpnn":
        raise ValueError(f"--edge-attr needs --model {' or '.join(_ATTENTIONS)}")
    return found


def _has_scores(settings: dict[str, Any]) -> bool:
    return settings["model"] != "mpnn" or settings["aggregator"] in ATTENTIONS


def diffused(graph: Graph, values: Tensor | None, settings: dict[str, Any], seed: int) -> tuple[Graph, Any]:
    """The wider graph, if any, with each edge's distance or the log of its share of visits as its values."""
    if settings["diffusion"] == "none":
        return graph, values
    hops, most = settings["hops"], settings["max_neighbors"]
    if settings["diffusion"] == "hops":
        return k_hop(graph, hops, max_neighbors=most)
    torch.manual_seed(seed)
    graph, share = walk_diffusion(graph, hops, settings["walks"], top_k=most)
    return graph, share.log().unsqueeze(1)


class Model(nn.Module):
    """A network, and what turns a task's `edge_values` into its `edge_bias` and `edge_attr`."""

    def __init__(self, encoding: Encoding, settings: dict[str, Any]) -> None:
        super().__init__()
        sizes = (encoding.num_features, settings["hidden"], len(encoding.class_names) or 1)
        names = ("layers", "dropout", "aggregator", "heads", "out_heads")
        options = {name: settings[name] for name in names if name in settings}
        options |= _ATTENTIONS.get(settings["model"], {})
        self._is_weighted, self._edge_dim = encoding.mean_weight is not None, len(encoding.attr_mean or ())
        if self._edge_dim:
            options["edge_dim"] = self._edge_dim
        self.network = MPNN(*sizes, **options) if settings["model"] == "mpnn" else GAT(*sizes, **options)
        if "tabular" in settings and settings["model"] != "mpnn":
            self.network.layers = nn.ModuleList(map(_with_residual, self.network.layers))
        self.biases = nn.ModuleList()
        if settings["diffusion"] != "none" and _has_scores(settings):
            for layer in self.network.layers:
                is_hops = settings["diffusion"] == "hops"
                self.biases.append(
                    HopBias(settings["hops"], getattr(layer, "heads", 1)) if is_hops else nn.Identity()
                )

    def forward(self, x: Tensor, graph: Any, edge_values: Any, **options: Any) -> Any:
        per_layer = edge_values if isinstance(edge_values, list) else [edge_values] * len(self.network.layers)
        if self.biases:
            options["edge_bias"] = [bias(values) for bias, values in zip(self.biases, per_layer, strict=True)]
        if self._is_weighted:
            options["edge_bias"] = [values[:, :1] for values in per_layer]
        if self._edge_dim:
            options["edge_attr"] = [values[:, -self._edge_dim :] for values in per_layer]
        return self.network(x, graph, **options)


def _with_residual(layer: Any) -> nn.Module:
    """The layer with a residual. Attention averages a node's row with its neighbours', which may drown it."""
    options = {name: getattr(layer, name) for name in ("concat", "dropout", "value_dropout", "edge_dim")}
    return type(layer)(layer.in_features, layer.out_features, layer.heads, residual=True, **options)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _fanouts(text: str) -> list[int]:
    return [-1 if part.strip() in ("all", "-1") else _count(part) for part in text.split(",")]
