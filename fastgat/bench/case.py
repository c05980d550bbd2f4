"""What one cell of a benchmark measures."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from fastgat.bench.edges import power_law_edges
from fastgat.bench.scores import SCORES, Score
from fastgat.data import GraphData, load_graph_or_dataset, synthetic_citations
from fastgat.graph import Graph

DENSE_WORKLOADS = ("dense", "dense-layer")
# The whole training steps, with the heads, the width of a head and the dropout that define each.
STEPS = {"citations": (8, 8, 0.6), "deep": (4, 48, 0.3), "molecules": (4, 16, 0.0)}
WORKLOADS = (
    *("operator", "forward", "projected", "layer", "cold", "batches", "train"),
    *DENSE_WORKLOADS,
    *STEPS,
)
LAYER_WORKLOADS = ("layer", "cold", "batches")
DROP_INS = ("pyg", "dgl")
DROP_IN_SCORES = ("gat", "gatv2")
DTYPES = ("float32", "float64", "float16", "bfloat16")

# The name of a generated graph: its nodes, and their mean degree.
GENERATED = re.compile(r"synthetic-([1-9]\d*)x([1-9]\d*)")

IN_FEATURES = 64
BATCH_SIZE = 32
DEEP_FEATURES = 100
MOLECULES_IN_BATCH = 50


@dataclass(frozen=True)
class Pairs:
    """The graphs of a dense workload. `density` is each pair's chance of an edge; None means no mask."""

    batch: int = 32
    nodes: int = 207
    density: float | None = 0.3

    def __post_init__(self) -> None:
        if self.batch < 1 or self.nodes < 1:
            raise ValueError(f"batch and nodes must be at least 1, got {self.batch} and {self.nodes}")
        if self.density is not None and not 0 <= self.density <= 1:
            raise ValueError(f"density must be from 0 to 1, got {self.density}")

    def __str__(self) -> str:
        mask = "all pairs" if self.density is None else f"density {100 * self.density:g}%"
        return f"B={self.batch} N={self.nodes} {mask}"


@dataclass(frozen=True, kw_only=True)
class Case:
    """A workload and its parameters, as plain values from which another process rebuilds the inputs.

    `path` is a graph file, a `GENERATED` name, or None for the synthetic citation graph.
    `edge_terms` adds the score's edge terms to an operator, and edge features to a layer. With `drop_in`,
    fastgat's layer is its drop-in for that library's. A dense workload has `pairs` in place of a path.
    """

    path: str | None = None
    reading: tuple[tuple[str, Any], ...] = ()  # options of `load_graph` for `path`
    pairs: Pairs | None = None
    workload: str = "operator"
    heads: int = 8
    dim: int = 8
    dtype: str = "float32"
    dropout: float = 0.0
    score: str = "gat"
    edge_terms: bool = False
    drop_in: str | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name, choices in (("workload", WORKLOADS), ("score", SCORES), ("dtype", DTYPES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        for name in ("heads", "dim"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {self.dropout}")
        if self.workload == "train" and (self.score != "gat" or self.edge_terms):
            raise ValueError(
                "workload 'train' is pyGAT's model, which has only GAT's score and no edge terms"
            )
        if self.workload in STEPS and self.edge_terms:
            raise ValueError(f"workload {self.workload!r} is a whole model, to which no edge terms are added")
        if self.workload == "projected" and self.score != "gat":
            raise ValueError(
                "workload 'projected' is for GAT: the other scores' operators start there already"
            )
        if self.drop_in not in (None, *DROP_INS):
            raise ValueError(f"drop_in must be one of {', '.join(DROP_INS)}, got {self.drop_in!r}")
        if self.drop_in and self.workload not in LAYER_WORKLOADS:
            raise ValueError(f"a drop-in is a layer, so it has no {self.workload} workload")
        if self.drop_in == "dgl" and (self.workload == "batches" or self.edge_terms):
            raise ValueError("the DGL drop-ins are measured without batches and without edge terms")
        if self.drop_in and self.score not in DROP_IN_SCORES:
            raise ValueError(f"the drop-ins are measured with the scores {' and '.join(DROP_IN_SCORES)}")
        if self.workload == "dense-layer" and self.edge_terms:
            raise ValueError("workload 'dense-layer' has no edge terms; 'dense' has")
        if self.workload in DENSE_WORKLOADS:
            if self.path is not None:
                raise ValueError(f"workload {self.workload!r} draws its own masks, and takes no graph file")
            object.__setattr__(self, "pairs", self.pairs or Pairs())
        elif self.pairs is not None:
            raise ValueError(
                f"batch, nodes and density are for the workloads {' and '.join(DENSE_WORKLOADS)}"
            )
        _check_device(self.device)

    @property
    def spec(self) -> Score:
        return SCORES[self.score]

    @property
    def edge_dim(self) -> int | None:
        return self.spec.edge_dim if self.edge_terms else None

    def shape(self, letters: str) -> tuple[int, ...]:
        """The sizes of a shape in the notation of `scores`. A dense case's samples share edge terms."""
        nodes = self.num_nodes
        rows: tuple[int, ...] = ()
        if letters[0] == "N":
            rows = (self.batch, nodes) if self.pairs else (nodes,)
        elif letters[0] == "E":
            rows = (nodes, nodes) if self.pairs else (self.num_edges,)
        sizes = {
            "H": self.heads,
            "D": self.dim,
            "W": self.heads * self.dim,
            "I": IN_FEATURES,
            "F": self.spec.edge_dim,
        }
        return (*rows, *(sizes[letter] for letter in letters.lstrip("NE")))

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def data(self) -> GraphData:
        return load(self.path, self.reading)

    @property
    def graph_name(self) -> str:
        return str(self.pairs) if self.pairs else self.data.name

    @property
    def batch(self) -> int:
        return self.pairs.batch if self.pairs else 1

    @property
    def num_nodes(self) -> int:
        return self.pairs.nodes if self.pairs else self.data.graph.num_dst

    @property
    def num_edges(self) -> int:
        """Edges once every node has exactly one self-loop, as in every workload. Of masks, the mean."""
        if self.pairs:
            share = 1 if self.pairs.density is None else self.pairs.density
            return round(self.batch * self.num_nodes * (1 + share * (self.num_nodes - 1)))
        src, dst = self.data.graph.edge_index
        return int((src != dst).sum()) + self.num_nodes


def _check_device(name: str) -> None:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"device must be a torch device such as cpu or cuda:0, got {name!r}") from None
    module = getattr(torch, device.type, None)
    if not hasattr(module, "device_count") or (device.index or 0) >= module.device_count():  # type: ignore[union-attr]
        raise ValueError(f"device {name!r} is not available")


@lru_cache(maxsize=1)
def load(path: str | None, reading: tuple[tuple[str, Any], ...] = ()) -> GraphData:
    if sizes := GENERATED.fullmatch(path or ""):
        nodes, degree = map(int, sizes.groups())
        return GraphData(
            graph=Graph.from_edge_index(power_law_edges(nodes, nodes * degree), nodes), name=sizes[0]
        )
    data = synthetic_citations() if path is None else load_graph_or_dataset(path, **dict(reading))
    sources, targets = data.graph.num_src, data.graph.num_dst
    if sources != targets or targets == 0 or data.bipartite:
        raise ValueError(
            f"{path}: the benchmarks add self-loops, so they need one non-empty set of nodes, "
            f"but this graph has {sources} sources and {targets} targets{' of another kind' * data.bipartite}"
        )
    return data
