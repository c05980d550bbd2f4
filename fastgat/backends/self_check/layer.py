"""The small problems of the GPU's layer operator.

Each projection is a multiple of 1/8 plus 1/32. So every dtype holds it exactly, and a score, which adds one
or two of them, never lies on LeakyReLU's bend.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.layer import LayerCall, LayerInputs
from fastgat.backends.native import DTYPES
from fastgat.backends.scores import ADDITIVE, SCORES
from fastgat.backends.self_check.trials import DROPOUT, Miniature, Numbers, channel_scale, graph_variant
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure, sort_edges

_OFFSET = 1 / 32
# Only torch's products read x, so its width is no part of a variant.
_COLUMNS = 9
_OF_TARGETS = "x_dst", "query_rows", "skip_rows"


def _variant(call: LayerCall) -> Hashable:
    inputs, graph, options, _ = call
    return (
        *[t if t is None else t.dtype for t in inputs],
        *(options.score, options.heads, options.width, options.features, options.averages, options.out_dtype),
        *(options.dropout > 0, graph.num_src == graph.num_dst, graph_variant(graph)),
    )


def _graphs(like: Structure | Mask, numbers: Numbers) -> Iterator[Any]:
    """Square if `like` is, since the targets then need no x of their own."""
    if like.num_src != like.num_dst:
        yield from numbers.graphs(like)
    elif isinstance(like, Structure):
        yield from (sort_edges(edges, nodes, nodes, False) for edges, nodes, _ in numbers.edge_lists())
    else:
        for mask in numbers.graphs(like):
            assert isinstance(mask, Mask)
            words, spare = divmod(mask.num_dst, 32)
            bits = mask.bits[..., : words + 1].clone()
            bits[..., words:] &= (1 << spare) - 1
            yield mask._replace(bits=bits, sources=mask.sources[: mask.num_dst])


def _calls(like: LayerCall, numbers: Numbers) -> Iterator[LayerCall]:
    options = like.options
    heads, width, scale = options.heads, options.width, channel_scale(options.width) / 2
    rate = DROPOUT if options.dropout else 0.0
    options = options._replace(slope_above=1.0, slope_below=0.2, scale=scale, dropout=rate, self_loops=False)

    def small(name: str, given: Tensor, graph: Any) -> Tensor:
        rows, dtype = graph.num_dst if name in _OF_TARGETS else graph.num_src, given.dtype
        if name.startswith("x_"):
            x = numbers.few_ones((rows, _COLUMNS), dtype)
            x[:, 0] = 1
            return x
        if name.endswith("_weight"):
            weight = numbers.eighths((len(given), _COLUMNS), dtype)
            weight[:, 0] += _OFFSET
            return weight
        if name.endswith("_rows"):
            return numbers.eighths((rows, given.shape[1]), dtype) + _OFFSET
        if name == "edge_attr":
            return numbers.few_ones((graph.num_edges, given.shape[1]), dtype)
        if name.startswith("att") and list(SCORES)[options.score] == ADDITIVE.name:
            # Each head's entries add up to 1, so that its score has the offset once.
            ones = torch.tensor([1, 1, -1], dtype=dtype).expand(heads, 3)
            att = torch.zeros(heads, width, dtype=dtype).scatter_add_(1, numbers.below(width, heads, 3), ones)
            return att.view(given.shape)
        return numbers.eighths(given.shape, dtype) * (scale if name == "att" else 1)

    for graph in _graphs(like.structure, numbers):
        named = like.inputs._asdict().items()
        inputs = LayerInputs._make(t if t is None else small(name, t, graph) for name, t in named)
        yield LayerCall(inputs, graph, options, numbers.seed().view(1) if rate else None)


def _in_float64(call: LayerCall) -> LayerCall:
    double = DTYPES[torch.float64]
    return call._replace(options=call.options._replace(dtype=double, out_dtype=double))


# The gradient of the keys' bias is 0, and has the rounding errors of a sum over all nodes.
LAYER = Miniature(_variant, _calls, _in_float64, has_products=True, least_scale=1.0)
