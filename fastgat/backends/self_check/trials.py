"""The small problems of the self-check. Their graphs, numbers and expected results are made on the host.

No number comes from torch's global generators. Most are multiples of 1/8, so that their sums are exact in
every dtype: a rounding error that moved a score across LeakyReLU's bend would change a gradient outright.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.backends.interface import AggregateCall, AggregateInputs, Call, Inputs, Saving
from fastgat.backends.scores import SCORES
from fastgat.backends.selection import use_backend
from fastgat.graph import plan
from fastgat.graph.mask import Mask
from fastgat.graph.structure import Structure, sort_edges

# On the root mean square of a result's error, over that of the result.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
DROPOUT = 0.3
# Where a gradient cancels to almost nothing, its error is measured against a tensor with entries this large.
_LEAST_SCALE = 0.05
# Wider rows of `aggregate` only make its loops longer.
_MAX_WIDTH = 512
_SAMPLES = 2


class Mismatch(Exception):
    """A kernel's result is not the reference's."""


class Miniature(NamedTuple):
    """How an operator's calls are checked."""

    # What decides which kernels a call is compiled to. Every call asks, so it must be quick.
    variant: Callable[[Any], Hashable]
    # Small calls of that variant, on the host.
    calls: Callable[[Any, "Numbers"], Iterator[Any]]
    # Such a call as the reference takes it, once its inputs are in float64.
    exact: Callable[[Any], Any] = lambda call: call
    has_products: bool = False  # whether calls without a mask or edge_attr multiply matrices too
    least_scale: float = _LEAST_SCALE


class Numbers:
    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator)

    def eighths(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """From -1 to 1."""
        return (self.below(17, *shape) - 8).to(dtype) / 8

    def few_ones(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Rows with about four entries of 1 or -1, so that their products with `eighths` are exact too."""
        return ((2 * self.below(2, *shape) - 1) * (self.below(max(shape[-1], 1), *shape) < 4)).to(dtype)

    def seed(self) -> Tensor:
        return self.below(2**62)

    def edge_lists(self) -> Iterator[tuple[Tensor, int, int]]:
        """(edge_index, sources, targets), with parallel edges, loops and a last target without sources.

        The first two have a hub at each end, and mean degrees on either side of where GAT saves its sums.
        The third has no hub, and so no plan.
        """
        hub = 2 * plan.chunk_length() + 3
        for nodes, degree in ((11, hub), (hub // 2, hub), (11, 0)):
            edges = torch.stack([self.below(n, 2 * degree + 3 * nodes) for n in (nodes + 2, nodes - 1)])
            edges[1, :degree], edges[0, degree : 2 * degree] = 3, 5
            yield edges[:, torch.randperm(edges.shape[1], generator=self.generator)], nodes + 2, nodes

    def graphs(self, like: Structure | Mask) -> Iterator[Structure | Mask]:
        if isinstance(like, Structure):
            yield from (sort_edges(*edges, False) for edges in self.edge_lists())
            return
        # No multiple of a tile. The second has rows so long that the kernels without tiles cut them.
        yield from (
            self._mask(like, *sizes) for sizes in ((37, 35), (max(2 * plan.chunk_length(), 512) + 5, 5))
        )

    def _mask(self, like: Mask, num_src: int, num_dst: int) -> Mask:
        if like.is_all_pairs:
            return Mask.all_pairs(num_src, num_dst, torch.device("cpu"))
        is_edge = self.below(8, *[_SAMPLES] * len(like.batch_shape), num_dst, num_src) == 0
        is_edge[..., 3, :], is_edge[..., -1, :] = True, False
        words = F.pad(is_edge, (0, -num_src % 32)).unflatten(-1, (-1, 32))
        bits = (words * 2 ** torch.arange(32)).sum(-1).int()
        mask = Mask.of([bits, bits.new_empty(num_src, 0)])
        return mask if like.is_level is None else mask.filling_empty_rows()


def run(operation: Any, like: Any, saving: Saving, device: torch.device, backend: str) -> None:
    """The trial of a `differentiable.Operation`: forward and, if that saves anything, backward."""
    numbers = Numbers()
    for index, call in enumerate(operation.miniature.calls(like, numbers)):
        given, structure, options, seed = call[:4]
        moved = {id(t): t.to(device) for t in given if t is not None}  # a tensor given twice stays one
        inputs = given._make(moved.get(id(t)) for t in given)
        seed = seed if seed is None else seed.to(device)
        fused = type(call)(inputs, structure.to(device), options._replace(backend=backend), seed)
        results, saved = operation.forward(fused, saving)

        leaves = given._make(t if t is None else t.double().clone().requires_grad_() for t in given)
        with use_backend("reference"):
            expected = operation.reference(operation.miniature.exact(call._replace(inputs=leaves)))
        found = {f"result {k}": pair for k, pair in enumerate(zip(results, expected, strict=True))}
        if saving:
            # Returned weights need not be differentiated, and backward has other kernels if they are not.
            upstream = [
                None if result is None or (k and index % 2) else numbers.eighths(result.shape, result.dtype)
                for k, result in enumerate(results)
            ]
            needed = [t is not None for t in given]
            grads = operation.backward(
                fused, saved, [d if d is None else d.to(device) for d in upstream], needed
            )
            pairs = zip(grads, gradients(expected, upstream, leaves), strict=True)
            found |= {
                f"the gradient of {name}": pair for name, pair in zip(given._fields, pairs, strict=True)
            }
        dtypes = {t.dtype for t in (*given, results[0]) if t is not None}
        has_edge_features = getattr(given, "edge_attr", None) is not None
        if operation.miniature.has_products or has_edge_features or isinstance(structure, Mask):
            dtypes |= _product_dtypes(dtypes, device)
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in given._asdict().items() if t is not None)
        compare(
            found,
            max(TOLERANCE[dtype] for dtype in dtypes),
            f"{operation.name} in {results[0].dtype} of {shapes}",
            operation.miniature.least_scale,
        )


def _product_dtypes(dtypes: set[torch.dtype], device: torch.device) -> set[torch.dtype]:
    """TF32, which the user may allow for matrix products, has the precision of float16."""
    if device.type != "cuda" or torch.float32 not in dtypes:
        return set()
    matmul: Any = torch.backends.cuda.matmul
    is_allowed = matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32
    return {torch.float16} if is_allowed else set()


def gradients(results: Sequence[Any], upstream: Sequence[Any], leaves: Sequence[Any]) -> list[Tensor | None]:
    loss: Any = sum((result * d).sum() for result, d in zip(results, upstream, strict=False) if d is not None)
    grads = iter(torch.autograd.grad(loss, [t for t in leaves if t is not None], materialize_grads=True))
    return [None if t is None else next(grads) for t in leaves]


def compare(
    pairs: dict[str, tuple[Any, Any]], tolerance: float, problem: str, least_scale: float = _LEAST_SCALE
) -> None:
    """Raises unless each (found, expected) agrees. NaN agrees with nothing."""
    for name, (found, expected) in pairs.items():
        if expected is None or not expected.numel():
            continue
        expected = expected.detach()
        difference = found.cpu().double().view(expected.shape) - expected
        error = float(difference.norm() / expected.norm().clamp(min=least_scale * expected.numel() ** 0.5))
        if not error <= tolerance:
            raise Mismatch(f"{name} has a relative error of {error:.2g}, above {tolerance:g}, for {problem}")


def graph_variant(structure: Structure | Mask) -> Hashable:
    return isinstance(structure, Mask) and (
        structure.is_all_pairs,
        structure.bits.dim(),
        structure.is_level is None,
    )


def channel_scale(channels: int) -> float:
    """A power of two that keeps a sum over channels near 1, or one edge would take all of a hub's weight."""
    return 2.0 ** -round(math.log2(max(channels, 1)) / 2)


def _edge_ids(structure: Structure | Mask) -> int:
    return structure.num_dst * structure.num_src if isinstance(structure, Mask) else structure.num_edges


def _attention_variant(call: Call) -> Hashable:
    inputs, structure, options = call[:3]
    value = inputs.value
    return (
        *[t if t is None else (t.dtype, t.shape[-1]) for t in inputs],
        *(value.shape[-2], value.dim(), value is inputs.src, graph_variant(structure)),
        *(options.score, options.dropout > 0, options.return_attention),
    )


def _attention_calls(like: Call, numbers: Numbers) -> Iterator[Call]:
    given, has_channels = like.inputs, SCORES[like.options.score].has_channels
    tail, channels = 1 + has_channels, given.src.shape[-1] if has_channels else 1  # type: ignore[union-attr]
    scale = channel_scale(channels)
    rate = DROPOUT if like.options.dropout else 0.0
    options = like.options._replace(slope_above=1.0, slope_below=0.2, dropout=rate, scale=scale)

    def small(tensor: Any, rows: int = 0, axes: int = 0, draw: Any = numbers.eighths) -> Any:
        """With `rows` in front of its last `axes`, if any. Samples that shared it still do."""
        if tensor is None or not rows:
            return tensor if tensor is None else draw(tensor.shape, tensor.dtype)
        batch = [_SAMPLES if n == len(given.value) else 1 for n in tensor.shape[: -axes - 1]]
        return draw((*batch, rows, *tensor.shape[-axes:]), tensor.dtype)

    for graph in numbers.graphs(like.structure):
        edges = _edge_ids(graph)
        parts = [small(given.src, graph.num_src, tail), small(given.dst, graph.num_dst, tail)]
        parts.append(small(given.edge_term, edges, tail))
        for part in [part for part in parts if part is not None][:1]:
            part += 1 / 16  # so that no score lies on the bend
        src, dst, term = parts
        inputs = Inputs(
            src if given.value is given.src else small(given.value, graph.num_src, 2),
            *(src, dst, None if given.att is None else small(given.att) * scale, term),
            *(small(given.edge_bias, edges, 1), small(given.edge_weight, edges, 1)),
            *(
                small(given.edge_attr, edges, 1, numbers.few_ones),
                small(given.edge_key),
                small(given.edge_value),
            ),
        )
        yield Call(inputs, graph, options, numbers.seed() if rate else None)


def _aggregate_variant(call: AggregateCall) -> Hashable:
    (value, weight), structure, options = call[:3]
    shape = value.dim(), min(value.shape[-1], _MAX_WIDTH), graph_variant(structure)
    return *shape, value.dtype, weight if weight is None else (weight.dtype, weight.dim()), options.reduce


def _aggregate_calls(like: AggregateCall, numbers: Numbers) -> Iterator[AggregateCall]:
    value, weight = like.inputs
    for graph in numbers.graphs(like.structure):
        shape = *[_SAMPLES] * (value.dim() - 2), graph.num_src, min(value.shape[-1], _MAX_WIDTH)
        inputs = AggregateInputs(numbers.eighths(shape, value.dtype), None)
        if weight is not None:
            weights = numbers.eighths((*[_SAMPLES] * (weight.dim() - 1), _edge_ids(graph)), weight.dtype)
            inputs = inputs._replace(edge_weight=weights)
        yield AggregateCall(inputs, graph, like.options)


ATTENTION = Miniature(_attention_variant, _attention_calls)
AGGREGATE = Miniature(_aggregate_variant, _aggregate_calls)
