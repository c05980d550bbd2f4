"""Which values of a traced graph become fused calls, and which nodes are then no longer needed.

A sum's program reads through a tensor if it takes over the operation that makes it. The sum is fused if
nothing else needs those tensors. Where something does, as when a layer returns its attention, that tensor is
kept: it gets a program of its own, or runs as written, and the sum takes it as an input.
"""

import contextlib
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import fx

from fastgat import _dynamo
from fastgat._torch import pytree
from fastgat.program.ir import Noise, Term, Unfusable, holds
from fastgat.program.labels import Opaque
from fastgat.program.lift import scatter_of
from fastgat.program.masked import OnPairs
from fastgat.program.run import OnList, StagedProgram
from fastgat.program.sizes import estimate, same
from fastgat.program.trace import VIEWS, Trace, Value
from fastgat.swap import find
from fastgat.swap.find import Found


@dataclass(eq=False)
class Site:
    """A node that a program replaces. Its result has the axes `order`, outermost first, in memory."""

    found: Found
    program: StagedProgram
    order: list[int]
    base: Value | None = None  # a tensor to which the user's scatter adds
    # These nodes run after all if a call's values rule the program out.
    replaced: list[fx.Node] = field(default_factory=list)
    unfused_reason: str | None = None  # why its calls do not count as fused

    @property
    def node(self) -> fx.Node:
        return self.found.root.node

    @property
    def sources(self) -> list[Value]:
        return self.program.sources + ([self.base] if self.base else [])

    @functools.cached_property
    def chain(self) -> dict[Value, Term]:
        """The values that its program reads through, with their terms."""
        terms = {value: term for (value, _), term in self.found.reading.terms.items()}
        chain, pending = {}, [self.found.root, *self.found.root.operands]
        for value in pending:
            if value in terms and value not in chain:
                chain[value] = terms[value]
                pending += value.operands
        return chain


def draws(values: list[Value]) -> bool:
    """Whether any of these values is drawn at random."""
    return any(torch.Tag.nondeterministic_seeded in getattr(value.op, "tags", ()) for value in values)


class Plan:
    """`sites` are the fused nodes, and `live` all nodes that still run."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.position = trace, trace.position
        self.refusals: dict[fx.Node, str] = {}  # the sums and softmaxes that run as written, and why
        self._kept: set[Value] = set()
        self._known: dict[fx.Node, Site | None] = {}
        self._weights: dict[fx.Node, Site] = {}
        self._inputs = {
            value.memory for value in trace.values if value.node.op in ("placeholder", "get_attr")
        }
        while True:  # each round keeps one more value or refuses one more node
            self.sites = self._sums() | self._weights
            self.live = self._closure(filter(self._has_effect, self.position), self.sites)
            self.sites = {node: site for node, site in self.sites.items() if node in self.live}
            if not any(map(self._clear_obstacle, list(self.sites.values()))):
                break
        self._explain()

    def _sums(self) -> dict[fx.Node, Site]:
        sites: dict[fx.Node, Site] = {}
        inside = {value for site in self._weights.values() for value in site.chain}
        for node, value in reversed(self.trace.results.items()):
            if not isinstance(value, Value) or value.node is not node or value in inside:
                continue
            if node not in self.refusals and node not in self._weights and (spine := find.spine_of(value)):
                try:
                    if site := self._read(node, spine):
                        sites[node] = site
                        inside.update(site.chain)
                except Unfusable as refusal:
                    if value.name != "div":  # the sum that it divides is tried next
                        self.refusals[node] = self._reason_of(refusal, value)
        return sites

    def _read(self, node: fx.Node, spine: list[Value]) -> Site | None:
        """A sum is read again only once a value that it read through must be kept."""
        known = self._known.get(node)
        if node not in self._known or (known is not None and not self._kept.isdisjoint(known.chain)):
            found = find.read(spine, self._kept)
            self._known[node] = None if found is None else self._site(found)
        return self._known[node]

    def _site(self, found: Found) -> Site:
        root, scatter = found.root, scatter_of(found.root)
        strides = [estimate(_dynamo.expression(stride)) for stride in root.fake.stride()]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis] if root.shape[axis] != 1 else 0)
        order = list(range(len(order))) if _is_sorted([k for k in order if root.shape[k] != 1]) else order
        try:
            program = (OnList if found.reading.pairs.edge else OnPairs)(
                found.term, tuple(found.axes[k] for k in order), found.reading.pairs, root.fake.device
            )
        except Unfusable as refusal:
            raise Unfusable(
                refusal.reason, found.reading.sources.get(refusal.source, refusal.source)
            ) from None
        # A scatter in place must write the tensor's own memory, if that is an input or has an older view.
        later = (v for node, vs in self.trace.reads.items() if self._is_after(node, root.node) for v in vs)
        views = (v.holder for v in later if v.memory == root.memory and v.fake is not root.fake and v.holder)
        is_shared = root.is_edit and (
            root.memory in self._inputs or any(self._is_after(root.node, view) for view in views)
        )
        if scatter is not None and (is_shared or scatter.base.constant != 0):
            if scatter.kind == "sum" and scatter.includes_base and scatter.base.holder is not None:
                return Site(found, program, order, scatter.base)
            is_shared = True
        if is_shared or root.holder is not root.node:
            raise Unfusable("the result is written into a tensor that has other views", root)
        return Site(found, program, order)

    def _is_after(self, node: fx.Node, other: fx.Node) -> bool:
        return self.position[node] > self.position[other]

    def _has_effect(self, node: fx.Node) -> bool:
        is_random = draws(self.trace.made[node])
        edited = [memory for memory, writers in self.trace.writers.items() if node in writers]
        has_result = self.trace.results[node] is not None and node not in self.trace.unknown
        is_call = node.op in ("call_function", "call_method") and not _dynamo.is_check(node)
        return not is_call or is_random or not (edited or has_result) or not self._inputs.isdisjoint(edited)

    def _needs(self, node: fx.Node, sites: dict[fx.Node, Site]) -> list[fx.Node]:
        """The nodes that give `node` its arguments, and those that edit the arguments before `node` runs."""
        values = sites[node].sources if node in sites else self.trace.reads[node]
        direct = [value.holder for value in values if value.holder] if node in sites else node.all_input_nodes
        edits = [
            writer
            for value in values
            for writer in self.trace.writers[value.memory]
            if self._is_after(node, writer) and self._is_after(writer, value.holder or value.node)
        ]
        return [*direct, *edits]

    def _closure(
        self, nodes: Iterable[fx.Node], sites: dict[fx.Node, Site], known: Iterable[fx.Node] = ()
    ) -> set[fx.Node]:
        found, pending, known = set(), list(nodes), set(known)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [need for need in self._needs(node, sites) if need not in known]
        return found

    def _clear_obstacle(self, site: Site) -> bool:
        """Changes the plan if something stands in this site's way. Returns whether it did."""
        site.replaced = sorted(self._closure([site.node], {}, self.live), key=self.position.__getitem__)
        for value, reader in self._wanted(site):
            if site.found.is_attention(value):
                return self._give_weights(site, value, reader)
            # Otherwise both compute it. Not so if gradients must pass through the user's tensor, or if it
            # would repeat a sum.
            is_kept = value.needs_grad or value.is_learned or value.reduced
            if is_kept and value not in self._kept and site.node not in self._weights:
                self._kept.add(value)
                return True
        for node in site.replaced:
            for value in self.trace.reads[node]:
                for writer in self.trace.writers[value.memory] if value.holder in self.live else ():
                    if self._is_after(site.node, writer) and not self._is_after(node, writer):
                        reason = f"`{_dynamo.name_of(writer)}` edits a tensor before the sum"
                        return self._refuse(site, reason, writer)
        return False

    def _wanted(self, site: Site) -> list[tuple[Value, fx.Node]]:
        """What `site` reads through and other nodes need, earliest first, with those nodes."""
        chain = site.chain
        # A value may be read through under some labels, and be an input under others.
        inner = {node for value in chain if value not in site.sources for node in (value.node, value.holder)}
        readers = self.live - inner - self.sites.keys()
        wanted = [(value, reader) for reader in readers for value in self.trace.reads[reader]]
        # A reader that returns the value itself, as `contiguous` may, does not need it.
        wanted = [
            (value, reader)
            for value, reader in wanted
            if value not in pytree.tree_leaves(self.trace.results[reader])
        ]
        for other in self.sites.values():
            if other is not site:  # another site needs its inputs, and any dropout mask that both use
                shared = [value for value, _ in other.found.draws & site.found.draws]
                wanted += [(value, other.node) for value in (*other.sources, *shared)]
        wanted = [
            (value, reader)
            for value, reader in wanted
            if value in chain and value.node not in self.sites and self._is_after(site.node, value.node)
        ]
        return sorted(wanted, key=lambda pair: (self.position[pair[0].node], self.position[pair[1]]))

    def _give_weights(self, site: Site, value: Value, reader: fx.Node) -> bool:
        """`reader` needs `value` for all pairs or edges. Gives it a program, keeps it, or refuses."""
        result, root = self.trace.results[reader], value
        is_detached = isinstance(result, Value) and result.name == "detach" and result.args[0] is value
        # Detached weights are computed beside the fused sum, unless both must use one mask of dropout.
        if is_detached and not holds(site.chain[value], Noise) and result.op != "data":
            root = result
        is_first = site.node not in self._weights and self._kept.isdisjoint([value, root])
        with contextlib.suppress(Unfusable, Opaque):
            if is_first and (found := find.weights_at(site.found, value, root)):
                self._weights[root.node] = self._site(found)
                self._kept.add(root)
                return True
        # On listed edges, the user's code can compute it.
        if is_first and site.found.reading.pairs.edge and site.found.total:
            self._kept.add(value)
            return True
        if reader.op == "output":
            return self._refuse(site, "the caller gets the whole tensor", value.node)
        return self._refuse(site, f"`{_dynamo.name_of(reader)}` needs the whole tensor", reader)

    def _refuse(self, site: Site, reason: str, culprit: fx.Node) -> bool:
        self._weights.pop(site.node, None)
        self._kept.add(site.found.root)
        self.refusals[site.node] = _at(reason, culprit)
        return True

    def _reason_of(self, refusal: Unfusable, root: Value) -> str:
        return _at(refusal.reason, (refusal.source if isinstance(refusal.source, Value) else root).node)

    def _explain(self) -> None:
        """Finds what still runs over pairs or edges as it was written."""
        remaining = [v for v in self.trace.values if v.node in self.live and v.node not in self.sites]
        self.refusals = {
            node: reason
            for node, reason in self.refusals.items()
            if node in self.live and not self.trace.results[node].gathered
        }
        explained = self._closure(self.refusals, {})
        for value in remaining:
            if value.name in ("_softmax", "_log_softmax") and value.node not in explained:
                along = value.shape[value.args[1]]
                if along in value.gathered or (
                    along != 1 and sum(same(size, along) for size in value.shape) > 1
                ):
                    self.refusals[value.node] = self._why_not_summed(value)
        for site in self.sites.values():
            if site.found.total and (messages := self._remaining_messages(site, remaining)):
                name = _dynamo.name_of(messages.node)
                site.unfused_reason = _at(f"`{name}` makes a tensor for each edge and channel", messages.node)

    def _remaining_messages(self, site: Site, remaining: list[Value]) -> Value | None:
        """On listed edges, a tensor as large as the messages that the user's code still makes for a sum."""
        if (edge := site.found.reading.pairs.edge) is None:
            return None
        upstream = self._closure([site.node], self.sites)
        least = max(2 * estimate(edge.size), *[estimate(math.prod(value.shape)) for value in site.chain])
        for value in remaining:
            is_made = value.name and value.name not in VIEWS and (value.is_learned or value.is_gathered)
            is_on_edges = value.node in upstream and any(same(size, edge.size) for size in value.shape)
            if is_made and is_on_edges and estimate(math.prod(value.shape)) >= least:
                return value
        return None

    def _why_not_summed(self, softmax: Value) -> str:
        """Names the first operation on a softmax's result that is neither pointwise nor a view."""
        reached = {softmax}
        for value in self.trace.values:
            if value.node in self.live and not reached.isdisjoint(value.operands):
                if not (value.is_pointwise or value.name in VIEWS):
                    return _at(f"`{_dynamo.name_of(value.node)}` needs the whole tensor", value.node)
                reached.add(value)
        return _at("no sum over values follows the softmax in this module", softmax.node)


def _is_sorted(numbers: list[int]) -> bool:
    return numbers == sorted(numbers)


def _at(reason: str, node: fx.Node) -> str:
    return f"{reason}, at {line}" if (line := _dynamo.line_of(node)) else reason
