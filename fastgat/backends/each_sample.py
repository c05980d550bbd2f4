"""The CPU's sparse kernels take one graph for a whole batch. These call them once for each sample's mask."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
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
        # All samples add to the parameters' gradients. With `call.projected`, the caller finds edge_key's.
        shared = {"att": grads.att, "edge_key": None if call.projected else grads.edge_key}
        totals = {name: total.zero_() for name, total in shared.items() if total is not None}
        for sample, part in enumerate(_samples(call)):
            shares: dict[str, Any] = {name: torch.empty_like(total) for name, total in totals.items()}
            kernels.backward(
                part, d_out[sample], _at(d_attention, sample), _pick(grads, sample)._replace(**shares)
            )
            for name, total in totals.items():
                total.add_(shares[name])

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
    return Inputs._make(_at(t, sample) for t in batched)._replace(att=inputs.att, edge_key=inputs.edge_key)
