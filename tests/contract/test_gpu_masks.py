"""What only the GPU backends do with a dense graph: packing it, filling empty rows, and walking its bits."""

import pytest
import torch
from torch.testing import assert_close

from fastgat import Graph, use_backend
from fastgat.backends import mask_packing, selection
from fastgat.backends.self_check.trials import Mismatch
from fastgat.compat import pygat
from fastgat.graph import packing
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from tests.compat import plain_pygat
from tests.contract.test_aggregate import every_reduction
from tests.contract.test_aggregate import make as make_aggregation
from tests.contract.test_dense_masks import random_mask
from tests.contract.test_edge_terms import with_features
from tests.problems import assert_matches_reference, make_problem


@pytest.fixture(autouse=True)
def packed(target, monkeypatch):
    """The entries of each launch of the packing kernel. In emulation it also takes CPU tensors."""
    if target.backend == "cpu":
        pytest.skip("the CPU knows its empty rows, and has a packing of its own")
    backend, launches = selection.backend(target.backend), []
    pack = backend.pack
    monkeypatch.setattr(backend, "pack", lambda *given: launches.append(given[1]) or pack(*given))
    monkeypatch.setattr(packing, "cpu_module", None)
    monkeypatch.setattr(packing, "_is_for_a_gpu", packing._has_a_test)
    return launches


def odd_entries(dtype, *shape):
    """Zeros, and numbers at the edges of what counts as positive."""
    if dtype.is_floating_point:
        tiny = torch.finfo(dtype).smallest_normal / 2
        numbers = [0, -0.0, 0, tiny, -tiny, 1, -1, torch.inf, -torch.inf, torch.nan]
    else:
        numbers = [0, 1] if dtype == torch.bool else [0, 0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    entries = torch.tensor(numbers, dtype=dtype)[torch.randint(len(numbers), shape)]
    entries[..., 1, :] = 0
    return entries


@pytest.mark.parametrize("dtype", [*packing._FLOAT_BITS, *packing._INTEGERS], ids=str)
@pytest.mark.parametrize(("positive", "loops"), [(False, True), (True, False)])
def test_an_adjacency_is_packed_in_one_kernel(target, packed, dtype, positive, loops):
    wide, tall = odd_entries(dtype, 2, 5, 290), odd_entries(dtype, 3, 35).t()
    for adj in (wide.to(target.device), tall.to(target.device)):
        expected = adj > 0 if positive else adj != 0
        expected |= torch.eye(*adj.shape[-2:], dtype=torch.bool, device=adj.device) & loops
        bits = packing.pack(adj, positive, loops=loops)
        assert torch.equal(Mask.from_stored(bits, adj.shape[-1], adj.shape[-2]).to_dense(), expected)
    assert {wide.numel(), tall.numel()} <= {entries.numel() for entries in packed}


def test_an_additive_mask_gets_its_loops_last(target):
    allowed = torch.rand(7, 7, device=target.device) < 0.3
    graph = Graph.from_adjacency(torch.where(allowed, 0, -torch.inf), self_loops=True)
    assert torch.equal(graph._structure.to_dense(), allowed.fill_diagonal_(True))


@pytest.mark.parametrize("columns", [1, 32, 290])
def test_packing_fills_empty_rows_as_torch_does(target, columns):
    adj = odd_entries(torch.float32, 2, 5, columns).to(target.device)
    expected = Graph.from_adjacency(adj > 0)._structure.filling_empty_rows()
    assert expected.is_level[:, 1].all() and expected.to_dense()[:, 1].all()
    assert_close(packing.pack_filling_empty_rows(adj, True), (expected.bits, expected.is_level))


@pytest.mark.parametrize("fills", [False, True])
def test_the_self_check_tells_a_wrong_packing(target, monkeypatch, fills):
    backend, device = selection.backend(target.backend), torch.device(target.device)
    mask_packing._trial(4, fills, device, target.backend)
    pack = backend.pack
    monkeypatch.setattr(backend, "pack", lambda rule, *tensors: pack((*rule[:2], 0), *tensors))
    with pytest.raises(Mismatch, match="packed wrongly"):
        mask_packing._trial(4, fills, device, target.backend)


@pytest.mark.parametrize("lead", [(), (2, 1), (1, 1)], ids=str)
def test_filled_rows_match_the_reference(target, lead):
    graph = mask_graph(random_mask(*lead, 9, 37, device=target.device)._structure.filling_empty_rows())
    assert_matches_reference(make_problem(graph, 1, 3, batch=(2, 2), dropout=0.3, return_attention=True))


@pytest.mark.parametrize("form", [torch.clone, Graph.from_adjacency], ids=["tensor", "graph"])
@pytest.mark.parametrize("is_changed", [False, True], ids=["stock", "changed"])
def test_pygats_empty_rows_attend_to_all_nodes(target, form, is_changed):
    """Also in a second derivative, and in a last layer whose changed submodule keeps it off that path."""
    stock = plain_pygat.GAT(5, 3, 4, 0.0, 0.2, 2).to(target.device, torch.float64)
    ours = pygat.GAT(5, 3, 4, 0.0, 0.2, 2).to(target.device, torch.float64)
    ours.load_state_dict(stock.state_dict())
    if is_changed:
        ours.out_att.leakyrelu = torch.nn.Tanh()
    x, adj = torch.randn(9, 5).double().to(target.device), (torch.rand(9, 9) < 0.3).to(target.device)
    adj[[2, 8]] = False

    def results(model, adj):
        leaves = list(model.parameters())
        out = model(x, adj)
        first = torch.autograd.grad(out[:, 0].sum(), leaves, retain_graph=True)
        (slope,) = torch.autograd.grad(out[:, 1].sum(), leaves[0], create_graph=True)
        return out, first, torch.autograd.grad(slope.square().sum(), leaves[0])

    with use_backend("reference"):
        expected = results(ours if is_changed else stock, adj)
    assert_close(results(ours, form(adj)), expected)


@pytest.fixture
def no_listing(monkeypatch):
    """Fails a test in which the host lists a mask's edges for the kernels, which would wait for them."""
    monkeypatch.setattr(Mask, "structure", lambda mask: pytest.fail("a mask's edges were listed"))


def long_masks(target):
    """Masks whose rows, and then whose columns, are so long that they are cut. Some chunks have no edge."""
    length = 140 if target.backend == "triton" and target.is_slow else 790
    adj = torch.rand(2, 3, length) < 0.1
    adj[0, 0, :-30] = adj[0, 1, 30:] = adj[1, 2] = False
    adj[1, 0, 2:] = True
    return [Graph.from_adjacency(own.to(target.device)) for own in (adj, adj.mT)]


@every_reduction
def test_aggregation_over_a_masks_long_rows(target, no_listing, reduce):
    for graph in long_masks(target):
        assert_matches_reference(make_aggregation(graph, 4, reduce, True, (2,)))


def test_gatv2_features_on_a_mask_for_each_sample(target, no_listing):
    assert_matches_reference(with_features(random_mask(2, 9, 35, device=target.device), batch=(2,)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_pass_sees_the_same_dot_products(target, no_listing, dtype):
    """Rows have one edge, and scores are so large that their last bit would change a weight by percents."""
    graph = Graph.from_adjacency(torch.eye(37, dtype=torch.bool, device=target.device))
    problem = make_problem(graph, 1, 40, score="dot", dtype=dtype, scale=1e6)
    value = problem.tensors["value"].requires_grad_()
    (out,) = problem()
    upstream = torch.randn_like(out)
    assert torch.equal(out, value)
    assert torch.equal(torch.autograd.grad(out, value, upstream)[0], upstream)
