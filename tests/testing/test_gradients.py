import math

import pytest
import torch

from fastgat import Graph, gat_attention, use_backend
from fastgat.backends import default_backend
from fastgat.nn import GAT, GraphAttention
from fastgat.ops.attention_call import ATTENTION
from fastgat.testing import check_gradients

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def on_the_kernels():
    torch.manual_seed(0)
    with use_backend("cpu"):
        yield


@pytest.fixture
def graph():
    return Graph.from_edge_index(torch.randint(23, (2, 101)), 23)


def operands(dtype=torch.float32):
    return [torch.randn(23, 3, *width).to(dtype) for width in ([5], [], [])]


def plant(monkeypatch, fault):
    backward = ATTENTION.backward

    def faulty(*args, **kwargs):
        d_value, *others = backward(*args, **kwargs)
        return fault(d_value), *others

    monkeypatch.setattr(ATTENTION, "backward", faulty)


def differing(on_reference, on_kernels):
    return lambda x: (on_reference if default_backend(x.device) == "reference" else on_kernels)(x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_function_passes_with_dropout_and_reports_each_tensor(graph, dtype):
    errors = check_gradients(lambda *args: gat_attention(*args, dropout=0.5), *operands(dtype), graph)
    assert list(errors) == ["output", "grad input[0]", "grad input[1]", "grad input[2]"]
    assert 0 < max(errors.values()) < 64 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_module_has_its_parameters_checked(graph, dtype):
    layer = GraphAttention(4, 5, heads=3, dropout=0.5).to(dtype)
    errors = check_gradients(layer, torch.randn(23, 4).to(dtype), graph)
    assert set(errors) == {"output", "grad input[0]", *(f"grad {n}" for n, _ in layer.named_parameters())}


def test_inputs_may_be_nested_sparse_or_not_differentiable(graph):
    x, adj = torch.randn(23, 4), (torch.rand(23, 23) < 0.3).float()
    errors = check_gradients(GraphAttention(4, 5), (x, x), adj)
    assert {name for name in errors if "input" in name} == {"grad input[0][0]", "grad input[0][1]"}
    assert "grad input[0]" not in check_gradients(GAT(4, 3, 2), x.relu().to_sparse(), graph.edge_index)


def test_gradients_that_cancel_to_zero_pass(graph):
    # With slope 1 a target's own score drops out of its softmax.
    errors = check_gradients(lambda *args: gat_attention(*args, negative_slope=1.0), *operands(), graph)
    assert errors["grad input[2]"] < 1e-5


@pytest.mark.parametrize(
    ("dtype", "factor"), list(zip(DTYPES, [1 + 1e-9, 1 + 1e-5, 1.02, 1.1], strict=True)), ids=str
)
def test_a_slightly_wrong_gradient_fails_by_name(monkeypatch, graph, dtype, factor):
    plant(monkeypatch, lambda gradient: gradient * factor)
    with pytest.raises(AssertionError, match=r"reference:\n  grad input\[0\]: error [^\n]*$"):
        check_gradients(gat_attention, *operands(dtype), graph)


def test_a_nan_gradient_fails(monkeypatch, graph):
    plant(monkeypatch, lambda gradient: gradient * math.nan)
    with pytest.raises(AssertionError, match="error nan"):
        check_gradients(gat_attention, *operands(), graph)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (differing(torch.sin, lambda x: x.sin() + 1e-4), "output: error 0.0001"),
        (differing(torch.sin, lambda x: x.sin().detach()), r"grad input\[0\]: error inf"),
        (differing(torch.sin, lambda x: x.sin()[:1]), "output: error inf"),
        # Right under an upstream gradient of ones, which is why the upstream gradient is random.
        (differing(torch.clone, lambda x: x.detach() + (x - x.detach()).flip(0)), r"grad input\[0\]"),
        (lambda x: x * math.nan, "output: error nan"),
    ],
)
def test_each_kind_of_wrong_result_fails(function, message):
    with pytest.raises(AssertionError, match=message):
        check_gradients(function, torch.randn(9))


def test_randomness_that_cannot_be_repeated_is_refused_rather_than_passed():
    generator = torch.Generator().manual_seed(0)
    with pytest.raises(AssertionError, match="cannot be checked"):
        check_gradients(lambda x: x * torch.randn(99, generator=generator), torch.randn(99))


def test_the_callers_state_is_untouched():
    module = torch.nn.Sequential(torch.nn.Dropout(inplace=True), torch.nn.BatchNorm1d(4))
    x = torch.randn(9, 4)
    before = [tensor.clone() for tensor in (x, torch.get_rng_state(), *module.state_dict().values())]
    with torch.no_grad():
        assert "grad 1.weight" in check_gradients(module, x)
    torch.testing.assert_close(
        [x, torch.get_rng_state(), *module.state_dict().values()], before, rtol=0, atol=0
    )
    assert not x.requires_grad
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_call_with_nothing_to_compare_is_refused():
    with pytest.raises(TypeError, match="must return floating-point tensors"):
        check_gradients(torch.argmax, torch.randn(3))
    with pytest.raises(TypeError, match="must be callable"):
        check_gradients(torch.randn(3))
