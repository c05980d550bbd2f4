"""Rewriting a graph that Dynamo captured, so that programs compute its attention. The rest runs as written."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fastgat import _dynamo
from fastgat._torch import ends_a_repetition
from fastgat.ops import tally
from fastgat.ops.routing import ROUTED, routed
from fastgat.program.ir import Input, Unfusable, walk
from fastgat.program.sizes import estimate, is_symbolic
from fastgat.program.trace import VIEWS, Trace, Value
from fastgat.swap import sizes
from fastgat.swap.sites import Plan, Site

# A fused call pays once the author's largest tensor has this many elements, over pairs or over listed edges.
LEAST_ELEMENTS = {"pairs": 1 << 17, "edges": 1 << 15}


class TooSmall(Exception):
    """Raised by a rewritten graph before it has done anything."""


@dataclass(frozen=True)
class Finding:
    """A sum or softmax over pairs or edges. It is fused unless it has a `reason`, or `part` notes one."""

    modules: tuple[str, ...]  # see `_dynamo.modules_around`
    reason: str | None
    part: Any = None
    # For a fused one, the modules around all that it replaces. Such a module could fuse it by itself.
    within: tuple[str, ...] = ()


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
        self.program, self.original, self.copied, self.line = (
            site.program,
            original,
            copied,
            _dynamo.line_of(site.node),
        )
        self.count = len(site.program.sources) + len(site.program.symbols)
        self.add = None if site.base is None else Tensor.add_ if root.is_edit else Tensor.add
        self.dtype, self.is_meta = root.dtype, root.fake.is_meta
        self.order = (
            None if site.order == sorted(site.order) else [*map(site.order.index, sorted(site.order))]
        )
        self.contexts = [torch.no_grad] * (root.name == "detach" and root.mode[0])
        self.contexts += [
            lambda device=root.fake.device.type: torch.autocast(device, enabled=False)
        ] * root.mode[1]  # type: ignore[list-item]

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
            tally.note(f"{reason}, at {self.line}" if self.line else reason, self)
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


def rewrite(module: fx.GraphModule, *, raises_if_small: bool) -> Rewritten:
    """Gives a new module, and leaves this one as it is."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    sizes.detach_from_tensors(graph)
    plan = Plan(trace := Trace(graph))
    findings = [
        Finding(tuple(_dynamo.modules_around(node)), reason) for node, reason in plan.refusals.items()
    ]
    ours = [value.node for value in trace.values if value.name == "fastgat" and value.node in plan.live]
    findings += [Finding(around := tuple(_dynamo.modules_around(node)), None, None, around) for node in ours]
    edits_inputs = any(
        trace.writers[value.memory] for value in trace.values if value.node.op == "placeholder"
    )
    if not plan.sites:
        return Rewritten(module, findings, edits_inputs)

    sites = sorted(plan.sites.values(), key=lambda site: plan.position[site.node])
    first = next(node for node in graph.nodes if node.op != "placeholder")
    calls = [_call_of(site, plan) for site in sites]
    for site, (call, arguments) in zip(sites, calls, strict=True):
        around = [
            _dynamo.modules_around(node) for node in site.replaced if _is_wide(trace.results[node], site)
        ]
        within = tuple(path for path in around[0] if all(path in own for own in around)) if around else ()
        findings.append(Finding(tuple(_dynamo.modules_around(site.node)), site.caveat, call, within))
        site.node.op, site.node.target, site.node.args, site.node.kwargs = (
            "call_function",
            call,
            arguments,
            {},
        )
    if raises_if_small:
        share = sympy.Add(*[_elements(site, graph) for site in sites])
        with graph.inserting_before(first):
            graph.call_function(_require_gain, (sizes.node_of(share, first), *_kinds(sites)))
    for node in reversed(list(graph.nodes)):
        if node in plan.position and node not in plan.live and not node.users:
            graph.erase_node(node)
        elif node.op == "call_function" and node.target in ROUTED and node.args and raises_if_small:
            node.target = _routing(node.target)
        elif _dynamo.is_assertion(node):
            node.target = _assert
    return Rewritten(fx.GraphModule(module, graph), findings, edits_inputs)


def _routing(function: Any) -> Callable[..., Tensor]:
    def route(*args: Any, **kwargs: Any) -> Tensor:
        return routed(function, *args, **kwargs)

    return route


def _is_wide(value: Any, site: Site) -> bool:
    return isinstance(value, Value) and value in site.chain


def _kinds(sites: list[Site]) -> list[int]:
    return [sum(site.found.reading.pairs.edge is None for site in sites), len(sites)]


def _require_gain(elements: int, over_pairs: int, count: int) -> None:
    if elements < over_pairs * LEAST_ELEMENTS["pairs"] + (count - over_pairs) * LEAST_ELEMENTS["edges"]:
        raise TooSmall


def _assert(condition: Tensor, message: str = "assertion error") -> None:
    assert condition, message


def _elements(site: Site, graph: fx.Graph) -> Any:
    """Of the author's largest tensor, from the sizes of the inputs. One that depends on data counts as their sum."""
    made = [value for value in site.chain if value.name not in VIEWS or value.name in ("repeat", "clone")]
    largest = max((math.prod(value.shape) for value in made), key=estimate)
    if not is_symbolic(largest):
        return largest
    inputs = [_dynamo.example_of(node) for node in graph.nodes if node.op == "placeholder"]
    known = {size for t in inputs if isinstance(t, Tensor) for size in map(_dynamo.expression, t.shape)}
    known = {size for size in known if isinstance(size, sympy.Symbol)}
    largest = largest.replace(lambda part: isinstance(part, sympy.Function), lambda part: part.args[0])
    return largest.subs(dict.fromkeys(largest.free_symbols - known, sympy.Add(*known)))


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
    """`torch.compile(backend="fastgat")`. A fused call tests values, so Inductor compiles what lies around it."""
    rewritten = None if obstacle_in(module.graph) else rewrite(module, raises_if_small=False)
    if rewritten is None or rewritten.graph is module:
        return torch.compile(module, **options) if options else _dynamo.inductor()(module, example_inputs)
    for node in rewritten.graph.graph.nodes:
        if isinstance(node.target, FusedCall):
            node.target = torch.compiler.disable(node.target.__call__)
    rewritten.graph.recompile()
    return torch.compile(rewritten.graph.forward, **options)
