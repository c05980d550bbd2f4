"""The sparse kernels' entry point and its grid. Nothing here reads a tensor, so nothing waits for the GPU."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgat.backends import fused
from fastgat.backends.interface import sum_dtype
from fastgat.backends.triton import arguments
from fastgat.backends.triton.aggregation import edge_dots, maxima, sums
from fastgat.backends.triton.arguments import CHUNK, OPTIONS, Numbers, Problem, Shape
from fastgat.backends.triton.kernels import Forward, forward, sources, targets, weights
from fastgat.backends.triton.rows import locate

# CUDA's limit on a grid's second and third axes.
MAX_GRID = 65535


@triton.jit(do_not_specialize=[*Numbers._fields, "count", "probes", "first_part", "first_sample"])
def fastgat_rows(
    problem: Problem,
    tensors: Forward,  # or the tuple of the pass named
    shape: Shape,
    num_src: tl.int32,
    num_dst: tl.int32,
    num_edges: tl.int32,
    above: tl.int64,
    below: tl.int64,
    threshold: tl.int64,
    scale: tl.int64,
    count: tl.int32,
    probes: tl.int32,
    first_part: tl.int32,
    first_sample: tl.int64,
    name: tl.constexpr,
    merge: tl.constexpr,
) -> None:
    """The one entry point, so that the list of arguments is written once."""
    numbers = Numbers(num_src, num_dst, num_edges, above, below, threshold, scale)
    tile = locate(problem.ptr, count, probes, first_part, first_sample, shape, merge)
    if name == "Forward":
        forward(problem, numbers, tile, tensors, shape, merge)
    elif name == "Weights":
        weights(problem, numbers, tile, tensors, shape)
    elif name == "Targets":
        targets(problem, numbers, tile, tensors, shape, merge)
    elif name == "Sources":
        sources(problem, numbers, tile, tensors, shape, merge)
    elif name == "Sums":
        sums(problem, numbers, tile, tensors, shape, merge)
    elif name == "Maxima":
        maxima(problem, numbers, tile, tensors, shape, merge)
    else:
        edge_dots(problem, numbers, tile, tensors, shape)


class Grid:
    """What the launches of one call share. `value` is [..., nodes, H, D], and `channels` is GATv2's C."""

    def __init__(self, value: Tensor, channels: int | None, numbers: Numbers) -> None:
        self.value, self.channels, self.numbers = value, channels or 1, numbers
        *batch, _, self.heads, self.width = value.shape
        self.samples = math.prod(batch)
        self.tiling = arguments.tiling(self.heads, self.width, channels, value.element_size())
        self.probes = -(-numbers.num_edges // CHUNK) if numbers.num_edges >= 2 * CHUNK else 0

    def scratch(self, records: int, width: int) -> Tensor:
        shape = (self.samples * records, self.heads, width)
        return fused.allocate(self.value, shape, sum_dtype(self.value.dtype))

    def programs(self, count: int) -> int:
        """For the probes, and for `count` rows."""
        rows = self.tiling.rows
        return -(-self.probes // rows) + -(-count // rows)

    def run(self, problem: Problem, tensors: Any, merge: bool = False, one_part: bool = False) -> None:
        """The pass that the type of `tensors` names."""
        count = problem.ptr.shape[0] - 1
        programs = self.programs(0 if merge else count)
        if programs == 0:
            return
        if merge:  # it needs no edges, so all options share one compiled kernel
            problem = Problem(ptr=problem.ptr, att=problem.att)
        parts, warps = 1 if one_part else self.tiling.parts, self.tiling.warps
        common = (problem, tensors, self.tiling.shape, *self.numbers, count, self.probes)
        name = type(tensors).__name__
        # Triton launches on the current device's current stream. -1, a CPU tensor's, changes nothing.
        with torch.cuda.device(self.value.get_device()):
            for sample in range(0, self.samples, MAX_GRID):
                for part in range(0, parts, MAX_GRID):
                    grid = (programs, min(parts - part, MAX_GRID), min(self.samples - sample, MAX_GRID))
                    fastgat_rows[grid](*common, part, sample, name, merge, num_warps=warps, **OPTIONS)
