"""Every layer of `torch_geometric.nn.conv`, stock against accelerated: forward + backward at 64 channels.

python benchmarks/pyg_layers.py path/to/pubmed.npz path/to/amazon_photo.npz
python benchmarks/pyg_layers.py --only GCNConv SAGEConv        # without a graph, on one molecule's size
"""

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.models.attentive_fp import GATEConv

import fastgat
from fastgat.bench.timing import interleave

EDGE_FEATURES, KINDS = 4, 3
TYPES = ["a", "b"], [("a", "to", "b"), ("b", "back", "a")]
# They need packages beyond PyG.
LEFT_OUT = ("SplineConv", "DynamicEdgeConv", "GravNetConv", "XConv", "FusedGATConv", "PANConv")


def _mlp(first: int, last: int) -> nn.Module:
    return nn.Sequential(nn.Linear(first, last), nn.ReLU(), nn.Linear(last, last))


def layers(c: int) -> dict[str, tuple[Callable[[], nn.Module], str]]:
    """For `c` channels, what makes each layer, and the names of its arguments among `inputs`."""
    f, h, degrees = EDGE_FEATURES, c // 4, torch.ones(8)
    plain = (
        "GCNConv",
        "SAGEConv",
        "GraphConv",
        "ResGatedGraphConv",
        "TAGConv",
        "ARMAConv",
        "SGConv",
        "MFConv",
    )
    plain += ("FeaStConv", "LEConv", "ClusterGCNConv", "FiLMConv", "EGConv", "MixHopConv", "HypergraphConv")  # type: ignore[assignment]
    attention = ("GATConv", "GATv2Conv", "TransformerConv", "SuperGATConv")
    return {
        **{name: (partial(getattr(pyg, name), c, c), "x edges") for name in plain},
        **{name: (partial(getattr(pyg, name), c, h, 4), "x edges") for name in attention},
        **{
            name: (partial(getattr(pyg, name), c, c, KINDS), "x edges kinds")
            for name in ("RGCNConv", "FastRGCNConv")
        },
        **{
            name: (getattr(pyg, name), "x edges")
            for name in ("SimpleConv", "AGNNConv", "LGConv", "WLConvContinuous")
        },
        "SAGEConv, max": (lambda: pyg.SAGEConv(c, c, "max"), "x edges"),
        "SAGEConv, SoftmaxAggregation": (
            lambda: pyg.SAGEConv(c, c, pyg.SoftmaxAggregation(learn=True)),
            "x edges",
        ),
        "ChebConv": (lambda: pyg.ChebConv(c, c, 3), "x edges"),
        "GatedGraphConv": (lambda: pyg.GatedGraphConv(c, 2), "x edges"),
        "GINConv": (lambda: pyg.GINConv(_mlp(c, c)), "x edges"),
        "GINEConv": (lambda: pyg.GINEConv(_mlp(c, c), edge_dim=f), "x edges attr"),
        "SSGConv": (lambda: pyg.SSGConv(c, c, 0.1, 2), "x edges"),
        "APPNP": (lambda: pyg.APPNP(3, 0.1), "x edges"),
        "RGATConv": (lambda: pyg.RGATConv(c, h, KINDS, heads=4), "x edges kinds"),
        "SignedConv": (lambda: pyg.SignedConv(c, c, True), "x edges edges"),
        "DNAConv": (lambda: pyg.DNAConv(c, 4), "history edges"),
        "PointNetConv": (lambda: pyg.PointNetConv(_mlp(c + 3, c)), "x pos edges"),
        "PPFConv": (lambda: pyg.PPFConv(_mlp(c + 4, c)), "x pos pos edges"),
        "PointTransformerConv": (lambda: pyg.PointTransformerConv(c, c), "x pos edges"),
        "PointGNNConv": (lambda: pyg.PointGNNConv(_mlp(c, 3), _mlp(c + 3, c), _mlp(c, c)), "x pos edges"),
        "GMMConv": (lambda: pyg.GMMConv(c, c, f, 2), "x edges attr"),
        "NNConv": (lambda: pyg.NNConv(c, 4, nn.Linear(f, 4 * c)), "x edges attr"),
        "CGConv": (lambda: pyg.CGConv(c, f), "x edges attr"),
        "EdgeConv": (lambda: pyg.EdgeConv(_mlp(2 * c, c)), "x edges"),
        "PNAConv": (lambda: pyg.PNAConv(c, c, ["mean", "max", "std"], ["identity"], degrees), "x edges"),
        "GENConv": (lambda: pyg.GENConv(c, c, norm=None), "x edges"),
        "GENConv, edge features": (lambda: pyg.GENConv(c, c, norm=None, edge_dim=f), "x edges attr"),
        "GCN2Conv": (lambda: pyg.GCN2Conv(c, 0.1), "x x edges"),
        "FAConv": (lambda: pyg.FAConv(c), "x x edges"),
        "PDNConv": (lambda: pyg.PDNConv(c, c, f, 8), "x edges attr"),
        "GeneralConv": (lambda: pyg.GeneralConv(c, c, f, attention=True), "x edges attr"),
        "GATEConv": (lambda: GATEConv(c, c, f), "x edges attr"),
        "HEATConv": (lambda: pyg.HEATConv(c, h, KINDS, KINDS, 4, f, 4, 4), "x edges node_kinds kinds attr"),
        "HeteroConv": (
            lambda: pyg.HeteroConv({kind: pyg.SAGEConv(c, c) for kind in TYPES[1]}),
            "xs edge_sets",
        ),
        "HGTConv": (lambda: pyg.HGTConv(c, c, TYPES, 4), "xs edge_sets"),
        "HANConv": (lambda: pyg.HANConv(c, c, TYPES, 4), "xs edge_sets"),
        "GPSConv": (lambda: pyg.GPSConv(c, pyg.GCNConv(c, c), 4, norm=None), "x edges batch"),
        "AntiSymmetricConv": (lambda: pyg.AntiSymmetricConv(c), "x edges"),
        "DirGNNConv": (lambda: pyg.DirGNNConv(pyg.GCNConv(c, c)), "x edges"),
    }


def inputs(edge_index: Tensor, nodes: int, c: int, dtype: torch.dtype) -> dict[str, Any]:
    count, x = edge_index.shape[1], torch.randn(nodes, c, dtype=dtype, requires_grad=True)
    return {
        "x": x,
        "edges": edge_index,
        "history": torch.randn(nodes, 2, c, dtype=dtype, requires_grad=True),
        "pos": torch.randn(nodes, 3, dtype=dtype),
        "attr": torch.rand(count, EDGE_FEATURES, dtype=dtype),
        "kinds": torch.randint(KINDS, (count,)),
        "node_kinds": torch.randint(KINDS, (nodes,)),
        "batch": torch.arange(nodes) // 32,
        "xs": dict.fromkeys(TYPES[0], x),
        "edge_sets": dict.fromkeys(TYPES[1], edge_index),
    }


def output(layer: nn.Module, args: list[Any]) -> Tensor:
    out = layer(*args)
    return torch.cat(list(out.values())) if isinstance(out, dict) else out


def seconds(layer: nn.Module, args: list[Any]) -> float:
    start = perf_counter()
    output(layer, args).sum().backward()
    return perf_counter() - start


def gain(make: Callable[[], nn.Module], args: list[Any], budget: float) -> tuple[float, str]:
    """Stock's time over the accelerated one's, and why the layer is not fused, if it is not."""
    stock = make().eval()
    fast = fastgat.accelerate(copy.deepcopy(stock), verbose=False)
    expected = output(stock, args).detach()
    torch.testing.assert_close(
        output(fast, args), expected, rtol=1e-2, atol=1e-3 * float(expected.abs().max())
    )
    seconds(fast, args)
    samples = interleave(
        {"stock": partial(seconds, stock, args), "fast": partial(seconds, fast, args)}, budget
    )
    reasons = [row.reason for row in fastgat.fusion_report(fast) if row.unfused_calls]
    return median(samples["stock"]) / median(samples["fast"]), reasons[0].partition(", at ")[
        0
    ] if reasons else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graphs", nargs="*", type=Path, help="files for fastgat.load_graph")
    parser.add_argument("--only", nargs="+", help="the names of the layers to time")
    parser.add_argument("--budget", type=float, default=0.3, help="seconds for each cell (default 0.3)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    graphs = {"molecule": (torch.randint(34, (2, 74)), 34)}
    for path in arguments.graphs:
        graph = fastgat.load_graph(path).graph
        graphs[path.stem] = graph.edge_index, graph.num_dst
    given, known, rows = [inputs(*graph, 64, torch.float32) for graph in graphs.values()], layers(64), []
    print(f"{torch.get_num_threads()} threads\n{'':<30}" + "".join(f"{name:>14}" for name in graphs))
    for name in arguments.only or sorted(known):
        make, names = known[name]
        cells = [gain(make, [own[key] for key in names.split()], arguments.budget) for own in given]
        rows.append([ratio for ratio, _ in cells])
        print(
            f"{name:<30}" + "".join(f"{ratio:14.2f}" for ratio in rows[-1]) + f"  {cells[-1][1]}", flush=True
        )
    print(
        f"{'geometric mean':<30}" + "".join(f"{geometric_mean(own):14.2f}" for own in zip(*rows, strict=True))
    )


if __name__ == "__main__":
    main()
