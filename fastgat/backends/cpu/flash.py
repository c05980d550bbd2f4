"""Plain dot-product attention on a dense graph, by torch's own fused attention.

It takes neither our dropout nor edge terms, so other calls go through the mask's edges. The GPU backends do
not use it, because there its backward adds with atomics.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastgat._torch import flash_attention, flash_attention_backward
from fastgat.backends import memory, plan
from fastgat.backends.interface import Call, Inputs, Kernels, sum_dtype
from fastgat.graph.mask import Mask

# torch takes a mask as floats, so targets go in blocks of about this many pairs.
_PAIRS_AT_ONCE = 1 << 22
# The matrix library's order of sums depends on the alignment of torch's scratch for each thread. With a
# multiple of this many targets that is the same in all threads, so their number changes no bit.
_ROW_MULTIPLE = 32


def _applies(call: Call) -> bool:
    mask, options = call.structure, call.options
    if not call.inputs.is_plain() or options.dropout or options.return_attention:
        return False
    return mask.num_edges > plan.SPARSE_DENSITY * mask.batch_shape.numel() * mask.num_dst * mask.num_src


def _forward(call: Call, out: Tensor) -> None:
    value, key, query = _operands(call)
    for rows, bias in _blocks(call.structure, query.dtype):
        found, log_sum = flash_attention(
            _block(query, rows), key, value, attn_mask=bias, scale=call.options.scale
        )
        _store(_by_head(out)[:, :, rows], found)
        if call.stats is not None:
            # With the logarithm of the sum as the shift, the sum is 1.
            _store(_by_head(call.stats[..., 0, :, None])[:, :, rows], log_sum.unsqueeze(-1))
            call.stats[..., rows, 1, :] = 1


def _weights(call: Call, attention: Tensor) -> None:
    raise NotImplementedError("torch's fused attention never forms the weights of single pairs")


def _backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    assert grads.src is not None and grads.dst is not None
    value, key, query, upstream = _operands(call, d_out)
    d_key, d_value = torch.zeros_like(key), torch.zeros_like(value)
    for rows, bias in _blocks(call.structure, query.dtype):
        operands, options = (
            (_block(query, rows), key, value),
            {"attn_mask": bias, "scale": call.options.scale},
        )
        # The caller may have edited the output, so it is found again.
        results = flash_attention(*operands, **options)
        found = flash_attention_backward(_block(upstream, rows), *operands, *results, 0.0, False, **options)
        _store(_by_head(grads.dst)[:, :, rows], found[0])
        d_key += found[1]
        d_value += found[2]
    _store(_by_head(grads.src), d_key)
    _store(_by_head(grads.value), d_value)


def _by_head(features: Tensor) -> Tensor:
    """A view [B, H, nodes, width]."""
    return (features if features.dim() == 4 else features[None]).transpose(1, 2)


def _operands(call: Call, *others: Tensor) -> list[Tensor]:
    """Value, key, query and the others in the sum dtype, and of one width."""
    value, key, query = call.inputs[:3]
    assert key is not None and query is not None
    width, dtype = max(value.shape[-1], key.shape[-1]), sum_dtype(value.dtype)
    tensors = (t.detach().to(dtype) for t in (value, key, query, *others))
    operands = [_by_head(memory.pad(t, width)) for t in tensors]
    # torch gives each sample and head to one thread. A lone one would go to the matrix library's threads,
    # whose sums depend on their number, so it gets a twin.
    return [t.expand(1, 2, -1, -1) for t in operands] if operands[0].shape[:2] == (1, 1) else operands


def _store(target: Tensor, found: Tensor) -> None:
    """Drops the padding, and the second head that `_operands` gives to a lone one."""
    _, heads, rows, width = target.shape
    target.copy_(found[:, :heads, :rows, :width])


def _block(tensor: Tensor, rows: slice = slice(None)) -> Tensor:
    """Those rows of [B, H, targets, width], then zeros up to a multiple of `_ROW_MULTIPLE`."""
    tensor = tensor[:, :, rows]
    missing = -tensor.shape[2] % _ROW_MULTIPLE
    return torch.nn.functional.pad(tensor, (0, 0, 0, missing)) if missing else tensor


def _blocks(mask: Mask, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor | None]]:
    """Blocks of targets, each with its mask as 0 and -inf [B or 1, 1, targets, N_src]."""
    step = max(_PAIRS_AT_ONCE // (mask.batch_shape.numel() * mask.num_src * _ROW_MULTIPLE), 1) * _ROW_MULTIPLE
    for first in range(0, mask.num_dst, step):
        rows = slice(first, first + step)
        if mask.is_all_pairs:
            yield rows, None
        else:
            is_edge = Mask.of([mask.bits[..., rows, :], mask.sources]).to_dense()
            bias = torch.zeros(is_edge.shape, dtype=dtype, device="cpu").masked_fill_(~is_edge, -torch.inf)
            yield rows, _block(bias.view(-1, 1, *bias.shape[-2:]))


FLASH = Kernels(_forward, _weights, _backward, applies=_applies)
