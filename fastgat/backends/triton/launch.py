"""The sparse kernels' entry point and its grid. Nothing here waits for the GPU."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgat.backends.triton import arguments, tuning, vendors
from fastgat.backends.triton.aggregation import edge_dots, maxima, sums
from fastgat.backends.triton.arguments import Numbers, Problem, Shape
from fastgat.backends.triton.backward import sources, targets
from fastgat.backends.triton.dense.listing import ListedMask
from fastgat.backends.triton.forward import Forward, forward, weights
from fastgat.backends.triton.rows import Counts, Tile, locate, tiles_of
from fastgat.backends.triton.saved_sums import targets_from_sums
from fastgat.graph.structure import Rows

# CUDA's limit on a grid's second and third axes.
MAX_GRID = 65535


@triton.jit(
    do_not_specialize=[
        *Numbers._fields,
        "count",
        "chunks",
        "has_plan",
        "row_slots",
        "is_batched",
        "first_section",
        "first_sample",
    ]
)
def fastgat_rows(
    problem: Problem,
    tensors: Forward,  # or the tuple of the pass that `name` names
    shape: Shape,
    num_src: tl.int32,
    num_dst: tl.int32,
    num_edges: tl.int64,
    slope_above: tl.int64,
    slope_below: tl.int64,
    scale: tl.int64,
    threshold: tl.int64,
    keep_scale: tl.int64,
    count: tl.int32,
    chunks: tl.int32,
    has_plan: tl.int32,
    row_slots: tl.int32,
    is_batched: tl.int32,
    first_section: tl.int32,
    first_sample: tl.int64,
    name: tl.constexpr,
    merge: tl.constexpr,
) -> None:
    """The entry point of every pass, so that the list of arguments is written once."""
    numbers = Numbers(num_src, num_dst, num_edges, slope_above, slope_below, scale, threshold, keep_scale)
    counts = Counts(count, chunks, has_plan, row_slots, is_batched)
    index, sample = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64) + first_sample
    if name == "Sources" and (tensors.d_edge_attr is not None or tensors.d_edge_key is not None):  # type: ignore[attr-defined]
        # These gradients are sums over sections and tiles, so a program takes those in turn.
        while index < tiles_of(chunks, shape) + tiles_of(count, shape):
            for section in range(shape.sections):
                tile = locate(problem, counts, index, index * 0 + section, sample, shape, merge)
                sources(problem, numbers, tile, tensors, shape, merge)
                tl.debug_barrier()  # the next section adds to this one's results, perhaps in another thread
            index += tl.num_programs(0)
    else:
        tile = locate(
            problem, counts, index, tl.program_id(1).to(tl.int64) + first_section, sample, shape, merge
        )
        _run(problem, numbers, tile, tensors, shape, name, merge)


@triton.jit
def _run(
    problem: Problem,
    numbers: Numbers,
    tile: Tile,
    tensors: Forward,
    shape: Shape,
    name: tl.constexpr,
    merge: tl.constexpr,
) -> None:
    if name == "Forward":
        forward(problem, numbers, tile, tensors, shape, merge)
    elif name == "Weights":
        weights(problem, numbers, tile, tensors, shape)
    elif name == "Targets":
        targets(problem, numbers, tile, tensors, shape, merge)
    elif name == "TargetsFromSums":
        targets_from_sums(problem, numbers, tile, tensors, shape)
    elif name == "Sources":
        sources(problem, numbers, tile, tensors, shape, merge)
    elif name == "Sums":
        sums(problem, numbers, tile, tensors, shape, merge)
    elif name == "Maxima":
        maxima(problem, numbers, tile, tensors, shape, merge)
    else:
        edge_dots(problem, numbers, tile, tensors, shape)


class Grid:
    """What the launches of one call share. `value` is [..., nodes, H, D], and `aggregate` has no `score`."""

    def __init__(
        self,
        value: Tensor,
        numbers: Numbers,
        score: str | None = None,
        channels: int = 1,
        features: int = 0,
    ) -> None:
        self.value, self.channels, self.numbers = value, channels, numbers
        *batch, _, self.heads, self.width = value.shape
        self.samples, self.features = math.prod(batch), features
        tiles = tuning.chosen()
        sizes = self.heads, self.width, channels, features, value.element_size()
        self.tiling = arguments.tiling(score, *sizes, tiles, vendors.warp_size(value.get_device()))
        self.options = vendors.launch_options(self.tiling.warps, tiles.registers)

    def tiles(self, rows: Rows | ListedMask) -> int:
        """How many tiles hold the chunks and the rows. No tile mixes the two kinds."""
        size = self.tiling.rows
        return -(-rows.num_chunks // size) + -(-(rows.ptr.shape[0] - 1) // size)

    def run(self, problem: Problem, rows: Rows | ListedMask, tensors: Any) -> None:
        """Launches a pass over the chunks and rows. The type of `tensors` says which pass."""
        self._launch(problem, rows, tensors, self.tiles(rows), self.tiling.sections, False)

    def run_whole_rows(self, problem: Problem, rows: Rows | ListedMask, tensors: Any, programs: int) -> None:
        """As `run`, for a pass in which one program takes all sections of a tile."""
        self._launch(problem, rows, tensors, programs, 1, False)

    def each_row(self, rows: Rows, tensors: Any) -> None:
        """Launches a pass that walks no edges. It needs no plan, and takes the rows in order of id."""
        self.run(Problem(), Rows(rows.ptr, rows.neighbor, rows.edge), tensors)

    def merge(self, rows: Rows | ListedMask, tensors: Any, att: Tensor | None = None) -> None:
        """Finishes the hubs, if there are any. It reads no edge, so all options share one compiled kernel."""
        if chunks := rows.num_chunks:
            most_hubs = min(chunks // 2, rows.ptr.shape[0] - 1)
            programs = -(-most_hubs // self.tiling.rows)
            self._launch(Problem(att=att), rows, tensors, programs, self.tiling.sections, True)

    def _launch(
        self,
        problem: Problem,
        rows: Rows | ListedMask,
        tensors: Any,
        programs: int,
        sections: int,
        merge: bool,
    ) -> None:
        if programs == 0:
            return
        has_plan = rows.plan is not None and rows.plan.shape[0] > 0
        # `ptr` stands in for a missing plan and is not read as one. None would compile another kernel.
        plan = rows.plan if has_plan else rows.ptr
        problem = problem._replace(ptr=rows.ptr, neighbor=rows.neighbor, edge=rows.edge, plan=plan)
        of_mask = 0, 0
        if isinstance(rows, ListedMask):
            problem = problem._replace(are_sources=tl.constexpr(rows.are_sources))
            of_mask = rows.row_slots, int(rows.is_batched)
        counts = (rows.ptr.shape[0] - 1, rows.num_chunks, int(has_plan), *of_mask)
        common = (problem, tensors, self.tiling.shape, *self.numbers, *counts)
        name = type(tensors).__name__
        # Triton launches on the current device's current stream. -1, a CPU tensor's, changes nothing.
        with torch.cuda.device(self.value.get_device()):
            for sample in range(0, self.samples, MAX_GRID):
                for section in range(0, sections, MAX_GRID):
                    grid = (programs, min(sections - section, MAX_GRID), min(self.samples - sample, MAX_GRID))
                    fastgat_rows[grid](*common, section, sample, name, merge, **self.options)
