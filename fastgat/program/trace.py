"""From an FX graph of any of torch's functions to values that aten operators compute, each assigned once.

Every node is run on fake tensors, so each spelling of an operation arrives as the same few operators. An edit
in place gives a new value. The graph keeps its nodes, so whatever is not lifted runs as it was written.
"""

import math
import operator
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from fastgat import _dynamo
from fastgat._torch import pytree
from fastgat.program.ir import Size
from fastgat.program.sizes import canonical, is_symbolic, quotient

RESHAPES = frozenset(
    (
        "view",
        "_unsafe_view",
        "reshape",
        "_reshape_alias",
        "squeeze",
        "unsqueeze",
        "alias",
        "clone",
        "lift_fresh",
    )
)
DROPOUTS = F.dropout, torch.dropout
VIEWS = RESHAPES | {
    *("t", "transpose", "permute", "expand", "repeat", "detach"),
    *("select", "slice", "unbind", "split", "split_with_sizes"),
}
PRODUCTS = frozenset(("mm", "bmm", "mv", "dot", "addmm", "baddbmm"))
SCATTERS = frozenset(("index_add", "scatter_add", "scatter_reduce", "index_reduce", "index_put", "scatter"))
GATHERS = frozenset(("index", "index_select", "gather"))
_REDUCTIONS = SCATTERS | {"sum", "max", "amax", "logsumexp"}
_UNTAGGED_POINTWISE = frozenset(
    (
        *("_to_copy", "masked_fill", "rsub", "where", "dropout", "fill_data", "_prelu_kernel", "threshold"),
        *("leaky_relu", "elu", "celu", "gelu", "softplus", "hardtanh", "hardswish", "hardsigmoid", "mish"),
    )
)
_FILLS = {"zero": 0, "zeros": 0, "ones": 1, "full": None, "fill": None, "scalar_tensor": None}


@dataclass(eq=False)
class Value:
    """A tensor at one point of the graph. `name` is empty unless an operator in `op` is known to make it."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    fake: Tensor = field(repr=False)
    node: fx.Node  # the node whose run computed it
    mode: tuple[bool, bool]  # whether gradients and autocast were on
    name: str = ""
    op: Any = None
    args: tuple[Any, ...] = field(default=(), repr=False)  # all of the operator's, with values for tensors
    result_index: int = 0  # which of the operator's results it is
    holder: fx.Node | None = None  # a node that gives this tensor, if it is more than a temporary
    is_edit: bool = False  # whether it replaced an earlier value of the same tensor
    position: int = 0  # of `node` in the graph
    lasts_until: float = math.inf  # the position of the first node that edits its memory afterwards
    constant: Any = None  # the number that fills it
    needs_grad: bool = False
    is_learned: bool = False  # it depends on a parameter
    is_given: bool = False  # it depends on another input
    gathered: tuple[Size, ...] = ()  # the shape of the index by which its rows were gathered from floats
    is_selected: bool = False  # its rows were gathered by a mask
    is_normalised: bool = False  # it is a softmax or an exponential, or pointwise in one
    # The values that were summed or maximised on the way to this one, with only pointwise steps and gathers
    # since.
    reduced: frozenset["Value"] = field(default=frozenset(), repr=False)

    @property
    def operands(self) -> list["Value"]:
        return [leaf for leaf in pytree.tree_leaves(self.args) if isinstance(leaf, Value)]

    @property
    def is_gathered(self) -> bool:
        return bool(self.gathered)

    @property
    def is_pointwise(self) -> bool:
        tags = getattr(self.op, "tags", ())
        is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
        # `atan2` is left to the user's code: it tells -0 from 0, and a reordered sum before it may flip that
        # sign.
        return (is_tagged and self.name != "atan2") or self.name in _UNTAGGED_POINTWISE

    @property
    def memory(self) -> int:
        return _dynamo.memory_of(self.fake)

    def under_views(self) -> "Value":
        value = self
        while value.name in VIEWS or value.name == "_to_copy":
            value = value.args[0]
        return value


class Trace(TorchDispatchMode):
    """The values of a graph whose nodes have example results."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.position = {node: k for k, node in enumerate(graph.nodes)}
        self.values: list[Value] = []
        self.results: dict[fx.Node, Any] = {}  # each node's result, with values for its tensors
        self.reads: dict[fx.Node, list[Value]] = defaultdict(list)
        self.made: dict[fx.Node, list[Value]] = defaultdict(list)
        self.writers: dict[int, list[fx.Node]] = defaultdict(list)  # by a memory's id, the nodes that edit it
        self.unknown: set[fx.Node] = set()  # the nodes that could not be run
        self._latest: dict[int, tuple[Value, int]] = {}  # by a fake's id, with its memory's number of edits
        self._fakes: dict[fx.Node, Any] = {}
        with _dynamo.faking(graph):
            for self._node in graph.nodes:
                self._run(self._node)
        self._name_equal_sizes_alike()
        for value in self.values:
            value.position = self.position[value.node]
            edits = [self.position[writer] for writer in self.writers[value.memory]]
            value.lasts_until = min((edit for edit in edits if edit > value.position), default=math.inf)

    def _name_equal_sizes_alike(self) -> None:
        """Dynamo does not learn from every operation that two of its sizes must be equal."""
        names: dict[Size, Size] = {}

        def named(size: Size) -> Size:
            return canonical(size.xreplace(names)) if is_symbolic(size) else size

        for value in self.values:
            if value.name in PRODUCTS:  # a width that a weight fixes, such as that of a `cat`
                left, right = value.operands[-2:]
                inner = left.fake.shape[-1], right.fake.shape[-min(2, len(right.shape))]
                if isinstance(inner[0], int) != isinstance(inner[1], int):
                    names |= _dynamo.fixed(inner[isinstance(inner[0], int)])
            elif value.name == "cat" and not is_symbolic(value.shape[value.args[1]]):
                for part in value.operands:
                    names |= _dynamo.fixed(part.fake.shape[value.args[1]]) if len(part.shape) > 1 else {}
            for operand, first in _aligned_operands(value):
                for axis, size in enumerate(operand.shape):
                    own, other = named(size), named(value.shape[first + axis])
                    old, new = (own, other) if getattr(own, "is_Symbol", False) else (other, own)
                    if own in (1, other) or not getattr(old, "is_Symbol", False):
                        continue
                    if _dynamo.guard_equal(operand.fake.shape[axis], value.fake.shape[first + axis]):
                        names = {k: v.xreplace({old: new}) if is_symbolic(v) else v for k, v in names.items()}
                        names[old] = new
        for value in self.values if names else ():
            value.shape = tuple(map(named, value.shape))

    def _run(self, node: fx.Node) -> None:
        self._mode = torch.is_grad_enabled(), any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._fakes.__getitem__)
        self.reads[node] = [
            self._value_of(t) for t in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(t)
        ]
        if node.target is operator.getitem and isinstance(args[0], (tuple, list)):
            self.reads[node] = []  # indexing a tuple reads no tensor
        result = example = _dynamo.example_of(node)
        if node.op in ("call_function", "call_method") and not _dynamo.is_check(node):
            try:
                result = self._call(node, args, kwargs)
            except Exception:  # the node ran for Dynamo, so it is valid, and stays as it was written
                self.unknown.add(node)
                for value in self.reads[node]:  # an unknown node must be assumed to edit its inputs
                    self.writers[value.memory].append(node)
            if _dynamo.has_new_sizes(result, example):
                result = self._adopted(example, result)
        self._fakes[node] = result
        self.results[node] = pytree.tree_map_only(Tensor, self._value_of, result)
        if isinstance(value := self.results[node], Value):
            if value.is_edit and value.node is node and value.holder is not None:
                self._hand_over(value.fake, node)
                value.holder = node
            value.holder = value.holder or node
            if node.op in ("placeholder", "get_attr"):
                value.is_learned = isinstance(result, torch.nn.Parameter)
                value.is_given = not value.is_learned

    def _hand_over(self, fake: Tensor, editor: fx.Node) -> None:
        """Later nodes take an edited tensor from the node that edited it, so the graph shows that order."""
        for earlier in [node for node, own in self._fakes.items() if own is fake and node is not editor]:
            earlier.replace_all_uses_with(editor, lambda user: self.position[user] > self.position[editor])

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target in DROPOUTS:
            return self._dropout(*args, **kwargs)
        if _dynamo.reads_data(node):
            data = args[0].detach()
            self._add(data, "detach", "data", (self._value_of(args[0]),))
            return data
        with self:
            if node.op == "call_method":
                return getattr(args[0], str(node.target))(*args[1:], **kwargs)
            return node.target(*args, **kwargs)  # type: ignore[operator]

    def _dropout(
        self, input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False, **more: Any
    ) -> Any:
        rate = canonical(_dynamo.expression(p))
        if not more.get("train", training) or rate == 0:
            return input
        out, before = input if inplace else input.clone(), self._value_of(input)
        name = "dropout" if isinstance(rate, (int, float)) else ""
        self._add(out, name, None, (before, rate), edited=before if inplace else None)
        return out

    def _adopted(self, example: Any, own: Any) -> Any:
        """Dynamo's `example` in place of our `own` result, since later nodes use its symbols for sizes.

        The operator and operands of ours carry over.
        """
        if torch.is_tensor(own) and torch.is_tensor(example) and id(own) in self._latest:
            found = self._latest[id(own)][0]
            self.values.remove(found)
            self._add(example, found.name, found.op, found.args)
        return example

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, operators such as `matmul` arrive whole
            if (out := _dynamo.decomposed(func, args, kwargs or {})) is not NotImplemented:
                return out
        out = func(*args, **(kwargs or {}))
        if not any(map(torch.is_tensor, results := pytree.tree_leaves(out))) and func.namespace != "aten":
            return out
        given, edited = _dynamo.all_arguments(func, args, kwargs or {})
        operands = pytree.tree_map_only(Tensor, self._value_of, given)
        name, op = _dynamo.without_edits(func)
        if len(edited) == 1 and given and edited[0] is given[0] and op is not None:
            self._add(edited[0], name, op, operands, edited=operands[0])
        else:
            for tensor in edited:
                self._add(tensor, "", None, operands, edited=self._value_of(tensor))
        for result_index, tensor in enumerate(results):
            if torch.is_tensor(tensor) and id(tensor) not in self._latest:
                self._add(tensor, "" if edited else name, op, operands, result_index)
        return out

    def _value_of(self, fake: Tensor) -> Value:
        known, edits = self._latest.get(id(fake), (None, 0))
        if known is not None and edits == len(self.writers[known.memory]):
            return known
        # A tensor from outside or from a node that could not be run, or one that was edited through a view.
        value = self._add(fake, "", None, tuple([known] if known else self.reads[self._node]))
        if known is not None:
            value.node, value.holder = self.writers[known.memory][-1], known.holder
        return value

    def _add(
        self, fake: Tensor, name: str, op: Any, args: Any, result_index: int = 0, edited: Value | None = None
    ) -> Value:
        shape = tuple(canonical(_dynamo.expression(size)) for size in fake.shape)
        value = Value(shape, fake.dtype, fake, self._node, self._mode, name, op, tuple(args), result_index)
        _describe(value)
        if edited is not None:
            owner = self._value_of(edited.args[0].fake) if edited.op == "data" else None
            self.writers[value.memory].append(self._node)
            value.holder, value.is_edit = edited.holder, True
            if owner is not None and name == "masked_fill":
                filled = self._add(owner.fake, "fill_data", None, (owner, *args[1:]))
                filled.holder, filled.is_edit = owner.holder, True
        self.values.append(value)
        self.made[self._node].append(value)
        self._latest[id(fake)] = value, len(self.writers[value.memory])
        return value


def _aligned_operands(value: Value) -> list[tuple[Value, int]]:
    """The operands that broadcast to the value, each with the value's axis at which it begins."""
    if value.name == "index_put" and getattr(mask := value.args[1][-1], "dtype", None) == torch.bool:
        return [(mask, len(value.args[1]) - 1)] if not any(value.args[1][:-1]) else []
    operands = value.operands if value.is_pointwise else []
    return [
        (own, len(value.shape) - len(own.shape)) for own in operands if len(own.shape) <= len(value.shape)
    ]


def _describe(value: Value) -> None:
    """Sets the fields from `constant` on, which follow from the value's operands."""
    name, operands = value.name, value.operands
    value.constant = _constant(value)
    if value.constant is not None:
        return
    is_float, is_local = value.dtype.is_floating_point, value.is_pointwise or name in VIEWS
    # Below autograd, a result does not know yet whether it will need a gradient.
    is_followed = is_float and value.mode[0] and name != "detach" and any(v.needs_grad for v in operands)
    value.needs_grad = is_followed or (value.fake.requires_grad and name != "detach")
    value.is_learned = any(operand.is_learned for operand in operands)
    value.is_given = any(operand.is_given for operand in operands)
    if name in GATHERS and is_float and len(operands) > 1:
        index = operands[1]
        value.is_selected = index.dtype == torch.bool
        own = [index.shape[value.args[1]]] if name == "gather" and index.shape else index.shape
        value.gathered = () if value.is_selected else tuple(own)
    elif name not in SCATTERS:
        value.is_selected = any(operand.is_selected for operand in operands)
        found = [v.gathered for v in operands if v.gathered and _has_rows(value, v.gathered[0])]
        value.gathered = found[0] if found else ()
    is_passed = is_local or name in ("cat", "stack")
    value.is_normalised = name in ("exp", "_softmax") or (
        is_passed and any(v.is_normalised for v in operands)
    )
    if name in _REDUCTIONS:
        reduced = [operand.under_views() for operand in operands]
        # An author may take `exp` of the same scores twice, for the weights and for their sum.
        value.reduced = frozenset(reduced + [v.args[0].under_views() for v in reduced if v.name == "exp"])
    elif is_local or name in GATHERS:
        value.reduced = frozenset().union(*[operand.reduced for operand in operands])


def _has_rows(value: Value, count: Size) -> bool:
    return any(size == count or quotient(size, count) for size in value.shape)


def _constant(value: Value) -> Any:
    """The number that fills a tensor made by `zeros`, `full` and their like, and by arithmetic on those."""
    numbers = [arg.constant if isinstance(arg, Value) else arg for arg in value.args]
    kind, found = value.name.removeprefix("new_").removesuffix("_like"), None
    if kind in _FILLS:
        place = {"scalar_tensor": 0, "full": 1 + value.name.startswith("new_"), "fill": 1}.get(kind)
        found = _FILLS[kind] if place is None else numbers[place]
    elif value.name == "lift_fresh":
        found = _dynamo.constant_of(value.fake)
    elif value.name in VIEWS or value.name == "_to_copy":
        found = numbers[0]
    elif value.name in ("mul", "neg") and all(isinstance(n, (int, float)) for n in numbers):
        found = math.prod(numbers) * (-1 if value.name == "neg" else 1)
    if not isinstance(found, (int, float)) or value.dtype.is_complex:
        return None
    if not value.dtype.is_floating_point:
        return bool(found) if value.dtype == torch.bool else int(found) if math.isfinite(found) else None
    return math.copysign(math.inf, found) if abs(found) > torch.finfo(value.dtype).max else float(found)
