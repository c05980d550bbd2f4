"""Fuse the attention in an existing model, and undo that."""

from fastgat.swap import stored  # noqa: F401  (it lets the pickles of earlier releases open)
from fastgat.swap.api import accelerate, fusion_report, restore

__all__ = ["accelerate", "fusion_report", "restore"]
