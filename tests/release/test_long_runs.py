"""Very long runs, very large tensors, and other processes."""

import multiprocessing
import os

import pytest
import torch

from fastgat import Graph, gat_attention
from fastgat.nn import GraphAttention, GraphAttentionV2
from tests.problems import make_problem, random_edges, random_graph

psutil = pytest.importorskip("psutil")


def test_memory_is_flat_over_ten_thousand_steps():
    layers = [GraphAttention(4, 8, 2, dropout=0.5), GraphAttentionV2(4, 8, 2)]
    x, process = torch.randn(30, 4), psutil.Process(os.getpid())

    def resident_after(steps):
        for step in range(steps):
            graph = random_edges(30, 30, 90) if step % 3 else torch.rand(30, 30) < 0.2
            layers[step % 2](x, graph).sum().backward()
        return process.memory_info().rss

    before = resident_after(500)
    # 100 bytes a step, which is less than one tensor's own structure.
    assert resident_after(10_000) - before < 1_000_000


def test_a_spawned_worker_gets_the_same_bits():
    problem = make_problem(random_graph(50, 40, 600), 8, 8)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(gat_attention, (), {**problem.tensors, "graph": problem.graph})
        assert torch.equal(result.get(120), problem()[0])


def test_the_last_rows_of_more_than_two_to_the_31_elements():
    nodes, last, heads, width = 2**23 + 9, 9, 8, 32
    if psutil.virtual_memory().available < 7 << 30:
        pytest.skip("needs 7 GiB of free memory")
    edges = random_edges(last, last, 30)
    small = make_problem(Graph.from_edge_index(edges, last), heads, width, dtype=torch.bfloat16)
    upstream = torch.randn(last, heads, width).bfloat16()

    def step(graph, value, score_src, score_dst):
        leaves = [tensor.requires_grad_() for tensor in (value, score_src, score_dst)]
        out = gat_attention(*leaves, graph)
        return [result[-last:].clone() for result in (out, *torch.autograd.grad(out, leaves, upstream))]

    def enlarged(tensor):
        result = tensor.new_empty((nodes, *tensor.shape[1:]))  # untouched pages take no memory
        result[-last:] = tensor
        return result

    value, score_src, score_dst = small.tensors.values()
    huge = Graph.from_edge_index(edges + torch.tensor([[nodes - last], [0]]), (nodes, last))
    found = step(huge, enlarged(value), enlarged(score_src), score_dst)
    torch.testing.assert_close(found, step(small.graph, value, score_src, score_dst), atol=0, rtol=0)
