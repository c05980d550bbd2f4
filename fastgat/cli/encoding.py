"""How data became a model's input and output. A checkpoint keeps it, to treat new data alike."""

import argparse
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastgat.cli.objectives import Quantity
from fastgat.cli.scaling import Scaling, scaled_features
from fastgat.cli.task import Task
from fastgat.data.graph_data import GraphData, one_hot
from fastgat.data.text import whole_number
from fastgat.graph import Graph


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """Its dict has only built-in types, which `torch.load` takes with `weights_only`.

    Attributes:
        class_names: Empty if the model predicts a `quantity`.
        num_features: The width of the model's input, which `scaling` may have changed.
        feature_names: None if the features came from no table.
        one_hot_ids: The node that each feature stands for, if the table had no features.
        reversed: The edges run from a matrix's column to its row, as they did under format 1.
        columns, node_id: The options of these names, where they named columns of the training data.
        bipartite: The option of that name. Older files lack it, and had one set of nodes.
        mean_weight: Of the edges, if their weights were used.
        attr_columns, attr_mean, attr_std: Of the edges' attributes, if they were used.
    """

    class_names: list[str]
    num_features: int
    feature_names: list[str] | None
    one_hot_ids: list[str] | None
    normalized: bool
    directed: bool
    reversed: bool = False
    columns: list[str] | None = None
    node_id: str | None = None
    bipartite: bool | None = False
    mean_weight: float | None = None
    attr_columns: list[str | int] | None = None
    attr_mean: list[float] | None = None
    attr_std: list[float] | None = None
    scaling: Scaling | None = None
    quantity: Quantity | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Encoding":
        kinds = {"scaling": Scaling, "quantity": Quantity}
        return cls(
            **stored | {name: kind(**stored[name]) for name, kind in kinds.items() if stored.get(name)}
        )

    @property
    def needed_features(self) -> list[str] | None:
        """Those of `feature_names` that training did not leave out."""
        names = self.feature_names
        return [names[at] for at in self.scaling.used] if names and self.scaling else names

    @property
    def text_features(self) -> list[int]:
        """The places of the text columns among `needed_features`."""
        if self.scaling is None:
            return []
        return [place for place, column in enumerate(self.scaling.used) if column in self.scaling.categories]


def encoding_of(data: GraphData, task: Task, args: argparse.Namespace) -> Encoding:
    encoding = Encoding(
        class_names=list(task.class_names),
        num_features=task.x.shape[1],
        feature_names=None if data.feature_names is None else list(data.feature_names),
        one_hot_ids=ids_of(data) if data.feature_names == () else None,
        normalized=task.normalized,
        scaling=task.scaling,
        quantity=task.objective if isinstance(task.objective, Quantity) else None,
        directed=args.directed,
        columns=args.columns if all(isinstance(column, str) for column in args.columns or ()) else None,
        node_id=None if (args.node_id or "").isdecimal() else args.node_id,
        bipartite=args.bipartite,
    )
    if getattr(args, "edge_weight", False):
        encoding = replace(encoding, mean_weight=float(_weights(data).mean()))
        if not encoding.mean_weight:
            raise ValueError("--edge-weight needs an edge whose weight is above 0")
    if getattr(args, "edge_attr", None) is not None:
        std, mean = torch.std_mean(_attributes(data), dim=0, correction=0)
        std = std.where(std > 0, 1)
        encoding = replace(
            encoding, attr_columns=args.edge_attr, attr_mean=mean.tolist(), attr_std=std.tolist()
        )
    return encoding


def ids_of(data: GraphData) -> list[str]:
    return list(map(str, range(data.graph.num_dst) if data.node_ids is None else data.node_ids.tolist()))


def ids_as_trained(data: GraphData, encoding: Encoding) -> list[str]:
    """The nodes' ids as a model without features knows them: an edge list's 7 is its table's 007."""
    spellings = {whole_number(name): name for name in encoding.one_hot_ids or ()}
    if not spellings or None in spellings:  # Among names, 7 and 007 are two nodes.
        return ids_of(data)
    return [spellings.get(whole_number(name), name) for name in ids_of(data)]


def with_columns_as_trained(data: GraphData, encoding: Encoding) -> GraphData:
    """A table that was read with `needed_features` gets training's names, and gaps for the other columns."""
    if not (encoding.feature_names and encoding.scaling and data.x is not None):
        return data
    x = data.x.new_full((len(data.x), encoding.scaling.width), torch.nan)
    x[:, encoding.scaling.used] = data.x
    trained = dict(zip(data.feature_names or (), encoding.needed_features or (), strict=True))
    categories = {trained[name]: values for name, values in (data.categories or {}).items()}
    return replace(data, x=x, feature_names=tuple(encoding.feature_names), categories=categories)


def features(data: GraphData, ids: list[str], encoding: Encoding) -> Tensor:
    """The model's input for data to predict on, whose columns are in the order of `feature_names`."""
    if encoding.one_hot_ids is not None:  # A new node has no vector, and is judged by its neighbours.
        places = {name: index for index, name in enumerate(encoding.one_hot_ids)}
        columns = torch.tensor([places.get(name, -1) for name in ids])
        if (columns < 0).all():
            raise ValueError("the model knows nodes only by their ids, and none of them is here")
        data = replace(data, x=one_hot(columns, len(places)))
    x, _ = scaled_features(data, encoding.scaling, encoding.normalized)
    if x.shape[1] != encoding.num_features:
        raise ValueError(f"the nodes have {x.shape[1]} features, and the model takes {encoding.num_features}")
    return x


def edge_values(data: GraphData, encoding: Encoding) -> Tensor | None:
    """For each edge, the log of its relative weight and its standardised attributes, where used."""
    parts = []
    if encoding.mean_weight is not None:
        relative = _weights(data) / encoding.mean_weight
        parts.append(relative.clamp(min=torch.finfo().tiny).log().unsqueeze(1))
    if encoding.attr_mean is not None:
        attributes, width = _attributes(data), len(encoding.attr_mean)
        if attributes.shape[1] != width:
            raise ValueError(f"the edges have {attributes.shape[1]} attributes, and the model takes {width}")
        mean, std = attributes.new_tensor([encoding.attr_mean, encoding.attr_std])
        parts.append((attributes - mean) / std)
    return torch.cat(parts, dim=1).float() if parts else None


def reverse(graph: Graph) -> Graph:
    return Graph.from_edge_index(graph.edge_index.flip(0), graph.num_dst)


def _weights(data: GraphData) -> Tensor:
    if data.edge_weight is None:
        raise ValueError(
            "--edge-weight needs weights; in an edge list, name their column with --columns A,B,W"
        )
    if not (data.edge_weight.isfinite() & (data.edge_weight >= 0)).all():
        raise ValueError("--edge-weight needs finite weights of at least 0; give signed ones to --edge-attr")
    return data.edge_weight.double()


def _attributes(data: GraphData) -> Tensor:
    """The edges' attributes `[E, F]`, or their weights if the data has no attributes."""
    attributes = data.edge_weight if data.edge_attr is None else data.edge_attr
    if attributes is None or not attributes.numel():
        raise ValueError("--edge-attr needs attributes; in an edge list, name their columns: --edge-attr A,B")
    if not attributes.isfinite().all():
        raise ValueError("the edge attributes (edge_attr) hold NaN or infinity")
    return attributes.double().reshape(len(attributes), -1)
