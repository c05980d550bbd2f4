"""The executor of `accelerate`. The tuned operators get what they can compute, and the general engine what
would otherwise need a tensor for each edge and channel.
"""

from collections.abc import Callable

from fastgat.program.general import on_engine
from fastgat.program.ir import Pairs, Softmax, Sum, Term, Total, Unfusable, holds
from fastgat.program.script import Array
from fastgat.program.simplify import factors
from fastgat.program.sizes import estimate, size_of
from fastgat.program.tuned import Tuned

# Up to this many numbers for each edge count as heads, which torch may hold. More go to the engine.
_MAX_HEADS = 16


class Choosing(Tuned):
    engine_refused = False  # whether the engine has refused a term, so that torch computes it on all edges
    is_all_pairs = False  # whether the edges are all pairs, which only the engine takes without a list

    def result(self, term: Term) -> Array:
        """The value of a whole program, each of whose totals goes to the engine or to the tuned operators."""
        for part in outermost(term, self.pairs):
            if self.is_all_pairs:
                self.known[part] = on_engine(self, part)
            elif self.edges is not None and self._needs_engine(part):
                self.known[part] = self._on_engine(part, self.value)
        return self.value(term)

    def _needs_engine(self, term: Term) -> bool:
        """Whether the term is more than the tuned operators take: a weight for each head, times one end's
        rows.
        """
        trailing = self.pairs.trailing(term) - set(self.batch)
        if not isinstance(term, Total):
            return estimate(size_of(trailing)) > _MAX_HEADS
        top, bottom = factors(term.arg)
        weights = [
            part for part in top if self.pairs.side(part) == "ij" or holds(part, Total, Softmax)
        ] + bottom
        heads = frozenset().union(*map(self.pairs.trailing, weights)) - set(self.batch)
        has_values = any(self.pairs.side(part) for part in top if part not in weights)
        return term.kind != "sum" or not has_values or (heads == trailing and estimate(size_of(heads)) > 4)

    def _by_broadcasting(self, term: Sum) -> Array:
        if self.edges is None or self.pairs.side(term) != "ij" or self._is_given(term):
            return super()._by_broadcasting(term)
        return self._on_engine(term, super()._by_broadcasting)

    def _on_engine(self, term: Term, otherwise: Callable[..., Array]) -> Array:
        try:
            return on_engine(self, term)
        except Unfusable:
            self.engine_refused = True
            return otherwise(term)


def outermost(term: Term, pairs: Pairs) -> list[Term]:
    """The program's totals, or the program itself if it has a row for each edge."""
    if isinstance(term, Total) or pairs.side(term) == "ij":
        return [term]
    return list(dict.fromkeys(found for part in term.operands for found in outermost(part, pairs)))
