"""From node features to the values and scores that the operators take.

Weights are `[H·D, F]`, as in `torch.nn.Linear`, with the D rows of each head together.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for dense or sparse `x`."""
    if x.layout == torch.strided:
        return F.linear(x, weight, bias)
    device = x.device.type
    autocast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    # Sparse products in half precision are missing for some layouts and sum in halves for the others.
    wide = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(device, enabled=False):
        out = torch.sparse.mm(x.to(wide), weight.t().to(wide).contiguous())
    return (out if bias is None else out + bias).to(dtype)


def score_matrix(att: Tensor) -> Tensor:
    """Lay attention vectors `[..., H, D]` out in blocks `[K·H, H·D]`, so that scoring is one product.

    The product replaces `(value * att).sum(-1)`, which writes and reads a tensor of `value`'s size
    for each of the K vectors, forward and backward.
    """
    heads, width = att.shape[-2:]
    if heads == 1:  # The general form gives the gradient strides that make DDP warn.
        return att.reshape(-1, width)
    return torch.diag_embed(att.mT, dim1=-3, dim2=-2).reshape(-1, heads * width)


def project_and_score(x: Tensor, weight: Tensor, att: Tensor) -> tuple[Tensor, ...]:
    """Return the values `[..., N, H, D]`, then scores `[..., N, H]` for each vector of `att [K, H, D]`."""
    count, heads, width = att.shape
    value = project(x, weight)
    matrix = score_matrix(att)
    # a·(Wx) = (aW)·x: read whichever of x and Wx is narrower.
    if x.layout == torch.strided and x.shape[-1] < heads * width:
        scores = F.linear(x, matrix @ weight)
    else:
        scores = F.linear(value, matrix)
    return torch.unflatten(value, -1, (heads, width)), *scores.chunk(count, -1)
