"""One call of an accelerated layer: under the mode, or untouched where that could not gain."""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastgat._torch import is_recorded, may_break_graph, never_compiled
from fastgat.compat.routing import Routing, without_routing
from fastgat.compat.tally import TALLY, TOO_SMALL, Tally
from fastgat.swap.deferral.mode import Deferral
from fastgat.swap.deferral.nans import softmax_without_nan
from fastgat.swap.deferral.starts import Limits
from fastgat.swap.deferral.tensor import Deferred, replaced, value_of
from fastgat.swap.deferral.visit import Visit

LIMITS = Limits()
_ANY_SIZE = Limits(0, 1, 1)
_MAX_SIGNATURES = 64
_PLAIN = (int, float, str, torch.dtype, torch.device)
_SOFTMAXES = (torch.softmax, Tensor.softmax, nn.functional.softmax)


class _Thread(threading.local):
    mode: Deferral | None = None


_thread = _Thread()


class _Idle(NamedTuple):
    """What was seen in a call in which the mode had nothing to do."""

    has_attention: bool
    may_give_nan: bool


def call(layer: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tally = layer.__dict__.get(TALLY)
    if tally is not None and torch.compiler.is_compiling():
        return _compiled(tally, layer, forward, args, kwargs)
    if tally is None or is_recorded():
        return forward(layer, *args, **kwargs)
    if not tally.only_routes:
        return _eager(tally, layer, forward, args, kwargs)
    if not layer.training:  # a mode would turn off the fast paths that torch's layers have for inference
        return forward(layer, *args, **kwargs)
    return without_routing(_routed, layer, forward, args, kwargs)


def _routed(layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with Routing():
        return forward(layer, *args, **kwargs)


def _eager(tally: Tally, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    sizes: list[int] = []
    kinds = [layer.training, *kwargs]
    is_measured = _measure((*args, *kwargs.values()) if kwargs else args, kinds, sizes)
    signature = (tuple(kinds), tuple(sizes))
    idle = (tally.idle.get(signature) or _covering(tally, signature)) if _thread.mode is None else None
    if idle is not None:
        if idle.has_attention:
            tally.count_unfused(TOO_SMALL, is_smallness=True)
        if not idle.may_give_nan:
            return forward(layer, *args, **kwargs)
    # After a graph break, Dynamo would compile each function of the mode.
    run = _watched if idle is not None or "torch._dynamo" not in sys.modules else _watched_eagerly
    return run(tally, idle, signature, is_measured, lambda: forward(layer, *args, **kwargs))


def _measure(things: Any, kinds: list[Any], sizes: list[int]) -> bool:
    """Adds what decides whether a call has attention, and how large. False if an object hides its size."""
    is_measured = True
    for thing in things:
        if isinstance(thing, Tensor) and not thing.is_nested:
            sizes += (shape := thing.shape)
            kinds.append(len(shape) + 2)
        elif thing is None or type(thing) is bool or type(thing) is str:
            kinds.append(thing)
        elif isinstance(thing, (tuple, list, dict)):
            is_measured &= _measure(thing.values() if isinstance(thing, dict) else thing, kinds, sizes)
        else:
            is_measured &= isinstance(thing, _PLAIN)
    return is_measured


def _covering(tally: Tally, signature: Any) -> _Idle | None:
    """What is known of a call of this kind that was at least as large along every axis."""
    kinds, sizes = signature
    for (other_kinds, other_sizes), idle in reversed(tuple(tally.idle.items())):
        if other_kinds == kinds and all(map(int.__le__, sizes, other_sizes)):
            return idle
    return None


def _watched(
    tally: Tally, idle: _Idle | None, signature: Any, is_measured: bool, run: Callable[[], Any]
) -> Any:
    outer, visit = _thread.mode, None
    if idle is None:
        mode = outer or Deferral(LIMITS)
        visit = Visit(mode.visit)
    try:
        out = run() if visit is None else _under(mode, visit, run)
        is_broken = _may_mend(visit) and _has_nan(out)
    except AssertionError:
        if not ((visit or idle).may_give_nan and not (outer and outer.is_mending)):  # type: ignore[union-attr]
            raise
        is_broken = True
    if is_broken:
        out = _mended(run)
    if visit is not None:
        _conclude(tally, visit, signature, is_measured, is_broken)
    return out


_watched_eagerly = never_compiled(_watched)


def _under(mode: Deferral, visit: Visit, run: Callable[[], Any]) -> Any:
    outer, mode.visit = _thread.mode, visit
    try:
        if outer is mode:
            return run()
        _thread.mode = mode
        with mode:
            out = run()
        return value_of(out) if type(out) is Deferred else out
    finally:
        _thread.mode, mode.visit = outer, visit.parent
        if outer is not mode:
            mode.guard.finish()


def _may_mend(visit: Visit | None) -> bool:
    """A call that would have been fused but for its size gives zero for NaN too."""
    if visit is None:
        return True
    return visit.has_small_attention and visit.may_give_nan and not (_thread.mode and _thread.mode.is_mending)


def _has_nan(out: Any) -> bool:
    first = out[0] if isinstance(out, (tuple, list)) and out else out
    return type(first) is Tensor and not first.is_meta and not torch.equal(first, first)


def _mended(run: Callable[[], Any]) -> Any:
    outer = _thread.mode
    if outer is None:
        return _under(Deferral(_ANY_SIZE, True), Visit(None), run)
    limits, outer.limits, outer.is_mending = outer.limits, _ANY_SIZE, True
    try:
        return _under(outer, Visit(outer.visit), run)
    finally:
        outer.limits, outer.is_mending = limits, False


def _conclude(tally: Tally, visit: Visit, signature: Any, is_measured: bool, was_mended: bool) -> None:
    size = sum(signature[1])
    visit.refusal = visit.refusal or (None if visit.fused else visit.unless_fused)
    if visit.fused or visit.refusal or visit.needs_mode:
        tally.least_busy = min(tally.least_busy, size)
        if tally.idle:
            tally.idle = {known: idle for known, idle in tally.idle.items() if sum(known[1]) < size}
    # A call that once needed the mode must always get it: a checkpoint repeats it, and expects the same.
    elif size < tally.least_busy and (is_measured or not visit.has_small_attention):
        if len(tally.idle) >= _MAX_SIGNATURES:
            tally.idle.clear()
        tally.idle[signature] = _Idle(
            visit.has_small_attention, visit.has_small_attention and visit.may_give_nan
        )
    tally.holds_attention |= bool(visit.fused)
    if visit.fused and not visit.refusal:
        tally.fused_calls += 1
    elif visit.refusal:
        tally.count_unfused(visit.refusal, is_smallness=was_mended)
    elif visit.has_small_attention:
        tally.count_unfused(TOO_SMALL, is_smallness=True)


class _ZeroForNan(TorchFunctionMode):
    """All of the mode that a compiler can follow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SOFTMAXES:
            return softmax_without_nan(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _compiled(tally: Tally, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Fusing looks at values. So the layer runs eagerly between two graphs, or in one as it is written."""
    if not tally.holds_attention:
        return forward(layer, *args, **kwargs)
    if may_break_graph():
        return _between_graphs(tally, layer, forward, args, kwargs)
    if tally.tests_for_nan:
        return forward(layer, *args, **kwargs)
    with _ZeroForNan():
        return forward(layer, *args, **kwargs)


@never_compiled
def _between_graphs(*arguments: Any) -> Any:
    return replaced(_eager(*arguments), value_of)
