"""Whether a layer's targets are its first sources, so that a self-loop joins a node to itself."""

from typing import Any

import torch
from torch import Tensor

from fastgat._torch import assert_on_device, share_memory
from fastgat.graph import Graph

_STALE = (
    "x_dst is the first rows of x_src now but was not when the layer was compiled, or the reverse: "
    "give the layer self_loops=True or self_loops=False"
)


def targets_are_sources(x_src: Tensor, x_dst: Tensor, graph: Any) -> bool:
    """Whether the graph says so, or `x_dst` is the very memory of the first rows of `x_src`."""
    if x_dst is x_src:
        return True
    if isinstance(graph, Graph) and graph.targets_are_sources:
        return True
    if x_src.layout != torch.strided or x_dst.layout != torch.strided or x_src.shape[-1] != x_dst.shape[-1]:
        return False
    if torch.compiler.is_dynamo_compiling():
        x_src, x_dst = x_src.detach(), x_dst.detach()
        answer = torch.ops.fastgat.first_rows_flag(x_src, x_dst).shape[0] == 1
        assert_on_device(torch.ops.fastgat.first_rows_check(x_src, x_dst, answer), _STALE)
        return answer
    return _is_first_rows(x_src, x_dst)


def _is_first_rows(x_src: Tensor, x_dst: Tensor) -> bool:
    return bool(
        share_memory(x_src, x_dst)
        and x_dst.storage_offset() == x_src.storage_offset()
        and x_dst.stride() == x_src.stride()
        and x_src.stride(-2) != 0  # One row, expanded, may stand for the nodes of both kinds.
        and x_dst.shape[-2] <= x_src.shape[-2]
    )


def _flag(x_src: Tensor, x_dst: Tensor) -> Tensor:
    return x_src.new_empty(int(_is_first_rows(x_src, x_dst)))


def _check(x_src: Tensor, x_dst: Tensor, answer: bool) -> Tensor:
    found = _is_first_rows(x_src, x_dst)
    if answer and not found and x_dst.shape[-2] <= x_src.shape[-2]:  # The compiler may have copied the rows.
        return torch.isclose(x_dst, x_src[..., : x_dst.shape[-2], :], equal_nan=True).all()
    return x_src.new_full((), found == answer, dtype=torch.bool)


# Dynamo cannot trace a question about memory, but it runs an operator on tensors that alias as the real ones
# do: the answer is the length of the flag. It does not guard that answer, so each compiled call checks it.
_library = torch.library.Library("fastgat", "FRAGMENT")
_library.define("first_rows_flag(Tensor x_src, Tensor x_dst) -> Tensor")
_library.impl("first_rows_flag", _flag, "CompositeImplicitAutograd")
_library.define("first_rows_check(Tensor x_src, Tensor x_dst, bool answer) -> Tensor")
_library.impl("first_rows_check", _check, "CompositeExplicitAutograd")
_library.impl("first_rows_check", lambda x_src, *_: x_src.new_empty((), dtype=torch.bool), "Meta")
