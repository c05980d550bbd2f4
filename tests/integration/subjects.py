"""Every operator, layer and model behind one signature, so that each feature of PyTorch meets them all.

A subject is a float64 module called as `subject(x, graph, edge)`. `edge` holds per-edge features.
"""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fastgat
from fastgat import Graph
from fastgat.compat import pygat
from fastgat.ops import feature_dropout
from tests.nn.helpers import EXACT, leaf, random_edges, randomised

FEATURES, EDGE_FEATURES, HEADS, WIDTH = 5, 3, 2, 4


class Operator(nn.Module):
    """An operator with every option on. It builds its own graph, unless it is given one."""

    def __init__(self, score, dropout):
        super().__init__()
        self.score, self.dropout = score, dropout
        self.nodes = nn.Parameter(torch.empty(FEATURES, 3 * HEADS * WIDTH))
        self.edges = nn.Parameter(torch.empty(EDGE_FEATURES, HEADS * WIDTH))
        self.att = nn.Parameter(torch.empty(HEADS, WIDTH)) if score == "gatv2" else None

    def forward(self, x, graph, edge):
        if isinstance(graph, torch.Tensor):
            dense = graph.is_floating_point()
            graph = Graph.from_adjacency(graph) if dense else Graph.from_edge_index(graph, x.shape[-2])
        x = feature_dropout(x, self.dropout)
        value, src, dst = (x @ self.nodes).unflatten(-1, (3, HEADS, WIDTH)).unbind(-3)
        term = (edge @ self.edges).unflatten(-1, (HEADS, WIDTH))
        options = {"edge_bias": edge[..., :1], "edge_weight": edge[..., 1:], "return_attention": True}
        options["dropout"] = self.dropout
        if self.score == "dot":
            matrix = self.edges.t().unflatten(0, (HEADS, WIDTH))
            features = {"edge_attr": edge, "edge_key": matrix, "edge_value": matrix.flip(0)}
            return fastgat.dot_attention(dst, src, value, graph, **features, **options)
        if self.score == "gatv2":
            return fastgat.gatv2_attention(src, dst, self.att, graph, value=value, edge_feat=term, **options)
        return fastgat.gat_attention(
            value, src[..., 0], dst[..., 0], graph, edge_score=term[..., 0], **options
        )


class Layer(nn.Module):
    def __init__(self, kind, dropout):
        super().__init__()
        rates = {"dropout": dropout, "value_dropout": dropout}
        self.layer = kind(FEATURES, WIDTH, HEADS, edge_dim=EDGE_FEATURES, residual=True, **rates)

    def forward(self, x, graph, edge):
        return self.layer(x, graph, edge_attr=edge, edge_bias=edge[..., :1], return_attention=True)


class Model(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, graph, edge):
        return (self.model(x, graph),)


_SUBJECTS = {
    "gat_attention": lambda p: Operator("gat", p),
    "gatv2_attention": lambda p: Operator("gatv2", p),
    "dot_attention": lambda p: Operator("dot", p),
    "GraphAttention": lambda p: Layer(fastgat.nn.GraphAttention, p),
    "GraphAttentionV2": lambda p: Layer(fastgat.nn.GraphAttentionV2, p),
    "GraphTransformer": lambda p: Layer(fastgat.nn.GraphTransformer, p),
    "GAT": lambda p: Model(fastgat.nn.GAT(FEATURES, WIDTH, 3, heads=HEADS, dropout=p)),
    "GATv2": lambda p: Model(fastgat.nn.GAT(FEATURES, WIDTH, 3, heads=HEADS, dropout=p, v2=True)),
    "pygat.GAT": lambda p: Model(pygat.GAT(FEATURES, WIDTH, 3, p, 0.2, HEADS)),
    "pygat.SpGAT": lambda p: Model(pygat.SpGAT(FEATURES, WIDTH, 3, p, 0.2, HEADS)),
}
FORMS = ("edge_index", "adj", "graph", "looped_graph", "dense_graph", "none")
# pyGAT takes no edge_index.
PAIRS = [(n, f) for n in _SUBJECTS for f in FORMS if not (n.startswith("pygat") and f == "edge_index")]
every_pair = pytest.mark.parametrize(("name", "form"), PAIRS)
# Each subject with the graph that users most often give it, for features that cost more to test.
USUAL = [(name, "adj" if name.startswith("pygat") else "edge_index") for name in _SUBJECTS]
every_subject = pytest.mark.parametrize(("name", "form"), USUAL)


def make_subject(name, dropout=0.3):
    return randomised(_SUBJECTS[name](dropout))


def make_inputs(form, nodes=9):
    """The graph has a loop and parallel edges, and its last node has no source."""
    edges = random_edges(nodes, nodes - 1, 3 * nodes + 2)
    edges[:, :2] = 1
    adj = torch.zeros(nodes, nodes).index_put_((edges[1], edges[0]), torch.ones(()))
    graph = {
        "edge_index": edges,
        "adj": adj,
        "graph": Graph.from_edge_index(edges, nodes),
        "looped_graph": Graph.from_edge_index(edges, nodes, self_loops=True),
        "dense_graph": Graph.from_adjacency(adj),
        "none": None,
    }[form]
    if form in ("adj", "dense_graph", "none"):
        return leaf(nodes, FEATURES), graph, leaf(nodes, nodes, EDGE_FEATURES)
    count = edges.shape[1] if graph is edges else graph.num_edges
    return leaf(nodes, FEATURES), graph, leaf(count, EDGE_FEATURES)


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def differentiate(function, module, inputs):
    """Results and gradients of `function(*inputs)` by the inputs and `module`'s parameters, seeded."""
    parameters = dict(sorted(module.named_parameters()))
    leaves = [t for t in inputs if isinstance(t, torch.Tensor) and t.requires_grad] + list(
        parameters.values()
    )
    for tensor in leaves:
        tensor.grad = None
    results = tree_leaves(seeded(function, *inputs))
    generator = torch.Generator().manual_seed(2)
    torch.autograd.backward(results, [torch.randn(r.shape, generator=generator).to(r) for r in results])
    assert all(parameter.grad is not None for parameter in parameters.values())
    return results, [torch.zeros_like(t) if t.grad is None else t.grad for t in leaves]


def assert_same_as_eager(function, subject, inputs, owner=None):
    """`owner` holds the parameters of `function`, if `subject` does not."""
    ours = differentiate(function, owner or subject, inputs)
    assert_close(ours, differentiate(subject, subject, inputs), **EXACT)
