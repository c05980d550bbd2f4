"""An `Operation` as registered operators, for torch.compile, torch.export, tracers and tensor subclasses.

`torch.library.custom_op` drops the tangents of forward mode without a word. A live call avoids that by
taking the reference, but an exported or traced program has the operator written into it. So each operator
is registered by hand, with a reference beside its kernel.
"""

import dataclasses
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastgat._runtime import describe
from fastgat._torch import below_autograd, never_compiled, with_autograd
from fastgat.backends import selection
from fastgat.backends.interface import Saving
from fastgat.graph.graph import structure_of
from fastgat.ops.differentiable import (
    Operation,
    Tensors,
    arguments_of,
    needs_gradients,
    proven,
    recomputed_gradients,
)
from fastgat.ops.hooks import BITS, as_bits, raise_changed

_LIBRARY = torch.library.Library("fastgat", "FRAGMENT")


def register(operation: Operation) -> Operation:
    """Define `torch.ops.fastgat.<name>` and, unless the operation is its own backward, `<name>_backward`.

    The first returns the results, then the saved tensors as bits, with an empty tensor for each absent one.
    """
    operators = _Operators(operation)
    inputs = [f"Tensor? {name}" for name in operation.input_type._fields]
    options = [
        f"{kind.__name__} {name}" for name, kind in typing.get_type_hints(operation.option_type).items()
    ]
    call = ", ".join([*inputs, "Tensor? seed", "Tensor[] graph", *options])
    outputs = ", ".join(["Tensor"] * (operation.num_results + operation.num_saved))
    forward = operators.forward, operators.fake_forward, operators.reference_forward
    _define(operation.name, f"({call}) -> ({outputs})", *forward, operators.differentiate)
    if operation.backward:
        saved = [f"Tensor saved_{i}" for i in range(operation.num_saved)]
        upstream = [f"Tensor? d_result_{i}" for i in range(operation.num_results)]
        schema = f"({', '.join([*saved, *upstream, 'bool[] needed', call])}) -> Tensor[]"
        backward = operators.backward, operators.fake_backward, operators.reference_backward
        _define(f"{operation.name}_backward", schema, *backward, operators.reference_backward)
    return operation


def _define(name: str, schema: str, *functions: Callable[..., Any]) -> None:
    kernel, fake, reference, differentiate = functions
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.fastgat, name).default

    def autograd(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            return reference(*arguments)
        if needs_gradients(tensors):
            return differentiate(*arguments)
        with below_autograd():
            return operator(*arguments)

    # Dynamo must not follow a compiled graph's call back into these functions.
    _LIBRARY.impl(name, never_compiled(lambda *arguments: kernel(*arguments)), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, never_compiled(autograd), "Autograd")
    _LIBRARY.impl(name, reference, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(operator, fake, lib=_LIBRARY)


class _Operators:
    """The functions behind one operation's operators. The public ones take those operators' arguments."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        backward = operation.backward and self._recorded_backward
        self.recorded = dataclasses.replace(
            operation, forward=self._recorded_forward, backward=backward, is_recorded=True
        )

    def forward(self, *arguments: Any) -> Any:
        call = self._runnable(arguments)
        if call.options.backend == "reference":
            outputs = self.reference_forward(*arguments)
            return (
                outputs.contiguous()
                if isinstance(outputs, Tensor)
                else tuple(t.contiguous() for t in outputs)
            )
        results, saved = self.operation.forward(call, Saving.NEEDED)
        return self._outputs(call, [*results, *(t if t is None else as_bits(t) for t in saved)])

    def fake_forward(self, *arguments: Any) -> Any:
        call = self._call(arguments)
        return self._outputs(call, self._blanks(call, Tensor.new_empty))

    def reference_forward(self, *arguments: Any) -> Any:
        call = self._checked(arguments)
        # Only the fused backward reads the saved tensors, and it never follows this function.
        saved = self._blanks(call, Tensor.new_zeros, self.operation.num_results)
        return self._outputs(call, [*self.operation.reference(call), *saved])

    def differentiate(self, *arguments: Any) -> Any:
        call = self._call(arguments)
        outputs = self.recorded.apply(self.recorded, call, *call.inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def backward(self, *arguments: Any) -> list[Tensor]:
        saved, upstream, needed, rest = self._split(arguments)
        call, count = self._runnable(rest), self.operation.num_results
        if call.options.backend == "reference":
            return self._unfused_backward(call, upstream, needed)
        shapes, device = self.operation.shapes(call), _first(call.inputs).device
        saved = _present(saved, shapes[count:])
        for index, (tensor, described) in enumerate(zip((*upstream, *saved), shapes, strict=True)):
            if tensor is not None and described is not None:
                shape, dtype = described
                needs = list(shape), dtype if index < count else BITS.get(dtype, dtype), device
                if (got := (list(tensor.shape), tensor.dtype, tensor.device)) != needs:
                    raise_changed(needs, got)
        assert self.operation.backward
        return [
            g.contiguous() for g in self.operation.backward(call, saved, upstream, needed) if g is not None
        ]

    def fake_backward(self, *arguments: Any) -> list[Tensor]:
        _, _, needed, rest = self._split(arguments)
        return [t.new_empty(t.shape) for t, need in zip(rest, needed, strict=False) if need]

    def reference_backward(self, *arguments: Any) -> list[Tensor]:
        _, upstream, needed, rest = self._split(arguments)

        def results(wanted: dict[int, Tensor]) -> list[Tensor | None]:
            call = self._checked([wanted.get(i, given) for i, given in enumerate(rest)])
            return [r for r, d in zip(self.operation.reference(call), upstream, strict=True) if d is not None]

        pull_back = torch.func.vjp(results, {i: rest[i] for i, need in enumerate(needed) if need})[1]
        return list(pull_back([d for d in upstream if d is not None])[0].values())

    def _unfused_backward(self, call: Any, upstream: Tensors, needed: list[bool]) -> list[Tensor]:
        """The kernel of backward where no backend has passed its self-check."""
        with with_autograd(), torch.no_grad():
            pairs = zip(call.inputs, needed, strict=True)
            leaves = call.inputs._make(
                t if t is None else t.detach().requires_grad_(need) for t, need in pairs
            )
            reference = self.operation.reference
            grads = recomputed_gradients(
                self.operation, reference, call._replace(inputs=leaves), upstream, needed
            )
        wanted = [(t, grad) for t, grad, need in zip(leaves, grads, needed, strict=True) if need]
        return [t.new_zeros(t.shape) if grad is None else grad.contiguous() for t, grad in wanted]

    def _recorded_forward(self, call: Any, saving: Saving) -> tuple[Tensors, Tensors]:
        with below_autograd():
            outputs = getattr(torch.ops.fastgat, self.operation.name)(*arguments_of(call))
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        return outputs, outputs[self.operation.num_results :]

    def _recorded_backward(
        self, call: Any, saved: Tensors, upstream: Tensors, needed: Sequence[bool]
    ) -> Tensors:
        operator = getattr(torch.ops.fastgat, f"{self.operation.name}_backward")
        upstream = _present(upstream, self.operation.shapes(call))
        grads = iter(operator(*saved, *upstream, list(needed), *arguments_of(call)))
        return [next(grads) if need else None for need in needed]

    def _split(self, arguments: Sequence[Any]) -> tuple[Tensors, Tensors, list[bool], Sequence[Any]]:
        """Backward's arguments: the saved tensors, the upstream gradients, `needed`, and forward's."""
        saved, end = self.operation.num_saved, self.operation.num_saved + self.operation.num_results
        return arguments[:saved], arguments[saved:end], arguments[end], arguments[end + 1 :]

    def _call(self, arguments: Sequence[Any]) -> Any:
        operation, count = self.operation, len(self.operation.input_type._fields)
        seed, graph, *options = arguments[count:]
        inputs, structure = operation.input_type(*arguments[:count]), structure_of(graph) if graph else None
        return operation.call_type(inputs, structure, operation.option_type(*options), seed)

    def _checked(self, arguments: Sequence[Any]) -> Any:
        """A recorded program may be run on what it was not recorded for."""
        call = self._call(arguments)
        graph = [] if call.structure is None else call.structure.tensors()
        devices = {t.device for t in (*call.inputs, call.seed, *graph) if t is not None}
        if len(devices) > 1 or not self.operation.fits(call):
            named = call.inputs._asdict().items()
            given = ", ".join(f"{name} is {describe(t)} on {t.device}" for name, t in named if t is not None)
            if graph:
                sizes = f"{call.structure.num_src} sources and {call.structure.num_dst} targets"
                given += f", for a graph of {sizes} on {graph[0].device}"
            raise ValueError(f"this program was recorded for other inputs: {given}")
        return call._replace(structure=structure_of([t.contiguous() for t in graph])) if graph else call

    def _runnable(self, arguments: Sequence[Any]) -> Any:
        """With the backend that was recorded or, for a program that has since moved, the best one here.

        It is the reference only if every backend has failed its self-check.
        """
        call = self._checked(arguments)
        device = _first(call.inputs).device
        usable = selection.available_backends(device)[:-1]
        if not usable:
            raise RuntimeError(f"this program calls fastgat's fused kernels, and none runs on {device} here")
        if call.options.backend not in usable:
            call = call._replace(options=call.options._replace(backend=usable[0]))
        return proven(self.operation, call, Saving.NEEDED)

    def _blanks(self, call: Any, make: Callable[..., Tensor], first: int = 0) -> list[Tensor | None]:
        blanks: list[Tensor | None] = []
        for i, described in list(enumerate(self.operation.shapes(call)))[first:]:
            if described is None:
                blanks.append(None)
            else:
                shape, dtype = described
                dtype = dtype if i < self.operation.num_results else BITS.get(dtype, dtype)
                blanks.append(make(_first(call.inputs), shape, dtype=dtype))
        return blanks

    @staticmethod
    def _outputs(call: Any, tensors: Tensors) -> Any:
        """An absent tensor is an empty one of integers, which autograd leaves alone."""
        outputs = tuple(
            _first(call.inputs).new_empty(0, dtype=torch.int32) if t is None else t for t in tensors
        )
        return outputs[0] if len(outputs) == 1 else outputs


def _first(inputs: Tensors) -> Tensor:
    return next(tensor for tensor in inputs if tensor is not None)


def _present(tensors: Tensors, shapes: Sequence[object]) -> list[Tensor | None]:
    return [None if shape is None else t for t, shape in zip(tensors, shapes, strict=False)]
