"""The drop-ins beyond GAT behind one description, so that one set of tests meets them all."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.compat.pyg.helpers import make, stock
from tests.compat.twins import product
from tests.nn.helpers import leaf, random_edges

FLAG = (True, False)
RELATIONS = [("a", "to", "b"), ("b", "to", "a"), ("a", "near", "a"), ("c", "to", "a")]
METADATA = (["a", "b", "c"], RELATIONS)
WIDTHS = {"a": 5, "b": 6, "c": 3}


def edges(num_src, num_dst, count=30):
    """Unsorted, with a loop and parallel edges. The last target has no source."""
    index = random_edges(num_src, num_dst - 1, count)
    index[:, :2] = 1
    return index


def node_features(layer, nodes):
    if isinstance(layer.in_channels, int):
        return leaf(nodes, layer.in_channels), edges(nodes, nodes)
    return (leaf(nodes, layer.in_channels[0]), leaf(7, layer.in_channels[1])), edges(nodes, 7)


def transformer_inputs(layer, nodes):
    return *node_features(layer, nodes), leaf(30, layer.edge_dim) if layer.edge_dim else None


def relational_inputs(layer, nodes):
    x, index = node_features(layer, nodes)
    return x, index, torch.randint(3, (30,)), leaf(30, layer.edge_dim) if layer.edge_dim else None


def hetero_inputs(layer, nodes):
    """Nothing reaches the nodes of type c."""
    counts = {"a": nodes, "b": 7, "c": 4}
    x = {kind: leaf(count, layer.in_channels[kind]) for kind, count in counts.items()}
    return x, {r: edges(counts[r[0]], counts[r[2]], 12) for r in RELATIONS}


class Layer(NamedTuple):
    first: dict  # the arguments for tests that build one layer
    choices: dict  # those whose product is compared
    inputs: Callable


LAYERS = {
    "TransformerConv": Layer(
        {"in_channels": 5, "out_channels": 4, "heads": 3, "edge_dim": 2},
        {
            "in_channels": (5, (5, 6)),
            "concat": FLAG,
            "beta": FLAG,
            "edge_dim": (None, 2),
            "bias": FLAG,
            "root_weight": FLAG,
        },
        transformer_inputs,
    ),
    "AGNNConv": Layer(
        {}, {"requires_grad": FLAG, "add_self_loops": FLAG}, lambda _, n: (leaf(n, 5), edges(n, n))
    ),
    "HGTConv": Layer(
        {"in_channels": WIDTHS, "out_channels": 6, "metadata": METADATA, "heads": 2},
        {"in_channels": (WIDTHS, 6), "heads": (1, 3)},
        hetero_inputs,
    ),
    "HANConv": Layer(
        {"in_channels": WIDTHS, "out_channels": 6, "metadata": METADATA, "heads": 2},
        {"in_channels": (WIDTHS, 6), "heads": (1, 3), "negative_slope": (0.2, -0.5)},
        hetero_inputs,
    ),
    "RGATConv": Layer(
        {"in_channels": 6, "out_channels": 4, "num_relations": 3, "heads": 2},
        {
            "num_bases": (None, 2),
            "num_blocks": (None, 2),
            "attention_mechanism": ("across-relation", "within-relation"),
            "concat": FLAG,
            "edge_dim": (None, 2),
            "bias": FLAG,
        },
        relational_inputs,
    ),
    "GENConv": Layer(
        {"in_channels": 5, "out_channels": 4, "norm": "layer"},
        {
            "in_channels": (4, 5, (5, 6)),
            "aggr": ("softmax", "softmax_sg"),
            "t": (1.0, 0.3),
            "learn_t": FLAG,
            "msg_norm": FLAG,
            "norm": ("batch", None),
        },
        node_features,
    ),
    "AttentionalAggregation": Layer(
        {"gate_nn": 1, "nn": None},
        {"gate_nn": (1, 5, "mlp"), "nn": (None, 5, "mlp")},
        lambda _, n: (leaf(n, 5), torch.randint(3, (n,)), None, 4),
    ),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def combinations(name):
    """Less those that the stock layer refuses."""
    found = product(**LAYERS[name].choices)
    found = [options for options in found if not (options.get("num_bases") and options.get("num_blocks"))]
    return [options for options in found if not (options.get("learn_t") and options["aggr"] == "softmax_sg")]


def build(name, **options):
    """The stock layer and its drop-in, with equal weights."""
    options = LAYERS[name].first | options
    if name != "AttentionalAggregation":
        return make(name, **options)

    def network(kind):
        return kind and (stock.MLP([5, 3, 5], norm="graph_norm") if kind == "mlp" else nn.Linear(5, kind))

    layers = make(name, network(options["gate_nn"]), network(options["nn"]))
    return copy.deepcopy(layers[0]), layers[1]


def inputs_of(name, layer, nodes=9):
    return LAYERS[name].inputs(layer, nodes)
