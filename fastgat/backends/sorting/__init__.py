"""Exact all-pairs GAT in O(N log N + N·D), on any device.

Take one head, with s_i a target's score, t_j a source's and v_j its value. A pair lies below the bend if
t_j <= -s_i, and else above. Its score is k (s_i + t_j) for that side's slope k, so its weight is a product:

    exp(k (s_i + t_j) - m_i) = u_jk c_ik     u_jk = exp(k (t_j - t*_k))     c_ik = exp(k (s_i + t*_k) - m_i)

Here t*_k is the source score with the largest k t, and m_i the larger of the two k (s_i + t*_k). If the slope
below is at most that above, the activation is the maximum of its two lines, and m_i is the row's largest
score. Then no factor exceeds 1 and the row's sum is at least 1, so what underflows is negligible.

With the sources sorted by t, a target's lower side is a prefix and its upper side the remaining suffix. So
one running sum from each end serves all targets. With sums over the j on side k of i:

    V_ik = c_ik Σ u_jk v_j     Z_ik = c_ik Σ u_jk     Z_i = Σ_k Z_ik     out_i = Σ_k V_ik / Z_i

In backward, with g_i the gradient of out_i, a side holds the share p_ik = Z_ik / Z_i of the softmax, and the
part q_ik = g_i · V_ik / Z_i of delta_i = g_i · out_i. The gradient of a pair's score is its weight times
g_i · v_j - delta_i, and the sum of that over a row gives

    ds_i = (slope_above - slope_below) (q_i,above p_i,below - q_i,below p_i,above)

Seen from a source, the targets split at s_i = -t_j in the same way. With sums over the i on side k of j:

    G_jk = u_jk Σ (c_ik / Z_i) g_i     R_jk = u_jk Σ (c_ik / Z_i) delta_i
    dv_j = Σ_k G_jk                    dt_j = Σ_k k (v_j · G_jk - R_jk)

An axis of size 2 holds the sides: below, then above. Each head of each sample is a group. The factors are
computed in float64, and scratch memory is a few times the values of the groups that are taken together.

Related work: Theorem 1 of "How Attentive are Graph Attention Networks?" (arXiv 2105.14491), by which GAT
ranks the sources alike for every target, and sliced ReLU attention (arXiv 2512.11411).
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat.backends.interface import Call, Inputs, Kernels, Options, sum_dtype
from fastgat.backends.sorting.scan import Scratch, SplitSums


class Crossover(NamedTuple):
    """Sorting's cost, in the pairs that the other kernels do meanwhile. benchmarks/sorting.py finds it."""

    nodes: int  # for each node and head, and so the N from which sorting wins on a large batch
    pairs: int  # for each call


CROSSOVER = Crossover(nodes=1100, pairs=2**21)
# Against tiles on a GPU, where sorting's few hundred launches weigh more.
GPU_CROSSOVER = Crossover(nodes=2048, pairs=1 << 29)

# Groups are taken together up to this many features. More need fewer calls; fewer need less memory and cache.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 20, 1 << 26

_forced: bool | None = None


@contextlib.contextmanager
def forced(choice: bool) -> Iterator[None]:
    """In all threads, sort wherever it applies, or nowhere. It must enclose both forward and backward."""
    global _forced
    previous, _forced = _forced, choice
    try:
        yield
    finally:
        _forced = previous


def _applies(call: Call) -> bool:
    """Whether GAT's weights are all products of factors of at most 1. The router has ruled out edge terms."""
    value, mask, options = call.inputs.value, call.structure, call.options
    if options.dropout or options.return_attention:
        return False
    pairs = mask.batch_shape.numel() * mask.num_dst * mask.num_src
    # Counting a mask's edges would make a GPU wait.
    is_full = mask.is_all_pairs or (value.is_cpu and mask.num_edges == pairs)
    return is_full and pairs > 0 and options.slope_below <= options.slope_above


def is_faster(call: Call, has_tiles: bool) -> bool:
    if _forced is not None:
        return _forced
    value, mask = call.inputs.value, call.structure
    crossover = GPU_CROSSOVER if has_tiles and not value.is_cpu else CROSSOVER
    groups = math.prod(value.shape[:-3]) * value.shape[-2]
    saved = mask.num_dst * mask.num_src - crossover.nodes * (mask.num_dst + mask.num_src) // 2
    return groups * saved > crossover.pairs


def _forward(call: Call, out: Tensor) -> None:
    stats = (None, None) if call.stats is None else call.stats.unbind(-2)
    scratch = Scratch(out.device, sum_dtype(out.dtype))
    for value, src, dst, own_out, largest, inverse in _in_groups(*call.inputs[:3], out, *stats):
        sides = _Sides(src, dst, call.options)
        values = _rows(value, 1, scratch, "values")
        sums = SplitSums(values, sides.u, sides.src_order, scratch).both(sides.dst_cuts, sides.c)
        total = sums[..., -1:]
        _store(own_out, sums[..., :-1].div_(total.masked_fill(total == 0, 1)))
        if largest is not None:
            _store(largest, sides.largest)
            _store(inverse, _inverse(total))


def _weights(call: Call, attention: Tensor) -> None:
    raise NotImplementedError("sorting never forms the weights of single pairs")


def _backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    options = call.options
    # Where one source takes all the weight, its score's gradient is a difference of equal sums. Measured
    # from that source's value, both are 0. A negative slope has two such sources, and needs float64.
    scratch = Scratch(d_out.device, sum_dtype(d_out.dtype) if options.slope_below >= 0 else torch.float64)
    for value, src, dst, upstream, d_value, d_src, d_dst in _in_groups(*call.inputs[:3], d_out, *grads[:3]):
        sides = _Sides(src, dst, options)
        values, upstreams = _rows(value, 1, scratch, "values"), _rows(upstream, 0, scratch, "upstreams")
        features = values[:, :-1, :-1]
        top = features.take_along_dim(sides.src_order[:, -1:, None], 1)
        features.sub_(top.where(sides.top_dominates()[:, None, None], _shared_part(features, top)))

        # For each target and side: the softmax's mass p, and that side's part q of delta = <d_out, out>.
        parts = SplitSums(values, sides.u, sides.src_order, scratch).each(sides.dst_cuts, sides.c)
        inverse = _inverse(parts[..., 0, -1].double() + parts[..., 1, -1])
        p = parts[..., -1] * inverse.unsqueeze(-1)
        q = parts.mul_(upstreams[:, :-1, None]).sum(-1) * inverse.unsqueeze(-1)
        bend = options.slope_above - options.slope_below
        _store(d_dst, bend * (q[..., 1] * p[..., 0] - q[..., 0] * p[..., 1]))

        # The same sums with the roles swapped, over the rows (d_out, -delta).
        upstreams[:, :-1, -1] = -(q[..., 0] + q[..., 1])
        sums = SplitSums(upstreams, sides.c * inverse.unsqueeze(1), sides.dst_order, scratch)
        _store(d_value, sums.both(sides.src_cuts, sides.u)[..., :-1])
        sloped = sums.both(sides.src_cuts, _times_slopes(sides.u, options))
        _store(d_src, sloped.mul_(values[:, :-1]).sum(-1))


KERNELS = Kernels(_forward, _weights, _backward, applies=_applies)


class _Sides:
    """The factors of exp(e_ij - largest_i) = u_j c_i, and for each node the others that lie below it.

    Those are the first `cuts[node]` in the others' order.
    """

    def __init__(self, src: Tensor, dst: Tensor, options: Options) -> None:
        t, s = src.flatten(0, 1), dst.flatten(0, 1)
        self._sort(t, s)
        t, s = t.double().unsqueeze(1), s.double().unsqueeze(1)
        slopes = (options.slope_below, options.slope_above)
        best = torch.cat([t.amax(-1, True) if slope >= 0 else t.amin(-1, True) for slope in slopes], 1)
        self.u = _times_slopes(t - _finite(best), options).exp_()
        tops = _times_slopes(s + best, options)
        self.largest = _finite(tops.amax(1, keepdim=True))
        self.c = tops.sub_(self.largest).exp_()

    def top_dominates(self) -> Tensor:
        """[G]: whether the highest source outweighs all others together.

        That source's u is 1, so it does if all u add up to less than 2. They are added as integers in units
        of 2^-24, whose sum is the same in any order.
        """
        return (self.u[:, 1] * 2**24).long().sum(-1) < 2**25

    def _sort(self, t: Tensor, s: Tensor) -> None:
        """One stable sort of t and -s together. A tie puts the source first, so s + t = 0 is below."""
        num_src, num_dst = t.shape[-1], s.shape[-1]
        merged = _stable_order(torch.cat([t, -s], -1))
        is_src = merged < num_src
        sources = is_src.cumsum(-1)
        later_targets = sources + torch.arange(num_dst - 1, -num_src - 1, -1, device=t.device)
        cuts = torch.empty_like(merged).scatter_(-1, merged, later_targets.where(is_src, sources))
        places = (sources - 1).where(is_src, later_targets + num_src)
        order = torch.empty_like(merged).scatter_(-1, places, merged)
        self.src_cuts, self.dst_cuts = cuts[:, :num_src], cuts[:, num_src:]
        self.src_order, self.dst_order = order[:, :num_src], order[:, num_src:] - num_src


def _shared_part(features: Tensor, top: Tensor) -> Tensor:
    """As much of `top` [G, 1, D] as can be subtracted from all `features` without making any of them larger.

    A large mean that the values share changes no gradient of a score, but would cancel in their sums.
    """
    low, high = features.amin(1, keepdim=True), features.amax(1, keepdim=True)
    return top.clamp(2 * high.clamp(max=0), 2 * low.clamp(min=0))


def _stable_order(keys: Tensor) -> Tensor:
    """The argsort of each row, in which -0 equals 0."""
    if keys.dtype == torch.float64:
        return (keys + 0.0).sort(stable=True).indices
    # As one array of integers they get torch's radix sort, which on a CPU is several times faster.
    bits = keys.view(torch.int32)
    group = torch.arange(keys.shape[0], device=keys.device).unsqueeze(1)
    numbers = bits.where(bits >= 0, -(bits & 0x7FFFFFFF)) + (group << 32)
    return numbers.flatten().sort(stable=True).indices.view(keys.shape).sub_(group * keys.shape[1])


def _times_slopes(z: Tensor, options: Options) -> Tensor:
    return torch.stack([z[:, 0] * options.slope_below, z[:, 1] * options.slope_above], 1)


def _finite(largest: Tensor) -> Tensor:
    return largest.masked_fill(largest == -torch.inf, 0)


def _inverse(total: Tensor) -> Tensor:
    return total.reciprocal().masked_fill_(total == 0, 0)


def _rows(features: Tensor, last: float, scratch: Scratch, name: str) -> Tensor:
    """[B, H, n, D] as [G, n + 1, D + 1], with a column of `last` and a row of zeros."""
    samples, heads, count, width = features.shape
    rows = scratch.take(name, samples, heads, count + 1, width + 1)
    rows[..., :-1, :-1] = features
    rows[..., -1].fill_(last)
    rows[..., -1, :].zero_()
    return rows.flatten(0, 1)


def _store(target: Tensor, result: Tensor) -> None:
    target.copy_(result.reshape(target.shape))


def _in_groups(value: Tensor, *others: Tensor | None) -> Iterator[list[Any]]:
    """Views [B, H, nodes, ...] of the tensors, a few samples or a few heads at a time."""
    has_batch = value.dim() == 4
    views: list[Any] = [
        t if t is None else (t if has_batch else t[None]).detach().transpose(1, 2) for t in (value, *others)
    ]
    samples, heads, _, width = views[0].shape
    nodes = max(t.shape[2] for t in views if t is not None)
    groups = max((_CPU_ELEMENTS if value.is_cpu else _GPU_ELEMENTS) // (nodes * (width + 1)), 1)
    samples_at_once = max(groups // heads, 1)
    for sample in range(0, samples, samples_at_once):
        for head in range(0, heads, groups):
            yield [
                t if t is None else t[sample : sample + samples_at_once, head : head + groups] for t in views
            ]
