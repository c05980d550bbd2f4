"""The executors of a message: one beside the general engine, and one that insists on the tuned kernels."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.program.ir import Input, Label, Largest, Softmax, Take, Term, Total, Unfusable
from fastgat.program.script import Array, atoms
from fastgat.program.sizes import size_of
from fastgat.program.tuned import Tuned

_NO_MATCH = "it is none of the tuned operators"


class General(Tuned):
    """Also computes `Largest` and `Take` where they belong to nodes. On edges, the engine does."""

    def _largest(self, term: Largest) -> Array:
        return self._reduced(torch.amax, self.value(term.arg), term.over)

    def _take(self, term: Take) -> Array:
        array = self.value(term.arg)
        rest = atoms([label for label in array.order if label not in term.old])
        rows = self.run.arranged(array, *rest, term.old)
        rows = self.run(F.pad, rows, (0, 1)) if min(term.entries) < 0 else rows
        entries = [entry % (size_of(term.old) + 1) for entry in term.entries]
        index = self.run(functools.partial(torch.tensor, entries, device=self.device))
        return Array(self.run(Tensor.index_select, rows, -1, index), (*rest, term.new))


class Matching(General):
    """Uses only the tuned kernels. Raises `Unfusable` if they would need a new tensor on the edges."""

    is_dense = False

    def value(self, term: Term) -> Array:
        is_given = isinstance(term, Input) and term.dtype == self.dtype and not self.is_dense
        if self.pairs.side(term) == "ij" and not is_given:
            raise Unfusable(_NO_MATCH)
        return super().value(term)

    def on_edges(self, array: Array) -> Array:
        if self.is_dense:
            raise Unfusable(_NO_MATCH)
        return super().on_edges(array)

    def _on_edges_only(self, term: Total) -> Array:
        raise Unfusable(_NO_MATCH)

    def _attend(self, softmax: Softmax, summed: tuple[Term, Label] | None, *factors: Any) -> Array:
        # With a weight for each channel, the kernels' scratch would have a row for each edge and channel.
        if summed is None or self.pairs.trailing(summed[0]) <= self.pairs.trailing(softmax):
            raise Unfusable(_NO_MATCH)
        return super()._attend(softmax, summed, *factors)
