"""What all fused backends share for `aggregate`: its forward and backward as calls of two kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._runtime import addressable
from fastgat.backends import memory, selection
from fastgat.backends.interface import AggregateCall, Backend, Gather, Saving, sum_dtype
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure


def forward(call: AggregateCall, saving: Saving) -> tuple[tuple[Tensor], tuple[Tensor | None]]:
    """The output and, to save for "max", the winning edges in the same shape."""
    (value, weight), structure, (reduce, name) = call[:3]
    kernels = selection.backend(name)
    shape = (*value.shape[:-2], structure.num_dst, value.shape[-1])
    rows = _rows(structure)
    features = _features(kernels, value, structure)
    out = memory.allocate(value, (*features.shape[:-2], rows.num_dst, features.shape[-1]), value.dtype)
    winner = torch.empty_like(out, dtype=torch.int32) if saving and reduce == "max" else None
    if out.numel():
        messages = Gather(rows.by_dst, reduce, features, _weight(weight, features, structure), None, None)
        kernels.gather(messages, out, winner)
    return (_restored(out, shape),), (None if winner is None else _restored(winner, shape),)


def backward(
    call: AggregateCall, saved: Sequence[Any], upstream: Sequence[Any], needed: Sequence[bool]
) -> Any:
    """The gradients of value and weight, where `needed`. Only the weight's reads `value`."""
    (value, weight), structure, (reduce, name) = call[:3]
    kernels, (winner,), (d_out,) = selection.backend(name), saved, upstream
    rows, dtype = _rows(structure), sum_dtype(d_out.dtype)
    features = _features(kernels, d_out, structure)
    *batch, _, width = features.shape
    scale = rows.by_dst.ptr.diff().clamp_(min=1).to(dtype).reciprocal_() if reduce == "mean" else None
    if winner is not None:
        winner = _joined(winner, structure)
        if width > winner.shape[-1]:
            winner = F.pad(winner, (0, width - winner.shape[-1]), value=-1)
        winner = addressable(winner).contiguous()
        winner = memory.aligned(winner, kernels.GENERAL.alignment, 0)
    messages = Gather(rows.by_src, "sum", features, None, scale, winner)
    d_value = d_weight = None
    if needed[0]:
        d_value = memory.allocate(d_out, (*batch, rows.num_src, width), d_out.dtype)
        if d_value.numel():
            kernels.gather(messages._replace(weight=_weight(weight, features, structure)), d_value, None)
        d_value = _restored(d_value, (*d_out.shape[:-2], structure.num_src, d_out.shape[-1]))
    if needed[1]:
        assert weight is not None
        dots = memory.allocate(d_out, (*batch, rows.num_edges), dtype)
        if dots.numel():
            kernels.edge_dots(messages, _features(kernels, value, structure), dots)
        if isinstance(structure, Mask):
            pairs = dots.new_zeros((*d_out.shape[:-2], weight.shape[-1]))
            dots = _by_pair(pairs, structure).index_copy_(-1, _pair_ids(structure), dots).view(pairs.shape)
        if dots.dim() > weight.dim():
            dots = memory.ordered_sum(dots, 0).squeeze(0)
        d_weight = dots.to(weight.dtype)
    return d_value, d_weight


def shapes(call: AggregateCall) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """Of what `forward` returns with `Saving.NEEDED`."""
    value = call.inputs.value
    shape = (*value.shape[:-2], call.structure.num_dst, value.shape[-1])
    return [(shape, value.dtype), (shape, torch.int32) if call.options.reduce == "max" else None]


def _rows(structure: Structure | Mask) -> Structure:
    return structure.structure() if isinstance(structure, Mask) else structure


def _joined(tensor: Tensor, structure: Structure | Mask) -> Tensor:
    """Samples that have a mask each are one large graph."""
    return tensor.flatten(0, 1) if structure.batch_shape else tensor


def _features(kernels: Backend, tensor: Tensor, structure: Structure | Mask) -> Tensor:
    return memory.feature_rows(kernels.GENERAL, _joined(tensor, structure))


def _weight(weight: Tensor | None, features: Tensor, structure: Structure | Mask) -> Tensor | None:
    if weight is None:
        return None
    if isinstance(structure, Mask):
        weight = _by_pair(weight, structure).index_select(-1, _pair_ids(structure))
    return addressable(weight.to(sum_dtype(features.dtype))).expand(*features.shape[:-2], weight.shape[-1])


def _by_pair(weight: Tensor, mask: Mask) -> Tensor:
    return weight.expand(*mask.batch_shape, weight.shape[-1]).flatten() if mask.batch_shape else weight


def _pair_ids(mask: Mask) -> Tensor:
    src, dst = mask.structure().edge_index().long()
    return dst * mask.num_src + src % max(mask.num_src, 1)


def _restored(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Never a view, which autograd would forbid the caller to edit in place."""
    if tensor.shape[-1] != shape[-1]:
        tensor = torch.narrow_copy(tensor, -1, 0, shape[-1])
    return tensor if tensor.shape == shape else tensor.resize_(shape)
