"""The fused call for a deferred weighted sum."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastgat._torch import memory_of
from fastgat.backends.interface import Inputs
from fastgat.backends.scores import ADDITIVE, DOT, GATV2
from fastgat.graph import Graph
from fastgat.graph.convert import empty_rows_graph
from fastgat.graph.graph import mask_graph
from fastgat.ops import aggregate
from fastgat.ops.attention_call import prepare, shaped
from fastgat.swap.deferral.nodes import Cell, Node, Unfusable, real
from fastgat.swap.fusion.domains import AllPairs, Edges
from fastgat.swap.fusion.form import Form, find
from fastgat.swap.fusion.masks import Masks, masks_of
from fastgat.swap.fusion.reading import Reading, is_zero
from fastgat.swap.fusion.scores import Operands, operands_of
from fastgat.swap.fusion.terms import Label, Leaf, Term, from_groups, product, quotient, size_of, total

# Computing terms on a mask's edges pays while it has at most one edge in this many pairs.
_SPARSE = 6


def fuse(root: Node, zero_for_nan: Callable[[], bool]) -> tuple[Tensor, int]:
    """The value of `root`, and the number of elements in the messages that were never formed."""
    reading = Reading(root)
    form = find(reading)
    if root.device.type == "meta":
        return torch.empty(root.shape, dtype=root.dtype, device="meta"), 1 << 62
    cells = [cell for node in root.ancestry() for cell in node.operands if type(cell) is Cell]
    exposed = {memory_of(cell.real()) for cell in cells} if root.requires_grad else set()
    if reading.edge is None:
        out = _on_a_mask(form, exposed, zero_for_nan)
    else:
        domain = Edges.listed(form, reading.edge, reading.indices)
        is_divided_last = root.kind == "pointwise" and not form.is_cleaned
        if is_divided_last and _has_empty_rows(domain.graph) and not zero_for_nan():
            raise Unfusable("a node without edges gives NaN, which the layer looks for", root)
        operands = None if form.scores is None else operands_of(form, form.scores, [])
        out = _attend(form, domain, operands, exposed)

    result: Term = quotient([out, *form.outside[0]], form.outside[1])
    order = [label for labels in reading.axes for label in labels]
    if summed := [label for label in out.order if label not in order]:
        result = Term("sum", [result], order, out.dtype, over=summed)
    tensor = AllPairs(form).value(result).arranged(*reading.axes)
    # The author's result has memory of its own, which later code may edit.
    tensor = tensor.to(root.dtype, copy=True, memory_format=torch.contiguous_format)
    if root.kind == "scatter" and not is_zero(root.operands[0]):
        tensor = real(root.operands[0]) + tensor
    return tensor, root.pairs.total * size_of(form.lanes + form.channels)


def _has_empty_rows(graph: Graph | None) -> bool:
    return graph is not None and graph.has_empty_rows and not graph.in_degree.all()


def _is_sparse(graph: Graph | None) -> bool:
    return graph is not None and _SPARSE * graph.num_edges <= graph.num_given_edges


def _is_given(form: Form, term: Term) -> bool:
    """Whether it is computed from tensors over all pairs alone, with no term of a node."""
    if type(term) is Leaf:
        return form.side(term) in ("", "ij") or not term.dtype.is_floating_point
    return all(_is_given(form, part) for part in term.terms)


def _on_a_mask(form: Form, exposed: set[int], zero_for_nan: Callable[[], bool]) -> Leaf:
    masks = masks_of(form)
    graph, batch = masks.graph()
    if all(_is_given(form, term) for _, term in masks.scores):
        raise Unfusable("the scores were already computed for all pairs")
    operands = operands_of(form, masks.scores, batch)
    domain = _domain(form, graph, batch, operands)
    _check_fills(masks, domain, operands)
    empty = _empty_rows(form, masks, domain, graph, zero_for_nan)
    if empty is None:
        return _attend(form, domain, operands, exposed)
    # A row that is all fill attends to every node.
    is_uniform = masks.replaces and len(set(masks.fills)) == 1
    others = Operands() if is_uniform else Operands(bias=form.scores or [])
    second = _domain(form, empty, batch, others)
    outs = [_attend(form, domain, operands, exposed), _attend(form, second, others, exposed)]
    return AllPairs(form).value(total([(1.0, out) for out in outs]))


def _domain(form: Form, graph: Graph | None, batch: list[Label], operands: Operands) -> AllPairs:
    """The edges alone where terms must be computed on them, and they are few."""
    weights = [term for term in form.weights[0] + form.weights[1] if not _is_dropout(form, term)]
    terms = [*[term for _, term in operands.bias], *weights, *filter(None, [operands.edge])]
    if (terms or not _suits_kernel(form)) and graph is not None and _is_sparse(graph):
        return Edges.of_mask(form, graph, batch)
    site = form.softmax_node
    if not _suits_kernel(form):
        raise Unfusable("this softmax is fused only under a sparse mask", site)
    if operands.score is DOT and (terms or form.weights[0]) and not _is_sparse(graph):
        # These would go through a list of nearly all pairs, which is slower than matrix products.
        raise Unfusable(
            "a dot product with dropout, a bias or weights is fused only under a sparse mask", site
        )
    for term in terms:
        if not _is_given(form, term) and form.side(term) == "ij":
            raise Unfusable(
                "a term that the kernels do not have is fused only under a sparse mask", term.node
            )
    return AllPairs(form, graph, batch)


def _check_fills(masks: Masks, domain: AllPairs, operands: Operands) -> None:
    if masks.clears(0.0) and (
        max(masks.fills, default=-math.inf) == -math.inf or masks.clears(masks.bound())
    ):
        return
    if masks.replaces and type(domain) is Edges:
        # The scores of masked pairs do not matter, so the foreign terms are taken as they are on the edges.
        known = replace(masks, scores=[part for part in masks.scores if part not in operands.bias]).bound()
        foreign = [
            abs(c) * float(domain.value(term).tensor.detach().abs().max()) for c, term in operands.bias
        ]
        if masks.clears(known + sum(foreign)):
            return
    raise Unfusable(
        f"scores may come close to the mask's fill of {max(masks.fills):g}", masks.scores[0][1].node
    )


def _empty_rows(
    form: Form, masks: Masks, domain: AllPairs, graph: Graph | None, zero_for_nan: Callable[[], bool]
) -> Graph | None:
    """The graph on which the rows without edges have weights, if they have any."""
    site = form.softmax_node
    if form.axis is form.i and type(domain) is Edges:
        is_whole = torch.bincount(domain.ends[form.j], minlength=size_of(domain.sources[0])).all()
        if not is_whole:
            raise Unfusable("the softmax runs over the targets, and a source has none", site)
    if graph is None or form.axis is form.i or not _has_empty_rows(graph):
        return None
    if form.shift == "none" or max(masks.fills, default=-math.inf) == -math.inf:
        if not (form.is_cleaned or zero_for_nan()):
            raise Unfusable("a node without edges gives NaN, which the layer looks for", site)
        return None
    if form.priors or form.shift != "row":
        raise Unfusable("a node has no edges, and the softmax is written out", site)
    return empty_rows_graph(graph)


def _suits_kernel(form: Form) -> bool:
    weights = form.weights[0] + form.weights[1]
    is_read_again = form.softmax is not None and any("softmax" in term.holds for term in weights)
    return form.axis is form.j and not (form.priors or form.epsilon or is_read_again)


def _is_dropout(form: Form, term: Term) -> bool:
    """Whether it draws once for each edge and lane, as the kernels do."""
    return term.kind == "noise" and form.side(term) == "ij" and term.labels >= set(form.lanes)


def _attend(form: Form, domain: AllPairs, operands: Operands | None, exposed: set[int]) -> Leaf:
    heads = [label for label in form.lanes if label not in domain.batch]
    if type(domain) is AllPairs and operands is not None and operands.score is not GATV2:
        heads = _inner_lanes(form, domain, operands, heads)
    values = domain.value(product(form.values)).arranged(*domain.sources, heads, form.channels)

    def own(tensor: Tensor) -> Tensor:
        """Backward reads it, and the author's operations may not have: so the author may edit it."""
        return tensor.clone() if memory_of(tensor) in exposed else tensor

    if operands is not None and _suits_kernel(form):
        out = _in_kernel(form, domain, operands, heads, own(values), own)
    else:
        assert type(domain) is Edges
        parts = [] if operands is None else [_softmax(form, domain)]
        if form.weights[0] or form.weights[1]:
            parts.append(domain.on_pairs(domain.value(quotient(*form.weights))))
        if not parts:
            raise Unfusable("the sum has no weights")
        weights = functools.reduce(torch.mul, [part.arranged([domain.edge], heads) for part in parts])
        dtype = torch.promote_types(weights.dtype, values.dtype)
        out = aggregate(
            own(values.to(dtype)), domain.graph, "sum", edge_weight=own(weights.to(dtype)), heads=True
        )
    return from_groups(out, *domain.targets, heads, form.channels)


def _inner_lanes(form: Form, domain: AllPairs, operands: Operands, lanes: list[Label]) -> list[Label]:
    """Lanes that come before the nodes in a term over all pairs are made samples, which spares its copy."""
    terms = [*[term for _, term in operands.bias], *form.weights[0], *filter(None, [operands.edge])]
    leaves = [domain.value(term) for term in terms if form.side(term) == "ij" and not _is_dropout(form, term)]
    order = max((leaf.order for leaf in leaves if form.i in leaf.order), key=len, default=(form.i,))
    if outer := [label for label in order[: order.index(form.i)] if label in lanes]:
        for groups in (domain.sources, domain.targets, domain.pairs):
            groups.insert(1, outer)
        if domain.graph is not None and domain.batch:
            mask: Any = domain.graph._structure
            domain.graph = mask_graph(mask._replace(bits=mask.bits.unsqueeze(1)))
    return [label for label in lanes if label not in outer]


def _softmax(form: Form, domain: Edges) -> Leaf:
    """The general case, in torch's own operations on the edges."""
    assert form.scores is not None and form.axis is not None
    lanes = [label for label in form.lanes if label not in domain.batch]
    scores = domain.on_pairs(domain.value(total(form.scores))).arranged([domain.edge], lanes)
    end = form.i if form.axis is form.j else form.j
    index, shape = domain.ends[end], (size_of([*domain.batch, end]), scores.shape[1])
    # Without an epsilon the shift changes nothing, and the row's maximum is the safest.
    shift = form.shift if form.epsilon else "row"
    peaks = scores if form.epsilon and not form.is_shift_detached else scores.detach()
    if shift == "row":
        spread = index[:, None].expand_as(scores)
        peaks = scores.new_zeros(shape).scatter_reduce(0, spread, peaks, "amax", include_self=False)
        scores = scores - peaks.index_select(0, index)
    elif shift == "all":
        scores = scores - peaks.max()
    mass = scores.exp()
    if form.priors:
        mass = mass * domain.on_pairs(domain.value(product(form.priors))).arranged([domain.edge], lanes)
    sums = mass.new_zeros(shape).index_add_(0, index, mass) + form.epsilon
    weights = from_groups(mass / sums.index_select(0, index), [domain.edge], lanes)
    if form.softmax is not None:
        domain.known[form.softmax] = weights
    return weights


def _in_kernel(
    form: Form,
    domain: AllPairs,
    operands: Operands,
    heads: list[Label],
    values: Tensor,
    own: Callable[..., Tensor],
) -> Tensor:
    tail = [heads, operands.channels] if operands.score.has_channels else [heads]
    dropouts = [term for term in form.weights[0] if _is_dropout(form, term)][:1]
    dropouts = [term for term in dropouts if not any("noise" in part.holds for part in _others(form, term))]
    top, bottom = [term for term in form.weights[0] if term not in dropouts], form.weights[1]

    def on_nodes(term: Term | None, nodes: list[list[Label]]) -> Tensor | None:
        return None if term is None else own(domain.value(term).arranged(*nodes, *tail))

    def on_pairs(term: Term | None, *last: list[Label]) -> Tensor | None:
        if term is None:
            return None
        spared = [*range(len(domain.pairs) - 2), len(domain.pairs)]
        tensor = domain.on_pairs(domain.value(term)).arranged(*domain.pairs, *last, spared=spared)
        return own(tensor) if type(domain) is Edges else tensor

    tensors = [
        values,
        on_nodes(operands.src, domain.sources),
        on_nodes(operands.dst, domain.targets),
        on_nodes(operands.att, []),
        on_pairs(operands.edge, *tail),
        on_pairs(total(operands.bias) if operands.bias else None, heads),
        on_pairs(quotient(top, bottom) if top or bottom else None, heads),
    ]
    dtype = functools.reduce(torch.promote_types, [t.dtype for t in tensors if t is not None])
    inputs = Inputs(*[None if t is None else t.to(values.device, dtype) for t in tensors])  # type: ignore[arg-type]
    graph, rate = domain.graph, dropouts[0].node.detail if dropouts else 0.0  # type: ignore[union-attr]
    if graph is None and inputs.dst is None:  # it says how many targets there are
        inputs = inputs._replace(dst=on_nodes(Leaf(values.new_zeros((), dtype=dtype), ()), domain.targets))
    run, call, batch = prepare(operands.score, inputs, graph, rate, False, operands.slopes, operands.scale)
    for dropout in dropouts:
        _remember(dropout, domain, heads, values.shape[:-1], call.seed)
    return shaped(run(), call, batch)


def _others(form: Form, dropout: Term) -> list[Term]:
    """All other terms that might read the same draw."""
    terms = [*form.weights[0], *form.weights[1], *[term for _, term in form.scores or ()]]
    terms.remove(dropout)
    return [term for term in terms if term.kind != "noise" or term is dropout]


def _remember(dropout: Any, domain: AllPairs, heads: list[Label], shape: Any, seed: Any) -> None:
    """If the author's code reads the dropped weights, the kernel shows its mask on equal scores."""
    rate, axes, graph, pairs = dropout.node.detail, dropout.axes, domain.graph, domain.pairs
    rows, writer = size_of(domain.targets[-1]), domain.without_values()

    def write(noise: Tensor) -> None:
        values = noise.new_zeros((*shape, 1), dtype=torch.float32)
        inputs = Inputs(
            values, None, values.new_zeros((*shape[:-2], rows, shape[-1])), None, None, None, None
        )
        masks = []
        for own_rate in (rate, 0.0):
            run, call, batch = prepare(ADDITIVE, inputs, graph, own_rate, True, seed=seed)
            masks.append(from_groups(shaped(run(), call, batch)[1] != 0, *pairs, heads))
        factors = Leaf(masks[0].tensor.to(noise.dtype) / max(1 - rate, 1e-9), masks[0].order)
        writer.write(factors, from_groups(noise, *axes), masks[1])

    dropout.node.draws.append(write)
