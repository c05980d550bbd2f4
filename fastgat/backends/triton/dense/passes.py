"""The tiles' scratch memory and launches. Nothing here reads a tensor, so nothing waits for the GPU."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgat.backends import fused
from fastgat.backends.interface import Call, Inputs, sum_dtype
from fastgat.backends.triton import arguments, padded_width
from fastgat.backends.triton.arguments import OPTIONS, view
from fastgat.backends.triton.dense.kernels import Forward, Sources, Targets, Terms, Weights, fastgat_tiles
from fastgat.backends.triton.dense.pairs import SIDE, Shape

__all__ = ["backward", "forward", "padded_width", "weights"]

# With fewer warps, a thread's share of a float32 product spills.
WARPS = 8
# The shortest side that tl.dot takes. Without tensor cores a thread holds its factors whole, so more spills.
DEPTH = 16
# Columns that a program sums. A wider head is cut into pieces, each of which computes the scores again.
MAX_BLOCK = 64


def precision(dtype: torch.dtype) -> str:
    """How tl.dot multiplies. TF32 holds halves exactly, and "tf32x3" takes their weights in two parts."""
    if dtype != torch.float32:
        return "ieee" if dtype == torch.float64 else "tf32x3"
    # Once the newer setting has been used, reading the older one raises.
    matmul = torch.backends.cuda.matmul
    setting = getattr(matmul, "fp32_precision", None)
    return "tf32" if (matmul.allow_tf32 if setting is None else setting == "tf32") else "ieee"


@functools.cache
def _shape(heads: int, width: int, channels: int | None, precision: str) -> Shape:
    width_block = min(max(triton.next_power_of_2(width), DEPTH), MAX_BLOCK)
    channel_block = min(triton.next_power_of_2(channels or 1), MAX_BLOCK)
    pieces = -(-max(width, channels or 1) // MAX_BLOCK)
    sizes = (heads, width, channels or 1, width_block, channel_block, pieces, DEPTH)
    return Shape._make(map(tl.constexpr, (*sizes, precision, channels is not None)))


class _Grid:
    """What the launches of one call share."""

    def __init__(self, call: Call) -> None:
        self.value, att, mask = call.inputs.value, call.inputs.att, call.structure
        *batch, _, self.heads, width = self.value.shape
        self.samples = math.prod(batch)
        self.shape = _shape(
            self.heads, width, None if att is None else att.shape[1], precision(self.value.dtype)
        )
        self.src_blocks, self.dst_blocks = (-(-count // SIDE.value) for count in (mask.num_src, mask.num_dst))
        bits = None if mask.is_all_pairs else mask.bits.contiguous()
        self.problem = arguments.problem(call)._replace(bits=bits)
        mask_stride = mask.num_dst * self.src_blocks if mask.batch_shape else 0
        self.numbers = (mask.num_src, mask.num_dst, 0, *arguments.rule_bits(*call.options[:3]), mask_stride)

    def scratch(self, records: int, width: int) -> Tensor:
        shape = (self.samples * records, self.heads, width)
        return fused.allocate(self.value, shape, sum_dtype(self.value.dtype))

    def over_blocks(self, tensors: Any, blocks: int) -> None:
        self._run(tensors, self.samples * self.heads * self.shape.pieces.value, blocks, 1, 1)

    def over_tiles(self, tensors: Any, shares_samples: bool = False, shares_heads: bool = False) -> None:
        samples, heads = self.samples if shares_samples else 1, self.heads if shares_heads else 1
        copies = self.samples // samples * (self.heads // heads)
        self._run(tensors, copies, self.dst_blocks * self.src_blocks, samples, heads)

    def _run(self, tensors: Any, copies: int, units: int, samples: int, heads: int) -> None:
        if units:
            common = (self.problem, tensors, self.shape, *self.numbers, units, samples, heads)
            with torch.cuda.device(self.value.get_device()):
                fastgat_tiles[(copies * units,)](*common, type(tensors).__name__, num_warps=WARPS, **OPTIONS)


def forward(call: Call, out: Tensor) -> None:
    grid = _Grid(call)
    grid.over_blocks(Forward(out, call.stats), grid.dst_blocks)


def weights(call: Call, attention: Tensor) -> None:
    _Grid(call).over_tiles(Weights(view(attention, False), call.stats))


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    grid = _Grid(call)
    delta = grid.scratch(call.structure.num_dst, 1)
    given = (call.stats, view(d_out, True), view(d_attention, False))
    grid.over_blocks(Targets(delta, grads.dst, *given), grid.dst_blocks)

    shares = None if grads.att is None else grid.scratch(grid.src_blocks, grads.att.shape[1])
    grid.over_blocks(Sources(grads.value, grads.src, shares, delta, *given), grid.src_blocks)
    if shares is not None:
        torch.sum(shares, 0, out=grads.att)  # on a GPU, in an order that only the shape decides

    if wanted := [grad for grad in grads[4:] if grad is not None]:
        head_axis = grid.value.dim() - 2
        is_shared = (any(grad.stride(axis) == 0 for grad in wanted) for axis in (0, head_axis))
        term = view(grads.edge_term, grads.att is not None)
        views = (term, view(grads.edge_bias, False), view(grads.edge_weight, False))
        grid.over_tiles(Terms(*views, delta, *given), *is_shared)
