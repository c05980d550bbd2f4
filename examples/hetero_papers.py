"""Classify the papers of a graph of papers, authors and subjects with PyG's HGTConv, stock and accelerated.

The file holds the ACM graph of Wang, Liu, Han and Shi 2021: `paper_author` and `paper_subject` as [2, E],
the papers' words as CSR (`x_data`, `x_indices`, `x_indptr`, `x_shape`), `y`, and `train_ids`, `val_ids`
and `test_ids`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from side_by_side import Task, compare, parse
from torch import Tensor, nn
from torch_geometric.nn import HGTConv

import fastgat

WIDTH, HEADS = 64, 4


class Model(nn.Module):
    def __init__(self, words: int, classes: int, metadata: Any) -> None:
        super().__init__()
        self.embed = nn.EmbeddingBag(words, WIDTH, mode="sum", include_last_offset=True)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.layers = nn.ModuleList(HGTConv(WIDTH, WIDTH, metadata, heads=HEADS) for _ in range(2))
        self.classify = nn.Linear(WIDTH, classes)

    def forward(self, words: tuple[Tensor, ...], graphs: dict[str, fastgat.Graph], edges: Any) -> Tensor:
        papers = F.layer_norm(self.embed(*words), (WIDTH,))
        # An author or a subject starts as the mean of its papers.
        x = {"paper": papers, **{kind: fastgat.aggregate(papers, graph) for kind, graph in graphs.items()}}
        for layer in self.layers:
            x = layer(x, edges)
        return self.classify(x["paper"])


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(__doc__, "acm_hetero.npz", 20, argv)
    with np.load(arguments.file) as file:
        data = {name: torch.from_numpy(array) for name, array in file.items()}
    words, y = (data["x_indices"], data["x_indptr"], data["x_data"]), data["y"].long()
    edges, graphs = {}, {}
    for kind in ("author", "subject"):
        index = data[f"paper_{kind}"].long()
        edges["paper", "to", kind], edges[kind, "to", "paper"] = index, index.flip(0)
        graphs[kind] = fastgat.Graph.from_edge_index(index, (len(y), int(index[1].max()) + 1))
    metadata = (["paper", *graphs], list(edges))

    def scores(model: nn.Module) -> tuple[float, float]:
        is_right = (model(words, graphs, edges).argmax(1) == y).float()
        return is_right[data["val_ids"]].mean().item(), is_right[data["test_ids"]].mean().item()

    task = Task(
        make_model=lambda: Model(int(data["x_shape"][1]), int(y.max()) + 1, metadata),
        batches=lambda: [data["train_ids"]],
        loss=lambda model, ids: F.cross_entropy(model(words, graphs, edges)[ids], y[ids]),
        scores=scores,
        learning_rate=0.005,
        weight_decay=0.001,
    )
    compare(task, "accuracy", arguments.epochs, arguments.seeds)


if __name__ == "__main__":
    main()
