"""What an accelerated layer keeps between its calls."""

from dataclasses import dataclass, field
from typing import Any

TALLY = "_fastgat_tally"
TOO_SMALL = "too small to gain"


@dataclass(eq=False)
class Tally:
    """A copy or a pickle keeps the four settings, and counts and learns anew."""

    is_strict: bool = False
    holds_attention: bool = False  # in its own code, by its source or by what it has done
    tests_for_nan: bool = False
    only_routes: bool = False  # it has no attention of its own, but dropout or ELU: see routing.py
    fused_calls: int = 0
    unfused_calls: int = 0
    reason: str = ""
    # By the shapes of their arguments, the calls that need no mode. `swap/calls.py` says what the values are.
    idle: dict[Any, Any] = field(default_factory=dict)
    least_busy: float = float("inf")

    def __reduce__(self) -> Any:
        return Tally, (self.is_strict, self.holds_attention, self.tests_for_nan, self.only_routes)

    def count_unfused(self, reason: str, is_smallness: bool = False) -> None:
        """A real obstacle is worth more to the reader than a small call, and only it offends `strict`."""
        self.unfused_calls += 1
        if not (is_smallness and self.reason):
            self.reason = reason
        if self.is_strict and not is_smallness:
            raise RuntimeError(
                f"fastgat.accelerate(strict=True) cannot fuse this layer's attention: {reason}"
            )
