"""Dropout of input features. torch's own draws one number at a time on the CPU, and stores its mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import cpu_module, describe
from fastgat._torch import is_eager, never_compiled
from fastgat.backends import reference, selection
from fastgat.backends.cpu import features
from fastgat.backends.interface import Saving, sum_dtype
from fastgat.backends.native import DTYPES
from fastgat.graph import cache
from fastgat.ops.checks import check_rate
from fastgat.ops.differentiable import Operation, bind
from fastgat.ops.registry import register


class _Inputs(NamedTuple):
    x: Tensor


class _Options(NamedTuple):
    rate: float
    backend: str


class _Call(NamedTuple):
    inputs: _Inputs
    structure: None
    options: _Options
    seed: Tensor


def draw_seed(device: torch.device) -> Tensor:
    """A tensor from torch's generator, so that `manual_seed`, checkpointing and CUDA graphs all work."""
    return torch.randint(2**62, (1,), device=device)


def feature_dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """`F.dropout`'s distribution, many times faster on the CPU, where it stores no mask.

    Of a sparse tensor it drops the stored values.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, got {describe(x)}")
    if check_rate(p, "p") == 0 or not training:
        return x
    if x.layout != torch.strided:
        return _drop_stored(x, p)
    if not _has_kernel(x):
        # Torch hands an empty tensor back. A new one keeps an empty shard's exchanges in step.
        return torch.nn.functional.dropout(x, p) if x.numel() else x.clone()
    call = _Call(_Inputs(x), None, _Options(float(p), selection.select("cpu")), draw_seed(x.device))
    return bind(DROP_ELEMENTS, call)()[0]  # type: ignore[return-value]


def _has_kernel(x: Tensor) -> bool:
    return x.is_cpu and cpu_module is not None and x.dtype in DTYPES and not x.is_nested


@never_compiled  # torch.compile fails on the values of a sparse tensor
def _drop_stored(x: Tensor, p: float) -> Tensor:
    if x.layout == torch.sparse_csr:
        values = feature_dropout(x.values(), p)
        return torch.sparse_csr_tensor(
            x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False
        )
    entries = x.to_sparse_coo().coalesce()
    indices, values = entries.indices(), feature_dropout(entries.values(), p)
    if entries is not x and is_eager(x):
        cache.stands_for(indices, x)
    return torch.sparse_coo_tensor(indices, values, x.shape, is_coalesced=True, check_invariants=False)


def drop_at(values: Tensor, positions: Tensor, seed: Tensor, p: float) -> Tensor:
    """What `feature_dropout` makes of the elements at these positions of a flattened tensor."""
    keep = reference.keep_factors(seed, (), positions, 1, p, sum_dtype(values.dtype))
    return (values * keep.view(values.shape)).to(values.dtype)


def _reference(call: _Call) -> tuple[Tensor]:
    x = call.inputs.x
    return (drop_at(x, torch.arange(x.numel(), device=x.device), call.seed, call.options.rate),)


def _forward(call: _Call, saving: Saving) -> tuple[tuple[Tensor], tuple[()]]:
    # An exported program may since have moved to another device.
    x = call.inputs.x
    out = features.drop_elements(x, call.seed, call.options.rate) if _has_kernel(x) else _reference(call)[0]
    return (out.contiguous(),), ()


DROP_ELEMENTS = register(
    Operation(
        "drop_elements",
        _Call,
        _Inputs,
        option_type=_Options,
        num_results=1,
        num_saved=0,
        reference=_reference,
        forward=_forward,
        backward=None,
        shapes=lambda call: [(call.inputs.x.shape, call.inputs.x.dtype)],
    )
)
