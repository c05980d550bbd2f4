"""Comparisons and inputs for the tests of layers."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

EXACT = {"rtol": 1e-9, "atol": 1e-10}


def assert_same_with_gradients(ours, expected, our_leaves, expected_leaves=None, **tolerance):
    """Compare two results, and their gradients under one random upstream gradient."""
    tolerance = tolerance or EXACT
    assert_close(ours, expected, **tolerance)
    ours, expected = tree_leaves(ours), tree_leaves(expected)
    upstream = [torch.randn_like(result) for result in ours]
    assert_close(
        torch.autograd.grad(ours, list(our_leaves), upstream),
        torch.autograd.grad(expected, list(expected_leaves or our_leaves), upstream),
        **tolerance,
    )


def randomised(module):
    """`module` in float64 with every parameter redrawn, so that no zero bias hides a mistake."""
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def random_edges(num_src, num_dst, count):
    return torch.stack([torch.randint(num_src, (count,)), torch.randint(num_dst, (count,))])
