"""A `Call` as the kernels' arguments.

Triton compiles a kernel for each combination of constants, of None and, for integers, of being 1, a multiple
of 16 or beyond int32. Nothing here lets the size of a graph or a batch change that combination.
"""

import functools
import math
import struct
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastgat.backends import scores
from fastgat.backends.interface import Call, Options, dropout_rule
from fastgat.backends.triton.scores import SCORES
from fastgat.backends.triton.tuning import Tiles
from fastgat.backends.triton.vendors import NVIDIA_WARP

VECTOR_BYTES = 16


class Shape(NamedTuple):
    """What a sparse kernel is compiled for. rows.py defines pieces and sections."""

    score: Any  # an entry of scores.py, or None for `aggregate`. It must not come last: see View
    heads: Any
    width: Any  # D
    channels: Any  # C, and 1 for a score without channels
    features: Any  # F, and 0 without `edge_attr`
    edges: Any  # how many of each row's edges one step takes
    rows: Any  # how many rows one tile holds
    head_block: Any  # how many heads a block holds
    width_block: Any  # how many of a head's D columns
    channel_block: Any  # and how many of its C channels, or of the dot product's F features
    pieces: Any  # blocks that cover a head's columns
    sections: Any  # blocks of heads times pieces
    vector: Any  # channels in one load


class Tiling(NamedTuple):
    """A `Shape`, and what the launch needs of it as plain integers."""

    shape: Shape
    rows: int
    sections: int
    warps: int


class View(NamedTuple):
    """A tensor [batch, rows, heads, ...] with strides.

    The batch and row strides are given in multiples of `unit` elements. `unit` is a constant, so the compiler
    knows that every row is aligned, and loads vectors.

    Triton 3.6 forgets the constants of a nested tuple unless a constant of the outer one follows them. So a
    tuple that holds views ends in a None.
    """

    data: Any
    batch_stride: Any  # as (stride + STRIDE_TAG) * 16
    row_stride: Any
    head_stride: Any  # in elements. For features, the sparse kernels take it to be their width
    unit: Any


# A batch stride depends on the graph's size, and `do_not_specialize` does not reach into a tuple. With this
# tag the stride is always an int64 and a multiple of 16, so Triton compiles one kernel for all of them.
STRIDE_TAG = 2**58


class Problem(NamedTuple):
    """The tensors that a pass reads. Those that it does not need are None."""

    value: Any = None
    src: Any = None  # None in a sparse pass if `src` is `value`, which is then gathered only once
    dst: Any = None
    att: Any = None
    edge_term: Any = None
    edge_bias: Any = None
    edge_weight: Any = None
    seed: Any = None
    edge_attr: Any = None
    attr_query: Any = None  # with `edge_attr`, the dot product has this: `Projected.query`
    edge_key: Any = None  # and GATv2 this, as a contiguous [F, H, C]
    ptr: Any = None  # this and the next three: the rows that a sparse pass walks
    neighbor: Any = None
    edge: Any = None  # None for the edges of a mask, whose ids are dst * num_src + src
    plan: Any = None
    are_sources: Any = None  # for a mask: whether those rows are its sources
    bits: Any = None  # a dense graph's mask, and None for all pairs
    is_level: Any = None  # see `Mask`
    end: None = None  # must come last: see View


class Numbers(NamedTuple):
    """The arguments whose values compile no new kernel. A float is passed as the bits of a float64."""

    num_src: Any
    num_dst: Any
    num_edges: Any  # the number of edge ids; a mask has one for each pair
    slope_above: Any = 0
    slope_below: Any = 0
    scale: Any = 0
    threshold: Any = 0  # this and the next: see `dropout_rule`
    keep_scale: Any = 0


@functools.cache
def tiling(
    score: str | None,
    heads: int,
    width: int,
    channels: int,
    features: int,
    itemsize: int,
    tiles: Tiles,
    warp_size: int,
) -> Tiling:
    """The sizes of the blocks, which depend on the layer and not on the graph.

    A warp's threads share out the columns, heads and rows of a block. Each thread holds all of its edges.
    """
    # These two grow with the warp, so that a thread's share of them stays the same.
    warp_row, warp_step = (size * warp_size // NVIDIA_WARP for size in (tiles.warp_row, tiles.warp_step))
    widest = max(width, channels)
    sizes = width, channels
    if features and score and scores.SCORES[score].is_linear:
        # Blocks of one width get one thread layout, so no number has to move between threads.
        widest = max(widest, features)
        sizes = widest, widest
    width_block, channel_block = (
        min(triton.next_power_of_2(size), tiles.max_warps * warp_row) for size in sizes
    )
    block = max(width_block, channel_block)
    head_block = min(triton.next_power_of_2(heads), max(warp_row // block, 1))
    row = head_block * block
    warps = max(row // warp_row, 1)
    full = VECTOR_BYTES // itemsize
    vector = math.gcd(widest, full)
    rows = min(max(warp_size * vector // row, 1), tiles.max_rows)
    # Doubles take twice the registers, single elements more addresses, and edge features more blocks.
    step = warp_step // (2 if itemsize == 8 or vector == 1 or features else 1)
    edges = min(max(warps * step // (rows * row), 1), tiles.max_edges)
    pieces = -(-widest // block)
    sections = -(-heads // head_block) * pieces
    blocks = (edges, rows, head_block, width_block, channel_block, pieces, sections, math.gcd(channels, full))
    shape = Shape(score and SCORES[score], *map(tl.constexpr, (heads, width, channels, features, *blocks)))
    return Tiling(shape, rows, sections, warps)


_constant = functools.cache(tl.constexpr)


def view(tensor: Tensor | None, is_feature: bool) -> View | None:
    """A feature has the axes [..., rows, H, width], and any other tensor [..., rows, H]."""
    if tensor is None:
        return None
    axes = slice(-1 if is_feature else None)
    *_, batch, row, head = (0, *tensor.stride()[axes])
    head = head if tensor.shape[axes][-1] > 1 else 0  # a lone head's stride may be anything
    unit = math.gcd(tensor.shape[-1], VECTOR_BYTES // tensor.element_size(), batch, row)
    return View(tensor, (batch // unit + STRIDE_TAG) * 16, row // unit, _constant(head), _constant(unit))


def has_channels(call: Call) -> bool:
    return SCORES[call.options.score].has_channels.value


def channels(call: Call) -> int:
    """C, and 1 for a score without channels."""
    assert call.inputs.src is not None
    return call.inputs.src.shape[-1] if has_channels(call) else 1


def problem(call: Call) -> Problem:
    """The call's inputs. The launch adds the graph."""
    value, src, dst, att, term, bias, weight = call.inputs[:7]
    are_features = has_channels(call)
    nodes = (view(value, True), view(src, are_features), view(dst, are_features))
    return Problem(*nodes, att, view(term, are_features), view(bias, False), view(weight, False), call.seed)


@functools.lru_cache(maxsize=64)
def option_bits(options: Options) -> tuple[int, ...]:
    """The fields of `Numbers` that follow the graph's sizes."""
    threshold, keep_scale = dropout_rule(options.dropout)
    floats = struct.pack("4d", options.slope_above, options.slope_below, options.scale, keep_scale)
    *constants, keep_scale_bits = struct.unpack("4q", floats)
    return *constants, threshold, keep_scale_bits
