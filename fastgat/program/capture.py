"""Tracing a message once, and finding that trace again. Dynamo's guards tell whether it still holds."""

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx

from fastgat import _dynamo
from fastgat.program.ir import Unfusable
from fastgat.program.message import Message, marked

# So many kinds of call are remembered, and for each so many traces, the newest first.
_MAX_KINDS, _MAX_TRACES = 512, 16
_kinds: dict[Any, "_Kind"] = {}
_lock = threading.RLock()


class _Reached(Exception):
    """Leaves the captured code with the graph's inputs, in place of running the graph."""


def _leave(*inputs: Any) -> None:
    raise _Reached(*inputs)


class _Kind:
    """Calls of one function with rows of the same shapes. Dynamo sees stand-ins for the rows."""

    def __init__(self, rows: dict[str, Tensor]) -> None:
        self.traces: list[_Trace] = []
        with torch.inference_mode(False):
            self.rows = {
                n: t.new_zeros((1, *t.shape[1:]), requires_grad=t.is_floating_point())
                for n, t in rows.items()
            }
            self.index = next(iter(rows.values())).new_zeros(EDGES, dtype=torch.int64)
        for row in self.rows.values():
            torch._dynamo.mark_static(row)


# The number of edges in a trace. It is an unlikely number of channels, so code that confuses the two fails.
EDGES = 1009


def traced(
    key: Any,
    message: Callable[..., Any],
    rows: dict[str, Tensor],
    shared: dict[str, Any],
    reduce: Any,
) -> tuple[Message, Sequence[Any]]:
    """The message's trace, and that graph's inputs in this call: shared tensors, and those that it holds."""
    if (kind := _kinds.get(key)) is None:
        with _lock:
            kind = _kinds[key] = _Kind(rows)
            if len(_kinds) > _MAX_KINDS:
                del _kinds[next(iter(_kinds))]
    call = {"module": message, "forward": marked, "args": (kind.index, kind.rows, shared), "kwargs": {}}
    if isinstance(message, MethodType):  # torch 2.7 keeps no guards on what it reaches through a bound method
        call.update(module=message.__func__, forward=_marked_method, kwargs={"owner": message.__self__})
    for trace in kind.traces:
        if trace.capture.fits(call):
            break
    else:
        trace = _new_trace(kind, call, list(rows), reduce)
    return trace.message, trace.inputs(call) if trace.names is None else [*map(shared.get, trace.names)]


def _marked_method(function: Callable[..., Any], *args: Any, owner: Any) -> Any:
    return marked(lambda **given: function(owner, **given), *args)


class _Trace:
    def __init__(self, capture: _dynamo.Capture, message: Message, call: dict[str, Any]) -> None:
        self.capture, self.message = capture, message
        # If the message reads no tensor but its arguments, a call finds the graph's inputs by these names,
        # and need not run the captured code.
        known = {id(value): name for name, value in call["args"][2].items() if isinstance(value, Tensor)}
        names = [known.get(id(value), "") for value in self.inputs(call)]
        self.names = names if all(names[k] for k in message.reads) else None

    def inputs(self, call: dict[str, Any]) -> Sequence[Any]:
        try:
            self.capture.run(**call)
        except _Reached as reached:
            return reached.args
        raise AssertionError("the captured code has not reached its graph")


def _new_trace(kind: _Kind, call: dict[str, Any], names: Sequence[str], reduce: Any) -> _Trace:
    with _lock:
        found = None
        # A message that keeps changing may hold a float that is annealed, so its floats become inputs.
        if len(kind.traces) >= 3:
            with contextlib.suppress(NotImplementedError):  # a rate of dropout, for one, must be a constant
                found = _captured(call, names, reduce, True)
        found = found or _captured(call, names, reduce, False)
        kind.traces = [found, *kind.traces][:_MAX_TRACES]
        return found


def _captured(call: dict[str, Any], names: Sequence[str], reduce: Any, free_floats: bool) -> _Trace:
    graphs: list[fx.Graph] = []

    def backend(module: fx.GraphModule) -> Callable[..., Any]:
        fix_sizes(module.graph)
        graphs.append(graph := fx.Graph())
        graph.output(graph.graph_copy(module.graph, {}))
        return _leave

    try:
        capture = _dynamo.Capture(backend, call, free_floats, ())
    except Exception as error:
        what, line = _dynamo.failure_of(error)
        # An operation itself failed, as on a wrong shape, so the user needs its own message.
        if own := re.search(r"(?s)with fake tensors: .*? got \w+\((.*?)\)\n", str(error)):
            raise RuntimeError(f"the message fails{_at(line)}: {own[1]}") from None
        raise NotImplementedError(f"propagate cannot trace the message{_at(line)}: {what}") from error
    # A checkpoint around the call would count the fake tensors that are saved for backward, and a dispatch
    # mode the operations on them.
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t), _dynamo.without_dispatch_modes():
        return _Trace(capture, message_of(graphs[0], names, reduce), call)


def message_of(graph: fx.Graph, names: Sequence[str], reduce: Any) -> Message:
    try:
        return Message(graph, [name.rpartition("_")[2] for name in names], reduce)
    except Unfusable as error:
        line = _dynamo.line_of(error.source.node) if error.source else ""
        raise NotImplementedError(f"propagate cannot fuse the message{_at(line)}: {error.reason}") from None


def _at(line: str) -> str:
    return f", at {line}" if line else ""


def fix_sizes(graph: fx.Graph) -> None:
    """Makes a guard of every size but the number of edges."""
    index = next(node for node in graph.nodes if node.target is torch.ops.aten.index_select.default).args[2]
    count = _dynamo.expression(_dynamo.example_of(index).shape[0])
    for node in graph.find_nodes(op="placeholder"):
        example = _dynamo.example_of(node)
        for size in example.shape if isinstance(example, Tensor) else [example]:
            if isinstance(size, torch.SymInt) and _dynamo.expression(size) != count:
                int(size)
