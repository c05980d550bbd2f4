"""A sum that `accelerate` found, ready to be called.

`masked.py` has the kind that is written on all pairs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.reference.program import Edges, Reference
from fastgat.ops import tally
from fastgat.program import edges
from fastgat.program.bounds import Bounds
from fastgat.program.choice import Choosing
from fastgat.program.ir import (
    Axes,
    Constant,
    Input,
    Label,
    Pairs,
    Softmax,
    Term,
    Unfusable,
    flat,
    walk,
)
from fastgat.program.masks import Check
from fastgat.program.script import Array, Script, Var
from fastgat.program.sizes import is_symbolic

_ENGINE_REFUSED = "the engine lacks one of its operations, so it makes a tensor for each edge and channel"


class StagedProgram:
    """Computes `term` with an axis for each group of `axes`, from `sources` and then `symbols`.

    A call raises `Unfusable` if its values rule the program out, and has then had no effect. If a call makes
    a tensor for each edge and channel, it says so in the tally behind `fusion_report`.
    """

    def __init__(self, term: Term, axes: Axes, pairs: Pairs, device: torch.device) -> None:
        self.term, self.axes, self.pairs, self.device = term, axes, pairs, device
        parts = list(walk(term, *pairs.indices.values()))
        inputs = [part for part in parts if isinstance(part, Input)]
        self.sources = list(
            dict.fromkeys([*[part.source for part in inputs], *([_origin(pairs)] if pairs.edge else [])])
        )
        labels = {pairs.i, pairs.j, *pairs.indices, *flat(axes)}.union(*[part.labels for part in parts])
        numbers = [label.size for label in labels] + [p.value for p in parts if isinstance(p, Constant)]
        numbers += [item.size for part in inputs for item in flat(part.axes)]  # type: ignore[arg-type]
        self.symbols = list(dict.fromkeys(filter(is_symbolic, numbers)))
        self._variables = [Var(f"x{k}") for k in range(len(self.sources) + len(self.symbols))]
        floats = [part.dtype for part in (term, *inputs) if part.dtype.is_floating_point]
        self.dtype = functools.reduce(torch.promote_types, floats, torch.float32)

    def __call__(self, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def _executor(self, kind: type[Reference], *parameters: str) -> Any:
        """An executor with a new script, which takes these parameters and then the program's inputs."""
        variables = self._variables
        script = Script(*parameters, *[variable.name for variable in variables])
        script.sizes.update(zip(self.symbols, variables[len(self.sources) :], strict=True))
        inputs = dict(zip(self.sources, variables, strict=False))
        return kind(script, self.pairs, inputs, self.dtype, self.device)

    def _finished(self, executor: Choosing, array: Array) -> Callable[..., Tensor]:
        if executor.engine_refused:
            executor.run(tally.note, _ENGINE_REFUSED, self)
        return executor.run.compiled(executor.run.arranged(array, *self.axes))


class OnList(StagedProgram):
    """A program on listed edges."""

    def __init__(self, term: Term, axes: Axes, pairs: Pairs, device: torch.device) -> None:
        super().__init__(term, axes, pairs, device)
        assert pairs.edge is not None
        executor: Choosing = self._executor(Choosing)
        run, edge = executor.run, pairs.edge

        def index(labels: tuple[Label, ...]) -> Any:
            if len(labels) > 1:
                raise Unfusable("a tensor has an axis for each end of the edges")
            return run.arranged(executor.value(pairs.indices[labels[0]]), [edge])

        executor.edges, executor.rows = Edges(edge, frozenset(pairs.indices), index), pairs.i
        ends = [index((pairs.j,)), index((pairs.i,)), run.size([pairs.j]), run.size([pairs.i])]
        executor.graph = run(edges.listed_graph, *ends, executor.inputs[_origin(pairs)])
        bounds = Bounds(executor)
        for part in walk(term):
            if isinstance(part, Softmax):  # the kernels give zeros where all of a node's scores are -inf
                bounds.require(Check(part.arg, (), math.inf, "a score is NaN or infinite"))
        array = executor.result(term)
        self._run = self._finished(executor, executor.on_edges(array) if edge in flat(axes) else array)

    def __call__(self, *inputs: Any) -> Tensor:
        return self._run(*inputs)


def _origin(pairs: Pairs) -> Any:
    """The graph's input from which the sources' indices were made, as by adding loops.

    It outlives the call, so the graph cache can hold on to the edges by it.
    """
    pending = [part.source for part in walk(pairs.indices[pairs.j]) if isinstance(part, Input)]
    for value in pending:
        if value.node.op == "placeholder":
            return value
        pending += [own for own in value.operands if not own.dtype.is_floating_point and own not in pending]
    return pending[0]
