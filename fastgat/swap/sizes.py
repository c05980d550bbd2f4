"""Nodes that give a graph's symbolic sizes, from the first place where each is known."""

import functools
import operator
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fastgat import _dynamo
from fastgat.program.ir import Size
from fastgat.program.sizes import canonical, is_symbolic


def _size(number: Any) -> Size:
    return canonical(_dynamo.expression(number))


def node_of(size: Size, before: fx.Node) -> Any:
    """A number, or a node ahead of `before` that gives it. Raises `LookupError` if there can be none."""
    if not is_symbolic(size := canonical(size)):
        return size
    graph, earlier = before.graph, [node for node in before.graph.nodes if node < before]
    examples = [(node, _dynamo.example_of(node)) for node in earlier]
    # Prefer an input, then arithmetic on other sizes. Asking a tensor is last: it would have to be computed.
    is_arithmetic = isinstance(size, (sympy.Add, sympy.Mul, sympy.Pow))
    for node, example in examples:
        is_usable = isinstance(example, _dynamo.SYMBOLIC) and (node.op == "placeholder" or not is_arithmetic)
        if is_usable and _size(example) == size:
            return node
    with graph.inserting_before(before):
        if is_arithmetic:
            combine = {sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Pow: operator.pow}[type(size)]
            parts = [node_of(part, before) for part in size.args]
            return functools.reduce(lambda a, b: graph.call_function(combine, (a, b)), parts)
        for node, example in examples:
            if isinstance(example, Tensor) and size in (shape := [*map(_size, example.shape)]):
                return graph.call_method("size", (node, shape.index(size)))
    raise LookupError(f"the graph has no node for the size {size}")


def detach_from_tensors(graph: fx.Graph) -> None:
    """Takes sizes, dtypes and devices from elsewhere, so that a tensor asked only for those is not needed."""
    for node in list(graph.nodes):
        example = _dynamo.example_of(node)
        asked: Any = node.args[0] if node.args else None
        if node.target == "type_as" and len(node.args) == 2:
            node.target, node.args = "to", (asked, example.device, example.dtype)
        if node.op == "call_method" and str(node.target).startswith("new_"):
            like = _dynamo.example_of(asked)
            with graph.inserting_before(node):
                blank = graph.call_function(torch.empty, (0,), {"dtype": like.dtype, "device": like.device})
            blank.meta["example_value"] = like.new_empty(0)
            node.update_arg(0, blank)
        is_asked = isinstance(asked, fx.Node) and isinstance(_dynamo.example_of(asked), Tensor)
        if not is_asked or asked.op == "placeholder" or not isinstance(example, (torch.Size, torch.SymInt)):  # type: ignore[union-attr]
            continue
        try:
            sizes = [
                node_of(_size(size), asked)
                for size in (example if isinstance(example, torch.Size) else [example])
            ]  # type: ignore[arg-type]
        except LookupError:  # the size depends on data, and only this tensor has it
            continue
        node.op, node.kwargs = "call_function", {}
        node.target, node.args = (
            (torch.Size, (sizes,)) if isinstance(example, torch.Size) else (operator.pos, (*sizes,))
        )
