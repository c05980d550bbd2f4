"""Graph attention and message passing layers, and whole models."""

from fastgat.nn.attention import GraphAttention, GraphAttentionV2, GraphTransformer
from fastgat.nn.message_passing import HopBias, MPNNLayer
from fastgat.nn.models import GAT, MPNN

__all__ = ["GAT", "MPNN", "GraphAttention", "GraphAttentionV2", "GraphTransformer", "HopBias", "MPNNLayer"]
