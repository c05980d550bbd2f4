"""Finding one of the kernels' scores among the summands of a score. The others become a bias on the edges."""

from dataclasses import dataclass, field

from fastgat.backends.scores import ADDITIVE, DOT, GATV2, Score
from fastgat.swap.fusion.form import Form
from fastgat.swap.fusion.terms import Label, Term, factors, number, quotient, size_of, summands, total

Summands = list[tuple[float, Term]]


@dataclass
class Operands:
    """The terms that become the operator's arguments. `channels` are the axes that the score sums over."""

    score: Score = ADDITIVE
    src: Term | None = None
    dst: Term | None = None
    att: Term | None = None
    edge: Term | None = None
    bias: Summands = field(default_factory=list)
    channels: list[Label] = field(default_factory=list)
    slopes: tuple[float, float] = (1.0, 1.0)
    scale: float = 1.0

    @property
    def is_found(self) -> bool:
        return self.src is not None or self.dst is not None


def operands_of(form: Form, scores: Summands, batch: list[Label]) -> Operands:
    """`batch` holds the lanes that cannot be heads."""
    scores = [(c, term) for c, term in scores if form.side(term) or number(term) is None]
    matches = [(k, found) for k, (c, term) in enumerate(scores) if (found := _match(form, c, term, batch))]
    if matches:
        place, operands = max(matches, key=lambda match: size_of(match[1].channels))
        operands.bias = scores[:place] + scores[place + 1 :]
        return operands
    operands = _by_side(form, scores)
    operands.edge, operands.bias = None, [(c, term) for c, term in scores if form.side(term) == "ij"]
    return operands


def _by_side(form: Form, parts: Summands) -> Operands:
    def joined(*sides: str) -> Term | None:
        own = [(c, term) for c, term in parts if form.side(term) in sides]
        return total(own) if own else None

    return Operands(src=joined("j"), dst=joined("i", ""), edge=joined("ij"))


def _rectified(form: Form, term: Term) -> tuple[Operands, float] | None:
    """For LeakyReLU of a sum of terms of the source, of the target and of the edge: those, and the slope."""
    if term.name not in ("leaky_relu", "relu"):
        return None
    slope = 0.0 if term.name == "relu" else number(term.args[1]) if len(term.args) > 1 else 0.01
    operands = _by_side(form, summands(term.args[0]))
    return (operands, slope) if slope is not None and operands.is_found else None


def _match(form: Form, c: float, term: Term, batch: list[Label]) -> Operands | None:
    if form.side(term) != "ij" or term.holds & {"total", "max", "softmax", "other"}:
        return None
    if found := _rectified(form, term):
        found[0].slopes = (c, c * found[1])
        return found[0]
    top, bottom = factors(term)
    channels: list[Label] = []
    sums = [part for part in top if part.kind == "sum" and form.side(part) == "ij"]
    if len(sums) == 1:
        top.remove(sums[0])
        channels = list(sums[0].over)
        for above, below in map(factors, sums[0].args):
            top, bottom = top + above, bottom + below

    def joined(*sides: str) -> Term | None:
        above, below = ([part for part in parts if form.side(part) in sides] for parts in (top, bottom))
        return quotient(above, below) if above or below else None

    paired = [part for part in top + bottom if form.side(part) == "ij"]
    if not paired:
        return Operands(DOT, joined("j"), joined("i", ""), channels=channels, scale=c)
    found = _rectified(form, paired[0]) if len(paired) == 1 and paired[0] in top else None
    att = joined("")
    if found is None or att is None or joined("i", "j") is not None or not att.labels.isdisjoint(batch):
        return None
    operands, slope = found
    if operands.src is None or operands.dst is None:
        return None
    operands.score, operands.att, operands.channels, operands.slopes = (
        GATV2,
        total([(c, att)]),
        channels,
        (1.0, slope),
    )
    return operands
