"""Computing terms: on all pairs, or on the edges alone."""

import copy
import functools
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.graph import Graph, as_graph
from fastgat.ops import aggregate
from fastgat.swap.deferral.nodes import Unfusable
from fastgat.swap.fusion.form import Form
from fastgat.swap.fusion.terms import Label, Leaf, Term, from_groups, product, size_of

_ELEMENTS_AT_ONCE = 1 << 15


class AllPairs:
    """A term keeps its labels. `batch` holds those of the lanes in which the graph differs."""

    def __init__(self, form: Form, graph: Graph | None = None, batch: Sequence[Label] = ()) -> None:
        self.form, self.graph, self.batch = form, graph, list(batch)
        self.known: dict[Term, Leaf] = {}
        # How the operators' axes of nodes and of edges are made of labels.
        self.sources: list[list[Label]] = [self.batch, [form.j]]
        self.targets: list[list[Label]] = [self.batch, [form.i]]
        self.pairs: list[list[Label]] = [self.batch, [form.i], [form.j]]

    def value(self, term: Term) -> Leaf:
        if (leaf := self.known.get(term)) is None:
            leaf = self.known[term] = getattr(self, f"_{term.kind}", self._other)(term)
        return leaf

    def on_pairs(self, leaf: Leaf) -> Leaf:
        return leaf

    def write(self, leaf: Leaf, whole: Leaf, is_edge: Leaf | None = None) -> None:
        """Copy values on the edges into a tensor that has the labels of the formula."""
        values = leaf.aligned(whole.order)
        whole.tensor.copy_(
            values if is_edge is None else values.where(is_edge.aligned(whole.order), whole.tensor)
        )

    def without_values(self) -> "AllPairs":
        """For `write` alone, at a time when the formula is gone."""
        twin = copy.copy(self)
        del twin.form, twin.known
        return twin

    def _leaf(self, term: Any) -> Leaf:
        return self.on_pairs(term) if self.form.side(term) == "ij" else term

    def _other(self, term: Term) -> Leaf:
        """On listed edges, a term for each edge and head is small, and can be computed as it was written."""
        if (
            term.node is None
            or not self.form.edge_labels
            or any(k.stands_for for ks in term.axes for k in ks)
        ):
            raise Unfusable("the weights need a second pass over all pairs", term.node)
        return self._leaf(from_groups(term.node.real(), *term.axes))

    def _values(self, term: Term) -> tuple[list[Any], list[Label]]:
        """Of its arguments, and an order of all their labels that suits the largest."""
        args = [self.value(arg) if isinstance(arg, Term) else arg for arg in term.args]
        if self.form.side(term) == "ij":
            args = [self.on_pairs(arg) if type(arg) is Leaf else arg for arg in args]
        leaves = sorted((arg for arg in args if type(arg) is Leaf), key=lambda leaf: -len(leaf.order))
        return args, list(dict.fromkeys(label for leaf in leaves for label in leaf.order))

    def _map(self, term: Term) -> Leaf:
        args, order = self._values(term)
        tensors = [arg.aligned(order) if type(arg) is Leaf else arg for arg in args]
        if term.name == "masked_fill":  # its value may not be expanded, and its input must be
            tensors[0] = tensors[0].expand([label.size for label in order])
        return Leaf(term.run(*tensors).to(term.dtype), order)

    def _lookup(self, term: Term) -> Leaf:
        ids, table = self.value(term.args[0]), term.args[1]
        rows = term.run(
            ids.tensor, table.tensor.flatten(1) if len(table.order) > 1 else table.tensor[:, None]
        )
        return from_groups(rows, ids.order, table.order[1:])

    def _join(self, term: Term) -> Leaf:
        (joined, own), (args, order) = term.over, self._values(term)
        shared = [[label] for label in order if all(label not in labels for labels in own)]
        parts = [arg.arranged(*shared, labels) for arg, labels in zip(args, own, strict=True)]
        return from_groups(torch.cat(parts, -1), *shared, [joined])

    def _sum(self, term: Term) -> Leaf:
        args, order = self._values(term)
        kept, over = [k for k in order if k not in term.over], [k for k in order if k in term.over]
        args.sort(key=lambda leaf: -leaf.tensor.numel())
        tensors = [arg.tensor.to(term.dtype) for arg in args]
        if len(args) == 2 and args[1].labels == set(over) and args[0].labels == set(order):
            out = args[0].arranged(*[[k] for k in kept], over).to(term.dtype) @ args[1].arranged(over).to(
                term.dtype
            )
        elif args[0].labels == set(order):
            out = functools.reduce(torch.mul, [arg.aligned(kept + over) for arg in args])
            out = out.sum(tuple(range(len(kept), len(order)))) if over else out
        else:
            letters = dict(zip(order, string.ascii_letters, strict=False))
            spell = [
                "".join(letters[label] for label in labels) for labels in (*[arg.order for arg in args], kept)
            ]
            out = torch.einsum(f"{','.join(spell[:-1])}->{spell[-1]}", *tensors)
        copies = size_of(label for label in term.over if label not in over)
        return Leaf((out if copies == 1 else out * copies).to(term.dtype), kept)

    def _noise(self, term: Any) -> Leaf:
        return self._leaf(from_groups(term.node.factors(), *term.axes))


class Rows(AllPairs):
    """All pairs of some of the targets, which get the label `rows`."""

    def __init__(self, form: Form, start: int, count: int) -> None:
        super().__init__(form)
        self.start, self.rows = start, Label(count)

    def _leaf(self, term: Any) -> Leaf:
        return term.narrowed(self.form.i, self.start, self.rows)


class Edges(AllPairs):
    """A term that depends on both ends has the label `edge` in place of those of nodes and of `batch`."""

    def __init__(
        self,
        form: Form,
        edge: Label,
        indices: dict[Label, Tensor],
        graph: Graph | None,
        batch: Sequence[Label] = (),
    ) -> None:
        super().__init__(form, graph, batch)
        self.edge, self.indices = edge, indices
        self.sources, self.targets, self.pairs = [[*batch, form.j]], [[*batch, form.i]], [[edge]]
        # For each edge, the number of its source and of its target among those of all samples.
        self.ends = {form.j: indices[form.j], form.i: indices[form.i]}

    @staticmethod
    def listed(form: Form, edge: Label, indices: dict[Label, Tensor]) -> "Edges":
        src, dst = indices[form.j], indices[form.i]
        try:
            graph = as_graph(torch.stack([src, dst]), form.j.size, form.i.size)
        except (ValueError, IndexError):
            raise Unfusable("an index is negative or out of range") from None
        return Edges(form, edge, indices, graph)

    @staticmethod
    def of_mask(form: Form, mask: Graph, batch: Sequence[Label]) -> "Edges":
        edge_index, samples = mask.edge_index, size_of(batch)
        src, dst = edge_index
        indices = (
            {form.j: src % form.j.size, form.i: dst % form.i.size} if batch else {form.j: src, form.i: dst}
        )
        sample = dst // form.i.size if batch else dst
        for label in reversed(batch):
            indices[label], sample = sample % label.size, sample // label.size
        graph = as_graph(edge_index, samples * form.j.size, samples * form.i.size)
        edges = Edges(form, Label(len(src)), indices, graph, batch)
        edges.ends = {form.j: src, form.i: dst}
        return edges

    def on_pairs(self, leaf: Leaf) -> Leaf:
        indexed = [label for label in leaf.order if label in self.indices]
        if not indexed:
            return leaf
        rest = [label for label in leaf.order if label not in self.indices]
        tensor = leaf.aligned(indexed + rest)
        if len(indexed) == 1:
            return Leaf(tensor.index_select(0, self.indices[indexed[0]]), [self.edge, *rest])
        return Leaf(tensor[tuple(self.indices[label] for label in indexed)], [self.edge, *rest])

    def write(self, leaf: Leaf, whole: Leaf, is_edge: Leaf | None = None) -> None:
        if self.edge in whole.labels:
            return super().write(leaf, whole)
        indexed = [label for label in whole.order if label in self.indices]
        rest = [label for label in whole.order if label not in self.indices]
        whole.aligned(indexed + rest)[tuple(self.indices[k] for k in indexed)] = leaf.aligned(
            [self.edge, *rest]
        )
        return None

    def _sum(self, term: Term) -> Leaf:
        """A dot product of a target's channels with a source's needs no row of channels for each edge."""
        sides = [self.form.side(arg) for arg in term.args]
        if "ij" in sides or not {"i", "j"} <= set(sides):
            return super()._sum(term)
        lanes = [label for label in self.form.lanes if label in term.labels and label not in self.batch]
        if not term.labels <= {*self.indices, *lanes}:
            return super()._sum(term)
        rows = [
            self.value(product([arg for arg, side in zip(term.args, sides, strict=True) if side in own]))
            .arranged(*nodes, lanes, term.over)
            .to(term.dtype)
            for own, nodes in ((("i", ""), self.targets), (("j",), self.sources))
        ]
        dots = _EdgeDots.apply(*[t.clone() for t in rows], self.ends[self.form.i], self.ends[self.form.j])
        return from_groups(dots, [self.edge], lanes)

    def _noise(self, term: Any) -> Leaf:
        """Drawn for the edges alone, if each has its own."""
        node, axes = term.node, term.axes
        if self.edge in term.labels or not term.labels >= set(self.indices) or node.noise is not None:
            return super()._noise(term)
        order = [self.edge, *[label for labels in axes for label in labels if label not in self.indices]]
        ones = torch.ones([label.size for label in order], dtype=node.dtype, device=node.device)
        drawn, writer = Leaf(node.run(ones), order), self.without_values()
        node.draws.append(lambda noise: writer.write(drawn, from_groups(noise, *axes)))
        return drawn


class _EdgeDots(torch.autograd.Function):
    """(left[dst] * right[src]).sum(-1) of rows [N, H, C], for some edges at a time."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, dst: Tensor, src: Tensor) -> Tensor:
        ctx.save_for_backward(left, right, dst, src)
        step = max(_ELEMENTS_AT_ONCE // left[0].numel(), 64)
        blocks = zip(dst.split(step), src.split(step), strict=True)
        dots = [left.index_select(0, i).mul_(right.index_select(0, j)).sum(-1) for i, j in blocks]
        return torch.cat(dots).to(left.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        left, right, dst, src = ctx.saved_tensors
        grads = []
        for rows, edges, count in ((right, (src, dst), len(left)), (left, (dst, src), len(right))):
            graph = as_graph(torch.stack(edges), len(rows), count)
            grads.append(aggregate(rows, graph, "sum", edge_weight=grad, heads=True))
        return *grads, None, None
