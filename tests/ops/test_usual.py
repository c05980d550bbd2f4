"""The quick test for the usual call accepts nothing that the full checks would refuse or change."""

import itertools

import pytest
import torch

from fastgat.backends import cpu, fused
from fastgat.backends.interface import Inputs, Options
from fastgat.ops.checks import check_features, check_inputs
from fastgat.ops.usual import is_usual
from tests.contract.test_against_reference import LAYOUTS
from tests.problems import random_graph


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def odd_address(tensor):
    return torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1).view(tensor.shape)


CHANGES = [
    *LAYOUTS,
    *(freed, odd_address, torch.Tensor.double, torch.Tensor.to_sparse, torch.nn.Parameter),
    *(lambda t: t[1:], lambda t: t[:, 1:], lambda t: t[..., 1:], lambda t: t[None], lambda t: t.to("meta")),
]


@pytest.mark.parametrize(("v2", "width"), [(False, 1), (False, 8), (True, 8)])
def test_what_is_usual_needs_no_check_and_no_copy(v2, width):
    graph, value = random_graph(11, 7), torch.randn(11, 3, width)
    scores = (
        (value, torch.randn(7, 3, 8), torch.randn(3, 8))
        if v2
        else (value[..., 0] + 0, torch.randn(7, 3), None)
    )
    usual, accepted = Inputs(value, *scores, None, None, None), 0
    assert is_usual(usual, graph)
    assert not any(is_usual(usual, other) for other in (None, random_graph(12, 7), graph.to("meta")))

    for old, change in itertools.product([t for t in usual if t is not None], CHANGES):
        new = change(old)
        inputs = Inputs._make(new if t is old else t for t in usual)
        if is_usual(inputs, graph):
            accepted += 1
            check_features(inputs.value, "value", "N_src, H, D")
            checked, _ = check_inputs(inputs, graph, "value")
            options = Options(1.0, 0.2, 0.0, False, False)
            kernels, structure, _ = fused._route(cpu, checked, graph._structure, options)
            ready = fused._lay_out(kernels, checked, structure, options)
            assert all(given is used for given, used in zip(inputs, ready, strict=True))
    assert accepted
