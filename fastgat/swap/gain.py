"""Whether a captured call is large enough to gain from its fused sums. The rewritten graph tests that first.

On the CPU, the user's code takes time by the elements that its steps write, and a small fused call's time is
constant. On a GPU a small call takes time by its launches, so there the steps themselves are counted.
"""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fastgat import _dynamo
from fastgat.compat.sizes import ELEMENTS_OF_A_LAUNCH, is_launch_bound
from fastgat.program.ir import Noise, Softmax, holds, walk
from fastgat.program.masked import OnPairs
from fastgat.program.sizes import is_symbolic, size_of
from fastgat.program.trace import DROPOUTS, VIEWS, Value
from fastgat.swap import sizes
from fastgat.swap.sites import Plan, Site, draws

# For each kind of sum, the elements that the replaced steps must write for its fused call to pay.
LEAST_ELEMENTS = {
    "edges": 500_000,
    "pairs": 600_000,
    # Weights that the layer hands out. They are computed on a list of the edges, and written for all pairs.
    "weights of pairs": 1_800_000,
    # On a GPU, by how the fused call compares with the steps that it replaces.
    "fewer launches": 0,
    "as many launches": ELEMENTS_OF_A_LAUNCH,
}
# Without a backward pass to share the fused call's cost, a sum over pairs needs so many times more elements.
_FORWARD_ONLY = 2.5
# A step over edges costs, for each edge, as much as writing this many more elements.
_ROW = 16
# Without a mask the kernels visit every pair, which costs as much as this many steps over the scores.
_UNMASKED_STEPS = 2
# At least this share of the user's work counts all the same, so that a large call never holds all its scores.
_LEAST_SHARE = 1 / 3
# A fused sum has about the launches of this many steps, since it must also find its graph.
_STEPS_OF_A_FUSED_SUM = 4
# A sum that could not be read is taken to have this many steps over its operands.
_STEPS_OF_A_REFUSED_SUM = 4
_VIEWS_THAT_COPY = frozenset(("clone", "repeat"))
# The elements that some sums write, how many of those their fused calls cost too, and the kind of each sum.
_Work = tuple[int, int, tuple[str, ...]]


class Declined(Exception):
    """Raised by a rewritten graph before it has done anything. Its argument: whether the call is small."""


def insert_test(graph: fx.Graph, plan: Plan) -> None:
    """Makes the graph begin by raising `Declined`, unless its fused sums gain at the sizes of the call."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    # A reentrant checkpoint runs a call without gradients and then with them, and must draw the same masks.
    may_draw = draws(plan.trace.values) or any(value.node.target in DROPOUTS for value in plan.trace.values)
    is_inference = not (torch.is_grad_enabled() or may_draw)

    def work(kinds: Iterable[str], steps: Iterable[Value], shared: Any = 0) -> Any:
        elements = sum(math.prod(value.shape) + _ROW * sum(value.gathered[:1]) for value in steps)
        return *[sizes.node_of(_from_inputs(size, graph), first) for size in (elements, shared)], tuple(kinds)

    sites = list(plan.sites.values())
    fused = [[value for value in site.chain if value.name not in VIEWS - _VIEWS_THAT_COPY] for site in sites]
    refused = [plan.trace.reads[n] * _STEPS_OF_A_REFUSED_SUM + plan.trace.made[n] for n in plan.refusals]
    kinds, refused_kinds = list(map(_kind, fused, sites)), list(map(_kind, refused))
    if any(is_launch_bound(value.fake) for value in chain(*fused, *refused)):
        saves = "weights of pairs" not in kinds and any(map(_saves_launches, fused, sites))
        kinds = ["fewer launches" if saves else "as many launches"] * len(kinds)
        refused_kinds = ["fewer launches"] * len(refused)
    elif any(holds(site.found.term, Noise) for site in sites):
        # Torch draws a mask of dropout so slowly that this alone pays for writing the weights.
        kinds = ["pairs" if kind == "weights of pairs" else kind for kind in kinds]
    unmasked = sum(map(_unmasked_cost, sites))
    arguments = work(kinds, dict.fromkeys(chain(*fused)), unmasked), work(refused_kinds, chain(*refused))
    with graph.inserting_before(first):
        graph.call_function(_require_gain, (*arguments, _FORWARD_ONLY if is_inference else 1))


def _kind(steps: list[Value], site: Site | None = None) -> str:
    if any(value.is_gathered for value in steps):
        return "edges"
    return "weights of pairs" if site is not None and site.found.total is None else "pairs"


def _saves_launches(steps: list[Value], site: Site) -> bool:
    return holds(site.found.term, Softmax) or len(steps) > _STEPS_OF_A_FUSED_SUM


def _unmasked_cost(site: Site) -> Any:
    """In elements, the part of the user's work that the fused call also has."""
    if not isinstance(site.program, OnPairs) or site.program.masking.conditions:
        return 0
    return _UNMASKED_STEPS * sum(size_of(t.labels) for t in walk(site.found.term) if isinstance(t, Softmax))


def _require_gain(fused: _Work, refused: _Work, factor: float) -> None:
    if not _is_large(*fused, factor):
        raise Declined(not _is_large(*refused, factor))


def _is_large(elements: int, shared: int, kinds: tuple[str, ...], factor: float) -> bool:
    def reaches(work: float, of_pairs: float) -> bool:
        least = [LEAST_ELEMENTS[kind] * (of_pairs if kind == "pairs" else 1) for kind in kinds]
        # Sums share their graph, so the costliest counts in full, and each other one by half.
        return 2 * work >= max(least) + sum(least)

    if not (kinds and reaches(elements, factor)):
        return False
    return not shared or reaches(max(elements - shared, _LEAST_SHARE * elements), 1)


def _from_inputs(size: Any, graph: fx.Graph) -> Any:
    """`size`, estimated from the inputs' sizes alone. One that depends on data counts as the sum of those."""
    if not is_symbolic(size):
        return size
    inputs = [_dynamo.example_of(node) for node in graph.nodes if node.op == "placeholder"]
    known = {own for t in inputs if isinstance(t, Tensor) for own in map(_dynamo.expression, t.shape)}
    known = {own for own in known if isinstance(own, sympy.Symbol)}
    # Of a minimum, a quotient and their like, the first argument is near enough.
    size = size.replace(lambda part: part.args and not _is_arithmetic(part), lambda part: part.args[0])
    return size.subs(dict.fromkeys(size.free_symbols - known, sympy.Add(*known)))


def _is_arithmetic(size: Any) -> bool:
    return isinstance(size, (sympy.Add, sympy.Mul, sympy.Pow))
