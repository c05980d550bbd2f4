"""The general engine as a differentiable operator. Its backward runs the derived program through it again.

It takes any number of tensors and has derivatives of any order, so it is no `differentiable.Operation`.
"""

import functools
import importlib
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastgat._runtime import addressable, describe, is_addressable
from fastgat._torch import (
    below_autograd,
    direct_apply,
    is_batched_gradient,
    is_traced,
    is_transformed,
    never_compiled,
    profiled_as,
)
from fastgat.backends import memory, selection, self_check
from fastgat.backends.reference import steps as reference
from fastgat.backends.self_check import program as trial
from fastgat.graph.graph import structure_of
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure
from fastgat.ops.differentiable import needs_gradients
from fastgat.program.derive import derivative
from fastgat.program.steps import DST, EDGE, SHARED, Program, Result, parsed
from fastgat.program.sweeps import schedule

Edges = Structure | Mask


def edges_of(structure: Structure | Mask) -> Edges:
    """The engine walks a mask as the list of its edges."""
    return structure.structure() if isinstance(structure, Mask) and structure.bits.shape[-1] else structure


def edge_count(edges: Edges) -> int:
    return (
        edges.num_edges
        if isinstance(edges, Structure) or edges.bits.shape[-1]
        else edges.num_dst * edges.num_src
    )


def run_program(
    program: Program, inputs: Sequence[Tensor], edges: Edges, seed: Tensor | None, backend: str
) -> Sequence[Tensor]:
    """The program's outputs."""
    if backend == "reference" or is_transformed():
        return reference.run(program, inputs, edges, seed)
    if is_traced(*inputs):
        return torch.ops.fastgat.program(program.text, list(inputs), edges.tensors(), seed, backend)
    edges = edges_of(edges)
    if needs_gradients(inputs):
        return _apply((program, edges, backend, False), seed, *inputs)
    return _launch(program, inputs, edges, seed, backend)


@functools.cache
def _engine(backend: str) -> Any:
    """The module with `prepare` and `run`. The CUDA kernels have no engine of their own."""
    if backend == "cuda" and "triton" not in selection.available_backends("cuda"):
        warnings.warn(
            "Edge programs need Triton on a GPU. Without it they hold a row for each edge.", RuntimeWarning, 2
        )
        return None
    return importlib.import_module(f"fastgat.backends.{backend.replace('cuda', 'triton')}.program")


def _count(edges: Edges, place: int) -> int:
    """The number of rows of a place."""
    if place == EDGE:
        return edge_count(edges)
    return 1 if place == SHARED else edges.num_dst if place == DST else edges.num_src


def _blanks(
    program: Program, wanted: Sequence[Result], inputs: Sequence[Tensor], edges: Edges, make: Any
) -> list[Tensor]:
    first, blanks = inputs[0], []
    for step, shape, like, dtype in wanted:
        if like is not None:
            blanks.append(make(first, inputs[like].shape, inputs[like].dtype))
        else:
            blanks.append(
                make(
                    first,
                    (_count(edges, step.place), *shape) if step.place else shape,
                    dtype or program.dtype,
                )
            )
    return blanks


def _allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return memory.allocate(like, shape, dtype) if shape else like.new_empty((), dtype=dtype)


def _laid_out(tensor: Tensor, place: int) -> Tensor:
    """With contiguous rows. They may lie apart, as a slice's do, or all in one place."""
    tensor = addressable(tensor)
    if place == SHARED or not len(tensor):
        return tensor.contiguous()
    if tensor[0].is_contiguous():
        return tensor
    return tensor.contiguous() if tensor.stride(0) else tensor[:1].contiguous().expand_as(tensor)


def _is_proven(program: Program, edges: Edges) -> bool:
    """Whether the GPU's engine, which is Triton's under either backend, has passed its self-check."""
    is_listed = isinstance(edges, Structure)
    device = (edges.by_dst.ptr if isinstance(edges, Structure) else edges.bits).device
    run = functools.partial(trial.run, _launch, program.dtype, edges, device)
    return (
        self_check.trusted("triton", device, ("program", program.dtype, is_listed), run, alone=True)
        == "triton"
    )


def _launch(
    program: Program, inputs: Sequence[Tensor], edges: Edges, seed: Tensor | None, backend: str
) -> list[Tensor]:
    if (engine := _engine(backend)) is None or not (backend == "cpu" or _is_proven(program, edges)):
        return reference.run(program, inputs, edges, seed)
    if (known := program.derived.get(engine)) is None:
        order = schedule(program)
        wanted = (*program.outputs, *[Result(step, (step.width,)) for step in order.scratch])
        known = program.derived[engine] = engine.prepare(program, order), wanted
    with profiled_as("FusedProgram"):
        tensors = [
            t if t.is_contiguous() and is_addressable(t) else _laid_out(t, step.place)
            for t, step in zip(inputs, program.inputs, strict=True)
        ]
        made = _blanks(program, known[1], inputs, edges, _allocate)
        engine.run(known[0], tensors + made, edges, seed)
    return made[: len(program.outputs)]


class FusedProgram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, seed: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        program, edges, backend, is_recorded = ctx.call = call
        if is_recorded:
            with below_autograd():
                outputs = torch.ops.fastgat.program(
                    program.text, list(inputs), edges.tensors(), seed, backend
                )
        else:
            outputs = _launch(program, inputs, edges, seed, backend)
        saved = *inputs, *outputs[len(program.results) :]
        ctx.save_for_backward(seed, *saved)
        ctx.described = None if is_recorded else _described(saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (program, edges, backend, _), (seed, *tensors) = ctx.call, ctx.saved_tensors
        given = [grad for grad in upstream if grad is not None]
        derived = derivative(
            program, ctx.needs_input_grad[2:], tuple([grad is not None for grad in upstream])
        )
        grads: list[Tensor | None] = [None] * len(program.inputs)
        if derived.results:
            if ctx.described and _described(tensors) != ctx.described:  # by a hook, or through `.data`
                raise RuntimeError(
                    "a tensor that was saved for backward has changed its shape, dtype or device"
                )
            tensors += given
            backend = "reference" if any(map(is_batched_gradient, given)) else backend
            for result, grad in zip(
                derived.results, run_program(derived, tensors, edges, seed, backend), strict=False
            ):
                grads[result.like] = grad  # type: ignore[index]
        return None, None, *grads


_apply = direct_apply(FusedProgram)


def _described(tensors: Sequence[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in tensors]


def _check(program: Program, inputs: Sequence[Tensor], edges: Edges) -> None:
    """The kernels trust these sizes, dtypes and devices."""
    device = edges.tensors()[0].device
    for step, tensor in zip(program.inputs, inputs, strict=True):
        shape, dtype = tensor.shape, tensor.dtype
        is_narrower = step.place == EDGE and (dtype is torch.bool or dtype.is_floating_point)
        if not (
            (dtype is program.dtype or (is_narrower and dtype.itemsize < program.dtype.itemsize))
            and math.prod(shape[step.place != SHARED :]) == step.width
            and (step.place == SHARED or (shape and shape[0] == _count(edges, step.place)))
            and tensor.device == device
        ):
            raise ValueError(
                f"this program was recorded for other inputs: it takes {_count(edges, step.place)} rows of "
                f"{step.width} {program.dtype} on {device}, got {describe(tensor)} on {tensor.device}"
            )


def _kernel(text: str, inputs: list[Tensor], graph: list[Tensor], seed: Tensor | None, backend: str) -> Any:
    """A recorded program may be run on other inputs than its example's, and on another device."""
    program, edges = parsed(text), edges_of(structure_of([tensor.contiguous() for tensor in graph]))
    _check(program, inputs, edges)
    usable = selection.available_backends(inputs[0].device)
    if (backend := backend if backend in usable else usable[0]) == "reference":
        return reference.run(program, inputs, edges, seed)
    return _launch(program, inputs, edges, seed, backend)


def _fake(text: str, inputs: list[Tensor], graph: list[Tensor], seed: Tensor | None, backend: str) -> Any:
    program = parsed(text)
    return _blanks(
        program, program.outputs, inputs, structure_of(graph), lambda t, s, d: t.new_empty(s, dtype=d)
    )


def _by_reference(
    text: str, inputs: list[Tensor], graph: list[Tensor], seed: Tensor | None, backend: str
) -> Any:
    return reference.run(parsed(text), inputs, structure_of(graph), seed)


def _autograd(text: str, inputs: list[Tensor], graph: list[Tensor], seed: Tensor | None, backend: str) -> Any:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
        return _by_reference(text, inputs, graph, seed, backend)
    if needs_gradients(inputs):
        return list(_apply((parsed(text), structure_of(graph), backend, True), seed, *inputs))
    with below_autograd():
        return torch.ops.fastgat.program(text, inputs, graph, seed, backend)


_LIBRARY = torch.library.Library("fastgat", "FRAGMENT")
_LIBRARY.define(
    "program(str text, Tensor[] inputs, Tensor[] graph, Tensor? seed, str backend) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LIBRARY.impl("program", never_compiled(_kernel), "CompositeExplicitAutograd")
_LIBRARY.impl("program", never_compiled(_autograd), "Autograd")
_LIBRARY.impl("program", _by_reference, "FuncTorchDynamicLayerFrontMode")
torch.library.register_fake("fastgat::program", _fake, lib=_LIBRARY)
