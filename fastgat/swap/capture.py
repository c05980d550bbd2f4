"""Capturing a module's `forward`, and finding the capture that fits a call. It loads the compiler."""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from fastgat import _dynamo
from fastgat.ops.tally import TALLY, TOO_SMALL, Run
from fastgat.swap.calls import UNCOUNTED, WATCH
from fastgat.swap.gain import Declined
from fastgat.swap.hints import hints_of
from fastgat.swap.rewrite import Finding, Rewritten, is_final, obstacle_in, rewrite

# Layers of one class share their captures, since Dynamo's guards test only what a module holds.
_by_class: "weakref.WeakKeyDictionary[type, list[Captured]]" = weakref.WeakKeyDictionary()
_MAX_FOR_A_CLASS = 128


class Uncapturable(Exception):
    """Its argument is the reason for the report."""


class Captured:
    """The rewritten `forward` for the calls that `fits` accepts. A call is what `_dynamo.Capture` takes."""

    findings: list[Finding]
    edits_inputs: bool

    def __init__(self, call: dict[str, Any], free_floats: bool) -> None:
        def backend(graph: fx.GraphModule) -> Callable[..., Any]:
            if obstacle := obstacle_in(graph.graph):
                raise Uncapturable(obstacle)
            rewritten: Rewritten = rewrite(graph, stands_in=True)
            self.findings, self.edits_inputs = rewritten.findings, rewritten.edits_inputs
            return rewritten.graph.forward

        modules = list(call["module"].modules())
        # Dynamo takes an int attribute for a constant, so a counter of calls would never fit twice.
        counters = {n for own in modules for n in hints_of(own).assigned if type(vars(own).get(n)) is int}
        capture = _dynamo.Capture(backend, call, free_floats, sorted(counters))
        self._run, self.fits = capture.run, capture.fits
        self._has_paths = any(finding.modules for finding in self.findings)

    def attempt(self, call: dict[str, Any]) -> list[Any] | str | None:
        """Runs the rewritten graph, counts the call for `fusion_report`, and returns the result in a list.

        If the user's code is to run instead, it returns why, or None if that has no attention. So it does
        where every sum lies in a submodule that fuses its own calls.
        """
        own, state = self.findings, call["module"].__dict__
        if self._has_paths:
            own = [
                found for found in own if not self._owner(found.within if found.part else found.modules, call)
            ]
        reason = next((found.reason for found in own if found.reason), None)
        if not (any(found.part for found in own) or (reason and own == self.findings)):
            return reason
        run = Run()
        try:
            out = run.call(self._run, *call.values())
        except Declined as declined:
            return TOO_SMALL if declined.args[0] else reason
        except Exception as error:
            if self.edits_inputs or is_final(error):
                raise
            return UNCOUNTED  # the graph has had no effect, so the user's code can run, and raise itself
        owners = [(found.modules and self._owner(found.modules, call)) or state for found in self.findings]
        run.finish(
            [(own[TALLY], found.reason_in(run)) for own, found in zip(owners, self.findings, strict=True)]
        )
        return [out]

    def _owner(self, paths: tuple[str, ...], call: dict[str, Any]) -> dict[str, Any] | None:
        """The state of the innermost of these submodules that fuses calls of its own."""
        for path in reversed(paths):
            try:
                state = vars(_finder(path)(call))
            except Exception:  # Dynamo reached it through a global or a closure
                continue
            if state[WATCH].captures if WATCH in state else TALLY in state:
                return state
        return None


@functools.lru_cache(maxsize=1024)
def _finder(path: str) -> Callable[[dict[str, Any]], Any]:
    """The function from a call to the submodule at `path`, in which a container's item reads like `.0`."""
    return eval("lambda L: " + re.sub(r"\.(\d+)", r"._modules['\1']", path), {})


def shared(call: dict[str, Any]) -> Captured | None:
    """A capture that fits the call, from this module or another of its class."""
    return next((own for own in _by_class.get(type(call["module"]), ()) if own.fits(call)), None)


def capture(call: dict[str, Any], free_floats: bool) -> Captured:
    module, arguments = call["module"], (*call["args"], *call["kwargs"].values())
    if any(type(argument).__module__.startswith("dgl.") for argument in arguments):
        raise Uncapturable("code on DGL's graphs cannot be captured: fastgat.compat.dgl has drop-ins")
    if any(getattr(own, "_is_fused_only_eagerly", False) for own in module.modules()):
        raise Uncapturable("it holds a `GPSConv`, which is fused only outside a captured graph")
    # Compiled, a `TransformerEncoder` in eval mode skips its fast path, and gives other numbers for padding.
    if any(isinstance(own, nn.TransformerEncoder) and not own.training for own in module.modules()):
        raise Uncapturable("`nn.TransformerEncoder` cannot be captured in eval mode")
    try:
        captured = Captured(call, free_floats)
    except Exception as error:
        if isinstance(cause := getattr(error, "inner_exception", None), Uncapturable):
            raise Uncapturable(*cause.args) from None
        what, line = _dynamo.failure_of(error)
        reason = f"it cannot be captured as one graph ({what})" + f", at {line}" * bool(line)
        if any(hints_of(own).is_sparse for own in module.modules()):
            reason += ": for pyGAT's sparse layer, use fastgat.compat.pygat.SpGraphAttentionLayer"
        raise Uncapturable(reason) from None
    _by_class[type(module)] = [captured, *_by_class.get(type(module), [])][:_MAX_FOR_A_CLASS]
    return captured
