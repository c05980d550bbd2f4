"""From deferred operations to a formula. Labels are handed down from the result to the real tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.swap.deferral.nodes import Cell, Node, Unfusable, real, without_repeats
from fastgat.swap.fusion.terms import (
    Axes,
    Label,
    Leaf,
    Term,
    factors,
    from_groups,
    mapped,
    quotient,
    summands,
    total,
)


class _Split(Exception):
    """A label has got parts."""


class Reading:
    """`term` is the formula of `root`, whose axes are `axes`."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self._labels: dict[Any, Label] = {}
        while True:
            self._terms: dict[Any, Term] = {}
            self._dropouts: set[int] = set()
            # On listed edges: their own label, and the index that leads from them to each label of nodes.
            self.edge = Label(root.pairs.total) if root.pairs.is_listed else None
            self.indices: dict[Label, Tensor] = {}
            # On all pairs: the label of the nodes that the result is summed over.
            self.summed: Label | None = None
            self.axes = tuple(self._fresh(axis, size) for axis, size in enumerate(root.shape))
            try:
                self.term = self._read(root, self.axes)
                return
            except _Split as split:
                label, view = split.args
                if not any(label in own.lineage() for own in self._labels.values()):
                    raise Unfusable("a view splits an axis of nodes or edges", view) from None

    def _fresh(self, key: Any, size: int) -> tuple[Label, ...]:
        return () if size == 1 else self._labels.setdefault(key, Label(size)).atoms()

    def _read(self, operand: Any, axes: Axes) -> Any:
        if type(operand) not in (Node, Cell):
            return operand
        if (term := self._terms.get(key := (id(operand), axes))) is None:
            if type(operand) is Cell or operand.value is not None:
                term = _leaf(operand.real(), axes)
            else:
                term = getattr(self, f"_{operand.kind}", self._other)(operand, axes)
                if operand.kind != "constant" and _cuts_gradient(operand):
                    term = mapped("detach", Tensor.detach, [term], term.dtype)
                if term.node is None and type(term) is not Leaf:
                    term.node, term.axes = operand, axes
            self._terms[key] = term
        return term

    def _broadcast(self, operand: Any, axes: Axes) -> Any:
        if type(operand) not in (Node, Cell):
            return operand
        own = zip(axes[len(axes) - len(operand.shape) :], operand.shape, strict=True)
        return self._read(operand, tuple(() if size == 1 else labels for labels, size in own))

    def _other(self, node: Node, axes: Axes) -> Term:
        return Term(
            "other", (), [label.stands_for or label for labels in axes for label in labels], node.dtype
        )

    def _pointwise(self, node: Node, axes: Axes) -> Term:
        args = [self._broadcast(operand, axes) for operand in node.operands]
        term = mapped(node.detail, node.run, args, node.dtype)
        if term.labels or any(type(arg) is not Leaf for arg in term.terms):
            return term
        return Leaf(node.run(*[arg.tensor if type(arg) is Leaf else arg for arg in args]).to(node.dtype), ())

    def _constant(self, node: Node, axes: Axes) -> Term:
        return Leaf(node.detail, ())

    def _dropout(self, node: Node, axes: Axes) -> Term:
        if node.noise is not None or node.draws:
            noise: Term = _leaf(node.factors(), axes)
        elif id(node) in self._dropouts:
            raise Unfusable("the result of one dropout is used with its axes in two orders", node)
        else:
            self._dropouts.add(id(node))
            noise = Term("noise", (), self._other(node, axes).labels, node.dtype, node=node, axes=axes)
        return mapped("mul", torch.mul, (self._read(node.operands[0], axes), noise), node.dtype)

    def _view(self, node: Node, axes: Axes) -> Term:
        strided = []
        for labels, parts in zip(axes, node.detail, strict=True):
            groups = (labels,) if len(parts) == 1 else _cut(labels, [size for size, _ in parts], node)
            strided += [
                (stride, group) for group, (_, stride) in zip(groups, parts, strict=True) if stride and group
            ]
        strided.sort(key=lambda part: -part[0])
        source = node.operands[0]
        return self._read(
            source, _cut([label for _, group in strided for label in group], source.shape, node)
        )

    _repeat = _view

    def _cat(self, node: Node, axes: Axes) -> Term:
        axis = node.detail
        if len(axes[axis]) != 1:
            raise Unfusable("a concatenated axis is split again", node)
        own = [self._fresh((id(node), k), part.shape[axis]) for k, part in enumerate(node.operands)]
        parts = [self._read(part, _with(axes, axis, at)) for part, at in zip(node.operands, own, strict=True)]
        labels = frozenset().union(*[part.labels - set(at) for part, at in zip(parts, own, strict=True)])
        return Term("join", parts, labels | set(axes[axis]), node.dtype, over=(axes[axis][0], own))

    def _lookup(self, node: Node, axes: Axes) -> Term:
        ids, table = node.operands
        rank, rows = len(ids.shape), (Label(table.shape[0]),)
        args = self._read(ids, axes[:rank]), from_groups(real(table), rows, *axes[rank:])
        return Term("lookup", args, args[0].labels | (args[1].labels - set(rows)), node.dtype, run=node.run)

    def _label_of(self, index: Tensor) -> Label | None:
        for label, known in self.indices.items():
            is_same = known.data_ptr() == index.data_ptr() and known.stride() == index.stride()
            if is_same if index.is_meta else is_same or torch.equal(known, index):
                return label
        return None

    def _gather(self, node: Node, axes: Axes) -> Term:
        table, index = node.operands[0], real(node.operands[1])
        if axes[node.detail] != (self.edge,):
            return _leaf(node.real(), axes)
        rows = table.shape[node.detail]
        if (label := self._label_of(index)) is None:
            self.indices[label := Label(rows)] = index
        own = label if rows == label.size else Label(rows, label)
        return self._read(table, _with(axes, node.detail, (own,) if rows > 1 else ()))

    def _scatter(self, node: Node, axes: Axes) -> Term:
        (axis, kind), (base, index, source) = node.detail, node.operands
        if self.edge is None or source.shape[axis] != self.edge.size or len(axes[axis]) != 1:
            return self._other(node, axes)
        label = axes[axis][0].stands_for or axes[axis][0]
        self.indices = self.indices or {label: real(index)}
        has_base = kind == "sum" and node is not self.root and not is_zero(base)
        if self._label_of(real(index)) is not label or has_base or kind == "other":
            return self._other(node, axes)
        inner = self._read(source, _with(axes, axis, (self.edge,)))
        labels = inner.labels - {self.edge, *self.indices} | {label}
        return Term("total" if kind == "sum" else "max", [inner], labels, node.dtype, over=(), by=label)

    def _pair_label(self, node: Node, axis: Any, size: int, taken: Axes) -> tuple[Label, ...]:
        """For an axis that is reduced. One of nodes gets the label that the same nodes have outside."""
        if not node.is_reduced or size not in node.pairs.sizes:
            return self._fresh((id(node), axis), size)
        if self.edge is not None:
            return (self.edge,)
        if self.summed is None:
            self.summed = Label(size)
        used = [label for labels in taken for label in labels]
        known = (self.summed, *[label for labels in self.axes for label in labels])
        free = [label for label in known if label.size == size and label not in used]
        return (free[0],) if free else self._fresh((id(node), axis), size)

    def _contract(self, node: Node, axes: Axes) -> Term:
        inputs, output, summed, scale = node.detail
        labels = dict(zip(output, axes, strict=True))
        for letter, size in sorted(summed.items(), key=lambda item: -item[1]):
            labels[letter] = self._pair_label(node, letter, size, tuple(labels.values()))
        parts = [
            self._broadcast(operand, tuple(labels[letter] for letter in letters))
            for operand, letters in zip(node.operands, inputs, strict=False)
        ]
        over = [label for letter in summed for label in labels[letter]]
        if node.is_reduced:
            inner = quotient(parts, ())
            term = Term(
                "total", [inner], inner.labels - set(over), node.dtype, over=over, node=node, axes=axes
            )
        else:
            term = self._summed(parts, over, node)
        bias = [(1.0, self._broadcast(operand, axes)) for operand in node.operands[len(inputs) :]]
        return total([(scale, term), *bias])

    def _summed(self, parts: Sequence[Term], over: Sequence[Label], node: Node) -> Term:
        """A linear map of a concatenation or of a sum is applied to each part, which may be one node's."""
        flat = [factor for part in parts for factor in (factors(part)[0] if not factors(part)[1] else [part])]
        inner = [factor for factor in flat if type(factor) is not Leaf]
        weights: list[Any] = [factor for factor in flat if type(factor) is Leaf]
        nodes = {self.edge, self.summed, *self.indices}
        are_weights = all(
            label in over or not (label in nodes or label.size in node.pairs.sizes)
            for w in weights
            for label in w.labels
        )
        if (
            len(inner) == 1
            and weights
            and are_weights
            and inner[0].kind == "join"
            and inner[0].over[0] in over
        ):
            (joined, own), start, sums = inner[0].over, 0, []
            for part, labels in zip(inner[0].args, own, strict=True):
                if len(labels) > 1:
                    raise Unfusable("a concatenated axis merges others", node)
                piece = labels[0] if labels else Label(1)
                narrowed = [weight.narrowed(joined, start, piece) for weight in weights]
                sums.append(
                    (1.0, self._summed([part, *narrowed], [piece if k is joined else k for k in over], node))
                )
                start += piece.size
            return total(sums)
        if len(inner) == 1 and weights and are_weights and len(addends := summands(inner[0])) > 1:
            return total([(c, self._summed([addend, *weights], over, node)) for c, addend in addends])
        labels = frozenset().union(*[factor.labels for factor in flat]) - set(over)
        return Term("sum", flat, labels, node.dtype, over=over) if over else quotient(flat, ())

    def _max(self, node: Node, axes: Axes) -> Term:
        (reduced, keeps, _), source = node.detail, node.operands[0]
        own = iter(axes)
        inner: list[Any] = [
            next(own) if keeps or axis not in reduced else () for axis in range(len(source.shape))
        ]
        for axis in reduced:
            inner[axis] = self._pair_label(node, axis, source.shape[axis], tuple(inner))
        if not node.shape:  # with the labels that the same scores have elsewhere, they are known again
            origin = source.operands[0] if source.kind == "view" and source.value is None else source
            known = [
                own for key, own in self._terms if key == id(origin) and [*origin.shape] == [*source.shape]
            ]
            inner = list(known[0]) if known else inner
        term, over = self._read(source, tuple(inner)), [label for axis in reduced for label in inner[axis]]
        labels = term.labels - {*over, *(self.indices if self.edge in over else ())}
        return Term("max", [term], labels, node.dtype, over=over)

    def _softmax(self, node: Node, axes: Axes) -> Term:
        inner = self._read(node.operands[0], axes)
        return Term(
            "softmax", [inner], inner.labels | set(axes[node.detail]), node.dtype, over=axes[node.detail]
        )


def is_zero(operand: Any) -> bool:
    tensor = real(operand)
    return not tensor.requires_grad and (tensor.is_meta or not tensor.count_nonzero())


def _cuts_gradient(node: Node) -> bool:
    if node.requires_grad or not node.dtype.is_floating_point:
        return False
    return any(getattr(operand, "requires_grad", False) for operand in node.operands)


def _with(axes: Axes, axis: int, labels: tuple[Label, ...]) -> Axes:
    return (*axes[:axis], labels, *axes[axis + 1 :])


def _leaf(tensor: Tensor, axes: Axes) -> Leaf:
    if not tensor.requires_grad and 0 in tensor.stride():
        tensor = without_repeats(tensor)
        axes = tuple(labels if size > 1 else () for labels, size in zip(axes, tensor.shape, strict=True))
    leaf = from_groups(tensor, *axes)
    for label in leaf.order:
        if label.stands_for is not None:
            if label.size < label.stands_for.size:
                raise Unfusable("one index is used on tensors with different numbers of rows")
            leaf = leaf.narrowed(label, 0, label.stands_for)
    return leaf


def _cut(labels: Sequence[Label], sizes: Sequence[int], node: Node) -> Axes:
    """The labels in groups of these sizes."""
    rest, groups = list(labels), []
    for size in sizes:
        group = []
        while size > 1:
            label = rest.pop(0)
            if size % label.size:
                if label.size % size:
                    raise Unfusable("a view mixes the entries of different axes", node)
                label.parts = (Label(size), Label(label.size // size))
                raise _Split(label, node)
            group.append(label)
            size //= label.size
        groups.append(tuple(group))
    return tuple(groups)
