"""`Graph.from_batch`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastgat import Graph, dot_attention
from tests.nn.helpers import assert_same_with_gradients, leaf


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    "ids", [[], [0], [0, 0, 0], [0, 0, 1, 2, 2, 2], [3, 3, 7, 2**31 - 1], [2, 0, 2, 1, 0, 2], [5, 4, 3]]
)
def test_its_edges_are_the_pairs_within_each_graph_row_by_row(ids, dtype):
    batch = torch.tensor(ids, dtype=dtype).repeat_interleave(2)[::2]
    graph = Graph.from_batch(batch)
    assert_close(graph.edge_index, (batch[:, None] == batch).nonzero().t().flip(0))
    assert (graph.num_src, graph.num_dst) == (len(ids), len(ids)) and graph.targets_are_sources


def test_attention_stays_within_each_graph():
    batch = torch.randint(6, (70,)) * 3
    rows = [leaf(70, 2, 5) for _ in range(3)]
    expected = F.scaled_dot_product_attention(*[t.transpose(0, 1) for t in rows], batch[:, None] == batch)
    assert_same_with_gradients(dot_attention(*rows, Graph.from_batch(batch)), expected.transpose(0, 1), rows)


def test_a_large_graph_does_not_pad_the_others():
    assert Graph.from_batch(torch.arange(-299, 5001).clamp(min=0)).num_edges == 300**2 + 5000


@pytest.mark.parametrize(
    ("batch", "error", "words"),
    [
        (None, TypeError, "batch must be an int32 or int64 tensor"),
        (torch.zeros(3), TypeError, "batch must be an int32 or int64 tensor"),
        (torch.zeros(3, 1, dtype=torch.long), ValueError, r"batch must be a dense tensor of shape \[N\]"),
        (torch.zeros(3, dtype=torch.long, device="meta"), ValueError, "batch is on the meta device"),
        (torch.tensor([0, -1, 1]), ValueError, r"batch\[1\] is -1"),
        (torch.zeros(50_000, dtype=torch.long), ValueError, "2,500,000,000 edges"),
    ],
)
def test_bad_input_is_named(batch, error, words):
    with pytest.raises(error, match=words):
        Graph.from_batch(batch)
