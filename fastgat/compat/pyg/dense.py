"""PyG's `DenseGATConv` on the layer operator."""

from types import FunctionType
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from fastgat._runtime import describe
from fastgat.backends.layer import LayerInputs, LayerSpec
from fastgat.backends.scores import ADDITIVE
from fastgat.compat.drop_in import DropIn, are_numbers
from fastgat.compat.weights import for_each_head
from fastgat.graph import Graph, adjacency_graph
from fastgat.graph.onnx import is_exporting_onnx
from fastgat.nn.patches import is_original
from fastgat.nn.projection import projection
from fastgat.ops.layer import layer


class DenseGATConv(DropIn, pyg.DenseGATConv):
    """`torch_geometric.nn.DenseGATConv` without its `[B, N, N, H]` tensors. `adj` may also be a `Graph`.

    A row of `adj` with no edge gives the bias, where the stock layer gives NaN.
    """

    def __prepare_scriptable__(self) -> "DenseGATConv":
        method = self._hidden.forward
        if not is_original(method, "forward", self._stock, type(self)):
            raise RuntimeError(
                "torch.jit.script cannot compile fastgat's DenseGATConv while PyG's is patched"
            )
        # TorchScript has no `super()`, and tells methods apart by their `__name__`.
        renamed = FunctionType(method.__code__, method.__globals__, "_stock_forward", method.__defaults__)
        DenseGATConv._stock_forward = renamed
        return self

    def forward(self, x: Tensor, adj: Tensor, mask: Tensor | None = None, add_loop: bool = True) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_forward(x, adj, mask, add_loop)
        else:  # TorchScript skips a branch that it cannot take, but not the code after one
            return self._fused_forward(x, adj, mask, add_loop)

    def _fused_forward(self, x: Tensor, adj: Any, mask: Tensor | None, add_loop: bool) -> Tensor:
        if _needs_stock(self, x, adj, add_loop):
            return super().forward(x, adj, mask, add_loop)
        if x.dim() not in (2, 3):
            raise ValueError(
                f"x must have shape [B, N, in_channels] or [N, in_channels], got {list(x.shape)}"
            )
        if not isinstance(adj, (Tensor, Graph)):
            raise TypeError(f"adj must be a tensor or a Graph, got {describe(adj)}")
        x = x.unsqueeze(0) if x.dim() == 2 else x
        count = x.shape[1]
        if isinstance(adj, Tensor) and adj.dim() == 3 and adj.shape[0] == 1:
            adj = adj[0]
        graph = adjacency_graph(adj, count, count, self_loops=add_loop)
        assert graph is not None
        if graph.batch_shape and x.shape[0] == 1:
            x = x.expand(graph.batch_shape[0], -1, -1)
        if graph.batch_shape not in ((), (1,), x.shape[:1]):
            raise ValueError(f"adj has batch shape {list(graph.batch_shape)}, but x has {x.shape[0]} samples")

        shape = (self.heads, self.out_channels)
        att, att_dst = for_each_head(self.att_src, shape, x), for_each_head(self.att_dst, shape, x)
        value = projection(self.lin, pyg.Linear, x)
        inputs = LayerInputs(x, None, *value, att=att, att_dst=att_dst, bias=self.bias)
        rate, promotes = self.dropout if self.training else 0.0, self.bias is not None
        spec = LayerSpec(
            ADDITIVE.name, *shape, False, not self.concat, self.negative_slope, rate, 0.0, promotes
        )
        out = layer(inputs, graph, spec)
        return out if mask is None else out * mask.reshape(-1, count, 1).to(out.dtype)


def _needs_stock(conv: Any, x: Any, adj: Any, add_loop: bool) -> bool:
    if not isinstance(x, Tensor) or x.is_meta or not are_numbers(conv.negative_slope, conv.dropout):
        return True
    if not isinstance(adj, Tensor) or adj.layout != torch.strided or x.dim() not in (2, 3):
        return False
    # A trace could not record the choice between one mask for all samples and one for each.
    if is_exporting_onnx() or (adj.dim() == 3 and torch.jit.is_tracing()):
        return True
    # The stock layer broadcasts a single row or column.
    return not add_loop and x.shape[-2] != 1 and any(size == 1 for size in adj.shape[-2:])
