"""A whole layer on a GPU, as one step of autograd: torch's matrix products around a backend's attention.

At the sizes that most models have, a GPU waits for the host, so what counts is the number of operations.
All weights that multiply one input are stacked into one product. Its columns are the values, keys, queries
and skip, which the kernels read in place, and they write those gradients into one matrix of the same form.

layer.py has the formula. Here a layer has no gate and no dropout of values, `edge_attr` has a row for each
edge of the graph, loops included, and the tensors with a row for each node have the dtype of the projections.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.backends import fused
from fastgat.backends.interface import Call, Inputs, Options, Saving
from fastgat.backends.layer import LayerCall, LayerInputs
from fastgat.backends.native import DTYPES
from fastgat.backends.scores import ADDITIVE, DOT, SCORES
from fastgat.graph.mask import Mask

# A projection is named by the place of its weight among the inputs. Its bias and its rows follow there.
VALUE, KEY, QUERY, SKIP = (
    LayerInputs._fields.index(f"{n}_weight") for n in ("value", "key", "query", "skip")
)
_BIAS, _ROWS = 1, 2
_ATT, _ATT_DST, _ATT_EDGE, _EDGE_ATTR, _EDGE_MATRIX, _OUT_BIAS = (
    LayerInputs._fields.index(name)
    for name in ("att", "att_dst", "att_edge", "edge_attr", "edge_matrix", "bias")
)
_DTYPES, _SCORES = tuple(DTYPES), tuple(SCORES)
# Attention's three, the two products, and GAT's scorer with the scores of sources and targets.
NUM_SAVED = 8


def forward(call: LayerCall, saving: Saving) -> tuple[tuple[Tensor], tuple[Tensor | None, ...]]:
    layer = _Layer(call)
    if torch.is_autocast_enabled(layer.device_type):
        with torch.autocast(layer.device_type, enabled=False):
            return forward(call, saving)
    inputs, options = layer.inputs, layer.options
    products = [layer.product(side) if parts else None for side, parts in enumerate(layer.sides)]
    rows = layer.rows(products, inputs)
    scoring = layer.scoring(rows) if layer.is_additive else (None, None, None)
    results, saved = fused.forward(layer.attention(rows, *scoring[1:]), saving)

    # A view that a step of autograd returns could not be edited in place, so the tensor itself is reshaped.
    is_mean = options.averages and options.heads > 1
    out = _cast(results[0], _DTYPES[options.out_dtype])
    out = out.mean(1) if is_mean else out.resize_(layer.num_dst, options.heads * options.width)
    if SKIP in rows:
        out.add_(rows[SKIP])
    if inputs.bias is not None:
        out.add_(inputs.bias if inputs.bias.dim() == 1 else inputs.bias.reshape(-1))
    return (out,), (*saved, *products, *scoring)


def backward(call: LayerCall, saved: Sequence[Any], upstream: Sequence[Any], needed: Sequence[bool]) -> Any:
    layer = _Layer(call)
    if torch.is_autocast_enabled(layer.device_type):
        with torch.autocast(layer.device_type, enabled=False):
            return backward(call, saved, upstream, needed)
    inputs, (d_out,), dtype = layer.inputs, upstream, layer.dtype
    *products, scorer, src, dst = [t if t is None else fused.as_saved(t, dtype) for t in saved[3:]]
    rows, d_products = (
        layer.rows(products, inputs),
        [t if t is None else torch.empty_like(t) for t in products],
    )
    grads: list[Any] = [None] * len(inputs)
    for name in rows:
        if inputs[name] is None:
            grads[name + _ROWS] = rows[name].new_empty(rows[name].shape)
    d_rows = layer.rows(d_products, grads)

    if needed[_OUT_BIAS]:
        grads[_OUT_BIAS] = d_out.sum(0)
    if SKIP in rows:
        d_rows[SKIP].copy_(d_out)
    attention = layer.attention(rows, src, dst)
    if layer.is_additive:
        _additive_backward(
            layer, attention, saved[:3], d_out, rows, d_rows, (scorer, src, dst), grads, needed
        )
    else:
        _channels_backward(layer, attention, saved[:3], d_out, d_rows, grads, needed)
    for side, d_product in enumerate(d_products):
        if d_product is not None:
            layer.product_backward(side, d_product, grads, needed)
    pairs = zip(grads, inputs, needed, strict=True)
    return [_cast(_reshaped(grad, given.shape), given.dtype) if need else None for grad, given, need in pairs]


class _Layer:
    """What forward and backward both make of a call."""

    def __init__(self, call: LayerCall) -> None:
        self.inputs: Any
        self.inputs, self.structure, self.options, self.seed = inputs, structure, options, _ = call
        first: Any = inputs.value_rows if inputs.value_weight is None else inputs.x_src
        self.dtype, self.device_type, self.num_dst = first.dtype, first.device.type, structure.num_dst
        self.score = _SCORES[options.score]
        self.is_additive = self.score == ADDITIVE.name
        # The projections that have a weight: those of x_src, and those of x_dst.
        parts = [name for name in (VALUE, KEY, QUERY, SKIP) if inputs[name] is not None]
        split = len(parts) if inputs.x_dst is None else (VALUE in parts) + (KEY in parts)
        self.sides = parts[:split], parts[split:]

    def _weight(self, side: int) -> Tensor:
        weights = [self.inputs[name] for name in self.sides[side]]
        return _cast(torch.cat(weights) if len(weights) > 1 else weights[0], self.dtype)

    def product(self, side: int) -> Tensor:
        """x_src or x_dst times all of its weights."""
        inputs, parts, bias = self.inputs, self.sides[side], None
        biases = [inputs[name + _BIAS] for name in parts]
        if any(own is not None for own in biases):
            pairs = zip(parts, biases, strict=True)
            biases = [
                inputs[name].new_zeros(len(inputs[name])) if own is None else own for name, own in pairs
            ]
            bias = _cast(torch.cat(biases) if len(biases) > 1 else biases[0], self.dtype)
        return F.linear(inputs[side], self._weight(side), bias)

    def product_backward(
        self, side: int, d_product: Tensor, grads: list[Any], needed: Sequence[bool]
    ) -> None:
        inputs, parts = self.inputs, self.sides[side]
        if needed[side]:
            grads[side] = d_product.mm(self._weight(side))
        for offset in (0, _BIAS):
            if wanted := [name + offset for name in parts if needed[name + offset]]:
                total = d_product.sum(0) if offset else d_product.t().mm(inputs[side])
                total = _cast(total, inputs[wanted[0]].dtype)
                for name, own in zip(parts, self._split(total, parts, 0), strict=True):
                    grads[name + offset] = own

    def _split(self, stacked: Tensor, parts: list[int], axis: int) -> Sequence[Tensor]:
        if len(parts) == 1:
            return (stacked,)
        return stacked.split_with_sizes([self.inputs[name].shape[0] for name in parts], axis)

    def rows(self, products: Sequence[Any], applied: Sequence[Any]) -> dict[int, Tensor]:
        """Each projection's columns in `products`, or else its rows in `applied`, a list like the inputs."""
        rows = {name: applied[name + _ROWS] for name in (VALUE, KEY, QUERY, SKIP)}
        for parts, product in zip(self.sides, products, strict=True):
            if parts:
                rows.update(zip(parts, self._split(product, parts, 1), strict=True))
        return {name: own for name, own in rows.items() if own is not None}

    def by_head(self, rows: Any) -> Any:
        return rows if rows is None else rows.view(-1, self.options.heads, self.options.width)

    def of_targets(self, rows: Tensor) -> Tensor:
        return rows if rows.shape[0] == self.num_dst else rows[: self.num_dst]

    def blocks(self, matrix: Tensor, index: int) -> Tensor:
        """Of a new matrix shaped like GAT's scorer: the [1, H, D] that hold att (0) or att_dst (1)."""
        heads, width = self.options.heads, self.options.width
        size = heads * heads * width
        return matrix.as_strided((1, heads, width), (size, (heads + 1) * width, 1), index * size)

    def scoring(self, rows: dict[int, Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """GAT's scorer, the values' scores, and the queries' if there are queries.

        The scorer [H or 2 H, H * D] has each head's att, then att_dst, in a row of zeros, so that scoring is
        one product. Without queries, the values' scores have the columns of both.
        """
        inputs, heads, width = self.inputs, self.options.heads, self.options.width
        vectors = (inputs.att,) if inputs.att_dst is None else (inputs.att, inputs.att_dst)
        if heads == 1:
            scorer = _cast(torch.cat([vector.reshape(1, width) for vector in vectors]), self.dtype)
        else:
            scorer = rows[VALUE].new_zeros(len(vectors) * heads, heads * width)
            for index, vector in enumerate(vectors):
                own = self.blocks(scorer, index)
                own.copy_(_reshaped(vector, own.shape))
        if QUERY not in rows:
            return scorer, F.linear(rows[VALUE], scorer), None
        return scorer, F.linear(rows[VALUE], scorer[:heads]), F.linear(rows[QUERY], scorer[heads:])

    def split_scores(self, src: Tensor, dst: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What `scoring` gave, as the scores of the sources and of the targets."""
        heads = self.options.heads
        if src.shape[1] == heads:
            return src, dst
        src, dst = src.split_with_sizes((heads, heads), 1)
        return src, self.of_targets(dst)

    def edge_factors(self) -> tuple[Tensor, Tensor, Tensor]:
        """For GAT, in the sums' dtype: edge_attr, att_edge as [H, 1, D] and edge_matrix as [H, D, F]."""
        inputs, options = self.inputs, self.options
        attr, att, matrix = (
            _cast(t, _DTYPES[options.dtype]) for t in (inputs.edge_attr, inputs.att_edge, inputs.edge_matrix)
        )
        return attr, att.reshape(options.heads, 1, -1), matrix.reshape(options.heads, options.width, -1)

    def attention(self, rows: dict[int, Tensor], src: Any, dst: Any) -> Call:
        inputs, options, value = self.inputs, self.options, self.by_head(rows[VALUE])
        attr, att, term, matrix = inputs.edge_attr, None, None, None
        if self.is_additive:
            src, dst = self.split_scores(src, dst)
            if attr is not None:
                features, att_edge, edge_matrix = self.edge_factors()
                attr, term = None, F.linear(features, att_edge.bmm(edge_matrix).squeeze(1))
        else:
            src = self.by_head(rows[KEY]) if KEY in rows else value
            dst = self.by_head(rows[QUERY]) if QUERY in rows else self.of_targets(value)
            att = None if inputs.att is None else inputs.att.reshape(value.shape[1:])
            matrix = None if attr is None else inputs.edge_matrix.reshape(*value.shape[1:], -1)
        edges = term, None, None, attr, matrix, matrix if self.score == DOT.name else None
        slopes, is_dense = (options.slope_above, options.slope_below), type(self.structure) is Mask
        constants = Options(
            *slopes, options.dropout, is_dense, False, self.score, options.backend, options.scale
        )
        return Call(Inputs(value, src, dst, att, *edges), self.structure, constants, self.seed)

    def attention_backward(
        self,
        attention: Call,
        saved: Sequence[Any],
        d_out: Tensor,
        into: Sequence[Any],
        needed: Sequence[bool],
    ) -> Inputs:
        """Attention's gradients. Those of value, src and dst are written `into` what is given for them."""
        options = self.options
        if options.averages:
            d_out = (d_out / options.heads).unsqueeze(1).expand(-1, options.heads, -1)
        d_heads = _cast(d_out, self.dtype).reshape(self.num_dst, options.heads, options.width)
        attr, matrix = needed[_EDGE_ATTR], needed[_EDGE_MATRIX]
        wanted = (
            True,
            True,
            True,
            True,
            attr or matrix or needed[_ATT_EDGE],
            False,
            False,
            attr,
            matrix,
            matrix,
        )
        return Inputs._make(fused.backward(attention, saved, (d_heads, None), wanted, (*into, None)))


def _additive_backward(
    layer: _Layer,
    attention: Call,
    saved: Sequence[Any],
    d_out: Tensor,
    rows: dict[int, Tensor],
    d_rows: dict[int, Tensor],
    scoring: Sequence[Any],
    grads: list[Any],
    needed: Sequence[bool],
) -> None:
    (scorer, src, dst), heads = scoring, layer.options.heads
    # Sources that are no targets get no gradient in the columns of att_dst.
    d_src = torch.empty_like(src) if src.shape[0] == layer.num_dst else torch.zeros_like(src)
    d_dst = None if dst is None else torch.empty_like(dst)
    into = layer.by_head(d_rows[VALUE]), *layer.split_scores(d_src, d_dst)
    d_term = layer.attention_backward(attention, saved, d_out, into, needed).edge_term

    d_rows[VALUE].addmm_(d_src, scorer if d_dst is None else scorer[:heads])
    if d_dst is not None:
        torch.mm(d_dst, scorer[heads:], out=d_rows[QUERY])
    if needed[_ATT] or needed[_ATT_DST]:
        d_scorer = d_src.t().mm(rows[VALUE])
        grads[_ATT] = layer.blocks(d_scorer, 0)
        if d_dst is not None:
            grads[_ATT_DST] = layer.blocks(d_dst.t().mm(rows[QUERY]), 0)
        elif needed[_ATT_DST]:
            grads[_ATT_DST] = layer.blocks(d_scorer, 1)
    if d_term is not None:
        attr, att, matrix = layer.edge_factors()
        d_folded = d_term.t().mm(attr).unsqueeze(1)
        grads[_ATT_EDGE], grads[_EDGE_MATRIX] = d_folded.bmm(matrix.mT), att.mT * d_folded
        if needed[_EDGE_ATTR]:
            grads[_EDGE_ATTR] = d_term.mm(att.bmm(matrix).squeeze(1))


def _channels_backward(
    layer: _Layer,
    attention: Call,
    saved: Sequence[Any],
    d_out: Tensor,
    d_rows: dict[int, Tensor],
    grads: list[Any],
    needed: Sequence[bool],
) -> None:
    """For GATv2 and the dot product, where the values also stand in for missing keys and queries."""
    into = [layer.by_head(d_rows.get(name)) for name in (VALUE, KEY, QUERY)]
    found: Any = layer.attention_backward(attention, saved, d_out, into, needed)
    if KEY not in d_rows:
        found.value.add_(found.src)
    if QUERY not in d_rows:
        layer.of_targets(found.value).add_(found.dst)
    grads[_ATT], grads[_EDGE_ATTR] = found.att, found.edge_attr
    grads[_EDGE_MATRIX] = (
        found.edge_key if found.edge_value is None else found.edge_key.add_(found.edge_value)
    )


# Torch takes microseconds to find that there is nothing to do, so these two look first.
def _cast(tensor: Any, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _reshaped(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)
