"""The workloads on batches of dense masks, or on all pairs."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fastgat.bench.case import IN_FEATURES, Case
from fastgat.bench.contenders.base import Contender
from fastgat.bench.workload import Results, Step, Workload
from fastgat.graph import cache

_PAIRS_AT_ONCE = 1 << 24  # drawn as floats, so a large mask is made in parts


class _Masked(Workload):
    """Each sample has a random boolean mask with a full diagonal, and a new one on each call."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        assert case.pairs is not None
        self.lead = batch, nodes = case.pairs.batch, case.pairs.nodes
        self.mask = None
        if case.pairs.density is not None:
            # Four masks can be alive: this one, the last call's, and two while `roll` makes the next.
            self._require(4 * batch * nodes**2 // case.torch_dtype.itemsize, "the masks")
            mask = torch.empty(batch, nodes, nodes, dtype=torch.bool)
            for rows in mask.view(-1, nodes).split(max(_PAIRS_AT_ONCE // nodes, 1)):
                torch.lt(torch.rand(rows.shape, generator=self._generator), case.pairs.density, out=rows)
            mask.diagonal(dim1=1, dim2=2).fill_(True)
            self.mask = mask.to(case.device)

    def _with_new_masks(self, run: Callable[[Tensor | None], Results]) -> Step:
        shifts, mask = itertools.count(), None

        def renumber() -> None:
            nonlocal mask
            cache.clear()
            shift = next(shifts)
            mask = None if self.mask is None else self.mask.roll((shift, shift), (1, 2))

        return Step(lambda: run(mask), renumber)


class DenseOperator(_Masked):
    """Forward + backward from values, scores and the mask. All samples share the edge terms."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        self.tensors, self.edge_terms = self._operator_inputs(), self._edge_terms()
        self.upstream = self._random(*self.lead, case.heads, case.dim)

    def _step(self, contender: Contender) -> Step:
        attend = contender.dense_operator(self.case)
        leaves = {name: tensor.requires_grad_() for name, tensor in (self.tensors | self.edge_terms).items()}
        names = ["output", *(f"gradient of {name}" for name in leaves)]

        def run(mask: Tensor | None) -> Results:
            out = attend(*self.tensors.values(), mask, **self.edge_terms)
            gradients = torch.autograd.grad(out, list(leaves.values()), self.upstream)
            return dict(zip(names, (out, *gradients), strict=True))

        return self._with_new_masks(run)


class DenseLayer(_Masked):
    """A hidden layer's forward + backward from features and the mask."""

    def __init__(self, case: Case, precision: torch.dtype) -> None:
        super().__init__(case, precision)
        self.weights = self._layer_weights()
        self.x = self._random(*self.lead, IN_FEATURES).requires_grad_()
        self.upstream = self._random(*self.lead, case.heads * case.dim)

    def _step(self, contender: Contender) -> Step:
        layer = contender.layer(self.case, self.weights)
        leaves = [self.x, *layer.parameters]

        def run(mask: Tensor | None) -> Results:
            out = layer.call(self.x, mask)
            return {"output": out, "gradient of x": torch.autograd.grad(out, leaves, self.upstream)[0]}

        return self._with_new_masks(run)
