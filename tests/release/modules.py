"""Whole pickled modules of each kind. `python -m tests.release.modules FILE` stores a new set of them."""

import io
import sys

import torch

import fastgat
from fastgat import nn
from fastgat.compat import pygat
from tests.release import user_layers as user


def _own():
    """{name: (module, the names of its inputs)}. A name with `=` is passed by keyword."""
    edge_options = {"edge_dim": 2, "residual": True, "dropout": 0.2, "value_dropout": 0.1}
    modules = {
        "GraphAttention": (nn.GraphAttention(3, 2, 2, **edge_options), "x edges edge_attr="),
        "GraphAttention, two sides": (nn.GraphAttention((3, 3), 2, 2, concat=False), "x adj"),
        "GraphAttentionV2": (nn.GraphAttentionV2(3, 2, 2, **edge_options), "x edges edge_attr="),
        "GAT": (nn.GAT(3, 2, 2, heads=2), "x edges"),
        "GAT, v2": (nn.GAT(3, 2, 2, heads=2, layers=3, v2=True), "x edges"),
        "HopBias": (nn.HopBias(3, 2), "hops"),
        "MPNNLayer": (nn.MPNNLayer(3, 4, activation=None), "x edges"),
        "pygat.GraphAttentionLayer": (pygat.GraphAttentionLayer(3, 2, 0.3, 0.2), "x adj"),
        "pygat.SpGraphAttentionLayer": (pygat.SpGraphAttentionLayer(3, 2, 0.3, 0.2), "x adj"),
        "pygat.GAT": (pygat.GAT(3, 2, 2, 0.3, 0.2, 2), "x adj"),
        "pygat.SpGAT": (pygat.SpGAT(3, 2, 2, 0.3, 0.2, 2), "x adj"),
        "accelerated pyGAT-style model": (user.HeadsInAList(), "x adj"),
        "accelerated batched layer": (user.BatchedHeads(), "x_batch adj_batch"),
    }
    for name in ("mean", "max", "lstm", "attention", "attention_v2"):
        modules[f"MPNN, {name}"] = nn.MPNN(3, 4, 2, aggregator=name), "x edges"
    return modules


def _pyg():
    import torch_geometric.nn as stock

    from fastgat.compat import pyg

    chain = user.Chain(stock.GATConv(3, 2, 2, dropout=0.2), stock.GATv2Conv(4, 2, share_weights=True))
    return {
        "pyg.GATConv": (pyg.GATConv(3, 2, 2, edge_dim=2, residual=True), "x edges edge_attr"),
        "pyg.GATv2Conv": (pyg.GATv2Conv(3, 2, 2, concat=False, edge_dim=2), "x edges edge_attr"),
        "pyg.DenseGATConv": (pyg.DenseGATConv(3, 2, 2), "x_batch adj_batch"),
        "accelerated pyg model": (chain, "x edges"),
        "accelerated pyg dense layer": (stock.DenseGATConv(3, 2, 2), "x_batch adj_batch"),
    }


def _dgl():
    from fastgat.bench.contenders.dgl import import_dgl

    stock = import_dgl().nn
    from fastgat.compat import dgl

    chain = user.Chain(stock.GATConv(3, 2, 2, 0.1, 0.2), stock.GATv2Conv(4, 2, 1), graph_first=True)
    return {
        "dgl.GATConv": (dgl.GATConv(3, 2, 2, 0.1, 0.2, residual=True), "dgl_graph x"),
        "dgl.GATv2Conv": (dgl.GATv2Conv(3, 2, 2, 0.1, 0.2, residual=True), "dgl_graph x"),
        "accelerated dgl model": (chain, "x dgl_graph"),
    }


def _inputs():
    adj = ((torch.rand(2, 7, 7) < 0.4) | torch.eye(7, dtype=torch.bool)).double()
    edges, x = adj[0].nonzero().T.flip(0), torch.randn(2, 7, 3, dtype=torch.float64)
    per_edge = {"edge_attr": torch.randn(edges.shape[1], 2).double(), "hops": torch.randint(1, 4, (9,))}
    return {"x": x[0], "x_batch": x, "adj": adj[0], "adj_batch": adj, "edges": edges, **per_edge}


def call(module, names, inputs):
    if "dgl_graph" in names:
        inputs = {**inputs, "dgl_graph": sys.modules["dgl"].graph(tuple(inputs["edges"]))}
    keywords = {name[:-1]: inputs[name[:-1]] for name in names.split() if name.endswith("=")}
    return module(*(inputs[name] for name in names.split() if not name.endswith("=")), **keywords)


def output_and_gradients(module, names, inputs):
    out = call(module, names, inputs)
    parameters = dict(module.named_parameters())
    upstream = torch.arange(out.numel(), dtype=out.dtype).cos().view(out.shape)
    grads = torch.autograd.grad(out, list(parameters.values()), upstream)
    return out.detach(), dict(zip(parameters, grads, strict=True))


def main(path):
    torch.manual_seed(0)
    inputs, samples = _inputs(), {}
    for name, (module, names) in (_own() | _pyg() | _dgl()).items():
        for parameter in module.double().eval().parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        if name.startswith("accelerated"):
            fastgat.accelerate(module)
        # Users save a module that has run, with whatever that left in it.
        expected = output_and_gradients(module, names, inputs)
        for layer in module.modules():
            if hasattr(layer, "inspector"):  # PyG caches its own source code there, which is not ours to ship
                layer.inspector._source_dict.clear()
        # Each is a file of its own, since opening it imports its library.
        file = io.BytesIO()
        torch.save(module, file)
        pickled = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        samples[name] = {"pickle": pickled, "inputs": names, "expected": expected}
    torch.save({"inputs": inputs, "samples": samples}, path)


if __name__ == "__main__":
    main(sys.argv[1])
