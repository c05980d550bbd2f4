"""Turn a graph's data into a task of labelling its nodes, or say why it is not one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastgat.cli.objectives import Classes, Objective, Quantity, balancing_weights
from fastgat.cli.scaling import MANY_WORDS, Scaling, checked, find_words, fit_scaling, scaled_features
from fastgat.cli.targets import Targets, about, read_targets
from fastgat.data.graph_data import MASKS, GraphData
from fastgat.data.split import proportional_split, random_split
from fastgat.distributed import shard_graph
from fastgat.graph import Graph


@dataclass(frozen=True)
class Task:
    """Features, classes numbered from 0 or a standardised quantity, and the ids of each part of the split."""

    graph: Graph
    x: Tensor
    y: Tensor
    objective: Objective
    train: Tensor
    val: Tensor
    test: Tensor
    scaling: Scaling | None
    normalized: bool
    is_tabular: bool  # The features are measures, categories or a table's few flags, and no vocabulary.
    random_split: bool
    unlabelled: dict[str, int]
    edge_values: Tensor | None = None  # what a diffusion found out about each edge, or its encoded values

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.objective.names if isinstance(self.objective, Classes) else ()

    @property
    def class_weights(self) -> tuple[float, ...] | None:
        return self.objective.weights if isinstance(self.objective, Classes) else None

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def to(self, device: torch.device) -> "Task":
        moved = {
            name: part.to(device) for name, part in vars(self).items() if isinstance(part, Tensor | Graph)
        }
        return replace(self, **moved)  # type: ignore[arg-type]


def make_task(
    data: GraphData,
    *,
    normalize: bool | None,
    seed: int,
    device: torch.device,
    task: str | None = None,
    unlabelled: list[str] | None = None,
    balance: bool = True,
    paper: bool = False,
) -> Task:
    """Check `data` and prepare it for training.

    Args:
        normalize: Scale each node's features to sum to 1 in absolute value. None does so for a bag of words,
            and standardises other numbers.
        seed: For the split, where `data` has no masks.
        task, unlabelled: As `load_graph` takes them.
        balance: Weight rare classes.
        paper: Treat any data like Cora, as checkpoint formats 1 and 2 did: no standardising, no weights.
    """
    check_one_set(data)
    targets, words = read_targets(data, task, unlabelled), find_words(data)
    has_masks = any(getattr(data, key) is not None for key in MASKS)
    is_citations = data.feature_names is None and len(words) == checked(data.x).shape[1]
    draw = random_split if (paper or is_citations) and targets.class_names else proportional_split
    masks = _given_split(data, targets) if has_masks else draw(targets.groups, seed)
    train, val, test = (mask.nonzero().flatten() for mask in masks)
    if not (len(val) and len(test)):
        raise ValueError("too few labelled nodes to split into training, validation and test sets")
    y, objective = _objective(targets, train, balance and not paper)
    scaling = fit_scaling(data, train, words, standardised=normalize is None and not paper)
    x, normalized = scaled_features(data, scaling, normalize)
    return Task(
        graph=data.graph,
        x=x,
        y=y,
        objective=objective,
        train=train,
        val=val,
        test=test,
        scaling=scaling,
        normalized=normalized,
        is_tabular=not paper and (not words or 0 < len(data.feature_names or ()) < MANY_WORDS),
        random_split=not has_masks,
        unlabelled=targets.unlabelled,
    ).to(device)


def _objective(targets: Targets, train: Tensor, balance: bool) -> tuple[Tensor, Objective]:
    y, names = targets.y, targets.class_names
    if names:
        return y, Classes(names, balancing_weights(y[train], len(names)) if balance else None)
    known = y[train].numpy()
    if known.min() == known.max():
        raise ValueError(f"all training nodes have the label {known[0]:g}, so there is nothing to learn")
    quantity = Quantity(float(known.mean()), float(known.std()))
    return ((y - quantity.mean) / quantity.std).nan_to_num().float(), quantity


def check_one_set(data: GraphData) -> None:
    if data.graph.num_src != data.graph.num_dst:
        raise ValueError("the graph is bipartite, and labelling nodes needs one set of nodes")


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


def _given_split(data: GraphData, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    y = targets.groups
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
                f"{about(targets.unlabelled)}"
            )
        for other, other_mask in masks.items():
            if shared := int((mask & other_mask).sum()):
                raise ValueError(f"{other} and {key} share {shared} node(s), which would inflate accuracy")
        masks[key] = mask
    train, val, test = masks.values()
    return train, val, test
