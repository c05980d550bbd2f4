"""Products of features with a weight [out, in], as in `torch.nn.Linear`, each by the fastest means.

Features that are sparse or mostly zeros are multiplied by `aggregate`. Large dense ones on the CPU get their
results in huge pages, since a fresh result in ordinary ones costs a fault for every 4 kB of it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._torch import is_eager, is_traced
from fastgat.backends import plan, selection
from fastgat.backends.cpu.features import non_zeros, product
from fastgat.backends.layer import LayerInputs, LayerSpec
from fastgat.backends.native import DTYPES
from fastgat.backends.scores import ADDITIVE
from fastgat.graph import Graph, cache
from fastgat.graph.graph import edge_graph
from fastgat.graph.onnx import is_exporting_onnx
from fastgat.ops.aggregate import aggregate
from fastgat.ops.differentiable import Operation, needs_gradients
from fastgat.ops.dropout import draw_seed, drop_at, feature_dropout
from fastgat.ops.eager import EagerCall, run, suits_cpu

_SAMPLED_ROWS = 16
# A larger sparse matrix would push the graphs themselves out of their cache.
_MAX_CACHED_ENTRIES = 1 << 21

# A matrix as a graph from its columns to its rows, and its edges' weights.
_Listed = tuple[Graph, Tensor]


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for dense or sparse `x`."""
    if listed := _listed(x, weight):
        return _listed_product(listed, weight, bias).to(_result_dtype(x))
    if x.layout == torch.strided:
        return _dense_product(x, weight, bias)
    # Sparse products in half precision are missing for some layouts and sum in halves for the others.
    dtype, wide = _result_dtype(x), torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        out = torch.sparse.mm(x.to(wide), weight.t().to(wide).contiguous())
    return (out if bias is None else out + bias).to(dtype)


def project_large(inputs: LayerInputs, spec: LayerSpec, num_dst: int) -> LayerInputs:
    """With those projections applied that the native layer would do more slowly, or not at all."""
    tensors = list(inputs)
    listings: dict[int, _Listed | None] = {}  # each of the two inputs is listed once
    for first, is_of_targets in ((2, False), (5, False), (8, True), (11, True)):  # each weight's place
        side = 1 if is_of_targets and inputs.x_dst is not None else 0
        x, weight, bias = tensors[side], tensors[first], tensors[first + 1]
        # GAT needs only scores of the queries, and a slice would have to be listed on its own.
        if x is None or weight is None or (first == 8 and spec.score == ADDITIVE.name):
            continue
        if is_of_targets and x.shape[0] != num_dst:
            continue
        if side not in listings:
            listings[side] = _listed(x, weight)
        elif listings[side] and x.layout == torch.strided and not _is_finite(weight):
            listings[side] = None
        if listed := listings[side]:
            rows = _listed_product(listed, weight, bias)
            rows = rows if x.layout == torch.strided else rows.to(_result_dtype(x))
        elif x.layout != torch.strided or plan.is_for_the_library(x.shape[0], weight):
            rows = (_dense_product if x.layout == torch.strided else project)(x, weight, bias)
        else:
            continue
        tensors[first], tensors[first + 1], tensors[first + 2] = None, None, rows
    return LayerInputs(*tensors)


def dropped_for(x: Tensor, weight: Tensor, rate: float) -> Tensor:
    """`feature_dropout(x, rate)`, but as a sparse matrix if `project` would list its non-zeros anyway."""
    if not rate or x.layout != torch.strided or (entries := _few_entries(x, weight)) is None:
        return feature_dropout(x, rate)
    indices = entries[0].flip(0).long()
    positions = indices[0] * x.shape[1] + indices[1]
    values = drop_at(entries[1], positions, draw_seed(x.device), rate)
    return torch.sparse_coo_tensor(indices, values, x.shape, is_coalesced=True, check_invariants=False)


def score_matrix(att: Tensor) -> Tensor:
    """Lay attention vectors `[..., H, D]` out in blocks `[K·H, H·D]`, so that scoring is one product.

    The product replaces `(value * att).sum(-1)`, which writes and reads a tensor of `value`'s size
    for each of the K vectors, forward and backward.
    """
    heads, width = att.shape[-2:]
    if heads == 1:  # The general form gives the gradient strides that make DDP warn.
        return att.reshape(-1, width)
    if is_exporting_onnx():  # which lacks `diag_embed`
        return (att.unsqueeze(-3) * torch.eye(heads).to(att).unsqueeze(-1)).reshape(-1, heads * width)
    return torch.diag_embed(att.mT, dim1=-3, dim2=-2).reshape(-1, heads * width)


def _result_dtype(x: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def _listed_product(listed: _Listed, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = aggregate(weight.t(), listed[0], "sum", edge_weight=listed[1])
    return out if bias is None else out.add_(bias)


def _listed(x: Tensor, weight: Tensor) -> _Listed | None:
    """Where `aggregate` beats a dense product, or torch's sparse one."""
    if x.layout == torch.strided:
        if (entries := _few_entries(x, weight)) is None:
            return None
        return edge_graph(entries[0], x.shape[::-1], self_loops=False, cached=False, name="x"), entries[1]
    if not _suits_kernels(x, weight):
        return None
    # Dropout changes the values from step to step, but not their places, which the cache knows.
    entries = x.to_sparse_coo().coalesce()
    edge_index, values = entries.indices().flip(0), entries.values()
    cache.stands_for(edge_index, x)
    cached = len(values) <= _MAX_CACHED_ENTRIES
    return edge_graph(edge_index, x.shape[::-1], self_loops=False, cached=cached, name="x"), values


def _suits_kernels(x: Tensor, weight: Tensor) -> bool:
    if x.requires_grad or is_traced() or x.numel() < plan.MIN_LISTED_ELEMENTS:
        return False
    if x.dim() != 2 or not x.is_cpu or not is_eager(x, weight):
        return False
    if weight.shape[1] != x.shape[1] or x.dtype != weight.dtype or not weight.is_cpu:
        return False
    return selection.select("cpu") == "cpu"


def _few_entries(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """The `non_zeros` of a constant `x` that is mostly zeros, as bags of words are."""
    if not _suits_kernels(x, weight) or x.shape[1] < plan.MIN_LISTED_COLUMNS or x.dtype not in DTYPES:
        return None
    density = plan.listed_density(len(weight))
    sample = x[:: max(len(x) // _SAMPLED_ROWS, 1)]
    if sample.count_nonzero() > 2 * density * sample.numel() or not _is_finite(weight):
        return None
    return non_zeros(x, int(density * x.numel()))


def _is_finite(weight: Tensor) -> bool:
    """A dense product spreads a weight's NaN or infinity to every row, also through the zeros of x."""
    return math.isfinite(weight.detach().sum())


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


def _dense_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_traced() or x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        return F.linear(x, weight, bias)
    is_large = plan.is_large_product(x.shape[:-1].numel(), weight)
    if not (is_large and suits_cpu(x, weight, bias) and (bias is None or bias.shape == weight.shape[:1])):
        return F.linear(x, weight, bias)
    if not weight.requires_grad and needs_gradients((x, bias)):  # torch then does not save x
        return F.linear(x, weight, bias)
    out = run(_LINEAR, EagerCall(_Inputs(x.flatten(0, -2), weight, bias)))
    return out if x.dim() == 2 else out.unflatten(0, x.shape[:-1])


def _backward(call: EagerCall, saved: Any, upstream: Sequence[Any], needed: Sequence[bool]) -> Any:
    (x, weight, _), (d_out,) = call.inputs, upstream
    d_x, d_weight = (
        product(d_out, weight) if needed[0] else None,
        product(d_out.t(), x) if needed[1] else None,
    )
    return d_x, d_weight, d_out.sum(0) if needed[2] else None


_LINEAR = Operation(
    "linear",
    EagerCall,
    _Inputs,
    num_results=1,
    num_saved=0,
    reference=lambda call: (F.linear(*call.inputs),),
    forward=lambda call, saving: ((product(call.inputs.x, call.inputs.weight.t(), call.inputs.bias),), ()),
    backward=_backward,
)
