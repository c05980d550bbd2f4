"""Living beside PyG's `MessagePassing`: its code templates, its hooks and TorchScript."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from fastgat._torch import is_eager
from fastgat.compat.drop_in import DropIn, are_numbers, runs_stock_code
from fastgat.graph.onnx import is_exporting_onnx
from fastgat.nn.patches import is_untouched, keeps_code
from fastgat.nn.submodules import member


class ScriptableDropIn(DropIn):
    """The first base of a drop-in that TorchScript compiles as the stock layer."""

    # Whether TorchScript takes the stock layer.
    _scripts: ClassVar[bool] = True

    def __prepare_scriptable__(self) -> Any:
        """The stock layer on the same state. TorchScript finds its overloads through the exact class."""
        name = self._stock.__name__
        if not self._scripts or type(self) is not self._drop_in:
            cause = "in a subclass" if self._scripts else "nor PyG's own"
            raise RuntimeError(
                f"torch.jit.script cannot compile fastgat's {name}, {cause}: "
                "use torch.compile, torch.export or torch.jit.trace"
            )
        warnings.warn(
            f"torch.jit.script compiles PyG's own {name}, and leaves it in the model that it was given: "
            "call fastgat.accelerate to fuse that model again",
            stacklevel=2,
        )
        twin = self._stock.__new__(self._stock)
        twin.__dict__ = self.__dict__
        return twin


class MessagePassingDropIn(ScriptableDropIn):
    """The first base of a drop-in for a subclass of `MessagePassing`."""

    _steps: ClassVar[tuple[str, ...]] = (
        *("edge_updater", "edge_update", "propagate", "message", "message_and_aggregate", "aggregate"),
        *("update", "_collect", "_lift", "_index_select"),
    )
    # The class of `aggr_module` that the kernels stand in for.
    _aggregation: ClassVar[type] = SumAggregation
    aggr_module: Any
    flow: str

    def _unfused_option(self) -> str | None:
        if type(member(self, "aggr_module")) is not self._aggregation:
            return f"it aggregates with {type(self.aggr_module).__name__}"
        return None if self.flow == "source_to_target" else f"flow is {self.flow!r}"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls is not cls._drop_in:
            return

        @functools.wraps(cls._stock.__init__, assigned=("__name__", "__doc__"))
        def initialise(self: Any, *args: Any, **options: Any) -> None:
            build = super(cls, self).__init__
            with _generating_code(self):
                build(*args, **options)

        cls.__init__ = initialise  # type: ignore[method-assign]

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore = super().__setstate__  # type: ignore[misc]
        with _generating_code(self):
            restore(state)

    @property
    def inspector(self) -> Any:
        return self.__dict__["inspector"]

    @inspector.setter
    def inspector(self, inspector: Any) -> None:
        # PyG caches source by class name. For a user's subclass it would read ours in place of its own.
        if self._stock.__name__ not in inspector._source_dict:
            with contextlib.suppress(OSError):  # without source, PyG generates no code
                inspector._source_dict[self._stock.__name__] = inspect.getsource(self._stock)
        self.__dict__["inspector"] = inspector


@contextlib.contextmanager
def _generating_code(layer: Any) -> Iterator[None]:
    """PyG generates `propagate` and `edge_updater` for a layer's class when it builds or unpickles it.

    A drop-in passes for the stock layer meanwhile, so that it inherits them, and any later patch of them.
    """
    kind = type(layer)
    layer.__class__ = kind._stock if kind is kind._drop_in else kind
    try:
        yield
    finally:
        layer.__class__ = kind
    # For a subclass, PyG mistakes the parent's generated `propagate` for the general one of explainers.
    general = vars(kind).get("_orig_propagate")
    if general is not None and general is getattr(kind._stock, "_jinja_propagate", None):
        kind._orig_propagate = MessagePassing.propagate


def needs_stock(layer: Any, takes_edge_mask: bool = False) -> bool:
    """Whether anything watches or changes the messages of `layer`, which the kernels never form."""
    aggregation = member(layer, "aggr_module")
    return bool(
        (layer._explain and not (takes_edge_mask and _only_masks(layer)))
        or layer._unfused_option()
        or not are_numbers(layer.__dict__.get("dropout", 0))
        or layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or not is_untouched(aggregation, layer._aggregation)
        or not keeps_code(aggregation, layer._aggregation, ("reduce",))
        or not runs_stock_code(layer)
        or is_exporting_onnx()
    )


def _only_masks(layer: Any) -> bool:
    """Whether an explainer does no more than multiply the messages by a mask of the edges."""
    mask = layer._edge_mask
    if not isinstance(mask, Tensor) or mask.dim() != 1 or not is_eager(mask):  # `edge_mask_of` reads values
        return False
    return keeps_code(layer, MessagePassing, ("explain_message",))


def edge_mask_of(layer: Any, edge_index: Tensor, loops: int) -> Tensor:
    """An explainer's factor [E, 1] for each message. `loops` is the number that the layer appends."""
    mask = layer._edge_mask.sigmoid() if layer._apply_sigmoid else layer._edge_mask
    # As in PyG, a mask that is as long as the messages is taken to be in their order.
    if loops and int((edge_index[0] != edge_index[1]).sum()) + loops != len(mask):
        mask = torch.cat([mask[layer._loop_mask], mask.new_ones(loops)])
    return mask.unsqueeze(1)


def sides(x: Any) -> tuple[Any, Any]:
    """The features of the sources and of the targets."""
    return (x[0], x[1]) if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)


def attention_dropout(layer: Any) -> float:
    return layer.dropout if layer.training else 0.0
