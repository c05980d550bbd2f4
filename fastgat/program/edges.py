"""The graph of a call: of a program's indices, or of its mask, which is tested some rows at a time."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.reference.program import Reference
from fastgat.graph import Graph, cache
from fastgat.graph.graph import edge_graph
from fastgat.graph.mask import Mask
from fastgat.graph.packing import pack
from fastgat.graph.structure import Structure
from fastgat.program.ir import Input, Label, Term, Unfusable, name_of, number
from fastgat.program.masks import ADDITIVE_GAP
from fastgat.program.script import Array, Var, atoms

# A mask is tested on about a 64th of its rows at a time, within these numbers of elements.
_LEAST_AT_ONCE, _MOST_AT_ONCE = 1 << 18, 1 << 21
# For the edges of each mask that the graph cache holds, the indices that have been asked for.
_indices: "weakref.WeakKeyDictionary[Structure, dict[Any, Tensor]]" = weakref.WeakKeyDictionary()


def listed_graph(edge_index: Tensor, num_src: int, num_dst: int) -> Graph:
    try:
        return edge_graph(edge_index, (num_src, num_dst), self_loops=False, cached=True)
    except IndexError:
        raise Unfusable("an index is negative or out of range") from None


def edges_of(mask: Mask) -> Graph:
    """Listed, row by row, with each sample's nodes numbered after those of the one before."""
    structure = mask.structure()
    return Graph(structure, structure.by_dst.edge.new_empty((structure.num_edges, 0)), False, False, False)


def index_of(graph: Graph, sizes: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """For `edges_of` a mask [*batch, rows, columns] of these sizes, each edge's place along some axes, merged."""
    structure: Any = graph._structure
    known = _indices.setdefault(structure, {})
    if (index := known.get((sizes, axes))) is None:
        with torch.inference_mode(False):
            src, dst = structure.edge_index().long()
            place, index = dst * sizes[-1] + src % sizes[-1], torch.zeros_like(dst)
            for axis in axes:
                index = index * sizes[axis] + place // math.prod(sizes[axis + 1 :]) % sizes[axis]
        known[sizes, axes] = index
    return index


class Rows(Reference):
    """All pairs of some nodes of the end `rows`. The script has the parameters `start` and `count`."""

    rows: Label

    def whole(self, term: Input) -> Array:
        array = super().whole(term)
        if self.rows not in array.order:
            return array
        if (self.rows,) not in array.axes:
            sizes = [-1 if label is self.rows else self.run.size([label]) for label in array.order]
            array = Array(self.run(Tensor.reshape, array.var, sizes), atoms(array.order))
        axis = array.axes.index((self.rows,))
        return Array(self.run(Tensor.narrow, array.var, axis, Var("start"), Var("count")), array.axes)


def packed_directly(condition: Term, order: Sequence[Label]) -> tuple[Input, bool] | None:
    """For `input != 0` and `input > 0`, which need no tensor of flags: that input, and whether it is the second."""
    name, args = name_of(condition), condition.operands
    is_positive = name == "gt"
    if name == "not" and name_of(args[0]) == "le" and not args[0].operands[0].dtype.is_floating_point:
        name, args, is_positive = "gt", args[0].operands, True
    leaf = args[0] if name in ("ne", "gt") and number(args[1]) == 0 else condition
    if isinstance(leaf, Input) and [item for group in leaf.axes for item in group] == list(order):
        return leaf, is_positive
    return None


def pack_input(tensor: Tensor, shape: Sequence[int], is_positive: bool) -> Tensor:
    return pack(tensor.detach().reshape(shape), is_positive)


def pack_rows(
    test: Callable[..., Tensor | None], shape: Sequence[int], owner: Tensor, *inputs: Any
) -> Tensor | None:
    """The bits [..., rows, words] of `test(start, count, *inputs)`, or None if it blocks nothing."""
    rows, width = shape[-2], math.prod(shape) // max(shape[-2], 1)
    step = max(min(max(rows * width // 64, _LEAST_AT_ONCE), _MOST_AT_ONCE) // max(width, 1), 1)
    bits, is_open = owner.new_empty((*shape[:-1], (shape[-1] + 31) // 32), dtype=torch.int32), True
    with torch.no_grad():
        for start in range(0, rows, step):
            flags = test(start, min(step, rows - start), *inputs)
            is_open &= flags is None
            if flags is None:
                flags = owner.new_ones((1, shape[-1]), dtype=torch.bool)
            bits[..., start : start + step, :] = pack(flags.contiguous(), False)
    cache.stands_for(bits, owner)
    return None if is_open else bits


def near_peak(mask: Tensor) -> Tensor | None:
    """The edges under an additive mask, or None for all pairs. A row that gives NaN has none."""
    least, most = torch.aminmax(mask)
    if most.item() - least.item() < ADDITIVE_GAP:
        return None
    # Far from 0, a row's largest entry less the gap rounds to that entry.
    return mask - mask.amax(-1, keepdim=True) > -ADDITIVE_GAP


def is_zero_near_peak(mask: Tensor) -> Tensor | None:
    """None if an additive mask adds nothing to the scores of its edges."""
    edges = near_peak(mask)
    return (
        None
        if not (mask if edges is None else mask.where(edges, 0)).any()
        else mask.new_ones((1, mask.shape[-1]))
    )


def combined(parts: Sequence[Tensor | None], shape: Sequence[int]) -> Mask | None:
    """The mask [samples, rows, columns] in which all parts hold. Each has the axes of `shape`, or size 1."""
    known = [bits for bits in parts if bits is not None]
    if not known:
        return None
    bits = known[0]
    for other in known[1:]:
        bits = bits & other
    if bits.shape[:-1] != shape[:-1] or len(known) > 1:
        bits = bits.expand(*shape[:-1], -1).contiguous()
        cache.stands_for(bits, known[0])
    return Mask.from_bits(bits.flatten(0, -3) if len(shape) > 3 else bits, shape[-1])
