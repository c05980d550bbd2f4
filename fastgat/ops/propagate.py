"""`propagate`, and the two functions with which a message reads its target's other edges."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat._torch import (
    global_hooks,
    is_exporting,
    is_recorded,
    is_traced,
    is_transformed,
    never_compiled,
    should_break_graph,
)
from fastgat.backends import selection
from fastgat.backends.native import DTYPES
from fastgat.backends.reference import message as reference
from fastgat.backends.reference.steps import ends_of
from fastgat.graph import Graph
from fastgat.graph.convert import as_graph
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.graph.shard import Shard
from fastgat.ops.program import edge_count

REDUCTIONS = ("sum", "mean", "max", "min", None)
# A message's parameter: its name, the name of its tensor, its ending, and whether it has a default.
Parameter = tuple[str, str, str, bool]


def propagate(
    message: Callable[..., Any],
    graph: Any,
    /,
    *,
    reduce: str | tuple[str | None, ...] | None = "sum",
    **tensors: Any,
) -> Any:
    """Call `message` on the edges and reduce its rows over each target's edges, all fused.

    Args:
        message: a PyTorch function of tensors [E, ...]. Its parameter `x_i` gets the target's row of `x`,
            `x_j` the source's, `x_ij` the edge's own, and `x` all of it. It is traced, and not run.
        graph: a `Graph`, an edge_index, an adjacency, or None for all pairs.
        reduce: "sum", "mean", "max", "min", or None to keep a row for each edge. If `message` returns a
            tuple, it may be a tuple of these.
        tensors: each may be a pair (sources, targets). A shared one may also be a module or a number.

    Returns:
        [N_dst, ...], with zeros for a target without sources, or a tuple of such tensors.

    Raises:
        NotImplementedError: The message has an operation that the engine lacks, or one that mixes edges.
    """
    if torch.compiler.is_dynamo_compiling() and should_break_graph():
        return _uncompiled(message, graph, reduce, tensors)
    return _propagate(message, graph, reduce, tensors)


def edge_softmax(score: Tensor) -> Tensor:
    """Inside a message: the softmax over each target's edges, for every trailing entry of [E, ...] alone.

    A target whose scores are all -inf gets zeros.
    """
    targets = _targets(score, "score")
    return (
        reference.edge_softmax(score, *targets) if targets else torch.ops.fastgat.edge_softmax.default(score)
    )


def edge_sum(x: Tensor) -> Tensor:
    """Inside a message: the sum of `x` [E, ...] over each target's edges, given back to each of them."""
    targets = _targets(x, "x")
    return reference.edge_sum(x, *targets) if targets else torch.ops.fastgat.edge_sum.default(x)


def _targets(x: Any, name: str) -> tuple[Tensor, int] | None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor [E, ...], got {describe(x)}")
    return reference.running.targets


def _outside(name: str, x: Tensor) -> NoReturn:
    raise RuntimeError(f"{name} works only inside a message that is given to fastgat.propagate")


# These operators only mark places in a traced message.
_LIBRARY = torch.library.Library("fastgat", "FRAGMENT")
for _name in ("edge_softmax", "edge_sum"):
    _LIBRARY.define(f"{_name}(Tensor x) -> Tensor")
    _LIBRARY.impl(_name, functools.partial(_outside, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastgat::{_name}", lambda x: x.new_empty(x.shape), lib=_LIBRARY)


def _propagate(message: Any, graph: Any, reduce: Any, tensors: dict[str, Any]) -> Any:
    reduce = tuple(reduce) if isinstance(reduce, list) else reduce
    for own in reduce if isinstance(reduce, tuple) else (reduce,):
        if not (own is None or isinstance(own, str)) or own not in REDUCTIONS:
            raise ValueError(
                f"reduce must be sum, mean, max, min or None, or a tuple of these, got {reduce!r}"
            )
    code, parameters = _parameters_of(message)
    rows, shared, counts = _bound(parameters, tensors)
    first = next(iter(rows.values()))
    graph = _graph_of(graph, counts, device := first.device)
    _fit(rows, graph)
    if _needs_definition(graph, rows, reduce):
        return _by_definition(message, graph, rows, shared, reduce)
    if torch.compiler.is_dynamo_compiling():
        from fastgat.program.recorded import inlined

        return inlined(message, graph, rows, shared, reduce)
    if is_recorded() or torch.compiler.is_exporting():
        from fastgat.program.recorded import recorded

        found, given = recorded(message, rows, shared, reduce)
    else:
        key = code, reduce, device, *[(name, t.shape[1:], t.dtype) for name, t in rows.items()]
        try:
            found, given = _capture().traced(key, message, rows, shared, reduce)
        except NotImplementedError:
            # A tool such as FlopCounterMode hooks every module, and must see the message's modules run.
            if not global_hooks():
                raise
            return _by_definition(message, graph, rows, shared, reduce)
    if not found.draws and selection.select("cpu" if first.is_cpu else device.type) == "reference":
        return _by_definition(message, graph, rows, shared, reduce)
    return found(graph, rows.values(), given)


def _needs_definition(graph: Graph, rows: dict[str, Tensor], reduce: Any) -> bool:
    """Whether the message must run as it was written, on tensors with a row for each edge."""
    for tensor in rows.values():
        if tensor.is_meta or (not tensor.numel() and 0 in tensor.shape[1:]):
            return True
    if not is_traced(*rows.values()):
        return is_transformed()
    if torch.compiler.is_dynamo_compiling():
        is_unfit = is_exporting() or is_transformed()
    else:
        is_subclass = (
            any(type(t) not in (Tensor, torch.nn.Parameter) for t in rows.values()) and not is_recorded()
        )
        is_onnx = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
        is_unfit = (
            is_onnx or is_transformed() or torch.jit.is_tracing() or (is_subclass and not is_exporting())
        )
    # A tensor with a row for each edge of a mask would have a size that a tracer cannot know.
    has_rows = None in (reduce if isinstance(reduce, tuple) else [reduce]) or any(
        n.endswith("_ij") for n in rows
    )
    return is_unfit or (graph.is_dense and has_rows and graph._structure.tensors()[0].shape[-1] > 0)


_uncompiled = never_compiled(_propagate)


@functools.cache
def _capture() -> Any:
    """Imported late, since it imports torch's compiler."""
    from fastgat.program import capture

    return capture


def _by_definition(
    message: Any, graph: Graph, rows: dict[str, Tensor], shared: dict[str, Any], reduce: Any
) -> Any:
    src, dst = ends_of(graph._structure)
    return reference.propagate(message, src, dst, graph.num_dst, rows, shared, reduce)


_known: dict[Any, tuple[Parameter, ...]] = {}


def _parameters_of(message: Any) -> tuple[Any, tuple[Parameter, ...]]:
    """Something that all closures of one function share, and its parameters."""
    if not callable(message):
        raise TypeError(f"message must be a function, got {describe(message)}")
    function = message.forward if isinstance(message, torch.nn.Module) else message
    if torch.compiler.is_dynamo_compiling():
        if not isinstance(function, FunctionType):
            return None, _read_parameters(function)
        # Dynamo cannot follow `inspect` on a function that is defined in the compiled code.
        code = function.__code__
        return None, tuple(
            _parameter(name, True) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        )
    if not isinstance(function, (FunctionType, MethodType)) or hasattr(function, "__wrapped__"):
        return type(function), _read_parameters(function)
    if (key := (function.__code__, type(function))) not in _known:
        _known[key] = _read_parameters(function)
    return key, _known[key]


def _read_parameters(function: Any) -> tuple[Parameter, ...]:
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"message must take each argument by its name, and cannot have {parameter}")
        found.append(_parameter(name, parameter.default is not parameter.empty))
    return tuple(found)


def _parameter(name: str, has_default: bool) -> Parameter:
    stem, _, end = name.rpartition("_")
    return (
        (name, stem, end, has_default) if stem and end in ("i", "j", "ij") else (name, name, "", has_default)
    )


def _bound(
    parameters: tuple[Parameter, ...], tensors: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, int]]:
    """The message's arguments that have rows, its other ones, and the numbers of nodes that they tell."""
    counts: dict[str, int] = {}
    rows, shared, unused = {}, {}, set(tensors)
    for name, stem, end, has_default in parameters:
        if stem not in tensors:
            if has_default:
                continue
            raise TypeError(f"message has the parameter {name}, so propagate needs the keyword {stem}")
        unused.discard(stem)
        value = tensors[stem]
        if end in ("i", "j") and isinstance(value, (tuple, list)):
            if len(value) != 2:
                raise ValueError(
                    f"{stem} must be a tensor or a pair (sources, targets), got {len(value)} items"
                )
            for side, own in zip("ji", value, strict=True):
                if isinstance(own, Tensor) and own.dim():
                    counts.setdefault(side, own.shape[0])
            value = value[end == "i"]
        if not end or value is None:
            shared[name] = value
            continue
        if (
            not isinstance(value, Tensor)
            or value.layout != torch.strided
            or value.is_nested
            or not value.dim()
        ):
            raise TypeError(
                f"{stem} must be a dense tensor [{'E' if end == 'ij' else 'N'}, ...], got {describe(value)}"
            )
        if value.dtype not in DTYPES and (value.is_floating_point() or value.is_complex()):
            raise TypeError(
                f"{stem} must be float32, float64, float16, bfloat16, integer or bool, got {value.dtype}"
            )
        rows[name] = value
        counts.setdefault(end, value.shape[0])
    if unused:
        stem = min(unused)
        raise TypeError(
            f"propagate got {stem}, but message has no parameter {stem}, {stem}_i, {stem}_j or {stem}_ij"
        )
    if not rows:
        raise TypeError("message needs a tensor for a parameter that ends in _i, _j or _ij")
    return rows, shared, counts


def _graph_of(graph: Any, counts: dict[str, int], device: torch.device) -> Graph:
    if not isinstance(graph, Graph):
        is_list = isinstance(graph, Tensor) and graph.layout == torch.strided and graph.dim() < 3
        is_list = is_list and not (graph.is_floating_point() or graph.dtype == torch.bool)
        if not is_list and len(getattr(graph, "shape", ())) >= 2:
            counts = {"i": graph.shape[-2], "j": graph.shape[-1], **counts}
        if "i" not in counts and "j" not in counts:
            raise ValueError(
                "graph must be a Graph or an adjacency, since no tensor tells the number of nodes"
            )
        sizes = counts["j" if "j" in counts else "i"], counts["i" if "i" in counts else "j"]
        graph = as_graph(graph, *sizes) or mask_graph(Mask.all_pairs(*sizes, device))
    if graph.is_dense and graph.batch_shape:
        raise ValueError(
            f"graph must be one mask [N_dst, N_src], got one for each of {list(graph.batch_shape)} samples"
        )
    return graph


def _fit(rows: dict[str, Tensor], graph: Graph) -> None:
    """Checks the tensors against the graph, and gives each its one axis of rows."""
    device = graph.device
    for name, tensor in rows.items():
        stem, _, end = name.rpartition("_")
        if tensor.device != device:
            raise ValueError(f"{stem} is on {tensor.device}, but the graph is on {graph.device}")
        if end == "j" and isinstance(graph, Shard):
            tensor = rows[name] = graph.fetch(tensor, -tensor.dim(), name=stem)
        count = graph.num_dst if end == "i" else graph.num_src if end == "j" else edge_count(graph._structure)
        # Pairs come first, so that a tensor keeps its meaning when a mask happens to have N_dst edges.
        is_by_pair = end == "ij" and graph.is_dense and tensor.shape[:2] == (graph.num_dst, graph.num_src)
        if tensor.shape[0] == count and not (is_by_pair and graph.num_src > 1):
            continue
        if is_by_pair:
            pairs = tensor.flatten(0, 1)
            if count != pairs.shape[0]:
                src, dst = graph.edge_index
                pairs = pairs.index_select(0, dst * graph.num_src + src)
            rows[name] = pairs
            continue
        what = {"i": "targets", "j": "sources", "ij": "edges"}[end]
        raise ValueError(
            f"{stem} must have a row for each of the graph's {count} {what}, got {describe(tensor)}"
        )
