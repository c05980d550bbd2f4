"""One call of a watched module: its rewritten graph where that gains, and otherwise its own code.

Activation checkpointing repeats a call and must get the same operations, so one call always takes one path.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastgat._torch import (
    graph_task_id,
    is_recorded,
    is_transformed,
    never_compiled,
    pop_function_mode,
    should_break_graph,
    top_function_mode,
)
from fastgat.ops.routing import MIN_DROPPED, Routing
from fastgat.ops.tally import TALLY, TOO_SMALL, Run, Tally

WATCH, WRAPPED = "_fastgat_watch", "_fastgat_wrapped"
# With fewer elements in its arguments, testing the guards of a call that has nothing to fuse would be felt.
_GUARDED = 2048
# A module is captured at most this often. Its floats become inputs from this capture of one kind of call on.
_MAX_CAPTURES, _FREE_FLOATS = 24, 3
_CHANGES = "its Python state, such as a list that it appends to, differs in every call"
# A list that is longer holds data, and objects are opened this deep, in search of tensors.
_MAX_ITEMS, _MAX_DEPTH = 64, 4

Outcomes = list[tuple[Tally, str | None]]


@dataclass(eq=False)
class Watch:
    """What is done with a module's calls. A copy or a pickle keeps the three settings, and learns anew."""

    captures: bool
    routes: bool  # whether its own code has dropout or ELU
    normalises: bool  # whether its own code has a softmax, which a changed attribute could switch on
    recent: list[Any] = field(default_factory=list)  # the captures that have fitted
    # For each kind of call, up to which size it runs as written, and why that is not fused. None: no attention.
    skipped: dict[Hashable, tuple[float, str | None]] = field(default_factory=dict)
    least_fused: dict[Hashable, float] = field(default_factory=dict)
    made: "Counter[Hashable]" = field(default_factory=Counter)  # captures, by their kind of call
    outdated: int = 0  # captures in a row that did not fit their own call afterwards

    def __reduce__(self) -> Any:
        return Watch, (self.captures, self.routes, self.normalises)


def call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    state = module.__dict__
    forward = _wrapped if WRAPPED in state else type(module).forward
    if torch.compiler.is_compiling():
        # Fusing tests values, so under the user's own compiler a layer runs between two graphs.
        if should_break_graph() and WATCH in state and state[TALLY].is_layer and state[WATCH].normalises:
            return _between_graphs(module, args, kwargs)
        return forward(module, *args, **kwargs)
    if (watch := state.get(WATCH)) is None or is_recorded():
        return forward(module, *args, **kwargs)
    if type(top_function_mode()) is Routing:  # a parent's, which would only slow this module's operations
        with pop_function_mode():
            return call(module, args, kwargs)
    kinds: list[Any] = [module.training, *kwargs]
    size = _measure((*args, *kwargs.values()) if kwargs else args, kinds, _MAX_DEPTH)
    if watch.captures:
        most, reason = watch.skipped.get(kind := tuple(kinds), (-1, None))
        if size > most:
            reason = _capturing(
                watch, kind, size, {"module": module, "forward": forward, "args": args, "kwargs": kwargs}
            )
            if type(reason) is list:
                return reason[0]
        if reason is None:
            state[TALLY].idle_calls += 1
        else:
            state[TALLY].count(reason)
    # A mode would turn off the fast paths that torch's layers have for inference.
    if watch.routes and module.training and size >= MIN_DROPPED:
        with Routing():
            return forward(module, *args, **kwargs)
    return forward(module, *args, **kwargs)


_between_graphs = never_compiled(call)


def _wrapped(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, WRAPPED)(*args, **kwargs)


def _measure(things: Any, kinds: list[Any], depth: int) -> int:
    """The elements in their tensors. To `kinds` it adds what may decide whether a call has attention."""
    size = 0
    for thing in things:
        if isinstance(thing, Tensor):
            size += thing.numel()
            kinds.append(thing.dim() + 2)
        elif thing is None or type(thing) is bool:
            kinds.append(thing)
        elif depth and not isinstance(thing, (int, float, str, nn.Module, type)):
            inside = thing if isinstance(thing, (tuple, list, dict)) else getattr(thing, "__dict__", ())
            if len(inside) <= _MAX_ITEMS:
                size += _measure(inside.values() if isinstance(inside, dict) else inside, kinds, depth - 1)
    return size


@never_compiled
def _capturing(watch: Watch, kind: Hashable, size: int, given: dict[str, Any]) -> list[Any] | str | None:
    """The result, in a list, if the rewritten graph ran. Otherwise why not, or None if it has no attention."""
    module, tally = given["module"], vars(given["module"])[TALLY]
    if is_transformed():
        return "it ran as written, under torch.func or forward mode" if tally.is_layer else None
    from fastgat.swap import capture, rewrite

    captured = next((own for own in watch.recent if own.fits(given)), None)
    if is_new := captured is None:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return TOO_SMALL if tally.is_layer else None
        try:
            captured = capture.shared(given) or _new_capture(watch, kind, given, capture)
        except capture.Uncapturable as failure:
            watch.skipped[kind] = math.inf, failure.args[0] if tally.is_layer else None
            return watch.skipped[kind][1]
        watch.recent = [captured, *watch.recent[: _MAX_CAPTURES - 1]]
    else:
        watch.outdated = 0
    assert captured is not None

    def owner(paths: tuple[str, ...], has: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        """The state of the innermost of these submodules that `has` accepts."""
        states = (getattr(captured.submodule(path, given), "__dict__", {}) for path in reversed(paths))
        return next(filter(has, states), None)

    def fuses_by_itself(state: dict[str, Any]) -> bool:
        return state[WATCH].captures if WATCH in state else TALLY in state

    own = [f for f in captured.findings if not owner(f.within if f.part else f.modules, fuses_by_itself)]
    reason = next((finding.reason for finding in own if finding.reason), None)
    if any(finding.part for finding in own):
        run = Run()
        try:
            out = run.call(captured.run, module, given["forward"], given["args"], given["kwargs"])
        except rewrite.TooSmall:
            reason = TOO_SMALL
        except Exception as error:
            # The graph has had no effect, so the author's code can run, and fail where it would have.
            if captured.edits_inputs or rewrite.is_final(error):
                raise
            return TOO_SMALL
        else:
            watch.least_fused[kind] = min(watch.least_fused.get(kind, math.inf), size)
            states = [
                owner(finding.modules, fuses_by_itself) or vars(module) for finding in captured.findings
            ]
            reasons = [run.reasons.get(finding.part) or finding.reason for finding in captured.findings]
            run.finish([(state[TALLY], why) for state, why in zip(states, reasons, strict=True)])
            watch.outdated += is_new and not captured.fits(given)
            return [out]
    else:
        watch.outdated += is_new and watch.made[_mode(kind, given)] > _FREE_FLOATS
    is_lasting = reason is TOO_SMALL or size < _GUARDED or not watch.normalises
    if is_lasting and size < watch.least_fused.get(kind, math.inf):
        watch.skipped[kind] = size if reason is TOO_SMALL or watch.normalises else math.inf, reason
    return reason


def _mode(kind: Hashable, given: dict[str, Any]) -> Hashable:
    tensors = [arg for arg in given["args"] if isinstance(arg, Tensor)]
    return kind, torch.is_grad_enabled(), *[(t.requires_grad, t.dtype, 1 in t.shape) for t in tensors]


def _new_capture(watch: Watch, kind: Hashable, given: dict[str, Any], capture: Any) -> Any:
    # During backward, a checkpoint is repeating a call that was fused.
    if graph_task_id() < 0 and (watch.outdated > 1 or watch.made.total() >= _MAX_CAPTURES):
        raise capture.Uncapturable(_CHANGES)
    watch.made[mode := _mode(kind, given)] += 1
    return capture.capture(given, watch.made[mode] >= _FREE_FLOATS)
