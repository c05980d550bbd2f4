"""Rewriting a captured graph, so that programs compute its attention. The rest runs as written."""

import contextlib
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fastgat import _dynamo
from fastgat._torch import ends_a_repetition
from fastgat.ops import tally
from fastgat.ops.routing import ROUTED, routed
from fastgat.program.ir import Input, Unfusable, walk
from fastgat.program.simplify import MASKING
from fastgat.program.trace import Trace
from fastgat.swap import gain, sizes
from fastgat.swap.sites import Plan, Site

_PRODUCTS = "mm", "matmul", torch.mm, torch.matmul, operator.matmul
# A weight of at most this many columns is laid out anew, for features of at least this many elements.
_NARROW, _LEAST_PROJECTED = 16, 1 << 17


@dataclass(frozen=True)
class Finding:
    """A sum or softmax over pairs or edges. It is fused unless it has a `reason`, or gets one in a call."""

    modules: tuple[str, ...]  # see `_dynamo.modules_around`
    reason: str | None
    part: Any = None  # the program that computes it, under which a call notes why it was not fused after all
    # For a fused one, the modules around all that it replaces. Such a module could fuse it by itself.
    within: tuple[str, ...] = ()
    line: str = ""  # of the sum in the user's code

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
    """Whether it would be wrong or useless to answer an error by running the user's own code."""
    return isinstance(error, (tally.NotFused, torch.OutOfMemoryError)) or ends_a_repetition(error)


class FusedCall:
    """Replaces one node with a program. If a call's values rule that out, `original` runs the user's steps.

    It takes the program's inputs, then the tensor that a scatter adds to, if any, then `original`'s inputs.
    `copied` holds the places of the inputs that must be cloned for backward.
    """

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
        except Exception as error:  # the user's own code runs, and raises if the fault is in its inputs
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
    """What the graph would not do as the user's code does, if anything."""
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

    With `stands_in`, the user's own code is there to fall back on: the new module raises `gain.Declined` for
    a call that would not gain, and also speeds up dropout, ELU and narrow projections.
    """
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    # A float that is large enough to mask a score must be a constant, to be read as a mask.
    _dynamo.fix_floats(graph, lambda value: abs(value) >= MASKING)
    sizes.detach_from_tensors(graph)
    plan = Plan(trace := Trace(graph))
    sites = sorted(plan.sites.values(), key=lambda site: plan.position[site.node])
    calls = [_call_of(site, plan) for site in sites]
    findings = [Finding(_around(node), reason) for node, reason in plan.refusals.items()]
    ours = [value.node for value in trace.values if value.name == "fastgat" and value.node in plan.live]
    findings += [Finding(_around(node), None) for node in ours]
    if stands_in and (sites or plan.refusals):
        gain.insert_test(graph, plan)
    for site, (call, arguments) in zip(sites, calls, strict=True):
        around = [_around(value.node) for value in site.chain if value.constant is None]
        within = tuple(path for path in around[0] if all(path in own for own in around))
        findings.append(
            Finding(_around(site.node), site.unfused_reason, call.program, within, _dynamo.line_of(site.node))
        )
        site.node.op, site.node.target = "call_function", call
        site.node.args, site.node.kwargs = arguments, {}
    for node in reversed(list(graph.nodes)):
        if node in plan.position and node not in plan.live and not node.users:
            graph.erase_node(node)
        elif stands_in and _is_routed(node):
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


def _is_routed(node: fx.Node) -> bool:
    """Whether it is a dropout or an ELU on the CPU, where ours are faster than torch's."""
    is_candidate = node.op == "call_function" and node.target in ROUTED and bool(node.args)
    return is_candidate and getattr(_dynamo.example_of(node), "is_cpu", False)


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
    """Torch's product and its gradient are much faster if a narrow weight is stored column by column."""
    return weight.t().contiguous().t() if x.numel() >= _LEAST_PROJECTED else weight


def _assert(condition: Tensor, message: str = "assertion error") -> None:
    assert condition, message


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

    # A program saves its inputs for backward, which the user's operations may not have done. So the user may
    # edit one in place afterwards, and it is copied if a later node or the caller could. Tensors over all
    # pairs are too large to copy just for the caller.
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
    """`torch.compile(backend="fastgat")`. A fused call reads values, so Inductor compiles around it."""
    rewritten = None if obstacle_in(module.graph) else rewrite(module, stands_in=False)
    if rewritten is None or not any(finding.part for finding in rewritten.findings):
        return torch.compile(module, **options) if options else _dynamo.inductor()(module, example_inputs)
    for node in rewritten.graph.graph.nodes:
        if isinstance(node.target, FusedCall):
            node.target = torch.compiler.disable(node.target.__call__)
    rewritten.graph.recompile()
    return torch.compile(rewritten.graph.forward, **options)
