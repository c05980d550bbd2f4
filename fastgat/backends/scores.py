"""The score functions: for each, its arguments, their shapes and its formula.

A score takes a target's `dst`, a source's `src` and perhaps their edge's `edge_term`, and gives one number
for each head. All else in attention is the same for every score. csrc/common/scores has the same policies
for C++ and CUDA, and triton/scores.py for Triton.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgat.backends.interface import Options

# (src, dst, edge_term, att, options), where the first three broadcast over edges, to the scores [..., H].
Formula = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Options], Tensor]


@dataclass(frozen=True)
class Score:
    name: str
    formula: Formula
    # With channels, src, dst and edge_term are features [..., H, C]. Without, they are numbers [..., H].
    has_channels: bool
    # What the public operator calls its arguments, or None for one that it lacks. `att` is [H, C].
    src: str
    dst: str
    edge_term: str | None = None
    att: str | None = None
    # Whether it is linear in `src`, so that the projection of `edge_attr` can move to the nodes.
    is_linear: bool = False


def _activated_sum(src: Tensor, dst: Tensor, term: Tensor | None, options: Options) -> Tensor:
    z = dst + src if term is None else dst + src + term
    return torch.where(z > 0, z * options.slope_above, z * options.slope_below)


def _additive(src: Tensor, dst: Tensor, term: Tensor | None, att: Tensor | None, options: Options) -> Tensor:
    return _activated_sum(src, dst, term, options)


def _gatv2(src: Tensor, dst: Tensor, term: Tensor | None, att: Tensor | None, options: Options) -> Tensor:
    assert att is not None
    return (_activated_sum(src, dst, term, options) * att).sum(-1)


def _dot(src: Tensor, dst: Tensor, term: Tensor | None, att: Tensor | None, options: Options) -> Tensor:
    return (dst * src).sum(-1) * options.scale


ADDITIVE = Score("additive", _additive, False, "score_src", "score_dst", "edge_score")
GATV2 = Score("gatv2", _gatv2, True, "x_src", "x_dst", "edge_feat", "att")
DOT = Score("dot", _dot, True, "key", "query", is_linear=True)

SCORES = {score.name: score for score in (ADDITIVE, GATV2, DOT)}
