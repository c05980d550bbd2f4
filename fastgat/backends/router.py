"""The one place that picks a call's kernels: a backend's general ones, GAT's fast path, tiles or sorting.

The choice depends on the arguments alone, so backward makes the one that forward made.
"""

from typing import Any

from fastgat.backends import selection, sorting
from fastgat.backends.each_sample import each_sample
from fastgat.backends.edge_features import projecting
from fastgat.backends.interface import Call, Kernels
from fastgat.backends.scores import ADDITIVE, DOT, SCORES
from fastgat.graph.mask import Mask


def route(call: Call, has_d_attention: bool = False) -> tuple[Kernels, Any]:
    """The kernels, and the graph in the form that they take."""
    structure, options = call.structure, call.options
    backend = selection.backend(options.backend)
    kernels = backend.GENERAL
    is_gat = options.score == ADDITIVE.name and not has_d_attention
    if is_gat and backend.ADDITIVE and backend.ADDITIVE.applies(call):
        kernels = backend.ADDITIVE
    has_attr = call.inputs.edge_attr is not None
    is_projected = has_attr and SCORES[options.score].is_linear
    if isinstance(structure, Mask):
        is_plain_gat = is_gat and call.inputs.is_plain() and structure.is_level is None
        if is_plain_gat and sorting.is_faster(call, bool(backend.TILES)) and sorting.KERNELS.applies(call):
            return sorting.KERNELS, structure
        tiles = backend.DOT_TILES if options.score == DOT.name else backend.TILES
        if tiles and not has_attr and tiles.applies(call):
            return tiles, structure
    if isinstance(structure, Mask) and not kernels.reads_masks:
        if structure.batch_shape:
            kernels = each_sample(kernels)
        else:
            structure = structure.structure()
    return projecting(kernels) if is_projected else kernels, structure
