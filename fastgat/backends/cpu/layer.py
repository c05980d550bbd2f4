"""Launching csrc/cpu/layer.h: a GAT layer after its projection."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import addressable, cpu_module
from fastgat.backends import fused, memory, native
from fastgat.backends.interface import Saving


class LayerInputs(NamedTuple):
    value: Tensor  # [N, H * D]
    att_src: Tensor  # [1, H, D]
    att_dst: Tensor
    bias: Tensor | None  # [H * D], or [D] for the mean over heads
    edge_attr: Tensor | None = None  # [edges as they were given, F]
    edge_matrix: Tensor | None = None  # [H * D, F]
    att_edge: Tensor | None = None  # [1, H, D]


class LayerOptions(NamedTuple):
    negative_slope: float
    dropout: float
    averages: bool


def forward(call: Any, saving: Saving) -> tuple[tuple[Tensor], tuple[Tensor]]:
    (value, att_src, *_), (layer, _held) = call.inputs, _layer(call, bool(saving))
    workspace = memory.allocate(value, (cpu_module.layer_workspace(layer),), value.dtype)
    shape = (len(value), att_src.shape[2]) if call.options.averages else value.shape
    out = memory.allocate(value, shape, value.dtype)
    cpu_module.layer_forward(layer, workspace.data_ptr(), out.data_ptr(), torch.get_num_threads())
    return (out,), (workspace,)


def backward(call: Any, saved: Sequence[Any], upstream: Sequence[Any], needed: Sequence[bool]) -> Any:
    (layer, _held), dtype = _layer(call, True), call.inputs.value.dtype
    workspace, d_out = fused.as_saved(saved[0], dtype), addressable(upstream[0]).contiguous()
    grads = [
        None if t is None or (name == "edge_attr" and not need) else memory.allocate(t, t.shape, dtype)
        for name, t, need in zip(LayerInputs._fields, call.inputs, needed, strict=True)
    ]
    addresses = workspace.data_ptr(), d_out.data_ptr(), [0 if t is None else t.data_ptr() for t in grads]
    cpu_module.layer_backward(layer, *addresses, torch.get_num_threads())
    return grads


def _layer(call: Any, saves: bool) -> tuple[tuple[Any, ...], Any]:
    """The module's struct `Layer`, and the tensors that must outlive its addresses."""
    inputs, structure, (slope, dropout, averages), seed = call
    held = [t if t is None else addressable(t).contiguous() for t in inputs]
    attr, (_, heads, width) = inputs.edge_attr, inputs.att_src.shape
    sizes = len(inputs.value), heads, width, *((0, 0) if attr is None else attr.shape)
    flags = inputs.value.dtype is torch.float64, averages, saves
    rule = native.dropout(seed, dropout)
    graph = structure.by_dst, structure.by_src, structure.origin
    return (sizes, flags, slope, rule, graph, [0 if t is None else t.data_ptr() for t in held]), held
