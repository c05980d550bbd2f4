"""Refuses a sparse matrix's values as per-edge inputs where they have the right count but the wrong order."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._torch import is_eager

COUNT_HINT = (
    ". If these are a sparse matrix's values, coalesce it and remove its stored zeros, which are no edges. "
    "Where the Graph was made with self_loops or by a sampler, select them with graph.edge_ids"
)
# This many equal values are no accident, and comparing them costs a call next to nothing.
_WITNESSES = 64
_checked_on_device: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Lookalike(NamedTuple):
    """Some positions at which a matrix's values in another order differ from those in the edges' order."""

    num_edges: int
    positions: list[int]
    wrong: list[float]
    right: list[float]


def find_lookalike(wrong: Tensor, right: Tensor) -> Lookalike | None:
    if len(wrong) != len(right) or wrong.is_complex():
        return None
    wrong, right = wrong.double(), right.double()
    differing = ((wrong - right).abs() > 0).nonzero().flatten()
    if not len(differing):
        return None
    positions = differing[:: -(-len(differing) // _WITNESSES)]
    return Lookalike(len(wrong), positions.tolist(), wrong[positions].tolist(), right[positions].tolist())


def check_edge_order(graph: Any, values: Tensor, name: str, axis: int) -> None:
    """`values` has a row for each edge on `axis`. A GPU is waited for only on a graph's first call."""
    if torch.compiler.is_compiling() or graph is None or (known := graph._lookalike) is None:
        return
    if not is_eager(values) or values.is_meta or not values.numel():
        return
    if values.shape[axis] != known.num_edges:
        return
    if graph in _checked_on_device or (values.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    found = values.detach().movedim(axis, 0)[known.positions].reshape(len(known.positions), -1)[:, 0].cpu()
    wrong, right = found.new_tensor(known.wrong), found.new_tensor(known.right)
    if torch.equal(found, wrong) and not torch.equal(found, right):
        raise ValueError(
            f"{name} holds the values of the sparse matrix, but not in the order of graph.edge_index. "
            "Edges follow the entries as they are stored, not coalesced, and self_loops moves the loops to "
            "the end: select the stored values with graph.edge_ids, which is -1 for a loop"
        )
    if not values.is_cpu:
        _checked_on_device.add(graph)
