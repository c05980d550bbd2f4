"""The trial of the engine for edge programs.

The user's own program cannot serve, as random numbers may lie outside its domain. This one has each kind of
sweep that the engine generates: a softmax with dropout, a maximum, a shared matrix, and their gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.reference import steps as reference
from fastgat.backends.self_check.trials import DROPOUT, TOLERANCE, Numbers, compare, gradients
from fastgat.graph.structure import Structure
from fastgat.program import steps
from fastgat.program.derive import derivative
from fastgat.program.steps import DST, EDGE, SHARED, SRC, Program, Result

_HEADS, _CHANNELS, _FEATURES = 2, 3, 5
_WIDTH = _HEADS * _CHANNELS


@functools.cache
def _program(dtype: torch.dtype) -> Program:
    places = (SRC, _WIDTH), (DST, _WIDTH), (EDGE, _FEATURES), (SHARED, _FEATURES * _WIDTH)
    src, dst, attr, matrix = inputs = [steps.given(k, *place) for k, place in enumerate(places)]
    hidden = steps.pointwise("tanh", src + dst + steps.product(attr, matrix, 1, 1, _FEATURES, _WIDTH))
    mass, sums, _ = steps.exponentials(steps.fold(hidden, _HEADS, _CHANNELS, 1), DST)
    weights = mass * steps.noise(0, DROPOUT, _HEADS) / sums
    out = steps.total("sum", steps.spread(weights, _HEADS, _CHANNELS, 1) * src, DST)
    largest = steps.total("max", src * dst, DST)
    results = Result(out, (_WIDTH,)), Result(largest, (_WIDTH,)), Result(weights, (_HEADS,))
    return Program(tuple(inputs), results, dtype)


def run(
    launch: Callable[..., Sequence[Tensor]], dtype: torch.dtype, like: Any, device: torch.device, backend: str
) -> None:
    """`launch(program, inputs, edges, seed, backend)` runs the engine. `like` is the kind of graph."""
    numbers, program = Numbers(), _program(dtype)
    for graph in numbers.graphs(like):
        edges = graph.num_edges if isinstance(graph, Structure) else graph.num_dst * graph.num_src
        rows = {SRC: [graph.num_src], DST: [graph.num_dst], EDGE: [edges], SHARED: []}
        given = [numbers.eighths((*rows[step.place], step.width), dtype) for step in program.inputs]
        leaves, seed = [t.double().clone().requires_grad_() for t in given], numbers.seed()
        expected = reference.run(_program(torch.float64), leaves, graph, seed)[: len(program.results)]
        upstream = [numbers.eighths(t.shape, dtype) for t in expected]

        inputs, where = [t.to(device) for t in given], (graph.to(device), seed.to(device), backend)
        outputs = launch(program, inputs, *where)
        found: dict[str, Any] = {
            f"result {k}": pair for k, pair in enumerate(zip(outputs, expected, strict=False))
        }
        derived = derivative(
            program, (True,) * len(inputs), tuple(k < len(upstream) for k in range(len(outputs)))
        )
        grads = launch(
            derived, [*inputs, *outputs[len(upstream) :], *[d.to(device) for d in upstream]], *where
        )
        wanted = gradients(expected, upstream, leaves)
        for result, grad in zip(derived.results, grads, strict=False):
            found[f"the gradient of input {result.like}"] = grad, wanted[result.like or 0]
        compare(found, TOLERANCE[dtype], f"an edge program in {dtype}")
