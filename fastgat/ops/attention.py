"""The public attention operators."""

from typing import Any

from torch import Tensor

from fastgat.backends.interface import Inputs
from fastgat.backends.scores import ADDITIVE, DOT, GATV2
from fastgat.graph import Graph
from fastgat.ops.attention_call import prepare, shaped
from fastgat.ops.checks import check_number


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
    inputs = Inputs(value, score_src, score_dst, None, edge_score, edge_bias, edge_weight)
    slopes = 1.0, check_number(negative_slope, "negative_slope")
    run, call, batch = prepare(ADDITIVE, inputs, graph, dropout, return_attention, slopes)
    return shaped(run(), call, batch)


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
    edge_attr: Tensor | None = None,
    edge_key: Tensor | None = None,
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
        edge_attr, edge_key: [..., E, F] and [H, C, F], in place of `edge_feat = edge_key @ edge_attr[ij]`.
            That E×H×C tensor is then never formed.
    """
    if edge_attr is not None and (edge_feat is not None or edge_key is None):
        raise ValueError("edge_attr needs edge_key, and the two take the place of edge_feat")
    per_edge = edge_feat, edge_bias, edge_weight, edge_attr, edge_key
    inputs = Inputs(x_src if value is None else value, x_src, x_dst, att, *per_edge)
    slopes = 1.0, check_number(negative_slope, "negative_slope")
    run, call, batch = prepare(GATV2, inputs, graph, dropout, return_attention, slopes)
    return shaped(run(), call, batch)


def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph | None = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    edge_attr: Tensor | None = None,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    edge_bias: Tensor | None = None,
    edge_weight: Tensor | None = None,
    return_attention: bool = False,
) -> Any:
    """Dot-product attention: as `gat_attention`, with

        e_ij  = scale * query[i] · (key[j] + edge_key @ edge_attr[ij]) + edge_bias[ij]
        out_i = sum over j of a_ij * (value[j] + edge_value @ edge_attr[ij])

    Args:
        query, key, value: [..., N_dst, H, C], [..., N_src, H, C] and [..., N_src, H, D].
        scale: C ** -0.5 by default.
        edge_attr: [..., E, F], or [..., N_dst, N_src, F] on a dense graph. All heads share it.
        edge_key, edge_value: [H, C, F] and [H, D, F]. Either may be None.
    """
    inputs = Inputs(value, key, query, None, None, edge_bias, edge_weight, edge_attr, edge_key, edge_value)
    scale = None if scale is None else check_number(scale, "scale")
    run, call, batch = prepare(DOT, inputs, graph, dropout, return_attention, scale=scale)
    return shaped(run(), call, batch)
