"""Cutting a program into sweeps: passes over the edges or the nodes, each of which needs only earlier ones.

Nothing is kept for an edge. A sweep computes again whatever it needs of it, from the inputs and the totals.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fastgat.program.steps import EDGE, TOTALS, WITH_MATRIX, Program, Step, replaced, walk


class Write(NamedTuple):
    """A tensor that a sweep fills, by totalling rows if `is_total`, and else by storing those of `step`."""

    step: Step
    tensor: int
    is_total: bool

    @property
    def rows(self) -> tuple[Step, ...]:
        return self.step.args if self.is_total else (self.step,)

    @property
    def domain(self) -> int:
        return self.rows[0].place


class Sweep(NamedTuple):
    domain: int
    writes: list[Write]


@dataclass
class Schedule:
    """Tensors are numbered: the inputs, the outputs, and then one for each of `scratch`."""

    sweeps: list[Sweep]
    homes: dict[Step, int]  # the tensor of each step that a later sweep reads
    scratch: list[Step]


def source_of(step: Step) -> Step | None:
    """What a step reads from memory, if anything."""
    if step.op == "given" or step.op in TOTALS:
        return step
    return step.args[-1] if step.op == "gather" or step.op in WITH_MATRIX else None


def operands_of(step: Step) -> tuple[Step, ...]:
    """The step's operands that are computed in the same sweep, and not read from memory."""
    return step.args if source_of(step) is None else step.args[: step.op in WITH_MATRIX]


def steps_of(writes: Iterable[Write]) -> list[Step]:
    return walk([row for write in writes for row in write.rows], operands_of)


def schedule(program: Program) -> Schedule:
    roots = replaced(
        [out.step for out in program.outputs], lambda s, args: args[0] if s.op == "stop" else None
    )
    homes, scratch = {step: k for k, step in enumerate(program.inputs)}, list[Step]()
    writes, first = list[Write](), len(homes)
    # In reverse, a saved total gets its tensor before a result that equals it. The result is then a copy,
    # which the user may edit without harming backward.
    for k, step in reversed(list(enumerate(roots, first))):
        writes.append(Write(step, k, step.op in TOTALS and step not in homes))
        if step.place != EDGE:
            homes.setdefault(step, k)
    needs: dict[int, set[int]] = {}
    for write in writes:  # the loop appends the writes that these depend on
        sources = [source for step in steps_of([write]) if (source := source_of(step))]
        for source in sources:
            if source not in homes:
                homes[source] = first + len(roots) + len(scratch)
                scratch.append(source)
                writes.append(Write(source, homes[source], source.op in TOTALS))
        needs[write.tensor] = {homes[source] for source in sources} - set(range(first))
    return Schedule(_in_order(writes, needs), homes, scratch)


def _in_order(writes: list[Write], needs: dict[int, set[int]]) -> list[Sweep]:
    """Sweeps over nodes run as early as they can, and those over edges as late, so that they merge."""
    later: dict[int, int] = {}  # for each tensor, the longest chain of sweeps over edges that waits for it

    def chain(write: Write) -> int:
        if write.tensor not in later:
            waiting = [own for own in writes if write.tensor in needs[own.tensor]]
            later[write.tensor] = max((chain(own) + (own.domain == EDGE) for own in waiting), default=0)
        return later[write.tensor]

    sweeps, done = [], set[int]()
    while ready := [w for w in writes if w.tensor not in done and needs[w.tensor] <= done]:
        domain = min(write.domain for write in ready)
        own = [write for write in ready if write.domain == domain]
        longest = max(map(chain, own))
        sweeps.append(Sweep(domain, [write for write in own if domain != EDGE or chain(write) == longest]))
        done.update(write.tensor for write in sweeps[-1].writes)
    return sweeps
