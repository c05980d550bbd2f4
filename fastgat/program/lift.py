"""From traced values to a program: a result is read backwards, until what is left belongs to single nodes.

Reading a value under given labels always gives a term that equals it. What cannot be read becomes an `Input`,
which the user's own code computes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastgat import _dynamo
from fastgat.program.ir import (
    FUNCTIONS,
    Axes,
    Constant,
    Input,
    Join,
    Label,
    Lookup,
    Map,
    Noise,
    Pairs,
    Placed,
    Size,
    Softmax,
    Sum,
    Term,
    Total,
    flat,
)
from fastgat.program.labels import Opaque, broadcast, new_axis, regrouped, through_view
from fastgat.program.simplify import cast, sliced
from fastgat.program.sizes import canonical, estimate, is_symbolic, same, size_of
from fastgat.program.trace import GATHERS, PRODUCTS, SCATTERS, VIEWS, Value

_RENAMED = {
    **{f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("not", "and", "or")},
    "true_divide": "div",
}
# These functions' derivatives are finite everywhere, so they may move to the nodes. Any other could give a
# NaN gradient on a node that no edge reads.
_HARMLESS = frozenset(("add", "sub", "mul", "neg", "relu", "leaky_relu", "tanh", "sigmoid", "elu", "gelu"))
_LOG = torch.ops.aten.log.default
_SLICES = ("select", "slice", "unbind", "split", "split_with_sizes")


@dataclasses.dataclass(frozen=True)
class Scatter:
    """Any spelling of `base.index_reduce(axis, index, source, kind)`."""

    base: Value
    axis: int
    index: Value
    source: Value
    kind: str
    includes_base: bool = True


def scatter_of(value: Value) -> Scatter | None:
    name, args = value.name, value.args
    if name == "index_put":
        indices = [(axis, index) for axis, index in enumerate(args[1]) if index is not None]
        is_sum = args[3] and len(indices) == 1 and indices[0][1].dtype != torch.bool
        return Scatter(args[0], *indices[0], args[2], "sum") if is_sum else None
    if name not in SCATTERS or not isinstance(args[3], Value) or not value.shape:
        return None
    places = args[0], args[1] % len(value.shape), args[2], args[3]
    if name in ("scatter_reduce", "index_reduce"):
        return Scatter(*places, args[4].replace("amax", "max"), args[5])
    is_sum = {"index_add": args[4:] == (1,), "scatter_add": True, "scatter": args[4:] == ("add",)}[name]
    return Scatter(*places, "sum") if is_sum else None


class Reading:
    """One attempt to read values as terms over `pairs`. It raises `labels.Split` where it must start again.

    To read through a value is to make a term of its operation, and not an `Input`. `spine` holds the values
    from the result down to the sum over the edges, which is the last of them. `kept` holds those that must
    stay inputs. `made` keeps labels from one attempt to the next.
    """

    def __init__(self, pairs: Pairs, spine: Sequence[Value], kept: set[Value], made: dict[Any, Any]) -> None:
        self.pairs, self.spine, self.kept, self.made = pairs, spine, kept, made
        self.terms: dict[tuple[Value, Axes], Term] = {}  # of the values that were read through
        self.sources: dict[Term, Value] = {}
        # Values over the edges, with their axes. A total of one of these is read through too.
        self.on_edges: dict[Value, Axes] = {}
        self._selections: dict[Label, tuple[Term, Axes]] = {}

    def axis(self, key: Any, size: Size) -> tuple[Label, ...]:
        """The labels of an axis that the result does not have."""
        if key not in self.made:
            self.made[key] = new_axis(size)
        return flat(label.atoms() for label in self.made[key])

    def read(self, value: Value, axes: Axes) -> Term:
        if value.constant is not None:
            for operand in value.operands:  # what it was made from counts as read through too
                if operand.constant is not None:
                    self.read(operand, ())
            return self.terms.setdefault((value, axes), Constant(value.constant, value.dtype))
        if (term := self.terms.get((value, axes))) is not None:
            return term
        if self._is_read_through(value, axes):
            known = len(self.terms)
            try:
                term = self.terms[value, axes] = self._rule(value)(value, axes)
            except Opaque:
                self.terms = dict(list(self.terms.items())[:known])
        if term is None:
            is_whole = all(same(size_of(group), size) for group, size in zip(axes, value.shape, strict=True))
            is_selected = not self._selections.keys().isdisjoint(flat(axes))
            if not self._is_at_hand(value) or value in self.spine or is_selected or not is_whole:
                raise Opaque(value)
            term = Input(value, axes, value.dtype)
        if self.pairs.own <= set(flat(axes)) and (
            value.is_learned or value.is_gathered or value.is_normalised
        ):
            self.on_edges.setdefault(value, axes)
            self.on_edges.setdefault(value.under_views(), ())
        self.sources.setdefault(term, value)
        return term

    def _is_at_hand(self, value: Value) -> bool:
        """Whether an FX node gives the value, and nothing has edited it by the time of the result."""
        return value.holder is not None and value.lasts_until >= self.spine[0].position

    def _is_read_through(self, value: Value, axes: Axes) -> bool:
        if not value.name or value in self.kept or value.mode != self.spine[0].mode:
            return False
        if value.holder is None or value in self.spine or not value.reduced.isdisjoint(self.on_edges):
            return True
        labels = set(flat(axes))
        # So that two views of one index become the same term.
        if value.name in VIEWS and not value.dtype.is_floating_point:
            return True
        if self.pairs.edge is not None:
            return self.pairs.edge in labels and (value.is_gathered or value.is_learned)
        return self.pairs.own <= labels or not labels.isdisjoint(self._selections)

    def _rule(self, value: Value) -> Callable[[Value, Axes], Term]:
        name = value.name
        if name in VIEWS:
            return self._slice if name in _SLICES else self._view
        if value.is_pointwise:
            return self._pointwise
        if name in PRODUCTS:
            return self._product
        if name in GATHERS or name == "embedding":
            return self._gather
        if name in SCATTERS:
            return self._scatter if scatter_of(value) else self._assignment
        if name in ("sum", "mean", "max", "amax", "logsumexp") and not value.result_index:
            return self._reduction
        if name in ("_softmax", "_log_softmax"):
            return self._softmax
        if name in ("cat", "stack"):
            return self._join
        raise Opaque(value)

    def _view(self, value: Value, axes: Axes) -> Term:
        term = self.read(value.args[0], through_view(value, axes))
        return (
            Map("detach", (term,), term.dtype)
            if value.name == "detach" and value.args[0].needs_grad
            else term
        )

    def _slice(self, value: Value, axes: Axes) -> Term:
        source, name, args = value.args[0], value.name, value.args
        axis = args[2 if name.startswith("split") else 1] % len(source.shape)
        size, is_dropped = source.shape[axis], name in ("select", "unbind")
        own, after = ((), axes[axis:]) if is_dropped else (axes[axis], axes[axis + 1 :])
        if same(size_of(own), size):
            return self.read(source, (*axes[:axis], own, *after))
        start = {
            "select": lambda: args[2],
            "slice": lambda: (args[2] or 0) if args[4] == 1 else None,
            "unbind": lambda: value.result_index,
            "split": lambda: value.result_index * args[1],
            "split_with_sizes": lambda: sum(args[1][: value.result_index]),
        }[name]()
        if (
            not isinstance(start, int)
            or (is_symbolic(size) and (start < 0 or any(is_symbolic(label.size) for label in own)))
            or len(own) > 1
            or not self.pairs.own.isdisjoint(own)
        ):
            raise Opaque(value)
        whole = self.axis((value, axes), size)
        if len(whole) > 1:
            raise Opaque(value)
        term = self.read(source, (*axes[:axis], whole, *after))
        return sliced(term, whole[0], max(start + size, 0) if start < 0 else start, own[0] if own else None)

    def _operand(self, arg: Any, axes: Axes, dtype: torch.dtype) -> Term:
        if isinstance(arg, Value):
            return self.read(arg, broadcast(axes, arg.shape))
        if not isinstance(arg, (int, float, *_dynamo.SYMBOLIC)):
            raise Opaque(arg)
        return Constant(canonical(_dynamo.expression(arg)), dtype)

    def _pointwise(self, value: Value, axes: Axes) -> Term:
        name, args, dtype = _RENAMED.get(value.name, value.name), value.args, value.dtype

        def term(arg: Any) -> Term:
            return self._operand(arg, axes, dtype)

        def numbers(*args: Any) -> tuple[Term, ...]:
            return tuple(cast(term(arg), dtype) for arg in args)

        if name == "_to_copy":
            if args[0].fake.device != value.fake.device:
                raise Opaque(value)
            return cast(term(args[0]), dtype)
        if name == "dropout":
            return Map("mul", (term(args[0]), Noise(value, args[1], self._unselected(axes), dtype)), dtype)
        if name in ("masked_fill", "fill_data"):
            chosen = term(args[1]), *numbers(args[2], args[0])
            return Map(name.replace("masked_fill", "where"), chosen, dtype)
        if name == "where":
            return Map(name, (term(args[0]), *numbers(*args[1:])), dtype)
        is_logic = name in ("not", "and", "or")
        if dtype.is_floating_point and name in ("add", "sub", "rsub") and args[2] == 1:
            result = Map(name.removeprefix("r"), numbers(*args[1::-1] if name == "rsub" else args[:2]), dtype)
        elif dtype.is_floating_point and name == "reciprocal":
            result = Map("div", numbers(1, args[0]), dtype)
        elif dtype.is_floating_point and name in FUNCTIONS and len(args) < 3:
            result = Map(name, numbers(*args), dtype)
        elif dtype == torch.bool and name in FUNCTIONS and (is_logic or name not in ("add", "mul")):
            result = Map(name, numbers(*args) if is_logic else tuple(map(term, args)), dtype)
        else:
            every = [term(arg) if isinstance(arg, (Value, *_dynamo.SYMBOLIC)) else arg for arg in args]
            names = _dynamo.keywords_of(value.op)
            positional, named = every[: len(every) - len(names)], every[len(every) - len(names) :]
            if value.op is None or any(isinstance(arg, Term) for arg in named):
                raise Opaque(value)
            result = Map(
                value.name, tuple(positional), dtype, value.op, tuple(zip(names, named, strict=True))
            )
        is_scaling = name == "div" and isinstance(result.args[1], Constant)
        if self.pairs.edge in flat(axes) and value.needs_grad and not (name in _HARMLESS or is_scaling):
            return dataclasses.replace(result, also=self.pairs.own)
        return result

    def _unselected(self, axes: Axes) -> tuple[Label, ...]:
        return flat(flat(self._selections[k][1]) if k in self._selections else (k,) for k in flat(axes))

    def _summed(self, value: Value, axes: Axes, axis: int, size: Size) -> tuple[Label, ...]:
        """The labels of an axis that `value` reduces: the end of the edges that it lacks, or new ones."""
        missing = self.pairs.own - set(flat(axes))
        if value is self.spine[-1]:
            return self.axis((value, axis), size)
        if self.pairs.edge is None and len(missing) == 1 and same(size, size_of(missing)):
            return tuple(missing)
        is_over_nodes = is_symbolic(size) and any(
            same(size, end.size) for end in (self.pairs.i, self.pairs.j)
        )
        if is_over_nodes or (missing and value.holder is not None and not self._selections):
            raise Opaque(value)
        return self.axis((value, axes, axis), size)

    def _reduced(self, kind: str, term: Term, over: tuple[Label, ...]) -> Term:
        ends = [label for label in over if label in self.pairs.own]
        channels = tuple(label for label in over if label not in ends)
        if len(ends) > 1 or (channels and kind != "sum") or not set(over) <= term.labels:
            raise Opaque(term)
        term = Total(term, kind, self.pairs.other(ends[0]), self.pairs) if ends else term
        return Sum(term, channels) if channels else term

    def _reduction(self, value: Value, axes: Axes) -> Term:
        source, kind = value.args[0], value.name.replace("amax", "max")
        dims = value.args[1] if len(value.args) > 2 else None
        if not value.dtype.is_floating_point:
            raise Opaque(value)
        if dims is None or dims == []:
            if kind != "max" or not self.on_edges.get(source):
                raise Opaque(value)
            return Total(self.read(source, self.on_edges[source]), kind, None, self.pairs)
        dims = sorted(dim % len(source.shape) for dim in ([dims] if isinstance(dims, int) else dims))
        own, over = list(axes), []
        for dim in dims:
            over.append(self._summed(value, axes, dim, source.shape[dim]))
            own[dim : dim + (len(value.shape) == len(source.shape))] = over[-1:]
        term = cast(self.read(source, tuple(own)), value.dtype)
        if kind != "mean":
            return self._reduced(kind, term, flat(over))
        count = Constant(size_of(flat(over)), value.dtype)
        return Map("div", (self._reduced("sum", term, flat(over)), count), value.dtype)

    def _product(self, value: Value, axes: Axes) -> Term:
        has_bias = value.name in ("addmm", "baddbmm")
        left, right = value.args[has_bias : has_bias + 2]
        if not value.dtype.is_floating_point or (has_bias and value.args[3:] != (1, 1)):
            raise Opaque(value)
        # A product that widens the edges' own features goes into the program. One that narrows them stays
        # with torch, which is faster at it, and whose result is the smaller tensor.
        is_narrowed = estimate(left.shape[-1]) >= estimate(value.shape[-1] if len(right.shape) > 1 else 1)
        if self.pairs.edge in flat(axes) and not value.is_gathered and is_narrowed:
            raise Opaque(value)
        inner = self._summed(value, axes, 0, left.shape[-1])
        rows, columns = (axes, ()) if len(right.shape) == 1 else (axes[:-1], axes[-1:])
        factors = self.read(left, (*rows, inner)), self.read(right, (*axes[:-2], inner, *columns))
        term = self._reduced("sum", Map("mul", factors, value.dtype), inner)
        bias = [self._operand(value.args[0], axes, value.dtype)] if has_bias else []
        return Map("add", (term, *bias), value.dtype) if bias else term

    def _softmax(self, value: Value, axes: Axes) -> Term:
        along = axes[value.args[1]]
        if self.pairs.edge is not None or len(along) != 1 or along[0] not in self.pairs.own:
            raise Opaque(value)
        scores, keep = self.read(value.args[0], axes), self.pairs.other(along[0])
        weights = Softmax(scores, keep, self.pairs)
        return weights if value.name == "_softmax" else Map("log", (weights,), value.dtype, _LOG)

    def _join(self, value: Value, axes: Axes) -> Term:
        parts, axis = value.args[0], value.args[1] % len(axes)
        if len(parts) == 1:
            return self.read(parts[0], axes if value.name == "cat" else (*axes[:axis], *axes[axis + 1 :]))
        joined = axes[axis]
        if len(joined) != 1 or is_symbolic(joined[0].size) or joined[0] in self.pairs.own:
            raise Opaque(value)
        terms, own = [], []
        for k, part in enumerate(parts):
            labels = () if value.name == "stack" else self.axis((value, axes, k), part.shape[axis])
            if len(labels) > 1 or len(part.shape) != len(axes) - (value.name == "stack"):
                raise Opaque(value)
            middle = () if value.name == "stack" else (labels,)
            terms.append(cast(self.read(part, (*axes[:axis], *middle, *axes[axis + 1 :])), value.dtype))
            own.append(labels[0] if labels else None)
        return Join(tuple(terms), tuple(own), joined[0], value.dtype)

    def _gather(self, value: Value, axes: Axes) -> Term:
        name, (source, *args) = value.name, value.args
        if name == "index":
            given = [(axis, index) for axis, index in enumerate(args[0]) if index is not None]
            if len(given) != 1:
                raise Opaque(value)
            axis, index = given[0]
        else:
            axis, index = (0, args[0]) if name == "embedding" else (args[0] % len(source.shape), args[1])
        if index.dtype == torch.bool:
            return self._selection(value, axes, axis, index)
        stop = axis + (1 if name == "gather" else len(index.shape))
        ids = self.read(index, axes if name == "gather" else axes[axis:stop])
        if name != "embedding" and axes[axis:stop] == ((self.pairs.edge,),) and ids.labels == self.pairs.own:
            end = self._end(ids, source.shape[axis], not source.reduced.isdisjoint(self.on_edges))
            return self.read(source, (*axes[:axis], (end,), *axes[stop:]))
        row = self.axis((value, axes), source.shape[0])
        # `scale_grad_by_freq`, which counts the ids of all pairs.
        is_counted = name == "embedding" and args[2]
        if name == "gather" or axis or len(row) != 1 or not self._is_at_hand(source) or is_counted:
            raise Opaque(value)
        table = Input(source, (row, *axes[stop:]), source.dtype)
        return Lookup(ids, table, row[0], tuple(args[1:]) if name == "embedding" else None, value.dtype)

    def _end(self, ids: Term, size: Size, is_total: bool) -> Label:
        """The label of the nodes that `ids` index.

        A total over these edges is on that end whatever its `size`.
        """
        for label, known in self.pairs.indices.items():
            if known == ids and (is_total or same(label.size, size)):
                return label
        label = Label(size)
        self.pairs.indices[label] = ids
        return label

    def _scatter(self, value: Value, axes: Axes) -> Term:
        found, edge = scatter_of(value), self.pairs.edge
        assert found is not None
        if edge is None or len(axes[found.axis]) != 1 or found.kind not in ("sum", "max", "mean"):
            raise Opaque(value)
        (keep,), own = axes[found.axis], (*axes[: found.axis], (edge,), *axes[found.axis + 1 :])
        is_by_row = value.name.startswith("index")
        if len(found.index.shape) != (1 if is_by_row else len(own)) or len(found.source.shape) != len(own):
            raise Opaque(value)
        ids = self.read(found.index, ((edge,),) if is_by_row else own)
        if value is self.spine[-1]:
            self.pairs.indices.setdefault(keep, ids)
        if ids.labels != {edge} or self.pairs.indices.get(keep) != ids:
            raise Opaque(value)
        source = self.read(found.source, own)
        total: Term = Total(source, "max" if found.kind == "max" else "sum", keep, self.pairs)
        base, neutral = found.base.constant, -math.inf if found.kind == "max" else 0
        if base is not None:
            self.read(found.base, axes)  # so that it counts as read through
        if found.kind == "mean":
            if found.includes_base or base != 0:
                raise Opaque(value)
            count = Total(Constant(1.0, value.dtype), "sum", keep, self.pairs)
            least = Map("clamp_min", (count, 1), value.dtype, torch.ops.aten.clamp_min.default)
            return Map("div", (total, least), value.dtype)
        if value is self.spine[-1]:  # whoever calls the program adds the base
            is_alone = base == 0 and not found.includes_base
            if not (is_alone or (found.kind == "sum" and found.includes_base)):
                raise Opaque(value)
        elif found.includes_base and base != neutral:
            if base is None or found.kind != "max":
                return Map("add", (total, self.read(found.base, axes)), value.dtype)
            return Map("clamp_min", (total, base), value.dtype, torch.ops.aten.clamp_min.default)
        return total

    def _assignment(self, value: Value, axes: Axes) -> Term:
        """`base[mask] = values`, where the values are one number, or have a row for each pair of the mask."""
        if value.name != "index_put" or value.args[3] or self.pairs.edge is not None:
            raise Opaque(value)
        base, (*skipped, mask), values = value.args[:3]
        if any(skipped) or mask is None or mask.dtype != torch.bool:
            raise Opaque(value)
        start, stop = len(skipped), len(skipped) + len(mask.shape)
        condition, place = self.read(mask, axes[start:stop]), stop - len(axes) - 1
        if values.shape and not values.is_selected:
            if start or len(values.shape) != -place or not self._is_at_hand(values):
                raise Opaque(value)
            placed = Placed(values, axes, values.dtype, condition)
            return Map("where", (condition, placed, self.read(base, axes)), value.dtype)
        selected = self.axis((value, axes), values.shape[place] if len(values.shape) >= -place else 1)
        self._selections.update(dict.fromkeys(selected, (condition, axes[start:stop])))
        chosen = self._operand(values, (*axes[:start], selected, *axes[stop:]), value.dtype)
        return Map("where", (condition, cast(chosen, value.dtype), self.read(base, axes)), value.dtype)

    def _selection(self, value: Value, axes: Axes, axis: int, mask: Value) -> Term:
        """`source[mask]`, on its way to an assignment through the same mask."""
        condition, own = (
            self._selections.get(axes[axis][0], (None, ())) if len(axes[axis]) == 1 else (None, ())
        )
        if condition is None or self.read(mask, own := regrouped(flat(own), mask.shape)) != condition:
            raise Opaque(value)
        return self.read(value.args[0], (*axes[:axis], *own, *axes[axis + 1 :]))
