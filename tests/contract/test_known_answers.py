"""Cases worked out on paper, most from bug reports against other libraries.

Unless stated, x = [1, 2, 6], there is one head, and the edges are 1→0 and 2→0. k scores the source.
"""

import pytest
import torch

from fastgat import Graph, dot_attention, gat_attention, gatv2_attention
from tests.problems import SCORES


@pytest.fixture(params=SCORES)
def attend(request, target):
    def run(x=(1.0, 2.0, 6.0), edges=((1, 2), (0, 0)), nodes=3, k=0.0, loops=False, **options):
        x = torch.as_tensor(x).to(target.device)[..., None, None]
        edges = torch.as_tensor(edges, dtype=torch.long, device=target.device)
        graph = Graph.from_edge_index(edges, nodes, self_loops=loops)
        if request.param == "gat":
            result = gat_attention(x, k * x[..., 0], None, graph, **options)
        elif request.param == "dot":
            query = x.new_ones((*x.shape[:-3], graph.num_dst, 1, 1))
            result = dot_attention(query, k * x, x, graph, **options)
        else:
            x_dst = x.new_zeros((*x.shape[:-3], graph.num_dst, 1, 1))
            result = gatv2_attention(k * x, x_dst, x.new_ones(1, 1), graph, value=x, **options)
        return (result[0][..., 0, 0], result[1][..., 0], graph) if options else result[..., 0, 0]

    return run


def assert_equals(tensor, expected):
    torch.testing.assert_close(tensor.cpu().float(), torch.tensor(expected).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [4, 0, 0]),
        ({"k": 1}, [5.9281, 0, 0]),
        ({"k": 1, "x": [1e3, 2e3, 6e3]}, [6000, 0, 0]),
        ({"k": -1, "x": [1e3, 2e3, 6e3]}, [2000, 0, 0]),
        ({"x": [[1.0, 2, 6], [2, 4, 12]]}, [[4, 0, 0], [8, 0, 0]]),
        ({"edges": [[], []]}, [0, 0, 0]),
        ({"edges": [[], []], "loops": True}, [1, 2, 6]),
        ({"edges": [[], []], "x": [], "nodes": 0}, []),
        ({"edges": [[1, 1, 2], [0, 0, 0]]}, [3.3333, 0, 0]),
        ({"edges": [[0, 0, 2], [0, 0, 0]], "loops": True}, [3.5, 2, 6]),
        ({"nodes": (3, 2), "loops": True}, [3, 2]),
    ],
)
def test_output(attend, arguments, expected):
    assert_equals(attend(**arguments), expected)


def test_no_edges_give_zero_gradients(attend):
    x = torch.tensor([1.0, 2, 6], requires_grad=True)
    attend(x, edges=[[], []], k=1).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_attention_is_in_the_callers_order_with_loops_last(attend):
    _, weights, graph = attend(edges=[[0, 1, 2], [0, 0, 0]], loops=True, return_attention=True)
    assert graph.edge_index.tolist() == [[1, 2, 0, 1, 2], [0, 0, 0, 1, 2]]
    assert_equals(weights, [1 / 3, 1 / 3, 1 / 3, 1, 1])


def test_returned_weights_show_dropout(attend):
    x = torch.tensor([1.0, 2, 6]).expand(12, 3)
    out, weights, _ = attend(x, dropout=0.5, return_attention=True)
    assert weights.unique().tolist() == [0, 1]
    assert_equals(out[:, 0], (weights.cpu() @ x[0, 1:]).tolist())


def test_dropout_of_one_drops_everything(attend):
    out, weights, _ = attend(dropout=1, return_attention=True)
    assert (out.tolist(), weights.tolist()) == ([0, 0, 0], [0, 0])


def test_first_and_second_derivative(attend):
    x = torch.tensor([1.0, 2, 6], requires_grad=True)
    assert_equals(torch.autograd.grad(attend(x, k=1)[0], x)[0], [0, -0.0527, 1.0527])
    (first,) = torch.autograd.grad(attend(x, k=1)[0], x, create_graph=True)
    assert_equals(torch.autograd.grad(first[-1], x)[0], [0, 0.0328, -0.0328])


@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_are_summed_in_float32(attend, dtype):
    count = 70_000
    edges = torch.stack([torch.arange(count), torch.zeros(count, dtype=torch.long)])
    assert attend(torch.ones(count, dtype=dtype), edges, (count, 1)).tolist() == [1]


@pytest.mark.native
@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.quick_on_arm
def test_every_half_is_read_and_rounded_as_torch_does(target, dtype, width):
    value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1, width).to(target.device)
    graph = Graph.from_edge_index(torch.arange(len(value), device=target.device).expand(2, -1), len(value))
    for factor in (1.0, 1.5, 0.3):
        weight = torch.full((len(value), 1), factor, device=target.device)
        out = gat_attention(value, None, None, graph, edge_weight=weight)
        torch.testing.assert_close(out, (value.float() * factor).to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.native
def test_more_than_two_to_the_31_elements(target):
    nodes, heads, width = 2**21 + 3, 4, 256
    # Only the last rows are touched, so the rest takes address space and no memory.
    value = torch.empty(nodes, heads, width, dtype=torch.float16, device=target.device)
    value[-2:] = torch.randn(2, heads, width)
    edges = torch.tensor([[nodes - 2, nodes - 1], [0, 1]], device=target.device)
    assert torch.equal(gat_attention(value, None, None, Graph.from_edge_index(edges, (nodes, 2))), value[-2:])
