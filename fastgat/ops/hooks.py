"""Saving for backward when saved-tensor hooks may stand between it and the kernels.

Hooks may round floats. The kernels compute each weight again as exp(score - the row's saved maximum), which
would turn a rounded score into a wrong weight or an infinite one. So what they need exactly is saved as bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

BITS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().view(BITS[tensor.dtype]) if tensor.dtype in BITS else tensor


class Receipt(NamedTuple):
    """What was handed to the hooks."""

    kinds: list[Any]  # of every saved tensor
    # For each input, the place of its bits among the saved tensors, if they were saved.
    places: list[int | None]


def pack(
    tensors: Sequence[Tensor | None], inputs: Sequence[Tensor | None], exact: Sequence[int]
) -> tuple[list[Tensor | None], Receipt]:
    """`tensors` as bits, the `inputs`, then the bits of the `exact` ones, which autograd cannot follow."""
    packed = [*(t if t is None else as_bits(t) for t in tensors), *inputs]
    places: dict[int, int] = {}
    for index in exact:
        if (tensor := inputs[index]) is not None and id(tensor) not in places:
            places[id(tensor)] = len(packed)
            packed.append(as_bits(tensor))
    return packed, Receipt([_kind(t) for t in packed], [places.get(id(t)) for t in inputs])


def check(tensors: Sequence[Tensor | None], receipt: Receipt) -> None:
    for tensor, kind in zip(tensors, receipt.kinds, strict=True):
        if _kind(tensor) != kind:
            raise_changed(kind, _kind(tensor))


def exact_inputs(tensors: Sequence[Any], inputs: Sequence[Any], receipt: Receipt) -> list[Any]:
    """Inputs that were one tensor are so again, which lets a kernel read it once."""
    pairs = list(zip(receipt.places, inputs, strict=True))
    exact = {place: tensors[place].view(t.dtype) for place, t in pairs if place is not None}
    return [t if place is None else exact[place] for place, t in pairs]


def raise_changed(saved: object, returned: object) -> None:
    raise RuntimeError(
        "a saved-tensor hook must give back the shape, dtype and device that it was given: "
        f"backward needs {saved}, and got {returned}"
    )


def _kind(tensor: Tensor | None) -> Any:
    return None if tensor is None else (list(tensor.shape), tensor.dtype, tensor.device)
