"""A program that is written on all pairs. Each call finds its mask, and takes the route that suits it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.reference.program import Edges, Reference
from fastgat.graph import Graph
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.program import edges, ir
from fastgat.program.bounds import Bounds
from fastgat.program.choice import Choosing, outermost
from fastgat.program.ir import (
    Axes,
    Constant,
    Input,
    Label,
    Noise,
    Pairs,
    Placed,
    Softmax,
    Sum,
    Term,
    Total,
    Unfusable,
    flat,
    holds,
    name_of,
    rewritten,
    walk,
)
from fastgat.program.masks import Masking, conjuncts, is_fixed, masking_of
from fastgat.program.run import StagedProgram
from fastgat.program.script import Array, Var, atoms
from fastgat.program.simplify import added, factors, multiplied, summands
from fastgat.program.tuned import NEEDS_SPARSE


class OnPairs(StagedProgram):
    """A program over all pairs, or over those that a mask leaves. `core` is its sum, or all of it."""

    def __init__(self, term: Term, axes: Axes, pairs: Pairs, device: torch.device) -> None:
        super().__init__(term, axes, pairs, device)
        self.core, *others = outermost(term, pairs)
        if others:
            raise Unfusable("the result is not one weighted sum")
        self.masking: Masking = masking_of(self.core, pairs)
        self.rows, self.columns = self.masking.rows, pairs.other(self.masking.rows)
        in_masks = frozenset().union(*[pairs.trailing(condition) for condition in self.masking.conditions])
        self.batch = Choosing.ordered(in_masks, self.masking.conditions)
        order = (*self.batch, self.rows, self.columns)
        for part in walk(self.core):
            if isinstance(part, Placed) and (
                conjuncts(part.condition) != self.masking.conditions or flat(part.axes)[: len(order)] != order  # type: ignore[arg-type]
            ):
                raise Unfusable("scores are written through a mask that is not the softmax's", part.source)
        self._find_mask = self._mask_script(edges.near_peak, self.masking.conditions)
        self._routes: dict[tuple[Any, ...], Callable[..., Tensor] | Unfusable] = {}
        self._additive = [own for own in self.masking.conditions if name_of(own) == "additive"]
        self._has_bias = self._mask_script(edges.bias_near_peak, self._additive) if self._additive else None
        has_mask = len(self.masking.conditions) > len(self._additive)
        # If a network scores each pair, the user's code is so costly that the engine gains at any density.
        self._has_network = any(
            isinstance(part, Sum) and any(pairs.side(own) == "ij" for own in factors(part.arg)[0])
            for part in walk(self.masking.term)
            if holds(part, Input) and not is_fixed(part)
        )
        may_list = self._has_network or self.masking.conditions
        routes = [self._route(False, has_mask, False, False)]
        routes += [self._route(True, bool(self.masking.conditions), False, False)] if may_list else []
        if all(isinstance(route, Unfusable) for route in routes):
            raise routes[-1]  # type: ignore[misc]

    def __call__(self, *inputs: Any) -> Tensor:
        mask, extra = self._find_mask(*inputs), None
        if mask is not None and mask.has_empty_rows:
            extra = self._on_empty_rows(mask, inputs)
        is_listed = mask is not None and edges.is_sparse(mask)
        drops_bias = not is_listed and self._has_bias is not None and self._has_bias(*inputs) is None
        route = self._route(is_listed, mask is not None, drops_bias, extra is not None)
        if isinstance(route, Unfusable) and self._has_network:
            route = self._route(True, mask is not None, False, extra is not None)
        if isinstance(route, Unfusable):
            raise Unfusable(route.reason, route.source)
        return route(mask, extra, *inputs)

    def _mask_script(
        self, additive: Callable[..., Any], conditions: Sequence[Term]
    ) -> Callable[..., Mask | None]:
        executor: Reference = self._executor(Reference)
        run, parts, order = executor.run, [], (*self.batch, self.rows, self.columns)
        for condition in conditions:
            own = [k for k in order if k in condition.labels or k is self.columns]
            shape = [run.size([label]) if label in own else 1 for label in order]
            if found := edges.packed_directly(condition, own):
                parts.append(run(edges.pack_input, executor.inputs[found[0].source], shape, *found[1:]))
                continue
            rows: edges.RowBlock = self._executor(edges.RowBlock, "start", "count")
            rows.rows, rows.run.sizes[self.rows] = self.rows, Var("count")
            is_additive = name_of(condition) == "additive"
            array = rows.value(condition.operands[0] if is_additive else condition)
            flags = rows.run.arranged(array, *[[label] if label in own else [] for label in order])
            test = rows.run.compiled(rows.run(additive, flags) if is_additive else flags)
            leaves = [part for part in walk(condition) if isinstance(part, Input)]
            owner = executor.inputs[
                max(leaves, key=lambda leaf: (not leaf.source.is_learned, len(leaf.labels))).source
            ]
            parts.append(run(edges.pack_rows, test, shape, owner, *self._variables))
        return run.compiled(run(edges.combined, parts, [run.size([label]) for label in order]))

    def _on(self, is_listed: bool, has_mask: bool) -> Choosing:
        executor: Choosing = self._executor(Choosing, "mask", "extra")
        run, executor.rows, executor.batch = executor.run, self.rows, self.batch if has_mask else ()
        if has_mask:
            executor.graph = run(edges.edges_of if is_listed else mask_graph, Var("mask"))
        if is_listed and not has_mask:
            executor.graph = run(_all_pairs, run.size([self.columns]), run.size([self.rows]), self.device)
            executor.edges, executor.is_all_pairs = Edges(Label(0), self.pairs.own, _no_index), True
        elif is_listed:
            order, edge = (*self.batch, self.rows, self.columns), Label(0)
            run.sizes[edge] = run(getattr, executor.graph, "num_edges")
            sizes = [run.size([label]) for label in order]
            index = functools.cache(
                lambda own: run(edges.index_of, executor.graph, sizes, [*map(order.index, own)])
            )
            executor.edges = Edges(edge, frozenset(order), index, self.batch)
        return executor

    def _cached(self, key: tuple[Any, ...], build: Callable[[], Callable[..., Tensor]]) -> Any:
        if key not in self._routes:
            try:
                self._routes[key] = build()
            except Unfusable as refusal:
                self._routes[key] = refusal.with_traceback(None)
        return self._routes[key]

    def _route(self, is_listed: bool, has_mask: bool, drops_bias: bool, has_extra: bool) -> Any:
        """The script for one kind of mask, or the `Unfusable` that rules it out.

        `is_listed` runs on the mask's edges, `drops_bias` leaves out an additive mask that is 0 on them, and
        `has_extra` adds the result of `_on_empty_rows`.
        """

        def build() -> Callable[..., Tensor]:
            executor, core = self._on(is_listed, has_mask), self.masking.term
            if drops_bias:
                core = rewritten(core, self._without_additive)
            bounds = Bounds(executor)
            for check in dict.fromkeys(self.masking.checks):
                bounds.require(check)
            array = self._whole(executor, executor.result(core))
            if has_extra:
                extra = Array(Var("extra"), atoms(self._core_order))
                tensors, axes = executor.run.aligned([array, extra])
                array = Array(executor.run(torch.add, *tensors), axes)
            executor.known, executor.edges = {self.core: array}, None
            return self._finished(executor, Reference.value(executor, self.term))

        key = is_listed, has_mask, drops_bias, has_extra
        return self._routes.get(key) or self._cached(key, build)

    def _without_additive(self, term: Term) -> Term:
        if not isinstance(term, Softmax):
            return term
        mask = summands(self._additive[0].operands[0])
        return term.with_operands([added([part for part in summands(term.arg) if part not in mask])])

    @functools.cached_property
    def _core_order(self) -> tuple[Label, ...]:
        labels = self.core.labels | set(self.batch)
        return tuple(label for label in dict.fromkeys([*flat(self.axes), *labels]) if label in labels)

    def _whole(self, executor: Choosing, array: Array) -> Array:
        """Weights on listed edges, written into zeros for all pairs in the order in which they are wanted."""
        listed, run = executor.edges, executor.run
        if listed is None or listed.label not in array.order:
            return array
        order = self._core_order
        trailing = [label for label in order if label not in listed.indexed]
        places = [k for k, label in enumerate(order) if label in listed.indexed]
        weights = run.arranged(array, [listed.label], *atoms(trailing))
        indices = [listed.index((order[k],)) for k in places]
        return Array(run(_scattered, weights, [run.size([k]) for k in order], places, indices), atoms(order))

    def _on_empty_rows(self, mask: Mask, inputs: Sequence[Any]) -> Tensor | None:
        """What the rows without edges add to the core. Under a finite fill, they attend to every node."""
        term = self.masking.on_empty_rows
        if term is None or holds(term, Placed):
            raise Unfusable("a node has no edges, and its weights depend on how the fill is rounded")
        if ir.number(term) == 0:
            return None
        route = self._cached(("same for all",), lambda: self._same_for_all(term))
        if isinstance(route, Unfusable):
            mask = mask.empty_rows_filled()
            is_listed = edges.is_sparse(mask)

            def build() -> Callable[..., Tensor]:
                executor = self._on(is_listed, True)
                array = self._whole(executor, executor.result(term))
                return executor.run.compiled(executor.run.arranged(array, *atoms(self._core_order)))

            route = self._cached(("empty rows", is_listed), build)
        if isinstance(route, Unfusable):
            raise Unfusable(f"some nodes have no edges, and {route.reason}", route.source)
        return route(mask, None, *inputs)

    def _same_for_all(self, term: Term) -> Callable[..., Tensor]:
        """The script for empty rows that all get the same: NaN, equal weights, or the mean of the values."""
        executor: Reference = self._executor(Reference, "mask", "extra")
        run, share = executor.run, multiplied([], [Constant(self.columns.size, self.dtype)])
        term = rewritten(term, lambda own: share if isinstance(own, Softmax) and not own.arg.labels else own)
        inner = term.arg if isinstance(term, Total) else term
        is_by_row = not isinstance(self.core, Total) or self.core.keep is self.rows
        if not is_by_row or self.rows in inner.labels or holds(inner, Total, Noise):
            raise Unfusable(NEEDS_SPARSE)
        is_empty = Array(run(_empty_rows, Var("mask")), ((*self.batch, self.rows),))
        tensors, axes = run.aligned([is_empty, executor.value(term)])
        return run.compiled(
            run.arranged(Array(run(torch.where, *tensors, 0), axes), *atoms(self._core_order))
        )


def _all_pairs(num_src: int, num_dst: int, device: torch.device) -> Graph:
    return mask_graph(Mask.all_pairs(num_src, num_dst, device))


def _no_index(labels: tuple[Label, ...]) -> Any:
    raise Unfusable(
        "over all pairs, a network as the score is not fused with a term or a result for each pair"
    )


def _empty_rows(mask: Mask) -> Tensor:
    return ~mask.bits.any(-1).flatten()


def _scattered(
    weights: Tensor, shape: Sequence[int], places: Sequence[int], indices: Sequence[Tensor]
) -> Tensor:
    """Zeros, with `weights` [E, ...] at the `indices` of the axes `places`."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offsets: Any = sum(index * strides[axis] for axis, index in zip(places, indices, strict=True))
    for axis in sorted(set(range(len(shape))) - set(places)):
        offsets = offsets[..., None] + torch.arange(shape[axis], device=weights.device) * strides[axis]
    return weights.new_zeros(shape).put_(offsets, weights)
