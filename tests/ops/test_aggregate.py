"""`aggregate`'s checks, and its place among PyTorch's features. The contract suite has its arithmetic."""

import pytest
import torch
from torch.testing import assert_close

from fastgat import Graph, aggregate
from tests.problems import random_graph


def problem(dense=False):
    graph = Graph.from_adjacency(torch.rand(2, 7, 11) < 0.4) if dense else random_graph()
    weight = torch.randn((7, 11) if dense else (37,), requires_grad=True)
    return graph, torch.randn(2, 11, 5, requires_grad=True), weight


class Model(torch.nn.Module):
    def forward(self, graph, value, weight):
        return sum(aggregate(value, graph, r, edge_weight=weight).tanh_() for r in ("sum", "mean", "max"))


def with_gradients(function, graph, *tensors):
    out = function(graph, *tensors)
    return out, torch.autograd.grad(out.square().sum(), tensors)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.unsanitized
def test_compiled_and_exported_programs_agree_with_eager(dense):
    inputs = problem(dense)
    expected = with_gradients(Model(), *inputs)
    compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    assert_close(with_gradients(compiled, *inputs), expected)
    assert_close(with_gradients(torch.export.export(Model(), inputs).module(), *inputs), expected)


def test_opcheck():
    graph, value, weight = problem()
    arguments = (value, weight, None, graph._structure.tensors(), "max", "cpu")
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.fastgat.aggregate.default, arguments, test_utils=checks)


def test_a_recorded_program_refuses_other_sizes():
    graph, value, weight = problem()
    with pytest.raises(ValueError, match="recorded for other inputs"):
        torch.ops.fastgat.aggregate(value, weight[1:], None, graph._structure.tensors(), "sum", "cpu")


def test_function_transforms():
    graph, value, weight = problem()
    out, (d_value, _) = with_gradients(Model(), graph, value, weight)
    assert_close(torch.vmap(lambda v: Model()(graph, v, weight))(value), out)
    tangent = torch.randn_like(value)
    _, change = torch.func.jvp(lambda v: Model()(graph, v, weight).square().sum(), (value,), (tangent,))
    assert_close(change, (d_value * tangent).sum())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reduce": "min"}, "reduce must be one of"),
        ({"value": torch.ones(11)}, r"value must have shape \[..., N_src, F\]"),
        ({"value": torch.ones(11, 2, dtype=torch.long)}, "value must be a float32"),
        ({"value": torch.ones(10, 2)}, "has 10 sources"),
        ({"graph": torch.ones(2, 3)}, "graph must be a Graph"),
        ({"edge_weight": torch.ones(37, 1)}, r"edge_weight must have shape \[E\] = \[37\]"),
        ({"edge_weight": torch.ones(3, 37)}, "edge_weight must have shape"),
        ({"edge_weight": torch.ones(37).double()}, "edge_weight is torch.float64"),
    ],
)
def test_bad_input_names_its_cause(changes, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        aggregate(**{"value": torch.ones(2, 11, 3), "graph": random_graph(), **changes})
