import pytest
import torch
from torch.testing import assert_close

from fastgat import Graph, nn
from fastgat.graph import adjacency_graph, packing

ALLOWED = torch.ones(35, 35).tril().bool()


def additive(allowed, fill, dtype=torch.float32):
    return torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, fill)


def pairs(adj):
    return Graph.from_adjacency(adj)._structure.to_dense()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_native", [True, False], ids=["c++", "as-on-a-gpu"])
def test_an_additive_mask_has_the_edges_that_it_allows(dtype, is_native, monkeypatch):
    if not is_native:
        monkeypatch.setattr(packing, "cpu_module", None)
    last_blocked = torch.arange(35 * 35).view(35, 35) < 35 * 35 - 1
    batch = torch.stack([ALLOWED, torch.ones_like(ALLOWED), torch.zeros_like(ALLOWED)])
    lowest = torch.finfo(dtype).min
    for fill in (-torch.inf, lowest, max(-1e9, lowest), -1e4):
        for allowed in (ALLOWED, last_blocked, batch):
            mask = additive(allowed, fill, dtype)
            assert torch.equal(pairs(mask), allowed)
            assert torch.equal(pairs(mask.mT), allowed.mT)


def test_sums_products_and_integers_are_masks_too():
    padding = (torch.arange(35) < 30).expand(35, 35)
    assert torch.equal(pairs(additive(ALLOWED, -1e4) + additive(padding, -1e4)), ALLOWED & padding)
    assert torch.equal(pairs((1 - ALLOWED.float()) * -1e9), ALLOWED)
    assert torch.equal(pairs((1 - ALLOWED.long()) * -10000), ALLOWED)


def test_negative_weights_are_edges():
    for weights in ([[0, -1], [-300, 0.0]], [[0, -2e4], [5, 0.0]]):
        assert pairs(torch.tensor(weights)).tolist() == [[False, True], [True, False]]


def test_layers_read_it_eagerly_and_compiled():
    layer, x = nn.GraphAttention(4, 3), torch.randn(35, 4)
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert_close(run(x, additive(ALLOWED, -torch.inf)), layer(x, ALLOWED))


def test_drop_ins_read_it_as_their_originals_do():
    assert torch.equal(adjacency_graph(additive(ALLOWED, -torch.inf), 35, 35)._structure.to_dense(), ~ALLOWED)


def test_what_is_ambiguous_is_said():
    mask = additive(ALLOWED, -torch.inf)
    with pytest.raises(ValueError, match="edge_bias"):
        Graph.from_adjacency(mask + torch.rand(35, 35))
    with pytest.raises(ValueError, match="additive mask"):
        Graph.from_adjacency(mask.to_sparse())


@pytest.mark.parametrize(
    "read", [Graph.from_adjacency, lambda adj: nn.GraphAttention(2, 2)(torch.ones(3, 2), adj)]
)
def test_a_float_mask_of_zeros_alone_is_refused_with_both_spellings(read):
    with pytest.raises(ValueError, match=r"`adj != 0`.*`mask == 0`"):
        read(torch.zeros(3, 3))
    read(torch.zeros(3, 3) != 0), read(torch.zeros(3, 3) == 0)
