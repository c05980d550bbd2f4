"""`aggregate` under autograd: a Function for eager calls, and registered operators for traced ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe, is_traced
from fastgat.backends import fused_aggregate, reference_aggregate
from fastgat.graph.graph import structure_of
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure
from fastgat.ops.autograd import needs_reference
from fastgat.ops.library import recorded_kernels
from fastgat.ops.registry import register

_PROBLEM = "Tensor value, Tensor? weight, Tensor[] graph, str backend, str reduce"


class FusedAggregate(torch.autograd.Function):
    """Saves the inputs and, for "max", one integer per element of the output."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor | None, setting: Any) -> Tensor:
        kernels, structure, reduce = ctx.setting = setting
        out, winner = fused_aggregate.forward(kernels, value, weight, structure, reduce, True)
        ctx.save_for_backward(value, weight, winner)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        kernels, structure, reduce = ctx.setting
        value, weight, winner = ctx.saved_tensors
        needed = ctx.needs_input_grad[:2]
        if needs_reference(d_out) or is_traced(d_out):
            return *_reference_gradients(value, weight, structure, reduce, d_out, needed), None
        return *fused_aggregate.backward(
            kernels, value, weight, structure, reduce, winner, d_out, needed
        ), None


def _reference_gradients(
    value: Tensor,
    weight: Tensor | None,
    structure: Structure | Mask,
    reduce: str,
    d_out: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may be computed from the other. Fresh views keep the derivatives partial.
        value, weight = value.view_as(value), None if weight is None else weight.view_as(weight)
        out = reference_aggregate.aggregate(value, weight, structure, reduce)
    wanted: Any = [t for t, need in zip((value, weight), needed, strict=True) if need]
    grads = iter(torch.autograd.grad(out, wanted, d_out, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]


def _checked(value: Tensor, weight: Any, graph: list[Tensor], _: str, reduce: str) -> tuple[Any, ...]:
    """A recorded program skips the operator's checks, and may be run on what it was not recorded for."""
    structure = structure_of([t.contiguous() for t in graph])
    *batch, num_src, _ = value.shape  # type: ignore[assignment]
    edges = structure.num_dst * num_src if isinstance(structure, Mask) else structure.num_edges
    fits = (
        num_src == structure.num_src
        and len(batch) < 2
        and (not isinstance(structure, Mask) or structure.fits(batch))
        and (weight is None or weight.shape in ((edges,), (*batch, edges)))
        and all(t is None or t.device == value.device for t in (weight, *graph))
    )
    if not fits:
        raise ValueError(
            f"this program was recorded for other inputs: value is {describe(value)} on {value.device} and "
            f"edge_weight is {describe(weight)}, for a graph of {structure.num_src} sources"
        )
    return value, weight, structure, reduce


def _forward(*problem: Any) -> tuple[Tensor, Tensor]:
    kernels = recorded_kernels(problem[3], problem[0].device)
    out, winner = fused_aggregate.forward(kernels, *_checked(*problem), True)  # type: ignore[call-arg]
    return out, out.new_empty(0, dtype=torch.int32) if winner is None else winner


def _blank_winner(out: Tensor, reduce: str) -> Tensor:
    return out.new_empty(out.shape if reduce == "max" else (0,), dtype=torch.int32)


def _fake_forward(
    value: Tensor, weight: Any, graph: list[Tensor], _: str, reduce: str
) -> tuple[Tensor, Tensor]:
    out = value.new_empty((*value.shape[:-2], structure_of(graph).num_dst, value.shape[-1]))
    return out, _blank_winner(out, reduce)


def _plain_forward(*problem: Any) -> tuple[Tensor, Tensor]:
    out = reference_aggregate.aggregate(*_checked(*problem))
    # Only the fused backward reads the winners, and it never follows this function.
    return out, _blank_winner(out, problem[4]).zero_()


def _backward(winner: Tensor, d_out: Tensor, needed: list[bool], *problem: Any) -> list[Tensor]:
    kernels = recorded_kernels(problem[3], problem[0].device)
    value, weight, structure, reduce = _checked(*problem)
    chosen = winner if reduce == "max" else None
    grads = fused_aggregate.backward(kernels, value, weight, structure, reduce, chosen, d_out, needed)
    return [grad.contiguous() for grad in grads if grad is not None]


def _fake_backward(winner: Tensor, d_out: Tensor, needed: list[bool], *problem: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(problem[:2], needed, strict=True) if need]


def _plain_backward(winner: Tensor, d_out: Tensor, needed: list[bool], *problem: Any) -> list[Tensor]:
    def result(wanted: dict[int, Tensor]) -> Tensor:
        return _plain_forward(*(wanted.get(i, given) for i, given in enumerate(problem)))[0]

    pull_back = torch.func.vjp(result, {i: problem[i] for i, need in enumerate(needed) if need})[1]
    return list(pull_back(d_out)[0].values())


def _save(ctx: Any, problem: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(results[1], *problem[:2], *problem[2])
    ctx.mark_non_differentiable(results[1])
    ctx.constants = problem[3:]


def _gradients(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    winner, value, weight, *graph = ctx.saved_tensors
    backend, reduce = ctx.constants
    needed = list(ctx.needs_input_grad[:2])
    if needs_reference(d_out):
        grads = _reference_gradients(value, weight, structure_of(graph), reduce, d_out, needed)
    else:
        problem = (value, weight, graph, backend, reduce)
        found = iter(torch.ops.fastgat.aggregate_backward(winner, d_out, needed, *problem))
        grads = [next(found) if need else None for need in needed]
    return *grads, None, None, None


register(
    "aggregate",
    f"({_PROBLEM}) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_fake_forward,
    plain=_plain_forward,
    save=_save,
    gradients=_gradients,
)
register(
    "aggregate_backward",
    f"(Tensor winner, Tensor d_out, bool[] needed, {_PROBLEM}) -> Tensor[]",
    kernel=_backward,
    fake=_fake_backward,
    plain=_plain_backward,
)
