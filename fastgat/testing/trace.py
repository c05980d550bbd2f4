"""Run a module or function forward and backward on copies, and record every output and gradient."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Inputs = tuple[Any, ...] | dict[str, Any]


class Trace(NamedTuple):
    """Named outputs, the upstream gradients fed to them, and the named gradients that came back."""

    outputs: dict[str, Tensor]
    upstream: dict[str, Tensor]
    gradients: dict[str, Tensor]


def trace(
    function: Callable[..., Any],
    inputs: Inputs,
    *,
    float64: bool = False,
    upstream: dict[str, Tensor] | None = None,
) -> Trace:
    """Call `function(*inputs)` and differentiate it, leaving it, the inputs and the generators as they were.

    Every call starts from the caller's random state, so successive calls draw the same dropout.
    Without `upstream`, the upstream gradients are random. A dict of `inputs` holds keyword arguments.
    """
    leaves: dict[str, Tensor] = {}
    gpus = set()

    def copy_input(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            gpus.add(tensor.get_device())
        if not tensor.is_floating_point():
            return tensor
        leaf = tensor.detach().to(torch.float64 if float64 else tensor.dtype, copy=True)
        if tensor.layout == torch.strided:
            leaves[name] = leaf.requires_grad_()
        return leaf.clone()  # Not the leaf itself, which the function could not edit in place.

    with torch.enable_grad():
        if isinstance(inputs, dict):
            args, kwargs = (), {name: _map_tensors(copy_input, name, item) for name, item in inputs.items()}
        else:
            args, kwargs = _map_tensors(copy_input, "input", inputs), {}
        if isinstance(function, nn.Module):
            module = copy.deepcopy(function)
            function = module.double() if float64 else module
            leaves |= {name: p for name, p in module.named_parameters() if p.requires_grad}
            gpus |= {p.get_device() for p in module.parameters() if p.is_cuda}
        with torch.random.fork_rng(devices=sorted(gpus)):
            outputs = _float_outputs(function(*args, **kwargs))
            upstream = upstream or _random_like(outputs)
            gradients = _differentiate(outputs, upstream, leaves)
    return Trace({name: out.detach() for name, out in outputs.items()}, upstream, gradients)


def _map_tensors(function: Callable[[str, Tensor], Any], name: str, tree: Any) -> Any:
    """Apply `function(name, tensor)` throughout nested tuples, lists and dicts."""
    if isinstance(tree, Tensor):
        return function(name, tree)
    if isinstance(tree, dict):
        return {key: _map_tensors(function, f"{name}[{key!r}]", item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map_tensors(function, f"{name}[{index}]", item) for index, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return tree


def _float_outputs(result: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    _map_tensors(found.setdefault, "output", result)
    outputs = {name: out.to_dense() for name, out in found.items() if out.is_floating_point()}
    if not outputs:
        raise TypeError(f"module_or_function must return floating-point tensors, got {type(result).__name__}")
    return outputs


def _random_like(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    # Not seed 0, which callers use: an upstream gradient equal to their input would be a special case.
    generator = torch.Generator().manual_seed(0x6A7)
    return {
        name: torch.randn(out.shape, generator=generator, device="cpu").to(out)
        for name, out in outputs.items()
    }


def _differentiate(
    outputs: dict[str, Tensor], upstream: dict[str, Tensor], leaves: dict[str, Tensor]
) -> dict[str, Tensor]:
    # An output of an unexpected shape has no upstream gradient, and is left for the caller to report.
    shapes = {name: gradient.shape for name, gradient in upstream.items()}
    names = [name for name, out in outputs.items() if out.requires_grad and out.shape == shapes.get(name)]
    if not names or not leaves:
        return {}
    gradients = torch.autograd.grad(
        [outputs[name] for name in names],
        list(leaves.values()),
        [upstream[name].to(outputs[name], copy=True) for name in names],
        allow_unused=True,
    )
    pairs = zip(leaves, gradients, strict=True)
    return {f"grad {name}": gradient.to_dense() for name, gradient in pairs if gradient is not None}
