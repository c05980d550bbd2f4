"""The tiles' scratch memory and launches. Nothing here reads a tensor, so nothing waits for the GPU."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgat.backends.interface import Call, Inputs
from fastgat.backends.scores import DOT
from fastgat.backends.triton import arguments, tuning, vendors
from fastgat.backends.triton.arguments import view
from fastgat.backends.triton.dense.kernels import Forward, Sources, Targets, Terms, Weights, fastgat_tiles
from fastgat.backends.triton.dense.pairs import SIDE, Shape
from fastgat.backends.triton.scores import SCORES
from fastgat.backends.triton.scratch import add_shares, scratch
from fastgat.backends.triton.support import is_amd

SHORTEST_SIDE = 16  # that tl.dot takes
# With more channels, a dot product of halves would spill within `dense_half_registers`.
_LIGHT_CHANNELS = 16


def precision(dtype: torch.dtype) -> str:
    """How tl.dot multiplies float32. It means nothing to the other types. Most of AMD's GPUs lack TF32."""
    if dtype != torch.float32 or is_amd():
        return "ieee"
    # Once the newer setting has been used, reading the older one raises.
    matmul = torch.backends.cuda.matmul
    setting = getattr(matmul, "fp32_precision", None)
    return "tf32" if (matmul.allow_tf32 if setting is None else setting == "tf32") else "ieee"


@functools.cache
def _shape(score: str, heads: int, width: int, channels: int, precision: str, tiles: tuning.Tiles) -> Shape:
    whole = max(triton.next_power_of_2(width), SHORTEST_SIDE)
    is_product = score == DOT.name
    channel_block = max(triton.next_power_of_2(channels), SHORTEST_SIDE if is_product else 1)
    channel_block = min(channel_block, tiles.dense_columns)
    pieces = -(-max(width, channels) // tiles.dense_columns)
    blocks = (tiles.dense_targets, min(whole, tiles.dense_columns), channel_block)
    sizes = (is_product, heads, width, channels, *blocks, pieces, min(whole, tiles.dense_depth))
    return Shape(SCORES[score], *map(tl.constexpr, (*sizes, precision)))


class _Grid:
    """What the launches of one call share."""

    def __init__(self, call: Call) -> None:
        self.value, mask = call.inputs.value, call.structure
        *batch, _, self.heads, width = self.value.shape
        self.samples = math.prod(batch)
        tiles, channels = tuning.chosen(), arguments.channels(call)
        warp_size = vendors.warp_size(self.value.get_device())
        if is_amd() and warp_size == 32 and self.value.element_size() == 2:
            # The matrix cores of RDNA take a factor twice in each warp, so a full tile of halves would spill.
            tiles = tiles._replace(dense_targets=max(tiles.dense_targets // 2, SHORTEST_SIDE))
        self.shape = _shape(
            call.options.score, self.heads, width, channels, precision(self.value.dtype), tiles
        )
        is_light = self.value.element_size() == 2 and call.inputs.is_plain()
        is_light = is_light and (call.options.score != DOT.name or channels <= _LIGHT_CHANNELS)
        registers = tiles.dense_half_registers if is_light else tiles.dense_registers
        # A tile has as many threads in fewer of AMD's larger warps.
        warps = tiles.dense_warps * vendors.NVIDIA_WARP // warp_size
        self.options = vendors.launch_options(max(warps, 1), registers)
        self.src_blocks = -(-mask.num_src // SIDE.value)
        self.dst_blocks = -(-mask.num_dst // tiles.dense_targets)
        bits = None if mask.is_all_pairs else mask.bits.contiguous()
        self.problem = arguments.problem(call)._replace(bits=bits, is_level=mask.is_level)
        mask_stride = mask.num_dst if mask.batch_shape else 0
        self.numbers = (mask.num_src, mask.num_dst, 0, *arguments.option_bits(call.options), mask_stride)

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
                fastgat_tiles[(copies * units,)](*common, type(tensors).__name__, **self.options)


def forward(call: Call, out: Tensor) -> None:
    grid = _Grid(call)
    grid.over_blocks(Forward(out, call.stats), grid.dst_blocks)


def weights(call: Call, attention: Tensor) -> None:
    _Grid(call).over_tiles(Weights(view(attention, False), call.stats))


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    grid = _Grid(call)
    channels = 0 if grads.att is None else grads.att.shape[1]
    delta, shares = scratch(grid.value, call.structure.num_dst, grid.src_blocks * channels)
    given = (call.stats, view(d_out, True), view(d_attention, False))
    d_src, d_dst = (view(grad, arguments.has_channels(call)) for grad in (grads.src, grads.dst))
    grid.over_blocks(Targets(delta, d_dst, *given), grid.dst_blocks)

    d_att = None if grads.att is None else shares
    grid.over_blocks(Sources(view(grads.value, True), d_src, d_att, delta, *given), grid.src_blocks)
    if grads.att is not None:
        add_shares(shares, grid.samples * grid.src_blocks, grads.att)

    if wanted := [grad for grad in grads[4:] if grad is not None]:
        head_axis = grid.value.dim() - 2
        is_shared = (any(grad.stride(axis) == 0 for grad in wanted) for axis in (0, head_axis))
        term = view(grads.edge_term, arguments.has_channels(call))
        views = (term, view(grads.edge_bias, False), view(grads.edge_weight, False))
        grid.over_tiles(Terms(*views, delta, *given), *is_shared)
