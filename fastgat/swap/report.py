"""The rows of `fusion_report`, and how tables are printed."""

from collections.abc import Sequence
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    fused_calls: int
    unfused_calls: int
    reason: str  # of an unfused call; empty if there was none


class FusionReport(list[Row]):
    """A list of rows that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no accelerated attention layer"
        return table(("layer", "fused", "unfused", "reason"), [tuple(map(str, row)) for row in self])


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
