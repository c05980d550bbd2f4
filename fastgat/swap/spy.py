"""Watch the torch calls that a layer makes, and stand in for its dropout.

Numbers from a small graph cannot show a cut-off that a large one would reach, or a branch not taken.
The calls can.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastgat._torch import pytree


class Refusal(BaseException):
    """Why a layer stays as it is. Not an `Exception`, which the layer's own code might catch."""


_SELECTIONS = {"topk", "sort", "argsort", "msort", "kthvalue", "median", "quantile", "cumsum", "unique"}
_ESCAPES = {
    "item",
    "tolist",
    "numpy",
    "array",
    "bool",
    "int",
    "float",
    "index",
    "equal",
    "allclose",
    "data_ptr",
}
_HOOKS = {"register_hook", "retain_grad", "backward"}
_NAN_TESTS = {"isnan", "isinf", "isfinite"}
_METADATA = {"get", "size", "dim", "numel", "len"}


def _name(function: Any) -> str:
    return getattr(function, "__name__", "").strip("_")


def _leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in _leaves(item)] if isinstance(tree, list | tuple) else [tree]


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str, default: Any) -> Any:
    return args[index] if len(args) > index else kwargs.get(name, default)


def _escapes(function: Any) -> bool:
    """Whether this call hands a tensor's values to Python. `x.float()` does not, and `float(x)` does."""
    return _name(function) in _ESCAPES and function not in (Tensor.bool, Tensor.int, Tensor.float)


def _call_on(device: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call, with `device` for any device that it names."""
    name = _name(function)
    if name in ("cpu", "cuda"):
        return args[0]
    if name == "to":
        args = tuple(device if isinstance(arg, str | torch.device) else arg for arg in args)
    return function(*args, **({**kwargs, "device": device} if "device" in kwargs else kwargs))


class Spy(TorchFunctionMode):
    """Records one call. `factor(index, tensor)` gives the mask of each dropout, which is otherwise 1."""

    def __init__(
        self, known: Iterable[Tensor], factor: Callable[[int, Tensor], Tensor] | None, widen: bool
    ) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.rates: list[float] = []
        self.slopes: list[float] = []  # given to LeakyReLU and ELU
        self.numbers: list[float] = []  # given to anything
        self.answers: list[Any] = []  # of the layer's checks for NaN
        self.casts = self.overflows = self.underflows = False
        self.made: dict[int, Tensor] = {}
        self._known = {id(tensor) for tensor in known}
        self._checks: set[int] = set()
        self._factor, self._widen = factor, widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        self.calls.append(name)
        leaves = _leaves((*args, *kwargs.values()))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_check = bool(tensors) and all(id(tensor) in self._checks for tensor in tensors)
        escapes = _escapes(func)
        if name in _SELECTIONS or name in _HOOKS:
            raise Refusal(f"calls {name}")
        if (escapes and not is_check) or any(isinstance(leaf, np.ndarray) for leaf in leaves):
            raise Refusal("reads a tensor's values in Python")
        for tensor in tensors if name not in _METADATA else ():
            if tensor.numel() > 1 and id(tensor) not in self._known and id(tensor) not in self.made:
                raise Refusal("uses a tensor that is neither an input nor a weight")
        self.numbers += [leaf for leaf in leaves if isinstance(leaf, float)]

        if name == "dropout":
            result = self._drop(func, args, kwargs)
        elif self._widen and (func is Tensor.float or any(leaf is torch.float32 for leaf in leaves)):
            self.casts = True
            args, kwargs = pytree.tree_map(
                lambda a: torch.float64 if a is torch.float32 else a, (args, kwargs)
            )
            result = _call_on("cpu", Tensor.double if func is Tensor.float else func, args, kwargs)
        else:
            self._note(name, args, kwargs)
            result = _call_on("cpu", func, args, kwargs)

        if escapes:
            self.answers.append(result)
        for tensor in (leaf for leaf in _leaves(result) if isinstance(leaf, Tensor)):
            if id(tensor) not in self._known:
                self.made[id(tensor)] = tensor
            if is_check or name in _NAN_TESTS:
                self._checks.add(id(tensor))
        return result

    def _note(self, name: str, args: Any, kwargs: Any) -> None:
        if name == "leaky_relu":
            self.slopes.append(float(_argument(args, kwargs, 1, "negative_slope", 0.01)))
        elif name == "elu":
            self.slopes.append(float(_argument(args, kwargs, 1, "alpha", 1.0)))
        elif name == "exp" and args and args[0].numel():
            # Beyond ±700 a float64 exponential overflows or loses its digits; below -1e8 it is the fill.
            # Where the largest score has been subtracted, only small terms are lost.
            power = args[0].detach()
            if ((power > 700) | ((power < -700) & (power > -1e8))).any():
                self.underflows = True
                self.overflows |= bool(power.max() != 0)

    def _drop(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        x, rate = _argument(args, kwargs, 0, "input", None), _argument(args, kwargs, 1, "p", 0.5)
        if rate == 0 or not _argument(args, kwargs, 2, "train" if "train" in kwargs else "training", True):
            return x
        self.rates.append(float(rate))
        factor = 1.0 if self._factor is None else self._factor(len(self.rates) - 1, x)
        in_place = func.__name__.endswith("_") or _argument(args, kwargs, 3, "inplace", False)
        return x.mul_(factor) if in_place else x * factor


def to_meta(thing: Any) -> Any:
    if not isinstance(thing, Tensor) or thing.is_meta:
        return thing
    if thing.layout != torch.strided:
        return torch.empty(thing.shape, dtype=thing.dtype, device="meta", layout=torch.sparse_coo)
    return torch.empty(thing.shape, dtype=thing.dtype, device="meta")


class Shapes(TorchFunctionMode):
    """Runs every call on meta tensors, which have a shape and no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(to_meta, (args, kwargs or {}))
        with torch.device("meta"):
            return _call_on("meta", func, args, kwargs)


class Replay(Shapes):
    """Refuses a layer as soon as its calls depart from those that `spy` saw."""

    def __init__(self, spy: Spy) -> None:
        super().__init__()
        self.calls, self._answers = iter(spy.calls), iter(spy.answers)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name(func)
        if name != next(self.calls, None):
            raise Refusal("runs other code on a large graph than on a small one")
        if _escapes(func):
            return next(self._answers)
        if name == "nonzero" and not kwargs:
            return torch.empty(args[0].shape[-1], args[0].dim(), dtype=torch.int64, device="meta")
        return super().__torch_function__(
            Tensor.double if func is Tensor.float else func, types, args, kwargs
        )
