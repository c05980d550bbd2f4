"""For your own tests: a gradient check against the reference, and the plain layers that we replace."""

from fastgat.testing.dense import DenseGAT, DenseGATLayer
from fastgat.testing.gradients import check_gradients

__all__ = ["DenseGAT", "DenseGATLayer", "check_gradients"]
