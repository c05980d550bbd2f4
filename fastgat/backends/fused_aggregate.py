"""What all fused backends share for `aggregate`: its forward and backward as calls of two kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._runtime import addressable
from fastgat.backends import memory, selection
from fastgat.backends.interface import AggregateCall, Backend, Gather, MaskRows, Saving, sum_dtype
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure


def forward(call: AggregateCall, saving: Saving) -> tuple[tuple[Tensor], tuple[Tensor | None]]:
    """The output and, to save for "max", the winning edges in the same shape."""
    (value, weight), structure, (reduce, name) = call[:3]
    graph = _graph(selection.backend(name), structure)
    shape = (*value.shape[:-2], structure.num_dst, value.shape[-1])
    features = graph.features(value)
    out = memory.allocate(value, (*features.shape[:-2], graph.num_dst, features.shape[-1]), value.dtype)
    winner = torch.empty_like(out, dtype=torch.int32) if saving and reduce == "max" else None
    if out.numel():
        messages = Gather(graph.by_dst, reduce, features, graph.weight(weight, features), None, None)
        graph.kernels.gather(messages, out, winner)
    return (_restored(out, shape),), (None if winner is None else _restored(winner, shape),)


def backward(
    call: AggregateCall, saved: Sequence[Any], upstream: Sequence[Any], needed: Sequence[bool]
) -> Any:
    """The gradients of value and weight, where `needed`. Only the weight's reads `value`."""
    (value, weight), structure, (reduce, name) = call[:3]
    kernels, (winner,), (d_out,) = selection.backend(name), saved, upstream
    graph, dtype = _graph(kernels, structure), sum_dtype(d_out.dtype)
    features = graph.features(d_out)
    *batch, _, width = features.shape
    scale = graph.in_degree().clamp_(min=1).to(dtype).reciprocal_() if reduce == "mean" else None
    if winner is not None:
        winner = graph.nodes(winner)
        if width > winner.shape[-1]:
            winner = F.pad(winner, (0, width - winner.shape[-1]), value=-1)
        winner = addressable(winner).contiguous()
        winner = memory.aligned(winner, kernels.GENERAL.alignment, 0)
    messages = Gather(graph.by_src, "sum", features, None, scale, winner)
    d_value = d_weight = None
    if needed[0]:
        d_value = memory.allocate(d_out, (*batch, graph.num_src, width), d_out.dtype)
        if d_value.numel():
            kernels.gather(messages._replace(weight=graph.weight(weight, features)), d_value, None)
        d_value = _restored(d_value, (*d_out.shape[:-2], structure.num_src, d_out.shape[-1]))
    if needed[1]:
        assert weight is not None
        dots = memory.allocate(d_out, (*batch, graph.num_weights), dtype, isinstance(graph, _Bits))
        if dots.numel():
            kernels.edge_dots(messages, graph.features(value), dots)
        dots = graph.by_edge_id(dots)
        if dots.dim() > weight.dim():
            dots = memory.ordered_sum(dots, 0).squeeze(0)
        d_weight = dots.to(weight.dtype)
    return d_value, d_weight


def shapes(call: AggregateCall) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """Of what `forward` returns with `Saving.NEEDED`."""
    value = call.inputs.value
    shape = (*value.shape[:-2], call.structure.num_dst, value.shape[-1])
    return [(shape, value.dtype), (shape, torch.int32) if call.options.reduce == "max" else None]


class _Lists:
    """A sparse graph as the kernels take it, and the way of tensors into that form and back."""

    by_dst: Any
    by_src: Any

    def __init__(self, kernels: Backend, rows: Structure) -> None:
        self.kernels, self.by_dst, self.by_src = kernels, rows.by_dst, rows.by_src
        self.num_src, self.num_dst, self.num_weights = rows.num_src, rows.num_dst, rows.num_edges

    def in_degree(self) -> Tensor:
        return self.by_dst.ptr.diff()

    def nodes(self, tensor: Tensor) -> Tensor:
        return tensor

    def edges(self, weight: Tensor) -> Tensor:
        return weight

    def by_edge_id(self, dots: Tensor) -> Tensor:
        """The inverse of `edges`."""
        return dots

    def features(self, tensor: Tensor) -> Tensor:
        return memory.feature_rows(self.kernels.GENERAL, self.nodes(tensor))

    def weight(self, weight: Tensor | None, features: Tensor) -> Tensor | None:
        if weight is None:
            return None
        weight = addressable(self.edges(weight).to(sum_dtype(features.dtype)))
        return weight.expand(*features.shape[:-2], weight.shape[-1])


class _Bits(_Lists):
    """A mask, for kernels that read its bits. They index the weights by pair."""

    def __init__(self, kernels: Backend, mask: Mask) -> None:
        self.kernels, self.by_dst, self.by_src = kernels, MaskRows(mask, False), MaskRows(mask, True)
        self.num_src, self.num_dst, self.num_weights = mask.num_src, mask.num_dst, mask.num_dst * mask.num_src

    def in_degree(self) -> Tensor:
        return self.by_dst.mask.in_degree()


class _ListedMask(_Lists):
    """A mask, for kernels that need its edges listed. Samples that have a mask each are one large graph."""

    def __init__(self, kernels: Backend, mask: Mask) -> None:
        super().__init__(kernels, mask.structure())
        self.mask = mask

    def nodes(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1) if self.mask.batch_shape else tensor

    def edges(self, weight: Tensor) -> Tensor:
        if batch := self.mask.batch_shape:
            weight = weight.expand(*batch, weight.shape[-1]).flatten()
        return weight.index_select(-1, self._pair_ids())

    def by_edge_id(self, dots: Tensor) -> Tensor:
        mask = self.mask
        pairs = dots.new_zeros((*mask.batch_shape, *dots.shape[:-1], mask.num_dst * mask.num_src))
        self.nodes(pairs).index_copy_(-1, self._pair_ids(), dots)
        return pairs

    def _pair_ids(self) -> Tensor:
        src, dst = self.mask.structure().edge_index().long()
        return dst * self.mask.num_src + src % max(self.mask.num_src, 1)


def _graph(kernels: Backend, structure: Structure | Mask) -> _Lists:
    if not isinstance(structure, Mask):
        return _Lists(kernels, structure)
    return (_Bits if kernels.GENERAL.reads_masks else _ListedMask)(kernels, structure)


def _restored(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Never a view, which autograd would forbid the caller to edit in place."""
    if tensor.shape[-1] != shape[-1]:
        tensor = torch.narrow_copy(tensor, -1, 0, shape[-1])
    return tensor if tensor.shape == shape else tensor.resize_(shape)
