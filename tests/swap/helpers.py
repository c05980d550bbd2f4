import contextlib
from unittest import mock

import torch

from fastgat.swap import recipe


def graph(*lead, nodes=9, empty=False):
    """Weighted and asymmetric, with negative entries."""
    adj = torch.randn(*lead, nodes, nodes, dtype=torch.float64) * (torch.rand(*lead, nodes, nodes) < 0.5)
    adj[..., range(nodes), range(nodes)] = 0.5
    if empty:
        adj.view(-1, nodes, nodes)[0, 3] = 0
    return adj


def features(*lead, nodes=9, width=5):
    return torch.randn(*lead, nodes, width, dtype=torch.float64, requires_grad=True)


@contextlib.contextmanager
def fused_calls():
    with mock.patch.object(recipe, "two_slope_attention", wraps=recipe.two_slope_attention) as calls:
        yield calls


def assert_same(plain, fast, *args, fused=1, **kwargs):
    """Outputs and gradients are equal, and `fast` made this many fused calls."""
    with fused_calls() as calls:
        actual = fast(*args, **kwargs)
    assert calls.call_count == fused
    expected = plain(*args, **kwargs)
    torch.testing.assert_close(actual, expected)
    inputs, upstream = [a for a in args if getattr(a, "requires_grad", False)], torch.randn_like(expected)
    grads = [
        torch.autograd.grad(out, [*inputs, *model.parameters()], upstream, allow_unused=True)
        for out, model in ((actual, fast), (expected, plain))
    ]
    torch.testing.assert_close(*grads)
