"""The paths of the Triton kernels that the contract suite's small problems miss."""

import pytest
import torch

import fastgat
from fastgat import Graph
from fastgat.backends import memory
from fastgat.backends.triton import launch, scratch, tuning, vendors
from fastgat.backends.triton.dense import kernels as tiles
from fastgat.backends.triton.dense.listing import listed
from fastgat.backends.triton.support import is_interpreted, missing
from fastgat.graph import plan
from tests.contract.test_aggregate import make
from tests.contract.test_edge_terms import with_features
from tests.problems import (
    TERMS,
    Problem,
    assert_matches_reference,
    every_score,
    hub_graph,
    make_problem,
    random_graph,
)

pytestmark = [
    pytest.mark.skipif(bool(missing("cpu") and missing("cuda")), reason="needs a GPU or TRITON_INTERPRET=1"),
    pytest.mark.parametrize("target", ["triton"], indirect=True),
]


def banded(device):
    """Three by three tiles, the last ones partial. Four of them are empty, among them a whole column."""
    adj = torch.rand(70, 67) < 0.3
    adj[:, 32:64] = adj[32:64, :32] = False
    return Graph.from_adjacency(adj.to(device))


@pytest.mark.parametrize("score", ["gat", "gatv2"])
def test_several_tiles_each_way(target, score):
    options = {"terms": TERMS, "dropout": 0.3, "return_attention": True}
    assert_matches_reference(make_problem(banded(target.device), 1, 3, score=score, **options))


@pytest.mark.skipif(not is_interpreted(), reason="counts calls in the interpreter")
def test_empty_tiles_are_skipped(target, monkeypatch):
    visits, pairs_of = [], tiles.pairs_of
    monkeypatch.setattr(tiles, "pairs_of", lambda *args: visits.append(1) or pairs_of(*args))
    make_problem(banded(target.device), 1, 3, terms=["edge_bias"], return_attention=True).differentiate()
    assert len(visits) == 5 * 5  # tiles with edges, times passes


@pytest.mark.parametrize(
    ("score", "width", "channels"),
    [("gat", 1030, None), ("gatv2", 3, 1030), ("gatv2", 1030, 2), ("dot", 3, 1030)],
)
def test_a_head_wider_than_a_program(target, score, width, channels):
    graph = random_graph(3, 2, 3, target.device)
    options = {"score": score, "channels": channels, "terms": TERMS, "return_attention": True}
    assert_matches_reference(make_problem(graph, 1, width, **options))


def test_the_key_may_be_the_value(target):
    problem = make_problem(random_graph(device=target.device), 2, 8, score="dot")
    query, key = (problem.tensors[name].requires_grad_() for name in ("query", "key"))
    results = []
    for value in (key, key.clone()):
        (out,) = problem(value=value)
        results.append((out, *torch.autograd.grad(out.square().sum(), (query, key))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("score", "nodes"), [("gat", 4), ("gat", 40), ("gatv2", 4), ("dot", 4)])
def test_results_may_be_columns_of_a_wider_matrix(target, score, nodes, monkeypatch):
    """With 4 nodes GAT saves its sums. No other result has as many rows as there are nodes, and 3 heads."""
    allocate, matrices = memory.allocate, []

    def among_columns(like, shape, dtype, zeroed=False):
        if tuple(shape[:3]) != (2, nodes, 3):
            return allocate(like, shape, dtype, zeroed)
        matrices.append(allocate(like, (2, nodes, torch.Size(shape[2:]).numel() + 3), dtype))
        return matrices[-1][..., 1:-2].view(shape)

    monkeypatch.setattr(memory, "allocate", among_columns)
    assert_matches_reference(
        make_problem(hub_graph([130], nodes, target.device), 3, 4, score=score, batch=(2,))
    )
    assert len(matrices) == 4  # the output, and the gradients of value, src and dst
    assert all(matrix[..., [0, -2, -1]].isnan().all() for matrix in matrices)


@pytest.mark.skipif(not is_interpreted(), reason="a GPU has one size of warp")
def test_the_tiles_of_warps_of_64_threads(target, monkeypatch):
    monkeypatch.setattr(vendors, "warp_size", lambda device_index: 64)
    assert_matches_reference(make_problem(hub_graph([130], 9), 8, 8, score="gatv2"))


def with_edge_attr(graph, heads, width, features, score, **options):
    if score == "gatv2":
        return with_features(graph, heads, width, features, **options)
    return make_problem(graph, heads, width, score="dot", features=features, terms=["edge_term"], **options)


@pytest.mark.parametrize("score", ["gatv2", "dot"])
@pytest.mark.parametrize(("heads", "width", "features"), [(9, 5, 2), (2, 35, 2), (2, 3, 35)])
def test_edge_features_in_several_blocks_of_heads_and_pieces(
    target, score, heads, width, features, monkeypatch
):
    monkeypatch.setattr(tuning, "chosen", lambda: tuning.parse("warp_row=32,max_warps=1"))
    graph = random_graph(3, 3, 7, target.device)
    assert_matches_reference(with_edge_attr(graph, heads, width, features, score, return_attention=True))


@pytest.mark.parametrize("score", ["gatv2", "dot"])
def test_edge_features_on_hubs_with_fewer_programs_than_tiles(target, score, monkeypatch):
    monkeypatch.setattr(scratch, "MAX_SHARES", 4)
    assert_matches_reference(with_edge_attr(hub_graph([130], 20, target.device), 2, 4, 2, score, batch=(2,)))


@pytest.mark.parametrize("wanted", ["x_src", "edge_attr", "edge_key"])
def test_one_gradient_of_gatv2_with_features_alone_has_the_same_bits(target, wanted):
    problem, grads = with_features(random_graph(device=target.device), features=2), []
    for names in ([wanted], problem.tensors):
        leaves = {name: problem.tensors[name].clone().requires_grad_() for name in names}
        grads += torch.autograd.grad(problem(**leaves)[0].square().sum(), leaves[wanted])
    assert torch.equal(*grads)


def test_a_masks_hubs_with_edge_features(target):
    """With `edge_attr` the dot product walks a mask's edges, whose ids are not their positions."""
    adj = torch.rand(2, 140, device=target.device) < 0.1
    adj[1, 3:] = True
    options = {"terms": TERMS, "dropout": 0.3, "return_attention": True}
    graph = Graph.from_adjacency(adj)
    assert listed(graph._structure, False).plan[-2:, 3].tolist() == [0, 2]  # only the second row is cut
    assert_matches_reference(make_problem(graph, 1, 3, score="dot", **options))


@pytest.mark.parametrize(("width", "channels"), [(3, 70), (70, 2)])
def test_a_head_wider_than_a_tile(target, width, channels):
    graph = Graph.from_adjacency(torch.rand(4, 5, device=target.device) < 0.7)
    assert_matches_reference(make_problem(graph, 1, width, score="gatv2", channels=channels))


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_aggregating_more_features_than_a_program_holds(target, reduce):
    assert_matches_reference(make(random_graph(3, 2, 5, target.device), 1030, reduce, True))


def test_the_first_largest_wins_across_a_hubs_chunks(target):
    chunk = plan.chunk_length()
    # A step of the merge takes at most eight chunks, so nine need a second one.
    degree = 9 * chunk + 5
    sources = torch.arange(degree, device=target.device)
    graph = Graph.from_edge_index(torch.stack([sources, sources * 0]), (degree, 1))
    value = torch.zeros(degree, 3, device=target.device)
    value[[chunk, -1], 0], value[[2 * chunk, -1], 1], value[:, 2] = 7, torch.nan, -torch.inf
    value[3, 1] = torch.inf
    out = fastgat.aggregate(value.requires_grad_(), graph, reduce="max")
    torch.testing.assert_close(out, value.new_tensor([[7, torch.nan, -torch.inf]]), equal_nan=True)
    (grad,) = torch.autograd.grad(out, value, torch.ones_like(out))
    assert grad.t().nonzero().tolist() == [[0, chunk], [1, 2 * chunk], [2, 0]]


def test_more_samples_and_heads_than_a_grid_holds(target, monkeypatch):
    monkeypatch.setattr(launch, "MAX_GRID", 2)
    problem = make_problem(random_graph(2, 2, 3, target.device), 3, 130, batch=(3,), dropout=0.3)
    assert_matches_reference(problem)


@every_score
def test_a_long_row_needs_no_plan(target, score, monkeypatch):
    monkeypatch.setattr(plan, "DEVICES", set())
    graph = hub_graph([140], 4, target.device)
    assert graph._structure.by_dst.num_chunks == 0
    assert_matches_reference(make_problem(graph, 2, 3, score=score))


@every_score
def test_hubs_among_targets_alone_and_among_sources_alone(target, score):
    star = torch.stack([torch.arange(140) % 9, torch.zeros(140, dtype=torch.int64)]).to(target.device)
    for edges in (star, star.flip(0)):
        assert_matches_reference(make_problem(Graph.from_edge_index(edges, 9), 1, 3, score=score, batch=(2,)))


@pytest.mark.parametrize("setting", tuning.SWEEP)
def test_every_setting_of_the_sweep(target, setting, monkeypatch):
    monkeypatch.setattr(tuning, "chosen", lambda: tuning.parse(setting))
    assert_matches_reference(make_problem(hub_graph([130], 4, target.device), 5, 20, score="gatv2"))
    options = {"dtype": torch.bfloat16, "terms": ["edge_bias"], "return_attention": True}
    assert_matches_reference(make_problem(banded(target.device), 1, 40, **options))


def one_target(device, dtype, scores, values):
    """All pairs of one target and some sources, with one head of width 1."""
    tensors = {"value": values[:, None, None], "score_src": scores[:, None], "score_dst": torch.zeros(1, 1)}
    return Problem(None, {name: tensor.to(device, dtype) for name, tensor in tensors.items()})


def test_tiles_keep_weights_below_the_range_of_float16(target):
    """All of the result comes from weights of 2^-29, which float16 rounds to 0."""
    scores, values = torch.full((30,), -100.0), torch.full((30,), 6e4)
    scores[0] = values[0] = 0
    (out,) = one_target(target.device, torch.float16, scores, values)()
    assert out.item() == pytest.approx(
        ((0.2 * scores.double()).softmax(0) @ values.double()).item(), rel=2**-10
    )


@pytest.mark.parametrize("extra", ["edge_weight", "dropout"])
def test_tiles_scale_no_weight_beyond_the_range_of_float16(target, extra):
    problem = make_problem(
        banded(target.device), 1, 3, dtype=torch.float16, terms=["edge_weight"], dropout=0.9
    )
    problem.tensors["value"] /= 1024
    weight = problem.tensors.pop("edge_weight")
    if extra == "edge_weight":
        problem.tensors["edge_weight"] = weight * 256
    assert_matches_reference(problem)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_tiles_keep_more_of_a_weight_than_one_half_holds(target, dtype):
    """The two terms nearly cancel, so rounding a weight to a half would change the result by percents."""
    scores, values = torch.tensor([0, -3 / 256]), torch.tensor([-1.0, 1.0])
    problem = one_target(target.device, dtype, scores, values)
    (out,) = problem()
    expected = (0.2 * scores.double()).softmax(0) @ values.double()
    assert out.item() == pytest.approx(expected.item(), rel=2 * torch.finfo(dtype).eps)


# Triton's interpreter computes with NumPy, which warns of the NaN that this test makes.
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_tiles_pass_on_an_infinite_half(target, dtype):
    (out,) = one_target(target.device, dtype, torch.zeros(2), torch.tensor([torch.inf, 1]))()
    assert out.item() == torch.inf
