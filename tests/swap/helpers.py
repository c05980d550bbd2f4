import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fastgat

NODES = 29


def graph(*lead, nodes=NODES, empty=False, density=0.08):
    """Weighted and asymmetric, with negative entries."""
    adj = torch.randn(*lead, nodes, nodes, dtype=torch.float64) * (torch.rand(*lead, nodes, nodes) < density)
    adj[..., range(nodes), range(nodes)] = 0.5
    if empty:
        adj.view(-1, nodes, nodes)[0, 3] = 0
    return adj


def features(*lead, nodes=NODES, width=5):
    return torch.randn(*lead, nodes, width, dtype=torch.float64, requires_grad=True)


def pair(make, **options):
    plain = make().double().eval()
    return plain, fastgat.accelerate(copy.deepcopy(plain), verbose=False, **options)


def fused_calls(model):
    return sum(row.fused_calls for row in fastgat.fusion_report(model))


def results(model, *args, **kwargs):
    """The outputs, and the gradients of a loss on all of them."""
    outputs = [out for out in tree_leaves(model(*args, **kwargs)) if out.is_floating_point()]
    loss = sum((out * torch.arange(out.numel()).cos().view(out.shape)).sum() for out in outputs)
    inputs = [arg for arg in (*args, *kwargs.values()) if getattr(arg, "requires_grad", False)]
    return outputs, torch.autograd.grad(loss, [*inputs, *model.parameters()], materialize_grads=True)


def assert_results(got, want):
    """Outputs are the author's, NaN included. A gradient may be finite where theirs is NaN."""
    assert_close(got[0], want[0], rtol=1e-7, atol=1e-9, equal_nan=True)
    for ours, theirs in zip(got[1], want[1], strict=True):
        assert_close(ours[~theirs.isnan()], theirs[~theirs.isnan()], rtol=1e-7, atol=1e-9)


def assert_same(plain, fast, *args, fused=1, equal_nan=False, **kwargs):
    """Outputs and gradients are equal, and this many calls of `fast`'s layers were fused."""
    before, want = fused_calls(fast), results(plain, *args, **kwargs)
    assert equal_nan or not any(t.isnan().any() for t in tree_leaves(want))
    assert_results(results(fast, *args, **kwargs), want)
    assert fused is None or fused_calls(fast) - before == fused, fastgat.fusion_report(fast)


def largest_saved(model, *args):
    """The number of elements in the largest block of memory that a call keeps for backward, inputs aside."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach(), lambda t: t):
        model(*args)
    given = {arg.untyped_storage().data_ptr() for arg in args if torch.is_tensor(arg)}
    blocks = [(t.untyped_storage(), t.element_size()) for t in saved]
    return max(block.nbytes() // size for block, size in blocks if block.data_ptr() not in given)
