"""Turn a graph's data into a node classification task, or say why it is not one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgat.data.graph_data import MASKS, GraphData, csr_features
from fastgat.data.split import random_split
from fastgat.distributed import shard_graph
from fastgat.graph import Graph

# Features stored dense count as a bag of words up to this share of non-zeros. Pubmed has a tenth.
_BAG_OF_WORDS_DENSITY = 0.2


@dataclass(frozen=True)
class Task:
    """Features, classes numbered from 0, and the ids of the nodes in each part of the split."""

    graph: Graph
    x: Tensor
    y: Tensor
    class_names: tuple[str, ...]
    train: Tensor
    val: Tensor
    test: Tensor
    normalized: bool
    random_split: bool
    edge_values: Tensor | None = None  # what a diffusion found out about each edge, or its encoded values

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def to(self, device: torch.device) -> "Task":
        moved = {
            name: part.to(device) for name, part in vars(self).items() if isinstance(part, Tensor | Graph)
        }
        return replace(self, **moved)  # type: ignore[arg-type]


def make_task(data: GraphData, *, normalize: bool | None, seed: int, device: torch.device) -> Task:
    """Check `data` and prepare it for training.

    Args:
        normalize: Scale each node's features to sum to 1 in absolute value. None does so for a bag of words.
        seed: For the split, where `data` has no masks.
    """
    check_one_set(data)
    y, class_names = _classes(data)
    x, normalized = scaled_features(data.x, normalize)
    has_masks = any(getattr(data, key) is not None for key in MASKS)
    train, val, test = _given_split(data, y) if has_masks else random_split(y, seed)
    if not (val.any() and test.any()):
        raise ValueError("too few labelled nodes to split into training, validation and test sets")
    return Task(
        graph=data.graph.to(device),
        x=x.to(device),
        y=y.to(device),
        class_names=class_names,
        train=train.nonzero().flatten().to(device),
        val=val.nonzero().flatten().to(device),
        test=test.nonzero().flatten().to(device),
        normalized=normalized,
        random_split=not has_masks,
    )


def check_one_set(data: GraphData) -> None:
    if data.graph.num_src != data.graph.num_dst:
        raise ValueError("the graph is bipartite, and node classification needs one set of nodes")


def own_part(task: Task, partition: Tensor | None) -> Task:
    """This rank's shard of `task`, with nodes numbered by their place in it."""
    shard = shard_graph(task.graph, partition).to(task.y.device)
    nodes = shard.nodes
    split: Any = {
        name: torch.isin(nodes, getattr(task, name)).nonzero().flatten() for name in ("train", "val", "test")
    }
    values = None if task.edge_values is None else task.edge_values[shard.edge_ids]
    return replace(
        task, graph=shard, x=take_rows(task.x, nodes), y=task.y[nodes], edge_values=values, **split
    )


def read_partition(path: str) -> Tensor:
    """A rank for each node, one on a line, as METIS writes them."""
    try:
        return torch.tensor([int(word) for word in Path(path).read_text().split()], dtype=torch.int64)
    except (ValueError, RuntimeError):
        raise ValueError(f"{path}: a partition has one whole number for each node, its rank") from None


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, also of a CSR matrix."""
    if x.layout == torch.strided:
        return x[rows]
    begin = x.crow_indices()[rows]
    counts = x.crow_indices()[rows + 1] - begin
    ptr = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    shift = (begin - ptr[:-1]).repeat_interleave(counts)
    slots = shift + torch.arange(len(shift), device=x.device)
    entries = (x.col_indices()[slots], x.values()[slots])
    return torch.sparse_csr_tensor(ptr, *entries, (len(rows), x.shape[1]), check_invariants=False)


def _classes(data: GraphData) -> tuple[Tensor, tuple[str, ...]]:
    """Number the labels from 0 without gaps. An unlabelled node, negative or NaN in the file, gets -1."""
    if data.y is None:
        advice = (
            "name their column with --label" if data.feature_names is not None else "give them with --nodes"
        )
        raise ValueError(f"there are no labels (y) to train on; {advice}")
    if len(data.y) != data.graph.num_dst:
        raise ValueError("y labels whole graphs, and train classifies nodes")
    if data.y.numel() != len(data.y):
        raise ValueError(f"y has shape {list(data.y.shape)}, and train needs one class for each node")
    y = data.y.flatten()
    labelled = y >= 0
    if (y[labelled] % 1 != 0).any():
        raise ValueError("y holds fractions, and train needs whole numbers for classes")
    names, classes = y[labelled].unique(return_inverse=True)
    if len(names) < 2:
        raise ValueError(
            f"train needs at least two classes, and y has {len(names)}; a negative label is none"
        )
    class_names = data.class_names or tuple(str(int(name)) for name in names.tolist())
    return torch.full(y.shape, -1).masked_scatter(labelled, classes), class_names


def scaled_features(x: Tensor | None, normalize: bool | None) -> tuple[Tensor, bool]:
    """The features as a model gets them, and whether they were normalised."""
    if x is None or x.shape[1] == 0:
        raise ValueError("there are no node features (x); for a file of edges, give them with --nodes")
    stored_dense = x.layout == torch.strided
    values = x if stored_dense else x.values()
    if not values.isfinite().all():
        raise ValueError("the node features (x) hold NaN or infinity")
    sparse = not stored_dense or int(x.count_nonzero()) <= _BAG_OF_WORDS_DENSITY * x.numel()
    if normalize is None:
        normalize = sparse and bool((values >= 0).all())

    tiny = torch.finfo(x.dtype).tiny  # A node with no features keeps its zeros.
    if not sparse:
        return x / x.abs().sum(dim=1, keepdim=True).clamp(min=tiny) if normalize else x, normalize
    entries = x.to_sparse_coo().coalesce()
    (rows, columns), values = entries.indices(), entries.values()
    if normalize:
        values = values / values.new_zeros(len(x)).index_add(0, rows, values.abs()).clamp(min=tiny)[rows]
    return csr_features(rows, columns, values, (x.shape[0], x.shape[1])), normalize


def _given_split(data: GraphData, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    masks: dict[str, Tensor] = {}
    shapes = {getattr(getattr(data, key), "shape", None) for key in MASKS}
    for key in MASKS:
        mask = getattr(data, key)
        if mask is None:
            raise ValueError(f"{key} is missing; give all three masks, or none for a random split")
        if mask.dim() == 2 and mask.numel() and len(shapes) == 1:  # Of several public splits, the first.
            mask = mask[:, 0]
        if mask.numel() != len(y):
            raise ValueError(f"{key} has shape {list(mask.shape)}, and train needs one split: [{len(y)}]")
        mask = mask.flatten()
        if not mask.any():
            raise ValueError(f"{key} selects no node; a split needs train, val and test nodes")
        if unlabelled := int((y[mask] < 0).sum()):
            raise ValueError(
                f"{key} selects {unlabelled} node(s) that have no label; leave them out of the split"
            )
        for other, other_mask in masks.items():
            if shared := int((mask & other_mask).sum()):
                raise ValueError(f"{other} and {key} share {shared} node(s), which would inflate accuracy")
        masks[key] = mask
    train, val, test = masks.values()
    return train, val, test
