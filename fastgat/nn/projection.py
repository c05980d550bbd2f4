"""A module's linear maps, as the layer operator takes them.

A user may hook, wrap, prune or replace any submodule. So its weight is read only where calling it is
known to be one bare product, and it is called otherwise.
"""

from typing import Any

import torch
from torch import Tensor

from fastgat.nn.submodules import bare_weight, member
from fastgat.ops.projection import project


def projection(linear: Any, kind: type, x: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """For `LayerInputs`: (weight, bias, None) of an untouched `kind`, else (None, None, rows)."""
    weight = bare_weight(linear, kind)
    return (None, None, linear(x)) if weight is None else (weight, member(linear, "bias"), None)


def projected(linear: Any, kind: type, x: Tensor) -> Tensor:
    """`linear(x)`, by the fastest means."""
    weight = bare_weight(linear, kind)
    return linear(x) if weight is None else project(x, weight, member(linear, "bias"))


def weight_alone(linear: Any, kind: type) -> Tensor | None:
    """The matrix that `linear` multiplies by, if it does nothing else."""
    weight = bare_weight(linear, kind)
    return weight if weight is not None and member(linear, "bias") is None else None


def both_rows(att: Tensor) -> tuple[Tensor, ...]:
    """`att.unbind()`, which is one step of autograd. Torch 2.7's Inductor fails on its gradient."""
    return (att[0], att[1]) if torch.compiler.is_compiling() else att.unbind()
