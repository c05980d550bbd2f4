"""One call of a watched module: its rewritten graph where that gains, and otherwise its own code.

A watched module is one that `accelerate` gave our `forward`. Its calls are sorted into kinds, by the mode and
by the arguments that are None or bool, and a call's size is the number of elements in its arguments.
Activation checkpointing repeats a call and must get the same operations, so equal calls take the same path.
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
    has_no_mode,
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

# The module's attributes for its `Watch`, and for a `forward` that the user had set on the instance before.
WATCH, WRAPPED = "_fastgat_watch", "_fastgat_wrapped"
# A call that had nothing to fuse may have something once an attribute changes. From this size on, Dynamo's
# guards are tested for that on every call. A smaller call would feel their cost.
_LEAST_RECHECKED = 2048
_MAX_CAPTURES = 24  # of one module
# From this capture of one kind of call on, Python floats are inputs and not constants, since they change.
_CAPTURES_TO_FREE_FLOATS = 3
_CHANGES = "its Python state, such as a list that it appends to, differs in every call"
# Arguments are searched for tensors in containers of at most this many items, and this deep.
_MAX_ITEMS, _MAX_DEPTH = 64, 4
# In place of a reason, for a call that the report leaves out: it is about to raise, is traced by FX, or gives
# lazy parameters their sizes.
UNCOUNTED = "uncounted"
_UNKNOWN = -1, None
# Part of a call's kind, so that what is too small on the CPU is judged anew on a GPU.
_OFF_THE_CPU = "off the CPU"


@dataclass(eq=False)
class Watch:
    """What is done with a module's calls. A copy or a pickle keeps the three settings, and learns anew."""

    captures: bool  # whether its own code may have attention
    routes: bool  # whether its own code has dropout or ELU
    normalises: bool  # whether its own code has a softmax, which a changed attribute could switch on
    recent: list[Any] = field(default_factory=list)  # the captures that its calls have used, newest first
    # For each kind of call, up to which size it runs as written, and why. No reason means no attention.
    skipped: dict[Hashable, tuple[float, str | None]] = field(default_factory=dict)
    least_fused: dict[Hashable, float] = field(default_factory=dict)  # the smallest fused size of each kind
    made: "Counter[Hashable]" = field(default_factory=Counter)  # the captures of each kind of call
    outdated: int = 0  # captures in a row whose own call changed the state that their guards test

    def __reduce__(self) -> Any:
        return Watch, (self.captures, self.routes, self.normalises)


def call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state = module.__dict__
    forward = _wrapped if WRAPPED in state else type(module).forward
    if is_dynamo_compiling():
        args, kwargs = _with_edges(module, args, kwargs)
        # A fused call branches on values, so under the user's `torch.compile` it runs between two graphs.
        if should_break_graph() and WATCH in state and state[TALLY].is_layer and state[WATCH].normalises:
            return _between_graphs(module, args, kwargs)
        return forward(module, *args, **kwargs)
    if (watch := state.get(WATCH)) is None:
        return forward(module, *args, **kwargs)
    # A module that is watched only for its dropout and ELU gains nothing in eval mode, or off the CPU.
    if not watch.captures and not (
        module.training and (not args or type(args[0]) is not Tensor or args[0].is_cpu)
    ):
        return forward(module, *args, **kwargs)
    if not has_no_mode():
        if is_recorded():
            args, kwargs = _with_edges(module, args, kwargs)
            return forward(module, *args, **kwargs)
        if type(top_function_mode()) is Routing:  # a parent's mode, which would only slow this module down
            with pop_function_mode():
                return call(module, args, kwargs)
    # Training is one kind with gradients and without, since a reentrant checkpoint runs it both ways.
    kinds, size = [module.training, module.training or is_grad_enabled(), len(args), *kwargs], 0
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if type(arg) is Tensor:  # as in `_measure`, whose call a small layer would feel
            size += arg.numel()
            if not arg.is_cpu:
                kinds.append(_OFF_THE_CPU)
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
    # Only in training, since any mode turns off the fast paths that torch's layers have for inference.
    least = MIN_DROPPED if type(module) is nn.Dropout else MIN_ELEMENTS
    if size >= least and watch.routes and module.training and _is_on_cpu(module, kinds):
        with Routing():
            return forward(module, *args, **kwargs)
    return forward(module, *args, **kwargs)


_between_graphs = never_compiled(call)


def _is_on_cpu(module: nn.Module, kinds: list[Any]) -> bool:
    """A model on a GPU may take its inputs from the CPU, so a parameter is asked too."""
    return _OFF_THE_CPU not in kinds and getattr(next(module.parameters(), None), "is_cpu", True)


def _with_edges(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    has_graph = any(isinstance(arg, Graph) for arg in (*args, kwargs.get("edge_index")))
    return with_listed_edges(module, args, kwargs) if has_graph else (args, kwargs)


def _wrapped(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, WRAPPED)(*args, **kwargs)


def _measure(things: Any, kinds: list[Any], depth: int) -> int:
    """The elements of the tensors in `things`. Adds to `kinds` what may decide whether a call is fused."""
    size = 0
    for thing in things:
        if type(thing) is Tensor or isinstance(thing, Tensor):
            size += thing.numel()
            if not thing.is_cpu:
                kinds.append(_OFF_THE_CPU)
        elif thing is None or type(thing) is bool:
            kinds.append(thing)
        elif depth and not isinstance(thing, (int, float, str, nn.Module, type)):
            inside = thing if isinstance(thing, (tuple, list, dict)) else getattr(thing, "__dict__", ())
            if len(inside) <= _MAX_ITEMS:
                size += _measure(inside.values() if isinstance(inside, dict) else inside, kinds, depth - 1)
    return size


def _capturing(watch: Watch, kind: Hashable, size: int, given: dict[str, Any]) -> list[Any] | str | None:
    """Runs the capture that fits this call, and notes for which sizes that is worth trying again.

    Returns the result in a list. Or, if the module's own code is to run: why, or None if it has no attention.
    """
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
        if outcome is TOO_SMALL or (watch.normalises and size < _LEAST_RECHECKED):
            watch.skipped[kind] = size, outcome
        elif not watch.normalises:
            watch.skipped[kind] = math.inf, outcome
    return outcome


_uncompiled = never_compiled(_capturing)


def _another_capture(watch: Watch, kind: Hashable, given: dict[str, Any]) -> Any:
    """A capture that fits this call, from another module of the class or made now. Or why there is none."""
    from fastgat.swap import capture

    if (found := capture.shared(given)) is not None:
        return found
    tensors = [arg for arg in given["args"] if isinstance(arg, Tensor) and not arg.is_nested]
    mode = kind, is_grad_enabled(), *[(t.requires_grad, t.dtype, 1 in t.shape) for t in tensors]
    never_fits_twice = watch.made[mode] > _CAPTURES_TO_FREE_FLOATS and not watch.least_fused
    # During backward, a checkpoint is repeating a call that was fused.
    if graph_task_id() < 0 and (
        never_fits_twice or watch.outdated > 1 or watch.made.total() >= _MAX_CAPTURES
    ):
        return _CHANGES
    watch.made[mode] += 1
    try:
        return capture.capture(given, watch.made[mode] >= _CAPTURES_TO_FREE_FLOATS)
    except capture.Uncapturable as failure:
        return failure.args[0]
