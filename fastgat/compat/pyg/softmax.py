"""PyG's `GENConv` and `AttentionalAggregation`: `gat_attention`, with scores for the sources alone."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.aggr import basic

from fastgat._torch import is_eager
from fastgat.backends.plan import MIN_MESSAGE_ELEMENTS, MIN_POOLED_ELEMENTS
from fastgat.compat.drop_in import DropIn, are_matrices, runs_stock_code
from fastgat.compat.pyg.edges import bare_graph, edge_count, is_index, listed
from fastgat.compat.pyg.stock import MessagePassingDropIn, ScriptableDropIn, needs_stock, sides
from fastgat.compat.sizes import is_small
from fastgat.graph import Graph
from fastgat.graph.joined import pooling
from fastgat.graph.onnx import is_exporting_onnx
from fastgat.ops import aggregate, gat_attention


def _has_small_range(scores: Tensor) -> bool:
    """Whether exp of the difference of any two scores is far from underflow. Only eager CPU code looks."""
    if not scores.is_cpu or scores.element_size() < 4 or not scores.numel() or not is_eager(scores):
        return False
    least, most = torch.aminmax(scores.detach())
    return bool(most - least < 40)


def _softmax_sum(x: Tensor, scores: Tensor, graph: Graph) -> Tensor:
    """Each target's sum of x [N, F] under the softmax of scores [N, 1], or of [N, F] for each channel."""
    dtype = torch.promote_types(x.dtype, scores.dtype)
    if scores.shape == x.shape and _has_small_range(scores):
        # With one shift for all nodes, the softmax is a quotient of two plain sums, and needs no head axis.
        mass = (scores - scores.detach().amax(0)).exp()
        sums, totals = aggregate(torch.cat([mass * x, mass], 1), graph, "sum").chunk(2, 1)
        return sums / totals.masked_fill(totals == 0, 1)
    value = torch.unflatten(x.to(dtype), 1, (scores.shape[1], x.shape[1] // scores.shape[1]))
    return gat_attention(value, scores.to(dtype), None, graph, negative_slope=1.0).flatten(1)


class GENConv(MessagePassingDropIn, pyg.GENConv):
    """`torch_geometric.nn.GENConv`, fused without `edge_attr`. `edge_index` may also be a `Graph`."""

    _aggregation = basic.SoftmaxAggregation
    _stock_module = basic
    _faster_stock = "on small graphs on the CPU"
    _functions = ("softmax",)

    def _unfused_option(self) -> str | None:
        return "it has edge_dim" if "lin_edge" in self._modules else super()._unfused_option()

    def forward(
        self, x: Any, edge_index: Any, edge_attr: Tensor | None = None, size: tuple[int, int] | None = None
    ) -> Tensor:
        if size is None and isinstance(edge_index, Graph):
            size = edge_index.num_src, edge_index.num_dst
        x_src, x_dst = sides(x)
        if not torch.compiler.is_compiling() and is_small(
            edge_count(edge_index) * self.out_channels, MIN_MESSAGE_ELEMENTS, x_src
        ):
            return self._forward_small(x, listed(edge_index), edge_attr, size)
        is_fusable = edge_attr is None and not needs_stock(self) and self.out_channels > 0
        is_fusable = is_fusable and are_matrices(x_src) and (x_dst is None or are_matrices(x_dst))
        graph = bare_graph(edge_index, x_src, x_dst, size=size) if is_fusable else None
        if graph is None:
            return super().forward(x, listed(edge_index), edge_attr, size)

        parts, softmax = self._modules, self.aggr_module
        x_src = self.lin_src(x_src) if "lin_src" in parts else x_src
        message = x_src.relu() + self.eps
        scores = message if isinstance(softmax.t, (int, float)) and softmax.t == 1 else message * softmax.t
        out = _softmax_sum(
            message, scores.detach() if softmax.semi_grad and not softmax.learn else scores, graph
        )
        if "lin_aggr_out" in parts:
            out = self.lin_aggr_out(out)
        if "msg_norm" in parts:
            out = self.msg_norm(x_src if x_dst is None else x_dst, out)
        if x_dst is not None:
            out = out + (self.lin_dst(x_dst) if "lin_dst" in parts else x_dst)
        return self.mlp(out)


def _pooled(
    self: Any,
    x: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    dim_size: int | None = None,
    dim: int = -2,
) -> Tensor:
    """The `forward` of both pooling layers."""
    if isinstance(x, Tensor) and is_small(x.numel(), MIN_POOLED_ELEMENTS, x):
        return self._forward_small(x, index, ptr, dim_size, dim)
    is_fusable = are_matrices(x) and dim in (0, -2) and dim_size is not None
    groups = _groups(index, ptr, x.shape[0]) if is_fusable else None
    if groups is None or dim_size is None or not runs_stock_code(self) or is_exporting_onnx():
        return DropIn.forward(self, x, index, ptr, dim_size, dim)

    batch = {"batch": index, "batch_size": dim_size}
    gate = self.gate_nn(x) if self.gate_mlp is None else self.gate_mlp(x, **batch)
    if self.mlp is not None or self.nn is not None:
        x = self.nn(x) if self.mlp is None else self.mlp(x, **batch)
    if are_matrices(x, gate) and x.shape[1] and gate.shape in (x.shape, (x.shape[0], 1)):
        return _softmax_sum(x, gate, pooling(groups, dim_size))
    # The gate has been called, so the rest is the stock layer's last two steps.
    weights = self._stock_module.softmax(gate, index, ptr, dim_size, dim)
    return self.reduce(weights * x, index, ptr, dim_size, dim)


class AttentionalAggregation(ScriptableDropIn, pyg.AttentionalAggregation):
    """`torch_geometric.nn.AttentionalAggregation`: attention from each node to its graph."""

    _steps = ("reduce",)
    _functions = ("softmax",)
    _faster_stock = f"where x has under {MIN_POOLED_ELEMENTS:,} elements on the CPU"
    forward = _pooled


class GlobalAttention(ScriptableDropIn, pyg.GlobalAttention):
    """`torch_geometric.nn.GlobalAttention`, the older name of `AttentionalAggregation`."""

    _steps, _functions = AttentionalAggregation._steps, AttentionalAggregation._functions
    _stock_module, _faster_stock = AttentionalAggregation._stock_module, AttentionalAggregation._faster_stock
    forward = _pooled


def _groups(index: Any, ptr: Any, rows: int) -> Tensor | None:
    """Each row's group, or None unless every row has one."""
    if index is not None:
        return index if is_index(index) and index.shape == (rows,) else None
    if not (is_index(ptr) and is_eager(ptr)) or ptr.dim() != 1 or ptr[[0, -1]].tolist() != [0, rows]:
        return None
    return torch.repeat_interleave(ptr.diff(), output_size=rows)
