"""The general engine's form of an edge program: steps on flat rows, with no labels and no broadcasting.

A step has a row of `width` entries for each edge, for each node of one end, or just one, as its `place` says.
With q of the targets and k of the sources, the sum over j of <q_i, k_j> k_j for 4 heads of 16 channels is

    q, k = given(0, DST, 64), given(1, SRC, 64)
    out  = total("sum", spread(fold(q * k, 4, 16, 1), 4, 16, 1) * k, DST)

where `q * k` gathers both to the edges. Steps on nodes run only on the nodes that have edges, and the others
get zeros. Truth values are 0 and 1. Steps that are built alike are one object, so nothing is computed twice.
"""

import functools
import json
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

SHARED, DST, SRC, EDGE = range(4)
# The operations that join many rows into one. "peak" is a maximum that starts at the lowest finite number,
# and "outer" a sum of outer products.
TOTALS = ("sum", "max", "peak", "outer")
# The operations whose second operand is a shared matrix, which is read in place and not gathered.
WITH_MATRIX = ("product", "lookup")


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    op: str
    args: tuple["Step", ...]
    place: int
    width: int
    params: tuple[Any, ...]

    def __add__(self, other: "Step | float") -> "Step":
        return pointwise("add", self, other)

    def __sub__(self, other: "Step | float") -> "Step":
        return pointwise("sub", self, other)

    def __rsub__(self, other: float) -> "Step":
        return pointwise("sub", other, self)

    def __mul__(self, other: "Step | float") -> "Step":
        return pointwise("mul", self, other)

    def __truediv__(self, other: "Step | float") -> "Step":
        return pointwise("div", self, other)

    def __rtruediv__(self, other: float) -> "Step":
        return pointwise("div", other, self)

    def __neg__(self) -> "Step":
        return pointwise("neg", self)

    def __gt__(self, other: "Step | float") -> "Step":
        return pointwise("gt", self, other)

    def __ge__(self, other: "Step | float") -> "Step":
        return pointwise("ge", self, other)

    def __lt__(self, other: "Step | float") -> "Step":
        return pointwise("gt", other, self)

    def __le__(self, other: "Step | float") -> "Step":
        return pointwise("ge", other, self)

    __radd__, __rmul__ = __add__, __mul__

    @property
    def number(self) -> float | None:
        return self.params[0] if self.op == "constant" else None


_made: "weakref.WeakValueDictionary[Any, Step]" = weakref.WeakValueDictionary()


def make(op: str, args: Iterable[Step], place: int, width: int, *params: Any) -> Step:
    args = tuple(args)
    # Constants are compared by their text, so that -0.0 differs from 0.0 and NaN equals NaN. The operands'
    # ids are safe as a key, since a step keeps its operands alive.
    key = op, tuple(map(id, args)), place, width, repr(params) if op == "constant" else params
    return _made.setdefault(key, Step(op, args, place, width, params))


def given(position: int, place: int, width: int) -> Step:
    return make("given", (), place, width, position)


def constant(number: float, place: int, width: int) -> Step:
    return make("constant", (), place, width, float(number))


def noise(draw: int, rate: float, width: int) -> Step:
    """Dropout's factors: the hash of the call's seed, with `draw` as the sample and each entry as a head."""
    return make("noise", (), EDGE, width, draw, rate)


def gather(x: Step, place: int) -> Step:
    """Each row of `place` gets the row of x that it belongs to."""
    if x.place == place:
        return x
    if x.number is not None:
        return constant(x.number, place, x.width)
    return make("gather", x.args if x.op == "gather" else (x,), place, x.width)


def total(op: str, x: Step, place: int) -> Step:
    """Joins the rows of x that belong to one row of `place`. With "sum", it is the transpose of `gather`."""
    return make(op, (x,), place, x.width)


def common_place(steps: Iterable[Step]) -> int:
    places = {step.place for step in steps} - {SHARED}
    return EDGE if len(places) > 1 else max(places, default=SHARED)


def pointwise(op: str, *operands: Step | float) -> Step:
    """An operation named in `derive.SLOPES`, entry by entry. Trivial ones, such as `x * 1`, are left out."""
    steps = [operand for operand in operands if isinstance(operand, Step)]
    place, width = common_place(steps), steps[0].width
    args = [gather(x, place) if isinstance(x, Step) else constant(x, place, width) for x in operands]
    if op in ("add", "mul") and args[0].number is not None:
        args.reverse()
    if args[-1].number == {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op, "never"):
        return args[0]
    if op == "mul" and args[1].number == -1:
        return -args[0]
    if op == "neg" and args[0].op == "neg":
        return args[0].args[0]
    if op == "add" and args[1].op == "neg":
        return args[0] - args[1].args[0]
    return make(op, args, place, width)


def spread(x: Step, outer: int, middle: int, inner: int) -> Step:
    """From [outer, inner] to [outer, middle, inner], by repeating."""
    if x.number is not None:
        return constant(x.number, x.place, x.width * middle)
    return x if middle == 1 else make("spread", (x,), x.place, x.width * middle, outer, middle, inner)


def fold(x: Step, outer: int, middle: int, inner: int, op: str = "fold") -> Step:
    """From [outer, middle, inner] to [outer, inner], by summing, or with "fold_max" by taking the largest."""
    return x if middle == 1 else make(op, (x,), x.place, outer * inner, outer, middle, inner)


def take(x: Step, entries: Sequence[int]) -> Step:
    """These entries of x, and zeros for -1."""
    if x.op == "take":
        x, entries = x.args[0], [-1 if entry < 0 else x.params[entry] for entry in entries]
    return x if list(entries) == list(range(x.width)) else make("take", (x,), x.place, len(entries), *entries)


def transposed(matrix: Step, groups: int, rows: int, columns: int) -> Step:
    entries = [
        (k * rows + r) * columns + c for k in range(groups) for c in range(columns) for r in range(rows)
    ]
    return take(matrix, entries)


def product(x: Step, matrix: Step, repeats: int, groups: int, depth: int, columns: int) -> Step:
    """[repeats, groups, depth] times the shared [groups, depth, columns], for each group."""
    return make("product", (x, matrix), x.place, repeats * groups * columns, repeats, groups, depth, columns)


def outer(x: Step, y: Step, repeats: int, groups: int, depth: int, columns: int) -> Step:
    """The shared sum, over all rows and repeats, of [groups, depth, 1] times [groups, 1, columns]."""
    return make("outer", (x, y), SHARED, groups * depth * columns, repeats, groups, depth, columns)


def lookup(ids: Step, table: Step, rows: int) -> Step:
    """For each entry of `ids`, that row of the shared table."""
    columns = table.width // rows
    return make("lookup", (ids, table), ids.place, ids.width * columns, ids.width, rows, columns)


def exponentials(scores: Step, place: int) -> tuple[Step, Step, Step]:
    """A softmax over each node's edges: its numerators, its denominators, and the shift of its scores.

    A row of -inf gives zeros over 1.
    """
    shift = pointwise("stop", total("peak", scores, place))
    mass = pointwise("exp", scores - shift)
    sums = total("sum", mass, place)
    return mass, pointwise("where", pointwise("eq", sums, 0), 1, sums), shift


def walk(roots: Iterable[Step], operands: Callable[[Step], Iterable[Step]] = lambda s: s.args) -> list[Step]:
    """Each step under these, operands first. It does not recurse, since derivatives grow deep."""
    found: dict[Step, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        step, is_ready = stack.pop()
        if is_ready:
            found[step] = None
        elif step not in found:
            stack += [(step, True), *[(arg, False) for arg in reversed(list(operands(step)))]]
    return list(found)


def replaced(roots: Sequence[Step], rule: Callable[[Step, list[Step]], Step | None]) -> list[Step]:
    """`rule(step, its new operands)` gives a step's replacement, or None to keep it."""
    new: dict[Step, Step] = {}
    for step in walk(roots):
        args = [new[arg] for arg in step.args]
        new[step] = rule(step, args) or make(step.op, args, step.place, step.width, *step.params)
    return [new[root] for root in roots]


class Result(NamedTuple):
    """A tensor that a program gives: [rows, *shape], or just `shape` if it is shared.

    A gradient has instead the shape and dtype of the input at position `like`. Only a result on the edges may
    name its own `dtype`.
    """

    step: Step
    shape: tuple[int, ...] = ()
    like: int | None = None
    dtype: torch.dtype | None = None


@dataclass(eq=False)
class Program:
    """Steps from `inputs` to `results`, computed in `dtype`.

    The input tensors have contiguous rows. Those on the edges may be bool, or narrower than `dtype`.
    """

    inputs: tuple[Step, ...]
    results: tuple[Result, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        steps = walk(result.step for result in self.results)
        read = {arg for step in steps for arg in step.args}
        # Totals that a derivative would have to compute again are saved, as further outputs after the
        # results.
        self.saved = [step for step in steps if step.op in TOTALS and (step in read or step.op == "max")]
        self.outputs = (*self.results, *[Result(step, (step.width,)) for step in self.saved])
        self.draws = any(step.op == "noise" for step in steps)
        self.derived: dict[Any, Any] = {}  # its derivatives, and what the backends have made of it

    @functools.cached_property
    def text(self) -> str:
        """The program as JSON, which is what a compiled or exported graph holds."""
        steps = walk([*self.inputs, *[result.step for result in self.results]])
        at = {step: k for k, step in enumerate(steps)}
        return json.dumps(
            {
                "version": _VERSION,
                "steps": [[s.op, [at[arg] for arg in s.args], s.place, s.width, s.params] for s in steps],
                "inputs": [at[step] for step in self.inputs],
                "results": [[at[r.step], r.shape, r.like, r.dtype and str(r.dtype)] for r in self.results],
                "dtype": str(self.dtype),
            },
            separators=(",", ":"),
        )


_VERSION = 1
_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)}


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> Program:
    """The inverse of `Program.text`."""
    stored, steps = json.loads(text), list[Step]()
    if stored["version"] > _VERSION:
        raise ValueError(
            f"this edge program has format version {stored['version']}: it needs a newer fastgat"
        )
    for op, args, place, width, params in stored["steps"]:
        steps.append(make(op, [steps[k] for k in args], place, width, *params))
    results = [
        Result(steps[k], tuple(shape), like, _DTYPES.get(own)) for k, shape, like, own in stored["results"]
    ]
    return Program(tuple(steps[k] for k in stored["inputs"]), tuple(results), _DTYPES[stored["dtype"]])
