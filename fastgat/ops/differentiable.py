"""The one autograd wrapper, which all operations share.

A call is a tuple that begins (inputs, structure, options, seed): the differentiable tensors, the graph or
None, constants that include the backend's name, and dropout's seed or None.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastgat._torch import (
    direct_apply,
    is_batched_gradient,
    is_eager,
    is_traced,
    is_transformed,
    may_have_saved_tensor_hooks,
    profiled_as,
)
from fastgat.backends import self_check
from fastgat.backends.interface import Saving
from fastgat.backends.self_check import trials
from fastgat.graph.onnx import is_exporting_onnx
from fastgat.ops import hooks, tally

Tensors = Sequence[Tensor | None]


@dataclass(eq=False)
class Operation:
    """What autograd and `registry.register` need to know of an operator."""

    name: str
    call_type: Any
    input_type: Any
    num_results: int
    num_saved: int
    # The results, by torch's own operations.
    reference: Callable[[Any], Tensors]
    # The results, and what backward needs beside the inputs. That never includes a result.
    forward: Callable[[Any, Saving], tuple[Tensors, Tensors]]
    # (call, saved, upstream, needed) to the inputs' gradients. None for an operation that is linear and its
    # own transpose: its backward is the same call on the upstream gradients, and it saves no input.
    backward: Callable[[Any, Tensors, Tensors, Sequence[bool]], Tensors] | None
    # The inputs that backward needs to the last bit: see hooks.py.
    exact: tuple[int, ...] = ()
    # The results by the general engine, which has derivatives of any order.
    as_program: Callable[[Any], Tensors] | None = None
    # How its GPU kernels are checked on the user's device.
    miniature: trials.Miniature | None = None

    # The rest is for an operation that is registered.
    option_type: Any = None
    # The shape and dtype of each result and each saved tensor, or None for one that is absent.
    shapes: Callable[[Any], Sequence[tuple[Sequence[int], torch.dtype] | None]] = lambda call: ()
    # Whether the tensors fit each other. A recorded program skips the public operator's checks.
    fits: Callable[[Any], bool] = lambda call: True
    # Whether forward and backward are the registered operators, which any tracer can follow.
    is_recorded: bool = False

    def __post_init__(self) -> None:
        # A Function of its own gives the operation its name in profiles and in `grad_fn`.
        self.title = "Fused" + self.name.title().replace("_", "")
        self.apply = direct_apply(type(self.title, (_Fused,), {}))


def bind(operation: Operation, call: Any) -> Callable[[], Tensors]:
    """The function that gives the call's results, so that the public operator is their direct caller."""
    inputs = call.inputs
    if call.options.backend == "reference" or is_transformed():
        if not torch.compiler.is_compiling():
            tally.note("it ran the reference" + ", under torch.func or forward mode" * is_transformed())
        return functools.partial(operation.reference, call)
    if is_traced(*inputs):
        if is_exporting_onnx():
            return functools.partial(operation.reference, call)
        return functools.partial(_by_registered_operator, operation, call)
    trains = needs_gradients(inputs)
    if call.options.backend != "cpu":
        call = proven(operation, call, Saving.ALL if trains else Saving.NOTHING)
        if call.options.backend == "reference":
            return bind(operation, call)
    if trains:
        return functools.partial(operation.apply, operation, call, *inputs)
    return functools.partial(without_gradients, operation, call)


def proven(operation: Operation, call: Any, saving: Saving) -> Any:
    """The call on a backend that has passed the self-check for calls like it, or on the reference."""
    backend = call.options.backend
    if backend == "cpu" or operation.miniature is None:
        return call
    device = next(tensor for tensor in call.inputs if tensor is not None).device
    variant = operation.name, saving, operation.miniature.variant(call)
    trial = functools.partial(trials.run, operation, call, saving, device)
    name = self_check.trusted(backend, device, variant, trial)
    return call if name == backend else call._replace(options=call.options._replace(backend=name))


def needs_gradients(inputs: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def arguments_of(call: Any) -> tuple[Any, ...]:
    """A call as its registered operator's arguments."""
    return *call.inputs, call.seed, [] if call.structure is None else call.structure.tensors(), *call.options


def _by_registered_operator(operation: Operation, call: Any) -> Tensors:
    results = getattr(torch.ops.fastgat, operation.name)(*arguments_of(call))
    return (results,) if isinstance(results, Tensor) else results[: operation.num_results]


def without_gradients(operation: Operation, call: Any) -> Tensors:
    with profiled_as(operation.title):
        return operation.forward(call, Saving.NOTHING)[0]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, call: Any, *inputs: Tensor | None) -> Tensors:
        results, saved = operation.forward(call, Saving.ALL)
        kept, receipt = inputs if operation.backward else (), None
        # A recorded operator gives its saved tensors as bits, and checks what it gets back.
        if may_have_saved_tensor_hooks() and not operation.is_recorded:
            packed, receipt = hooks.pack((call.seed, *saved), kept, operation.exact)
            ctx.save_for_backward(*packed)
        else:
            ctx.save_for_backward(call.seed, *saved, *kept)
        ctx.constants = operation, call.structure, call.options, receipt
        ctx.run = tally.running.run
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Tensors:
        operation, structure, options, receipt = ctx.constants
        tensors, first_input = ctx.saved_tensors, 1 + operation.num_saved
        if receipt:
            hooks.check(tensors, receipt)
        given = tensors[first_input : first_input + len(receipt.places)] if receipt else tensors[first_input:]
        inputs = operation.input_type._make(given if operation.backward else upstream)
        call = operation.call_type(inputs, structure, options, tensors[0])
        upstream, needed = upstream[: operation.num_results], ctx.needs_input_grad[2:]
        # No kernel can follow a backward pass that is itself being differentiated, batched or traced.
        is_followed = torch.is_grad_enabled() or is_transformed()
        has_upstream = False
        for grad in upstream:
            if grad is not None:
                has_upstream, is_followed = True, is_followed or is_batched_gradient(grad)
        if not has_upstream:
            grads: Tensors = [None] * len(needed)
        elif not operation.backward:
            grads = operation.reference(call) if is_followed else bind(operation, call)()
        elif is_followed or (is_traced(*upstream) and not operation.is_recorded):
            is_batched = any(grad is not None and is_batched_gradient(grad) for grad in upstream)
            is_plain = not is_batched and is_eager(*upstream, *inputs)
            if not is_plain and ctx.run is not None and call.structure is not None:
                ctx.run.note("its backward ran the reference, for a batch of gradients or under a transform")
            forward = operation.as_program if operation.as_program and is_plain else operation.reference
            grads = recomputed_gradients(operation, forward, call, upstream, needed)
        else:
            if receipt:
                call = call._replace(inputs=inputs._make(hooks.exact_inputs(tensors, inputs, receipt)))
            grads = operation.backward(call, tensors[1:first_input], upstream, needed)
        return None, None, *grads


def recomputed_gradients(
    operation: Operation,
    forward: Callable[[Any], Tensors],
    call: Any,
    upstream: Tensors,
    needed: Sequence[bool],
) -> Tensors:
    """Gradients through a second forward pass, which autograd can follow any number of times."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may be, or be computed from, another. Fresh views keep the derivatives partial.
        inputs = operation.input_type._make(t if t is None else t.view_as(t) for t in call.inputs)
        results = forward(call._replace(inputs=inputs))
    pairs = zip(results, upstream, strict=True)
    used = [(r, d) for r, d in pairs if r is not None and d is not None and r.requires_grad]
    if not used:
        return [None] * len(needed)
    wanted = [t for t, need in zip(inputs, needed, strict=True) if need]
    outputs, given = zip(*used, strict=True)
    grads = iter(torch.autograd.grad(outputs, wanted, given, create_graph=create_graph, allow_unused=True))
    return [next(grads) if need else None for need in needed]
