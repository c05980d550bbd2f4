"""Whether a layer's targets are its first sources, so that a self-loop joins a node to itself."""

from typing import Any

import torch
from torch import Tensor

from fastgat._torch import is_view, share_memory
from fastgat.graph import Graph


def targets_are_sources(x_src: Tensor, x_dst: Tensor, graph: Any) -> bool:
    """Whether the graph says so, or `x_dst` is the very memory of the first rows of `x_src`."""
    if x_dst is x_src:
        return True
    # A mask may be square by chance.
    is_square_mask = isinstance(graph, Graph) and graph.is_dense and graph.num_src == graph.num_dst
    if isinstance(graph, Graph) and graph.targets_are_sources and not is_square_mask:
        return True
    if x_src.layout != torch.strided or x_dst.layout != torch.strided or x_src.shape[-1] != x_dst.shape[-1]:
        return False
    if torch.compiler.is_dynamo_compiling():
        is_view(x_dst)  # Asking makes Dynamo compile again when another tensor takes a view's place.
        return torch.ops.fastgat.first_rows_flag(x_src, x_dst).shape[0] == 1
    return _is_first_rows(x_src, x_dst)


def _is_first_rows(x_src: Tensor, x_dst: Tensor) -> bool:
    return bool(
        share_memory(x_src, x_dst)
        and x_dst.storage_offset() == x_src.storage_offset()
        and x_dst.stride() == x_src.stride()
        and x_src.stride(-2) != 0  # One row, expanded, may stand for the nodes of both kinds.
        and x_dst.shape[-2] <= x_src.shape[-2]
    )


# Dynamo cannot trace a question about memory, but it runs an operator on tensors that alias as the real ones
# do. So the answer is the length of this operator's result, which nothing else uses.
_library = torch.library.Library("fastgat", "FRAGMENT")
_library.define("first_rows_flag(Tensor x_src, Tensor x_dst) -> Tensor")
_library.impl(
    "first_rows_flag",
    lambda x_src, x_dst: x_src.new_empty(int(_is_first_rows(x_src, x_dst))),
    "CompositeImplicitAutograd",
)
