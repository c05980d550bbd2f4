"""The operators: argument checks, autograd and torch.library."""

from fastgat.ops.aggregate import aggregate
from fastgat.ops.attention import gat_attention, gatv2_attention, two_slope_attention
from fastgat.ops.dropout import feature_dropout

__all__ = ["aggregate", "feature_dropout", "gat_attention", "gatv2_attention", "two_slope_attention"]
