"""Attention as registered operators, for torch.compile, torch.export, tracers and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat.backends import fused, reference, selection
from fastgat.backends.interface import Inputs, Options, sum_dtype
from fastgat.graph import Graph
from fastgat.graph.graph import structure_of
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure
from fastgat.ops.autograd import needs_reference, reference_gradients
from fastgat.ops.registry import register

_PROBLEM = (
    "Tensor value, Tensor? src, Tensor? dst, Tensor? att, Tensor? edge_term, Tensor? edge_bias, "
    "Tensor? edge_weight, Tensor? seed, Tensor[] graph, str backend, "
    "float slope_above, float slope_below, float dropout, bool is_dense, bool return_attention"
)


def attention(
    backend: str, inputs: Inputs, graph: Graph, options: Options, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows = graph._structure.tensors()
    out, weights, _ = torch.ops.fastgat.attention(*inputs, seed, rows, backend, *options)
    return out, weights


def _unpack(problem: tuple[Any, ...]) -> tuple[Inputs, Structure | Mask, Options, Tensor | None]:
    return Inputs(*problem[:7]), structure_of(problem[8]), Options(*problem[10:]), problem[7]


def _kernels(problem: tuple[Any, ...]) -> Any:
    return recorded_kernels(problem[9], problem[0].device)


def recorded_kernels(name: str, device: torch.device) -> Any:
    """The backend chosen when the call was traced or, for a program that has since moved, the best here."""
    usable = selection.available_backends(device)[:-1]
    if not usable:
        raise RuntimeError(f"this program calls fastgat's fused kernels, and none runs on {device} here")
    return selection.kernels(name if name in usable else usable[0])


def _graph(structure: Structure | Mask, options: Options) -> Graph:
    return Graph(structure, structure.tensors()[0], False, options.is_dense)


def _checked(problem: tuple[Any, ...]) -> tuple[Inputs, Structure | Mask, Options, Tensor | None]:
    """A recorded program skips the operators' checks, and may be run on what it was not recorded for."""
    inputs, structure, options, seed = _unpack(problem)
    value, src, dst, att, term, bias, weight = inputs
    graph = _graph(structure, options)
    *batch, _, heads, _ = value.shape
    width = () if att is None else att.shape[1:]
    edges = fused.num_edge_ids(structure, options)
    fits = (
        value.shape[-3] == graph.num_src
        and (not isinstance(structure, Mask) or structure.fits(batch))
        and (att is None or att.shape[0] == heads)
        and (src is None or src.shape == (*batch, graph.num_src, heads, *width))
        and (dst is None or dst.shape == (*batch, graph.num_dst, heads, *width))
        and (
            term is None or (term.shape[-2 - len(width)] == edges and (not width or term.shape[-1:] == width))
        )
        and all(t is None or t.shape[-2] == edges for t in (bias, weight))
        and (att is None or all(t is None or t.dtype == value.dtype for t in (src, dst, term)))
        and all(t is None or t.device == value.device for t in (*inputs, seed, *problem[8]))
    )
    if not fits:
        given = [
            f"{name} is {describe(t)} on {t.device}" for name, t in inputs._asdict().items() if t is not None
        ]
        raise ValueError(f"this program was recorded for other inputs: {', '.join(given)}, for {graph}")
    return inputs, structure_of([t.contiguous() for t in problem[8]]), options, seed


def _forward(*problem: Any) -> tuple[Tensor, Tensor, Any]:
    out, weights, stats, _ = fused.forward(_kernels(problem), *_checked(problem), True)
    return out, out.new_empty(0) if weights is None else weights, stats


def _fake_forward(*problem: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, structure, options, _ = _unpack(problem)
    value, num_dst = inputs.value, structure.num_dst
    *batch, _, heads, width = value.shape
    weights = (*batch, fused.num_edge_ids(structure, options), heads) if options.return_attention else (0,)
    stats = value.new_empty((*batch, num_dst, 2, heads), dtype=sum_dtype(value.dtype))
    return value.new_empty((*batch, num_dst, heads, width)), value.new_empty(weights), stats


def _plain_forward(*problem: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, structure, options, seed = _checked(problem)
    out, weights = reference.attention(inputs, _graph(structure, options), options, seed)
    # Only the fused backward reads the statistics, and it never follows this function.
    stats = out.new_full((*out.shape[:-2], 2, out.shape[-2]), torch.nan, dtype=sum_dtype(out.dtype))
    return out, weights if options.return_attention else out.new_empty(0), stats


def _backward(stats: Tensor, d_out: Tensor, d_attention: Any, needed: list[bool], *problem: Any) -> Any:
    grads = fused.backward(_kernels(problem), *_checked(problem), stats, d_out, d_attention, needed)
    return [grad.contiguous() for grad in grads if grad is not None]


def _fake_backward(stats: Tensor, d_out: Tensor, d_attention: Any, needed: list[bool], *problem: Any) -> Any:
    return [t.new_empty(t.shape) for t, need in zip(problem[:7], needed, strict=True) if need]


def _plain_backward(stats: Tensor, d_out: Tensor, d_attention: Any, needed: list[bool], *problem: Any) -> Any:
    upstream = (d_out,) if d_attention is None else (d_out, d_attention)

    def results(wanted: dict[int, Tensor]) -> tuple[Tensor, ...]:
        return _plain_forward(*(wanted.get(i, given) for i, given in enumerate(problem)))[: len(upstream)]

    pull_back = torch.func.vjp(results, {i: problem[i] for i, need in enumerate(needed) if need})[1]
    return list(pull_back(upstream)[0].values())


def _save(ctx: Any, problem: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(results[2], *problem[:8], *problem[8])
    ctx.mark_non_differentiable(results[2])
    ctx.constants = problem[9:]


def _gradients(ctx: Any, d_out: Tensor, d_attention: Tensor | None, _: Tensor) -> tuple[Any, ...]:
    stats, *saved = ctx.saved_tensors
    problem = (*saved[:8], saved[8:], *ctx.constants)
    inputs, structure, options, seed = _unpack(problem)
    needed = list(ctx.needs_input_grad[:7])
    d_attention = d_attention if options.return_attention else None
    if needs_reference(d_out, d_attention):
        graph = _graph(structure, options)
        grads = reference_gradients(inputs, graph, options, seed, d_out, d_attention, needed)
    else:
        found = iter(torch.ops.fastgat.attention_backward(stats, d_out, d_attention, needed, *problem))
        grads = [next(found) if need else None for need in needed]
    return *grads, *[None] * (len(problem) - len(grads))


register(
    "attention",
    f"({_PROBLEM}) -> (Tensor, Tensor, Tensor)",
    kernel=_forward,
    fake=_fake_forward,
    plain=_plain_forward,
    save=_save,
    gradients=_gradients,
)
register(
    "attention_backward",
    f"(Tensor stats, Tensor d_out, Tensor? d_attention, bool[] needed, {_PROBLEM}) -> Tensor[]",
    kernel=_backward,
    fake=_fake_backward,
    plain=_plain_backward,
)
