"""What a GAT step, forward and backward, costs on the CUDA backend, counted from its launch code.

    python -m tests.cuda.counts           launches, allocations, scratch and edge slots
    python -m tests.cuda.counts --time    the host's time for a step whose kernels do nothing

It runs on the full-size emulation. With FASTGAT_DATA it counts on the suite's graphs too.
Useful slots are the share of forward's edge slots that hold an edge, where a block keeps its slots until its
longest warp is done.
"""

import argparse
import contextlib
import ctypes
import os
import statistics
import timeit
from typing import NamedTuple

import torch

import fastgat
from benchmarks.harness.presets import Preset
from fastgat import Graph
from fastgat.backends import cuda
from fastgat.cli.output import print_table
from fastgat.data import load_graph
from tests.cuda import emulate
from tests.problems import random_edges

SUITE = Preset.graphs
HEADS = 8
# Of float32, a thread holds four columns.
THREADS_PER_ITEM_AT_8X8 = 16


class Meter(ctypes.Structure):
    """As in emulator/scheduler.cpp."""

    _fields_ = (
        ("launches", ctypes.c_int64),
        ("thread_rounds", ctypes.c_int64),
        ("skips_kernels", ctypes.c_bool),
    )


@contextlib.contextmanager
def metered(skip_kernels):
    meter = Meter.in_dll(ctypes.CDLL(cuda.launch.module.__file__), "emulator_meter")
    meter.launches, meter.thread_rounds, meter.skips_kernels = 0, 0, skip_kernels
    try:
        with fastgat.use_backend("cuda"):
            yield meter
    finally:
        meter.skips_kernels = False


def synthetic_graph(hub=0, degree=10):
    """2,000 nodes with `degree` edges on average, and one with `hub` more in each direction."""
    torch.manual_seed(0)
    star = random_edges(2000, 1, hub)
    edges = torch.cat([random_edges(2000, 2000, 2000 * degree), star, star.flip(0)], dim=1)
    return Graph.from_edge_index(edges, 2000)


def suite_graph(folder, name):
    given = load_graph(os.path.join(folder, f"{name}.npz")).graph
    return Graph.from_edge_index(given.edge_index, given.num_dst, self_loops=True)


class Step:
    def __init__(self, graph, width=8):
        shapes = (graph.num_src, HEADS, width), (graph.num_src, HEADS), (graph.num_dst, HEADS)
        self.leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        self.graph, self.upstream = graph, torch.randn(graph.num_dst, HEADS, width)
        # What a graph prepares once is no part of a step.
        with metered(skip_kernels=True):
            self(), self()

    def forward(self):
        return fastgat.gat_attention(*self.leaves, self.graph)

    def backward(self, out):
        return torch.autograd.grad(out, self.leaves, self.upstream)

    def __call__(self):
        return self.backward(self.forward())


def launches(graph):
    step = Step(graph)
    with metered(skip_kernels=True) as meter:
        step()
    return meter.launches


def useful_slots(graph):
    """Of forward at 8×8: edges / the sum over blocks of (items × the slots that the longest warp walks)."""
    step = Step(graph)
    with metered(skip_kernels=False) as meter:
        step.forward()
    slots_per_round = int(emulate.build_option(emulate.BUILD, "FASTGAT_CUDA_IN_FLIGHT"))
    return graph.num_edges / (meter.thread_rounds / THREADS_PER_ITEM_AT_8X8 * slots_per_round)


class Memory(NamedTuple):
    """Scratch lasts for one call. Sizes are in bytes."""

    allocations: int
    forward_scratch: int
    backward_scratch: int
    saved: int


def with_allocations(function, *arguments):
    """Its result, and the bytes of each call of torch's allocator, with a minus for those freed."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function(*arguments)
    return result, [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"]


def memory(graph, width):
    step = Step(graph, width)
    with metered(skip_kernels=True):
        out, forward = with_allocations(step.forward)
        grads, backward = with_allocations(step.backward, out)
    sizes = (
        -sum(size for size in forward if size < 0),
        sum(size for size in backward if size > 0) - sum(grad.nbytes for grad in grads),
        sum(forward) - out.nbytes,
    )
    return Memory(sum(size > 0 for size in forward + backward), *sizes)


def host_seconds(graph):
    """The graph must be so small that no tensor gets the CPU's advice on huge pages."""
    # Like a GPU's allocator, malloc must keep what is freed, and not map and fault it anew.
    trim_threshold, mmap_threshold = -1, -3
    for parameter in (trim_threshold, mmap_threshold):
        ctypes.CDLL(None).mallopt(parameter, 32 << 20)
    step, steps = Step(graph), 200
    with metered(skip_kernels=True):
        return statistics.median(timeit.repeat(step, number=steps, repeat=41)) / steps


def print_counts(graphs):
    rows = []
    for name, graph in graphs.items():
        narrow, wide = memory(graph, 8), memory(graph, 32)
        sizes = (" / ".join(f"{size / graph.num_edges:.1f}" for size in used[1:]) for used in (narrow, wide))
        counts = graph.num_edges, launches(graph), narrow.allocations
        rows.append([name, *(f"{count:,}" for count in counts), f"{useful_slots(graph):.1%}", *sizes])
    print_table(
        ["graph", "edges", "launches", "allocations", "useful slots", "bytes 8x8", "bytes 8x32"], rows
    )
    print("\nBytes are for each edge: forward's scratch / backward's scratch / saved for backward.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--time", action="store_true")
    is_timed = parser.parse_args().time
    emulate.enter("-m", "tests.cuda.counts", *["--time"] * is_timed)
    torch.set_num_threads(1)
    graphs = {f"hub of {hub:,}" if hub else "no hubs": synthetic_graph(hub) for hub in (0, 1000, 20_000)}
    if is_timed:
        for name, graph in graphs.items():
            print(f"{name}: {host_seconds(graph) * 1e6:.0f} µs")
        return
    if folder := os.environ.get("FASTGAT_DATA"):
        graphs |= {name: suite_graph(folder, name) for name in SUITE}
    print_counts(graphs)


if __name__ == "__main__":
    main()
