"""Schema, fake kernel, autograd registration and dynamic tracing of each registered operator."""

import pytest
import torch
from torch.library import opcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fastgat import Graph
from tests.problems import TERMS, make_problem, random_edges, random_graph

ops = torch.ops.fastgat


class Calls(TorchDispatchMode):
    """Records the arguments that fastgat's operators really get."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastgat":
            self.arguments[func] = args
        return func(*args, **(kwargs or {}))


def recorded(case):
    everything = {"terms": TERMS, "dropout": 0.3, "return_attention": True}
    if case == "plain":
        problem = make_problem(random_graph(), 2, 8)
        problem.tensors["score_dst"] = None
    elif case == "shared terms":
        problem = make_problem(random_graph(), batch=(2,), dtype=torch.float64, **everything)
        problem.tensors["edge_bias"] = problem.tensors["edge_bias"][0, :, :1]
    elif case == "dot with edge features":
        problem = make_problem(random_graph(), score="dot", channels=7, **everything)
    else:
        graph = Graph.from_adjacency(torch.rand(6, 9) < 0.4)
        problem = make_problem(graph, score="gatv2", channels=7, dtype=torch.bfloat16, **everything)
    with Calls() as calls:
        problem.differentiate()
    return calls.arguments


def leaves(arguments, requires_grad):
    def fresh(t):
        is_float = isinstance(t, torch.Tensor) and t.is_floating_point()
        return t.detach().clone().requires_grad_(requires_grad) if is_float else t

    return tuple(map(fresh, arguments))


@pytest.mark.parametrize(
    "case", ["plain", "shared terms", "dot with edge features", "dense gatv2 in bfloat16"]
)
def test_attention_and_its_backward(case):
    calls = recorded(case)
    opcheck(ops.attention.default, leaves(calls[ops.attention.default], True))
    opcheck(ops.attention_backward.default, leaves(calls[ops.attention_backward.default], False))


def test_the_backward_operator_can_itself_be_differentiated():
    stats, sums, attr_sums, d_out, d_attention, *rest = recorded("shared terms")[
        ops.attention_backward.default
    ]

    def backward(d_out):
        return ops.attention_backward(stats, sums, attr_sums, d_out, d_attention, *leaves(rest, False))

    fused = backward(d_out)
    assert_close(backward(d_out.requires_grad_()), fused)
    assert torch.autograd.gradcheck(
        lambda d: tuple(backward(d)), d_out, fast_mode=True, check_forward_ad=True
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_drop_elements(transposed):
    x = torch.randn(5, 7)
    opcheck(
        ops.drop_elements.default,
        ((x.t() if transposed else x).requires_grad_(), torch.tensor([3]), [], 0.4, "cpu"),
    )


@pytest.mark.parametrize("self_loops", [False, True])
def test_build_graph(self_loops):
    opcheck(ops.build_graph.default, (random_edges(11, 7, 37), 11, 7, self_loops, self_loops))


@pytest.mark.parametrize("batched", [False, True])
def test_pack_mask(batched):
    adj = torch.randn(3, 37, 7).mT if batched else torch.rand(7, 37) < 0.4
    opcheck(ops.pack_mask.default, (adj, 37, batched))


def test_results_of_build_graph_may_be_overwritten():
    arguments = (random_edges(11, 7, 37), 11, 7, True, True)
    expected = [tensor.clone() for tensor in ops.build_graph(*arguments)]
    for tensor in ops.build_graph(*arguments):
        tensor.zero_()
    assert_close(ops.build_graph(*arguments), expected)
