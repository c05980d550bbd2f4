"""Whether a layer still has the settings and the code that it was proved with."""

import functools
import hashlib
import types
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fastgat._torch import constant_when_compiled
from fastgat.swap.reach import PLAIN, Path, Reach, attributes, follow, is_library, original_class


def is_constant(tensor: Tensor) -> bool:
    """Whether this is a setting kept as a tensor, such as the fill, rather than a weight."""
    return tensor.numel() == 1 and not (tensor.requires_grad or isinstance(tensor, nn.Parameter))


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call of `module` runs anything but its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


@functools.lru_cache(maxsize=1024)
def _digest(code: types.CodeType) -> str:
    constants = [
        _digest(c) if isinstance(c, types.CodeType) else sorted(map(repr, c)) if type(c) is frozenset else c
        for c in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _summary(thing: Any) -> Any:
    """What of `thing` itself must stay as it is. Its parts have their own paths."""
    if isinstance(thing, PLAIN):
        return thing
    if isinstance(thing, Tensor):
        return ("tensor", *thing.shape)
    if isinstance(thing, nn.Module):
        return original_class(thing).__name__, len(thing._modules)
    if isinstance(thing, list | tuple):
        return "sequence", len(thing)
    if isinstance(thing, set | frozenset):
        return frozenset(item for item in thing if isinstance(item, PLAIN))
    if isinstance(thing, types.FunctionType):
        return "function", _digest(thing.__code__)
    if isinstance(thing, type | types.BuiltinFunctionType):
        return "named", thing.__name__
    return "object", type(thing).__name__


def _is_code(thing: Any) -> bool:
    return isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType | staticmethod | property)


def _unchanged(layer: nn.Module, expected: tuple[tuple[Path, Any], ...]) -> bool:
    try:
        for path, summary in expected:
            if _summary(follow(layer, path)) != summary:
                return False
    except (AttributeError, LookupError, TypeError):
        return False
    return True


@constant_when_compiled
def _code_unchanged(layer: Any, expected: Any) -> bool:
    return _unchanged(layer, expected)


class Watch(NamedTuple):
    """Plain data, so that it is pickled and copied with the layer."""

    settings: tuple[tuple[Path, Any], ...]
    code: tuple[tuple[Path, Any], ...]
    constants: tuple[tuple[Path, Any], ...]
    aliases: tuple[tuple[Path, Path], ...]
    submodules: tuple[Path, ...]
    # By module, names in the code that must stay off the instance: methods, or `hasattr(self, "bias")`.
    absent: tuple[tuple[Path, tuple[str, ...]], ...]

    @classmethod
    def of(cls, layer: nn.Module, adjacency: Path | None) -> "Watch":
        reach = Reach(layer)
        # A NaN differs from itself, and would look changed at every call.
        things = [
            (p, t) for p, t, _ in reach.things if p != adjacency and (not isinstance(t, float) or t == t)
        ]
        modules = reach.owned(nn.Module)
        users = {p: m for p, m in modules.items() if not (p and is_library(type(m).__module__))}
        return cls(
            tuple((path, _summary(thing)) for path, thing in things if not _is_code(thing)),
            tuple((path, _summary(thing)) for path, thing in things if _is_code(thing)),
            tuple((path, t.item()) for path, t in things if isinstance(t, Tensor) and is_constant(t)),
            tuple(reach.aliases),
            tuple(path for path in modules if path),
            tuple((p, tuple(sorted(reach.names - {*vars(m), *attributes(m)}))) for p, m in users.items()),
        )

    def holds(self, layer: nn.Module) -> bool:
        if not (_unchanged(layer, self.settings) and _code_unchanged(layer, self.code)):
            return False
        for path, names in self.absent:
            module = follow(layer, path)
            plain, parameters, buffers = module.__dict__, module._parameters, module._buffers
            for name in names:
                if name in plain or name in parameters or name in buffers:
                    return False
        for path in self.submodules:
            module = follow(layer, path)
            if module.training != layer.training or is_intercepted(module) or _has_global_hooks():
                return False
        for first, second in self.aliases:
            if follow(layer, first) is not follow(layer, second):
                return False
        return all(follow(layer, path).item() == value for path, value in self.constants)
