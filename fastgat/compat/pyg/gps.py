"""PyG's `GPSConv`, whose global attention does not pad the batch to its largest graph."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn

from fastgat._torch import is_eager, never_compiled, should_break_graph
from fastgat.compat.drop_in import DropIn, are_matrices, are_numbers, runs_stock_code
from fastgat.compat.pyg.batched import attend
from fastgat.compat.pyg.edges import is_index
from fastgat.nn.patches import is_untouched
from fastgat.nn.submodules import member
from fastgat.ops.routing import routed


class GPSConv(DropIn, pyg.GPSConv):
    """`torch_geometric.nn.GPSConv` with fused global attention.

    `conv` is called as it is: pass a drop-in, or let `accelerate` fuse it.
    """

    _functions = ("to_dense_batch",)
    # It reads the graphs' sizes from `batch`, so a capture of a module around it would get the stock code.
    _is_fused_only_eagerly = True

    def forward(self, x: Tensor, edge_index: Any, batch: Tensor | None = None, **kwargs: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and should_break_graph():
            return _between_graphs(self, x, edge_index, batch, kwargs)
        return self._run(x, edge_index, batch, kwargs)

    def _run(self, x: Tensor, edge_index: Any, batch: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
        sizes = self._unfused_option() or _sizes_of(self, x, batch)
        if isinstance(sizes, str):
            self._count_stock_call(reason=sizes)
            return self._hidden.forward(self, x, edge_index, batch, **kwargs)

        def normalised(name: str, rows: Tensor) -> Tensor:
            if (norm := member(self, name)) is None:
                return rows
            return norm(rows, batch=batch) if self.norm_with_batch else norm(rows)

        def branch(name: str, update: Tensor) -> Tensor:
            if self.dropout:
                update = routed(F.dropout, update, self.dropout, self.training)
            return normalised(name, update + x)

        conv, attn = member(self, "conv"), member(self, "attn")
        local = None if conv is None else branch("norm1", conv(x, edge_index, **kwargs))
        rate = attn.dropout if attn.training else 0.0
        weight, bias, last = (member(attn, name) for name in ("in_proj_weight", "in_proj_bias", "out_proj"))
        heads = attend(x, sizes, weight, bias, attn.num_heads, rate)
        out = branch("norm2", F.linear(heads, member(last, "weight"), member(last, "bias")))
        out = out if local is None else local + out
        return normalised("norm3", out + self.mlp(out))

    def _unfused_option(self) -> str | None:
        attn = member(self, "attn")
        if type(attn) is not nn.MultiheadAttention:
            return f"its global attention is a {type(attn).__name__}"
        if attn.bias_k is not None or attn.add_zero_attn:
            return f"its attention has {'add_zero_attn' if attn.add_zero_attn else 'add_bias_kv'}"
        if not attn.batch_first or not attn.kdim == attn.vdim == attn.embed_dim:
            return "its attention has kdim or vdim, or is not batch_first"
        return None


_between_graphs = never_compiled(GPSConv._run)


def _sizes_of(layer: Any, x: Any, batch: Any) -> list[int] | str:
    """The number of nodes in each graph that has any, or why the stock code must run."""
    if not is_eager():
        return "the graphs' sizes cannot be read under a tracer or torch.func"
    attn = member(layer, "attn")
    if not runs_stock_code(layer) or not is_untouched(attn, nn.MultiheadAttention):
        return "a hook or a patch on its attention needs the padded batch"
    if {type(attn.in_proj_weight), type(attn.out_proj.weight)} - {nn.Parameter, Tensor}:
        return "its attention's weights are no plain tensors"
    if not (are_numbers(attn.dropout) and 0 <= attn.dropout < 1):
        return f"its attention's dropout is {attn.dropout!r}"
    if not are_matrices(x) or x.is_meta or not len(x) or x.shape[1] != attn.embed_dim:
        return f"x is no matrix of floats [N, {attn.embed_dim}] with a node"
    if batch is None:
        return [len(x)]
    if not is_index(batch) or batch.shape != x.shape[:1] or batch.device != x.device:
        return "batch is no tensor of integers [N] beside x"
    graphs, counts = batch.unique_consecutive(return_counts=True)
    # In an unsorted batch PyG overwrites nodes or returns them in another order.
    if (ids := graphs.tolist()) != sorted(ids) or ids[0] < 0:
        return "batch is not sorted from 0 upwards, as PyG requires"
    return counts.tolist()
