"""How the calls of an accelerated layer are counted, for `fusion_report`.

Whatever code finds that it does not run fused calls `note`, wherever it is below the layer.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

TALLY = "_fastgat_tally"
TOO_SMALL = "too small to gain"


class NotFused(RuntimeError):
    """Raised under `strict=True`."""


@dataclass(eq=False)
class Tally:
    """A copy or a pickle keeps the two settings, and counts anew."""

    is_strict: bool = False
    is_layer: bool = False  # whether it is expected to have attention, and so has a row before any call
    fused_calls: int = 0
    unfused_calls: int = 0
    idle_calls: int = 0  # that computed nothing over pairs or edges
    reason: str = ""

    def __reduce__(self) -> Any:
        return Tally, (self.is_strict, self.is_layer)

    def count(self, reason: str | None) -> None:
        """A real obstacle is worth more to the reader than a small call, and only it offends `strict`."""
        if reason is None:
            self.fused_calls += 1
            return
        self.unfused_calls += 1
        if reason is not TOO_SMALL or not self.reason:
            self.reason = reason
        if self.is_strict and reason is not TOO_SMALL:
            raise NotFused(f"fastgat.accelerate(strict=True) cannot fuse this layer's attention: {reason}")


class Run:
    """One call of a layer. Backward holds it too, since a second derivative is asked for only then."""

    def __init__(self) -> None:
        self.reasons: dict[Any, str] = {}  # by the part of the call, or under None for all of it
        self._fused: list[Tally] = []

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, running.run = running.run, self
        try:
            return function(*args, **kwargs)
        finally:
            running.run = outer

    def finish(self, outcomes: Iterable[tuple[Tally, str | None]]) -> None:
        """Counts one call for each tally, as fused unless some reason speaks against it."""
        worst: dict[Tally, str | None] = {}
        for tally, reason in outcomes:
            worst[tally] = worst.get(tally) or reason or self.reasons.get(None)
        self._fused = [tally for tally, reason in worst.items() if reason is None]
        for tally, reason in worst.items():
            tally.count(reason)

    def note(self, reason: str, part: Any = None) -> None:
        self.reasons.setdefault(part, reason)
        while self._fused:
            (tally := self._fused.pop()).fused_calls -= 1
            tally.count(reason)


class _Running(threading.local):
    run: Run | None = None


running = _Running()


def note(reason: str, part: Any = None) -> None:
    if (run := running.run) is not None:
        run.note(reason, part)
