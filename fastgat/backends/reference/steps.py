"""The general engine's steps in torch's own operations: their definition. It holds a row for each edge."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.backends.reference import keep_factors
from fastgat.graph.structure import Structure
from fastgat.program.steps import DST, EDGE, SHARED, SRC, Program, Step, walk

_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "stop": Tensor.detach,
    "where": lambda c, a, b: torch.where(c != 0, a, b),
    "gate": lambda a, b: torch.where(a <= 0, 0, b),
    "leaky": lambda a, b, c: torch.where(a > 0, b, b * c),
    "sigmoid_slope": lambda a, b: b * ((1 - a) * a),
    "tanh_slope": lambda a, b: b * (1 - a * a),
}


def ends_of(graph: Any) -> tuple[Tensor, Tensor]:
    """Each edge's source and target, for a `Structure` or a `Mask`."""
    if isinstance(graph, Structure) or graph.bits.shape[-1]:
        src, dst = graph.edge_index().long()
        return src, dst
    sources, targets = (torch.arange(n, device=graph.bits.device) for n in (graph.num_src, graph.num_dst))
    return sources.repeat(graph.num_dst), targets[:, None].expand(-1, graph.num_src).flatten()


def seed_for(seed: Tensor, sample: int) -> Tensor:
    """The seed whose first sample is dropped as that sample of this one is."""
    return (seed >> 32 << 32) + ((seed + sample) & 0xFFFFFFFF)


def maxima(rows: Tensor, index: Tensor, count: int, start: float = -torch.inf) -> Tensor:
    """The maximum over the rows of each index. Equal rows share the gradient."""
    spread = index.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
    return rows.new_full((count, *rows.shape[1:]), start).scatter_reduce(0, spread, rows, "amax")


def run(program: Program, inputs: Sequence[Tensor], graph: Any, seed: Tensor | None) -> list[Tensor]:
    src, dst = ends_of(graph)
    counts = {SHARED: 1, DST: graph.num_dst, SRC: graph.num_src, EDGE: src.shape[0]}
    index = {SHARED: torch.zeros_like(src), DST: dst, SRC: src}
    has_edges = {k: src.new_zeros(counts[k]).index_fill(0, own, 1)[:, None] > 0 for k, own in index.items()}
    like, values = torch.empty(0, dtype=program.dtype, device=src.device), dict[Step, Tensor]()

    def read(step: Step, fill: float) -> Tensor:
        """Nodes without edges get `fill`, so nothing that is computed of them has an effect."""
        return values[step] if step.place == EDGE else values[step].where(has_edges[step.place], fill)

    def compute(step: Step, *args: Tensor) -> Tensor:
        op, params, count = step.op, step.params, counts[step.place]
        if op == "given":
            return inputs[params[0]].reshape(count, step.width).to(program.dtype)
        if op == "constant":
            return like.new_tensor(params[0]).expand(count, step.width)
        if op == "iota":
            return torch.arange(step.width, device=like.device).expand(count, -1)
        if op == "noise":
            assert seed is not None
            edges = torch.arange(count, device=like.device)
            return keep_factors(seed_for(seed, params[0]), (), edges, step.width, params[1], program.dtype)
        if op == "gather":
            return (
                args[0].expand(count, -1)
                if step.args[0].place == SHARED
                else args[0][index[step.args[0].place]]
            )
        if op == "sum" and step.place == SHARED:
            return read(step.args[0], 0).sum(0, keepdim=True)
        if op == "sum":
            return like.new_zeros(count, step.width).index_add(0, index[step.place], args[0])
        if op == "max":
            return maxima(args[0], index[step.place], count)
        if op == "peak":
            return maxima(args[0].detach(), index[step.place], count, torch.finfo(program.dtype).min)
        if op == "spread":
            return args[0].reshape(count, params[0], 1, params[2]).expand(count, *params).flatten(1)
        if op in ("fold", "fold_max"):
            return (torch.sum if op == "fold" else torch.amax)(args[0].unflatten(1, params), 2).flatten(1)
        if op == "take":
            return F.pad(args[0], (0, 1))[:, list(params)]
        if op == "product":
            factors = args[0].unflatten(1, params[:3]), args[1].reshape(params[1:])
            return torch.einsum("ermk,mkn->ermn", *factors).flatten(1)
        if op == "outer":
            left, right = (read(arg, 0).unflatten(1, (*params[:2], -1)) for arg in step.args)
            return torch.einsum("ermk,ermn->mkn", left, right).reshape(1, -1)
        if op == "lookup":
            ids = read(step.args[0], 0).long()
            return args[1].reshape(params[1:])[ids].flatten(1)
        return (_POINTWISE.get(op) or getattr(torch, op))(*args)

    for step in walk(output.step for output in program.outputs):
        values[step] = compute(step, *[read(arg, 1) for arg in step.args]).to(program.dtype)
    results = []
    for step, shape, position, dtype in program.outputs:
        if position is not None:
            results.append(read(step, 0).reshape(inputs[position].shape).to(inputs[position].dtype))
        else:
            rows = () if step.place == SHARED else (counts[step.place],)
            results.append(read(step, 0).reshape((*rows, *shape)).to(dtype or program.dtype))
    return results
