"""Sparse kernels know one graph for a whole batch. These call them once for each sample's mask."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fastgat.backends.interface import Call, Inputs, Kernels, Projected
from fastgat.graph.mask import Mask


@functools.cache
def each_sample(kernels: Kernels) -> Kernels:
    def forward(call: Call, out: Tensor) -> None:
        for sample, part in enumerate(_samples(call)):
            kernels.forward(part, out[sample])

    def weights(call: Call, attention: Tensor) -> None:
        for sample, part in enumerate(_samples(call)):
            kernels.weights(part, attention[sample])

    def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        if grads.att is not None:
            grads.att.zero_()
        for sample, part in enumerate(_samples(call)):
            own = _pick(grads, sample)._replace(att=None if grads.att is None else grads.att.clone())
            kernels.backward(part, d_out[sample], _at(d_attention, sample), own)
            if grads.att is not None and own.att is not None:
                grads.att.add_(own.att)

    return dataclasses.replace(kernels, forward=forward, weights=weights, backward=backward, saves_sums=None)


def _samples(call: Call) -> Iterator[Call]:
    inputs, mask, options, seed, stats = call[:5]
    assert isinstance(mask, Mask)
    for sample, bits in enumerate(mask.bits):
        # Dropout's hash adds the sample to the low half of the seed, with no carry.
        own_seed = None if seed is None else (seed >> 32 << 32) | ((seed + sample) & 0xFFFFFFFF)
        structure = Mask.of([bits, mask.sources]).structure()
        projected = call.projected and Projected._make(_at(t, sample) for t in call.projected)
        yield Call(
            _pick(inputs, sample), structure, options, own_seed, _at(stats, sample), projected=projected
        )


def _at(tensor: Tensor | None, sample: int) -> Any:
    return None if tensor is None else tensor[sample]


def _pick(inputs: Inputs, sample: int) -> Inputs:
    batched = inputs._replace(att=None, edge_key=None, edge_value=None)
    return Inputs._make(_at(t, sample) for t in batched)._replace(att=inputs.att)
