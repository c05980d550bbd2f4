"""Rewriting a captured graph, so that programs compute its attention. The rest runs as written."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fastgat import _dynamo
from fastgat._torch import ends_a_repetition
from fastgat.ops import tally
from fastgat.ops.routing import ROUTED, routed
from fastgat.program.ir import Input, Unfusable, walk
from fastgat.program.simplify import MASKING
from fastgat.program.sizes import is_symbolic
from fastgat.program.trace import DROPOUTS, VIEWS, Trace, Value
from fastgat.swap import sizes
from fastgat.swap.sites import Plan, Site, draws

# A fused call pays once the steps that it replaces write this many elements, over pairs or listed edges.
LEAST_ELEMENTS = {"pairs": 600_000, "edges": 500_000}
_FORWARD_ONLY = 2.5  # times as many over pairs, if no backward pass shares the fused call's cost
_ROW = 16  # elements, which each row of a step over edges costs beside its own
_STEPS = 4  # that attention is taken to have where it cannot be read
_PRODUCTS = "mm", "matmul", torch.mm, torch.matmul, operator.matmul
_NARROW, _LEAST_PROJECTED = 16, 1 << 17  # columns of a weight, and elements of what it projects
_COPIES = frozenset(("clone", "repeat"))
_Work = tuple[int, tuple[str, ...]]  # the elements that some sums write, and the kind of each sum


class Declined(Exception):
    """Raised by a rewritten graph before it has done anything. Its argument: whether the call is small."""


@dataclass(frozen=True)
class Finding:
    """A sum or softmax over pairs or edges. It is fused unless it has a `reason`, or `part` notes one."""

    modules: tuple[str, ...]  # see `_dynamo.modules_around`
    reason: str | None
    part: Any = None
    # For a fused one, the modules around all that it replaces. Such a module could fuse it by itself.
    within: tuple[str, ...] = ()
    line: str = ""  # of the sum, for what `part` notes

    def reason_in(self, run: tally.Run) -> str | None:
        noted = run.reasons.get(self.part) if self.part else None
        is_placed = noted and self.line and noted is not tally.TOO_SMALL
        return f"{noted}, at {self.line}" if is_placed else noted or self.reason


@dataclass
class Rewritten:
    graph: fx.GraphModule
    findings: list[Finding] = field(default_factory=list)
    edits_inputs: bool = False


def is_final(error: Exception) -> bool:
    """Whether it would be wrong or useless to answer an error by running the author's own code."""
    return isinstance(error, (tally.NotFused, torch.OutOfMemoryError)) or ends_a_repetition(error)


class FusedCall:
    """Stands in for one node. It takes the program's inputs, perhaps a base, and then those of `original`."""

    def __init__(self, site: Site, original: Callable[..., Tensor], copied: list[int]) -> None:
        root, self.__name__ = site.found.root, "fused_call"
        self.program, self.original, self.copied = site.program, original, copied
        self.count = len(site.program.sources) + len(site.program.symbols)
        self.add = None if site.base is None else Tensor.add_ if root.is_edit else Tensor.add
        self.dtype, self.is_meta = root.dtype, root.fake.is_meta
        self.order = (
            None if site.order == sorted(site.order) else [*map(site.order.index, sorted(site.order))]
        )
        has_grad, is_autocast = root.mode
        self.contexts: list[Any] = [torch.no_grad] if has_grad and root.name == "detach" else []
        if is_autocast:  # a program computes in a type of its own
            device = "cuda" if root.fake.is_cuda else "cpu"
            self.contexts.append(functools.partial(torch.autocast, device, enabled=False))

    def __call__(self, *inputs: Any) -> Tensor:
        own, rest = list(inputs[: self.count]), inputs[self.count + bool(self.add) :]
        if self.is_meta:  # it has no values to test, and costs nothing
            return self.original(*rest)
        for k in self.copied:
            own[k] = own[k].clone()
        try:
            out = self._in_contexts(own) if self.contexts else self.program(*own)
        except Exception as error:  # the author's own code runs, and raises if the fault is in its inputs
            if is_final(error):
                raise
            reason = error.reason if isinstance(error, Unfusable) else f"the fused call failed with {error!r}"
            tally.note(reason, self.program)
        else:
            out = out.contiguous() if out.dtype is self.dtype else out.contiguous().to(self.dtype)
            out = out if self.order is None else out.permute(self.order)
            return out if self.add is None else self.add(inputs[self.count], out)
        return self.original(*rest)

    def _in_contexts(self, inputs: list[Any]) -> Tensor:
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return self.program(*inputs)


def obstacle_in(graph: fx.Graph) -> str | None:
    """What the graph would not do as the author's code does, if anything."""
    for node in graph.nodes:
        what = None
        if _dynamo.is_region(node):
            what = "a custom autograd Function, a checkpoint or a control-flow operator"
        elif _dynamo.name_of(node) == "set_":
            what = "an assignment to `.data`"
        elif _dynamo.is_python_random(node):
            what = "Python's `random`"
        if what:
            return f"{what} cannot be captured" + (f", at {line}" if (line := _dynamo.line_of(node)) else "")
    return None


def rewrite(module: fx.GraphModule, *, stands_in: bool) -> Rewritten:
    """Gives a new module, and leaves this one as it is.

    One that `stands_in` takes the place of the author's code, and so first raises `Declined` unless it gains.
    """
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    # A fill must be known to be one.
    _dynamo.fix_floats(graph, lambda value: abs(value) >= MASKING)
    sizes.detach_from_tensors(graph)
    plan = Plan(trace := Trace(graph))
    sites = sorted(plan.sites.values(), key=lambda site: plan.position[site.node])
    calls = [_call_of(site, plan) for site in sites]
    findings = [Finding(_around(node), reason) for node, reason in plan.refusals.items()]
    ours = [value.node for value in trace.values if value.name == "fastgat" and value.node in plan.live]
    findings += [Finding(_around(node), None) for node in ours]
    if stands_in and (sites or plan.refusals):
        _insert_gate(graph, plan)
    for site, (call, arguments) in zip(sites, calls, strict=True):
        around = [_around(value.node) for value in site.chain if value.constant is None]
        within = tuple(path for path in around[0] if all(path in own for own in around))
        findings.append(
            Finding(_around(site.node), site.caveat, call.program, within, _dynamo.line_of(site.node))
        )
        site.node.op, site.node.target = "call_function", call
        site.node.args, site.node.kwargs = arguments, {}
    for node in reversed(list(graph.nodes)):
        if node in plan.position and node not in plan.live and not node.users:
            graph.erase_node(node)
        elif stands_in and node.op == "call_function" and node.target in ROUTED and node.args:
            node.target = _routing(node.target)
        elif stands_in and _dynamo.is_assertion(node):
            node.target = _assert
        elif stands_in and _is_narrow_projection(node):
            with graph.inserting_before(node):
                node.update_arg(1, graph.call_function(_laid_out_for, node.args))
    edits_inputs = any(trace.writers[v.memory] for v in trace.values if v.node.op == "placeholder")
    return Rewritten(fx.GraphModule(module, graph), findings, edits_inputs)


def _around(node: fx.Node) -> tuple[str, ...]:
    return tuple(_dynamo.modules_around(node))


def _routing(function: Any) -> Callable[..., Tensor]:
    def route(*args: Any, **kwargs: Any) -> Tensor:
        return routed(function, *args, **kwargs)

    return route


def _is_narrow_projection(node: fx.Node) -> bool:
    if node.target not in _PRODUCTS or len(node.args) != 2 or not isinstance(node.args[1], fx.Node):
        return False
    weight = _dynamo.example_of(node.args[1])
    if node.args[1].op != "placeholder" or not isinstance(weight, Tensor) or weight.dim() != 2:
        return False
    return weight.is_cpu and isinstance(weight.shape[1], int) and 1 < weight.shape[1] <= _NARROW


def _laid_out_for(x: Tensor, weight: Tensor) -> Tensor:
    """Torch's product and its gradient take a much faster path if a narrow weight's inputs are adjacent."""
    return weight.t().contiguous().t() if x.numel() >= _LEAST_PROJECTED else weight


def _assert(condition: Tensor, message: str = "assertion error") -> None:
    assert condition, message


def _insert_gate(graph: fx.Graph, plan: Plan) -> None:
    """The author's time goes by the elements that its steps write. A small fused call's is constant."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    # A reentrant checkpoint runs a call without gradients and then with them, and must draw the same masks.
    may_draw = draws(plan.trace.values) or any(value.node.target in DROPOUTS for value in plan.trace.values)
    is_inference = not (torch.is_grad_enabled() or may_draw)

    def measured(sums: list[list[Value]], values: Iterable[Value]) -> tuple[Any, tuple[str, ...]]:
        elements = _from_inputs(sum(math.prod(v.shape) + _ROW * sum(v.gathered[:1]) for v in values), graph)
        kinds = ["edges" if any(value.is_gathered for value in own) else "pairs" for own in sums]
        return sizes.node_of(elements, first), tuple(kinds)

    fused = [[v for v in site.chain if v.name not in VIEWS - _COPIES] for site in plan.sites.values()]
    refused = [plan.trace.reads[node] * _STEPS + plan.trace.made[node] for node in plan.refusals]
    arguments = measured(fused, dict.fromkeys(chain(*fused))), measured(refused, chain(*refused))
    with graph.inserting_before(first):
        graph.call_function(_require_gain, (*arguments, _FORWARD_ONLY if is_inference else 1))


def _require_gain(fused: _Work, refused: _Work, factor: float) -> None:
    if not _is_large(*fused, factor):
        raise Declined(not _is_large(*refused, factor))


def _is_large(elements: int, kinds: tuple[str, ...], factor: float) -> bool:
    least = [LEAST_ELEMENTS[kind] * (factor if kind == "pairs" else 1) for kind in kinds]
    # A further sum shares some of the first one's cost.
    return bool(kinds) and 2 * elements >= max(least) + sum(least)


def _from_inputs(size: Any, graph: fx.Graph) -> Any:
    """An estimate from the sizes of the inputs. A size that depends on data counts as the sum of those."""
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


def _call_of(site: Site, plan: Plan) -> tuple[FusedCall, tuple[Any, ...]]:
    """What replaces the site's node, and its arguments."""
    original, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    given = [
        *dict.fromkeys(
            arg for node in site.replaced for arg in node.all_input_nodes if arg not in site.replaced
        )
    ]
    copies.update((node, original.placeholder(node.name)) for node in given)
    for node in site.replaced:
        copies[node] = original.node_copy(node, copies.__getitem__)
    original.output(copies[site.node])

    # Backward reads the program's inputs. The author's operations may not have, so the author may edit them.
    program, pairs, writers = site.program, site.found.reading.pairs, plan.trace.writers
    on_pairs = {
        p.source
        for p in walk(program.term)
        if isinstance(p, Input) and pairs.own <= p.labels and not pairs.edge
    }
    visible = {value.memory for node in plan.live if node.op == "output" for value in plan.trace.reads[node]}
    visible |= {v.memory for v in plan.trace.values if v.node.op == "placeholder" and v.is_given}
    copied = [
        k
        for k, value in enumerate(program.sources)
        if site.found.root.needs_grad and value.dtype.is_floating_point
        if (value.memory in visible and value not in on_pairs)
        or any(plan.position[writer] > plan.position[site.node] for writer in writers[value.memory])
    ]
    symbols = [sizes.node_of(size, site.node) for size in program.symbols]
    base = [site.base.holder] if site.base else []
    arguments = (*[value.holder for value in program.sources], *symbols, *base, *given)
    return FusedCall(site, fx.GraphModule({}, original).forward, copied), arguments


def compile_backend(module: fx.GraphModule, example_inputs: list[Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile(backend="fastgat")`. A fused call tests values, so Inductor compiles around it."""
    rewritten = None if obstacle_in(module.graph) else rewrite(module, stands_in=False)
    if rewritten is None or not any(finding.part for finding in rewritten.findings):
        return torch.compile(module, **options) if options else _dynamo.inductor()(module, example_inputs)
    for node in rewritten.graph.graph.nodes:
        if isinstance(node.target, FusedCall):
            node.target = torch.compiler.disable(node.target.__call__)
    rewritten.graph.recompile()
    return torch.compile(rewritten.graph.forward, **options)
