"""GATv2's `edge_attr` for kernels that cannot project it themselves.

It lies inside the activation, so the projection cannot move to the nodes. Each pass makes the E×H×C
`edge_term` anew, and none is kept between them.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from fastgat.backends import memory
from fastgat.backends.edge_features import sum_outer_products
from fastgat.backends.interface import Call, Inputs, Kernels, sum_dtype


@functools.cache
def as_edge_term(kernels: Kernels) -> Kernels:
    def forward(call: Call, out: Tensor) -> None:
        wide = _wide_like(out)
        kernels.forward(_with_term(call), wide)
        _hand_back(wide, out)

    def weights(call: Call, attention: Tensor) -> None:
        kernels.weights(_with_term(call), attention)

    def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        attr, key = _factors(call)
        call, features = _with_term(call), [_wide_like(t) for t in grads[:3]]
        term: Any = call.inputs.edge_term
        d_term = memory.allocate(term, term.shape, term.dtype, zeroed=call.options.is_dense)
        own = Inputs(*features, grads.att, d_term, grads.edge_bias, grads.edge_weight)  # type: ignore[call-arg]
        kernels.backward(call, d_out.to(term.dtype), d_attention, own)
        for wide, grad in zip(features, grads, strict=False):
            _hand_back(wide, grad)
        if grads.edge_attr is not None:
            torch.mm(d_term.flatten(-2).flatten(0, -2), key, out=grads.edge_attr.flatten(0, -2))
        if grads.edge_key is not None:
            rows = attr.flatten(0, -2).unsqueeze(1).expand(-1, term.shape[-2], -1)
            sum_outer_products(d_term, rows, grads.edge_key)

    return dataclasses.replace(kernels, forward=forward, weights=weights, backward=backward)


def _factors(call: Call) -> tuple[Tensor, Tensor]:
    """edge_attr, with zeros off a dense graph's edges, and edge_key as [H * padded C, F]."""
    attr, key, src = call.inputs.edge_attr, call.inputs.edge_key, call.inputs.src
    assert attr is not None and key is not None and src is not None
    if call.options.is_dense:
        sources, targets = call.structure.edge_index().long()
        pairs = targets * call.structure.num_src + sources
        attr = attr.new_zeros(attr.shape).index_copy_(-2, pairs, attr.index_select(-2, pairs))
    return attr, memory.pad(key.mT, src.shape[-1]).mT.flatten(0, 1).contiguous()


def _with_term(call: Call) -> Call:
    """In the sum dtype, since a term that was rounded to half precision could cross the activation's bend."""
    (attr, key), (value, src, dst, att, _, bias, weight, *_) = _factors(call), call.inputs
    assert src is not None and dst is not None
    term = memory.allocate(key, (*attr.shape[:-1], *src.shape[-2:]), key.dtype)
    # Autocast leaves alone a product that is given its result.
    torch.mm(attr.detach().flatten(0, -2), key.detach().t(), out=term.flatten(-2).flatten(0, -2))
    wide_src = src.to(key.dtype)
    wide_value = wide_src if value is src else value.to(key.dtype)
    return call._replace(inputs=Inputs(wide_value, wide_src, dst.to(key.dtype), att, term, bias, weight))


def _wide_like(result: Any) -> Tensor:
    dtype = sum_dtype(result.dtype)
    return result if result.dtype is dtype else memory.allocate(result, result.shape, dtype)


def _hand_back(wide: Tensor, result: Any) -> None:
    if wide is not result:
        result.copy_(wide)
