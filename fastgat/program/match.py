"""Finding one of the tuned kernels' scores among the summands of a score. The rest becomes a bias."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from fastgat.backends.scores import ADDITIVE, DOT, GATV2, Score
from fastgat.program.ir import Constant, Label, Map, Pairs, Softmax, Sum, Term, Total, holds
from fastgat.program.simplify import Summands, added, factors, multiplied, summands
from fastgat.program.sizes import estimate, size_of

ONE = Constant(1.0, torch.float32)


@dataclass
class Operands:
    """The terms that become the operator's arguments. `channels` are the axes that the score sums over."""

    score: Score = ADDITIVE
    src: Term | None = None
    dst: Term | None = None
    att: Term | None = None
    edge: Term | None = None
    bias: Summands = field(default_factory=list)
    channels: tuple[Label, ...] = ()
    slope: Any = 1.0  # a number, or a `Constant` that differs from call to call
    scale: Term = ONE  # made of constants alone


@dataclass
class Matcher:
    """Sorts a score's parts into the arguments of `gat_attention`, `gatv2_attention` or `dot_attention`."""

    pairs: Pairs
    rows: Label  # the end that takes the softmax, and so stands where the operators have their targets
    batch: Collection[Label]  # the labels that cannot be heads

    def side(self, term: Term) -> str:
        """Which of the operator's arguments a term can be part of: "dst", "src", "edge", or "" for any."""
        side, own = self.pairs.side(term), "i" if self.rows is self.pairs.i else "j"
        return {"": "", "ij": "edge", own: "dst"}.get(side, "src")

    def operands(self, scores: Term) -> Operands:
        parts = summands(scores)
        matches = [(k, found) for k, (c, term) in enumerate(parts) if (found := self._match(c, term))]
        if matches:
            place, operands = max(matches, key=lambda match: estimate(size_of(match[1].channels)))
            operands.bias = parts[:place] + parts[place + 1 :]
            return operands
        operands = self._by_side(parts)
        operands.edge, operands.bias = None, [(c, term) for c, term in parts if self.side(term) == "edge"]
        return operands

    def _by_side(self, parts: Summands) -> Operands:
        def joined(*sides: str) -> Term | None:
            own = [(c, term) for c, term in parts if self.side(term) in sides]
            return added(own) if own else None

        return Operands(src=joined("src"), dst=joined("dst", ""), edge=joined("edge"))

    def _rectified(self, term: Term) -> Operands | None:
        """The operands of LeakyReLU(source's + target's + edge's term), or None for any other term."""
        if not isinstance(term, Map) or term.name not in ("leaky_relu", "relu"):
            return None
        operands = self._by_side(summands(term.args[0]))
        operands.slope = 0.0 if term.name == "relu" else term.args[1]
        return operands if operands.src is not None or operands.dst is not None else None

    def _match(self, c: float, term: Term) -> Operands | None:
        if self.side(term) != "edge" or holds(term, Total, Softmax):
            return None
        (top, bottom), channels = factors(term), ()
        above, below = ([part for part in parts if isinstance(part, Constant)] for parts in (top, bottom))
        scale = multiplied([Constant(c, term.dtype), *above], below)
        top, bottom = (
            [part for part in top if part not in above],
            [part for part in bottom if part not in below],
        )
        if len(top) == 1 and not bottom and (found := self._rectified(top[0])):
            found.scale = scale
            return found
        sums = [part for part in top if isinstance(part, Sum) and self.side(part) == "edge"]
        if len(sums) == 1:
            top.remove(sums[0])
            (above, below), channels = factors(sums[0].arg), sums[0].over  # type: ignore[assignment]
            top, bottom = top + above, bottom + below

        def joined(*sides: str) -> Term | None:
            above, below = ([part for part in parts if self.side(part) in sides] for parts in (top, bottom))
            return multiplied(above, below) if above or below else None

        paired = [part for part in top + bottom if self.side(part) == "edge"]
        if not paired:
            src, dst = joined("src"), joined("dst", "")
            return Operands(DOT, src, dst, channels=channels, scale=scale) if src and dst else None
        found = self._rectified(paired[0]) if len(paired) == 1 and paired[0] in top else None
        att = joined("")
        if found is None or att is None or joined("src", "dst") or not att.labels.isdisjoint(self.batch):
            return None
        found.score, found.att, found.channels = (
            GATV2,
            att if scale == ONE else multiplied([att, scale]),
            channels,
        )
        return found if found.src is not None and found.dst is not None else None
