"""From an edge list or a dense adjacency to a `Structure`, eagerly or as a registered operator."""

import torch
from torch import Tensor

from fastgat._runtime import is_traced, is_transformed
from fastgat.graph import cache
from fastgat.graph.adjacency import fingerprint, fingerprint_edges
from fastgat.graph.structure import Structure, sort_edges


def build(
    tensor: Tensor, num_src: int, num_dst: int, *, dense: bool, self_loops: bool, positive: bool, cached: bool
) -> Structure:
    """The structure of a checked edge list or, if `dense`, adjacency."""
    arguments = (num_src, num_dst, dense, self_loops, positive, cached)
    if is_traced(tensor) or is_transformed():
        return Structure.of(build_graph(tensor.detach(), *arguments))
    return _build(tensor, *arguments)


def _build(
    tensor: Tensor, num_src: int, num_dst: int, dense: bool, self_loops: bool, positive: bool, cached: bool
) -> Structure:
    if tensor.is_meta:
        raise ValueError("a graph cannot be built from a meta tensor, which holds no edges")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a graph cannot be built during CUDA graph capture: pass a prepared Graph")

    def sort(content: Tensor) -> Structure:
        return sort_edges(fingerprint_edges(content) if dense else content, num_src, num_dst, self_loops)

    content = fingerprint(tensor, positive) if dense else tensor
    return cache.lookup(content, (num_src, num_dst, dense, self_loops), sort) if cached else sort(content)


# The operator waits for the device, so compiled code must keep it out of CUDA graphs.
_TAGS = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


@torch.library.custom_op("fastgat::build_graph", mutates_args=(), **_TAGS)  # type: ignore[call-overload]
def build_graph(
    tensor: Tensor, num_src: int, num_dst: int, dense: bool, self_loops: bool, positive: bool, cached: bool
) -> list[Tensor]:
    tensors = _build(tensor, num_src, num_dst, dense, self_loops, positive, cached).tensors()
    # Compiled code reuses the memory of an operator's results, so it never gets the cache's own.
    return [t.clone() for t in tensors] if cached else tensors


@build_graph.register_fake
def _(
    tensor: Tensor, num_src: int, num_dst: int, dense: bool, self_loops: bool, positive: bool, cached: bool
) -> list[Tensor]:
    count = torch.library.get_ctx().new_dynamic_size() if dense or self_loops else tensor.shape[1]
    sizes = [num_dst + 1, count, count, num_src + 1, count, count] + [count] * self_loops
    return [tensor.new_empty(size, dtype=torch.int32) for size in sizes]
