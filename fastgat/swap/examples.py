"""See how a model calls its layers, on meta tensors: at full size, but with no memory and no arithmetic."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastgat._runtime import describe
from fastgat._torch import pytree
from fastgat.swap.plan import Plan
from fastgat.swap.reach import PLAIN
from fastgat.swap.sandbox import Snapshot, clone, isolated
from fastgat.swap.spy import Shapes, to_meta


def uncovered(model: nn.Module, inputs: tuple[Any, ...], plans: dict[int, Plan]) -> dict[int, str]:
    """By id, the layers whose plan covers none of the calls that they got, each with the reason.

    The run ends where the model needs a tensor's values. Nothing is said of the layers beyond.
    """
    if not plans or not all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in pytree.tree_leaves(inputs)):
        return {}  # other objects cannot be made small
    reasons: dict[int, str] = {}
    covered = set()

    def forward(key: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        plan = plans[key]
        x, adj = plan.entry.bind(layer, args, kwargs)
        if plan.rule(layer, x, adj) is None:
            given = ", ".join(map(_outline, (*args, *kwargs.values())))
            reasons[key] = f"is called with ({given}), and was proved only for {plan.rules[0].kind}"
            return type(layer).forward(layer, *args, **kwargs)
        covered.add(key)
        return plan.recipe.ending(layer, plan.recipe.projection(layer, x))

    with isolated(torch.get_default_dtype()), torch.no_grad(), contextlib.suppress(Exception):
        twin, copies = clone(model, _stand_in)
        for key in plans.keys() & copies.keys():
            copies[key].forward = functools.partial(forward, key, copies[key])
        snapshot, inputs = Snapshot(twin), pytree.tree_map(to_meta, inputs)
        try:
            with Shapes():
                twin(*inputs)
        finally:
            snapshot.undo()
    return {key: reason for key, reason in reasons.items() if key not in covered}


def _stand_in(tensor: Tensor) -> Tensor:
    return nn.Parameter(to_meta(tensor), False) if isinstance(tensor, nn.Parameter) else to_meta(tensor)


def _outline(argument: Any) -> str:
    if isinstance(argument, Tensor):
        return f"{'' if argument.layout == torch.strided else 'sparse '}{list(argument.shape)}"
    return repr(argument) if isinstance(argument, PLAIN) else describe(argument)
