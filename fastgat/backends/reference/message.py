"""The definition of `propagate`: the message is called on tensors with a row for each edge."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgat.backends.interface import sum_dtype
from fastgat.backends.reference.steps import maxima


class _Running(threading.local):
    def __init__(self) -> None:
        # Each edge's target and their number, while a message is called. Dynamo fails on a class's default.
        self.targets: tuple[Tensor, int] | None = None


running = _Running()


def reductions_for(reduce: Any, count: int, is_tuple: bool) -> Sequence[str | None]:
    """One for each result of a message."""
    if not isinstance(reduce, tuple):
        return [reduce] * count
    if not is_tuple or len(reduce) != count:
        returned = f"a tuple of {count}" if is_tuple else "one tensor"
        raise ValueError(f"reduce is a tuple of {len(reduce)}, but message returns {returned}")
    return reduce


def propagate(
    message: Callable[..., Any],
    src: Tensor,
    dst: Tensor,
    count: int,
    rows: dict[str, Tensor],
    shared: dict[str, Any],
    reduce: Any,
) -> Any:
    ends = {"i": dst, "j": src}
    gathered = {n: t if n.endswith("_ij") else t.index_select(0, ends[n[-1]]) for n, t in rows.items()}
    before, running.targets = running.targets, (dst, count)
    try:
        out = message(**gathered, **shared)
    finally:
        running.targets = before
    outs = [out] if isinstance(out, Tensor) else out
    reductions = reductions_for(reduce, len(outs), outs is out)
    results = tuple(_reduced(own, kind, dst, count) for own, kind in zip(outs, reductions, strict=True))
    return results if outs is out else results[0]


def _sums(rows: Tensor, dst: Tensor, count: int) -> Tensor:
    wide = rows.to(sum_dtype(rows.dtype))
    return wide.new_zeros((count, *rows.shape[1:])).index_add(0, dst, wide)


def _reduced(rows: Tensor, reduce: str | None, dst: Tensor, count: int) -> Tensor:
    if reduce is None:
        return rows
    if reduce == "sum":
        return _sums(rows, dst, count).to(rows.dtype)
    degree = _sums(rows.new_ones(rows.shape[0]), dst, count).view(count, *[1] * (rows.dim() - 1))
    if reduce == "mean":
        return (_sums(rows, dst, count) / degree.clamp_min(1)).to(rows.dtype)
    largest = maxima(rows, dst, count) if reduce == "max" else -maxima(-rows, dst, count)
    return largest.where(degree > 0, 0)


def edge_sum(x: Tensor, dst: Tensor, count: int) -> Tensor:
    return _sums(x, dst, count).index_select(0, dst).to(x.dtype)


def edge_softmax(score: Tensor, dst: Tensor, count: int) -> Tensor:
    wide = score.to(sum_dtype(score.dtype))
    mass = (wide - maxima(wide.detach(), dst, count, torch.finfo(wide.dtype).min).index_select(0, dst)).exp()
    sums = edge_sum(mass, dst, count)
    return (mass / sums.masked_fill(sums == 0, 1)).to(score.dtype)
