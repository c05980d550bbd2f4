"""A `Graph`, such as a block of `NeighborLoader`, as the `edge_index` of a stock layer of PyG."""

import inspect
from typing import Any

from torch import Tensor

from fastgat._torch import constant_when_compiled
from fastgat.graph import Graph
from fastgat.graph.shard import Shard


def with_listed_edges(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call of `layer`, with a `Graph` in the place of `edge_index` turned into its edges.

    A `forward` that is not PyG's own gets its arguments as they are, since it may want the `Graph`.
    """
    names = _parameters(type(layer).forward)
    given = dict(zip(names, args, strict=False)) | kwargs
    if "edge_index" not in names or not isinstance(graph := given.get("edge_index"), Graph):
        return args, kwargs
    if graph.batch_shape or isinstance(graph, Shard):
        kind = "a batch of masks" if graph.batch_shape else "a shard"
        raise ValueError(f"edge_index is {kind}, which {type(layer).__name__} does not take")
    changes: dict[str, Any] = {"edge_index": graph.edge_index}
    counts = graph.num_src, graph.num_dst
    if getattr(layer, "flow", None) != "target_to_source":
        x: Any = given.get("x")
        sides = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)
        rows = [own.shape[layer.node_dim] if _has_rows(own, layer) else None for own in sides]
        if any(own not in (None, count) for own, count in zip(rows, counts, strict=True)):
            raise ValueError(
                f"edge_index has {counts[0]} sources and {counts[1]} targets, but x has {rows[0]} and "
                f"{rows[1]}: a block takes the pair (x, x[:block.num_dst])"
            )
        # Without the targets' features, PyG takes them to be as many as the sources.
        if x is not None and sides[1] is None and counts[0] != counts[1] and given.get("size") is None:
            if "size" not in names:
                raise ValueError(f"x must hold the targets' features for {type(layer).__name__} on a block")
            changes["size"] = counts
    placed = tuple(changes.pop(name, arg) for name, arg in zip(names, args, strict=False))
    return (*placed, *args[len(placed) :]), kwargs | changes


def _has_rows(x: Any, layer: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(layer, "node_dim") and -x.dim() <= layer.node_dim < x.dim()


@constant_when_compiled
def _parameters(forward: Any) -> tuple[str, ...]:
    """The names of `forward`'s parameters after `self`. Empty unless PyG wrote it."""
    is_stock = getattr(forward, "__module__", "").startswith("torch_geometric.nn.conv.")
    return tuple(inspect.signature(forward).parameters)[1:] if is_stock else ()
