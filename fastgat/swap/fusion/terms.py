"""Formulas whose axes have labels, so that the order in which an author put them no longer matters."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.swap.deferral.nodes import Node


class Label:
    """An axis. Where a view splits it, it gets `parts`, and the formula is read again."""

    __slots__ = ("parts", "size", "stands_for")

    def __init__(self, size: int, stands_for: "Label | None" = None) -> None:
        self.size, self.stands_for = size, stands_for
        self.parts: tuple[Label, ...] = ()

    def lineage(self) -> list["Label"]:
        return [self, *[label for part in self.parts for label in part.lineage()]]

    def atoms(self) -> tuple["Label", ...]:
        return tuple(label for label in self.lineage() if not label.parts) if self.parts else (self,)


# For each axis of a tensor, the labels that it merges, outermost first. An axis of size 1 has none.
Axes = tuple[tuple[Label, ...], ...]


class Term:
    """`kind` is "leaf", "map", "lookup", "join", "sum" over channels, "total" or "max" over pairs,
    "softmax", "noise" for dropout's factors, or "other" for what only its node can compute.
    """

    def __init__(
        self, kind: str, args: Sequence[Any], labels: Iterable[Label], dtype: torch.dtype, **more: Any
    ) -> None:
        self.kind, self.args, self.labels, self.dtype = kind, args, frozenset(labels), dtype
        self.terms = [arg for arg in args if isinstance(arg, Term)]
        # The kinds and names of all that is inside.
        self.holds: frozenset[Any] = frozenset({kind, more.get("name")}).union(
            *[term.holds for term in self.terms]
        )
        vars(self).update(more)

    name: str | None = None  # of a map: as in `deferral/operations.py`
    run: Callable[..., Tensor]
    node: Node | None = None
    axes: Any = None  # of the node
    over: Any = None  # the labels that it reduces; of a join, the joined one and those of its parts
    by: Label | None = None  # of a reduction over listed edges: the nodes that keep their own result
    magnitude: float | None = None


class Leaf(Term):
    """A real tensor, with one axis for each label of `order`."""

    def __init__(self, tensor: Tensor, order: Sequence[Label]) -> None:
        self.tensor, self.order = tensor, tuple(order)
        self.kind, self.args, self.terms, self.holds = "leaf", (), [], _LEAF
        self.labels, self.dtype = frozenset(order), tensor.dtype

    def aligned(self, order: Sequence[Label]) -> Tensor:
        """With an axis for each of these labels, of size 1 for those that it lacks."""
        if not self.order or self.order == tuple(order):
            return self.tensor
        places = [self.order.index(label) for label in order if label in self.labels]
        tensor = self.tensor if places == sorted(places) else self.tensor.permute(places)
        if len(places) == len(order):
            return tensor
        return tensor.view([label.size if label in self.labels else 1 for label in order])

    def arranged(self, *groups: Sequence[Label], spared: Sequence[int] = ()) -> Tensor:
        """With an axis for each group. One that is `spared` has size 1 if the tensor lacks its labels."""
        kept = [
            () if k in spared and self.labels.isdisjoint(group) else group for k, group in enumerate(groups)
        ]
        order = [label for group in kept for label in group]
        tensor, shape = self.aligned(order), [size_of(group) for group in kept]
        if len(order) > len(self.order):
            tensor = tensor.expand([label.size for label in order])
        return tensor if list(tensor.shape) == shape else tensor.reshape(shape)

    def narrowed(self, label: Label, start: int, part: Label) -> "Leaf":
        if label not in self.labels:
            return self
        order = [part if own is label else own for own in self.order]
        return Leaf(self.tensor.narrow(self.order.index(label), start, part.size), order)


_LEAF = frozenset({"leaf"})
_NORMALISING = frozenset({"softmax", "exp", "total"})


def size_of(labels: Iterable[Label]) -> int:
    return math.prod([label.size for label in labels])


def from_groups(tensor: Tensor, *groups: Sequence[Label]) -> Leaf:
    """The inverse of `Leaf.arranged`."""
    order = [label for group in groups for label in group]
    shape = [label.size for label in order]
    return Leaf(tensor if list(tensor.shape) == shape else tensor.reshape(shape), order)


def mapped(name: str | None, run: Callable[..., Tensor], args: Sequence[Any], dtype: torch.dtype) -> Term:
    labels = frozenset().union(*[arg.labels for arg in args if isinstance(arg, Term)])
    return Term("map", args, labels, dtype, name=name, run=run)


def _folded(name: str, run: Callable[..., Tensor], terms: Sequence[Term]) -> Term:
    result = terms[0]
    for term in terms[1:]:
        result = mapped(name, run, (result, term), torch.promote_types(result.dtype, term.dtype))
    return result


def product(terms: Sequence[Term]) -> Term:
    return _folded("mul", torch.mul, terms)


def total(parts: Sequence[tuple[float, Term]]) -> Term:
    scaled = [term if c == 1 else mapped("mul", torch.mul, (term, c), term.dtype) for c, term in parts]
    return _folded("add", torch.add, scaled)


def number(thing: Any) -> float | None:
    """The value of a constant."""
    if type(thing) is Leaf and not (thing.order or thing.tensor.requires_grad or thing.tensor.is_meta):
        return float(thing.tensor)
    return float(thing) if isinstance(thing, (int, float)) else None


def is_normalising(term: Term) -> bool:
    return not term.holds.isdisjoint(_NORMALISING)


def choice(term: Term) -> tuple[Any, Any, Any] | None:
    """The condition, and the results where it holds and where it does not."""
    if term.name == "masked_fill":
        return term.args[1], term.args[2], term.args[0]
    return (
        (term.args[0], term.args[1], term.args[2]) if term.name == "where" and len(term.args) == 3 else None
    )


def _is_float_cast(term: Term) -> bool:
    return term.name == "cast" and term.dtype.is_floating_point and term.args[0].dtype.is_floating_point


def _as_term(thing: Any, like: Term) -> Term:
    """An argument of `like`, as a term of floats."""
    if not isinstance(thing, Term):
        return Leaf(torch.tensor(thing, dtype=like.dtype), ())
    return thing if thing.dtype.is_floating_point else mapped("cast", torch.clone, [thing], like.dtype)


# A factor as large turns an adjacency into an additive mask, which multiplied out would round scores away.
MASKING = 200.0


def summands(term: Term, factor: float = 1.0) -> list[tuple[float, Term]]:
    """The term as a sum of terms with constant factors."""
    name, args = term.name, term.args
    if abs(factor) >= MASKING or not term.dtype.is_floating_point:
        return [(factor, term)]
    if name in ("add", "sub", "rsub"):
        signs = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}[name]
        pairs = zip(signs, args, strict=True)
        return [part for sign, arg in pairs for part in summands(_as_term(arg, term), sign * factor)]
    if name == "neg" or _is_float_cast(term):
        return summands(args[0], -factor if name == "neg" else factor)
    if name in ("mul", "div") and isinstance(args[0], Term) and (c := number(args[1])):
        return summands(_as_term(args[0], term), factor * c if name == "mul" else factor / c)
    if name == "mul" and isinstance(args[1], Term) and (c := number(args[0])):
        return summands(_as_term(args[1], term), factor * c)
    return [(factor, term)]


def factors(term: Term) -> tuple[list[Term], list[Term]]:
    """The term as a product over a product."""
    name, args = term.name, term.args
    if name in ("mul", "div", "rdiv") and term.dtype.is_floating_point:
        first, second = (factors(_as_term(arg, term)) for arg in (args[::-1] if name == "rdiv" else args))
        second = second if name == "mul" else (second[1], second[0])
        return first[0] + second[0], first[1] + second[1]
    if name == "reciprocal":
        top, bottom = factors(args[0])
        return bottom, top
    if _is_float_cast(term):
        return factors(args[0])
    if is_normalising(term):
        if name == "nan_to_num" and (len(args) == 1 or args[1] in (0, None)):
            return factors(args[0])
        condition, chosen, other = choice(term) or (None, None, None)
        if condition is not None and 0 in (number(chosen), number(other)):
            if number(other) != 0:
                condition, chosen = mapped("not", torch.logical_not, [condition], torch.bool), other
            top, bottom = factors(_as_term(chosen, term))
            return [*top, _as_term(condition, term)], bottom
    return [term], []


def quotient(top: Sequence[Term], bottom: Sequence[Term]) -> Term:
    if not bottom:
        return product(top)
    divisor = product(bottom)
    if not top:
        return mapped("reciprocal", torch.reciprocal, [divisor], divisor.dtype)
    return mapped("div", torch.div, (product(top), divisor), torch.promote_types(top[0].dtype, divisor.dtype))


def magnitude(thing: Any) -> float:
    """A bound on the absolute value, from the largest entries of the real tensors inside."""
    if not isinstance(thing, Term):
        return abs(thing) if isinstance(thing, (int, float)) else math.inf
    if thing.magnitude is None:
        bound = _magnitude(thing)
        thing.magnitude = math.inf if math.isnan(bound) else bound
    return thing.magnitude


def _magnitude(term: Term) -> float:
    name, args = term.name, term.args
    if term.dtype == torch.bool or name == "bounded":
        return 1.0
    if type(term) is Leaf:
        least, most = torch.aminmax(term.tensor.detach())
        return max(-float(least), float(most))
    if name in ("add", "sub", "rsub"):
        return sum(map(magnitude, args))
    if name == "mul" or term.kind == "sum":
        return math.prod(map(magnitude, args)) * size_of(term.over or ())
    if name == "div" and type(args[1]) is Leaf:
        return magnitude(args[0]) / max(float(args[1].tensor.detach().abs().min()), 1e-300)
    if name == "div" and (c := number(args[1])):
        return magnitude(args[0]) / abs(c)
    if name in ("neg", "cast", "detach", "relu", "leaky_relu", "activation", "clamp_min"):
        return (magnitude(args[0]) + 2) * max([2.0, *[magnitude(arg) for arg in args[1:2] if number(arg)]])
    if options := choice(term):
        return max(magnitude(options[1]), magnitude(options[2]))
    if term.kind in ("join", "lookup"):
        return max(map(magnitude, args if term.kind == "join" else args[1:]))
    if term.kind == "noise" and term.node is not None:
        return 1 / max(1 - term.node.detail, 1e-9)
    return math.inf
