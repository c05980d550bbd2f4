"""The GPU backends pass their self-check, and fail it with a fault planted in any family of kernels."""

import contextlib
import importlib

import pytest
import torch

import fastgat
from fastgat import Graph
from fastgat.backends import cpu, selection, self_check
from fastgat.backends import request as requests
from tests.backends.planting import followed_by, plant, start_afresh
from tests.contract.conftest import TARGETS
from tests.contract.test_aggregate import make as make_aggregation
from tests.contract.test_layer import KINDS, by_formula, by_operator, differentiate, make_layer
from tests.problems import (
    TERMS,
    as_on_gpu,
    assert_matches_reference,
    every_score,
    make_problem,
    random_edges,
    random_graph,
)

pytestmark = [
    pytest.mark.parametrize(
        "target", [name for name in TARGETS if name in ("cuda", "triton")], indirect=True
    ),
    pytest.mark.filterwarnings("error:fastgat's"),
]
HUB = 3  # the target with most sources in the check's graphs


@pytest.fixture
def graph(target, monkeypatch):
    """It has no hub, so a fault in a hub can only be found by the check's own problem."""
    graph = random_graph(device=target.device)
    start_afresh(monkeypatch, target.backend)
    return graph


def mask_graph(graph, *batch):
    return Graph.from_adjacency(torch.rand(*batch, 6, 5, device=graph.device) < 0.5)


@contextlib.contextmanager
def failing(words):
    with pytest.raises(RuntimeError, match=f"failed its self-check .*{words}"):
        yield


@every_score
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_dense", [False, True], ids=["edges", "masks"])
@pytest.mark.redundant(
    "triton",
    "the contract has every dtype, and the check's inputs are the same for both backends",
    where=lambda score, dtype, is_dense: (score, dtype) != ("gatv2" if is_dense else "dot", torch.bfloat16),
)
def test_the_kernels_pass_with_every_option(graph, score, dtype, is_dense):
    options = {"terms": TERMS, "dropout": 0.5, "return_attention": True, "batch": (2,), "dtype": dtype}
    problem = make_problem(mask_graph(graph, 2) if is_dense else graph, 2, 3, score=score, **options)
    assert problem(**{name: t.requires_grad_() for name, t in problem.tensors.items()})[0].requires_grad


def in_a_hub(call, out):
    if call.structure.by_dst.num_chunks:
        out[..., HUB, :, :] *= 1.01


def with_saved_sums(call, d_out, d_attention, grads):
    if call.sums is not None:
        grads.dst.mul_(1.01)


def without_saved_sums(call, d_out, d_attention, grads):
    if call.sums is None:
        grads.src.mul_(1.01)


def in_dropout(call, out):
    out.mul_(1 - call.options.dropout)


# The kernel, its fault, the options of the call, and what the check names.
FAULTS = {
    "hubs": ("forward", in_a_hub, {"score": "gatv2"}, "result 0"),
    "saved sums": ("backward", with_saved_sums, {}, "gradient of dst"),
    "no saved sums": ("backward", without_saved_sums, {}, "gradient of src"),
    "dropout": ("forward", in_dropout, {"dropout": 0.5, "score": "dot"}, "result 0"),
    "weights": ("weights", lambda call, a: a[0].fill_(torch.nan), {"return_attention": True}, "result 1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_attention_kernel_fails(target, graph, monkeypatch, fault):
    kernel, spoil, options, words = FAULTS[fault]
    plant(monkeypatch, target.backend, kernel, spoil)
    with failing(words):
        assert_matches_reference(make_problem(graph, 2, 4, **options))


def test_a_wrong_kernel_for_edge_features_fails(target, graph, monkeypatch):
    def spoil(call, d_out, d_attention, grads):
        grads.src.mul_(1.01)

    plant(monkeypatch, target.backend, "backward", spoil)
    problem = make_problem(graph, 2, 4, score="dot", terms=TERMS)
    with failing("gradient of src .* edge_attr"):
        assert_matches_reference(problem)


def test_a_wrong_kernel_for_masks_fails(target, graph, monkeypatch):
    plant(monkeypatch, target.backend, "forward", lambda call, out: out.add_(call.options.is_dense / 100))
    with failing("result 0"):
        assert_matches_reference(make_problem(mask_graph(graph), 2, 4))


@pytest.mark.parametrize(("kernel", "words"), [("gather", "result 0"), ("edge_dots", "of edge_weight")])
def test_a_wrong_aggregation_kernel_fails(target, graph, monkeypatch, kernel, words):
    plant(
        monkeypatch, target.backend, kernel, lambda *arguments: arguments[1 + (kernel != "gather")].mul_(1.01)
    )
    with failing(words):
        assert_matches_reference(make_aggregation(graph, 4, "max", True))


@pytest.mark.native
@pytest.mark.parametrize("score", ["additive", "gatv2", "dot"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_every_kind_of_layer_passes(target, graph, score, kind, precision):
    tensors, edges, *rest = make_layer(score, kind, 2, 4, dropout=0.5)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    leaves = {name: t.to(target.device, dtype).requires_grad_() for name, t in tensors.items()}
    with torch.autocast(target.device, torch.bfloat16, enabled=precision == "autocast"):
        by_operator(leaves, edges, *rest)
    assert [variant for *_, variant in self_check.chosen if variant[0] == "layer"]


@pytest.mark.native
@pytest.mark.parametrize("score", ["additive", "gatv2", "dot"])
@pytest.mark.parametrize("num_dst", [5, 11])
def test_a_layer_on_a_mask_passes(target, graph, score, num_dst):
    tensors, _, spec, _ = make_layer(score, "bare", 2, 4, nodes=11)
    leaves = {name: t.to(target.device).requires_grad_() for name, t in tensors.items()}
    by_operator(leaves, torch.rand(num_dst, 11) < 0.5, spec, num_dst)
    assert [variant for *_, variant in self_check.chosen if variant[0] == "layer"]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_layer_with_a_wrong_kernel_fails(target, graph, monkeypatch, is_named):
    plant(monkeypatch, target.backend, "backward", with_saved_sums)
    problem = make_layer("additive", "bare", 2, 4, nodes=11, count=25)
    if not is_named:
        monkeypatch.setattr(requests.state, "blocks", ())  # leaves the fixture's `use_backend`
        monkeypatch.setattr(cpu, "missing", lambda device_type: "a GPU has no such successor")
    with failing("for layer") if is_named else pytest.warns(RuntimeWarning, match="self-check .*for layer"):
        found = differentiate(by_operator, problem, torch.float32, target.device)
        torch.testing.assert_close(
            found, differentiate(by_formula, problem, torch.float64), atol=1e-5, rtol=1e-5
        )


@pytest.mark.parametrize("kernel", range(3))
def test_a_wrong_kernel_that_builds_graphs_fails(target, graph, monkeypatch, kernel):
    spoil = [
        lambda work: work.keys[:2].copy_(work.keys[:2].flip(0)),
        lambda work, rows, side: rows.neighbor[:1].add_(1),
        lambda work, rows, side: rows.plan[0, 2].sub_(1),
    ][kernel]
    package = selection.backend(target.backend)
    kernels = [followed_by(own, spoil) if k == kernel else own for k, own in enumerate(package.SORT)]
    monkeypatch.setattr(package, "SORT", kernels)
    with as_on_gpu(), failing("sorted wrongly"):
        Graph.from_edge_index(random_edges(5, 5, 9).to(target.device), 5)


def test_the_next_backend_gives_the_right_result(target, graph, monkeypatch):
    monkeypatch.setattr(requests.state, "blocks", ())  # leaves the fixture's `use_backend`
    plant(monkeypatch, target.backend, "forward", lambda call, out: out.mul_(1.01))
    with pytest.warns(RuntimeWarning, match=f"{target.backend} backend failed its self-check"):
        assert_matches_reference(make_problem(graph, 2, 4))


@pytest.mark.parametrize("is_right", [False, True])
def test_the_engine_of_edge_programs_is_checked(target, graph, monkeypatch, is_right):
    if target.backend != "triton":
        pytest.skip("the engine is Triton's")
    engine = importlib.import_module("fastgat.backends.triton.program")
    spoil = lambda plan, tensors, *rest: is_right or tensors[4].mul_(1.01)  # noqa: E731
    monkeypatch.setattr(engine, "run", followed_by(engine.run, spoil))
    x = torch.randn(graph.num_src, 3, device=graph.device)
    with contextlib.nullcontext() if is_right else failing("edge program"):
        out = fastgat.propagate(lambda x_j: x_j.sin(), graph, reduce="max", x=(x, None))
        with fastgat.use_backend("reference"):
            expected = fastgat.aggregate(x.sin(), graph, "max")
        torch.testing.assert_close(out, expected)
