"""One call of a watched module: its rewritten graph where that gains, and otherwise its own code.

Activation checkpointing repeats a call and must get the same operations, so one call always takes one path.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from fastgat._torch import (
    graph_task_id,
    is_plain_call,
    is_recorded,
    is_transformed,
    may_compile_frames,
    never_compiled,
    pop_function_mode,
    should_break_graph,
    top_function_mode,
)
from fastgat.graph import Graph
from fastgat.ops.routing import MIN_DROPPED, MIN_ELEMENTS, Routing
from fastgat.ops.tally import TALLY, TOO_SMALL
from fastgat.swap.blocks import with_listed_edges

WATCH, WRAPPED = "_fastgat_watch", "_fastgat_wrapped"
# With fewer elements in its arguments, testing the guards of a call that has nothing to fuse would be felt.
_GUARDED = 2048
# A module is captured at most this often. Its floats become inputs from this capture of one kind of call on.
_MAX_CAPTURES, _FREE_FLOATS = 24, 3
_CHANGES = "its Python state, such as a list that it appends to, differs in every call"
# A list that is longer holds data, and objects are opened this deep, in search of tensors.
_MAX_ITEMS, _MAX_DEPTH = 64, 4
# In place of a reason, for a call that is about to raise, is traced, or gives lazy parameters their sizes.
UNCOUNTED = "uncounted"
_UNKNOWN = -1, None


@dataclass(eq=False)
class Watch:
    """What is done with a module's calls. A copy or a pickle keeps the three settings, and learns anew."""

    captures: bool
    routes: bool  # whether its own code has dropout or ELU
    normalises: bool  # whether its own code has a softmax, which a changed attribute could switch on
    recent: list[Any] = field(default_factory=list)  # the captures that have fitted
    # For each kind of call, up to which size it runs as written, and why. None: it has no attention.
    skipped: dict[Hashable, tuple[float, str | None]] = field(default_factory=dict)
    least_fused: dict[Hashable, float] = field(default_factory=dict)
    made: "Counter[Hashable]" = field(default_factory=Counter)  # captures, by their kind of call
    outdated: int = 0  # captures in a row that did not fit their own call afterwards

    def __reduce__(self) -> Any:
        return Watch, (self.captures, self.routes, self.normalises)


def call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state = module.__dict__
    forward = _wrapped if WRAPPED in state else type(module).forward
    if is_dynamo_compiling():
        args, kwargs = _with_edges(module, args, kwargs)
        # Fusing tests values, so under the user's own compiler a layer runs between two graphs.
        if should_break_graph() and WATCH in state and state[TALLY].is_layer and state[WATCH].normalises:
            return _between_graphs(module, args, kwargs)
        return forward(module, *args, **kwargs)
    if (watch := state.get(WATCH)) is None or not (watch.captures or module.training):
        return forward(module, *args, **kwargs)
    if not is_plain_call():
        if is_recorded():
            args, kwargs = _with_edges(module, args, kwargs)
            return forward(module, *args, **kwargs)
        if type(top_function_mode()) is Routing:  # a parent's, which would only slow this module down
            with pop_function_mode():
                return call(module, args, kwargs)
    # Training is one kind with gradients and without, since a reentrant checkpoint runs it both ways.
    kinds, size = [module.training, module.training or is_grad_enabled(), len(args), *kwargs], 0
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if type(arg) is Tensor:  # the usual case is spared a call, which a small layer would feel
            size += arg.numel()
        elif type(arg) is float or type(arg) is int:
            continue
        elif isinstance(arg, Graph) and (listed := _with_edges(module, args, kwargs))[1] is not kwargs:
            return call(module, *listed)
        else:
            size += _measure((arg,), kinds, _MAX_DEPTH)
    if watch.captures:
        most, reason = watch.skipped.get(kind := tuple(kinds), _UNKNOWN)
        if size > most:
            given = {"module": module, "forward": forward, "args": args, "kwargs": kwargs}
            reason = (_uncompiled if may_compile_frames() else _capturing)(watch, kind, size, given)
            if type(reason) is list:
                return reason[0]
        if reason is None:
            state[TALLY].idle_calls += 1
        elif reason is not UNCOUNTED:
            state[TALLY].count(reason)
    # A mode would turn off the fast paths that torch's layers have for inference.
    least = MIN_DROPPED if type(module) is nn.Dropout else MIN_ELEMENTS
    if size >= least and watch.routes and module.training:
        with Routing():
            return forward(module, *args, **kwargs)
    return forward(module, *args, **kwargs)


_between_graphs = never_compiled(call)


def _with_edges(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    has_graph = any(isinstance(arg, Graph) for arg in (*args, kwargs.get("edge_index")))
    return with_listed_edges(module, args, kwargs) if has_graph else (args, kwargs)


def _wrapped(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, WRAPPED)(*args, **kwargs)


def _measure(things: Any, kinds: list[Any], depth: int) -> int:
    """The elements in their tensors. To `kinds` it adds what may decide whether a call has attention."""
    size = 0
    for thing in things:
        if type(thing) is Tensor or isinstance(thing, Tensor):
            size += thing.numel()
        elif thing is None or type(thing) is bool:
            kinds.append(thing)
        elif depth and not isinstance(thing, (int, float, str, nn.Module, type)):
            inside = thing if isinstance(thing, (tuple, list, dict)) else getattr(thing, "__dict__", ())
            if len(inside) <= _MAX_ITEMS:
                size += _measure(inside.values() if isinstance(inside, dict) else inside, kinds, depth - 1)
    return size


def _capturing(watch: Watch, kind: Hashable, size: int, given: dict[str, Any]) -> list[Any] | str | None:
    """As `Captured.attempt`, with the capture that fits this call."""
    is_layer = given["module"].__dict__[TALLY].is_layer
    if is_transformed():
        return "it ran as written, under torch.func or forward mode" if is_layer else None
    for captured in watch.recent:
        if captured.fits(given):
            outcome, watch.outdated = captured.attempt(given), 0
            break
    else:
        is_symbolic = any(isinstance(arg, Proxy) for arg in (*given["args"], *given["kwargs"].values()))
        if is_symbolic or any(map(nn.parameter.is_lazy, given["module"].parameters())):
            return UNCOUNTED
        if isinstance(captured := _another_capture(watch, kind, given), str):
            watch.skipped[kind] = math.inf, captured if is_layer else None
            return watch.skipped[kind][1]
        watch.recent = [captured, *watch.recent[: _MAX_CAPTURES - 1]]
        outcome = captured.attempt(given)
        watch.outdated += type(outcome) is list and not captured.fits(given)
    if type(outcome) is list:
        if size < watch.least_fused.get(kind, math.inf):
            watch.least_fused[kind] = size
    elif outcome is not UNCOUNTED and size < watch.least_fused.get(kind, math.inf):
        if outcome is TOO_SMALL or (watch.normalises and size < _GUARDED):
            watch.skipped[kind] = size, outcome
        elif not watch.normalises:
            watch.skipped[kind] = math.inf, outcome
    return outcome


_uncompiled = never_compiled(_capturing)


def _another_capture(watch: Watch, kind: Hashable, given: dict[str, Any]) -> Any:
    """One that fits, or why there is none."""
    from fastgat.swap import capture

    if (found := capture.shared(given)) is not None:
        return found
    tensors = [arg for arg in given["args"] if isinstance(arg, Tensor) and not arg.is_nested]
    mode = kind, is_grad_enabled(), *[(t.requires_grad, t.dtype, 1 in t.shape) for t in tensors]
    is_hopeless = watch.made[mode] > _FREE_FLOATS and not watch.least_fused
    # During backward, a checkpoint is repeating a call that was fused.
    if graph_task_id() < 0 and (is_hopeless or watch.outdated > 1 or watch.made.total() >= _MAX_CAPTURES):
        return _CHANGES
    watch.made[mode] += 1
    try:
        return capture.capture(given, watch.made[mode] >= _FREE_FLOATS)
    except capture.Uncapturable as failure:
        return failure.args[0]
