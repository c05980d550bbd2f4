"""Per-edge inputs of a layer: their shape, and their rows once self-loops have been added."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._torch import is_traced
from fastgat.backends.reference import sum_by_target
from fastgat.graph import Graph
from fastgat.graph.edge_order import COUNT_HINT


def check_edge_kind(term: Any, name: str) -> None:
    if not isinstance(term, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(term).__name__}")
    if term.layout != torch.strided or not term.is_floating_point():
        raise TypeError(f"{name} must be a dense floating-point tensor, got {term.layout} of {term.dtype}")


def check_edge_rows(term: Any, name: str, rows: tuple[int, ...], device: torch.device) -> None:
    """Raise unless `term` is a dense floating-point tensor `[..., *rows, width]` on `device`."""
    check_edge_kind(term, name)
    if term.device != device:
        raise ValueError(f"{name} is on {term.device}, but the layer is on {device}")
    if tuple(term.shape[-1 - len(rows) : -1]) != rows:
        each = "edge" if len(rows) == 1 else "pair of target and source"
        raise ValueError(
            f"{name} must have a row for each {each}, so shape [..., {', '.join(map(str, rows))}, width], "
            f"got {list(term.shape)}{COUNT_HINT if len(rows) == 1 else ''}"
        )


def zeros_on_loops(term: Tensor, graph: Graph) -> Tensor:
    """Bring the caller's rows `[..., E, W]` into the order of `graph`, with zeros on its added loops."""
    ids = graph.edge_ids
    return F.pad(term, (0, 0, 1, 0)).index_select(-2, ids + 1)


def means_on_loops(term: Tensor, graph: Graph) -> Tensor:
    """Like `zeros_on_loops`, but a loop gets the mean over its node's other incoming edges."""
    if is_traced():  # the number of edges that were kept is then no size that a slice could take
        rows, dst = zeros_on_loops(term, graph), graph.edge_index[1]
        means = _means(rows, dst, graph).index_select(-2, dst)
        return torch.where((graph.edge_ids < 0).unsqueeze(-1), means, rows)
    loops = min(graph.num_src, graph.num_dst)
    kept = graph.num_edges - loops
    rows = term if kept == term.shape[-2] else term.index_select(-2, graph.edge_ids[:kept])
    return torch.cat([rows, _means(rows, graph.edge_index[1, :kept], graph)[..., :loops, :]], -2)


def _means(rows: Tensor, dst: Tensor, graph: Graph) -> Tensor:
    total = sum_by_target(rows.to(torch.promote_types(rows.dtype, torch.float32)), dst, graph.num_dst)
    return (total / (graph.in_degree - 1).clamp(min=1).unsqueeze(-1)).to(rows.dtype)
