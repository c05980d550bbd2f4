"""From node features to the values and scores that the operators take.

Weights are `[H·D, F]`, as in `torch.nn.Linear`, with the D rows of each head together.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._torch import is_traced, is_transformed
from fastgat.backends import selection
from fastgat.backends.cpu.features import non_zeros
from fastgat.backends.native import DTYPES
from fastgat.graph import Graph, cache
from fastgat.graph.graph import edge_graph
from fastgat.ops import aggregate, feature_dropout
from fastgat.ops.dropout import draw_seed, drop_at
from fastgat.ops.linear import linear

# Listing the non-zeros of a dense matrix pays if it is this large and wide, and at most this share of it is
# not zero. A dense product takes longer for each output, so the share grows with them, up to a limit.
_MIN_ELEMENTS, _MIN_COLUMNS = 1 << 18, 128
_LEAST_DENSITY, _DENSITY_PER_OUTPUT, _MAX_DENSITY = 0.03, 0.002, 0.12
_SAMPLED_ROWS = 16
# A larger sparse matrix would push the graphs themselves out of their cache.
_MAX_CACHED_ENTRIES = 1 << 21


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for dense or sparse `x`."""
    if listed := _listed(x, weight):
        out = aggregate(weight.t(), listed[0], "sum", edge_weight=listed[1])
        return out if bias is None else out + bias
    if x.layout == torch.strided:
        return linear(x, weight, bias)
    device = x.device.type
    autocast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    # Sparse products in half precision are missing for some layouts and sum in halves for the others.
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(device, enabled=False):
        out = torch.sparse.mm(x.to(wide), weight.t().to(wide).contiguous())
    return (out if bias is None else out + bias).to(dtype)


def dropped_for(x: Tensor, weight: Tensor, rate: float) -> Tensor:
    """`feature_dropout(x, rate)`, but as a sparse matrix if `project` would list its non-zeros anyway."""
    if not rate or x.layout != torch.strided or (entries := _few_entries(x, weight)) is None:
        return feature_dropout(x, rate)
    indices = entries[0].flip(0).long()
    positions = indices[0] * x.shape[1] + indices[1]
    values = drop_at(entries[1], positions, draw_seed(x.device), rate)
    return torch.sparse_coo_tensor(indices, values, x.shape, is_coalesced=True, check_invariants=False)


def _listed(x: Tensor, weight: Tensor) -> tuple[Graph, Tensor] | None:
    """x as a graph from columns to rows and its edges' weights, where `aggregate` beats torch's product."""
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
    if x.requires_grad or is_traced() or x.numel() < _MIN_ELEMENTS:
        return False
    if (
        x.dim() != 2
        or not x.is_cpu
        or is_traced(x, weight)
        or is_transformed()
        or weight.shape[1] != x.shape[1]
    ):
        return False
    if x.dtype != weight.dtype or not weight.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    return selection.select("cpu") == "cpu"


def _few_entries(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """The `non_zeros` of a constant `x` that is mostly zeros, as bags of words are."""
    if not _suits_kernels(x, weight) or x.shape[1] < _MIN_COLUMNS or x.dtype not in DTYPES:
        return None
    density = min(max(_LEAST_DENSITY, _DENSITY_PER_OUTPUT * len(weight)), _MAX_DENSITY)
    sample = x[:: max(len(x) // _SAMPLED_ROWS, 1)]
    if sample.count_nonzero() > 2 * density * sample.numel():
        return None
    return non_zeros(x, int(density * x.numel()))


def score_matrix(att: Tensor) -> Tensor:
    """Lay attention vectors `[..., H, D]` out in blocks `[K·H, H·D]`, so that scoring is one product.

    The product replaces `(value * att).sum(-1)`, which writes and reads a tensor of `value`'s size
    for each of the K vectors, forward and backward.
    """
    heads, width = att.shape[-2:]
    if heads == 1:  # The general form gives the gradient strides that make DDP warn.
        return att.reshape(-1, width)
    return torch.diag_embed(att.mT, dim1=-3, dim2=-2).reshape(-1, heads * width)


def project_and_score(x: Tensor, weight: Tensor, att: Tensor) -> tuple[Tensor, ...]:
    """Return the values `[..., N, H, D]`, then scores `[..., N, H]` for each vector of `att [K, H, D]`."""
    count, heads, width = att.shape
    value = project(x, weight)
    matrix = score_matrix(att)
    # a·(Wx) = (aW)·x: read whichever of x and Wx is narrower.
    if x.layout == torch.strided and x.shape[-1] < heads * width:
        scores = F.linear(x, matrix @ weight)
    else:
        scores = F.linear(value, matrix)
    return torch.unflatten(value, -1, (heads, width)), *scores.chunk(count, -1)
