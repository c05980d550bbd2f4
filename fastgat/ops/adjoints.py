"""The transposes of `aggregate` and of attention. Each runs that operator's backward as its own forward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastgat.backends import selection
from fastgat.backends.interface import AggregateCall, AggregateInputs, AggregateOptions, Saving
from fastgat.graph import Graph
from fastgat.graph.structure import Structure
from fastgat.ops.aggregate import AGGREGATE, aggregate
from fastgat.ops.differentiable import proven


def reversed_graph(graph: Graph) -> Graph:
    """The same listed edges in the same order, each the other way round."""
    rows = graph._rows()
    return replace(graph, _structure=Structure(rows.by_src, rows.by_dst, rows.origin, True), _seal=None)


def edge_dots(dst: Tensor, src: Tensor, graph: Graph) -> Tensor:
    """From [H, N_dst, C] and [H, N_src, C], each listed edge's dot product [H, E], with no E×H×C tensor."""
    backend = selection.select("cpu" if src.is_cpu else src.device.type)
    if backend != "reference":
        weight = src.new_empty(()).expand(len(src), graph.num_edges)  # only its shape is read
        call = AggregateCall(AggregateInputs(src, weight), graph._structure, AggregateOptions("sum", backend))
        call = proven(AGGREGATE, call, Saving.ALL)
        backend = call.options.backend
    if backend == "reference":
        j, i = graph.edge_index
        return (dst[:, i] * src[:, j]).sum(-1)
    return _EdgeDots.apply(dst, src, graph, call)


class _EdgeDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dst: Tensor, src: Tensor, graph: Graph, call: AggregateCall) -> Tensor:
        ctx.save_for_backward(dst, src)
        ctx.graph = graph
        return AGGREGATE.backward(call, (None,), (dst,), (False, True))[1]  # type: ignore[misc, return-value]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (dst, src), needed = ctx.saved_tensors, ctx.needs_input_grad
        d_dst = aggregate(src, ctx.graph, "sum", edge_weight=upstream) if needed[0] else None
        d_src = aggregate(dst, reversed_graph(ctx.graph), "sum", edge_weight=upstream) if needed[1] else None
        return d_dst, d_src, None, None


def shared_out(attend: Callable[..., Tensor], count: int, value: Tensor, *inputs: Tensor | None) -> Tensor:
    """Aᵀ·value, where `attend(x, *inputs)` is A·x for x [..., count, H, D]. Its dropout must not vary."""
    return _SharedOut.apply(attend, count, value, *inputs)


class _SharedOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attend: Any, count: int, value: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(value, *inputs)
        ctx.attend = attend
        with torch.inference_mode(False), torch.enable_grad():
            fixed = [t if t is None else t.clone() if t.is_inference() else t.detach() for t in inputs]
            x = value.new_zeros((*value.shape[:-3], count, *value.shape[-2:])).requires_grad_()
            return torch.autograd.grad(attend(x, *fixed), x, value)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        """<upstream, Aᵀ·value> equals <A·upstream, value>, so the gradients are those of `attend`."""
        (value, *inputs), needed, is_followed = (
            ctx.saved_tensors,
            ctx.needs_input_grad[3:],
            torch.is_grad_enabled(),
        )
        with torch.enable_grad():
            inputs = [t if t is None else t.view_as(t) for t in inputs]
            d_value = ctx.attend(upstream, *inputs)
        wanted = [t for t, need in zip(inputs, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(d_value, wanted, value, create_graph=is_followed) if wanted else ())
        d_value = d_value if is_followed else d_value.detach()
        return None, None, d_value, *[next(grads) if need else None for need in needed]
