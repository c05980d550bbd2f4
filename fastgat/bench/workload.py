"""What all workloads share: seeded inputs for a case, and the step that each contender runs on them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastgat.bench.case import EDGE_DIM, IN_FEATURES, Case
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

    def _operator_inputs(self, *lead: int) -> dict[str, Tensor]:
        """The positional tensors of `gat_attention` or `gatv2_attention`, by name."""
        heads, dim = self.case.heads, self.case.dim
        if self.case.score == "gat":
            return {
                "value": self._random(*lead, heads, dim),
                "score_src": self._random(*lead, heads),
                "score_dst": self._random(*lead, heads),
            }
        return {
            "x_src": self._random(*lead, heads, dim),
            "x_dst": self._random(*lead, heads, dim),
            "att": self._random(heads, dim, scale=dim**-0.5),
        }

    def _layer_weights(self) -> dict[str, Tensor]:
        case = self.case
        width = case.heads * case.dim
        projections = (
            {"src": IN_FEATURES} if case.score == "gat" else {"src": IN_FEATURES, "dst": IN_FEATURES}
        )
        vectors = ["att_src", "att_dst"] if case.score == "gat" else ["att"]
        if case.edge_terms:
            projections["edge"] = EDGE_DIM
            vectors += ["att_edge"] if case.score == "gat" else []
        weights = {name: self._random(width, size, scale=size**-0.5) for name, size in projections.items()}
        weights |= {name: self._random(case.heads, case.dim, scale=case.dim**-0.5) for name in vectors}
        return weights

    def _require(self, elements: int, what: str) -> None:
        try:
            require_memory(elements * self.case.torch_dtype.itemsize, self.case.device)
        except Skipped as reason:
            raise ValueError(f"{what} {reason}") from None
