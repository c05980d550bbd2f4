"""Graph attention layers, and the model of the GAT paper."""

from fastgat.nn.attention import GraphAttention, GraphAttentionV2
from fastgat.nn.models import GAT

__all__ = ["GAT", "GraphAttention", "GraphAttentionV2"]
