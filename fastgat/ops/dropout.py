"""Dropout of input features. torch's own draws one number at a time on the CPU, and stores its mask."""

from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import cpu_module, is_transformed
from fastgat.backends import cpu, reference, selection
from fastgat.backends.interface import sum_dtype
from fastgat.backends.native import DTYPES
from fastgat.ops.autograd import needs_reference
from fastgat.ops.checks import check_rate
from fastgat.ops.registry import register


def draw_seed(device: torch.device) -> Tensor:
    """A tensor from torch's generator, so that `manual_seed`, checkpointing and CUDA graphs all work."""
    return torch.randint(2**62, (1,), device=device)


def feature_dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    """`F.dropout`, several times faster on the CPU. Of a sparse tensor it drops the stored values."""
    if check_rate(p) == 0 or not training:
        return x
    if x.layout != torch.strided:
        return _drop_stored(x, p)
    if not _has_kernel(x):
        # Torch hands an empty tensor back. A new one keeps an empty shard's exchanges in step.
        return torch.nn.functional.dropout(x, p) if x.numel() else x.clone()
    seed = draw_seed(x.device)
    if is_transformed() or selection.select("cpu") == "reference":
        return _reference(x, seed, p)
    return torch.ops.fastgat.drop_elements(x, seed, p)


def _has_kernel(x: Tensor) -> bool:
    return x.is_cpu and cpu_module is not None and x.dtype in DTYPES


@torch._disable_dynamo  # torch.compile fails on the values of a sparse tensor
def _drop_stored(x: Tensor, p: float) -> Tensor:
    if x.layout == torch.sparse_csr:
        values = feature_dropout(x.values(), p)
        return torch.sparse_csr_tensor(
            x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False
        )
    x = x.to_sparse_coo().coalesce()
    values = feature_dropout(x.values(), p)
    return torch.sparse_coo_tensor(x.indices(), values, x.shape, is_coalesced=True, check_invariants=False)


def drop_at(values: Tensor, positions: Tensor, seed: Tensor, p: float) -> Tensor:
    """What `feature_dropout` makes of the elements at these positions of a flattened tensor."""
    keep = reference.keep_factors(seed, (), positions, 1, p, sum_dtype(values.dtype))
    return (values * keep.view(values.shape)).to(values.dtype)


def _reference(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return drop_at(x, torch.arange(x.numel(), device=x.device), seed, p)


def _drop_elements(x: Tensor, seed: Tensor, p: float) -> Tensor:
    # An exported program may since have moved to another device.
    return (cpu.drop_elements if _has_kernel(x) and seed.is_cpu else _reference)(x, seed, p).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.p = inputs[2]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    drop = _reference if needs_reference(grad) else torch.ops.fastgat.drop_elements
    return drop(grad, ctx.saved_tensors[0], ctx.p), None, None


register(
    "drop_elements",
    "(Tensor x, Tensor seed, float p) -> Tensor",
    kernel=_drop_elements,
    fake=lambda x, seed, p: x.new_empty(x.shape),
    plain=_reference,
    save=_save,
    gradients=_gradient,
)
