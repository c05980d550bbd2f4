"""What all fused backends share: laying inputs out for the kernels, and allocating their results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat.backends import cpu, cpu_plain, dense
from fastgat.backends.interface import Call, Inputs, Kernels, Options, sum_dtype
from fastgat.backends.recycling import recycled
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure

_HUGE_PAGE = 2 << 20
_PER_EDGE = Inputs._fields.index("edge_term")  # the first of the inputs that have a row for each edge


def forward(
    kernels: Kernels,
    inputs: Inputs,
    structure: Structure | Mask,
    options: Options,
    seed: Tensor | None,
    save: bool,
    is_ready: bool = False,
    may_save_sums: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The output, the weights if they were asked for, the softmax statistics if `save`, and `Call.sums`.

    With `is_ready`, the caller knows that the inputs are laid out as the kernels need.
    """
    if may_save_sums or not is_ready:
        kernels, structure, _ = _route(kernels, inputs, structure, options)
    ready = inputs if is_ready else _lay_out(kernels, inputs, structure, options)
    value = ready.value
    *batch, _, heads, width = value.shape
    dtype, num_dst = value.dtype, structure.num_dst
    out = allocate(value, (*batch, num_dst, heads, width), dtype)
    stats = sums = attention = None
    if save or options.return_attention:
        stats = allocate(value, (*batch, num_dst, 2, heads), sum_dtype(dtype))
    if may_save_sums and hasattr(kernels, "saves_sums") and kernels.saves_sums(ready, structure, options):
        shape = (*batch, num_dst, 2, heads * width)
        if kernels is cpu_plain:
            sums = recycled(shape, lambda shape: allocate(value, shape, torch.float32))
        else:
            sums = allocate(value, shape, torch.float32)
    call = Call(ready, structure, options, seed, stats, sums)
    has_work = out.numel() > 0
    if has_work:
        kernels.forward(call, out)
    if options.return_attention:
        shape = (*batch, num_edge_ids(structure, options), heads)
        attention = allocate(value, shape, sum_dtype(dtype), zeroed=options.is_dense)
        if has_work:
            kernels.weights(call, attention)
        attention = attention.to(dtype)
    return out if value is inputs.value else _unpad(out, inputs.value), attention, stats, sums


def backward(
    kernels: Kernels,
    inputs: Inputs,
    structure: Structure | Mask,
    options: Options,
    seed: Tensor | None,
    stats: Tensor,
    d_out: Tensor,
    d_attention: Tensor | None,
    needed: Sequence[bool],
    sums: Tensor | None = None,
) -> Inputs:
    """The gradient of each input that is `needed`, and None for the others."""
    kernels, structure, is_tiled = _route(kernels, inputs, structure, options)
    ready = _lay_out(kernels, inputs, structure, options)
    has_work = stats.numel() > 0
    has_width = (True, *[inputs.att is not None] * 4, False, False)

    grads: Any = [t if t is None else allocate(t, t.shape, t.dtype, not has_work) for t in ready[:_PER_EDGE]]
    for i in range(_PER_EDGE, len(ready)):
        tensor, given = ready[i], inputs[i]
        if tensor is None or given is None or not needed[i]:
            grads.append(None)
        elif is_tiled:
            shape = (*given.shape[:-1], tensor.shape[-1]) if has_width[i] else given.shape
            grads.append(allocate(tensor, shape, stats.dtype, zeroed=True))
        else:
            grads.append(allocate(tensor, tensor.shape, tensor.dtype, options.is_dense or not has_work))

    if has_work:
        d_attention = None if d_attention is None else _scores(d_attention, stats.dtype)
        sums = None if sums is None else addressable(sums).contiguous()
        call = Call(ready, structure, options, seed, addressable(stats).contiguous(), sums)
        views = (
            [g if g is None else g.expand_as(t) for g, t in zip(grads, ready, strict=True)]
            if is_tiled
            else grads
        )
        kernels.backward(call, _features(kernels, d_out), d_attention, Inputs(*views))

    for i, given in enumerate(inputs):
        if given is None or not needed[i]:
            grads[i] = None
        elif given is not ready[i] or is_tiled:
            grads[i] = _fold(_unpad(grads[i], given) if has_width[i] else grads[i], given)
    return Inputs(*grads)


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype, zeroed: bool = False) -> Tensor:
    """Every result is made here, so that tests can fill it with NaN first."""
    # Sizes given one by one are parsed faster than a sequence.
    tensor = like.new_empty(*shape) if dtype is like.dtype else like.new_empty(*shape, dtype=dtype)
    if tensor.nbytes > _HUGE_PAGE and tensor.is_cpu and cpu_module:
        cpu_module.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor.zero_() if zeroed else tensor


def num_edge_ids(structure: Structure | Mask, options: Options) -> int:
    return structure.num_dst * structure.num_src if options.is_dense else structure.num_edges


def ordered_sum(tensor: Tensor, dim: int) -> Tensor:
    """A sum that keeps `dim` and, unlike torch's, adds in the same order at any thread count."""
    if tensor.shape[dim] == 0:
        return tensor.sum(dim, keepdim=True)
    while (size := tensor.shape[dim]) > 1:
        half = size // 2
        folded = tensor.narrow(dim, 0, half).to(sum_dtype(tensor.dtype)) + tensor.narrow(dim, half, half)
        if size % 2:
            folded.narrow(dim, 0, 1).add_(tensor.narrow(dim, size - 1, 1))
        tensor = folded
    return tensor


def _route(
    kernels: Any, inputs: Inputs, structure: Structure | Mask, options: Options
) -> tuple[Any, Any, bool]:
    is_tiled = False
    if options.is_dense:
        kernels, structure, is_tiled = dense.route(kernels, inputs, structure, options)
    return (
        cpu_plain if kernels is cpu and cpu_plain.applies(inputs, options) else kernels,
        structure,
        is_tiled,
    )


def _lay_out(kernels: Kernels, inputs: Inputs, structure: Structure | Mask, options: Options) -> Inputs:
    value, src, dst, att, term, bias, weight = inputs
    dtype = sum_dtype(value.dtype)
    if att is not None:
        assert src is not None and dst is not None
        src, dst = _features(kernels, src), _features(kernels, dst)
        att = addressable(_pad(att if att.dtype is dtype else att.to(dtype), src.shape[-1])).contiguous()
    else:
        src = _zero_scores(value, value.shape[-3]) if src is None else _scores(src, dtype)
        dst = _zero_scores(value, structure.num_dst) if dst is None else _scores(dst, dtype)
    if term is not None or bias is not None or weight is not None:
        shape = (*value.shape[:-3], num_edge_ids(structure, options), value.shape[-2])
        bias, weight = (t if t is None else _scores(t, dtype).expand(shape) for t in (bias, weight))
        if term is not None and att is None:
            term = _scores(term, dtype).expand(shape)
        elif term is not None:
            term = _features(kernels, term.expand(*term.shape[:-2], shape[-1], -1)).expand(*shape, -1)
    # One copy at most, which also lets a kernel see that GATv2's value is x_src.
    value = src if value is inputs.src else _features(kernels, value)
    return Inputs(value, src, dst, att, term, bias, weight)


def _features(kernels: Kernels, tensor: Tensor) -> Tensor:
    given = tensor.shape[-1]
    width = kernels.padded_width(given, tensor.dtype)
    tensor = addressable(tensor if width == given else _pad(tensor, width))
    return tensor if tensor.is_contiguous() or tensor.stride()[-2:] == (width, 1) else tensor.contiguous()


def _scores(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = addressable(tensor if tensor.dtype is dtype else tensor.to(dtype))
    return tensor if tensor.stride()[-1] <= 1 else tensor.clone(memory_format=torch.contiguous_format)


def _zero_scores(value: Tensor, nodes: int) -> Tensor:
    return value.new_zeros((), dtype=sum_dtype(value.dtype)).expand(*value.shape[:-3], nodes, value.shape[-2])


def _pad(tensor: Tensor, width: int) -> Tensor:
    missing = width - tensor.shape[-1]
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def _unpad(tensor: Tensor, like: Tensor) -> Tensor:
    width = like.shape[-1]
    return tensor if tensor.shape[-1] == width else torch.narrow_copy(tensor, -1, 0, width)


def _fold(grad: Tensor, given: Tensor) -> Tensor:
    """Sum a gradient over the axes along which its input was shared."""
    if grad.shape != given.shape:
        for dim, size in enumerate((1,) * (grad.dim() - given.dim()) + given.shape):
            if size == 1:
                grad = ordered_sum(grad, dim)
        grad = grad.reshape(given.shape)
    return grad if grad.dtype == given.dtype else grad.to(given.dtype)
