"""The operators: argument checks, autograd and torch.library."""

from fastgat.ops.attention import gat_attention, gatv2_attention, two_slope_attention
from fastgat.ops.dropout import feature_dropout

__all__ = ["feature_dropout", "gat_attention", "gatv2_attention", "two_slope_attention"]
