"""What one forward and backward pass asks of a GPU, in stock code and in ours, counted without one.

    python -m tests.cuda.steps           operations, kernels and waits, on both GPU backends
    python -m tests.cuda.steps --time    the host's time for a step of GATConv whose kernels do nothing

An operation is a call of one of torch's operators, unless that only makes a view or allocates. A kernel is
one of ours. A wait is a value that the host reads from the device. Tensors deny being on the CPU meanwhile,
so that none of our shortcuts for it runs. Stock code takes the same path on either device.
"""

import argparse
import contextlib
import copy
import itertools
import statistics
import time
import timeit
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch_geometric.nn as pyg
from torch.utils._python_dispatch import TorchDispatchMode

import fastgat
from fastgat import Graph, _torch
from fastgat.backends import cuda, triton
from fastgat.cli.output import print_table
from fastgat.compat import pygat
from fastgat.graph import cache
from tests.compat import plain_pygat
from tests.cuda import counts, emulate
from tests.problems import as_on_gpu, random_edges

# Enough edges for a graph to get its plan.
NODES, EDGES = 2000, 20_000
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "resize_", "_unsafe_view", "promote_types"}
_WAITING = {"equal", "nonzero", "masked_select", "bincount", "repeat_interleave", "_unique2"}


class Cost(NamedTuple):
    operations: int
    kernels: int
    waits: int
    names: Counter


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.kernels, self.waits = Counter(), 0, 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or name in _FREE):
            indices = arguments[1] if name in ("index", "index_put", "index_put_") else ()
            is_masked = any(index is not None and index.dtype == torch.bool for index in indices)
            self.waits += name in _WAITING or name == "_local_scalar_dense" or is_masked
            self.names[name] += 1
        return operator(*arguments, **(keywords or {}))

    def waiting(self, function):
        """For what waits on a GPU, and is no operator on the CPU."""

        def counted(*arguments):
            self.waits += 1
            return function(*arguments)

        return counted


@contextlib.contextmanager
def _triton_launches(counting):
    """Counts them, and runs none. The host reads the results of a graph's kernels, so those are CUDA's."""
    from triton import JITFunction

    def run(*arguments, **keywords):
        counting.kernels += 1

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.multiple(triton, missing=lambda device_type: None, SORT=cuda.SORT),
    ):
        yield


def cost(step, backend):
    """Of the third call. The first prepares what is kept, and the second shows whether the graph changes."""
    counting = _Counting()
    with (
        as_on_gpu(),
        counts.metered(skip_kernels=False) as meter,
        fastgat.use_backend(backend),
        _triton_launches(counting),
        mock.patch.object(torch.Tensor, "tolist", counting.waiting(torch.Tensor.tolist)),
        mock.patch.object(cache, "finish_queued_work", counting.waiting(cache.finish_queued_work)),
        # The counting mode must not look like a tracer, for which our operators take another path.
        mock.patch.object(torch._C, "_len_torch_dispatch_stack", int),
        mock.patch.object(_torch, "_dispatch_modes", int),
        counting,
    ):
        step(), step()
        counting.names.clear()
        meter.launches = counting.kernels = counting.waits = 0
        step()
    return Cost(counting.names.total(), meter.launches + counting.kernels, counting.waits, counting.names)


def _step(function, *inputs):
    """Forward and backward of `function`, on the next of each of `inputs` that is an iterator."""
    leaves = [t for t in inputs if isinstance(t, torch.Tensor) and t.requires_grad]
    leaves += function.parameters() if isinstance(function, torch.nn.Module) else []
    upstream = []

    def step():
        out = function(*(next(t) if hasattr(t, "__next__") else t for t in inputs))
        if not upstream:
            upstream.append(torch.randn_like(out))
        torch.autograd.grad(out, leaves, upstream)

    return step


def _features(*shape):
    return torch.randn(shape, requires_grad=True)


def _layers(stock, *inputs):
    return _step(stock, *inputs), _step(fastgat.accelerate(copy.deepcopy(stock), verbose=False), *inputs)


def same_graph(nodes=NODES, edges=EDGES):
    return _layers(pyg.GATConv(16, 8, heads=8), _features(nodes, 16), random_edges(nodes, nodes, edges))


def new_graph():
    graphs = itertools.cycle([random_edges(NODES, NODES, EDGES) for _ in range(8)])
    return _layers(pyg.GATConv(16, 8, heads=8), _features(NODES, 16), graphs)


def transformer():
    stock, edges = pyg.TransformerConv(16, 8, heads=8, edge_dim=5), random_edges(NODES, NODES, EDGES)
    return _layers(stock, _features(NODES, 16), edges, torch.randn(EDGES, 5))


def pygat_head():
    inputs = _features(200, 16), (torch.rand(200, 200) < 0.05).float()
    return (_step(module.GraphAttentionLayer(16, 8, 0.0, 0.2), *inputs) for module in (plain_pygat, pygat))


def masked_dot():
    def stock(query, key, value, mask):
        query, key, value = (t.transpose(1, 2) for t in (query, key, value))
        scores = (query @ key.mT / 8**0.5).masked_fill(~mask[:, None], -torch.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2)

    def ours(query, key, value, mask):
        return fastgat.dot_attention(query, key, value, Graph.from_adjacency(mask))

    inputs = *(_features(64, 20, 4, 8) for _ in range(3)), torch.rand(64, 20, 20) < 0.5
    return _step(stock, *inputs), _step(ours, *inputs)


def gated_message():
    def message(k_i, q_j, v_j):
        return torch.sigmoid(k_i + q_j) * v_j

    def stock(k, q, v, edges):
        src, dst = edges
        rows = message(k.index_select(0, dst), q.index_select(0, src), v.index_select(0, src))
        return torch.zeros_like(k).index_add_(0, dst, rows)

    def ours(k, q, v, edges):
        return fastgat.propagate(message, edges, k=k, q=q, v=v)

    inputs = *(_features(NODES, 64) for _ in range(3)), random_edges(NODES, NODES, EDGES)
    return _step(stock, *inputs), _step(ours, *inputs)


CASES = {
    "GATConv, the same edge_index": same_graph,
    "GATConv, a new graph each step": new_graph,
    "TransformerConv with edge_dim, 8 heads": transformer,
    "A pyGAT head": pygat_head,
    "A masked dot product, batch of 64": masked_dot,
    "propagate, a gated sum": gated_message,
}


def costs(case, backend):
    """Stock's and ours. Edge programs run on Triton under either backend."""
    torch.manual_seed(0)
    cache.clear()
    return [cost(step, "triton" if case is gated_message else backend) for step in case()]


def host_seconds():
    """Stock's and ours, on a graph so small that torch's own operators take next to no time on it."""
    steps, times = same_graph(nodes=8, edges=24), ([], [])
    with as_on_gpu(), counts.metered(skip_kernels=False) as meter:
        for step in steps:
            step()
        meter.skips_kernels = True
        for _, (step, found) in itertools.product(range(41), zip(steps, times, strict=True)):
            found.append(timeit.timeit(step, number=50, timer=time.process_time) / 50)
    return [statistics.median(found) for found in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--names", action="store_true", help="also list our operations")
    arguments = parser.parse_args()
    emulate.enter("-m", "tests.cuda.steps", *(f"--{name}" for name, on in vars(arguments).items() if on))
    torch.set_num_threads(1)
    if arguments.time:
        print("stock: {:.0f} µs, ours: {:.0f} µs".format(*(1e6 * seconds for seconds in host_seconds())))
        return
    rows = []
    for name, case in CASES.items():
        (stock, on_cuda), (_, on_triton) = costs(case, "cuda"), costs(case, "triton")
        ours = [f"{c.operations:,} + {c.kernels}, {c.waits:,}" for c in (on_cuda, on_triton)]
        rows.append([name, f"{stock.operations}, {stock.waits}", *ours])
        if arguments.names:
            print(f"{name}\n  cuda: {dict(on_cuda.names)}\n  triton: {dict(on_triton.names)}")
    print_table(["case", "stock: operations, waits", "cuda: operations + kernels, waits", "triton"], rows)


if __name__ == "__main__":
    main()
