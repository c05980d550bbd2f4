"""Writes the Triton source of one sweep of an edge program.

A program of the grid takes `block` rows at a time, and walks their edges in step, one of each row in a turn.
So a value is [block, entries], a node's total needs no exchange between threads, and nothing is atomic.
"""

import math
from collections.abc import Sequence

import torch

from fastgat.backends.interface import dropout_rule
from fastgat.program.steps import DST, EDGE, SHARED, SRC, WITH_MATRIX, Step
from fastgat.program.sweeps import Write, source_of, steps_of

_POINTWISE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "gt": "({0} > {1}).to(S)",
    "ge": "({0} >= {1}).to(S)",
    "eq": "({0} == {1}).to(S)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "gate": "tl.where({0} <= 0, 0, {1})",
    "leaky": "tl.where({0} > 0, {1}, {1} * {2})",
    "sigmoid_slope": "{1} * ((1 - {0}) * {0})",
    "tanh_slope": "{1} * (1 - {0} * {0})",
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "erf", "sin", "cos", "floor")},
}
_INDEX = {DST: "dst", SRC: "src", EDGE: "edge"}
# A block holds about so many numbers of its widest value. `tl.dot` needs 16 rows, and holds its matrix whole.
_BLOCK_NUMBERS, _MAX_BLOCK, _DOT_SIDE, _MAX_DOT = 2048, 32, 16, 128
NUMBERS = ("has_plan", "count", "chunks", "others")


def padded(width: int) -> int:
    return 1 << (width - 1).bit_length()


def _entries(width: int) -> str:
    return f"tl.arange(0, {padded(width)})[None, :]"


class Source:
    """The kernel `sweep`. After (ptr, neighbor, ids, plan, seed, table) and `NUMBERS`, it takes each of
    `tensors` with its stride, and then room for the partial results of each of `totals`.

    It walks the rows of the end `end`. `table` holds the entries of its `take`s.

    A step that is not pointwise is written by the method named after its `op`. That method gets the text of
    the indices of the step's entries, and returns the text of its value.
    """

    def __init__(
        self, writes: Sequence[Write], end: int, is_listed: bool, homes: dict[Step, int], dtype: torch.dtype
    ) -> None:
        self.writes, self.end, self.domain, self.homes, self.dtype = (
            writes,
            end,
            writes[0].domain,
            homes,
            dtype,
        )
        self.totals = [write for write in writes if write.is_total]
        self.tensors, self.table = list[int](), list[int]()
        self._names, self._before, self._body, self._after = (
            dict[Step, str](),
            list[str](),
            list[str](),
            list[str](),
        )
        self._first, self._last = list[str](), list[str]()
        widest = padded(max(step.width for step in steps_of(writes)))
        self.block = 1 if self.domain == SHARED else min(max(_BLOCK_NUMBERS // widest, 1), _MAX_BLOCK)
        for step in steps_of(writes):
            if source_of(step) is None or step.op in WITH_MATRIX:
                self._value(step)
        for write in writes:
            self._write(write)
        self.text = self._assembled(is_listed)

    def _assembled(self, is_listed: bool) -> str:
        own, other = _INDEX[self.end], _INDEX[DST + SRC - self.end]
        if is_listed and self.domain != SHARED:
            rows = [
                f"item, {own}, begin, length, parts = "
                f"fn.items(first, ptr, plan, has_plan, count, {self.block})"
            ]
            edges = [
                f"{other} = tl.load(neighbor + begin + turn, live, 0).to(tl.int64)",
                "edge = tl.load(ids + begin + turn, live, 0).to(tl.int64)",
            ]
        else:
            rows = [f"item = first + tl.arange(0, {self.block})[:, None].to(tl.int64)", f"{own} = item"]
            rows += ["length = tl.where(item < count, others, 0)", "parts = length * 0"]
            edges = [
                f"{other} = item * 0 + turn",
                f"edge = dst * {'others' if self.end == DST else 'count'} + src",
            ]
        if self.domain == EDGE:
            turn = ["live = turn < length", *edges, *self._body, "turn += 1"]
            body = [
                "longest = tl.max(length)",
                "turn = longest * 0",
                "while turn < longest:",
                *_indented(turn),
            ]
        else:
            body = ["live = length > 0", *self._body]
        block = [*rows, *self._before, *body, *self._after, f"first += tl.num_programs(0) * {self.block}"]
        lines = ["program = tl.program_id(0).to(tl.int64)", f"first = program * {self.block}", *self._first]
        lines += ["while first < count:", *_indented(block), *self._last]
        parameters = ["ptr", "neighbor", "ids", "plan", "seed", "table", *NUMBERS]
        parameters += [f"{kind}{k}" for k in self.tensors for kind in "ts"] + [
            f"p{w.tensor}" for w in self.totals
        ]
        dtype = str(self.dtype).replace("torch", "tl")
        return "\n".join(
            [f"def sweep({', '.join(parameters)}):", *_indented([f"S: tl.constexpr = {dtype}", *lines]), ""]
        )

    def _row(self, tensor: int, place: int) -> str:
        self.tensors += [tensor] * (tensor not in self.tensors)
        return f"t{tensor}" if place == SHARED else f"t{tensor} + {_INDEX[place]} * s{tensor}"

    def _let(self, text: str) -> str:
        self._body.append(f"v{len(self._body)} = {text}")
        return f"v{len(self._body) - 1}"

    def _full(self, width: int, number: float) -> str:
        return f"tl.full(({self.block}, {padded(width)}), float('{number!r}'), S)"

    def _picked(self, step: Step, entry: str, exists: str, fill: str = "0") -> str:
        """The text of these entries of a step. Those of a tensor are loaded where they lie."""
        if (source := source_of(step)) is None or step.op in WITH_MATRIX:
            return f"tl.where({exists}, fn.pick({self._value(step)}, tl.where({exists}, {entry}, 0)), {fill})"
        row = self._row(self.homes[source], source.place) + " + item * 0" * (source.place == SHARED)
        loaded = f"tl.load({row} + ({entry}), live & ({exists}), 0).to(S)"
        return loaded if fill == "0" else f"tl.where({exists}, {loaded}, {fill})"

    def _value(self, step: Step) -> str:
        if step not in self._names:
            if source_of(step) is not None and step.op not in WITH_MATRIX:
                text = self._picked(step, _entries(step.width), f"{_entries(step.width)} < {step.width}")
            elif rule := getattr(self, f"_{step.op.removesuffix('_max')}", None):
                text = rule(step, _entries(step.width))
            else:
                args = [self._value(arg) for arg in step.args]
                text = (
                    _POINTWISE[step.op].format(*args)
                    if step.op in _POINTWISE
                    else f"fn.{step.op}({', '.join(args)})"
                )
            self._names[step] = self._let(text)
        return self._names[step]

    def _constant(self, step: Step, entry: str) -> str:
        return self._full(step.width, step.params[0])

    def _iota(self, step: Step, entry: str) -> str:
        return f"{self._full(step.width, 0.0)} + {entry}.to(S)"

    def _noise(self, step: Step, entry: str) -> str:
        threshold, scale = dropout_rule(step.params[1])
        salt = f"fn.dropout_salt(tl.load(seed), {step.params[0]}, {entry})"
        rule = f"tl.full((1, 1), {threshold}, tl.int64), {self._full(step.width, scale)}"
        return f"fn.keep_factor({salt}, edge, {rule})"

    def _spread(self, step: Step, entry: str) -> str:
        (outer, middle, inner), x = step.params, step.args[0]
        if step.width != padded(step.width):
            return self._picked(
                x, f"{entry} // {middle * inner} * {inner} + {entry} % {inner}", f"{entry} < {step.width}"
            )
        shaped = f"tl.reshape({self._value(x)}, ({self.block}, {outer}, 1, {inner}))"
        return (
            f"tl.reshape(tl.broadcast_to({shaped}, {(self.block, *step.params)}), {(self.block, step.width)})"
        )

    def _take(self, step: Step, entry: str) -> str:
        own = self._let(f"tl.load(table + {len(self.table)} + {entry}, {entry} < {step.width}, -1)")
        self.table += step.params
        return self._picked(step.args[0], own, f"{own} >= 0")

    def _fold(self, step: Step, entry: str) -> str:
        """The entries that are joined are first laid side by side, in runs of a power of two."""
        (_, middle, inner), x = step.params, step.args[0]
        kept, run = padded(step.width), padded(middle)
        if inner == 1 and middle == run:
            runs = self._value(x)
        else:
            to, k = f"({_entries(kept * run)} // {run})", f"({_entries(kept * run)} % {run})"
            own = f"({to} // {inner} * {middle} + {k}) * {inner} + {to} % {inner}"
            fill = "0" if step.op == "fold" else "float('-inf')"
            runs = self._picked(x, own, f"({to} < {step.width}) & ({k} < {middle})", fill)
        shaped = f"tl.reshape({runs}, ({self.block}, {kept}, 1, {run}))"
        joined = f"fn.pair_sum({shaped}, 1)" if step.op == "fold" else f"fn.largest({shaped})"
        return f"tl.reshape({joined}, ({self.block}, {kept}))"

    def _lookup(self, step: Step, entry: str) -> str:
        _, rows, columns = step.params
        ids = self._let(self._picked(step.args[0], f"{entry} // {columns}", f"{entry} < {step.width}"))
        table = self._row(self.homes[step.args[1]], SHARED)
        address = f"{table} + {ids}.to(tl.int64) * {columns} + {entry} % {columns}"
        return f"tl.load({address}, ({ids} >= 0) & ({ids} < {rows}), float('nan'))"

    def _matrix(self, step: Step) -> tuple[str, str] | None:
        """The offsets and the mask of a matrix that suits `tl.dot`."""
        repeats, groups, depth, columns = step.params
        sides = self.block, padded(depth), padded(columns)
        if (
            repeats * groups > 1
            or self.dtype != torch.float32
            or min(sides) < _DOT_SIDE
            or max(sides) > _MAX_DOT
        ):
            return None
        k = f"tl.arange(0, {padded(depth)})[:, None]"
        return (
            f"{k} * {columns} + {_entries(columns)}",
            f"({k} < {depth}) & ({_entries(columns)} < {columns})",
        )

    def _clean(self, step: Step) -> str:
        """With zeros in its spare entries and rows."""
        return f"tl.where(live & ({_entries(step.width)} < {step.width}), {self._value(step)}, 0)"

    def _by_depth(self, step: Step, lines: Sequence[str]) -> None:
        """Runs `lines` for each row k of a matrix, with `factor` the entry of x that meets each column."""
        (repeats, groups, depth, columns), x = step.params, step.args[0]
        entry = _entries(width := repeats * groups * columns)
        factor = self._picked(x, f"{entry} // {columns} * {depth} + k", f"{entry} < {width}")
        name = f"factor{len(self._body)}"
        self._body += [
            f"for k in range({depth}):",
            *_indented([f"{name} = {factor}", *[line.replace("factor", name) for line in lines]]),
        ]

    def _product(self, step: Step, entry: str) -> str:
        (_, groups, depth, columns), matrix = step.params, self._row(self.homes[step.args[1]], SHARED)
        if found := self._matrix(step):
            whole = f"tl.load({matrix} + {found[0]}, {found[1]}, 0)"
            return f"tl.dot({self._clean(step.args[0])}, {whole}, input_precision='ieee')"
        sums = self._let(self._full(step.width, 0.0))
        address = (
            f"{matrix} + ({entry} // {columns} % {groups} * {depth} + k) * {columns} + {entry} % {columns}"
        )
        self._by_depth(step, [f"{sums} += factor * tl.load({address})"])
        return sums

    def _write(self, write: Write) -> None:
        step, k, entry = write.step, write.tensor, _entries(write.step.width)
        exists, share = f"({entry} < {step.width})", f"p{k} + program * {share_width(step)}"
        if not write.is_total:
            row = self._row(k, step.place) + " + item * 0" * (step.place == SHARED)
            rows = "live" if step.place == EDGE else "(item < count)"
            value = f"tl.where(live, {self._value(step)}, 0).to(t{k}.dtype.element_ty)"
            self._body.append(f"tl.store({row} + {entry}, {value}, {rows} & {exists})")
        elif step.op == "outer":
            self._outer(step, f"a{k}", share)
        elif step.place == SHARED:
            self._first.append(f"a{k} = {self._full(step.width, 0.0)}")
            self._body.append(f"a{k} += {self._clean(step.args[0])}")
            self._last.append(f"tl.store({share} + {entry}, tl.sum(a{k}, 0, keep_dims=True), {exists})")
        else:
            start = {"sum": 0.0, "max": -math.inf, "peak": torch.finfo(self.dtype).min}[step.op]
            joined = ("a{0} + {1}" if step.op == "sum" else "fn.maximum(a{0}, {1})").format(
                k, self._value(step.args[0])
            )
            self._before.append(f"a{k} = {self._full(step.width, start)}")
            self._body.append(f"a{k} = tl.where(live, {joined}, a{k})")
            is_whole = "(item >= chunks) & (item < count) & (parts == 0)"
            self._after.append(f"tl.store({self._row(k, step.place)} + {entry}, a{k}, {is_whole} & {exists})")
            self._after.append(
                f"tl.store(p{k} + item * {step.width} + {entry}, a{k}, (item < chunks) & {exists})"
            )

    def _outer(self, step: Step, sums: str, share: str) -> None:
        (_, _, depth, columns), (x, y) = step.params, step.args
        if found := self._matrix(step):
            self._first.append(f"{sums} = tl.zeros(({padded(depth)}, {padded(columns)}), S)")
            self._body.append(
                f"{sums} += tl.dot(tl.trans({self._clean(x)}), {self._clean(y)}, input_precision='ieee')"
            )
            self._last.append(f"tl.store({share} + {found[0]}, {sums}, {found[1]})")
            return
        # The sums stay in this program's own share of memory, which starts as zeros.
        entry, own = _entries(y.width), self._value(y)
        address, exists = (
            f"{share} + ({entry} // {columns} * {depth} + k) * {columns} + {entry} % {columns}",
            f"{entry} < {y.width}",
        )
        added = f"tl.sum(tl.where(live, factor * {own}, 0), 0, keep_dims=True)"
        self._by_depth(step, [f"tl.store({address}, tl.load({address}, {exists}, 0) + {added}, {exists})"])
        self._body.append("tl.debug_barrier()")


def share_width(step: Step) -> int:
    """Of each program's part of a shared total. Repeats are added up afterwards, with the programs."""
    return math.prod(step.params) if step.op == "outer" else step.width


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
