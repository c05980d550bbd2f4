"""Living beside PyG's machinery: its code templates, its hooks, TorchScript and ONNX export."""

import inspect
from typing import Any, ClassVar, NoReturn

import torch
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from fastgat._torch import is_traced
from fastgat.nn.submodules import is_untouched

# The steps of message passing that the kernels stand in for.
_STEPS = ("edge_updater", "edge_update", "message", "aggregate", "update")


def is_exporting_onnx() -> bool:
    return is_traced() and torch.onnx.is_in_onnx_export()


class DropIn:
    """The first base of a drop-in, whose second is the stock layer."""

    _drop_in: ClassVar[type]
    _stock: ClassVar[Any]
    _overrides_steps: ClassVar[bool]
    inspector: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if DropIn in cls.__bases__:
            cls._drop_in, cls._stock = cls, cls.__bases__[1]
        own = [base for base in cls.__mro__ if base not in cls._stock.__mro__]
        cls._overrides_steps = any(name in vars(base) for base in own for name in (*_STEPS, "propagate"))

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Have PyG generate `propagate` and `edge_updater`.

        It generates them per class, from source that it caches by class name. For a namesake of its own
        class it reads the wrong source, and for any subclass it mistakes the parent's generated `propagate`
        for the general one that explainers need.
        """
        cls: Any = type(self)
        stock = cls._stock
        if cls is cls._drop_in:
            self.inspector._cls = stock
            twin = stock.__new__(stock)
            vars(twin).update(vars(self))
            twin._set_jittable_templates(raise_on_error)  # on the stock class, from which they are inherited
            return
        self.inspector._source_dict[stock.__name__] = inspect.getsource(stock)
        stock._set_jittable_templates(self, raise_on_error)
        if cls._orig_propagate is getattr(stock, "_jinja_propagate", None):
            cls._orig_propagate = MessagePassing.propagate

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile fastgat's {self._stock.__name__}: "
            "use torch.compile or torch.export"
        )


def _is_pygs_own(propagate: Any, cls: Any) -> bool:
    """Explainers and `decomposed_layers` leave one of PyG's two versions behind on the instance."""
    function = getattr(propagate, "__func__", None)
    return function is cls.propagate or function is MessagePassing.propagate


def needs_stock(layer: Any) -> bool:
    """Whether anything watches or changes the messages of `layer`, which the kernels never form."""
    state = layer.__dict__
    return bool(
        layer._overrides_steps
        or layer._explain
        or layer.flow != "source_to_target"
        or layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or not is_untouched(layer.aggr_module, SumAggregation)
        or any(name in state for name in _STEPS)
        or ("propagate" in state and not _is_pygs_own(layer.propagate, type(layer)))
        or is_exporting_onnx()
    )
