"""Which kernels take a dense graph: sorting, a backend's tiles, or its sparse kernels on the listed edges."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat.backends import sorting
from fastgat.backends.interface import Call, Inputs, Kernels, Options
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure


class Route(NamedTuple):
    kernels: Kernels
    structure: Structure | Mask
    is_tiled: bool


def route(backend: Any, inputs: Inputs, graph: Structure | Mask, options: Options) -> Route:
    """The choice depends on the arguments alone, so backward makes the one that forward made.

    A backend with tiled kernels has a function `tiles(inputs, mask, options)`. It returns them, or None
    where its sparse kernels are faster.
    """
    if isinstance(graph, Structure):
        return Route(backend, graph, False)
    has_tiles = hasattr(backend, "tiles")
    if sorting.is_faster(inputs.value, graph, has_tiles) and sorting.applies(inputs, graph, options):
        return Route(sorting, graph, False)
    if has_tiles and (tiles := backend.tiles(inputs, graph, options)):
        return Route(tiles, graph, True)
    if graph.batch_shape:
        return Route(_EachSample(backend), graph, False)
    return Route(backend, graph.structure(), False)


class _EachSample:
    """Sparse kernels know one graph for a whole batch. This calls them once for each sample's mask."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def padded_width(self, width: int, dtype: torch.dtype) -> int:
        return self.kernels.padded_width(width, dtype)

    def forward(self, call: Call, out: Tensor) -> None:
        for sample, part in enumerate(_samples(call)):
            self.kernels.forward(part, out[sample])

    def weights(self, call: Call, attention: Tensor) -> None:
        for sample, part in enumerate(_samples(call)):
            self.kernels.weights(part, attention[sample])

    def backward(self, call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        if grads.att is not None:
            grads.att.zero_()
        for sample, part in enumerate(_samples(call)):
            own = _pick(grads, sample)._replace(att=None if grads.att is None else grads.att.clone())
            self.kernels.backward(part, d_out[sample], _at(d_attention, sample), own)
            if grads.att is not None and own.att is not None:
                grads.att.add_(own.att)


def _samples(call: Call) -> Iterator[Call]:
    inputs, mask, options, seed, stats, _ = call
    assert isinstance(mask, Mask)
    for sample, bits in enumerate(mask.bits):
        # Dropout's hash adds the sample to the low half of the seed, with no carry.
        own_seed = None if seed is None else (seed >> 32 << 32) | ((seed + sample) & 0xFFFFFFFF)
        structure = Mask.of([bits, mask.sources]).structure()
        yield Call(_pick(inputs, sample), structure, options, own_seed, _at(stats, sample))


def _at(tensor: Tensor | None, sample: int) -> Any:
    return None if tensor is None else tensor[sample]


def _pick(inputs: Inputs, sample: int) -> Inputs:
    return Inputs._make(t if t is inputs.att else _at(t, sample) for t in inputs)
