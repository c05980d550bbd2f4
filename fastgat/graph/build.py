"""From an edge list to a `Structure`, eagerly or as a registered operator."""

from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat._torch import is_eager, is_transformed, new_dynamic_size
from fastgat.graph import cache, plan
from fastgat.graph.onnx import ListedEdges, is_exporting_onnx
from fastgat.graph.structure import MAX_COUNT, Structure, sort_edges
from fastgat.graph.traced import build_graph_of_any_size


def build(
    tensor: Tensor, num_src: int, num_dst: int, *, self_loops: bool, cached: bool, source: Tensor | None
) -> Structure:
    """The structure of a checked edge list. If cached, it is kept while `source` or else `tensor` exists."""
    arguments = (num_src, num_dst, self_loops, cached)
    if not is_eager(tensor):
        if is_exporting_onnx():
            return ListedEdges.of(tensor, num_src, num_dst, self_loops)
        # Transforms run the reference, which reads no plan.
        planned = tensor.device.type in plan.DEVICES and not is_transformed()
        if torch.jit.is_tracing():
            sized = tensor.detach(), tensor.new_empty((num_src, num_dst, 0))
            return Structure.of(build_graph_of_any_size(*sized, self_loops, cached, planned, source))
        return Structure.of(build_graph(tensor.detach(), *arguments, planned, source))
    return _build(tensor, *arguments, source)


def _build(
    tensor: Tensor, num_src: int, num_dst: int, self_loops: bool, cached: bool, source: Tensor | None
) -> Structure:
    if tensor.is_meta:
        raise ValueError(
            "a graph cannot be built from a meta tensor, which holds no edges: "
            "build a Graph elsewhere and pass graph.to('meta')"
        )
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a graph cannot be built during CUDA graph capture: pass a prepared Graph")

    def sort(content: Tensor) -> Structure:
        # Tensors made in inference mode could not be saved for backward when the graph is used again.
        with torch.inference_mode(False):
            return sort_edges(content, num_src, num_dst, self_loops)

    return cache.lookup([tensor], (num_src, num_dst, self_loops), sort, source) if cached else sort(tensor)


# The operator waits for the device, so compiled code must keep it out of CUDA graphs.
_TAGS = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


@torch.library.custom_op("fastgat::build_graph", mutates_args=(), **_TAGS)  # type: ignore[call-overload]
def build_graph(
    tensor: Tensor,
    num_src: int,
    num_dst: int,
    self_loops: bool,
    cached: bool,
    planned: bool = False,
    source: Tensor | None = None,
) -> list[Tensor]:
    # A traced program skips the callers' checks, and may be run on what it was not recorded for.
    if tensor.dim() != 2 or tensor.shape[0] != 2 or tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"this program was recorded for an integer edge_index [2, E], got {describe(tensor)}"
        )
    if max(num_src, num_dst) > MAX_COUNT:
        raise ValueError(f"num_nodes must be between 0 and {MAX_COUNT:,}, got {(num_src, num_dst)}")
    # `Structure.tensors` gives the layout: six arrays of rows, then two plans, then `origin`.
    tensors = _build(tensor, num_src, num_dst, self_loops, cached, source).tensors()
    # The number of results was recorded, and the program may since have moved to another device.
    plans = tensors[6:8] if len(tensors) >= 8 else [tensors[0].new_empty((0, 4)) for _ in range(2 * planned)]
    tensors = tensors[:6] + plans * planned + tensors[-1:] * self_loops
    # Compiled code reuses the memory of an operator's results, so it never gets the cache's own.
    return [t.clone() for t in tensors] if cached else tensors


@build_graph.register_fake
def _(
    tensor: Tensor,
    num_src: int,
    num_dst: int,
    self_loops: bool,
    cached: bool,
    planned: bool = False,
    source: Tensor | None = None,
) -> list[Tensor]:
    count = new_dynamic_size() if self_loops else tensor.shape[1]
    shapes: list[Any] = [num_dst + 1, count, count, num_src + 1, count, count]
    shapes += [(new_dynamic_size(), 4) for _ in range(2 * planned)] + [count] * self_loops
    return [tensor.new_empty(shape, dtype=torch.int32) for shape in shapes]


@build_graph.register_vmap
def _(info: Any, in_dims: tuple[Any, ...], tensor: Tensor, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """A graph for each sample. Their arrays stack only if they are equally long."""
    samples = [build_graph(sample, *arguments) for sample in tensor.unbind(in_dims[0])]
    counts = sorted({sample[1].shape[-1] for sample in samples})
    if len(counts) != 1:
        raise ValueError(f"under vmap, every sample's graph must have the same number of edges, got {counts}")
    stacked = [torch.stack(arrays) for arrays in zip(*samples, strict=True)]
    return stacked, [0] * len(stacked)
