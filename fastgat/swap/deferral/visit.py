"""What the mode learns in one call of a layer."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fastgat._torch import recording_context


@dataclass(eq=False)
class Visit:
    """One call of an accelerated layer under the mode, and what was seen in it."""

    parent: "Visit | None"
    context: Any = field(default_factory=recording_context)
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    fused: int = 0
    refusal: str | None = None  # of the first attention that ran unfused
    unless_fused: str | None = None  # a refusal, if nothing is fused after all
    obstacle: str | None = None  # the latest operation that made scores real
    largest: int = 0  # elements of the largest deferred tensor that was computed
    needs_mode: bool = False
    has_small_pairs: bool = False
    has_small_attention: bool = False
    has_exp: bool = False
    may_give_nan: bool = False

    def around(self, other: "Visit") -> "Visit | None":
        """The innermost call that holds both."""
        outer: Visit | None = self
        while outer is not None:
            inner: Visit | None = other
            while inner is not None and inner is not outer:
                inner = inner.parent
            if inner is outer:
                break
            outer = outer.parent
        return outer
