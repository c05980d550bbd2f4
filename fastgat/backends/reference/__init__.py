"""Attention in torch's own operations: the definition that every kernel is tested against.

It holds E×H×D tensors, or N×N×H for a dense graph (times C for a score with channels). It runs on any device,
and can be differentiated any number of times.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.backends.interface import Call, Inputs, dropout_rule, sum_dtype
from fastgat.backends.scores import SCORES
from fastgat.graph.mask import Mask
from fastgat.graph.onnx import is_exporting_onnx


def attention(call: Call) -> tuple[Tensor, Tensor | None]:
    """The output [B, N_dst, H, D] and, if asked for, the weights [B, edge ids, H]. B may be absent."""
    given, structure = call.inputs, call.structure
    dtype = given.value.dtype
    wide: list[Any] = [t if t is None else t.to(sum_dtype(dtype)) for t in given]
    value, src, dst, *others = wide
    *batch, num_src, heads, _ = value.shape
    src = value.new_zeros((*batch, num_src, heads)) if src is None else src
    dst = value.new_zeros((*batch, structure.num_dst, heads)) if dst is None else dst
    call = Call(Inputs(value, src, dst, *others), structure, call.options, call.seed)
    is_over_pairs = isinstance(structure, Mask) and not structure.is_known_sparse
    out, a = (_over_pairs if is_over_pairs else _over_edges)(call)
    return out.to(dtype), a.to(dtype) if call.options.return_attention else None


def _over_edges(call: Call) -> tuple[Tensor, Tensor]:
    (value, src, dst, att, term, bias, weight, attr, edge_key, edge_value), graph, options, seed, *_ = call
    assert src is not None and dst is not None
    batch, heads, score = value.shape[:-3], value.shape[-2], SCORES[options.score]
    j, i = graph.edge_index().long()
    edge = i * graph.num_src + j if options.is_dense else torch.arange(j.shape[0], device=j.device)

    axis = -2 - score.has_channels
    term = None if term is None else term.index_select(axis, edge)
    attr = None if attr is None else attr.index_select(-2, edge)
    src = _with_features(src.index_select(axis, j), edge_key, attr)
    e = score.formula(src, dst.index_select(axis, i), term, att, options)
    if bias is not None:
        e = e + bias.index_select(-2, edge)

    a, total = softmax_parts(e, i, graph.num_dst)
    if seed is not None:
        a = a * keep_factors(seed, batch, edge, heads, options.dropout, a.dtype)
    if weight is not None:
        a = a * weight.index_select(-2, edge)

    messages = a.unsqueeze(-1) * _with_features(value.index_select(-3, j), edge_value, attr)
    out = sum_by_target(messages, i, graph.num_dst, -3)
    out, a = out / total.unsqueeze(-1), a / total.index_select(-2, i)
    if options.is_dense and options.return_attention:
        a = a.new_zeros((*batch, graph.num_dst * graph.num_src, heads)).index_add(-2, edge, a)
    return out, a


def _over_pairs(call: Call) -> tuple[Tensor, Tensor]:
    (value, src, dst, att, term, bias, weight, attr, edge_key, edge_value), mask, options, seed, *_ = call
    assert src is not None and dst is not None
    batch, heads, pairs = value.shape[:-3], value.shape[-2], (mask.num_dst, mask.num_src)
    is_edge, score = mask.to_dense().unsqueeze(-1), SCORES[options.score]

    def on_edges(tensor: Tensor, axis: int = -2) -> Tensor:
        """The term by pair, with 0 off the edges, where the caller's may hold anything."""
        return tensor.unflatten(axis, pairs).where(is_edge if axis == -2 else is_edge.unsqueeze(-1), 0)

    axis = -2 - score.has_channels
    term = None if term is None else on_edges(term, axis)
    attr = None if attr is None else on_edges(attr)
    e = score.formula(
        _with_features(src.unsqueeze(axis - 1), edge_key, attr), dst.unsqueeze(axis), term, att, options
    )
    if mask.is_level is not None:
        e = e.masked_fill(mask.is_level[..., None, None], 0)
    e = (e if bias is None else e + on_edges(bias)).where(is_edge, -torch.inf)

    largest = F.pad(e.detach(), (0, 0, 0, 1), value=-torch.inf).amax(-2, keepdim=True)
    a = (e - largest.masked_fill(largest == -torch.inf, 0)).exp()
    total = a.sum(-2, keepdim=True)
    a = a / total.masked_fill(total == 0, 1)
    if seed is not None:
        edge = torch.arange(pairs[0] * pairs[1], device=a.device)
        a = a * keep_factors(seed, batch, edge, heads, options.dropout, a.dtype).unflatten(-2, pairs)
    if weight is not None:
        a = a * on_edges(weight)
    with _full_precision(a.device.type):
        if edge_value is None:
            out = torch.einsum("...ijh,...jhd->...ihd", a, value)
        else:
            out = (a.unsqueeze(-1) * _with_features(value.unsqueeze(-4), edge_value, attr)).sum(-3)
    return out.contiguous(), a.flatten(-3, -2)


def _with_features(x: Tensor, weight: Tensor | None, attr: Tensor | None) -> Tensor:
    """x [..., H, C] + weight [H, C, F] @ attr [..., F]."""
    if weight is None or attr is None:
        return x
    with _full_precision(x.device.type):
        return x + torch.einsum("hcf,...f->...hc", weight, attr)


def _full_precision(device_type: str) -> contextlib.AbstractContextManager[object]:
    """Autocast would round the factors of a product to half precision."""
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


def sum_by_target(rows: Tensor, i: Tensor, num_dst: int, axis: int = -2) -> Tensor:
    """The sum of each target's rows. `axis`, which counts from the end, has a row for each entry of `i`."""
    zeros = rows.new_zeros((*rows.shape[:axis], num_dst, *rows.shape[axis + 1 :]))
    if is_exporting_onnx():  # its `index_add` takes no repeated index
        return zeros.scatter_add(axis, i.reshape(-1, *[1] * (-1 - axis)).expand_as(rows), rows)
    return zeros.index_add(axis, i, rows)


def softmax_parts(e: Tensor, i: Tensor, num_dst: int) -> tuple[Tensor, Tensor]:
    """Each edge's numerator and each target's denominator in the softmax of e [..., E, H] by target i.

    A row that is empty or all -inf gives zeros over 1.
    """
    lowest = e.new_full((*e.shape[:-2], num_dst, e.shape[-1]), -torch.inf)
    largest = lowest.scatter_reduce(-2, i[:, None].expand_as(e), e.detach(), "amax")
    p = (e - largest.masked_fill(largest == -torch.inf, 0).index_select(-2, i)).exp()
    total = sum_by_target(p, i, num_dst)
    return p, total.masked_fill(total == 0, 1)


def keep_factors(
    seed: Tensor, batch: tuple[int, ...], edge: Tensor, heads: int, rate: float, dtype: torch.dtype
) -> Tensor:
    """Dropout's factors [B, E, H]: the hash of csrc/common/dropout.h, in int64 arithmetic."""
    low, golden = 0xFFFFFFFF, 0x61C88647

    def mix(x: Tensor) -> Tensor:
        x = x & low
        x = ((x ^ (x >> 16)) * 0x21F0AAAD) & low
        return ((x ^ (x >> 15)) * 0x735A2D97) & low

    sample = torch.arange(batch[0], device=edge.device)[:, None, None] if batch else 0
    head = torch.arange(heads, device=edge.device)
    salt = mix(mix(seed + sample) ^ ((seed >> 32) + head * golden))
    word = (edge & low) * golden + (edge >> 32)
    threshold, scale = dropout_rule(rate)
    return (mix(word[:, None] ^ salt) >= threshold).to(dtype) * scale
