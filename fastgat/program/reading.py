"""Reading a traced message as terms. All of it must be read, since it never runs as it was written."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from fastgat import _dynamo
from fastgat._torch import pytree
from fastgat.program.ir import (
    Axes,
    Constant,
    Input,
    Label,
    Largest,
    Lookup,
    Map,
    Noise,
    Pairs,
    Size,
    Softmax,
    Sum,
    Take,
    Term,
    Total,
    Unfusable,
    flat,
    holds,
)
from fastgat.program.labels import Opaque
from fastgat.program.lift import Reading
from fastgat.program.simplify import MAX_COORDINATES, added, cast, summands
from fastgat.program.sizes import is_symbolic, size_of
from fastgat.program.trace import VIEWS, Value

aten = torch.ops.aten
_MOVES = VIEWS | {"cat", "stack", "flip", "roll", "constant_pad_nd", "diagonal", "unfold"}
# A rearrangement is run on numbered entries of this many edges, to see where the entries go.
_PROBED_EDGES = 101


class Mixing(Exception):
    """An operation reads other edges than the one that it computes."""


def _map(name: str, *args: Term | float, op: Any = None) -> Term:
    """A `Map` of the first float operand's dtype. Numbers become `Constant`s, unless `op` is aten's."""
    dtype = next(arg.dtype for arg in args if isinstance(arg, Term) and arg.dtype.is_floating_point)
    own = args if op else tuple(arg if isinstance(arg, Term) else Constant(arg, dtype) for arg in args)
    return Map(name, own, torch.bool if name == "eq" else dtype, op)


def _power(x: Term, exponent: float) -> Term:
    return x if exponent == 1 else _map("pow", x, exponent, op=aten.pow.Tensor_Scalar)


def _root(x: Term, degree: float) -> Term:
    """x ** (1 / degree), with a gradient of 0 at 0, as torch's norms have."""
    is_zero = _map("eq", x, 0.0)
    return _map("where", is_zero, 0.0, _power(_map("where", is_zero, 1.0, x), 1 / degree))


def _sum(x: Term, over: Sequence[Label]) -> Term:
    return Sum(x, tuple(over)) if over else x


def _largest(x: Term, over: Sequence[Label]) -> Term:
    own = tuple(label for label in over if label in x.labels)
    return Largest(x, own) if own else x


def _mean(x: Term, over: Sequence[Label], correction: float = 0) -> Term:
    return _map("div", _sum(x, over), max(size_of(over) - correction, 0))


def _log_sum(x: Term, over: Sequence[Label]) -> Term:
    shift = _map("nan_to_num", _map("detach", _largest(x, over)), 0.0, 0.0, 0.0, op=aten.nan_to_num.default)
    return _map(
        "add", _map("log", _sum(_map("exp", _map("sub", x, shift)), over), op=aten.log.default), shift
    )


class MessageReading(Reading):
    """Reads all of a message.

    `rows` has the label of each argument's first axis, and `shared` the graph's nodes that depend on no edge.
    """

    def __init__(
        self,
        pairs: Pairs,
        root: Value,
        rows: dict[Value, Label],
        shared: Collection[fx.Node],
        made: dict[Any, Any],
    ) -> None:
        super().__init__(pairs, [root], set(), made)
        self.rows, self.shared = rows, shared

    def read(self, value: Value, axes: Axes) -> Term:
        if value.constant is not None:
            return Constant(value.constant, value.dtype)
        if value in self.rows:
            if axes[0] != (self.pairs.edge,):
                raise Mixing
            return Input(value, ((self.rows[value],), *axes[1:]), value.dtype)
        if value.holder in self.shared and value.node in self.shared:
            return Input(value, axes, value.dtype)
        if (term := self.terms.get((value, axes))) is None:
            term = self.terms[value, axes] = self._computed(value, axes)
            self.sources.setdefault(term, value)
        return term

    def _computed(self, value: Value, axes: Axes) -> Term:
        name = _dynamo.name_of(value.node).removesuffix(".default")
        try:
            try:
                term = self._rule(value)(value, axes)
            except Opaque:
                if value.name not in _MOVES:
                    raise
                term = self._moved(value, axes)
        except Mixing:
            raise Unfusable(f"`{name}` mixes edges, as only edge_softmax and edge_sum may", value) from None
        except Opaque:
            raise Unfusable(
                f"the engine has no `{name}`" + " of this kind" * (value.name in _MOVES), value
            ) from None
        is_unfollowed = self.spine[0].mode[0] and not value.mode[0] and value.dtype.is_floating_point
        if is_unfollowed and value.is_edit:  # the gradient passes an edit that autograd has not seen
            before = self.read(value.args[0], axes)
            return _map("add", _map("detach", term), _map("sub", before, _map("detach", before)))
        return _map("detach", term) if is_unfollowed else term

    def _rule(self, value: Value) -> Callable[[Value, Axes], Term]:
        name = value.name
        if value.node.target in (torch.ops.fastgat.edge_softmax.default, torch.ops.fastgat.edge_sum.default):
            return self._over_edges
        if name in (
            "sum",
            "mean",
            "amax",
            "amin",
            "logsumexp",
            "linalg_vector_norm",
            "norm",
            "var",
            "std",
            "any",
            "all",
        ):
            return self._reduction
        if name in ("max", "min") and not value.result_index and not value.is_pointwise:
            return self._reduction
        if "layer_norm" in name or "batch_norm" in name:
            return self._normalised
        if name in ("log_sigmoid_forward", "glu", "linalg_cross"):
            return getattr(self, f"_{name}")
        if name in ("embedding", "index", "index_select") and value.args[0].holder in self.shared:
            return self._looked_up
        if name == "index" and value.node.target is operator.getitem and len(value.node.all_input_nodes) == 1:
            return self._listed
        if name == "index_put" and not value.args[3] and not value.args[2].shape:
            return self._filled
        if name == "atan2":  # torch 2.7 does not tag it as pointwise
            return self._pointwise
        rule = super()._rule(value)
        if rule in (self._gather, self._scatter, self._assignment):
            raise Opaque(value)
        return rule

    def _looked_up(self, value: Value, axes: Axes) -> Term:
        """Rows of a shared table, by ids that the edges have."""
        table, *args = value.args
        if value.name == "embedding":
            ids, options, is_by_row = args[0], tuple(args[1:]), not args[2] and not args[3]
        elif value.name == "index":
            ids, options, is_by_row = args[0][0], None, len(args[0]) == 1
        else:
            ids, options, is_by_row = args[1], (-1, False, False), args[0] == 0
        row = self.axis((value, axes), table.shape[0])
        if not is_by_row or len(row) != 1 or ids.dtype == torch.bool or not value.dtype.is_floating_point:
            raise Opaque(value)
        rows = Input(table, (row, *axes[len(ids.shape) :]), table.dtype)
        return Lookup(self.read(ids, axes[: len(ids.shape)]), rows, row[0], options, value.dtype)

    def _listed(self, value: Value, axes: Axes) -> Term:
        """Indexing by a list, `x[:, [0, 2]]`.

        Only the FX node knows the list, so that node is read as one move.
        """
        source, key = value.args[0], value.node.args[1]
        while source.node is value.node:
            source = source.args[0]
        if source.holder is None or value.holder is not value.node:
            raise Opaque(value)
        return self._taken(value, axes, source, lambda numbered: numbered[key])

    def _filled(self, value: Value, axes: Axes) -> Term:
        """`x[mask] = number`"""
        base, (mask, *others), number = value.args[:3]
        if others or mask.dtype != torch.bool:
            raise Opaque(value)
        chosen = self.read(mask, axes[: len(mask.shape)]), cast(self.read(number, ()), value.dtype)
        return Map("where", (*chosen, self.read(base, axes)), value.dtype)

    def _over_edges(self, value: Value, axes: Axes) -> Term:
        if axes[:1] != ((self.pairs.edge,),):
            raise Mixing
        term, pairs = self.read(value.args[0], axes), self.pairs
        is_sum = value.node.target is torch.ops.fastgat.edge_sum.default
        return Total(term, "sum", pairs.i, pairs) if is_sum else Softmax(term, pairs.i, pairs)

    def _summed(self, value: Value, axes: Axes, axis: int, size: Size) -> tuple[Label, ...]:
        if is_symbolic(size):
            raise Mixing
        return self.axis((value, axes, axis), size)

    def _reduced(self, kind: str, term: Term, over: tuple[Label, ...]) -> Term:
        """The sum of a product. A cast keeps `simplify` from multiplying a difference of positions out."""
        if size_of(over) <= MAX_COORDINATES:
            kept = [
                Map("cast", (own,), own.dtype) if len(summands(own)) > 1 else own for own in term.operands
            ]
            term = term.with_operands(kept)
        return _sum(term, over)

    def _along(self, value: Value, axes: Axes, dims: Any) -> tuple[Term, tuple[Label, ...]]:
        """The first operand with labels of its own along `dims`, and those labels."""
        source, own, over = value.args[0], list(axes), list[Label]()
        count = len(source.shape)
        for dim in sorted(dim % count for dim in ([dims] if isinstance(dims, int) else dims or range(count))):
            over += (labels := self._summed(value, axes, dim, source.shape[dim]))
            own[dim : dim + (len(value.shape) == count)] = [labels]
        return self.read(source, tuple(own)), tuple(over)

    def _reduction(self, value: Value, axes: Axes) -> Term:
        name, args = value.name, value.args
        place = 2 if name.endswith("norm") else 1
        x, over = self._along(value, axes, args[place] if len(args) > place + 1 else None)
        if not value.dtype.is_floating_point:  # counts, and tests
            if name not in ("sum", "any", "all") or x.dtype != torch.bool:
                raise Opaque(value)
            count = _sum(cast(x, torch.float32), over)
            least = Constant(0.0 if name == "any" else size_of(over) - 1.0, torch.float32)
            return cast(count, value.dtype) if name == "sum" else Map("gt", (count, least), torch.bool)
        x = cast(x, value.dtype)
        if name in ("sum", "mean", "logsumexp", "max", "amax"):
            return {"sum": _sum, "mean": _mean, "logsumexp": _log_sum}.get(name, _largest)(x, over)  # type: ignore[operator]
        if name in ("min", "amin"):
            return _map("neg", _largest(_map("neg", x), over))
        if name in ("var", "std"):
            variance = _mean(
                _power(_map("sub", x, _mean(x, over)), 2), over, 1 if args[2] is None else args[2]
            )
            return variance if name == "var" else _root(variance, 2)
        degree, magnitude = 2 if args[1] is None else args[1], _map("abs", x, op=aten.abs.default)
        if not degree >= 1:
            raise Opaque(value)
        if degree in (1, math.inf):
            return (_sum if degree == 1 else _largest)(magnitude, over)
        return _root(_sum(_power(x if degree == 2 else magnitude, degree), over), degree)

    def _softmax(self, value: Value, axes: Axes) -> Term:
        x, over = cast(self.read(value.args[0], axes), value.dtype), self._own(axes[value.args[1]])
        shifted = _map("sub", x, _map("detach", _largest(x, over)))
        sums = _sum(_map("exp", shifted), over)
        if value.name == "_softmax":
            return _map("div", _map("exp", shifted), sums)
        return _map("sub", shifted, _map("log", sums, op=aten.log.default))

    def _own(self, labels: tuple[Label, ...]) -> tuple[Label, ...]:
        if any(is_symbolic(label.size) for label in labels):
            raise Mixing
        return labels

    def _normalised(self, value: Value, axes: Axes) -> Term:
        given = dict(zip([slot.name for slot in value.op._schema.arguments], value.args, strict=True))
        if value.result_index:
            raise Opaque(value)
        x = self.read(value.args[0], axes)
        if "normalized_shape" in given:
            own = axes[-len(given["normalized_shape"]) :]
            centred = _map("sub", x, _mean(x, over := self._own(flat(own))))
            variance = _mean(_power(centred, 2), over)
        elif given.get("training", "no_" not in value.name):
            raise Mixing
        else:
            own = axes[1:2]
            centred = _map("sub", x, self.read(given["running_mean"], own))
            variance = self.read(given["running_var"], own)
        x = _map(
            "mul", centred, _power(_map("add", variance, self._operand(given["eps"], (), x.dtype)), -0.5)
        )
        for name, key in (("mul", "weight"), ("add", "bias")):
            x = x if given[key] is None else _map(name, x, self.read(given[key], own))
        return x

    def _log_sigmoid_forward(self, value: Value, axes: Axes) -> Term:
        return _map("log_sigmoid", self.read(value.args[0], axes), op=aten.log_sigmoid.default)

    def _glu(self, value: Value, axes: Axes) -> Term:
        source, dim = value.args
        first, second = (self._taken(value, axes, source, lambda t, k=k: t.chunk(2, dim)[k]) for k in (0, 1))
        return _map("mul", first, _map("sigmoid", second, op=aten.sigmoid.default))

    def _linalg_cross(self, value: Value, axes: Axes) -> Term:
        def rolled(k: int, shift: int) -> Term:
            return self._taken(
                value,
                axes,
                value.args[k],
                lambda t: t.expand(len(t), *value.shape[1:]).roll(shift, value.args[2]),
            )

        return _map("sub", _map("mul", rolled(0, 2), rolled(1, 1)), _map("mul", rolled(0, 1), rolled(1, 2)))

    def _slice(self, value: Value, axes: Axes) -> Term:
        # A slice is pushed down to the inputs, which fails through a `Take` or a `Noise`. `_moved` then reads
        # it.
        if holds(term := super()._slice(value, axes), Take, Noise):
            raise Opaque(value)
        return term

    def _moved(self, value: Value, axes: Axes) -> Term:
        """Any rearrangement of the trailing axes. A `cat` is the sum of its parts, each among zeros."""
        sources = list(dict.fromkeys(value.operands))
        if value.name == "constant_pad_nd" and value.args[2]:
            raise Opaque(value)

        def moved(source: Value, numbered: torch.Tensor) -> torch.Tensor:
            def real(arg: Any) -> Any:
                if isinstance(arg, Value):
                    return numbered if arg is source else numbered.new_zeros(_PROBED_EDGES, *arg.shape[1:])
                size = _dynamo.expression(arg)
                return (
                    int(size.subs(dict.fromkeys(size.free_symbols, _PROBED_EDGES)))
                    if is_symbolic(size)
                    else arg
                )

            return pytree.tree_leaves(value.op(*pytree.tree_map(real, value.args)))[value.result_index]

        if any(own.dtype != value.dtype for own in sources) and value.name not in ("cat", "stack"):
            raise Opaque(value)
        parts = [self._taken(value, axes, own, lambda t, own=own: moved(own, t)) for own in sources]
        return added([(1.0, cast(part, value.dtype)) for part in parts])

    def _taken(self, value: Value, axes: Axes, source: Value, move: Callable[..., torch.Tensor]) -> Term:
        """What `move` makes of `source`, found by moving the numbers of its entries."""
        edges: Any = self.pairs.edge
        if axes[:1] != ((edges,),) or source.shape[:1] != (edges.size,):
            is_apart = [*filter(is_symbolic, source.shape)] == [*filter(is_symbolic, value.shape)]
            raise Opaque(value) if is_apart and edges in flat(axes) else Mixing
        self._own(flat(axes[1:]))
        if any(map(is_symbolic, source.shape[1:])):
            raise Mixing
        width = math.prod(source.shape[1:])
        numbered = torch.arange(1, _PROBED_EDGES * width + 1, device="cpu").view(-1, *source.shape[1:])
        found = move(numbered).reshape(_PROBED_EDGES, -1) - 1
        if not torch.equal(found, (found[0] + numbered.view(-1, width)[:, :1] - 1).where(found[0] >= 0, -1)):
            raise Mixing
        own = [self.axis((value, axes, source, dim), size) for dim, size in enumerate(source.shape[1:])]
        term = self.read(source, ((edges,), *own))
        return Take(term, flat(own), flat(axes[1:]), tuple(found[0].tolist()))
