"""Calls, as the tuples that csrc/common/bindings.h reads.

The C++ and CUDA modules do not link libtorch. They ask a tensor for its address and strides, and trust these.
"""

from typing import Any

import torch

from fastgat.backends.interface import Call, Gather, MaskRows, dropout_rule
from fastgat.backends.scores import SCORES
from fastgat.graph.mask import Mask

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
REDUCTIONS = {"sum": 0, "mean": 1, "max": 2}
# The modules number the scores in this order.
_SCORES = {score.name: (number, score.has_channels) for number, score in enumerate(SCORES.values())}


def dropout(seed: torch.Tensor | None, rate: float) -> tuple[int, int, float] | None:
    """The modules' struct `DropoutRule`."""
    return None if seed is None else (seed.data_ptr(), *dropout_rule(rate))


def problem(call: Call) -> tuple[Any, ...]:
    """A `Call` as the modules' struct `Problem`."""
    inputs, graph, options, seed, stats, sums, _, projected = call
    value, (score, has_channels) = inputs.value, _SCORES[options.score]
    channels = inputs.src.shape[-1] if has_channels else 0  # type: ignore[union-attr]
    rows = None if isinstance(graph, Mask) else (graph.by_dst, graph.by_src)
    rule = dropout(seed, options.dropout)
    sizes = DTYPES[value.dtype], value.shape, graph.num_dst, channels
    return *sizes, rows, inputs, stats, options, rule, sums, score, projected


def gather(call: Gather) -> tuple[Any, ...]:
    """A `Gather` as the modules' struct of that name."""
    rows, reduce, features, *factors = call
    *batch, _, width = features.shape
    if isinstance(rows, MaskRows):
        num_src, num_dst = rows.mask.num_src, rows.mask.num_dst
        lists, counts = None, (num_src if rows.are_sources else num_dst, num_src * num_dst)
    else:
        lists, counts = rows, (rows.ptr.shape[0] - 1, rows.edge.shape[0])
    sizes = DTYPES[features.dtype], REDUCTIONS[reduce], batch[0] if batch else 1, *counts, width
    return sizes, lists, (features, *factors)
