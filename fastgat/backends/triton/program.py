"""Edge programs on a GPU: a generated kernel for each sweep and end. Nothing here waits for the device."""

import functools
import hashlib
import linecache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastgat.backends.memory import ordered_sum
from fastgat.backends.triton import functions
from fastgat.backends.triton.scratch import most_shares
from fastgat.backends.triton.source import NUMBERS, Source, padded, share_width
from fastgat.backends.triton.vendors import OPTIONS
from fastgat.graph.structure import Structure
from fastgat.program.steps import DST, EDGE, SHARED, SRC, Program
from fastgat.program.sweeps import Schedule


@functools.lru_cache(maxsize=1024)
def kernel_of(text: str) -> Any:
    """Triton reads a kernel's source again, and finds this one in `linecache`."""
    name = f"<fastgat sweep {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"tl": tl, "fn": functions, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["sweep"], do_not_specialize=NUMBERS)


class Plan:
    def __init__(self, program: Program, schedule: Schedule) -> None:
        self.dtype, self.schedule = program.dtype, schedule
        self._sources: dict[bool, list[Source]] = {}
        self._tables: dict[tuple[Source, torch.device], Tensor] = {}

    def sources(self, is_listed: bool) -> list[Source]:
        """A sweep with totals at both ends becomes two kernels, each of which computes what it needs."""
        if is_listed not in self._sources:
            found = []
            for domain, writes in self.schedule.sweeps:
                places = {write.step.place for write in writes}
                rest = SRC if domain == SRC or (SRC in places and DST not in places) else DST
                for end in (DST, SRC):
                    own = [w for w in writes if (w.step.place if w.step.place in (DST, SRC) else rest) == end]
                    found += [Source(own, end, is_listed, self.schedule.homes, self.dtype)] if own else []
            self._sources[is_listed] = found
        return self._sources[is_listed]

    def table(self, source: Source, device: torch.device) -> Tensor:
        if (source, device) not in self._tables:
            self._tables[source, device] = torch.tensor(source.table or [0], dtype=torch.int32, device=device)
        return self._tables[source, device]


prepare = Plan


def run(plan: Plan, tensors: list[Tensor], graph: Any, seed: Tensor | None) -> None:
    # Triton launches on the current device's current stream. -1, a CPU tensor's, changes nothing.
    with torch.cuda.device(tensors[0].get_device()):
        for source in plan.sources(isinstance(graph, Structure)):
            _launch(source, tensors, graph, seed, plan.table(source, tensors[0].device))


def _launch(source: Source, tensors: list[Tensor], graph: Any, seed: Tensor | None, table: Tensor) -> None:
    count, others = (graph.num_dst, graph.num_src)[:: 1 if source.end == DST else -1]
    rows: Any = [table] * 4  # it stands in for whatever is not read
    chunks = has_plan = 0
    if source.domain == SHARED:
        count, others = 1, int(graph.num_edges > 0 if isinstance(graph, Structure) else count * others > 0)
    elif isinstance(graph, Structure):
        own = graph.by_dst if source.end == DST else graph.by_src
        has_plan = int(source.domain == EDGE and own.plan is not None and own.plan.shape[0] > 0)
        rows, chunks = [*own[:3], own.plan if has_plan else table], own.num_chunks * has_plan
    programs = triton.cdiv(count + chunks, source.block)
    if shared := sum(share_width(write.step) for write in source.totals if write.step.place == SHARED):
        programs = min(programs, most_shares(shared))
    partials = [
        table.new_zeros(
            (programs if step.place == SHARED else max(chunks, 1), share_width(step)), dtype=source.dtype
        )
        for step, *_ in source.totals
    ]
    views = [item for k in source.tensors for t in [tensors[k]] for item in (t, t.stride(0) if t.ndim else 0)]
    numbers = has_plan, count + chunks, chunks, others
    if programs:
        kernel_of(source.text)[(programs,)](
            *rows, table if seed is None else seed, table, *numbers, *views, *partials, **OPTIONS
        )
    for (step, k, _), partial in zip(source.totals, partials, strict=True):
        if step.place == SHARED:
            tensors[k].view(1, -1).copy_(ordered_sum(partial.view(-1, step.width), 0))
        elif chunks:
            sizes = chunks, step.width, padded(step.width), step.op == "sum"
            functions.merge_hubs[(min(chunks // 2, count),)](tensors[k], partial, rows[3], *sizes, **OPTIONS)
