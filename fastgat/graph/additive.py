"""Additive masks, as PyTorch's attention takes them: 0 where a pair is allowed, and very low where not."""

import torch
from torch import Tensor

# An entry at or below this may block a pair. It is -1e4 in bfloat16, the mildest fill in common use.
BLOCKED = -9984
# One at or below this blocks a pair whatever the other entries are. It is just above -1e9 in bfloat16.
_SURELY_BLOCKED = -900_000_000
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16, torch.int32, torch.int64)

HAS_BIASES = (
    "the adjacency is an additive mask, as it holds -inf or a value like it, but it also holds entries other "
    "than 0 for allowed pairs: pass a boolean mask as the graph, and these values as edge_bias"
)
ALL_ZEROS = (
    "the float adjacency is all zeros, which may mean no edges, or an additive mask that allows every pair: "
    "pass `adj != 0` for the first, or `mask == 0` for the second"
)


def surely_blocks(adj: Tensor) -> Tensor:
    """Whether some entry is too low to be an edge's weight."""
    lowest = (torch.finfo if adj.is_floating_point() else torch.iinfo)(adj.dtype).min
    return adj.amin() <= max(_SURELY_BLOCKED, lowest // 2)


def refuse_if_sparse_mask(values: Tensor) -> None:
    """`values` are the non-zero entries of a sparse adjacency."""
    if values.dtype in DTYPES and len(values) and values.amax() <= BLOCKED:
        raise ValueError(
            "the sparse adjacency looks like an additive mask, as all its entries are -inf or below "
            f"{BLOCKED}: store the allowed pairs instead, or pass it dense"
        )
