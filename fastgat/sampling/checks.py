"""Argument checks of the samplers. Nothing reaches a kernel without passing them."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastgat._memory import available_host_memory
from fastgat._runtime import cpu_missing, cpu_module, describe
from fastgat.graph import Graph
from fastgat.graph.edge_order import COUNT_HINT, check_edge_order
from fastgat.graph.structure import MAX_COUNT
from fastgat.ops.checks import check_number

ALL = -1  # the fanout that takes every edge

# Within this range, no sum of biased weights overflows or vanishes.
_BIAS_RANGE = 1e100
# Asking the system for its free memory would slow a mini-batch down, so this much is taken for granted.
_GRANTED_BYTES = 64 << 20
# What an edge of a result takes at the peak: five int32 arrays, and a value with its temporary copy.
EDGE_BYTES = 32


def check_graph(graph: Any, caller: str, *, bipartite: bool = False) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a Graph, such as Graph.from_edge_index makes, got {describe(graph)}")
    if graph.batch_shape:
        raise ValueError(f"{caller} takes one graph, but graph has batch_shape {list(graph.batch_shape)}")
    if not bipartite and graph.num_src != graph.num_dst:
        raise ValueError(
            f"{caller} follows one edge after another, so graph cannot be bipartite, but it has "
            f"{graph.num_src} sources and {graph.num_dst} targets: number both sides in one range"
        )
    if graph.device.type == "meta":
        raise ValueError("graph is on the meta device, so it holds no edges")
    if cpu_module is None:
        raise RuntimeError(f"{caller} needs the compiled CPU module, but {cpu_missing}")


def check_integer(number: Any, name: str, least: int, most: int | None = None) -> int:
    try:
        if isinstance(number, bool) or getattr(number, "dtype", None) in (torch.bool, np.bool_):
            raise TypeError
        number = operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {number!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most:,}, got {number:,}")
    return number


def check_fanout(fanout: Any, name: str) -> int:
    """The fanout as an int, with `ALL` for None.

    One past the limit on edges is capped, to fit a C++ integer.
    """
    return ALL if fanout is None else min(check_integer(fanout, name, ALL), MAX_COUNT + 1)


def check_bias(number: Any, name: str) -> float:
    number = check_number(number, name)
    if not 1 / _BIAS_RANGE <= number <= _BIAS_RANGE:
        raise ValueError(f"{name} must be positive, from {1 / _BIAS_RANGE} to {_BIAS_RANGE}, got {number}")
    return number


def _host_tensor(values: Any, name: str) -> Tensor:
    """A tensor, an array or a list of numbers, as a tensor on the host."""
    if not isinstance(values, Tensor):
        try:
            return torch.from_numpy(np.array(values))
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be a tensor or a list of numbers, got {describe(values)}") from None
    if values.layout != torch.strided or values.is_meta:
        raise TypeError(f"{name} must be a dense tensor with data, got {values.layout} on {values.device}")
    return values.detach().cpu()


def check_nodes(nodes: Any, name: str, num_nodes: int) -> Tensor:
    """A private int32 list of the nodes that ids or a boolean mask select. None selects all."""
    if nodes is None:
        return torch.arange(num_nodes, dtype=torch.int32, device="cpu")
    nodes = _host_tensor(nodes, name)
    if nodes.dim() != 1:
        raise ValueError(f"{name} must have one dimension, got shape {list(nodes.shape)}")
    if nodes.dtype == torch.uint8 and len(nodes):
        # Torch's indexing reads uint8 as a mask, and NumPy's as ids. A value above 1 rules out a mask.
        is_binary = bool((nodes <= 1).all())
        if is_binary and len(nodes) == num_nodes:
            nodes = nodes.bool()
        elif is_binary or len(nodes) == num_nodes:
            raise TypeError(f"{name} is uint8, which may mean a mask or ids: convert it to bool or to int64")
    if nodes.dtype == torch.bool:
        if len(nodes) != num_nodes:
            raise ValueError(f"{name} is a mask of {len(nodes)} entries, but graph has {num_nodes} nodes")
        return nodes.nonzero().flatten().int()
    if len(nodes):
        if nodes.is_floating_point() or nodes.is_complex():
            raise TypeError(f"{name} must hold integer ids or a boolean mask, got {describe(nodes)}")
        nodes = nodes.long()
        low, high = nodes.aminmax()
        if int(low) < 0 or int(high) >= num_nodes:
            at = int(((nodes < 0) | (nodes >= num_nodes)).nonzero()[0])
            raise IndexError(
                f"{name}[{at}] is node id {int(nodes[at])}, but there are {num_nodes} nodes, numbered from 0"
            )
    return nodes.int().contiguous()


def check_weight(weight: Any, graph: Graph) -> Tensor | None:
    """The weights `[E]` on the host, in the order of `graph.edge_index`."""
    if weight is None:
        return None
    weight = _host_tensor(weight, "weight")
    if weight.is_complex():
        raise TypeError(f"weight must be real, got {describe(weight)}")
    if graph.is_dense and weight.shape == (graph.num_dst, graph.num_src):
        src, dst = graph.edge_index.cpu()
        return weight[dst, src]
    if weight.shape != (graph.num_edges,):
        matrix = f" or [{graph.num_dst}, {graph.num_src}]" if graph.is_dense else ""
        loops = ", added loops included" if graph._looped else ""
        raise ValueError(
            f"weight must have a value for each edge{loops}, so shape [{graph.num_edges}]{matrix}, "
            f"got {list(weight.shape)}{'' if graph.is_dense else COUNT_HINT}"
        )
    check_edge_order(graph, weight, "weight", 0)
    return weight


def check_weight_values(weight: Tensor) -> None:
    is_valid = (weight >= 0) & weight.isfinite()
    if not is_valid.all():
        at = int((~is_valid).nonzero()[0])
        raise ValueError(f"weight must be finite and not negative, but edge {at} has {float(weight[at])}")


def room(wanted: int, item_bytes: int, most: int | None = MAX_COUNT) -> int:
    """How many of `wanted` items fit in the host's memory and, unless `most` says otherwise, in int32."""
    if wanted * item_bytes > _GRANTED_BYTES:
        wanted = min(wanted, available_host_memory() // item_bytes)
    return wanted if most is None else min(wanted, most)


def too_many_edges(limit: int, remedy: str) -> ValueError:
    bound = "a Graph can hold" if limit == MAX_COUNT else "fit in the available memory"
    return ValueError(f"the result would have more than the {limit:,} edges that {bound}: {remedy}")
