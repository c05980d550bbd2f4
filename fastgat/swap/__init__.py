"""Swap fused attention into an existing model, and out again."""

from fastgat.swap.api import accelerate, restore

__all__ = ["accelerate", "restore"]
