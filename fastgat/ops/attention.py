"""The public attention operators."""

import math
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe, is_traced, is_transformed
from fastgat.backends import fused, reference, selection
from fastgat.backends.interface import Inputs, Options
from fastgat.graph import Graph
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.graph.shard import Shard
from fastgat.ops import autograd, library
from fastgat.ops.checks import check_features, check_inputs, check_number, check_rate
from fastgat.ops.dropout import draw_seed
from fastgat.ops.usual import is_usual


def gat_attention(
    value: Tensor,
    score_src: Tensor | None,
    score_dst: Tensor | None,
    graph: Graph | None = None,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    edge_score: Tensor | None = None,
    edge_bias: Tensor | None = None,
    edge_weight: Tensor | None = None,
    return_attention: bool = False,
) -> Any:
    """GAT attention of each target i over its sources j, once per head.

        e_ij  = LeakyReLU(score_dst[i] + score_src[j] + edge_score[ij]) + edge_bias[ij]
        a_ij  = dropout(softmax over j of e_ij) * edge_weight[ij]
        out_i = sum over j of a_ij * value[j]

    Args:
        value: [..., N_src, H, D].
        score_src, score_dst: [..., N_src, H] and [..., N_dst, H]. None counts as zeros.
        graph: a `Graph`, or None for all pairs.
        dropout: the rate, applied whenever it is above 0: there is no training flag.
        edge_score, edge_bias, edge_weight: [..., E, H] in the order of `graph.edge_index`, or
            [..., N_dst, N_src, H] on a dense graph. H may be 1, and leading dimensions 1 or absent.

    Returns:
        out [..., N_dst, H, D], with zeros for a target without sources; (out, a) with `return_attention`.
    """
    check_features(value, "value", "N_src, H, D")
    inputs = Inputs(value, score_src, score_dst, None, edge_score, edge_bias, edge_weight)
    slope = check_number(negative_slope, "negative_slope")
    return _attend(inputs, graph, "value", 1.0, slope, dropout, return_attention)


def gatv2_attention(
    x_src: Tensor,
    x_dst: Tensor,
    att: Tensor,
    graph: Graph | None = None,
    *,
    value: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    edge_feat: Tensor | None = None,
    edge_bias: Tensor | None = None,
    edge_weight: Tensor | None = None,
    return_attention: bool = False,
) -> Any:
    """GATv2 attention: as `gat_attention`, with the scores

        e_ij = att · LeakyReLU(x_dst[i] + x_src[j] + edge_feat[ij]) + edge_bias[ij]

    Args:
        x_src, x_dst: [..., N_src, H, C] and [..., N_dst, H, C].
        att: [H, C].
        value: [..., N_src, H, D]; `x_src` by default.
        edge_feat: shaped like the other edge terms, with a last axis C.
    """
    check_features(x_src, "x_src", "N_src, H, C")
    check_features(x_dst, "x_dst", "N_dst, H, C")
    if not isinstance(att, Tensor):
        raise TypeError(f"att must be a tensor of shape [H, C], got {describe(att)}")
    if value is not None:
        check_features(value, "value", "N_src, H, D")
    inputs = Inputs(x_src if value is None else value, x_src, x_dst, att, edge_feat, edge_bias, edge_weight)
    slope = check_number(negative_slope, "negative_slope")
    return _attend(
        inputs, graph, "x_src" if value is None else "value", 1.0, slope, dropout, return_attention
    )


def two_slope_attention(
    value: Tensor,
    score_src: Tensor | None,
    score_dst: Tensor | None,
    graph: Graph | None,
    *,
    slopes: tuple[float, float],
    dropout: float = 0.0,
) -> Tensor:
    """`gat_attention` with e = z * slopes[0] above zero, and z * slopes[1] elsewhere."""
    check_features(value, "value", "N_src, H, D")
    above, below = check_number(slopes[0], "slope"), check_number(slopes[1], "slope")
    inputs = Inputs(value, score_src, score_dst, None, None, None, None)
    return _attend(inputs, graph, "value", above, below, dropout, False)


def _attend(
    inputs: Inputs,
    graph: Graph | None,
    value_name: str,
    above: float,
    below: float,
    dropout: float,
    return_attention: bool,
) -> Any:
    dropout = check_rate(dropout)
    if not return_attention and not is_transformed() and is_usual(inputs, graph):
        assert graph is not None
        if (backend := selection.select("cpu")) == "cpu":
            options = Options(above, below, dropout, False, False)
            seed = draw_seed(inputs.value.device) if dropout else None
            return _run_fused(backend, inputs, graph, options, seed, True)[0]
    if isinstance(graph, Shard):
        inputs = _with_remote_sources(inputs, graph, value_name)
    inputs, num_dst = check_inputs(inputs, graph, value_name)
    value = inputs.value
    *batch, num_src, heads, _ = value.shape
    if graph is None:
        graph = mask_graph(Mask.all_pairs(num_src, num_dst, value.device))
    elif isinstance(graph._structure, Mask) and graph.batch_shape:
        graph = mask_graph(graph._structure.for_batch(tuple(batch)))
    backend = selection.select("cpu" if value.is_cpu else value.device.type, graph.is_dense)
    options = Options(above, below, dropout, graph.is_dense, bool(return_attention))
    seed = draw_seed(value.device) if dropout else None
    if len(batch) > 1 or graph.is_dense:
        inputs = _flatten(inputs, graph.is_dense)

    out, attention = _run(backend, inputs, graph, options, seed)

    if len(batch) > 1:
        out = out.unflatten(0, batch)
    if not return_attention:
        return out
    assert attention is not None
    edges = (num_dst, graph.num_src) if graph.is_dense else (graph.num_edges,)
    return out, attention.reshape(*batch, *edges, heads)


def _with_remote_sources(inputs: Inputs, shard: Shard, value_name: str) -> Inputs:
    value, src = shard.fetch(inputs.value, -3, name=value_name), inputs.src
    if src is inputs.value:
        src = value
    elif src is not None:
        src = (
            shard.fetch(src, -2, name="score_src")
            if inputs.att is None
            else shard.fetch(src, -3, name="x_src")
        )
    return inputs._replace(value=value, src=src)


def _run(
    backend: str, inputs: Inputs, graph: Graph, options: Options, seed: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if backend == "reference" or is_transformed():
        return reference.attention(inputs, graph, options, seed)
    if is_traced(*inputs):
        return library.attention(backend, inputs, graph, options, seed)
    return _run_fused(backend, inputs, graph, options, seed, False)


def _run_fused(
    backend: str, inputs: Inputs, graph: Graph, options: Options, seed: Tensor | None, is_ready: bool
) -> tuple[Tensor, Tensor | None]:
    kernels = selection.kernels(backend)
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return autograd.attention((kernels, graph, options, is_ready), seed, inputs)
    return fused.forward(kernels, inputs, graph._structure, options, seed, False, is_ready)[:2]


def _flatten(inputs: Inputs, is_dense: bool) -> Inputs:
    """Merge the leading dimensions into one batch axis, and a dense term's two node axes into one."""
    value, src, dst, att, term, bias, weight = inputs
    batch = value.shape[:-3]

    def nodes(tensor: Any) -> Any:
        return tensor if tensor is None or len(batch) < 2 else tensor.flatten(0, len(batch) - 1)

    def edges(tensor: Tensor | None, tail: int) -> Tensor | None:
        if tensor is None:
            return None
        if is_dense:
            tensor = tensor.flatten(-2 - tail, -1 - tail)
        lead, own = tensor.shape[: -1 - tail], tensor.shape[-1 - tail :]
        return tensor.reshape(own) if math.prod(lead) == 1 else nodes(tensor.expand(*batch, *own))

    per_edge = (edges(term, 1 if att is None else 2), edges(bias, 1), edges(weight, 1))
    return Inputs(nodes(value), nodes(src), nodes(dst), att, *per_edge)
