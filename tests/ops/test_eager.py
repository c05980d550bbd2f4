"""The operations that make an eager step on the CPU faster, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastgat.backends import cpu, plan
from fastgat.backends.cpu import features
from fastgat.ops.elu import elu
from fastgat.ops.projection import project
from tests.probes import kernel_calls


@pytest.fixture(params=cpu.instruction_sets())
def isa(request):
    with cpu.use_instruction_set(request.param):
        yield


def differentiate(function, tensors, dtype):
    leaves = [t if t is None else t.to(dtype, copy=True).requires_grad_() for t in tensors]
    torch.manual_seed(1)
    out = function(*leaves)
    grads = torch.autograd.grad(out, [t for t in leaves if t is not None], torch.randn(out.shape).to(dtype))
    return [t.double() for t in (out.detach(), *grads)]


@pytest.mark.parametrize("alpha", [1.0, 0.3])
def test_elu_is_right_to_a_few_ulps_at_every_size(isa, alpha):
    sizes = torch.logspace(-30, 1.9, 20_001)
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, -1e30, 1e30])])
    ours = differentiate(lambda x: elu(x, alpha), [x], torch.float32)
    out, grad = differentiate(lambda x: F.elu(x, alpha), [x], torch.float64)
    assert_close(ours[0], out, rtol=4 * torch.finfo().eps, atol=0)
    # An ulp of the exponent's argument is |x| ulps of its result.
    assert ((ours[1] - grad).abs() <= torch.finfo().eps * (4 + x.abs().clamp(max=99)) * grad.abs()).all()
    assert elu(torch.tensor([torch.nan]), alpha).isnan().all()


def test_elu_and_linear_have_second_derivatives(monkeypatch):
    monkeypatch.setattr(plan, "is_large_product", lambda *_: True)
    tensors, results = (torch.randn(9, 5), torch.randn(4, 5)), []
    for activate, multiply in ((elu, project), (F.elu, F.linear)):
        x, weight = (t.clone().requires_grad_() for t in tensors)
        with kernel_calls() as calls:
            out = activate(multiply(x, weight), 1.0)
        assert calls == ({"elu": 1, "linear": 1} if activate is elu else {})
        first = torch.autograd.grad(out.sum(), (x, weight), retain_graph=True)
        (d_x,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        results.append((out, first, torch.autograd.grad(d_x.square().sum(), (x, weight))))
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_non_zeros_are_listed_row_by_row_up_to_the_limit(isa, dtype):
    x = (torch.randn(900, 1001) * (torch.rand(900, 1001) < 0.05)).to(dtype)[:, 3:]  # some zeros are negative
    count = int(x.count_nonzero())
    entries, values = features.non_zeros(x, count)
    assert torch.equal(entries.long(), x.nonzero().t().flip(0)) and torch.equal(values, x[x != 0])
    assert features.non_zeros(x, count - 1) is None
