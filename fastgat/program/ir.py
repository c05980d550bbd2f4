"""The terms of an edge program: an expression tree whose axes are named.

Every axis has a `Label`, and terms broadcast by label, so the order in which an author laid the axes out
does not matter. With i for the targets, j for the sources, h for the heads and d for the channels, GAT is

    score = Map("leaky_relu", Map("add", Input[i, h], Input[j, h]), 0.2)
    out   = Total("sum", Map("mul", Softmax(score, keep=i), Input[j, h, d]), keep=i)

A term that has the label of one end alone is computed once for each node, and one that has both, or the
label of listed edges, once for each edge. Terms are immutable, and equal if they are built alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

Size = Any  # an int, or a SymPy expression of the sizes that differ from call to call


class Unfusable(Exception):
    """Why a formula runs as it was written. `source` is the traced value at fault, if one is known."""

    def __init__(self, reason: str, source: Any = None) -> None:
        super().__init__(reason)
        self.reason, self.source = reason, source


@dataclass(eq=False)
class Label:
    """An axis whose size is not 1. Where a view splits it, it gets `parts`, and is read anew as those."""

    size: Size
    parts: tuple["Label", ...] = ()

    def atoms(self) -> tuple["Label", ...]:
        return tuple(atom for part in self.parts for atom in part.atoms()) if self.parts else (self,)


@dataclass(frozen=True)
class Pick:
    """A slice of an input's axis of `size` entries: those from `start` on, as the axis `label`.

    With no label it is the single entry `start`, and the axis is dropped.
    """

    size: Size
    start: int
    label: Label | None


# For each axis of a tensor, the labels that it merges, outermost first. An axis of size 1 has none.
Axes = tuple[tuple[Label, ...], ...]


class Term:
    # As the user's code had it. Floats are computed in the program's dtype, which is at least as wide.
    dtype: torch.dtype

    @property
    def operands(self) -> tuple["Term", ...]:
        return ()

    def with_operands(self, operands: Iterable["Term"]) -> "Term":
        return self

    @functools.cached_property
    def labels(self) -> frozenset[Label]:
        return frozenset().union(*[term.labels for term in self.operands]) - self._removed() | self._added()

    def _added(self) -> frozenset[Label]:
        return frozenset()

    def _removed(self) -> frozenset[Label]:
        return frozenset()

    @functools.cached_property
    def _fields(self) -> tuple[Any, ...]:
        return type(self), *[getattr(self, f.name) for f in dataclasses.fields(self) if f.compare]  # type: ignore[arg-type]

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._fields)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Term) and self._hash == other._hash and self._fields == other._fields
        )


@dataclass(frozen=True, eq=False)
class Input(Term):
    """A real tensor. `source` is the `trace.Value` that it stands for."""

    source: Any
    axes: tuple[tuple[Label | Pick, ...], ...]
    dtype: torch.dtype

    def _added(self) -> frozenset[Label]:
        found = (item.label if isinstance(item, Pick) else item for group in self.axes for item in group)
        return frozenset(label for label in found if label is not None)


@dataclass(frozen=True, eq=False)
class Placed(Input):
    """A tensor with a row for each pair at which `condition` holds, in their order. `axes` are all pairs'."""

    condition: Term


@dataclass(frozen=True, eq=False)
class Constant(Term):
    value: Any  # a Python number, or a `Size` or float that is symbolic
    dtype: torch.dtype = field(compare=False)


@dataclass(frozen=True, eq=False)
class Map(Term):
    """A pointwise function: aten's operator `op`, or without one `FUNCTIONS[name]` of terms alone."""

    name: str
    args: tuple[Any, ...]
    dtype: torch.dtype
    op: Any = None
    kwargs: tuple[tuple[str, Any], ...] = ()
    also: frozenset[Label] = frozenset()  # labels that the result has although no argument does

    @property
    def operands(self) -> tuple[Term, ...]:
        return tuple(arg for arg in self.args if isinstance(arg, Term))

    def with_operands(self, operands: Iterable[Term]) -> Term:
        new = iter(operands)
        return dataclasses.replace(
            self, args=tuple(next(new) if isinstance(a, Term) else a for a in self.args)
        )

    def _added(self) -> frozenset[Label]:
        return self.also


@dataclass(frozen=True, eq=False)
class Join(Term):
    """`cat` along `label`. `own` has each part's label along that axis, or None where its size is 1."""

    parts: tuple[Term, ...]
    own: tuple[Label | None, ...]
    label: Label
    dtype: torch.dtype

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.parts

    def with_operands(self, operands: Iterable[Term]) -> Term:
        return dataclasses.replace(self, parts=tuple(operands))

    def _added(self) -> frozenset[Label]:
        return frozenset([self.label])

    def _removed(self) -> frozenset[Label]:
        return frozenset(label for label in self.own if label is not None)


@dataclass(frozen=True, eq=False)
class Lookup(Term):
    """The rows `ids` of a table. `options` are those of `torch.embedding`, or None for plain indexing."""

    ids: Term
    table: Input
    row: Label  # of the table's first axis
    options: tuple[Any, ...] | None
    dtype: torch.dtype

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.ids, self.table

    def with_operands(self, operands: Iterable[Term]) -> Term:
        ids, table = operands
        return dataclasses.replace(self, ids=ids, table=table)  # type: ignore[arg-type]

    def _removed(self) -> frozenset[Label]:
        return frozenset([self.row])


@dataclass(frozen=True, eq=False)
class Noise(Term):
    """Dropout's factors, drawn once for each combination of `order`. `source` tells two draws apart."""

    source: Any
    rate: float
    order: tuple[Label, ...]
    dtype: torch.dtype
    picks: tuple[int, ...] = ()  # its indices in a larger draw, if it is one slice of that

    def _added(self) -> frozenset[Label]:
        return frozenset(self.order)


@dataclass(frozen=True, eq=False)
class _Unary(Term):
    arg: Term

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.arg.dtype

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.arg,)

    def with_operands(self, operands: Iterable[Term]) -> Term:
        return dataclasses.replace(self, arg=next(iter(operands)))


@dataclass(frozen=True, eq=False)
class Sum(_Unary):
    """A sum over channels. A product with a shared matrix is the `Sum` of a product."""

    over: tuple[Label, ...]

    def _removed(self) -> frozenset[Label]:
        return frozenset(self.over)


@dataclass(frozen=True, eq=False)
class Largest(_Unary):
    """A maximum over channels. Only a message of `propagate` has one."""

    over: tuple[Label, ...]

    def _removed(self) -> frozenset[Label]:
        return frozenset(self.over)


@dataclass(frozen=True, eq=False)
class Take(_Unary):
    """A rearrangement of channels, in a message of `propagate`.

    Entry k along `new` is the operand's `entries[k]` along `old`, or 0 for -1.
    """

    old: tuple[Label, ...]
    new: tuple[Label, ...]
    entries: tuple[int, ...]

    def _removed(self) -> frozenset[Label]:
        return frozenset(self.old)

    def _added(self) -> frozenset[Label]:
        return frozenset(self.new)


@dataclass(frozen=True, eq=False)
class Total(_Unary):
    """The "sum", "max" or "logsumexp" over the edges of each node of the end `keep`.

    With `keep` None, it is one maximum of all entries on all edges.
    """

    kind: str
    keep: Label | None
    pairs: "Pairs"

    @functools.cached_property
    def labels(self) -> frozenset[Label]:
        return frozenset() if self.keep is None else self.pairs.trailing(self.arg) | {self.keep}


@dataclass(frozen=True, eq=False)
class Softmax(_Unary):
    """The softmax over the edges of each node of the end `keep`."""

    keep: Label
    pairs: "Pairs"
    is_shifted: bool = True  # if not, the user's code took `exp` of the raw scores, which may overflow
    # If not, the user's code subtracted a logsumexp, which loses the sum to rounding in a fully masked row.
    is_exact: bool = True

    def _added(self) -> frozenset[Label]:
        return self.pairs.own


@dataclass(eq=False)
class Pairs:
    """A program's edges: all pairs of `i` and `j`, or the list that `indices` give along the label `edge`.

    `indices` has a term for each label that the edges index, such as their two ends and their kinds.
    """

    i: Label
    j: Label
    edge: Label | None = None
    indices: dict[Label, Term] = field(default_factory=dict)

    @property
    def own(self) -> frozenset[Label]:
        """The labels that together give a term a row for each edge."""
        return frozenset([self.i, self.j] if self.edge is None else [self.edge])

    def side(self, term: Term) -> str:
        """Which ends of an edge the term depends on: "", "i", "j" or "ij"."""
        ends = term.labels & {self.i, self.j}
        if self.edge in term.labels or any(label in term.labels for label in self.indices.keys() - ends):
            return "ij"
        return "i" * (self.i in ends) + "j" * (self.j in ends)

    def trailing(self, term: Term) -> frozenset[Label]:
        """The term's labels other than those of nodes and edges: its samples, heads and channels."""
        return term.labels - {self.i, self.j, self.edge, *self.indices}

    def other(self, end: Label) -> Label:
        return self.j if end is self.i else self.i


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "exp": torch.exp,
    "where": torch.where,
    "detach": torch.Tensor.detach,
    "not": torch.logical_not,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
}
# Two more names of a `Map` have no entry. "cast" converts to the term's dtype. "fill_data" is a `where` that
# autograd does not see, since it was written through `.data`: it can be read as a mask, but not run.


def walk(*terms: Term) -> Iterator[Term]:
    """Each distinct term in these, operands first."""
    seen: set[Term] = set()

    def visit(term: Term) -> Iterator[Term]:
        if term not in seen:
            seen.add(term)
            for operand in term.operands:
                yield from visit(operand)
            yield term

    for term in terms:
        yield from visit(term)


def holds(term: Term, *kinds: type | str) -> bool:
    """Whether the term has a part of one of these classes, or a `Map` of one of these names."""
    return any(type(part) in kinds or name_of(part) in kinds for part in walk(term))


def rewritten(term: Term, rule: Callable[[Term], Term]) -> Term:
    """The term with `rule` applied to every part, operands first."""
    new: dict[Term, Term] = {}
    for part in walk(term):
        new[part] = rule(part.with_operands(new[operand] for operand in part.operands))
    return new[term]


def name_of(term: Term) -> str | None:
    return term.name if isinstance(term, Map) else None


def number(thing: Any) -> float | None:
    """The value of a constant that is the same in every call."""
    thing = thing.value if isinstance(thing, Constant) else thing
    return float(thing) if isinstance(thing, (int, float)) else None


def flat(axes: Iterable[Iterable[Label]]) -> tuple[Label, ...]:
    return tuple(label for group in axes for label in group)
