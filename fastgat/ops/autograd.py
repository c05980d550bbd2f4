"""Autograd for eager calls, which costs a third of a registered operator's dispatch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import is_traced, is_transformed
from fastgat.backends import fused, reference
from fastgat.backends.interface import Inputs, Options
from fastgat.graph import Graph


class FusedAttention(torch.autograd.Function):
    """Saves the inputs and some floats for each target: never the output, and nothing per edge."""

    @staticmethod
    def forward(ctx: Any, setting: Any, seed: Tensor | None, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        kernels, graph, options, is_ready = ctx.setting = setting
        out, attention, stats, sums = fused.forward(
            kernels, Inputs(*tensors), graph._structure, options, seed, True, is_ready, True
        )
        ctx.save_for_backward(seed, stats, sums, *tensors)
        ctx.set_materialize_grads(False)
        return out, attention

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_attention: Tensor | None) -> tuple[Tensor | None, ...]:
        kernels, graph, options, _ = ctx.setting
        seed, stats, sums, *tensors = ctx.saved_tensors
        inputs, needed = Inputs(*tensors), ctx.needs_input_grad[2:]
        if d_out is None:
            d_out = inputs.value.new_zeros((*stats.shape[:-2], *inputs.value.shape[-2:]))
        if needs_reference(d_out, d_attention) or is_traced(d_out, d_attention):
            return None, None, *reference_gradients(inputs, graph, options, seed, d_out, d_attention, needed)
        structure = graph._structure
        grads = fused.backward(
            kernels, inputs, structure, options, seed, stats, d_out, d_attention, needed, sums
        )
        return None, None, *grads


# `Function.apply` spends 8 µs on the wrappers of torch.func, which a usual call has none of, to call this.
_apply = super(torch.autograd.Function, FusedAttention).apply  # type: ignore[attr-defined]


def attention(setting: tuple[Any, Graph, Options, bool], seed: Tensor | None, inputs: Inputs) -> Any:
    return _apply(setting, seed, *inputs) if setting[3] else FusedAttention.apply(setting, seed, *inputs)


def needs_reference(*grads: Tensor | None) -> bool:
    """Whether this backward is itself being differentiated or batched, which no kernel can follow."""
    if torch.is_grad_enabled() or is_transformed():
        return True
    return any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in grads)


def reference_gradients(
    inputs: Inputs,
    graph: Graph,
    options: Options,
    seed: Tensor | None,
    d_out: Tensor,
    d_attention: Tensor | None,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Gradients through a second, plain forward pass, at the reference's cost in memory."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may be, or be computed from, another. Fresh views keep the derivatives partial.
        inputs = Inputs._make(t if t is None else t.view_as(t) for t in inputs)
        results = reference.attention(inputs, graph, options, seed)
    pairs = [
        (r, d)
        for r, d in zip(results, (d_out, d_attention), strict=True)
        if d is not None and r.requires_grad
    ]
    wanted: Any = [t for t, need in zip(inputs, needed, strict=True) if need]
    outputs, upstream = zip(*pairs, strict=True)
    grads = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]
