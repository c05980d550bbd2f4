"""What all fused backends share for attention: laying inputs out for the kernels, and allocating results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import addressable, is_addressable
from fastgat.backends import memory
from fastgat.backends.interface import Call, Inputs, Kernels, Saving, sum_dtype
from fastgat.backends.router import route
from fastgat.backends.scores import SCORES

_PER_EDGE = Inputs._fields.index("edge_term")  # the first of the inputs that have a row for each edge

Tensors = tuple[Tensor | None, ...]


def forward(call: Call, saving: Saving) -> tuple[Tensors, Tensors]:
    """The results, which are the output and perhaps the weights, then the stats, sums and attr_sums."""
    given, _, options, seed = call[:4]
    kernels, structure = route(call)
    inputs = _lay_out(kernels, call)
    value, num_dst = inputs.value, structure.num_dst
    *batch, _, heads, width = value.shape
    dtype = value.dtype
    out = memory.allocate(value, (*batch, num_dst, heads, width), dtype)
    stats = sums = attr_sums = attention = None
    if saving or options.return_attention:
        stats = memory.allocate(value, (*batch, num_dst, 2, heads), sum_dtype(dtype))
    if inputs.edge_attr is not None and SCORES[options.score].is_linear:
        attr_sums = memory.allocate(
            value, (*batch, num_dst, heads, inputs.edge_attr.shape[-1]), sum_dtype(dtype)
        )
    call = Call(inputs, structure, options, seed, stats, None, attr_sums)
    if (
        saving is Saving.ALL
        and kernels.saves_sums
        and not options.return_attention
        and kernels.saves_sums(call)
    ):
        sums = memory.allocate(value, (*batch, num_dst, 2, heads * width), torch.float32)
        call = Call(inputs, structure, options, seed, stats, sums)
    has_work = out.numel() > 0
    if has_work:
        kernels.forward(call, out)
    if options.return_attention:
        attention = memory.allocate(
            value, (*batch, call.num_edge_ids(), heads), sum_dtype(dtype), options.is_dense
        )
        if has_work:
            kernels.weights(call, attention)
        attention = attention.to(dtype)
    return (out if value is given.value else _unpad(out, given.value), attention), (stats, sums, attr_sums)


def backward(
    call: Call,
    saved: Sequence[Any],
    upstream: Sequence[Any],
    needed: Sequence[bool],
    into: Sequence[Any] = (None,) * _PER_EDGE,
) -> list[Any]:
    """The gradient of each input that is `needed`, and None for the others.

    For a GPU, `into` may hold tensors for the gradients of value, src, dst and att, laid out like these.
    """
    given, _, options, seed = call[:4]
    (stats, sums, attr_sums), (d_out, d_attention) = saved, upstream
    kernels, structure = route(call, d_attention is not None)
    inputs = _lay_out(kernels, call)
    value, is_tiled = inputs.value, kernels.is_tiled
    wide = sum_dtype(value.dtype)
    has_work = stats.numel() > 0

    grads: Any = [None] * len(inputs)
    for i, place in enumerate(into):
        if (tensor := inputs[i]) is not None:
            is_direct = place is not None and has_work and tensor is given[i]
            grads[i] = (
                place if is_direct else memory.allocate(tensor, tensor.shape, tensor.dtype, not has_work)
            )
    views = grads.copy()
    for i in () if inputs.is_plain() else range(_PER_EDGE, len(inputs)):
        tensor, original = inputs[i], given[i]
        if tensor is None or original is None or not needed[i]:
            continue
        if is_tiled:
            shape = (*original.shape[:-1], tensor.shape[-1]) if _has_width(call, i) else original.shape
            grads[i] = memory.allocate(tensor, shape, wide, zeroed=True)
            views[i] = grads[i].expand_as(tensor)
        else:
            grads[i] = views[i] = memory.allocate(
                tensor, tensor.shape, tensor.dtype, options.is_dense or not has_work
            )

    if has_work:
        if d_out is None:
            d_out = value.new_zeros((*stats.shape[:-2], *value.shape[-2:]))
        d_attention = None if d_attention is None else _numbers(d_attention, wide)
        sums = None if sums is None else as_saved(sums, torch.float32)
        attr_sums = None if attr_sums is None else as_saved(attr_sums, wide)
        ready = Call(inputs, structure, options, seed, as_saved(stats, wide), sums, attr_sums)
        kernels.backward(ready, _features(kernels, d_out), d_attention, Inputs._make(views))

    for i, original in enumerate(given):
        if original is None or not needed[i]:
            grads[i] = None
        elif i < _PER_EDGE and (place := into[i]) is not None:
            if grads[i] is not place:
                grads[i] = place.copy_(grads[i][..., : place.shape[-1]])
        elif original is not inputs[i] or is_tiled:
            grads[i] = _fold(_unpad(grads[i], original) if _has_width(call, i) else grads[i], original)
    return grads


def shapes(call: Call) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """Of what `forward` returns with `Saving.NEEDED`."""
    value, num_dst = call.inputs.value, call.structure.num_dst
    *batch, _, heads, width = value.shape
    attention = ((*batch, call.num_edge_ids(), heads), value.dtype) if call.options.return_attention else None
    stats = (*batch, num_dst, 2, heads), sum_dtype(value.dtype)
    attr = call.inputs.edge_attr if SCORES[call.options.score].is_linear else None
    attr_sums = None if attr is None else ((*batch, num_dst, heads, attr.shape[-1]), sum_dtype(value.dtype))
    return [((*batch, num_dst, heads, width), value.dtype), attention, stats, None, attr_sums]


def _lay_out(kernels: Kernels, call: Call) -> Inputs:
    """The inputs as `Call` describes them. Those that already are so stay the same objects."""
    given = call.inputs
    value, src, dst, att, term, bias, weight, attr, edge_key, edge_value = given
    dtype, has_channels = sum_dtype(value.dtype), SCORES[call.options.score].has_channels
    if has_channels:
        assert src is not None and dst is not None
        src, dst = _features(kernels, src), _features(kernels, dst)
    else:
        src = _zeros(value, value.shape[-3]) if src is None else _numbers(src, dtype)
        dst = _zeros(value, call.structure.num_dst) if dst is None else _numbers(dst, dtype)
    if att is not None:
        att = addressable(
            memory.pad(att if att.dtype is dtype else att.to(dtype), src.shape[-1])
        ).contiguous()
        att = att.clone() if att.data_ptr() % kernels.alignment else att
    if not given.is_plain():
        shape = (*value.shape[:-3], call.num_edge_ids(), value.shape[-2])
        bias, weight = (t if t is None else _numbers(t, dtype).expand(shape) for t in (bias, weight))
        if term is not None and has_channels:
            term = _features(kernels, term.expand(*term.shape[:-2], shape[-1], -1)).expand(*shape, -1)
        elif term is not None:
            term = _numbers(term, dtype).expand(shape)
        if attr is not None:
            attr = memory.adjacent(attr.to(dtype)).expand(*shape[:-1], -1)
            edge_key, edge_value = (
                t if t is None else addressable(t.to(dtype)).contiguous() for t in (edge_key, edge_value)
            )
    # One copy at most, which also lets a kernel see that the value is `src`, and gather it once.
    value = src if value is given.src else _features(kernels, value)
    return Inputs(value, src, dst, att, term, bias, weight, attr, edge_key, edge_value)


def _has_width(call: Call, index: int) -> bool:
    """Whether that input has a last axis of D or C, which may have been padded."""
    return index == 0 or (index <= _PER_EDGE and SCORES[call.options.score].has_channels)


def _features(kernels: Kernels, tensor: Tensor) -> Tensor:
    given, alignment = tensor.shape[-1], kernels.alignment
    width = kernels.padded_width(given, tensor.dtype)
    if width == given and tensor.is_contiguous() and is_addressable(tensor, alignment):
        return tensor
    tensor = addressable(memory.pad(tensor, width))
    return memory.aligned(
        tensor if tensor.stride()[-2:] == (width, 1) else tensor.contiguous(), alignment, -2
    )


def _numbers(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """For a tensor with one number for each head."""
    if tensor.dtype is not dtype or not is_addressable(tensor):
        tensor = addressable(tensor.to(dtype))
    return tensor if tensor.stride()[-1] <= 1 else tensor.clone(memory_format=torch.contiguous_format)


def as_saved(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What forward allocated. If it comes as bits, it has been through hooks or a compiled program."""
    return tensor if tensor.dtype is dtype else addressable(tensor).contiguous().view(dtype)


def _zeros(value: Tensor, nodes: int) -> Tensor:
    return value.new_zeros((), dtype=sum_dtype(value.dtype)).expand(*value.shape[:-3], nodes, value.shape[-2])


def _unpad(tensor: Tensor, like: Tensor) -> Tensor:
    width = like.shape[-1]
    return tensor if tensor.shape[-1] == width else torch.narrow_copy(tensor, -1, 0, width)


def _fold(grad: Tensor, given: Tensor) -> Tensor:
    """Sum a gradient over the axes along which its input was shared."""
    if grad.shape != given.shape:
        for dim, size in enumerate((1,) * (grad.dim() - given.dim()) + given.shape):
            if size == 1:
                grad = memory.ordered_sum(grad, dim)
        grad = grad.reshape(given.shape)
    return grad if grad.dtype == given.dtype else grad.to(given.dtype)
