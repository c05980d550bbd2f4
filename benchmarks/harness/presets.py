"""The sets of cases that the project reports."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from fastgat.bench.case import DENSE_WORKLOADS, DROP_IN_SCORES, GENERATED, STEPS, Case, Pairs
from fastgat.bench.contenders import PEERS

SYNTHETIC = "synthetic"


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Every combination of these values is a case. The defaults are the suite."""

    workloads: tuple[str, ...] = ("operator", "forward", "layer", "cold")
    graphs: tuple[str, ...] = ("cora", "pubmed", "amazon_photo", "tolokers", "blogcatalog")
    shapes: tuple[tuple[int, int], ...] = ((8, 8), (8, 32))
    # The dense workloads take these, (B, N, H, D) and densities, in place of graphs and shapes.
    sizes: tuple[tuple[int, int, int, int], ...] = (
        (64, 64, 4, 16),
        (32, 207, 4, 16),
        (1, 2048, 8, 8),
        (1, 2048, 4, 64),
    )
    densities: tuple[float | None, ...] = (0.05, 0.3, 1.0)
    scores: tuple[str, ...] = ("gat",)
    dropouts: tuple[float, ...] = (0.0,)
    dtypes: tuple[str, ...] = ("float32",)
    edge_terms: bool = False
    drop_in: str | None = None
    peers: tuple[str, ...] = PEERS

    def cases(self, folder: str | None, device: str) -> list[Case]:
        """The cases, with graphs that are not paths looked up in `folder`."""
        axes = (self.workloads, self.scores, self.dtypes, self.dropouts)
        return [
            Case(
                path=path,
                pairs=pairs,
                workload=workload,
                heads=heads,
                dim=dim,
                dtype=dtype,
                dropout=dropout,
                score=score,
                edge_terms=self.edge_terms,
                drop_in=self.drop_in,
                device=device,
            )
            for workload, score, dtype, dropout in itertools.product(*axes)
            for path, pairs, (heads, dim) in self._places(workload, folder)
        ]

    def _places(
        self, workload: str, folder: str | None
    ) -> list[tuple[str | None, Pairs | None, tuple[int, int]]]:
        if workload in DENSE_WORKLOADS:
            return [
                (None, Pairs(*size[:2], share), size[2:]) for size in self.sizes for share in self.densities
            ]
        return [(_locate(graph, folder), None, shape) for graph in self.graphs for shape in self.shapes]


_DENSE = Preset(workloads=("dense",), graphs=(SYNTHETIC,), peers=("plain", "plain-compiled", "flex"))
_PYG = Preset(workloads=("layer", "cold"), scores=DROP_IN_SCORES, drop_in="pyg", peers=("pyg",))
_MOLECULES = replace(_PYG, workloads=("batches",), graphs=("mutag",))


def _step(workload: str, *graphs: str) -> Preset:
    heads, dim, dropout = STEPS[workload]
    peers = ("pyg", "pyg-compiled")
    return Preset(
        workloads=(workload,), graphs=graphs, shapes=((heads, dim),), dropouts=(dropout,), peers=peers
    )


PRESETS = {
    "citations-step": _step("citations", "cora", "citeseer", "pubmed"),
    "deep-step": _step("deep", "pubmed", "amazon_photo"),
    "molecules-step": _step("molecules", "molbace", "mutag"),
    "suite": Preset(),
    "dropout": Preset(workloads=("operator",), dropouts=(0.6,), peers=("no-dropout",)),
    "odd": Preset(workloads=("operator",), shapes=((1, 7), (3, 20), (6, 121), (4, 256))),
    "large": Preset(workloads=("operator",), graphs=("cnr_2000", "ogbl_ddi")),
    "scaling": Preset(
        workloads=("layer",),
        graphs=tuple(f"synthetic-{500 * 4**step}x10" for step in range(7)),
        shapes=((8, 8),),
        peers=("pyg", "dgl", "dense", "dense-pairwise"),
    ),
    "growth": Preset(
        workloads=("operator", "forward"),
        graphs=tuple(f"synthetic-{5 * 10**n}x20" for n in (4, 5, 6)),
        shapes=((8, 8),),
        peers=(),
    ),
    "bfloat16": Preset(workloads=("operator",), dtypes=("bfloat16",)),
    "gatv2": Preset(workloads=("operator",), scores=("gatv2",)),
    "dot": Preset(workloads=("operator",), scores=("dot",)),
    "dot-edges": Preset(workloads=("operator",), scores=("dot",), edge_terms=True),
    "edge-terms": Preset(workloads=("operator",), edge_terms=True),
    "train": Preset(
        workloads=("train",), graphs=("cora",), shapes=((8, 8),), dropouts=(0.6,), peers=("dense",)
    ),
    "pyg": _PYG,
    "molecules": _MOLECULES,
    "molecules-edges": replace(_MOLECULES, edge_terms=True),
    "dgl": Preset(workloads=("layer",), scores=DROP_IN_SCORES, drop_in="dgl", peers=("dgl",)),
    "dense": _DENSE,
    "dense-gatv2": replace(_DENSE, scores=("gatv2",), peers=("plain", "plain-compiled")),
    "dense-layer": replace(_DENSE, workloads=("dense-layer",), peers=("dense", "dense-pairwise")),
    "dense-large": replace(_DENSE, sizes=((1, 20_000, 8, 8),), densities=(0.3,), peers=()),
    "all-pairs": replace(
        _DENSE, sizes=tuple((1, 10**n, 4, 16) for n in (4, 5, 6)), densities=(None,), peers=()
    ),
}


def _locate(graph: str, folder: str | None) -> str | None:
    if graph == SYNTHETIC:
        return None
    if GENERATED.fullmatch(graph):
        return graph
    candidates = [Path(folder, f"{graph}.npz"), Path(graph)] if folder else [Path(graph)]
    for path in candidates:
        if path.exists():
            return str(path)
    where = f"and {folder} has no {graph}.npz" if folder else "and FASTGAT_DATA names no folder of graphs"
    raise FileNotFoundError(f"graph {graph!r} is not a file, {where}")
