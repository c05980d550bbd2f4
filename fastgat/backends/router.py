"""The one place that picks a call's kernels: a backend's general ones, GAT's fast path, tiles or sorting.

The choice depends on the arguments alone, so backward makes the one that forward made.
"""

from typing import Any

from fastgat.backends import selection, sorting
from fastgat.backends.each_sample import each_sample
from fastgat.backends.interface import Call, Kernels
from fastgat.backends.scores import ADDITIVE
from fastgat.graph.mask import Mask


def route(call: Call, has_d_attention: bool = False) -> tuple[Kernels, Any]:
    """The kernels, and the graph in the form that they take."""
    structure, options = call.structure, call.options
    backend = selection.backend(options.backend)
    kernels = backend.GENERAL
    is_plain_gat = options.score == ADDITIVE.name and call.inputs.is_plain() and not has_d_attention
    if is_plain_gat and backend.ADDITIVE and backend.ADDITIVE.applies(call):
        kernels = backend.ADDITIVE
    if not isinstance(structure, Mask):
        return kernels, structure
    if is_plain_gat and sorting.is_faster(call, bool(backend.TILES)) and sorting.KERNELS.applies(call):
        return sorting.KERNELS, structure
    if backend.TILES and backend.TILES.applies(call):
        return backend.TILES, structure
    return (each_sample(kernels), structure) if structure.batch_shape else (kernels, structure.structure())
