import pytest
import torch

import fastgat
from fastgat.backends import cpu
from fastgat.ops import feature_dropout
from tests.problems import DTYPES


def dropped(x, rate):
    torch.manual_seed(5)
    x = x.detach().requires_grad_()
    out = feature_dropout(x, rate)
    return out, torch.autograd.grad(out, x, x)


@pytest.mark.parametrize("isa", cpu.instruction_sets())
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 3), (301, 499)], ids=str)
def test_the_kernel_equals_its_reference(isa, dtype, shape):
    x = torch.randn(shape).to(dtype).t()
    with cpu.use_instruction_set(isa):
        ours = dropped(x, 0.6)
    with fastgat.use_backend("reference"):
        torch.testing.assert_close(ours, dropped(x, 0.6), atol=0, rtol=0)


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr], ids=str)
def test_the_share_dropped_and_the_scale(layout):
    x = torch.ones(400, 500)
    out = feature_dropout(x if layout == torch.strided else x.to_sparse(layout=layout), 0.6)
    assert out.layout == layout
    assert out.to_dense().unique().tolist() == [0, 2.5]
    assert out.to_dense().mean().item() == pytest.approx(1, abs=0.015)


def test_rates_at_the_ends_and_eval_mode():
    x = torch.ones(9)
    assert feature_dropout(x, 0) is x is feature_dropout(x, 0.5, training=False)
    assert not feature_dropout(x, 1).any()


def test_second_derivatives():
    def function(x):
        torch.manual_seed(0)
        return feature_dropout(x, 0.5) ** 2

    assert torch.autograd.gradgradcheck(function, torch.randn(11, dtype=torch.float64, requires_grad=True))
