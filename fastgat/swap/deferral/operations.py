"""The torch operations that can be deferred. A rule turns a call into a `Node`, or declines with None.

kind       operands                detail
pointwise  all arguments           a name for the formula, or None if only its values matter
constant   the tensor it is like   the value
dropout    the input               the rate
view       the input               for each axis of the result, its (size, stride) parts in the input
repeat     the input               the same; the result has memory of its own
cat        the parts               the axis
lookup     ids, table
gather     table, index            the axis
contract   factors, maybe a bias   `Contraction`
softmax    the input               the axis
max        the input               the axes, whether they are kept, and whether places are returned too
scatter    base, index, input      the axis, and "sum", "max" or "other"
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.swap.deferral.nodes import Node, autocast_of

Rule = Callable[[Any, Sequence[Any], dict[str, Any]], Node | None]
RULES: dict[Any, Rule] = {}
# Of each operation in place, the one that makes a new tensor.
OUT_OF_PLACE: dict[Any, Any] = {}


def functions(names: str) -> list[Any]:
    found = (getattr(holder, name, None) for name in names.split() for holder in (torch, Tensor, F))
    return [function for function in found if callable(function) and not isinstance(function, type)]


def _register(names: str, rule: Rule) -> None:
    RULES.update(dict.fromkeys(functions(names), rule))
    for name in names.split():
        for holder in (torch, Tensor, F):
            if hasattr(holder, f"{name}_") and hasattr(holder, name):
                OUT_OF_PLACE[getattr(holder, f"{name}_")] = getattr(holder, name)


def _bound(args: Sequence[Any], kwargs: dict[str, Any], **parameters: Any) -> list[Any]:
    """The arguments after the first, by the names and defaults of `parameters`."""
    if len(args) > len(parameters) + 1 or not kwargs.keys() <= parameters.keys():
        raise TypeError
    return [*args[1:], *[kwargs.get(name, parameters[name]) for name in list(parameters)[len(args) - 1 :]]]


def _rest(func: Any, args: Sequence[Any], kwargs: dict[str, Any], count: int = 1) -> Callable[..., Any]:
    """`func`, with all but its first `count` arguments filled in."""
    rest = args[count:]
    return lambda *first: func(*first, *rest, **kwargs)


def broadcast(shapes: Sequence[Sequence[int]]) -> list[int]:
    out = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(out) - len(shape)):
            if size != 1 and out[axis] != size:
                if out[axis] != 1:
                    raise ValueError
                out[axis] = size
    return out


def _empty(thing: Any) -> Any:
    """What has the same effect on the dtype of a result, at no cost."""
    if not isinstance(thing, Tensor):
        return thing
    return torch.zeros((0,) * min(thing.dim(), 1), dtype=thing.dtype, device=thing.device)


def pointwise(name: str | None, keywords: Sequence[str], func: Any, args: Any, kwargs: Any) -> Node | None:
    operands, count, keys = [*args, *kwargs.values()], len(args), list(kwargs)
    if keys != list(keywords[count : count + len(keys)]) or len(operands) > len(keywords):
        name = None

    def run(*given: Any) -> Tensor:
        return func(*given[:count], **dict(zip(keys, given[count:], strict=True)))

    shape = broadcast([operand.shape for operand in operands if isinstance(operand, Tensor)])
    result = run(*map(_empty, operands))
    return Node("pointwise", run if keys else func, operands, shape, result.dtype, name)


_BINARY = ("input", "other")
for _name, _spellings, _keywords in [
    ("add", "add __add__ __radd__", _BINARY),
    ("sub", "sub subtract __sub__", _BINARY),
    ("rsub", "rsub __rsub__", _BINARY),
    ("mul", "mul multiply __mul__ __rmul__", _BINARY),
    ("div", "div divide true_divide __truediv__", _BINARY),
    ("rdiv", "__rtruediv__", _BINARY),
    ("gt", "gt greater __gt__", _BINARY),
    ("le", "le less_equal __le__", _BINARY),
    ("eq", "eq __eq__", _BINARY),
    ("ne", "ne not_equal __ne__", _BINARY),
    ("and", "logical_and bitwise_and __and__", _BINARY),
    ("or", "logical_or bitwise_or __or__", _BINARY),
    ("not", "logical_not bitwise_not __invert__", ("input",)),
    ("neg", "neg negative __neg__", ("input",)),
    ("exp", "exp", ("input",)),
    ("reciprocal", "reciprocal", ("input",)),
    ("isnan", "isnan", ("input",)),
    ("nan_to_num", "nan_to_num", ("input", "nan")),
    ("clamp_min", "clamp clip clamp_min", ("input", "min")),
    ("masked_fill", "masked_fill", ("input", "mask", "value")),
    ("where", "where", ("condition", "input", "other")),
    ("leaky_relu", "leaky_relu", ("input", "negative_slope", "inplace")),
    ("relu", "relu", ("input", "inplace")),
    ("bounded", "tanh sigmoid sin cos erf softsign sign lt less ge greater_equal __lt__ __ge__", _BINARY),
    ("activation", "elu selu celu gelu silu mish abs relu6 hardswish", ("input", "alpha", "inplace")),
    (None, "log log1p log2 expm1 sqrt rsqrt square pow __pow__ __rpow__ maximum minimum clamp_max", ()),
    (None, "softplus logsigmoid hardtanh isinf isfinite logical_xor __xor__", ()),
]:
    _register(_spellings, partial(pointwise, _name, _keywords))
RULES[Tensor.where] = lambda _, args, kwargs: _where_method(
    args[0], *_bound(args, kwargs, condition=0, other=0)
)
RULES[F.prelu] = lambda func, args, kwargs: pointwise(None, (), func, (args[0], args[1].view(())), kwargs)
RULES[F.gelu] = partial(pointwise, "activation", ("input", "approximate"))
OUT_OF_PLACE[F.leaky_relu_] = F.leaky_relu
OUT_OF_PLACE |= {Tensor.__iand__: Tensor.__and__, Tensor.__ior__: Tensor.__or__}


def _where_method(chosen: Tensor, condition: Any, other: Any) -> Node | None:
    return RULES[torch.where](torch.where, (condition, chosen, other), {})


def itself(tensor: Tensor) -> Tensor:
    """The `run` of a call that returns its argument."""
    return tensor


def _cast(func: Any, args: Any, kwargs: Any) -> Node | None:
    result = func(*map(_empty, args), **kwargs)
    if result.device != args[0].device:
        return None
    if result.dtype == args[0].dtype and func not in (torch.clone, Tensor.clone) and not kwargs.get("copy"):
        return Node("view", itself, args[:1], args[0].shape, args[0].dtype)
    run = partial(Tensor.to, dtype=result.dtype, copy=True)
    return Node("pointwise", run, args[:1], args[0].shape, result.dtype, "cast")


_register("to type type_as float double half bfloat16 bool int long byte cpu cuda clone", _cast)


def _constant(func: Any, args: Any, kwargs: Any) -> Node | None:
    sample = func(torch.empty((), dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
    if sample.requires_grad or sample.device != args[0].device:
        return None
    return Node("constant", _rest(func, args, kwargs), args[:1], args[0].shape, sample.dtype, sample)


_register("zeros_like ones_like full_like", _constant)


def _dropout(func: Any, args: Any, kwargs: Any) -> Node | None:
    kwargs = {"training" if key == "train" else key: value for key, value in kwargs.items()}
    rate, training, _ = _bound(args, kwargs, p=0.5, training=True, inplace=False)
    if not (isinstance(rate, (int, float)) and 0 <= rate <= 1):
        return None
    if not (training and rate):
        return Node("view", itself, args[:1], args[0].shape, args[0].dtype)
    return Node("dropout", partial(F.dropout, p=rate), args[:1], args[0].shape, args[0].dtype, float(rate))


RULES[F.dropout] = RULES[torch.dropout] = _dropout


def _view(func: Any, args: Any, kwargs: Any) -> Node | None:
    """Any view that shows each element: its strides on a meta tensor say where they went."""
    source = args[0]
    meta = [torch.empty(t.shape, device="meta") if isinstance(t, Tensor) else t for t in args]
    if any(isinstance(setting, torch.dtype) for setting in (*args, *kwargs.values())):
        return None
    result = func(*meta, **kwargs)
    parts = [[part] for part in zip(result.shape, result.stride(), strict=True)]
    if math.prod(size for ((size, stride),) in parts if stride) != source.numel() or not result.numel():
        return None
    return Node("view", _rest(func, meta, kwargs), args[:1], result.shape, source.dtype, parts)


EXPANDS = "expand expand_as broadcast_to"
_register("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze contiguous detach", _view)
_register(f"t transpose swapaxes swapdims permute movedim moveaxis {EXPANDS}", _view)
RULES.update({getattr(Tensor, name).__get__: _view for name in ("T", "mT", "data")})
DETACHES = frozenset([*functions("detach"), Tensor.data.__get__])  # type: ignore[attr-defined]


def _repeat(func: Any, args: Any, kwargs: Any) -> Node | None:
    source = args[0]
    if func in (torch.repeat_interleave, Tensor.repeat_interleave):
        count, axis = _bound(args, kwargs, repeats=None, dim=None)
        if not isinstance(count, int) or (axis is None and source.dim() != 1):
            return None
        counts = [count if k == (axis or 0) % source.dim() else 1 for k in range(source.dim())]
        order = 1
    else:
        counts = list(args[1] if isinstance(args[1], (tuple, list)) else args[1:])
        counts, order = [1] * (source.dim() - len(counts)) + counts, -1
    meta = torch.empty((1,) * (len(counts) - source.dim()) + source.shape, device="meta")
    own = zip(meta.shape, meta.stride(), counts, strict=True)
    parts = [[(size, stride), (count, 0)][::order] for size, stride, count in own]
    shape = [size * count for size, count in zip(meta.shape, counts, strict=True)]
    return (
        Node("repeat", _rest(func, args, kwargs), args[:1], shape, source.dtype, parts)
        if all(shape)
        else None
    )


REPEATS = "repeat repeat_interleave tile"
_register(REPEATS, _repeat)


def _cat(func: Any, args: Any, kwargs: Any) -> Node | None:
    parts, (axis,) = (
        list(args[0]),
        _bound(args, {"dim": kwargs["axis"]} if "axis" in kwargs else kwargs, dim=0),
    )
    shape, axis = list(parts[0].shape), range(parts[0].dim())[axis]
    if any(
        (*t.shape[:axis], shape[axis], *t.shape[axis + 1 :]) != tuple(shape) or not t.numel() for t in parts
    ):
        return None
    shape[axis] = sum(part.shape[axis] for part in parts)
    dtype = torch.cat([_empty(part) for part in parts]).dtype
    return Node("cat", lambda *given: torch.cat(given, axis), parts, shape, dtype, axis)


_register("cat concat concatenate", _cat)


def is_index(thing: Any) -> bool:
    return isinstance(thing, Tensor) and thing.dtype in (torch.int64, torch.int32)


def _lookup(run: Callable[..., Tensor], ids: Tensor, table: Tensor) -> Node:
    return Node("lookup", run, [ids, table], [*ids.shape, *table.shape[1:]], table.dtype)


def _embedding(func: Any, args: Any, kwargs: Any) -> Node | None:
    if kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq") or len(args) != 2:
        return None
    run = _rest(func, args, kwargs, 2)
    return _gathered(lambda t, i: run(i, t), args[1], 0, args[0]) or _lookup(run, *args)


def _gathered(run: Callable[..., Tensor], table: Tensor, axis: int, index: Tensor) -> Node | None:
    if not is_index(index) or index.dim() != 1 or not table.is_floating_point():
        return None
    axis, shape = range(table.dim())[axis], list(table.shape)
    shape[axis] = index.shape[0]
    return Node("gather", run, [table, index], shape, table.dtype, axis)


def _vector(index: Tensor, axis: int) -> Tensor | None:
    """Of an index that was expanded from a vector along `axis`, that vector."""
    sizes, strides = index.shape, index.stride()
    if any(k != axis and sizes[k] > 1 and strides[k] for k in range(index.dim())):
        return None
    return index.as_strided((sizes[axis],), (strides[axis],))


def _along(index: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    """The inverse of `_vector`."""
    return index.view([-1 if k == axis else 1 for k in range(len(shape))]).expand(shape)


def _index_select(func: Any, args: Any, kwargs: Any) -> Node | None:
    axis, index = _bound(args, kwargs, dim=None, index=None)
    return _gathered(lambda table, ids: table.index_select(axis, ids), args[0], axis, index)


def _gather(func: Any, args: Any, kwargs: Any) -> Node | None:
    axis, index = _bound(args, kwargs, dim=None, index=None)
    axis, shape = range(index.dim())[axis], index.shape
    if (vector := _vector(index, axis)) is None:
        return None
    node = _gathered(lambda table, ids: table.gather(axis, _along(ids, axis, shape)), args[0], axis, vector)
    return node if node and tuple(node.shape) == shape else None


def _getitem(func: Any, args: Any, kwargs: Any) -> Node | None:
    table, key = args[0], args[1] if type(args[1]) is tuple else (args[1],)
    if all(item is None or item is ... or type(item) in (int, slice) for item in key):
        return _view(func, args, kwargs)
    others = [
        k for k, item in enumerate(key) if not (item is ... or (type(item) is slice and item == slice(None)))
    ]
    if len(others) != 1 or not is_index(index := key[place := others[0]]):
        return None
    if index.dim() > 1:
        return _lookup(lambda ids, rows: rows[ids], index, table) if len(key) == 1 else None
    before, after = key[:place], key[place + 1 :]
    axis = place - len(key) if ... in before else place
    return _gathered(lambda rows, ids: rows[(*before, ids, *after)], table, axis, index)


RULES[F.embedding], RULES[Tensor.__getitem__] = _embedding, _getitem
_register("index_select", _index_select)
_register("gather", _gather)


class Contraction(NamedTuple):
    """As for `einsum`, with any objects for letters. None is a new axis of size 1."""

    inputs: list[list[Any]]
    output: list[Any]
    summed: dict[Any, int]  # the size of each letter that the output lacks
    scale: float = 1.0


def _contract(
    run: Any, operands: Any, inputs: list[list[Any]], output: list[Any], scale: float = 1.0
) -> Node:
    sizes: dict[Any, int] = {None: 1}
    for letters, operand in zip(inputs, operands, strict=False):
        for letter, size in zip(letters, operand.shape, strict=True):
            sizes[letter] = broadcast([[sizes.get(letter, 1)], [size]])[0]
    dtypes = {operand.dtype for operand in operands}
    if len(inputs) > 1 and torch.float64 not in dtypes and (autocast := autocast_of(operands[0].device)):
        dtypes = {autocast}
    if len(dtypes) > 1 or not operands[0].is_floating_point():
        raise TypeError
    summed = {letter: size for letter, size in sizes.items() if letter not in (None, *output)}
    detail = Contraction(inputs, output, summed, scale)
    return Node("contract", run, operands, [sizes[letter] for letter in output], dtypes.pop(), detail)


def _matmul(func: Any, args: Any, kwargs: Any) -> Node | None:
    if kwargs:
        return None
    left, right = args[::-1] if func is Tensor.__rmatmul__ else args
    rows: list[Any] = [*range(2 - left.dim(), 0), "row"] if left.dim() > 1 else []
    columns: list[Any] = [*range(2 - right.dim(), 0), "inner", "column"] if right.dim() > 1 else ["inner"]
    if left.shape[-1] != right.shape[max(right.dim() - 2, 0)]:
        return None
    batch: list[Any] = list(range(2 - max(left.dim(), right.dim()), 0))
    output = batch + ["row"] * (left.dim() > 1) + ["column"] * (right.dim() > 1)
    run = torch.matmul if func is Tensor.__rmatmul__ else func
    return _contract(run, [left, right], [[*rows, "inner"], columns], output)


def _linear(func: Any, args: Any, kwargs: Any) -> Node | None:
    weight, bias = _bound(args, kwargs, weight=None, bias=None)
    rows: list[Any] = list(range(args[0].dim() - 1))
    if weight.dim() != 2 or weight.shape[1] != args[0].shape[-1]:
        return None
    operands = [args[0], weight] if bias is None else [args[0], weight, bias]
    return _contract(func, operands, [[*rows, "inner"], ["column", "inner"]], [*rows, "column"])


def _einsum(func: Any, args: Any, kwargs: Any) -> Node | None:
    equation, operands = args[0], list(args[1] if isinstance(args[1], (tuple, list)) else args[1:])
    given, result = equation.replace(" ", "").replace("...", ".").split("->")

    def letters(text: str, count: int) -> list[Any]:
        return [item for letter in text for item in (range(-count, 0) if letter == "." else [letter])]

    texts = list(zip(given.split(","), operands, strict=True))
    hidden = [operand.dim() - len(text) + 1 if "." in text else 0 for text, operand in texts]
    inputs = [letters(text, count) for (text, _), count in zip(texts, hidden, strict=True)]
    if any(len(set(own)) < len(own) for own in inputs):
        return None
    return _contract(partial(func, equation), operands, inputs, letters(result, max(hidden)))


def _axes(args: Any, kwargs: Any) -> tuple[list[int], bool]:
    kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(key, key): value for key, value in kwargs.items()}
    axes, keeps = _bound(args, kwargs, dim=None, keepdim=False)
    every = range(args[0].dim())
    return [every[axis] for axis in ([axes] if isinstance(axes, int) else axes or every)], keeps


def _sum(func: Any, args: Any, kwargs: Any) -> Node | None:
    (axes, keeps), every = _axes(args, kwargs), list(range(args[0].dim()))
    output = [None if axis in axes else axis for axis in every if keeps or axis not in axes]
    scale = 1 / math.prod(args[0].shape[axis] for axis in axes) if func.__name__ == "mean" else 1.0
    node = _contract(_rest(func, args, kwargs), args[:1], [every], output, scale)
    node.dtype = func(_empty(args[0])).dtype
    return node


PRODUCTS = "matmul __matmul__ __rmatmul__ mm bmm mv"
_register(PRODUCTS, _matmul)
_register("sum mean", _sum)
RULES[F.linear], RULES[torch.einsum] = _linear, _einsum


def _softmax(func: Any, args: Any, kwargs: Any) -> Node | None:
    axis, source = kwargs.get("dim", args[1] if len(args) > 1 else None), args[0]
    if axis is None:
        return None
    dtype = func(_empty(source).view((0,) * source.dim()), *args[1:], **kwargs).dtype
    return Node(
        "softmax", _rest(func, args, kwargs), args[:1], source.shape, dtype, range(source.dim())[axis]
    )


def _max(func: Any, args: Any, kwargs: Any) -> Node | None:
    if len(args) == 2 and isinstance(args[1], Tensor):
        return pointwise(None, (), func, args, kwargs)
    axes, keeps = _axes(args, kwargs)
    shape = [
        1 if axis in axes else size for axis, size in enumerate(args[0].shape) if keeps or axis not in axes
    ]
    has_places = func.__name__ == "max" and len(args) + len(kwargs) > 1
    return Node("max", _rest(func, args, kwargs), args[:1], shape, args[0].dtype, (axes, keeps, has_places))


SOFTMAXES = frozenset([*functions("softmax"), torch.special.softmax])
RULES.update(dict.fromkeys(SOFTMAXES, _softmax))
_register("max amax", _max)


def _scatter(func: Any, args: Any, kwargs: Any) -> Node | None:
    base, is_by_vector = args[0], func.__name__.startswith("index")
    kwargs = {"src" if key == "source" else key: value for key, value in kwargs.items()}
    names = {"dim": None, "index": None, "src": None, "reduce": "sum", "include_self": True}
    axis, index, source, reduce, with_base = _bound(args, kwargs, **names)
    axis, shape = range(base.dim())[axis], source.shape
    vector = index if is_by_vector else _vector(index, axis) if index.shape == shape else None
    is_alike = (
        *shape[:axis],
        base.shape[axis],
        *shape[axis + 1 :],
    ) == base.shape and base.dtype == source.dtype
    if vector is None or not (is_index(vector) and vector.shape == (shape[axis],) and is_alike):
        return None
    if reduce not in ("sum", "amax") or (reduce == "sum" and not with_base):
        return None
    options = {"reduce": reduce, "include_self": with_base} if "reduce" in func.__name__ else {}

    def run(into: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        return func(into, axis, ids if is_by_vector else _along(ids, axis, shape), rows, **options)

    name = "sum" if reduce == "sum" else "other" if with_base else "max"
    return Node("scatter", run, [base, vector, source], base.shape, base.dtype, (axis, name))


_register("index_add index_reduce scatter_add scatter_reduce", _scatter)
