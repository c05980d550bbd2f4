"""`call.projected` for kernels that do not read it, from the two kernels of `aggregate`.

The features' share of a score is one more edge bias, and their sums are an aggregation under the weights.
That takes a few E×H tensors of scratch, and reads `edge_attr` once for each head.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fastgat.backends import memory
from fastgat.backends.interface import Backend, Call, Gather, Inputs, Kernels


def _by_gathers(kernels: Kernels, backend: Backend) -> Kernels:
    def forward(call: Call, out: Tensor) -> None:
        features = _Features(call, backend)
        call = features.as_bias(call)
        if call.stats is None:
            shape = (*out.shape[:-2], 2, out.shape[-2])
            call = call._replace(stats=memory.allocate(out, shape, features.attr.dtype))
        kernels.forward(call, out)
        features.sum(_attention(kernels, call, features), features.projected.sums)

    def weights(call: Call, attention: Tensor) -> None:
        kernels.weights(_Features(call, backend).as_bias(call), attention)

    def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        features = _Features(call, backend)
        call, (query, _, d_sums, d_query) = features.as_bias(call), features.projected
        d_bias = features.per_edge() if grads.edge_bias is None else grads.edge_bias
        own = grads._replace(edge_bias=d_bias, edge_attr=None, edge_key=None, edge_value=None)
        kernels.backward(call, d_out, features.dots(d_sums, d_attention), own)
        features.sum(d_bias, d_query)
        if grads.edge_attr is not None:
            features.spread(grads.edge_attr, (d_bias, query), (_attention(kernels, call, features), d_sums))

    return dataclasses.replace(kernels, forward=forward, weights=weights, backward=backward)


# A backend is a module, and so hashable, though its protocol does not say so.
by_gathers: Callable[..., Kernels] = functools.cache(_by_gathers)


def _attention(kernels: Kernels, call: Call, features: "_Features") -> Tensor:
    attention = features.per_edge()
    kernels.weights(call, attention)
    return attention


class _Features:
    """The edges' features, as the neighbours of a graph in which each edge has a source of its own."""

    def __init__(self, call: Call, backend: Backend) -> None:
        attr, structure = call.inputs.edge_attr, call.structure
        assert attr is not None and call.projected is not None
        self.backend, self.structure, self.projected = backend, structure, call.projected
        self.rows = structure.by_dst._replace(neighbor=structure.by_dst.edge)
        self.shape = (*attr.shape[:-1], call.inputs.value.shape[-2])
        self.pairs = None
        if call.options.is_dense:
            src, dst = structure.edge_index().long()
            self.pairs = dst * structure.num_src + src
        self.attr = self._listed(attr)

    def per_edge(self) -> Tensor:
        """A new [edge ids, H]."""
        return memory.allocate(self.attr, self.shape, self.attr.dtype, zeroed=self.pairs is not None)

    def as_bias(self, call: Call) -> Call:
        bias = self.dots(self.projected.query, call.inputs.edge_bias)
        inputs = call.inputs._replace(edge_bias=bias, edge_attr=None, edge_key=None, edge_value=None)
        return call._replace(inputs=inputs, projected=None)

    def dots(self, own: Tensor, start: Tensor | None) -> Tensor:
        """[edge ids, H]: `start` plus each edge's features times its target's row of own [N_dst, H, F]."""
        *batch, edges, _ = self.attr.shape
        found = memory.allocate(own, (self.shape[-1], *batch, edges), own.dtype)
        for head, dots in enumerate(found if edges else ()):
            self.backend.edge_dots(
                Gather(self.rows, "sum", self.attr, None, None, None), own[..., head, :], dots
            )
        result = self._by_id(self.per_edge(), found.movedim(0, -1))
        return result if start is None else result.add_(start)

    def sum(self, factors: Tensor, total: Tensor) -> None:
        """total [N_dst, H, F] = each target's sum of its edges' features, times factors [edge ids, H]."""
        by_head = total.movedim(-2, 0)
        found, factors = memory.allocate(total, by_head.shape, total.dtype), self._listed(factors)
        for head, sums in enumerate(found):
            self.backend.gather(
                Gather(self.rows, "sum", self.attr, factors[..., head], None, None), sums, None
            )
        by_head.copy_(found)

    def spread(self, total: Tensor, *terms: tuple[Tensor, Tensor]) -> None:
        """total [edge ids, F] = over heads and terms, the sum of factors [edge ids, H] times own[target]."""
        dst = self.structure.edge_index()[1]
        found = total.zero_() if self.pairs is None else torch.zeros_like(self.attr)
        for factors, own in terms:
            factors = self._listed(factors)
            for head in range(self.shape[-1]):
                found += own[..., head, :].index_select(-2, dst).mul_(factors[..., head, None])
        if found is not total:
            self._by_id(total, found)

    def _listed(self, by_id: Tensor) -> Tensor:
        return by_id if self.pairs is None else by_id.index_select(-2, self.pairs)

    def _by_id(self, result: Tensor, listed: Tensor) -> Tensor:
        return result.copy_(listed) if self.pairs is None else result.index_copy_(-2, self.pairs, listed)
