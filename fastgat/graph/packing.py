"""From a dense adjacency to the bits of a `Mask`, eagerly or as a registered operator."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._runtime import addressable, cpu_module, describe
from fastgat._torch import assert_on_device, is_eager
from fastgat.graph import cache, plan
from fastgat.graph.additive import ALL_ZEROS, BLOCKED, DTYPES, HAS_BIASES, surely_blocks
from fastgat.graph.adjacency import is_edge

# Floats are tested as integers of their size: (bits that make a value non-zero, bits of +inf).
_FLOAT_BITS = {
    torch.float16: (0x7FFF, 0x7C00),
    torch.bfloat16: (0x7FFF, 0x7F80),
    torch.float32: (0x7FFFFFFF, 0x7F800000),
    torch.float64: (0x7FFFFFFFFFFFFFFF, 0x7FF0000000000000),
}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Packing by torch operations holds a few bytes for each of this many pairs at a time.
_PAIRS_AT_ONCE = 1 << 25


def pack(adj: Tensor, positive: bool, additive: bool = False, loops: bool = False) -> Tensor:
    """The bits of an adjacency [..., N_dst, N_src]. Edges are its entries above 0, or those other than 0.

    With `additive`, an additive mask is recognised, and its edges are the pairs that it allows. With `loops`,
    the diagonal is set here, since the cache could not follow compiled code's later steps back to `adj`.
    """
    if torch.jit.is_tracing():  # it would record `pack_mask`'s number of columns as a constant
        return pack_mask_of_any_size(adj.detach(), positive, additive, loops)
    if not is_eager(adj):
        return torch.ops.fastgat.pack_mask(adj.detach(), adj.shape[-1], positive, additive, loops)
    return _pack(adj, positive, additive, loops)


def pack_filling_empty_rows(adj: Tensor, positive: bool) -> tuple[Tensor, Tensor] | None:
    """The `bits` and `is_level` of `Mask.filling_empty_rows` in one kernel, or None if there is none."""
    if not (is_eager(adj) and adj.numel() and _is_for_a_gpu(adj)):
        return None
    is_level = adj.new_empty(adj.shape[:-1], dtype=torch.bool)
    bits = _pack_on_gpu(adj, positive, False, is_level)
    return None if bits is None else (bits, is_level)


def with_diagonal(bits: Tensor, num_src: int) -> Tensor:
    """A copy in which every target also attends to the source of its own number."""
    node = torch.arange(min(num_src, bits.shape[-2]), device=bits.device)
    words = bits.flatten(-2)
    index, bit = node * bits.shape[-1] + (node >> 5), (torch.ones_like(node) << (node & 31)).int()
    words = words.scatter(-1, index.expand(*bits.shape[:-2], -1), words.index_select(-1, index) | bit)
    return words.view(bits.shape)


def _pack(adj: Tensor, positive: bool, additive: bool, loops: bool) -> Tensor:
    if adj.numel() == 0 or adj.is_meta:
        return _blank_bits(adj)
    has_rows = adj.is_contiguous() or (adj.dim() == 2 and adj.stride(1) == 1)
    may_be_additive, may_be_negative = additive and adj.dtype in DTYPES, True
    if adj.is_cpu and cpu_module and has_rows and _has_a_test(adj):
        bits, may_be_negative = _pack_natively(adj, positive)
    elif (
        _is_for_a_gpu(adj)
        and (found := _pack_on_gpu(adj, positive, loops and not may_be_additive)) is not None
    ):
        bits, loops = found, loops and may_be_additive
    else:
        bits = _pack_where(adj, lambda part: is_edge(part, positive))
    if may_be_additive:
        if adj.is_floating_point():
            _refuse_all_zeros(bits)
        if may_be_negative:
            bits = _allowed_if_additive(adj.detach(), bits)
    if loops:
        bits = with_diagonal(bits, adj.shape[-1])
    cache.stands_for(bits, adj)
    return bits


def _refuse_all_zeros(non_zero: Tensor) -> None:
    if not non_zero.is_cpu:  # raising here would wait for the device
        assert_on_device(non_zero.any(), ALL_ZEROS)
    elif not non_zero.count_nonzero():
        raise ValueError(ALL_ZEROS)


def _allowed_if_additive(adj: Tensor, non_zero: Tensor) -> Tensor:
    """The bits of the allowed pairs if `adj` is an additive mask, and otherwise `non_zero`.

    All samples are read alike, so one that blocks nothing allows all. The choice does not wait for a GPU.
    """
    if adj.is_cpu and adj.amin() > BLOCKED:
        return non_zero
    blocked = _pack_where(adj, lambda part: part <= BLOCKED)
    is_pure, is_sure = (blocked == non_zero).all() & (blocked != 0).any(), surely_blocks(adj)
    if adj.is_cpu and is_sure and not is_pure:
        raise ValueError(HAS_BIASES)
    every_pair = _pack_flags(adj.new_ones((1, adj.shape[-1]), dtype=torch.bool))
    return torch.where(is_pure | is_sure, blocked ^ every_pair, non_zero)


def _pack_where(adj: Tensor, test: Callable[[Tensor], Tensor]) -> Tensor:
    parts = adj.split(max(_PAIRS_AT_ONCE * adj.shape[-2] // adj.numel(), 1), -2)
    flags = (test(part).contiguous() for part in parts)
    bits = [_pack_flags(part) for part in flags]
    return bits[0] if len(bits) == 1 else torch.cat(bits, -2)


def _has_a_test(adj: Tensor) -> bool:
    return adj.dtype in _FLOAT_BITS or adj.dtype in _INTEGERS


def _test(adj: Tensor) -> tuple[int, int]:
    """Of an entry read as an integer: the bits that make it non-zero, and the largest positive entry."""
    return _FLOAT_BITS.get(adj.dtype, (-1, 2 ** (8 * adj.element_size() - 1) - 1))


def _is_for_a_gpu(adj: Tensor) -> bool:
    return not adj.is_cpu and adj.device.type in plan.DEVICES and _has_a_test(adj)


def _pack_on_gpu(adj: Tensor, positive: bool, loops: bool, is_level: Tensor | None = None) -> Tensor | None:
    """None if no backend in use has a kernel for it."""
    from fastgat.backends.mask_packing import pack_by_backend  # only here, as the backends import this file

    bits, (magnitude, largest) = _blank_bits(adj), _test(adj)
    rule = magnitude, largest if positive and adj.dtype.is_signed else -1, adj.shape[-2] if loops else 0
    return bits if pack_by_backend(rule, addressable(adj.detach()).flatten(0, -2), bits, is_level) else None


def _pack_natively(adj: Tensor, positive: bool) -> tuple[Tensor, bool]:
    """The bits, and whether an entry wider than a byte has its sign bit set."""
    bits, rows = _blank_bits(adj), addressable(adj).flatten(0, -2)
    has_sign = cpu_module.pack_bits(
        (rows.data_ptr(), adj.element_size(), *rows.shape, rows.stride(0)),
        (positive and adj.dtype.is_signed, *_test(adj)),
        bits.data_ptr(),
        torch.get_num_threads(),
    )
    return bits, has_sign


def _pack_flags(flags: Tensor) -> Tensor:
    """Of contiguous bools."""
    if flags.is_cpu and cpu_module:
        return _pack_natively(flags, False)[0]
    if _is_for_a_gpu(flags) and (bits := _pack_on_gpu(flags, False, False)) is not None:
        return bits
    padded = F.pad(flags, (0, -flags.shape[-1] % 32))
    # Eight bytes of 0 or 1, times this, have their bits in the top byte.
    gathered = padded.flatten().view(torch.int64) * 0x0102040810204080
    return (gathered >> 56).to(torch.int8).view(torch.int32).view(*flags.shape[:-1], -1)


def _blank_bits(adj: Tensor) -> Tensor:
    return adj.new_empty((*adj.shape[:-1], (adj.shape[-1] + 31) // 32), dtype=torch.int32)


@torch.library.custom_op("fastgat::pack_mask", mutates_args=())
def pack_mask(
    adj: Tensor, num_src: int, positive: bool, additive: bool = False, loops: bool = False
) -> Tensor:
    # A traced program skips the callers' checks, and may be run on what it was not recorded for.
    if adj.dim() < 2 or adj.shape[-1] != num_src:
        raise ValueError(
            f"this program was recorded for an adjacency of {num_src} columns, got {describe(adj)}"
        )
    return _pack(adj, positive, additive, loops)


@torch.library.custom_op("fastgat::pack_mask_of_any_size", mutates_args=())
def pack_mask_of_any_size(adj: Tensor, positive: bool, additive: bool, loops: bool) -> Tensor:
    if adj.dim() < 2:
        raise ValueError(f"this program was recorded for an adjacency, got shape {list(adj.shape)}")
    return _pack(adj, positive, additive, loops)


pack_mask.register_fake(lambda adj, *_: _blank_bits(adj))
pack_mask.register_vmap(lambda _, dims, adj, *options: (pack_mask(adj.movedim(dims[0], 0), *options), 0))
