"""Attention and aggregation on the general engine. A backward pass that is differentiated runs these."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat.backends import reference
from fastgat.backends.interface import AggregateCall, Call, Inputs, Options, sum_dtype
from fastgat.backends.reference import aggregation
from fastgat.backends.reference.steps import seed_for
from fastgat.backends.scores import ADDITIVE, DOT, GATV2, SCORES
from fastgat.graph.mask import Mask
from fastgat.ops.program import Edges, edge_count, edges_of, run_program
from fastgat.program import steps
from fastgat.program.derive import where
from fastgat.program.steps import (
    DST,
    EDGE,
    SHARED,
    SRC,
    Program,
    Result,
    Step,
    fold,
    pointwise,
    spread,
    total,
)

# What each of `Inputs` has a row for.
_PLACES = SRC, SRC, DST, SHARED, EDGE, EDGE, EDGE, EDGE, SHARED, SHARED


def attention(call: Call) -> tuple[Tensor, Tensor | None]:
    """As `reference.attention`."""
    given, options = call.inputs, call.options
    has_level_rows = isinstance(call.structure, Mask) and call.structure.is_level is not None
    if has_level_rows or any(tensor is not None and not tensor.numel() for tensor in given):
        return reference.attention(call)
    heads, dtype = given.value.shape[-2], sum_dtype(given.value.dtype)
    tail = 2 + SCORES[options.score].has_channels

    def one(sample: int, edges: Edges, ids: Tensor | None) -> list[Tensor]:
        axes = 3, tail, tail, 2, tail, 2, 2, 2, 3, 3
        own = Inputs._make(
            _of_sample(*args, sample, ids, dtype) for args in zip(given, _PLACES, axes, strict=True)
        )
        seed, rate = None if call.seed is None else seed_for(call.seed, sample), options.dropout
        if seed is not None and ids is not None:  # a mask's dropout goes by the pair, and not by the edge
            kept, rate = reference.keep_factors(seed, (), ids, heads, rate, dtype), 0.0
            own = own._replace(edge_weight=kept if own.edge_weight is None else own.edge_weight * kept)
        shapes = tuple(
            t if t is None else t.shape[place != SHARED :] for t, place in zip(own, _PLACES, strict=True)
        )
        program = _attention(shapes, options._replace(dropout=rate), dtype)
        inputs = [tensor for tensor in own if tensor is not None]
        results = list(run_program(program, inputs, edges, seed, options.backend)[: len(program.results)])
        if options.return_attention and ids is not None:
            results[1] = results[1].new_zeros(call.num_edge_ids(), heads).index_copy(0, ids, results[1])
        return results

    out, *weights = _each_sample(one, given.value, 3, call.structure)
    return out, weights[0] if weights else None


@functools.lru_cache(maxsize=256)
def _attention(shapes: tuple[Any, ...], options: Options, dtype: torch.dtype) -> Program:
    inputs, named = list[Step](), list[Any]()
    for shape, place in zip(shapes, _PLACES, strict=True):
        inputs += [] if shape is None else [steps.given(len(inputs), place, shape.numel())]
        named.append(None if shape is None else inputs[-1])
    value, src, dst, att, term, bias, weight, attr, edge_key, edge_value = named
    (heads, width), score = shapes[0], SCORES[options.score]
    channels, features = shapes[1][-1] if score.has_channels else 1, attr.width if attr else 0

    def by_head(x: Step, own: int = 1) -> Step:
        """`x` with `own` numbers for each head, also if it has one set of them that all heads share."""
        return spread(x, 1, heads * own // x.width, x.width)

    if score is DOT:
        e = fold(dst * src, heads, channels, 1)
        if edge_key:  # the score is linear, so the matrix goes to the targets
            query = steps.product(dst, edge_key, 1, heads, channels, features)
            e = e + fold(query * by_head(attr, features), heads, features, 1)
        e = e * options.scale
    else:
        assert score in (ADDITIVE, GATV2), f"the score {score.name} has no form in steps"
        parts = [steps.constant(0, EDGE, heads * channels), dst, src, term and by_head(term, channels)]
        if edge_key:
            matrix = steps.transposed(edge_key, 1, heads * channels, features)
            parts.append(steps.product(attr, matrix, 1, 1, features, heads * channels))
        z, above, below = functools.reduce(operator.add, filter(None, parts)), *options[:2]
        z = steps.gather(z, EDGE)
        e = pointwise("leaky", z, z, below) if above == 1 else where(z > 0, z * above, z * below)
        e = fold(e * att, heads, channels, 1) if score is GATV2 else e
    mass, sums, _ = steps.exponentials(e + by_head(bias) if bias else e, DST)
    mass = mass * steps.noise(0, options.dropout, heads) if options.dropout else mass
    mass = mass * by_head(weight) if weight else mass
    out = total("sum", spread(mass, heads, width, 1) * value, DST)
    if edge_value:
        attrs = total("sum", spread(mass, heads, features, 1) * by_head(attr, features), DST)
        out = out + steps.product(
            attrs, steps.transposed(edge_value, heads, width, features), 1, heads, features, width
        )
    results = [Result(out / spread(sums, heads, width, 1), (heads, width)), Result(mass / sums, (heads,))]
    return Program(tuple(inputs), tuple(results[: 1 + options.return_attention]), dtype)


def aggregate(call: AggregateCall) -> tuple[Tensor]:
    """As `aggregation.aggregate`."""
    (value, weight), (reduce, backend) = call.inputs, call.options
    if not value.numel():
        return aggregation.aggregate(call)

    def one(sample: int, edges: Edges, ids: Tensor | None) -> list[Tensor]:
        count = edge_count(edges)
        # The first edge that holds a maximum is found by its number, which must be exact.
        dtype = torch.float64 if reduce == "max" and count > 2**24 else sum_dtype(value.dtype)
        inputs = [
            _of_sample(value, SRC, 2, sample, ids, dtype),
            _of_sample(weight, EDGE, 1, sample, ids, dtype),
        ]
        inputs += [torch.arange(count, dtype=dtype, device=value.device)] if reduce == "max" else []
        program = _aggregate(value.shape[-1], weight is not None, reduce, dtype)
        return [run_program(program, [t for t in inputs if t is not None], edges, None, backend)[0]]

    return (_each_sample(one, value, 2, call.structure)[0],)


@functools.lru_cache(maxsize=256)
def _aggregate(width: int, has_weight: bool, reduce: str, dtype: torch.dtype) -> Program:
    inputs = [
        steps.given(0, SRC, width),
        *[steps.given(1 + k, EDGE, 1) for k in range(has_weight + (reduce == "max"))],
    ]
    value, *others = steps.gather(inputs[0], EDGE), *[spread(step, 1, width, 1) for step in inputs[1:]]
    factors = [value, *others[:has_weight]]
    if reduce == "max":
        message = functools.reduce(operator.mul, factors)
        is_largest = pointwise("eq", message, total("max", message, DST)) + (
            1 - pointwise("eq", message, message)
        )
        is_first = pointwise("eq", -others[-1], total("max", where(is_largest, -others[-1], -torch.inf), DST))
        factors = [where(is_first, factor, 0) for factor in factors]
    out = total("sum", functools.reduce(operator.mul, factors), DST)
    if reduce == "mean":
        out = out / spread(total("sum", steps.constant(1, EDGE, 1), DST), 1, width, 1)
    return Program(tuple(inputs), (Result(out, (width,)),), dtype)


def _of_sample(
    tensor: Any, place: int, axes: int, sample: int, ids: Tensor | None, dtype: torch.dtype
) -> Any:
    if tensor is None:
        return None
    tensor = tensor[sample % len(tensor)] if tensor.dim() > axes else tensor
    if place != EDGE:
        return tensor.to(dtype)
    return tensor if ids is None else tensor.index_select(0, ids)


def _each_sample(one: Callable[..., list[Tensor]], value: Tensor, axes: int, structure: Any) -> list[Tensor]:
    """`one(sample, its edges, their positions among all pairs if they are a mask's)`, stacked."""
    results = []
    for sample in range(len(value) if value.dim() > axes else 1):
        own, ids = structure, None
        if isinstance(own, Mask) and own.batch_shape:
            own = Mask.of([own.bits[sample], own.sources])
        if (edges := edges_of(own)) is not own:
            src, dst = edges.edge_index().long()
            ids = dst * edges.num_src + src
        results.append(one(sample, edges, ids))
    joined = map(torch.stack, zip(*results, strict=True)) if value.dim() > axes else results[0]
    return [tensor.to(value.dtype) for tensor in joined]
