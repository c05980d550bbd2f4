"""Registration of an operator that stays right under every kind of differentiation.

`torch.library.custom_op` drops the tangents of forward mode without a word. A live call avoids that by
taking the reference, but an exported or traced program has the operator written into it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("fastgat", "FRAGMENT")


def register(
    name: str,
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    plain: Callable[..., Any],
    save: Callable[..., None] | None = None,
    gradients: Callable[..., Any] | None = None,
) -> None:
    """Define `torch.ops.fastgat.<name>`. All differentiable arguments are single tensors.

    Args:
        kernel: computes the results. It must accept any strides.
        fake: allocates them.
        plain: computes them with torch operations, for `torch.func` and forward mode.
        save, gradients: `(ctx, arguments, results)` and `(ctx, *upstream)`. Without them, reverse mode
            goes through `plain` too.
    """
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.fastgat, name).default

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            assert save is not None
            results = below_autograd(*arguments)
            save(ctx, arguments, results)
            return results

        @staticmethod
        def backward(ctx: Any, *upstream: Any) -> Any:
            assert gradients is not None
            return gradients(ctx, *upstream)

    def autograd(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            return plain(*arguments)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return Fused.apply(*arguments) if gradients else plain(*arguments)
        return below_autograd(*arguments)

    # Dynamo must not follow a compiled graph's call back into these functions.
    _LIBRARY.impl(name, torch._disable_dynamo(kernel), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch._disable_dynamo(autograd), "Autograd")
    _LIBRARY.impl(name, plain, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
