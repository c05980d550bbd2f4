"""A sparse matrix of deferred values, times a dense one, is a gather and a scatter sum.

pyGAT's sparse layer and its descendants multiply inside a custom autograd Function. Its backward may be
bypassed only if it is the product's true gradient, so each such Function is tried on a tiny matrix.
"""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from fastgat._torch import as_in_context, as_tensor_subclasses, recording_context
from fastgat.swap.deferral.nodes import Node
from fastgat.swap.deferral.operations import PRODUCTS, functions
from fastgat.swap.deferral.tensor import Deferred, wrap

_PRODUCTS = frozenset([*functions(f"{PRODUCTS} spmm"), torch.sparse.mm])
_is_product: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()


def handle(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call that makes or multiplies such a matrix, or None for any other call."""
    if func is torch.sparse_coo_tensor and len(args) == 3 and kwargs.keys() <= {"check_invariants", "device"}:
        index, values, shape = args
        if (
            type(values) is not Deferred
            or values.node.value is not None
            or values.dim() != 1
            or len(shape) != 2
        ):
            return None
        if type(index) is not Tensor or values.node.visit is not mode.visit:
            return None
        if recording_context() != mode.visit.context and not _is_in_a_product(index, values, shape):
            return None

        def run(ids: Tensor, entries: Tensor) -> Tensor:
            return func(ids, entries, shape, **kwargs)

        node = Node("sparse", run, [index, values], shape, values.dtype, (index, values))
        node.pairs, node.stage = values.node.pairs, values.node.stage
        return wrap(node, mode.record(func, node))
    if func in _PRODUCTS and len(args) == 2 and type(args[0]) is Deferred and args[0].node.kind == "sparse":
        node, dense = args[0].node, args[1]
        if node.value is not None or node.visit is not mode.visit or dense.shape[:-1] != (node.shape[1],):
            return None
        index, values = node.detail
        with as_in_context(mode.visit.context, mode.visit.has_grad), as_tensor_subclasses(), mode:
            messages = values.unsqueeze(1) * dense.index_select(0, index[1])
            return messages.new_zeros((node.shape[0], dense.shape[1])).index_add(0, index[0], messages)
    return None


def _is_in_a_product(index: Tensor, values: Tensor, shape: Any) -> bool:
    frame: Any = sys._getframe()
    while frame and not (
        frame.f_code.co_name == "apply" and frame.f_globals is vars(torch.autograd.function)
    ):
        frame = frame.f_back
    if frame is None:
        return False
    function = frame.f_locals["cls"]
    if function not in _is_product:
        try:
            _is_product[function] = _multiplies(function, frame.f_locals["args"], index, values, shape)
        except Exception:  # the user's code, on inputs that it was not written for
            _is_product[function] = False
    return _is_product[function]


def _multiplies(function: Any, args: Any, index: Tensor, values: Tensor, shape: Any) -> bool:
    """Whether the Function gives the output and the gradients of a sparse product."""
    sizes = {shape[1]: 4} | {shape[0]: 4 if shape[0] == shape[1] else 3}
    with as_in_context(None, True), torch.inference_mode(False):
        ids = torch.tensor([[0, 0, 1, 2, 2], [1, 3, 0, 2, 1]], device=index.device)
        entries = torch.linspace(-1, 2, 5, dtype=values.dtype, device=index.device).requires_grad_()
        dense = torch.linspace(-2, 3, 8, dtype=values.dtype, device=index.device).view(4, 2).requires_grad_()

        def small(arg: Any) -> Any:
            if isinstance(arg, Tensor):
                return ids if arg is index else entries if arg is values else dense
            return type(arg)(map(small, arg)) if isinstance(arg, (tuple, list)) else sizes[arg]

        matrix = entries.new_zeros((sizes[shape[0]], 4)).index_put(tuple(ids), entries)
        results = []
        for out in (function.apply(*map(small, args)), matrix @ dense):
            results.append([out, *torch.autograd.grad(out, [entries, dense], out.detach().cos())])
    return all(
        torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5) for ours, theirs in zip(*results, strict=True)
    )
