"""The operators: argument checks, autograd and torch.library."""

from fastgat.ops.aggregate import aggregate
from fastgat.ops.attention import dot_attention, gat_attention, gatv2_attention
from fastgat.ops.dropout import feature_dropout

__all__ = [
    "aggregate",
    "dot_attention",
    "feature_dropout",
    "gat_attention",
    "gatv2_attention",
]
