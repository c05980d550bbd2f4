"""Small models: two layers with a ReLU, on the graphs of molecules, proteins and citations.

Each cell times a stock model against its accelerated copy or, for our own layers, a drop-in against them.
"""

import copy
import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastgat
from fastgat.bench.agreement import compare
from fastgat.bench.case import BATCH_SIZE, IN_FEATURES
from fastgat.bench.contenders.base import Skipped, import_peer
from fastgat.bench.contenders.dgl import import_dgl
from fastgat.bench.edges import add_loops, pick_graphs
from fastgat.bench.models import as_users_code
from fastgat.bench.timing import interleave, time_once
from fastgat.bench.workload import Results, Step
from fastgat.data import GraphData

SIZES = ("molecule", "protein", "batch", "graph")
SHAPES = ((4, 16), (8, 32))
MODES = ("training", "inference", "autocast")
_PYG = ("GATConv", "GATv2Conv", "TransformerConv")
LAYERS = (*(name + edges for name in _PYG for edges in ("", "+edges")), "dgl.GATConv")

EDGE_FEATURES = 16
_RESIDUES, _NEIGHBORS = 200, 12
# More new graphs than the cache holds, so that none is found there when its turn comes again.
_POOL = 40

# For each PyG layer, ours and the names of its parameters in terms of that one's.
_OWN = {
    "GATConv": (fastgat.nn.GraphAttention, {"weight": "lin.weight"}),
    "GATv2Conv": (fastgat.nn.GraphAttentionV2, {"weight": "lin_l.weight", "weight_dst": "lin_r.weight"}),
    "TransformerConv": (
        fastgat.nn.GraphTransformer,
        {"weight": "lin_value.weight", "weight_dst": "lin_query.weight", "weight_key": "lin_key.weight"},
    ),
}


class Sample(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor


class SmallCell(NamedTuple):
    size: str
    layer: str
    heads: int
    dim: int
    mode: str
    baseline: float | None = None  # median seconds of the stock model, or of the drop-in
    ours: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return None if self.baseline is None or self.ours is None else self.baseline / self.ours


def samples(size: str, graph: GraphData, molecules: GraphData | None) -> list[Sample]:
    """A size's graphs with random features. Without a collection of `molecules`, they are generated."""
    generator = torch.Generator().manual_seed(0)

    def draw() -> tuple[int, Tensor]:
        if size == "graph":
            return graph.graph.num_dst, graph.graph.edge_index
        if size == "protein":
            return _RESIDUES, _protein(generator)
        count = 1 if size == "molecule" else BATCH_SIZE
        if molecules is None:
            return _molecules(count, generator)
        if molecules.batch is None:
            raise ValueError(f"molecules must be a collection of graphs, but {molecules.name} is one graph")
        nodes, _, edge_index = pick_graphs(molecules.batch, molecules.graph.edge_index, count, generator)
        return int(nodes.sum()), edge_index

    random = functools.partial(torch.randn, generator=generator)
    graphs = [draw() for _ in range(1 if size == "graph" else _POOL)]
    return [
        Sample(random(n, IN_FEATURES), edges, random(edges.shape[1], EDGE_FEATURES)) for n, edges in graphs
    ]


def measure(
    size: str,
    pool: Sequence[Sample],
    layer: str,
    shape: tuple[int, int],
    modes: Sequence[str],
    budget: float,
    own: bool,
) -> Iterator[SmallCell]:
    """One cell for each mode, timed for `budget` seconds. With `own`, of a drop-in and our own layer."""
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            models = (_own_models if own else _stock_models)(layer, *shape)
    except Skipped as reason:
        yield from (SmallCell(size, layer, *shape, mode, note=f"skipped: {reason}") for mode in modes)
        return
    expected, actual = (_step(model, layer, pool, "compared").once() for model in models)
    compare(actual, expected, "float32", f"the two models of {layer}")
    for mode in modes:
        steps = [_step(model, layer, pool, mode) for model in models]
        note = ""
        try:
            steps[0].once()
        except Exception as error:
            if mode != "autocast":
                raise
            # DGL's kernels refuse the mixed dtypes that autocast gives them on a CPU.
            note = f"the stock model ran in float32, as it raises {type(error).__name__} under autocast"
            steps[0] = _step(models[0], layer, pool, "training")
            steps[0].once()
        steps[1].once()
        timers = {str(i): functools.partial(time_once, step, "cpu") for i, step in enumerate(steps)}
        baseline, ours = map(statistics.median, interleave(timers, budget).values())
        yield SmallCell(size, layer, *shape, mode, baseline, ours, note)


def _stock_models(layer: str, heads: int, dim: int) -> tuple[nn.Module, nn.Module]:
    if layer.startswith("dgl."):
        conv = import_dgl().nn.GATConv
        stock = as_users_code().TwoLayers(
            lambda n: conv(n, dim, heads), heads * dim, lambda f, x, g, _: f(g, x).flatten(1)
        )
    else:
        stock = _pyg_model(import_peer("torch_geometric.nn"), layer, heads, dim)
    return stock, fastgat.accelerate(copy.deepcopy(stock), verbose=False)


def _pyg_model(library: Any, layer: str, heads: int, dim: int, **options: Any) -> Any:
    name, has_edges, _ = layer.partition("+")
    make = functools.partial(getattr(library, name), edge_dim=EDGE_FEATURES if has_edges else None, **options)
    return as_users_code().TwoLayers(
        lambda n: make(n, dim, heads), heads * dim, lambda f, *inputs: f(*inputs)
    )


def _own_models(layer: str, heads: int, dim: int) -> tuple[nn.Module, nn.Module]:
    """A drop-in and our own layer with the same weights, and without the parts that only one of them has."""
    name, has_edges, _ = layer.partition("+")
    if name not in _OWN:
        raise Skipped("fastgat.nn takes no DGL graph")
    is_dot, (kind, names) = name == "TransformerConv", _OWN[name]
    unshared = {"root_weight": False} if is_dot else {}
    drop_in = _pyg_model(import_peer("fastgat.compat.pyg"), layer, heads, dim, bias=False, **unshared)
    make = functools.partial(kind, edge_dim=EDGE_FEATURES if has_edges else None, self_loops=not is_dot)
    own = as_users_code().TwoLayers(
        lambda n: make(n, dim, heads, bias=False), heads * dim, lambda f, x, g, attr: f(x, g, edge_attr=attr)
    )
    for ours, theirs in ((own.first, drop_in.first), (own.second, drop_in.second)):
        state = theirs.state_dict()
        if name == "GATConv":
            state["att"] = torch.cat([state["att_src"], state["att_dst"]])
        for key, parameter in ours.named_parameters():
            parameter.detach().copy_(
                state[{"weight_edge": "lin_edge.weight", **names}.get(key, key)].squeeze(0)
            )
    return drop_in, own


def _step(model: nn.Module, layer: str, pool: Sequence[Sample], mode: str) -> Step:
    """A step on the pool's next graph. The mode "compared" trains, and also gives the gradient of x."""
    turns, current = itertools.cycle(pool), dict[str, Any]()

    def setup() -> None:
        x, graph, attr = next(turns)
        if layer.startswith("dgl."):
            is_kept = len(pool) == 1 and current
            graph = current["inputs"][1] if is_kept else import_dgl().graph(tuple(add_loops(graph, len(x))))
        x = x.clone().requires_grad_() if mode == "compared" else x
        current["inputs"] = x, graph, attr if layer.endswith("+edges") else None
        current["upstream"] = x[:, :1].detach()
        model.train(mode != "inference").zero_grad()

    def run() -> Results:
        if mode == "inference":
            with torch.no_grad():
                return {"output": model(*current["inputs"])}
        if mode == "autocast":
            with torch.autocast("cpu", torch.bfloat16):
                out = model(*current["inputs"])
        else:
            out = model(*current["inputs"])
        out.backward(current["upstream"].to(out.dtype).expand_as(out))
        return {"output": out, **({"gradient of x": current["inputs"][0].grad} if mode == "compared" else {})}

    return Step(run, setup)


def _protein(generator: torch.Generator) -> Tensor:
    """Each residue of a random chain has its nearest ones as sources."""
    places = torch.randn(_RESIDUES, 3, generator=generator).cumsum(0)
    nearest = torch.cdist(places, places).topk(_NEIGHBORS + 1, largest=False).indices[:, 1:]
    return torch.stack([nearest.flatten(), torch.arange(_RESIDUES).repeat_interleave(_NEIGHBORS)])


def _molecules(count: int, generator: torch.Generator) -> tuple[int, Tensor]:
    """Chains of 20 to 40 atoms, in which every tenth atom closes a ring of six."""
    bonds, first = [], 0
    for atoms in torch.randint(20, 41, (count,), generator=generator).tolist():
        chain, rings = first + torch.arange(atoms - 1), first + torch.arange(0, atoms - 5, 10)
        bonds += [torch.stack([chain, chain + 1]), torch.stack([rings, rings + 5])]
        first += atoms
    edges = (
        torch.randperm(first, generator=generator)[torch.cat(bonds, 1)] if count == 1 else torch.cat(bonds, 1)
    )
    return first, torch.cat([edges, edges.flip(0)], 1)
