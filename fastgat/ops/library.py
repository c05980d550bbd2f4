"""Attention as registered operators, for torch.compile, torch.export, tracers and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from fastgat.backends import fused, selection
from fastgat.backends.interface import Inputs, Options, sum_dtype
from fastgat.graph import Graph
from fastgat.graph.structure import Structure
from fastgat.ops.autograd import needs_reference, reference_gradients

_PROBLEM = (
    "Tensor value, Tensor? src, Tensor? dst, Tensor? att, Tensor? edge_term, Tensor? edge_bias, "
    "Tensor? edge_weight, Tensor? seed, Tensor[] graph, str backend, "
    "float slope_above, float slope_below, float dropout, bool is_dense, bool return_attention"
)


def attention(
    backend: str, inputs: Inputs, graph: Graph, options: Options, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows = graph._structure.tensors()[:6]
    out, weights, _ = torch.ops.fastgat.attention(*inputs, seed, rows, backend, *options)
    return out, weights


def _unpack(problem: tuple[Any, ...]) -> tuple[Inputs, Structure, Options, Tensor | None]:
    return Inputs(*problem[:7]), Structure.of(problem[8]), Options(*problem[10:]), problem[7]


def _kernels(problem: tuple[Any, ...]) -> Any:
    """The backend chosen when the call was traced or, for a program that has since moved, the best here."""
    name, device = problem[9], problem[0].device
    usable = selection.available_backends(device)[:-1]
    if not usable:
        raise RuntimeError(f"this program calls fastgat's fused kernels, and none runs on {device} here")
    return selection.kernels(name if name in usable else usable[0])


@torch.library.custom_op(
    "fastgat::attention", mutates_args=(), schema=f"({_PROBLEM}) -> (Tensor, Tensor, Tensor)"
)
def _forward(*problem: Any) -> tuple[Tensor, Tensor, Any]:
    out, weights, stats = fused.forward(_kernels(problem), *_unpack(problem), True)
    return out, out.new_empty(0) if weights is None else weights, stats


@_forward.register_fake
def _(*problem: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, structure, options, _ = _unpack(problem)
    value, num_dst = inputs.value, structure.by_dst.ptr.shape[0] - 1
    *batch, _, heads, width = value.shape
    weights = (*batch, fused.num_edge_ids(structure, options), heads) if options.return_attention else (0,)
    stats = value.new_empty((*batch, num_dst, 2, heads), dtype=sum_dtype(value.dtype))
    return value.new_empty((*batch, num_dst, heads, width)), value.new_empty(weights), stats


@torch.library.custom_op(
    "fastgat::attention_backward",
    mutates_args=(),
    schema=f"(Tensor stats, Tensor d_out, Tensor? d_attention, bool[] needed, {_PROBLEM}) -> Tensor[]",
)
def _backward(stats: Tensor, d_out: Tensor, d_attention: Any, needed: list[bool], *problem: Any) -> Any:
    grads = fused.backward(_kernels(problem), *_unpack(problem), stats, d_out, d_attention, needed)
    return [grad for grad in grads if grad is not None]


@_backward.register_fake
def _(stats: Tensor, d_out: Tensor, d_attention: Any, needed: list[bool], *problem: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(problem[:7], needed, strict=True) if need]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2], *inputs[:8], *inputs[8])
    ctx.mark_non_differentiable(output[2])
    ctx.constants = inputs[9:]


def _gradients(ctx: Any, d_out: Tensor, d_attention: Tensor | None, _: Tensor) -> tuple[Any, ...]:
    stats, *saved = ctx.saved_tensors
    problem = (*saved[:8], saved[8:], *ctx.constants)
    inputs, structure, options, seed = _unpack(problem)
    needed = list(ctx.needs_input_grad[:7])
    d_attention = d_attention if options.return_attention else None
    if needs_reference(d_out, d_attention):
        graph = Graph(structure, structure.by_dst.edge, False, options.is_dense)
        grads = reference_gradients(inputs, graph, options, seed, d_out, d_attention, needed)
    else:
        found = iter(torch.ops.fastgat.attention_backward(stats, d_out, d_attention, needed, *problem))
        grads = [next(found) if need else None for need in needed]
    return *grads, None, [None] * len(saved[8:]), *[None] * len(ctx.constants)


_forward.register_autograd(_gradients, setup_context=_setup_context)
