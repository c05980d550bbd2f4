"""A GPU's layer operator, which has its own backward, in all that autograd would otherwise see to."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastgat
from tests.contract.test_layer import KINDS, by_formula, by_operator, differentiate, every_score, make_layer


def small_layer(score, kind="full", width=4, **constants):
    return make_layer(score, kind, 2, width, nodes=11, count=25, **constants)


@every_score
@pytest.mark.parametrize("kind", KINDS)
def test_kernels_read_and_write_the_columns_of_one_product(device, score, kind):
    """In float64, heads of four need no padding, and so no copy."""
    problem = small_layer(score, kind)
    exact = differentiate(by_formula, problem, torch.float64)
    assert_close(differentiate(by_operator, problem, torch.float64, device), exact, rtol=1e-10, atol=1e-10)


@pytest.mark.native
@every_score
@pytest.mark.parametrize("missing", ["value_bias", "skip_bias"])
def test_some_projections_without_a_bias(device, score, missing):
    problem = small_layer(score)
    del problem[0][missing]
    assert_close(
        differentiate(by_operator, problem, torch.float64, device),
        differentiate(by_formula, problem, torch.float64),
    )


@pytest.mark.native
@every_score
def test_a_dense_mask(device, score):
    tensors, edges, spec, num_dst = small_layer(score, "block")
    mask = torch.zeros(num_dst, 11, dtype=torch.bool).index_put_(tuple(edges.flip(0)), torch.tensor(True))
    exact = differentiate(by_formula, (tensors, mask.nonzero().t().flip(0), spec, num_dst), torch.float64)
    assert_close(differentiate(by_operator, (tensors, mask, spec, num_dst), torch.float64, device), exact)


def edited_in_place(leaves, *rest):
    return by_operator(leaves, *rest).mul_(2).div_(2)


def repeated(leaves, *rest):
    return checkpoint(by_operator, leaves, *rest, use_reentrant=False)


def offloaded(leaves, *rest):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous().clone(), lambda t: t):
        return by_operator(leaves, *rest)


@pytest.mark.native
@every_score
@pytest.mark.parametrize("function", [edited_in_place, repeated, offloaded])
def test_the_same_bits_however_it_is_called(device, score, function):
    problem = small_layer(score, dropout=0.3)
    found, expected = (differentiate(f, problem, torch.float32, device) for f in (function, by_operator))
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.native
@every_score
def test_autocast_around_backward_alone_changes_nothing(device, score):
    tensors, *rest = small_layer(score, "bare")
    leaves = {name: t.to(device).requires_grad_() for name, t in tensors.items()}
    total = by_operator(leaves, *rest).square().sum()
    expected = torch.autograd.grad(total, [*leaves.values()], retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        assert_close(torch.autograd.grad(total, [*leaves.values()]), expected, rtol=0, atol=0)


@pytest.mark.native
@every_score
@pytest.mark.parametrize("kind", ["full", "pair"])
def test_second_derivatives_with_dropout(device, score, kind):
    def slope(leaves, *rest):
        out = by_operator(leaves, *rest)
        return out + torch.autograd.grad(out.square().sum(), leaves["x_src"], create_graph=True)[0].sum()

    problem = small_layer(score, kind, dropout=0.3)
    ours = differentiate(slope, problem, torch.float64, device)
    with fastgat.use_backend("reference"):
        assert_close(ours, differentiate(slope, problem, torch.float64, device))
