"""The submodules of a PyG or DGL layer, turned into what the operators take.

A user may hook, wrap, prune or replace any submodule. So its weight is read only where calling it is
known to be one bare product, and it is called otherwise.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._torch import is_traced, is_transformed
from fastgat.nn.projection import project, project_and_score, score_matrix
from fastgat.nn.submodules import bare_weight


def weight_alone(linear: Any, kind: type) -> Tensor | None:
    """The matrix that `linear` multiplies by, if it does nothing else."""
    weight = bare_weight(linear, kind)
    return weight if weight is not None and linear.bias is None else None


def projected(linear: Any, kind: type, x: Tensor) -> Tensor:
    """`linear(x)`, which skips the zeros of features that are mostly zeros."""
    weight = bare_weight(linear, kind)
    return linear(x) if weight is None else project(x, weight, linear.bias)


def heads_of(linear: Any, kind: type, x: Tensor, shape: tuple[int, int]) -> Tensor:
    """The same as `[..., H, D]`."""
    return torch.unflatten(projected(linear, kind, x), -1, shape)


def values_and_scores(linear: Any, kind: type, x: Tensor, att: Tensor) -> tuple[Tensor, ...]:
    """`linear(x)` as `[..., H, D]`, then its scores `[..., H]` for each vector of `att [K, H, D]`."""
    weight = weight_alone(linear, kind)
    return with_scores(linear(x), att) if weight is None else project_and_score(x, weight, att)


def with_scores(value: Tensor, att: Tensor) -> tuple[Tensor, ...]:
    """The same from `value [..., H·D]`."""
    scores = F.linear(value, score_matrix(att))
    return torch.unflatten(value, -1, att.shape[1:]), *scores.chunk(att.shape[0], -1)


def scores_only(linear: Any, kind: type, x: Tensor, att: Tensor) -> Tensor:
    """The scores `[..., H]` of `linear(x)` for `att [1, H, D]`. Folding `att` in spares `[..., H, D]`."""
    weight, matrix = weight_alone(linear, kind), score_matrix(att)
    return F.linear(linear(x), matrix) if weight is None else project(x, matrix @ weight)


def add_to(out: Tensor, term: Tensor | None) -> Tensor:
    """`out + term`, for an `out` that nobody else holds: in place, it needs no second block of memory."""
    if term is None:
        return out
    if out.dtype != term.dtype or is_traced(out, term) or is_transformed():
        return out + term
    return out.add_(term)
