"""Launching csrc/cpu/layer: a whole layer, as one call forward and one backward.

It computes in float32 or float64. Half-precision tensors are widened on the way in, and results rounded once.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module, is_addressable
from fastgat.backends import fused, memory, native
from fastgat.backends.interface import Saving, dropout_rule
from fastgat.backends.layer import LayerCall, UnsortedEdges
from fastgat.graph.mask import Mask
from fastgat.graph.structure import raise_bad_id

DTYPES = tuple(native.DTYPES)
_is_given = functools.partial(operator.is_not, None)


def forward(call: LayerCall, saving: Saving) -> tuple[tuple[Tensor], tuple[Tensor | None]]:
    options, structure = call.options, call.structure
    dtype, layer = DTYPES[options.dtype], _layer(call, saving)
    like = next(filter(_is_given, layer[1]))
    out = memory.allocate(like, (structure.num_dst, _out_width(call)), dtype)
    workspace = cpu_module.layer_forward(
        layer, out, lambda size: memory.allocate(like, (size,), dtype), torch.get_num_threads()
    )
    if workspace is False:
        raise_bad_id(*structure)
    return (out if options.out_dtype == options.dtype else out.to(DTYPES[options.out_dtype]),), (workspace,)


def backward(call: LayerCall, saved: Sequence[Any], upstream: Sequence[Any], needed: Sequence[bool]) -> Any:
    dtype, layer = DTYPES[call.options.dtype], _layer(call, Saving.ALL)
    pairs = zip(layer[1], needed, strict=True)
    grads: Any = [memory.allocate(t, t.shape, dtype) if need else None for t, need in pairs]
    (d_out,) = _laid_out(upstream, dtype)
    cpu_module.layer_backward(layer, fused.as_saved(saved[0], dtype), d_out, grads, torch.get_num_threads())
    given: Any = zip(grads, call.inputs, strict=True)
    return [g if g is None or t.dtype is dtype else g.to(t.dtype) for g, t in given]


def shapes(call: LayerCall) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of `forward`'s results with `Saving.NEEDED`. Counts of nodes may be symbolic."""
    options, structure, presence = call.options, call.structure, [t is not None for t in call.inputs]
    source, target = (cpu_module.layer_workspace(options, presence, *one) for one in ((1, 0), (0, 1)))
    return [
        ((structure.num_dst, _out_width(call)), DTYPES[options.out_dtype]),
        ((source * structure.num_src + target * structure.num_dst,), DTYPES[options.dtype]),
    ]


def _out_width(call: LayerCall) -> int:
    options = call.options
    return options.width if options.averages else options.heads * options.width


def _laid_out(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [
        t
        if t is None or (t.dtype is dtype and t.is_contiguous() and is_addressable(t))
        else addressable(t).to(dtype).contiguous()
        for t in tensors
    ]


def _layer(call: LayerCall, saving: Saving) -> tuple[Any, ...]:
    """The struct `Layer` of csrc/cpu/layer/layer.h, as the tuple that its bindings read."""
    inputs, structure, options, seed = call
    edges: tuple[Any, ...]
    if type(structure) is UnsortedEdges:
        ids = structure.edge_index
        given, edges = ids.shape[1], (ids, ids.itemsize)
    else:
        is_dense = isinstance(structure, Mask)
        rows = structure.structure() if is_dense else structure
        given = 0 if inputs.edge_attr is None else inputs.edge_attr.shape[0]
        edges = rows.by_dst, rows.by_src, rows.origin, is_dense
    rules: Any = None, None
    if seed is not None:
        first = seed.data_ptr()
        of_weights = first + 8 * bool(options.value_dropout), *dropout_rule(options.dropout)
        of_values = first, *dropout_rule(options.value_dropout)
        rules = of_weights if options.dropout else None, of_values if options.value_dropout else None
    graph = structure.num_src, structure.num_dst, given, options.self_loops, edges
    return options, _laid_out(inputs, DTYPES[options.dtype]), graph, rules, saving
