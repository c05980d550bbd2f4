"""The layer operator step by step, on torch's operations and the attention operators.

On the reference backend this is the layer's definition. It also serves every call that a backend's own layer
does not take.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat._torch import is_eager, is_traced
from fastgat.backends import plan
from fastgat.backends.interface import Inputs
from fastgat.backends.layer import LayerInputs, LayerSpec
from fastgat.backends.scores import ADDITIVE, DOT, SCORES
from fastgat.graph import Graph
from fastgat.graph.edge_order import check_edge_order
from fastgat.graph.graph import edge_graph
from fastgat.ops.attention_call import prepare, shaped
from fastgat.ops.checks import check_number
from fastgat.ops.dropout import drop_at, feature_dropout
from fastgat.ops.edge_rows import check_edge_rows, means_on_loops, zeros_on_loops
from fastgat.ops.projection import project, score_matrix


class EdgeTerms(NamedTuple):
    """The rarer inputs with a row for each edge."""

    bias: Tensor | None = None  # [..., E, H or 1] for the given edges, added to the scores. 0 on a new loop
    weight: Tensor | None = None  # the same for the edges with their loops, times the softmax
    rows: Tensor | None = None  # [..., E, H * D] for those edges, in place of edge_matrix @ edge_attr


@dataclass
class Attention:
    """A layer's attention with all its arguments, for a front end that has more to ask of it."""

    inputs: Inputs
    graph: Graph | None
    spec: LayerSpec
    seed: Tensor | None = None
    is_rounding_kept: bool = True  # False if `by_steps` will overwrite the output with one that is `known`

    def run(self, inputs: Inputs, dropout: float, return_attention: bool = False) -> Any:
        """As the public operators, on the layer's `inputs` or a variant of them."""
        spec = self.spec
        slopes = spec.slope_above, check_number(spec.slope_below, "negative_slope")
        options = dropout, return_attention, slopes, spec.scale, self.seed
        run, call, batch = prepare(SCORES[spec.score], inputs, self.graph, *options)
        return shaped(run(), call, batch)


# Gives the heads' sums [..., N_dst, H, D], and anything else.
Attend = Callable[[Attention], tuple[Tensor, Any]]


def with_weights(attention: Attention) -> tuple[Tensor, Tensor]:
    """An `Attend` that also gives the weights after dropout."""
    return attention.run(attention.inputs, attention.spec.dropout, True)


def by_steps(
    inputs: LayerInputs,
    graph: Graph | None,
    spec: LayerSpec,
    num_dst: int,
    terms: EdgeTerms | None = None,
    attend: Attend | None = None,
    seed: Tensor | None = None,
    known: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The output, and what else `attend` gave. `spec.self_loops` says that `graph` has just got its loops.

    With `seed`, dropout draws the masks of a native call. The output takes the values of `known`, if given.
    """
    terms = EdgeTerms() if terms is None else terms
    value = projected(inputs.x_src, inputs.value_weight, inputs.value_bias, inputs.value_rows)
    _check_edge_inputs(inputs, terms, graph, spec, (num_dst, value.shape[-2]), value.device)
    x_dst = inputs.x_dst
    if x_dst is None and (inputs.query_weight is not None or inputs.skip_weight is not None):
        x_dst = _first_rows(inputs.x_src, num_dst)
    bias = terms.bias
    if bias is not None and spec.self_loops and graph is not None:
        bias = zeros_on_loops(bias, graph)

    att = None
    per_edge: Any = None, None, None  # edge_attr and its two matrices
    if spec.score == ADDITIVE.name:
        src, dst = _node_scores(inputs, spec, value, x_dst, num_dst)
        term, value = _edge_scores(inputs, terms, graph, spec), _by_head(value, spec)
    else:
        key = projected(inputs.x_src, inputs.key_weight, inputs.key_bias, inputs.key_rows)
        query = projected(x_dst, inputs.query_weight, inputs.query_bias, inputs.query_rows)
        dst = _by_head(_first_rows(value, num_dst) if query is None else query, spec)
        value = _by_head(value, spec)
        src = value if key is None else _by_head(key, spec)
        att = None if inputs.att is None else inputs.att.reshape(spec.heads, spec.width)
        term, per_edge = _edge_channels(inputs, terms, graph, spec)
    if spec.value_dropout:
        value, seed = _dropped(value, spec.value_dropout, seed)
    if term is not None and spec.score == DOT.name:
        src, value, graph = _source_for_each_edge(src, value, term, graph)
        term = None
    attention = Attention(
        Inputs(value, src, dst, att, term, bias, terms.weight, *per_edge), graph, spec, seed, known is None
    )
    out, rest = (attention.run(attention.inputs, spec.dropout), None) if attend is None else attend(attention)
    skip = projected(x_dst, inputs.skip_weight, inputs.skip_bias, inputs.skip_rows)
    out = finish(out, skip, inputs, spec)
    if known is not None:
        out.detach().copy_(known)
    return out, rest


def projected(x: Any, weight: Tensor | None, bias: Tensor | None, rows: Tensor | None) -> Any:
    return rows if weight is None else project(x, weight, bias)


def _by_head(rows: Tensor, spec: LayerSpec) -> Tensor:
    return torch.unflatten(rows, -1, (spec.heads, spec.width))


def _first_rows(rows: Any, count: int) -> Tensor:
    # A trace would record the comparison's outcome, and may be run on other sizes.
    is_whole = rows.layout != torch.strided or (not torch.jit.is_tracing() and rows.shape[-2] == count)
    return rows if is_whole else rows[..., :count, :]


def _check_edge_inputs(
    inputs: LayerInputs,
    terms: EdgeTerms,
    graph: Graph | None,
    spec: LayerSpec,
    pairs: Any,
    device: torch.device,
) -> None:
    for tensor, name in ((inputs.edge_attr, "edge_attr"), (terms.bias, "edge_bias")):
        if tensor is not None:
            is_listed = graph is not None and not graph.is_dense
            count = is_listed and (graph.num_given_edges if spec.self_loops else graph.num_edges)  # type: ignore[union-attr]
            check_edge_rows(tensor, name, (count,) if is_listed else pairs, device)
            check_edge_order(graph, tensor, name, -2)


def _scorer(att: Any, spec: LayerSpec) -> Tensor:
    return score_matrix(att.reshape(spec.heads, spec.width))


def _node_scores(inputs: LayerInputs, spec: LayerSpec, value: Tensor, x_dst: Any, num_dst: int) -> Any:
    """GAT's scores of the sources and the targets. a·(Wx) = (aW)·x, so the narrower of x and Wx is read."""
    x, weight, att_dst = inputs.x_src, inputs.value_weight, inputs.att_dst
    is_shared = att_dst is not None and inputs.query_weight is None and inputs.query_rows is None
    matrix = _scorer(inputs.att, spec)
    matrix = torch.cat([matrix, _scorer(att_dst, spec)]) if is_shared else matrix
    is_bare = x is not None and weight is not None and inputs.value_bias is None and x.layout == torch.strided
    if is_bare and weight.shape[1] < weight.shape[0]:  # type: ignore[union-attr]
        scores = F.linear(x, matrix @ weight)  # type: ignore[arg-type,operator]
    else:
        scores = F.linear(value, matrix)
    if is_shared:
        src, dst = scores.chunk(2, -1)
        return src, _first_rows(dst, num_dst)
    if att_dst is None:
        return scores, None
    matrix, weight, bias = _scorer(att_dst, spec), inputs.query_weight, inputs.query_bias
    if weight is None:
        return scores, F.linear(inputs.query_rows, matrix)  # type: ignore[arg-type]
    return scores, project(x_dst, matrix @ weight, None if bias is None else matrix @ bias)


def _edge_scores(inputs: LayerInputs, terms: EdgeTerms, graph: Any, spec: LayerSpec) -> Tensor | None:
    """With att_edge folded into the matrix, an edge is H scores and never H·D features."""
    if terms.rows is not None:
        return F.linear(terms.rows, _scorer(inputs.att_edge, spec))
    if inputs.edge_attr is None:
        return None
    scores = F.linear(inputs.edge_attr, _scorer(inputs.att_edge, spec) @ inputs.edge_matrix)  # type: ignore[operator]
    return means_on_loops(scores, graph) if spec.self_loops else scores


def _edge_channels(inputs: LayerInputs, terms: EdgeTerms, graph: Any, spec: LayerSpec) -> Any:
    """The edges' projected features [..., E, H, D], or else edge_attr with the operator's two matrices."""
    attr, matrix, rows = inputs.edge_attr, inputs.edge_matrix, terms.rows
    if attr is not None and matrix is not None:
        attr = means_on_loops(attr, graph) if spec.self_loops else attr
        is_listed = type(graph) is Graph and not graph.is_dense and not is_traced()
        is_for_edges = is_listed and plan.projects_on_edges(
            spec, attr.shape[-1], graph.num_dst, graph.num_edges
        )
        if not is_for_edges and attr.shape[-1] == matrix.shape[1]:
            matrix = torch.unflatten(matrix, 0, (spec.heads, spec.width))
            return None, (attr, matrix, matrix if spec.score == DOT.name else None)
        rows = project(attr, matrix)
    return None if rows is None else _by_head(rows, spec), (None, None, None)


def _source_for_each_edge(
    key: Tensor, value: Tensor, edges: Tensor, graph: Any
) -> tuple[Tensor, Tensor, Graph]:
    """The keys and values with the edges' features added, and the graph whose sources are those edges."""
    src, dst = graph.edge_index
    key, value = (rows.index_select(-3, src) + edges for rows in (key, value))
    index = torch.stack([torch.arange(src.shape[0], device=src.device), dst])
    return key, value, edge_graph(index, (src.shape[0], graph.num_dst), self_loops=False, cached=False)


def _dropped(value: Tensor, rate: float, seed: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The values after their dropout, and what is left of a native call's seeds."""
    if seed is None:
        return feature_dropout(value, rate), None
    return drop_at(value, torch.arange(value.numel(), device=value.device), seed[:1], rate), seed[1:]


def finish(out: Tensor, skip: Tensor | None, inputs: LayerInputs, spec: LayerSpec) -> Tensor:
    """The output, from the heads' sums [..., N_dst, H, D]."""
    if spec.promotes and inputs.att is not None:
        out = out.to(torch.promote_types(out.dtype, inputs.att.dtype))
    if spec.averages and spec.heads > 1:
        out = out.mean(-2, keepdim=True)
    # The heads stay apart until the end, as autograd copies the gradient of a view that is edited in place.
    shape = out.shape[-2:]
    if skip is not None:
        skip = (skip if skip.layout == torch.strided else skip.to_dense()).to(out.dtype)
        if inputs.gate is None:
            out = _add_to(out, torch.unflatten(skip, -1, (-1, spec.width)))
        else:
            joined = out.flatten(-2)
            gate = F.linear(
                torch.cat([joined, skip, joined - skip], -1), inputs.gate.reshape(1, -1)
            ).sigmoid()
            out = torch.unflatten(gate * skip + (1 - gate) * joined, -1, shape)
    if inputs.bias is not None:
        bias = inputs.bias.to(out.dtype)
        out = _add_to(out, bias if bias.numel() == 1 else bias.reshape(shape))
    return out.flatten(-2)


def _add_to(out: Tensor, term: Tensor) -> Tensor:
    """`out + term`, for an `out` that nobody else holds: in place, it needs no second block of memory."""
    return out.add_(term) if is_eager(out, term) else out + term
