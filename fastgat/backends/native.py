"""The one place where tensors become addresses for the C++ and CUDA modules.

The modules do not link libtorch and trust what they are given. csrc/common/bindings.h reads these tuples.
"""

from typing import Any

import torch
from torch import Tensor

from fastgat.backends.interface import Call, Gather, Inputs, dropout_rule
from fastgat.graph.mask import Mask

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
REDUCTIONS = {"sum": 0, "mean": 1, "max": 2}


def view(tensor: Tensor | None) -> tuple[int, tuple[int, ...]] | None:
    return None if tensor is None else (tensor.data_ptr(), tensor.stride())


def views(tensors: Inputs) -> list[Any]:
    return [None if t is None else (t.data_ptr(), t.stride()) for t in tensors]


def problem(call: Call) -> tuple[Any, ...]:
    """A `Call` as the modules' struct `Problem`."""
    inputs, graph, options, seed, stats = call
    *batch, num_src, heads, width = inputs.value.shape
    channels = 0 if inputs.att is None else inputs.att.shape[1]
    if isinstance(graph, Mask):
        edges, rows = 0, [0] * 6
    else:
        edges, rows = graph.num_edges, [t.data_ptr() for t in (*graph.by_dst, *graph.by_src)]
    sizes = (batch[0] if batch else 1, num_src, graph.num_dst, edges)
    return (
        (DTYPES[inputs.value.dtype], *sizes, heads, width, channels, options.is_dense),
        rows,
        views(inputs),
        view(stats),
        (options.slope_above, options.slope_below),
        None if seed is None else (seed.data_ptr(), *dropout_rule(options.dropout)),
    )


def gather(call: Gather) -> tuple[Any, ...]:
    """A `Gather` as the modules' struct of that name."""
    rows, reduce, features, *factors = call
    *batch, _, width = features.shape
    sizes = (batch[0] if batch else 1, rows.ptr.shape[0] - 1, rows.edge.shape[0], width)
    return (
        (DTYPES[features.dtype], REDUCTIONS[reduce], *sizes),
        [t.data_ptr() for t in rows],
        [view(t) for t in (features, *factors)],
    )
