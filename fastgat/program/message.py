"""From the traced graph of a message to a function that computes its reductions."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fastgat import _dynamo
from fastgat.backends.reference.message import reductions_for
from fastgat.backends.reference.program import Edges
from fastgat.backends.reference.steps import ends_of
from fastgat.graph import Graph
from fastgat.program.executors import General, Matching
from fastgat.program.general import all_on_engine
from fastgat.program.ir import (
    Axes,
    Constant,
    Input,
    Label,
    Map,
    Noise,
    Pairs,
    Term,
    Total,
    Unfusable,
    flat,
    number,
    walk,
)
from fastgat.program.labels import Split, new_axis
from fastgat.program.reading import MessageReading
from fastgat.program.script import Script, Var
from fastgat.program.simplify import simplified
from fastgat.program.sizes import canonical, is_symbolic
from fastgat.program.trace import Trace, Value

# The operators with which `marked` shows, in the graph, a message's arguments and its one or several results.
_ROWS, _RESULT, _RESULTS = (
    torch.ops.aten.index_select.default,
    torch.ops.aten.alias.default,
    torch.ops.aten.clone.default,
)
# Whether a program that the tuned kernels can compute goes to them. Benchmarks and tests turn it off.
MATCHES = True


def marked(
    message: Callable[..., Any], index: Tensor, rows: dict[str, Tensor], shared: dict[str, Any]
) -> Any:
    """Calls the message between marker operators. This is the function that is traced.

    `rows` holds one row of each argument, and `index` a zero for each edge.
    """
    out = message(**{name: _ROWS(row, 0, index) for name, row in rows.items()}, **shared)
    if isinstance(out, Tensor):
        return _RESULT(out)
    is_several = isinstance(out, (tuple, list)) and all(isinstance(own, Tensor) for own in out)
    return [_RESULTS(own) for own in out] if is_several else None


class Message:
    """A traced message, ready to run. `ends` has each argument's suffix: "i", "j" or "ij"."""

    def __init__(self, graph: fx.Graph, ends: Sequence[str], reduce: Any) -> None:
        torch.clear_autocast_cache()  # a cached cast of a parameter would be missing from the trace
        nodes, trace = list(graph.nodes), Trace(graph)
        arguments = [node for node in nodes if node.target is _ROWS][: len(ends)]
        outputs = [node for node in nodes if node in nodes[-1].all_input_nodes]
        if any(node.target not in (_RESULT, _RESULTS) for node in outputs):
            raise Unfusable("it stores a tensor that it computes: return that, under reduce=None")
        if not outputs:
            raise TypeError("message must return a tensor, or a tuple of tensors")
        self.is_tuple = outputs[0].target is _RESULTS
        self.reductions = reductions_for(reduce, len(outputs), self.is_tuple)
        self.rows = [trace.results[node] for node in arguments]
        self.results = [trace.results[node] for node in outputs]
        count, self.device = self.rows[0].shape[0], self.rows[0].fake.device
        self.device_type = self.device.type
        for value in self.results:
            if value.shape[:1] != (count,) or any(map(is_symbolic, value.shape[1:])):
                own = value.args[0]
                raise Unfusable(
                    f"`{_dynamo.name_of(own.node)}` mixes edges: its result has no row for each edge", own
                )
            if not value.dtype.is_floating_point:
                raise TypeError(f"message must return floating-point tensors, got {value.dtype}")

        i, j, edge = Label(0), Label(0), Label(count)
        self.pairs = Pairs(i, j, edge, dict.fromkeys((i, j), Constant(0, torch.int64)))
        labels = {
            value: {"i": i, "j": j, "ij": edge}[end] for value, end in zip(self.rows, ends, strict=True)
        }
        shared = _shared_nodes(nodes, count)
        self.terms, self.layouts = self._read(labels, shared)
        parts = list(walk(*self.terms))
        self.sources = list(
            dict.fromkeys(p.source for p in parts if isinstance(p, Input) and p.source not in labels)
        )
        self.symbols = list(
            dict.fromkeys(p.value for p in parts if isinstance(p, Constant) and number(p) is None)
        )
        prelude = _prelude(nodes, shared, self.sources, self.symbols)
        self.prelude = fx.GraphModule({}, prelude).forward
        # The positions of those inputs of the graph that a call needs.
        self.reads = [k for k, node in enumerate(prelude.find_nodes(op="placeholder")) if node.users]
        self.draws = any(isinstance(part, Noise) for part in parts)
        floats = [
            value.dtype
            for value in (*self.rows, *self.sources, *self.results)
            if value.dtype.is_floating_point
        ]
        self.dtype = functools.reduce(torch.promote_types, floats, torch.float32)
        self._scripts: dict[tuple[bool, bool], Callable[..., Any]] = {}
        self._script(False, False)  # raises now if the engine lacks an operation, whatever the graph

    def _read(self, labels: dict[Value, Label], shared: set[fx.Node]) -> tuple[list[Term], list[Axes]]:
        pairs, made = self.pairs, dict[Any, Any]()
        assert pairs.edge is not None
        whole = [[new_axis(size) for size in value.shape[1:]] for value in self.results]
        while True:
            layouts = [tuple(flat(label.atoms() for label in group) for group in axes) for axes in whole]
            reading = MessageReading(pairs, self.results[0], labels, shared, made)
            try:
                terms = [
                    reading.read(v, ((pairs.edge,), *axes))
                    for v, axes in zip(self.results, layouts, strict=True)
                ]
            except Split:
                continue
            # The value behind each function's name, so that a refusal by the engine can give the user's line.
            self._makers = {
                term.name: value
                for term, value in reading.sources.items()
                if isinstance(term, Map) and term.name == value.name
            }
            return [
                simplified(_reduced(*own, pairs), pairs) for own in zip(terms, self.reductions, strict=True)
            ], layouts

    def __call__(self, graph: Graph, rows: Iterable[Tensor], given: Sequence[Any]) -> Any:
        """The reduced messages. `given` are the inputs of the traced graph."""
        key = MATCHES, graph.is_dense
        script, shared = self._scripts.get(key) or self._script(*key), self.prelude(*given)
        if not torch.is_autocast_enabled(self.device_type):
            return script(graph, *rows, *shared)
        with torch.autocast(self.device_type, enabled=False):
            return script(graph, *rows, *shared)

    def _script(self, matches: bool, is_dense: bool) -> Callable[..., Any]:
        try:
            script = self._matched(is_dense) if matches else None
        except Unfusable:
            script = None
        try:
            return self._scripts.setdefault((matches, is_dense), script or self._general(is_dense))
        except Unfusable as error:
            raise Unfusable(error.reason, self._makers.get(getattr(error.source, "name", ""))) from None

    def _executor(self, kind: type[General], dtype: torch.dtype, is_dense: bool) -> Any:
        names = [f"x{k}" for k in range(len(self.rows) + len(self.sources) + len(self.symbols))]
        run, variables, pairs = Script("graph", *names), [Var(name) for name in names], self.pairs
        run.sizes.update(zip(self.symbols, variables[len(self.rows) + len(self.sources) :], strict=True))
        inputs = dict(zip([*self.rows, *self.sources], variables, strict=False))
        executor = kind(run, pairs, inputs, dtype, self.device)
        executor.graph, executor.rows = Var("graph"), pairs.i
        for label, name in ((pairs.i, "num_dst"), (pairs.j, "num_src")):
            run.sizes[label] = run(getattr, executor.graph, name)
        run.sizes[pairs.edge] = -1 if is_dense else run(getattr, executor.graph, "num_edges")
        index = functools.cache(lambda own: run(_index, executor.graph, own == (pairs.i,)))
        executor.edges = Edges(pairs.edge, frozenset(pairs.indices), index)  # type: ignore[arg-type]
        return executor

    def _matched(self, is_dense: bool) -> Callable[..., Any] | None:
        term, reduce = self.terms[0], self.reductions[0]
        term = term.operands[0] if reduce == "mean" else term
        if (
            self.is_tuple
            or reduce not in ("sum", "mean")
            or sum(isinstance(p, Total) for p in walk(term)) != 1
        ):
            return None
        executor: Matching = self._executor(Matching, self.dtype, is_dense)
        executor.is_dense, run = is_dense, executor.run
        out = run.arranged(executor.value(term), [self.pairs.i], *self.layouts[0])
        out = run(_divided_by_degree, out, executor.graph) if reduce == "mean" else out
        return run.compiled(run(_finished, out, self.results[0].dtype))

    def _general(self, is_dense: bool) -> Callable[..., Any]:
        # On listed edges, torch compares integers for the engine. That would need a list of all pairs, so on
        # a dense graph the engine compares them itself, in float64, which holds them.
        whole = [
            p
            for p in walk(*self.terms)
            if isinstance(p, Map) and p.dtype == torch.bool and self.pairs.side(p) == "ij"
        ]
        counts = is_dense and any(
            all(t.dtype in (torch.int32, torch.int64) for t in p.operands) for p in whole
        )
        executor: General = self._executor(General, torch.float64 if counts else self.dtype, is_dense)
        dtypes, run = [value.dtype for value in self.results], executor.run
        places = ["ij" if reduce is None else "i" for reduce in self.reductions]
        arrays = all_on_engine(executor, self.terms, self.layouts, dtypes, places)
        outs = [
            a.var if own == executor.dtype else run(Tensor.to, a.var, own)
            for a, own in zip(arrays, dtypes, strict=True)
        ]
        return run.compiled(outs if self.is_tuple else outs[0])


def _reduced(term: Term, reduce: str | None, pairs: Pairs) -> Term:
    if reduce is None:
        return term
    if reduce == "min":
        return Map(
            "sub",
            (Constant(0.0, term.dtype), _reduced(Map("neg", (term,), term.dtype), "max", pairs)),
            term.dtype,
        )
    if reduce == "mean":
        both = _reduced(term, "sum", pairs), _reduced(Constant(1.0, term.dtype), "sum", pairs)
        # `simplify` leaves a `Map` with an `op` alone.
        return Map("div", both, term.dtype, torch.ops.aten.div.Tensor)
    return Total(term, reduce, pairs.i, pairs)


def _shared_nodes(nodes: Sequence[fx.Node], count: Any) -> set[fx.Node]:
    """The FX nodes that depend neither on the edges nor on their number."""
    shared = set[fx.Node]()
    for node in nodes[:-1]:
        example = _dynamo.example_of(node)
        sizes = (
            example.shape
            if isinstance(example, Tensor)
            else [example] * isinstance(example, _dynamo.SYMBOLIC)
        )
        is_counted = any(count in getattr(_dynamo.expression(size), "free_symbols", ()) for size in sizes)
        if not is_counted and shared.issuperset(node.all_input_nodes):
            shared.add(node)
    return shared


def _prelude(
    nodes: Sequence[fx.Node], shared: set[fx.Node], sources: Sequence[Value], symbols: Sequence[Any]
) -> fx.Graph:
    """The part of the graph that computes the shared tensors and numbers, which runs as it was written."""
    numbers = {
        canonical(_dynamo.expression(e)): n
        for n in shared
        if isinstance(e := _dynamo.example_of(n), _dynamo.SYMBOLIC)
    }
    if not numbers.keys() >= set(symbols):
        raise Unfusable("it computes with the number of edges, which mixes them")
    graph, copies = fx.Graph(), dict[Any, fx.Node]()
    for node in nodes:
        if node.op == "placeholder":
            copies[node] = graph.placeholder(node.name)
        elif node in shared:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in (*[v.holder for v in sources], *map(numbers.get, symbols))))
    return graph


def _index(graph: Graph, of_targets: bool) -> Tensor:
    return ends_of(graph._structure)[of_targets]


def _divided_by_degree(sums: Tensor, graph: Graph) -> Tensor:
    return sums / graph.in_degree.clamp_min(1).view(-1, *[1] * (sums.dim() - 1))


def _finished(out: Tensor, dtype: torch.dtype) -> Tensor:
    return out.contiguous() if out.dtype is dtype else out.contiguous().to(dtype)
