"""Argument checks of the operators. Nothing reaches a kernel without passing them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat.backends.interface import Inputs, sum_dtype
from fastgat.backends.scores import Score
from fastgat.graph import Graph
from fastgat.graph.edge_order import COUNT_HINT, check_edge_order

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_number(number: Any, name: str) -> float:
    if type(number) is not float:
        if not isinstance(number, (float, int)) and not isinstance(number, numbers.Real):
            raise TypeError(f"{name} must be a number, got {describe(number)}")
        number = float(number)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def check_rate(rate: Any, name: str = "dropout") -> float:
    rate = check_number(rate, name)
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {rate}")
    return rate


def check_features(tensor: Any, name: str, axes: str, dims: int = 3) -> None:
    """Check the tensor that sets the dtype, device and batch shape of a call."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must be a float32, float64, float16 or bfloat16 tensor, got {describe(tensor)}"
        )
    _check_layout(tensor, name)
    if tensor.dim() < dims:
        raise ValueError(f"{name} must have shape [..., {axes}], got {list(tensor.shape)}")


def value_name_of(score: Score, inputs: Inputs) -> str:
    return score.src if score.has_channels and inputs.value is inputs.src else "value"


def check_inputs(score: Score, inputs: Inputs, graph: Graph | None) -> tuple[Inputs, int, list[int]]:
    """The inputs, cast where autocast is on, the number of targets, and the leading dimensions."""
    value, src, dst, att, term, bias, weight, attr, edge_key, edge_value = inputs
    has_channels, value_name = score.has_channels, value_name_of(score, inputs)
    channels: tuple[int, ...] = ()
    if has_channels:
        check_features(src, score.src, "N_src, H, C")
        check_features(dst, score.dst, "N_dst, H, C")
        channels = (src.shape[-1],)  # type: ignore[union-attr]
    check_features(value, value_name, "N_src, H, D")
    *batch, num_src, heads, _ = value.shape
    if graph is not None:
        check_graph(graph, value, value_name)
    if src is not None:
        src = _match(src, score.src, value, value_name, has_channels)
        if src.shape != (shape := (*batch, num_src, heads, *channels)):
            raise _shape_error(src, score.src, shape, "..., N_src, H" + ", C" * has_channels)
    if score.att:
        if not isinstance(att, Tensor):
            raise TypeError(f"{score.att} must be a tensor of shape [H, C], got {describe(att)}")
        att = _match(att, score.att, value, value_name, False)
        if att.shape != (shape := (heads, *channels)):
            raise _shape_error(att, score.att, shape, "H, C")
    if dst is not None:
        dst = _match(dst, score.dst, value, value_name, has_channels)
    is_plain, term_name = inputs.is_plain(), score.edge_term or ""
    if not is_plain:
        term = None if term is None else _match(term, term_name, value, value_name, has_channels)
        bias = None if bias is None else _match(bias, "edge_bias", value, value_name, False)
        weight = None if weight is None else _match(weight, "edge_weight", value, value_name, False)
    if attr is not None or edge_key is not None or edge_value is not None:
        attr, edge_key, edge_value = _check_edge_features(inputs, value_name)

    if graph is None:
        axes = ((dst, 2 + has_channels), (term, 3 + has_channels), (bias, 3), (weight, 3), (attr, 3))
        num_dst = _all_pairs_targets(num_src, axes)
    else:
        num_dst = graph._structure.num_dst
    if dst is not None and dst.shape != (shape := (*batch, num_dst, heads, *channels)):
        raise _shape_error(dst, score.dst, shape, "..., N_dst, H" + ", C" * has_channels)
    if not is_plain:
        edges = (num_dst, num_src) if graph is None or graph.is_dense else (graph.num_edges,)
        per_edge = ((term, term_name, channels), (bias, "edge_bias", ()), (weight, "edge_weight", ()))
        for tensor, name, tail in per_edge:
            if tensor is not None:
                _check_edge_shape(tensor, name, batch, edges, heads, tail)
                check_edge_order(graph, tensor, name, -2 - len(tail))
        if attr is not None:
            _check_rows(attr, "edge_attr", graph, batch, edges, attr.shape[-1:])
    return Inputs(value, src, dst, att, term, bias, weight, attr, edge_key, edge_value), num_dst, batch


def _check_edge_features(inputs: Inputs, value_name: str) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`edge_attr` and its two matrices, cast where autocast is on."""
    value, key, *_, attr, edge_key, edge_value = inputs
    assert key is not None
    if attr is None:
        raise ValueError(f"{'edge_value' if edge_key is None else 'edge_key'} was given without edge_attr")
    if edge_key is None and edge_value is None:
        raise ValueError("edge_attr was given, but neither edge_key nor edge_value says how it is used")
    attr = _match(attr, "edge_attr", value, value_name, False)
    if attr.dim() < 2:
        raise ValueError(f"edge_attr must have shape [..., E, F], got {list(attr.shape)}")

    def checked(matrix: Any, name: str, like: Tensor, axes: str) -> Any:  # Dynamo 2.7 cannot trace a union
        if matrix is None:
            return None
        matrix = _match(matrix, name, value, value_name, False)
        if matrix.shape != (shape := (*like.shape[-2:], attr.shape[-1])):
            raise _shape_error(matrix, name, shape, axes)
        return matrix

    return (
        attr,
        checked(edge_key, "edge_key", key, "H, C, F"),
        checked(edge_value, "edge_value", value, "H, D, F"),
    )


def check_aggregate(value: Tensor, graph: Graph | None, weight: Any) -> tuple[Tensor | None, int]:
    """The weight, cast where autocast is on, and the number of targets."""
    check_features(value, "value", "N_src, F", 2)
    *batch, num_src, _ = value.shape
    if graph is not None:
        check_graph(graph, value, "value", -2)
    if weight is not None:
        weight = _match(weight, "edge_weight", value, "value", False)
    num_dst = _all_pairs_targets(num_src, ((weight, 2),)) if graph is None else graph.num_dst
    if weight is not None:
        edges = (num_dst, num_src) if graph is None or graph.is_dense else (graph.num_edges,)
        _check_rows(weight, "edge_weight", graph, batch, edges, ())
    return weight, num_dst


def _check_layout(tensor: Tensor, name: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, got {'a nested one' if tensor.is_nested else tensor.layout}"
        )


def _match(tensor: Any, name: str, value: Tensor, value_name: str, is_feature: bool) -> Tensor:
    """Features share value's dtype. Scores may also be float32 beside half-precision values."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be a {value.dtype} tensor like {value_name}, got {describe(tensor)}")
    _check_layout(tensor, name)
    if not (tensor.is_cpu and value.is_cpu) and tensor.device != value.device:
        raise ValueError(f"{name} is on {tensor.device}, but {value_name} is on {value.device}")
    if tensor.dtype == value.dtype:
        return tensor
    dtype = value.dtype if is_feature else sum_dtype(value.dtype)
    if tensor.dtype != dtype and not torch.is_autocast_enabled(value.device.type):
        raise TypeError(f"{name} is {tensor.dtype}, but {value_name} is {value.dtype}")
    return tensor.to(dtype)


def _shape_error(tensor: Tensor, name: str, shape: tuple[int, ...], axes: str) -> ValueError:
    return ValueError(f"{name} must have shape [{axes}] = {list(shape)}, got {list(tensor.shape)}")


def check_graph(graph: Any, value: Tensor, value_name: str, axis: int = -3) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must be a Graph or None, got {describe(graph)}: "
            "make one with Graph.from_edge_index or Graph.from_adjacency"
        )
    if not (graph._given.is_cpu and value.is_cpu) and graph.device != value.device:
        raise ValueError(f"graph is on {graph.device}, but {value_name} is on {value.device}: use graph.to")
    if graph._structure.num_src != value.shape[axis]:
        raise ValueError(
            f"{value_name} of shape {list(value.shape)} has {value.shape[axis]} sources on its "
            f"{'third' if axis == -3 else 'second'} axis from the end, but graph has {graph.num_src}"
        )
    if graph.is_dense and not _broadcasts(graph.batch_shape, value.shape[:axis]):
        raise ValueError(
            f"graph's mask has the leading dimensions {list(graph.batch_shape)}, but {value_name} has "
            f"{list(value.shape[:axis])}: a mask has none, or as many, each equal or 1"
        )


def _broadcasts(lead: Sequence[int], batch: Sequence[int]) -> bool:
    pairs = zip(lead, batch, strict=False)
    return len(lead) in (0, len(batch)) and all(size == full or size == 1 for size, full in pairs)


def _all_pairs_targets(num_src: int, candidates: tuple[tuple[Tensor | None, int], ...]) -> int:
    """Without a graph, N_dst comes from the first tensor with that axis, at its distance from the end."""
    for tensor, axis in candidates:
        if tensor is not None and tensor.dim() >= axis:
            return tensor.shape[-axis]
    return num_src


def _check_rows(
    tensor: Tensor,
    name: str,
    graph: Graph | None,
    batch: list[int],
    edges: tuple[int, ...],
    tail: Sequence[int],
) -> None:
    """For a tensor with a row for each edge and no head axis. `tail` is its F, if it has one."""
    own = (*edges, *tail)
    if tensor.shape[-len(own) :] != own or not _broadcasts(tensor.shape[: -len(own)], batch):
        axes = ("E" if len(edges) == 1 else "N_dst, N_src") + ", F" * len(tail)
        leading = f", alone or after the leading dimensions {batch} (each may be 1)" if batch else ""
        found = f"got {list(tensor.shape)}{COUNT_HINT * (len(edges) == 1)}"
        raise ValueError(f"{name} must have shape [{axes}] = {list(own)}{leading}, {found}")
    check_edge_order(graph, tensor, name, -1 - len(tail))


def _check_edge_shape(
    tensor: Tensor, name: str, batch: list[int], edges: tuple[int, ...], heads: int, tail: tuple[int, ...]
) -> None:
    shape = tensor.shape
    lead = len(shape) - len(edges) - 1 - len(tail)
    head_axis = lead + len(edges)
    if not (
        lead >= 0
        and _broadcasts(shape[:lead], batch)
        and shape[lead:head_axis] == edges
        and (shape[head_axis] == heads or shape[head_axis] == 1)
        and shape[head_axis + 1 :] == tail
    ):
        axes = ("E" if len(edges) == 1 else "N_dst, N_src") + ", H" + ", C" * len(tail)
        leading = f", alone or after the leading dimensions {batch} (each may be 1)" if batch else ""
        raise ValueError(
            f"{name} must have shape [{axes}] = {[*edges, heads, *tail]} (H may be 1){leading}, "
            f"got {list(shape)}{COUNT_HINT * (len(edges) == 1)}"
        )
