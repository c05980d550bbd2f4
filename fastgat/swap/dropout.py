"""Prove where a layer drops, and at what rate, without knowing how it lays its tensors out.

Every dropout becomes a product with a mask. At masks of 1, the gradient of each element is a fingerprint:
it pairs the layer's elements with the recipe's, one to one. Both then run with the same real masks.
"""

import torch
from torch import Tensor

from fastgat.swap.plan import Rule
from fastgat.swap.recipe import Rates, Recipe
from fastgat.swap.spy import Refusal
from fastgat.swap.subject import Subject, agree

_ELSEWHERE = "drops something other than single input features or attention weights"


def prove_dropout(subject: Subject, recipe: Recipe, rule: Rule, training: bool) -> Rates:
    layer, uniform = subject.layer, rule.empty == "all"
    x, adj = subject.inputs(rule.kind, "empty" if uniform else "weighted", scale=1.0)
    square = rule.kind.square(adj)
    edges = square > 0 if rule.positive else square != 0
    masks: list[Tensor] = []

    def ones(_: int, tensor: Tensor) -> Tensor:
        masks.append(torch.ones(tensor.shape, requires_grad=True))
        return masks[-1]

    def ours(features: Tensor, attention: Tensor) -> Tensor:
        value = recipe.projection(layer, x * features)
        return recipe.mix(layer, recipe.weights(layer, value, edges, uniform) * attention, value)

    out, spy = subject.run(x, adj, training, ones)
    if not masks:
        return Rates()
    upstream = subject.normal(*out.shape)
    shapes = (x.shape, (*x.shape[:-1], x.shape[-2], recipe.projection.heads))
    places = [torch.ones(shape, requires_grad=True) for shape in shapes]
    prints = torch.cat([g.flatten() for g in torch.autograd.grad(ours(*places), places, upstream)])
    place_of = (torch.arange(len(prints)) >= x.numel()).long()
    floor = 1e-9 * prints.abs().max()
    keep = 2.0 * (subject.normal(len(prints)) > 0)

    rates: dict[int, float] = {}
    uses, factors = torch.zeros(len(prints)), []
    gradients = torch.autograd.grad(out, masks, upstream, allow_unused=True)
    for gradient, rate in zip(gradients, spy.rates, strict=True):
        if gradient is None:
            raise Refusal(_ELSEWHERE)
        live, partner = gradient.abs() > floor, _nearest(prints, gradient)
        if not live.any():
            continue  # a ReLU hides this head or sample: the run with real masks still checks it
        place = int(place_of[partner[live][0]])
        if not agree(gradient[live], prints[partner[live]]) or (place_of[partner[live]] != place).any():
            raise Refusal(_ELSEWHERE)
        if rates.setdefault(place, rate) != rate:
            raise Refusal("drops at several rates in one place")
        uses += torch.bincount(partner[live], minlength=len(prints))
    dropped = torch.isin(place_of, torch.tensor(list(rates), dtype=torch.int64)) & (prints.abs() > floor)
    if not rates or not torch.equal(uses, dropped.double()):
        raise Refusal(_ELSEWHERE)

    keep = torch.where(dropped, keep, 1.0)
    for gradient in gradients:
        live = gradient.abs() > floor
        factors.append(torch.where(live, keep[_nearest(prints, gradient)], 1.0 if live.any() else 0.0))
    out = subject.run(x, adj, training, lambda index, _: factors[index]).out
    if not agree(out, ours(keep[: x.numel()].view(shapes[0]), keep[x.numel() :].view(shapes[1]))):
        raise Refusal(_ELSEWHERE)
    return Rates(rates.get(0, 0.0), rates.get(1, 0.0))


def _nearest(table: Tensor, values: Tensor) -> Tensor:
    """For each value, the index of the closest entry of `table`."""
    ordered, order = table.sort()
    return order[torch.searchsorted((ordered[1:] + ordered[:-1]) / 2, values.contiguous())]
