"""Edge programs on the CPU: their sweeps as instructions for the interpreter in csrc/cpu/simd/program."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.backends.interface import dropout_rule
from fastgat.backends.native import DTYPES
from fastgat.graph.structure import Structure
from fastgat.program.steps import SHARED, WITH_MATRIX, Program, Step
from fastgat.program.sweeps import Schedule, Sweep, operands_of, source_of, steps_of

_STORAGES = (*DTYPES, torch.bool)
# A tile's results should fit the first-level cache beside the rows that it gathers. `_TILES` has the choices
# for its number of rows. The widest vector has `_LANES` lanes.
_TILE_BYTES, _TILES, _LANES = 24 << 10, (64, 32, 16, 8, 4), 16
# These operations count 1 for each number in a sweep's cost, and the others 4.
_CHEAP = (
    "load",
    "store",
    "sum",
    "max",
    "add",
    "sub",
    "mul",
    "neg",
    "mul_add",
    "gate",
    "where",
    "spread",
    "fold",
)


# The interpreter can apply these functions to the sum of two operands in one instruction.
_ADDING = ("exp", "expm1", "sigmoid", "tanh", "relu")


class Instruction(NamedTuple):
    """The struct of that name in csrc/cpu/program/code.h."""

    op: str
    args: Sequence[Any]  # steps, until they are numbered
    tensor: int = -1
    place: int = SHARED
    width: int = 0
    offset: int = 0
    sizes: Sequence[int] = ()
    number: float = 0.0
    runs: Sequence[int] = ()


def prepare(program: Program, schedule: Schedule) -> Any:
    sweeps = [_assembled(sweep, schedule.homes, program.dtype) for sweep in schedule.sweeps]
    return cpu_module.make_plan(sweeps, program.dtype is torch.float64)


def run(plan: Any, tensors: list[Tensor], graph: Any, seed: Tensor | None) -> None:
    rows = (graph.by_dst, graph.by_src) if isinstance(graph, Structure) else None
    own_seed = 0 if seed is None else seed.item()
    cpu_module.run_plan(
        plan, rows, graph.num_src, graph.num_dst, tensors, _STORAGES, own_seed, torch.get_num_threads()
    )


def _instruction(step: Step, homes: dict[Step, int]) -> Instruction:
    base = Instruction(step.op, operands_of(step), width=step.width)
    if (source := source_of(step)) is not None:
        base = base._replace(tensor=homes[source], place=source.place)
        return base._replace(sizes=step.params) if step.op in WITH_MATRIX else base._replace(op="load")
    if step.op == "constant":
        return base._replace(number=step.params[0])
    if step.op == "noise":
        threshold, scale = dropout_rule(step.params[1])
        return base._replace(sizes=(step.params[0], threshold), number=scale)
    return base._replace(runs=_runs(step.params)) if step.op == "take" else base._replace(sizes=step.params)


def _runs(entries: Sequence[int]) -> list[int]:
    """`entries` as flat pairs (first, count) of consecutive ones. A run of -1 stands for zeros."""
    runs: list[int] = []
    for entry in entries:
        if runs and entry == (-1 if runs[-2] < 0 else runs[-2] + runs[-1]):
            runs[-1] += 1
        else:
            runs += [entry, 1]
    return runs


def _instructions(sweep: Sweep, homes: dict[Step, int], dtype: torch.dtype) -> dict[Any, Instruction]:
    """A sweep's instructions in order, by their step or write.

    A write follows its operands at once, which frees their scratch.
    """
    starts = {"max": -math.inf, "peak": torch.finfo(dtype).min}
    code: dict[Any, Instruction] = {}
    for write in reversed(sweep.writes):
        code.update({step: _instruction(step, homes) for step in steps_of([write]) if step not in code})
        step, op = write.step, write.step.op if write.is_total else "store"
        own = Instruction(op.replace("peak", "max"), write.rows, write.tensor, step.place, step.width)
        code[write] = own._replace(sizes=step.params if op == "outer" else (), number=starts.get(op, 0.0))
    return code


def _merged(code: dict[Any, Instruction]) -> dict[Any, Instruction]:
    """Merges pairs of instructions, each of which saves a pass through the cache.

    `spread`, `fold` and `sum` multiply by a second operand, a `sum` with sizes spreads its first, and the
    functions in `_ADDING` add a second one.
    """
    for key, own in code.items():
        for k in (0, 1) if own.op == "mul" else ():
            if (inner := code[own.args[k]]).op == "spread" and len(inner.args) == 1:
                code[key] = inner._replace(args=(inner.args[0], own.args[1 - k]))
        if own.op == "gate" and own.args[0] is own.args[1]:
            code[key] = own._replace(op="relu", args=own.args[:1])
    uses = Counter(arg for own in code.values() for arg in own.args)
    for key, own in code.items():
        for k, inner in [(k, code[arg]) for k, arg in enumerate(own.args) if uses[arg] == 1]:
            if own.op in ("add", "sum", "fold") and inner.op == "mul":
                args = (*inner.args, *own.args[:k], *own.args[k + 1 :])
                code[key] = own._replace(op=own.op.replace("add", "mul_add"), args=args)
            elif own.op == "sum" and inner.op == "spread" and len(inner.args) == 2:
                code[key] = own._replace(args=inner.args, sizes=inner.sizes)
            elif own.op in _ADDING and inner.op == "add":
                code[key] = own._replace(args=inner.args)
    live = {key for key in code if not isinstance(key, Step)}
    for key in reversed(code):
        live.update(code[key].args if key in live else ())
    return {key: own for key, own in code.items() if key in live}


def _assembled(sweep: Sweep, homes: dict[Step, int], dtype: torch.dtype) -> tuple[Any, ...]:
    """The struct `Sweep` of csrc/cpu/program/code.h.

    A result reuses the scratch of one that is no longer read.
    """
    code = _merged(_instructions(sweep, homes, dtype))
    position = {key: k for k, key in enumerate(code)}
    last_reader = {arg: key for key, own in code.items() for arg in own.args}
    # These results are set once for all tiles, so their scratch is never reused.
    fixed = {
        k
        for k, own in code.items()
        if own.op in ("constant", "iota") or (own.op, own.place) == ("load", SHARED)
    }
    free: dict[int, list[int]] = {}
    offsets, scratch, busy, cost = dict[Any, int](), 0, 0, 1
    for key, own in code.items():
        room = -(-own.width // _LANES) * _LANES
        if isinstance(key, Step) and key not in fixed and free.get(room):
            offsets[key] = free[room].pop()
        elif isinstance(key, Step):
            offsets[key], scratch, busy = scratch, scratch + room, busy + own.width * (key not in fixed)
        for arg in set(own.args) - fixed:
            if last_reader[arg] is key:
                free.setdefault(-(-arg.width // _LANES) * _LANES, []).append(offsets[arg])
        is_matrix = own.op in ("product", "outer")
        cost += math.prod(own.sizes) // 2 if is_matrix else (own.width + 8) * (1 if own.op in _CHEAP else 4)
    # A shared matrix is read once for each tile, so a sweep with one takes more rows at a time.
    least = 16 if any(own.op in ("product", "outer") for own in code.values()) else _TILES[-1]
    tile = next((rows for rows in _TILES if rows * busy * dtype.itemsize <= _TILE_BYTES), 0)
    numbered = [
        own._replace(args=[position[arg] for arg in own.args], offset=offsets.get(key, 0))
        for key, own in code.items()
    ]
    return sweep.domain, _TILES[-1] if sweep.domain == SHARED else max(tile, least), scratch, cost, numbered
