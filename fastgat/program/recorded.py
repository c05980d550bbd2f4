"""Tracing a message while something else traces its caller. That tracer keeps the guards."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import comptime
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from fastgat import _dynamo
from fastgat._torch import pop_function_mode, pytree, top_function_mode
from fastgat.graph import Graph
from fastgat.graph.graph import structure_of
from fastgat.ops.program import edge_count
from fastgat.program.capture import EDGES, fix_sizes, message_of
from fastgat.program.message import Message, marked

with _disable_current_modes(), torch.inference_mode(False):
    # This tensor's size stands for the number of edges, which must be symbolic even if the caller's is not.
    _EDGES = torch.zeros(EDGES, dtype=torch.int64, device="cpu")
    torch._dynamo.maybe_mark_dynamic(_EDGES, 0)


def recorded(
    message: Callable[..., Any], rows: dict[str, Tensor], shared: dict[str, Any], reduce: Any
) -> tuple[Message, Sequence[Any]]:
    """As `capture.traced`, for `torch.export` and `make_fx`, which run the caller's Python."""
    with contextlib.ExitStack() as stack:
        specs = {name: ((1, *map(int, t.shape[1:])), t.dtype, t.device) for name, t in rows.items()}
        while top_function_mode() is not None:
            stack.enter_context(pop_function_mode())
        stack.enter_context(_disable_current_modes())
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=False)
        count = mode.from_tensor(_EDGES).shape[0]
        with mode:
            own = {
                n: torch.zeros(s, dtype=d, device=at, requires_grad=d.is_floating_point)
                for n, (s, d, at) in specs.items()
            }
            index = next(iter(own.values())).new_zeros(count, dtype=torch.int64)
            with _Recorder(mode) as recorder:
                out = marked(message, index, own, shared)
        recorder.graph.output(pytree.tree_map(recorder.node_of, out))
        return message_of(recorder.graph, list(rows), reduce), recorder.inputs


class _Recorder(TorchFunctionMode):
    """Writes a node for each of torch's functions that gives tensors, and runs it on its own fakes."""

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self.mode, self.graph, self.inputs = mode, fx.Graph(), list[Tensor]()
        self._nodes: dict[int, fx.Node] = {}  # by the id of a tensor, which `inputs` or the node keeps alive

    def node_of(self, thing: Any) -> Any:
        if isinstance(thing, Tensor) and id(thing) not in self._nodes:
            fake = thing
            if getattr(thing, "fake_mode", None) is not self.mode:
                fake = torch.empty([*map(int, thing.shape)], dtype=thing.dtype, device=thing.device)
            self.inputs.append(thing)
            self._nodes[id(thing)] = self._add(self.graph.placeholder(f"x{len(self.inputs)}"), fake)
        return self._nodes[id(thing)] if isinstance(thing, Tensor) else thing

    def _add(self, node: fx.Node, example: Any) -> fx.Node:
        node.meta["example_value"] = example
        if isinstance(example, Tensor):
            self._nodes[id(example)] = node
        elif isinstance(example, (tuple, list)):
            for k, own in enumerate(example):
                self._add(self.graph.call_function(operator.getitem, (node, k)), own)
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = fx.node.map_aggregate((args, kwargs or {}), self.node_of)
        fakes: Any = fx.node.map_arg((args, kwargs), _dynamo.example_of)
        out = func(*fakes[0], **fakes[1])
        if any(map(torch.is_tensor, pytree.tree_leaves(out))) or func.__name__ == "__setitem__":
            if func.__name__ == "__get__":
                func, args = getattr, (*args, func.__self__.__name__)
            is_method = getattr(Tensor, func.__name__, None) is func
            kind, target = ("call_method", func.__name__) if is_method else ("call_function", func)
            self._add(self.graph.create_node(kind, target, args, dict(kwargs)), out)
        return out


def inlined(
    message: Callable[..., Any], graph: Graph, rows: dict[str, Tensor], shared: dict[str, Any], reduce: Any
) -> Any:
    """`propagate` under `torch.compile`.

    Dynamo traces the message on stand-ins, and `_fuse` then replaces those nodes.
    """
    given = [graph._given, *graph._structure.tensors(), *rows.values()]  # noqa: F841  (`_fuse` reads these)
    names, is_dense = tuple(rows), graph.is_dense  # noqa: F841
    own = {name: t.sum(0, keepdim=True).to(t.dtype) for name, t in rows.items()}
    index = graph._given.new_zeros(_EDGES.shape[0], dtype=torch.int64)
    out = marked(message, index, own, shared)
    outs = [out] if isinstance(out, Tensor) else out
    results = []
    for k, row in enumerate(outs):
        count = (
            graph.num_dst
            if (reduce[k] if isinstance(reduce, tuple) else reduce)
            else edge_count(graph._structure)
        )
        results.append(row.sum(0).to(row.dtype).expand(count, *row.shape[1:]).clone())
    comptime(_fuse)
    return results[0] if isinstance(out, Tensor) else tuple(results)


def _fuse(context: Any) -> None:
    given, outs, results = (
        [p.node for p in context.get_local(name).as_proxy()] for name in ("given", "outs", "results")
    )
    names, is_dense, reduce = (
        context.get_local(name).as_python_constant() for name in ("names", "is_dense", "reduce")
    )
    whole, index = context.graph(), context.get_local("index").as_proxy().node
    body, part = (
        [node for node in whole.nodes if index < node <= outs[-1] and node.op != "get_attr"],
        fx.Graph(),
    )
    inputs = list(dict.fromkeys(arg for node in body for arg in node.all_input_nodes if arg not in body))
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["example_value"] = _dynamo.example_of(node)
    for node in body:
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([copies[node] for node in outs])
    fix_sizes(part)
    found, count = message_of(part, names, reduce), len(given) - len(names)

    def fastgat_propagate(tensors: list[Tensor], shared: list[Any]) -> Any:
        graph = Graph(structure_of(tensors[1:count]), tensors[0], False, is_dense, False)
        out = found(graph, tensors[count:], shared)
        return out if found.is_tuple else (out,)

    with whole.inserting_before(results[0]):
        read = [node if k in found.reads else None for k, node in enumerate(inputs)]
        call = whole.call_function(fastgat_propagate, (given, read))
    call.meta["example_value"] = tuple(map(_dynamo.example_of, results))
    for k, node in enumerate(results):
        node.op, node.target, node.args = "call_function", operator.getitem, (call, k)
    for node in reversed([node for node in whole.nodes if node > index and node not in results]):
        is_stand_in = node > outs[-1] or node in body
        # A node without inputs or a tensor as its result switches a state, such as the grad mode.
        is_switch = not node.all_input_nodes and not isinstance(_dynamo.example_of(node), Tensor)
        if is_stand_in and not node.users and not is_switch:
            whole.erase_node(node)
