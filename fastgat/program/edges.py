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
from fastgat.ops.tally import TOO_SMALL
from fastgat.program.ir import Input, Label, Term, Unfusable, name_of, number
from fastgat.program.masks import ADDITIVE_GAP
from fastgat.program.script import Array, Var, atoms

# Computing terms on a mask's edges pays while it has at most one edge in this many pairs.
_SPARSE = 6
# With more nodes than this for each edge, as in a lookup of a few rows, moving work to the nodes adds work.
_NODES_FOR_AN_EDGE = 2
_LARGE_MASK = 4 << 20  # a mask with more bytes of bits than this has its graph cached by its edges
_TESTS = ("ne", "gt", "not le")
# A mask is tested on about a 64th of its rows at a time, within these numbers of elements.
_LEAST_AT_ONCE, _MOST_AT_ONCE = 1 << 18, 1 << 21
# For the edges of each mask that the graph cache holds, the indices that have been asked for.
_indices: "weakref.WeakKeyDictionary[Structure, dict[Any, Tensor]]" = weakref.WeakKeyDictionary()


def listed_graph(src: Tensor, dst: Tensor, num_src: int, num_dst: int, origin: Tensor) -> Graph:
    """The graph of these edges, which stays in the graph cache while the memory of `origin` exists."""
    count = len(src)
    if max(num_src, num_dst) > _NODES_FOR_AN_EDGE * count:
        raise Unfusable(TOO_SMALL)
    are_rows = dst.data_ptr() - src.data_ptr() == src.nbytes and src.is_contiguous() and dst.is_contiguous()
    # Two rows of one tensor need no copy.
    if are_rows and src.dtype == dst.dtype and src.untyped_storage() is dst.untyped_storage():
        edge_index = src.as_strided((2, count), (count, 1))
    else:
        edge_index = torch.stack([src, dst])
    try:
        return edge_graph(edge_index, (num_src, num_dst), self_loops=False, cached=True, source=origin)
    except IndexError:
        raise Unfusable("an index is negative or out of range") from None


def edges_of(mask: Mask) -> Graph:
    """The mask's edges as a list, row by row.

    Each sample's nodes are numbered after the previous sample's.
    """
    if mask.bits.nbytes > max(_LARGE_MASK, 8 * mask.num_edges):  # the cache would keep a copy of the bits
        sizes = [mask.batch_shape.numel() * size for size in (mask.num_src, mask.num_dst)]
        return edge_graph(mask.edge_index(), sizes, self_loops=False, cached=True, source=mask.bits)
    structure = mask.structure()
    return Graph(structure, structure.by_dst.edge.new_empty((structure.num_edges, 0)), False, False, False)


def index_of(graph: Graph, sizes: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """For `edges_of` a mask [*batch, rows, columns] of these sizes: each edge's flat index on `axes`."""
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


class RowBlock(Reference):
    """Computes terms on a block of a mask's rows: `count` nodes of the end `rows`, from `start` on.

    Both are parameters of the script.
    """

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


def packed_directly(condition: Term, order: Sequence[Label]) -> tuple[Input, str, bool] | None:
    """If the condition compares an input with 0, its bits can be packed with no tensor of flags.

    Returns that input, the comparison, and whether its last two axes are swapped against `order`. Else None.
    """
    test = condition.operands[0] if name_of(condition) == "not" else condition
    name = "not " * (test is not condition) + str(name_of(test))
    leaf, name = (
        (test.operands[0], name) if name in _TESTS and number(test.operands[1]) == 0 else (condition, "ne")
    )
    own = [item for group in leaf.axes for item in group] if isinstance(leaf, Input) else None
    if own == list(order) or (len(order) == 2 and own == list(order[::-1])):
        return leaf, name, own != list(order)  # type: ignore[return-value]
    return None


def pack_input(tensor: Tensor, shape: Sequence[int], test: str, is_transposed: bool) -> Tensor:
    tensor = tensor.detach().reshape(shape[:-3:-1] if is_transposed else shape)
    if test == "not le" and not tensor.amin() >= 0:  # NaN is an edge, and a negative entry is none
        tensor = ~(tensor <= 0)
    bits = pack(tensor, test == "gt")
    if not is_transposed:
        return bits
    mask = Mask.from_bits(bits, shape[-2])
    if not is_sparse(mask):
        return pack(tensor.t(), test == "gt").view(*shape[:-1], -1)
    known = _indices.setdefault(structure := mask.structure(), {})
    if "transposed" not in known:
        with torch.inference_mode(False):
            (rows, columns), blank = (
                structure.edge_index().long(),
                bits.new_zeros((shape[-2], (shape[-1] + 31) // 32)),
            )
            known["transposed"] = blank.index_put_(
                (rows, columns >> 5), (1 << (columns & 31)).int(), accumulate=True
            )
    return known["transposed"].view(*shape[:-1], -1)


def is_sparse(mask: Mask) -> bool:
    return _SPARSE * mask.num_edges <= mask.batch_shape.numel() * mask.num_dst * mask.num_src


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
    """The pairs that an additive mask leaves, or None for all. A row whose softmax is NaN gets none."""
    least, most = torch.aminmax(mask)
    if most.item() - least.item() < ADDITIVE_GAP:
        return None
    # Subtract first: far from 0, `amax - ADDITIVE_GAP` would round to `amax`.
    return mask - mask.amax(-1, keepdim=True) > -ADDITIVE_GAP


def bias_near_peak(mask: Tensor) -> Tensor | None:
    """A test for `pack_rows`: None if an additive mask is 0 on all its edges, and else a row of ones."""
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
