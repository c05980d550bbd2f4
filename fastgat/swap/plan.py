"""What was proved about a layer, and whether that covers a given call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastgat.graph import Graph, adjacency_graph
from fastgat.swap.reach import PLAIN, Path, follow
from fastgat.swap.recipe import Rates, Recipe
from fastgat.swap.watch import Watch


class Kind(NamedTuple):
    """A kind of call. Shapes have a letter an axis; a size of 1 is special, since `squeeze()` removes it."""

    x: str
    adj: str
    dtype: str  # of the adjacency: "float", "bool" or "int"

    def __str__(self) -> str:
        return f"x [{', '.join(self.x)}] with adj [{', '.join(self.adj)}]"

    def square(self, adj: Tensor) -> Tensor:
        """`adj` as `[N, N]` or `[B, N, N]`."""
        if self.adj == "B1NN":
            return adj[:, 0]
        return adj if self.adj in ("NN", "BNN") else adj[..., 0] if self.adj == "NN1" else adj[0]


SHAPES = (
    ("NF", "NN"),
    ("BNF", "BNN"),
    ("BNF", "NN"),
    ("BNF", "1NN"),
    ("1NF", "1NN"),
    ("1NF", "NN"),
    ("BNF", "B1NN"),
    ("NF", "NN1"),
    ("BTNF", "NN"),
)


def _fits(letters: str, shape: torch.Size, sizes: dict[str, int]) -> bool:
    if len(letters) != len(shape):
        return False
    for axis, letter in enumerate(letters):
        if shape[axis] != sizes.setdefault(letter, shape[axis]) or (letter in "BTN" and shape[axis] < 2):
            return False
    return True


class Rule(NamedTuple):
    """How a layer treats one kind of call."""

    kind: Kind
    positive: bool  # edges are adj > 0 rather than adj != 0
    empty: str  # a row without edges attends to "all" nodes, to "none", or in some "other" way
    rates: tuple[Rates, Rates]  # in eval mode and in training

    def graph(self, adj: Tensor, nodes: int) -> Graph:
        graph = adjacency_graph(self.kind.square(adj), nodes, nodes, positive=self.positive)
        assert graph is not None
        return graph


class Entry(NamedTuple):
    """How the features and the adjacency get into `forward`."""

    positional: tuple[str, ...]
    defaults: tuple[tuple[str, Any], ...]  # of the other arguments
    x: str
    adj: str | None
    held: Path | None  # where the layer keeps an adjacency of its own
    size: Path | None = None  # where it keeps the number of nodes, if it works for no other

    def bind(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The features and the adjacency, or Nones if any other argument is not at its default."""
        given = {self.positional[index]: arg for index, arg in enumerate(args[: len(self.positional)])}
        given.update(kwargs)
        if len(given) != len(args) + len(kwargs):
            return None, None
        x = given.pop(self.x, None)
        adj = given.pop(self.adj or "", None) if self.held is None else follow(layer, self.held)
        for name, default in self.defaults:
            if name in given and isinstance(given[name], PLAIN) and given[name] == default:
                del given[name]
        return (None, None) if given else (x, adj)


class Plan(NamedTuple):
    entry: Entry
    recipe: Recipe
    rules: tuple[Rule, ...]
    casts: bool  # the code names float32, so it may treat other types differently
    autocast: bool  # it was proved under autocast too
    watch: Watch

    def rule(self, layer: nn.Module, x: Any, adj: Any) -> Rule | None:
        """The rule for these shapes and types, if there is one."""
        for tensor in (x, adj):
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
                return None
        dtype = "float" if adj.is_floating_point() else "bool" if adj.dtype == torch.bool else "int"
        if adj.is_complex() or not x.is_floating_point():
            return None
        for rule in self.rules:
            sizes = {"1": 1, "F": self.recipe.projection.features}
            if self.entry.size is not None:
                sizes["N"] = follow(layer, self.entry.size)
            kind = rule.kind
            if kind.dtype == dtype and _fits(kind.x, x.shape, sizes) and _fits(kind.adj, adj.shape, sizes):
                return rule
        return None

    def run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The fused result, or None if the proof does not cover this call."""
        if not self.watch.holds(layer):
            return None
        x, adj = self.entry.bind(layer, args, kwargs)
        rule = self.rule(layer, x, adj)
        if rule is None or not self._covers_types(layer, x, adj):
            return None
        graph = rule.graph(adj, x.shape[-2])
        if rule.empty == "other" and graph.has_empty_rows and not graph.in_degree.all():
            return None
        return self.recipe.fused(layer, x, graph, rule.empty == "all", rule.rates[1 if layer.training else 0])

    def _covers_types(self, layer: nn.Module, x: Tensor, adj: Tensor) -> bool:
        weight = follow(layer, self.recipe.projection.weights[0])
        if x.is_meta or adj.device != x.device or (self.casts and weight.dtype != torch.float32):
            return False
        if torch.is_autocast_enabled(x.device.type):
            return self.autocast and weight.dtype == torch.float32 and x.dtype != torch.float64
        return x.dtype == weight.dtype
