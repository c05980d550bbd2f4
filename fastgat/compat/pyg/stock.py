"""Living beside PyG's machinery: its code templates, its hooks, TorchScript and ONNX export."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from fastgat._runtime import is_traced
from fastgat.compat.parts import is_plain

# The steps of message passing that the kernels stand in for.
_STEPS = ("edge_updater", "edge_update", "message", "aggregate", "update")


def scripts_as(stock: Any) -> Callable[[Callable[..., Any]], Any]:
    """Decorate a `forward`, so that TorchScript compiles the function `stock` in its place.

    TorchScript reads source and overloads through `functools.wraps`, and looks names up in the function's
    globals. Its own hook for this, `__prepare_scriptable__`, would also replace the eager model's layers.
    """

    def decorate(fused: Callable[..., Any]) -> Any:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return fused(self, *args, **kwargs)

        # Compiled code is cached by code object, so each layer gets its own.
        twin = FunctionType(forward.__code__.replace(), stock.__globals__, closure=forward.__closure__)
        return functools.wraps(stock)(twin)

    return decorate


def is_exporting_onnx() -> bool:
    return is_traced() and torch.onnx.is_in_onnx_export()


def set_templates(layer: Any, drop_in: type, stock: Any, raise_on_error: bool) -> None:
    """Have PyG generate `propagate` and `edge_updater` for `layer`, an instance of `drop_in`.

    PyG generates them per class, from source that it caches by class name. For a namesake of its own class
    it reads the wrong source, and for any subclass it mistakes the parent's generated `propagate` for the
    general one that explainers need.
    """
    cls = type(layer)
    if cls is drop_in:
        layer.inspector._cls = stock
        twin = stock.__new__(stock)
        vars(twin).update(vars(layer))
        twin._set_jittable_templates(raise_on_error)  # on the stock class, from which they are inherited
        return
    layer.inspector._source_dict[stock.__name__] = inspect.getsource(stock)
    stock._set_jittable_templates(layer, raise_on_error)
    if cls._orig_propagate is getattr(stock, "_jinja_propagate", None):
        cls._orig_propagate = MessagePassing.propagate


def overrides_steps(cls: type, stock: type) -> bool:
    """Whether a new subclass has its own version of a step of message passing."""
    own = [base for base in cls.__mro__ if base not in stock.__mro__]
    return any(name in vars(base) for base in own for name in (*_STEPS, "propagate"))


def needs_stock(layer: Any) -> bool:
    """Whether anything watches or changes the messages of `layer`, which the kernels never form."""
    state = layer.__dict__
    return bool(
        layer._overrides_steps
        or layer._explain
        or layer.flow != "source_to_target"
        or layer._decomposed_layers != 1
        or layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or not is_plain(layer.aggr_module, SumAggregation)
        or any(name in state for name in _STEPS)
        # An explainer leaves PyG's own `propagate` behind on the instance.
        or ("propagate" in state and getattr(layer.propagate, "__func__", None) is not type(layer).propagate)
        or is_exporting_onnx()
    )
