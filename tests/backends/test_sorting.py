"""All-pairs GAT by sorting, on the CPU and on a GPU if there is one."""

import pytest
import torch
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.backends import memory, sorting
from fastgat.backends.interface import Call, Inputs, Options
from fastgat.backends.sorting import scan
from fastgat.graph.mask import Mask
from tests.problems import DTYPES, Problem, assert_matches_reference, make_problem

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture
def sorts(monkeypatch):
    """Lists the passes that sort, each of which makes one `Scratch`. Fresh results are full of NaN."""
    made, scratch, allocate = [], sorting.Scratch, memory.allocate
    monkeypatch.setattr(sorting, "Scratch", lambda *given: made.append(1) or scratch(*given))

    def poisoned(like, shape, dtype, zeroed=False):
        tensor = allocate(like, shape, dtype, zeroed)
        return tensor if zeroed else tensor.fill_(torch.nan)

    monkeypatch.setattr(memory, "allocate", poisoned)
    return made


@pytest.fixture(params=DEVICES)
def all_pairs(request, sorts):
    """Makes problems, which are sorted however small they are."""

    def make(num_src=37, num_dst=23, *sizes, **options):
        graph = Graph.from_adjacency(torch.ones(num_dst, num_src, device=request.param))
        problem = make_problem(graph, *sizes, **options)
        problem.graph = None
        return problem

    with sorting.forced(True):
        yield make
    assert sorts


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("slope", [0.2, 0.0, 1.0, -0.5])
@pytest.mark.parametrize("scores", ["normal", "tied", "hundreds", "shifted"])
def test_matches_the_reference(all_pairs, dtype, slope, scores):
    problem = all_pairs(dtype=dtype, negative_slope=slope)
    for name, sign in (("score_src", 1), ("score_dst", -1)):
        score = problem.tensors[name]
        # Rounding gives equal scores, both zeros, and pairs exactly on the kink.
        changed = {"tied": score.round(), "hundreds": score * 300, "shifted": score + 500 * sign}
        problem.tensors[name] = changed.get(scores, score)
    assert_matches_reference(problem)


@pytest.mark.parametrize(
    ("num_src", "num_dst", "heads", "width"),
    [
        (1, 1, 1, 1),
        (1, 40, 2, 3),
        (40, 1, 2, 3),
        (15, 16, 1, 16),
        (255, 256, 2, 7),
        (4100, 9, 1, 2),
        (9, 5, 2, 0),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_sizes_around_the_blocks(all_pairs, num_src, num_dst, heads, width, dtype):
    assert_matches_reference(all_pairs(num_src, num_dst, heads, width, dtype=dtype))


@pytest.mark.parametrize("groups", [1, 2, 7])
def test_batches_give_the_same_bits_in_any_grouping(all_pairs, monkeypatch, groups):
    problem = all_pairs(batch=(5, 1))
    assert_matches_reference(problem)
    whole = problem.differentiate()
    for name in ("_CPU_ELEMENTS", "_GPU_ELEMENTS"):
        monkeypatch.setattr(sorting, name, groups * 37 * 6)
    assert_close(problem.differentiate(), whole, atol=0, rtol=0)


@pytest.mark.parametrize("absent", ["score_src", "score_dst"])
def test_strided_values_and_a_missing_score(all_pairs, absent):
    problem = all_pairs(23, 23, batch=(2,))
    problem.tensors[absent] = None
    problem.tensors["value"] = problem.tensors["value"].transpose(0, 1).contiguous().transpose(0, 1)
    assert_matches_reference(problem)


def test_minus_infinity_removes_a_source_or_empties_a_row(all_pairs):
    problem = all_pairs()
    problem.tensors["score_src"][::3] = problem.tensors["score_src"][:, 1] = -torch.inf
    problem.tensors["score_dst"][4] = -torch.inf
    assert_matches_reference(problem)
    results = problem.differentiate()
    assert not results["out"][4].any() and not results["out"][:, 1].any()
    assert not results["d_value"][::3].any()


@pytest.mark.parametrize("name", ["value", "score_src", "score_dst"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_number_shows_where_it_does_in_the_reference(all_pairs, name, bad):
    problem = all_pairs(batch=(2,), dtype=torch.float64)
    problem.tensors[name][1, 5, 2] = bad
    ours = problem.differentiate()
    with fastgat.use_backend("reference"):
        plain = problem.differentiate()
    assert not plain["out"].isfinite().all()
    assert_close(*({k: t.nan_to_num(1e9, 1e9, 1e9) for k, t in found.items()} for found in (ours, plain)))


def test_any_thread_count_gives_the_same_bits(all_pairs):
    problem = all_pairs(1, 1)
    device, threads = problem.tensors["value"].device, torch.get_num_threads()
    shapes = {"value": (20_011, 2, 19), "score_src": (20_011, 2), "score_dst": (17_003, 2)}
    problem.tensors = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    expected = problem.differentiate()
    torch.set_num_threads(threads + 2)
    try:
        assert_close(problem.differentiate(), expected, atol=0, rtol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("device", DEVICES)
def test_sums_of_many_rows_keep_their_precision(device):
    count = 300_000
    rows = torch.full((1, count + 1, 1), 0.1, device=device)
    rows[:, -1] = 0
    order, ones = torch.arange(count, device=device)[None], torch.ones(1, 2, count, device=device)
    sums = scan.SplitSums(rows, ones, order, scan.Scratch(rows.device, rows.dtype)).each(order, ones)[
        0, :, :, 0
    ]
    exact = torch.stack([order[0], count - order[0]], 1) * rows[0, 0].double()
    assert_close(sums.double(), exact, atol=0, rtol=4 * torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("device", DEVICES)
def test_more_pairs_than_any_tensor_could_hold(device):
    """Ten billion pairs. Only a few targets get an upstream gradient, so the reference can follow."""
    nodes, few = 100_000, torch.arange(0, 100_000, 9973, device=device)
    value, src, dst = (torch.randn(nodes, 1, *d, device=device, requires_grad=True) for d in ((3,), (), ()))
    upstream = torch.randn(len(few), 1, 3, device=device)
    out = fastgat.gat_attention(value, src, dst)[few]
    with fastgat.use_backend("reference"):
        exact = fastgat.gat_attention(value.double(), src.double(), dst[few].double()).float()
    results = [(o, *torch.autograd.grad(o, (value, src, dst), upstream)) for o in (out, exact)]
    for ours, truth in zip(*results, strict=True):
        assert (ours - truth).abs().max() < 1e-5 * truth.abs().max()


def test_compiled_code_sorts_exactly_the_large_calls(sorts):
    torch.compiler.reset()
    compiled = torch.compile(fastgat.gat_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes, expected in ((11, 0), (20_000, 2)):
        leaves = [torch.randn(nodes, 2, *d, requires_grad=True) for d in ((3,), (), ())]
        ours = compiled(*leaves)
        ours = ours, torch.autograd.grad(ours.square().sum(), leaves)
        assert len(sorts) == expected
        eager = fastgat.gat_attention(*leaves)
        assert_close(ours, (eager, torch.autograd.grad(eager.square().sum(), leaves)), atol=0, rtol=0)


@sorting.forced(True)
def test_a_full_mask_on_the_cpu_is_sorted_and_one_with_a_hole_is_not(sorts):
    adj = torch.ones(2, 9, 40)
    assert_matches_reference(make_problem(Graph.from_adjacency(adj), batch=(2,)))
    adj[1, 8, 39] = 0
    assert_matches_reference(make_problem(Graph.from_adjacency(adj), batch=(2,)))
    assert len(sorts) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.3},
        {"negative_slope": 1.5},
        {"return_attention": True},
        {"score": "gatv2"},
        *({"terms": (term,)} for term in ("edge_term", "edge_bias", "edge_weight")),
    ],
    ids=str,
)
@sorting.forced(True)
def test_other_calls_are_not_sorted(sorts, options):
    problem = make_problem(Graph.from_adjacency(torch.ones(7, 9)), **options)
    Problem(None, problem.tensors, problem.options).differentiate()
    assert not sorts


@pytest.mark.parametrize(("num_src", "num_dst", "sorted_"), [(10**6, 10**6, True), (10**8, 2, False)])
def test_a_few_targets_do_not_pay_for_a_sort(num_src, num_dst, sorted_):
    inputs = Inputs(torch.zeros(()).expand(num_src, 4, 8), *[None] * 6)
    mask = Mask.all_pairs(num_src, num_dst, torch.device("cpu"))
    call = Call(inputs, mask, Options(1.0, 0.2, 0.0, True, False, "additive", "cpu"), None)
    assert sorting.KERNELS.applies(call)
    assert sorting.is_faster(call, True) == sorted_


@pytest.mark.parametrize("mean", [1000, -1000])
def test_a_mean_that_all_values_share_does_not_cancel(all_pairs, mean):
    problem = all_pairs()
    problem.tensors["value"] = (
        problem.tensors["value"] * 64
    ).round() / 64  # so that adding the mean is exact
    centred = problem.differentiate()
    problem.tensors["value"] += mean
    shifted = problem.differentiate()
    for name in ("d_score_src", "d_score_dst"):
        assert_close(shifted[name], centred[name])
