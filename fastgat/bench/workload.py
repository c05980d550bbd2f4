"""What all workloads share: seeded inputs for a case, and the step that each contender runs on them."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Contender, Skipped
from fastgat.bench.machine import require_memory

# N×H×D tensors that any step holds at once: inputs, output, upstream gradient and gradients.
_NODE_TENSORS = 6

Results = dict[str, Tensor]


class Step(NamedTuple):
    """`run` is what is measured, and returns what is compared. `setup` precedes each run, unmeasured."""

    run: Callable[[], Results]
    setup: Callable[[], None] = lambda: None

    def once(self) -> Results:
        self.setup()
        return self.run()


class Workload:
    """The inputs of one case, which all contenders share."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        self.case = case
        self._precision = precision
        self._generator = torch.Generator().manual_seed(0)
        rows = case.batch * case.num_nodes * case.heads * case.dim
        self._require(_NODE_TENSORS * rows, f"heads × dim = {case.heads} × {case.dim} on this graph")

    def step(self, contender: Contender) -> Step:
        """The contender's step, or `Skipped` if it cannot run this case."""
        if self.case.workload not in contender.workloads:
            raise Skipped(f"it has no {self.case.workload} workload, only {', '.join(contender.workloads)}")
        if reason := contender.refusal(self.case):
            raise Skipped(reason)
        require_memory(contender.footprint(self.case), self.case.device)
        return self._step(contender)

    def _step(self, contender: Contender) -> Step:
        raise NotImplementedError

    def _random(self, *shape: int, scale: float = 1.0) -> Tensor:
        # Drawn in one dtype on the CPU, so that every dtype and device gets the same problem.
        values = scale * torch.randn(shape, dtype=torch.float32, generator=self._generator)
        return values.to(self._precision).to(self.case.device, self.case.torch_dtype)

    def _tensors(self, shapes: Mapping[str, str]) -> dict[str, Tensor]:
        """Features of unit variance, and weights that keep it so in a product over their last axis."""
        tensors = {}
        for name, letters in shapes.items():
            shape = self.case.shape(letters)
            # The tensor, its gradient, and the draw from which it is made.
            self._require(3 * math.prod(shape), f"{name} of shape {list(shape)}")
            tensors[name] = self._random(*shape, scale=1.0 if letters[0] in "NE" else shape[-1] ** -0.5)
        return tensors

    def _operator_inputs(self) -> dict[str, Tensor]:
        return self._tensors(self.case.spec.inputs)

    def _edge_terms(self) -> dict[str, Tensor]:
        return self._tensors(self.case.spec.edge_terms if self.case.edge_terms else {})

    def _layer_weights(self) -> dict[str, Tensor]:
        spec = self.case.spec
        return self._tensors({**spec.weights, **(spec.edge_weights if self.case.edge_terms else {})})

    def _labelled_nodes(self) -> tuple[Tensor, Tensor]:
        """The nodes to train on, and their classes."""
        data, nodes = self.case.data, self.case.num_nodes
        if data.x is None or data.y is None or data.y.shape != (nodes,) or data.y.is_floating_point():
            raise ValueError(
                f"workload {self.case.workload!r} needs features and a class for each node: "
                f"{data.name} lacks them"
            )
        labelled = data.y >= 0
        if data.train_mask is not None:
            labelled &= data.train_mask.reshape(nodes, -1)[:, 0]
        return labelled.nonzero().flatten(), data.y[labelled]

    def _require(self, elements: int, what: str) -> None:
        try:
            require_memory(elements * self.case.torch_dtype.itemsize, self.case.device)
        except Skipped as reason:
            raise ValueError(f"{what} {reason}") from None
