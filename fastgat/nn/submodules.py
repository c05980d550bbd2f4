"""Reading a module's parameters and submodules, in place of calling it."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastgat.nn.patches import is_untouched


def member(module: Any, name: str) -> Any:
    """`module.name` for a parameter or a submodule, in a fifth of the time of `nn.Module.__getattr__`."""
    if not is_dynamo_compiling() and name not in (state := module.__dict__):
        for members in (state["_parameters"], state["_modules"]):
            if name in members:
                return members[name]
    return getattr(module, name)


def bare_weight(linear: Any, kind: type = nn.Linear) -> Tensor | None:
    """The matrix that `linear` multiplies by, if all else that it does is to add its bias. Otherwise None.

    That rules out a lazy layer, which still has its hook, and a quantised weight, which subclasses Tensor.
    """
    if not is_untouched(linear, kind):
        return None
    weight = member(linear, "weight")
    return weight if type(weight) in (nn.Parameter, Tensor) else None
