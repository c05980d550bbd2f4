"""Two more terms, which only the general engine computes on the edges. Both work on an edge's own lanes."""

from dataclasses import dataclass

from fastgat.program.ir import Label, _Unary


@dataclass(frozen=True, eq=False)
class Largest(_Unary):
    """A maximum over channels."""

    over: tuple[Label, ...]

    def _removed(self) -> frozenset[Label]:
        return frozenset(self.over)


@dataclass(frozen=True, eq=False)
class Take(_Unary):
    """Any rearrangement. Entry k along `new` is the operand's `entries[k]` along `old`, or 0 for -1."""

    old: tuple[Label, ...]
    new: tuple[Label, ...]
    entries: tuple[int, ...]

    def _removed(self) -> frozenset[Label]:
        return frozenset(self.old)

    def _added(self) -> frozenset[Label]:
        return frozenset(self.new)
