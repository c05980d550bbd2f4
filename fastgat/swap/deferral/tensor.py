"""The tensor that the author's code holds in place of a deferred result."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fastgat._torch import (
    above_autograd,
    as_plain_tensors,
    direct_apply,
    pytree,
    swap_contents,
    tensor_without_memory,
)
from fastgat.swap.deferral.nodes import Node, real

_PROPERTIES = (
    "shape dtype device ndim layout is_cpu is_cuda is_meta is_sparse is_nested requires_grad is_leaf"
)
_METHODS = "size dim ndimension numel nelement __len__ is_floating_point is_complex element_size get_device"
# What a tensor without memory can answer.
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.numel, torch.is_floating_point, torch.is_complex]
)
ON_GRADIENTS = (Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad)
_AUGMENTED = "set setitem iadd isub imul itruediv idiv ifloordiv imod ipow iand ior ixor ilshift irshift"
_EDITS = frozenset(f"__{name}__" for name in _AUGMENTED.split())
_DETACH = (Tensor.detach, torch.detach)


class Deferred(Tensor):
    """It has a shape, a dtype and a place in autograd's graph. Any use of its values computes them."""

    node: Node
    # The fused sums that it is part of, each with the step of autograd's graph that gave its result.
    uses: tuple[tuple[Node, Any], ...] = ()
    is_watched = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached outside the layer, where nothing more is deferred."""
        if func in _DETACH and (node := args[0].node).value is None and not node.is_reduced:
            twin = Node(
                "view", func, [node], node.shape, node.dtype, device=node.device, aliases=node.aliases
            )
            return wrap(twin, ())
        if (
            func not in METADATA
            and (is_edit(func) or (kwargs or {}).get("inplace"))
            and type(args[0]) is Deferred
        ):
            _compute_siblings(args[0].node)
        return on_real_tensors(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from TorchScript and C++. Autograd has already recorded the call, through `_Held`."""
        with above_autograd():  # the values are kept, and need their own history
            args, kwargs = pytree.tree_map_only(
                Deferred, lambda t: t.node.real().detach(), (args, kwargs or {})
            )
        return func(*args, **kwargs)


class _Held(torch.autograd.Function):
    """Its backward runs only where autograd took the wrapper itself, as a custom Function's input."""

    @staticmethod
    def forward(ctx: Any, node: Node, *operands: Any) -> Deferred:
        ctx.node = node
        return _blank(node)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        node, needs = ctx.node, ctx.needs_input_grad[1:]
        operands = [real(operand) for operand in node.operands]
        with node.as_written():
            # Fresh views keep the paths apart where one operand was computed from another.
            operands = [t.view_as(t) if need else t for t, need in zip(operands, needs, strict=True)]
            out = node.compute(operands)
        inputs = [operand for operand, need in zip(operands, needs, strict=True) if need]
        grads = iter(torch.autograd.grad(out, inputs, grad, True, torch.is_grad_enabled(), allow_unused=True))
        return None, *(next(grads) if need else None for need in needs)


_hold = direct_apply(_Held)


def _blank(node: Node) -> Deferred:
    wrapper = tensor_without_memory(Deferred, node.shape, node.dtype, node.device)
    wrapper.node = node
    return wrapper


def wrap(node: Node, operands: Sequence[Any], target: Tensor | None = None) -> Deferred:
    """The tensor for `node`, given its operands as tensors. An operation in place turns `target` into it."""
    wrapper: Any = _hold(node, *operands) if node.requires_grad else _blank(node)
    if target is not None:
        swap_contents(target, wrapper)
        wrapper, former = target, wrapper
        if type(former) is Deferred:
            former.node.wrapper = None
        for cell in node.operands:
            if getattr(cell, "tensor", None) is target:
                cell.tensor = former
    node.wrapper = weakref.ref(wrapper)
    node.aliases.append(node.wrapper)
    return wrapper


def value_of(wrapper: Deferred) -> Tensor:
    node = wrapper.node
    if node.value is None and not node.requires_grad:
        with as_plain_tensors(), torch.enable_grad():
            # A custom Function has returned it, and so given it a history of its own.
            if wrapper.requires_grad and not torch.is_inference_mode_enabled():
                node.value = wrapper.clone()
    return node.real()


def _compute_siblings(node: Node) -> None:
    """Before an edit of one tensor that a layer has handed out: the others may be computed from it."""
    for ref in node.siblings:
        if type(sibling := ref()) is Deferred:
            sibling.node.real()


def replaced(thing: Any, change: Callable[[Deferred], Any]) -> Any:
    kind = type(thing)
    if kind is Deferred:
        return change(thing)
    if kind is tuple or kind is list:
        return kind([replaced(item, change) for item in thing])
    return {key: replaced(item, change) for key, item in thing.items()} if kind is dict else thing


def on_real_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call as the author wrote it."""
    first = args[0] if args else None
    if type(first) is Deferred:
        if func in METADATA and first.node.value is None and first.node.kind != "sparse":
            with as_plain_tensors():
                return func(*args, **kwargs)
        if func is Tensor.__deepcopy__:
            return func(value_of(first), *args[1:])
        if func in ON_GRADIENTS and not first.is_watched:
            _watch_gradient(first)
    if func is torch.autograd.grad:
        return _grad(*args, **kwargs)
    with as_plain_tensors():
        args, kwargs = replaced(args, value_of), replaced(kwargs, value_of)
        out = func(*args, **kwargs)
    # An operation in place returns the tensor that it was called on.
    return first if type(first) is Deferred and out is args[0] and is_edit(func) else out


def is_edit(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _EDITS or (name.endswith("_") and not name.endswith("__"))


def _through(total: Node, attention: Tensor, grad: Tensor | None) -> Tensor | None:
    """What the author's own sum would have passed back to its attention. Hooks on the attention see it."""
    return None if grad is None else torch.autograd.grad(total.real(), attention, grad, retain_graph=True)[0]


def _watch_gradient(wrapper: Deferred) -> None:
    """The fused sum has bypassed this tensor, so its gradient is computed on the side."""
    wrapper.is_watched = True
    attention = weakref.ref(value_of(wrapper))
    for total, step in wrapper.uses:

        def hook(grads: Any, total: Node = total) -> None:
            if (tensor := attention()) is not None:
                _through(total, tensor, grads[0])

        step.register_prehook(hook)


def _grad(outputs: Any, inputs: Any, **options: Any) -> Any:
    """`torch.autograd.grad`, also with respect to attention that a fused sum has bypassed."""
    uses = [(k, *use) for k, t in enumerate(inputs) if type(t) is Deferred for use in t.uses]
    outputs, inputs, options = replaced((outputs, inputs, options), value_of)
    if not uses:
        return torch.autograd.grad(outputs, inputs, **options)
    options |= {"allow_unused": True, "materialize_grads": False}
    edges = [GradientEdge(step, 0) for _, _, step in uses]
    grads: list[Any] = list(torch.autograd.grad(outputs, [*inputs, *edges], **options))
    for (k, total, _), upstream in zip(uses, grads[len(inputs) :], strict=True):
        if (part := _through(total, inputs[k], upstream)) is not None:
            grads[k] = part if grads[k] is None else grads[k] + part
    return tuple(grads[: len(inputs)])
