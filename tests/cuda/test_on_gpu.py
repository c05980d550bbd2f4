"""What only a GPU can show, for each fused backend that runs on it.

tests/cuda/emulate.py runs these too, on the stand-ins of pretended.py, so that a fault in a test is found
without a GPU. That counts waits and compares results, but shows nothing about streams or CUDA graphs.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

import fastgat
from fastgat import Graph
from fastgat.compat import pygat
from fastgat.graph import cache, plan
from tests.contract.test_aggregate import every_reduction
from tests.contract.test_aggregate import make as make_aggregation
from tests.contract.test_dense_masks import random_mask
from tests.cuda import emulate, pretended
from tests.problems import (
    TERMS,
    Problem,
    assert_matches_reference,
    every_score,
    hub_graph,
    make_problem,
    random_edges,
)

IS_EMULATED = emulate.IS_FULL_SIZE
GPU = "cpu" if IS_EMULATED else "cuda"
# The emulation is slow, so its problems are smaller.
SHRINK = 10 if IS_EMULATED else 1
HUB, NODES = 3000 // SHRINK, 500 // SHRINK
pytestmark = pytest.mark.skipif(
    not (IS_EMULATED or torch.cuda.is_available()), reason="needs a GPU or emulation"
)
plain_and_general = pytest.mark.parametrize(
    "options", [{}, {"terms": TERMS, "return_attention": True, "batch": (2,)}], ids=["plain", "everything"]
)


@pytest.fixture(params=["cuda"] if IS_EMULATED else ["cuda", "triton"], autouse=True)
def backend(request, monkeypatch):
    if IS_EMULATED:
        pretended.install(monkeypatch)
    elif reason := fastgat.backends.backend_status()[request.param]:
        pytest.skip(reason)
    with fastgat.use_backend(request.param):
        yield request.param


def problem_on(device, width=8, **options):
    return make_problem(hub_graph([HUB], NODES, device), 8, width, **options)


def step(problem, run=None):
    """Outputs and gradients, with no copy from the host."""
    leaves = {name: t.detach().requires_grad_() for name, t in problem.tensors.items()}
    outputs = (run or problem)(**leaves)
    grads = torch.autograd.grad(outputs, list(leaves.values()), [out.detach().cos() for out in outputs])
    return *(out.detach() for out in outputs), *grads


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@contextlib.contextmanager
def syncs_are(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_stream_busy():
    torch.cuda._sleep(500_000_000)  # clock cycles


@every_score
@plain_and_general
@pytest.mark.parametrize("width", [8, 7])
def test_a_prepared_graph_never_syncs(score, options, width):
    step(problem_on(GPU, width, score=score, dropout=0.5, **options))  # compiles and loads the kernels
    # The graph is a new one, because its first call must not wait either.
    problem = problem_on(GPU, width, score=score, dropout=0.5, **options)
    with syncs_are("error"):
        step(problem)


@every_score
@plain_and_general
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_dense_graph_never_syncs(score, options, is_compiled):
    """A compiled operator gets a mask as bare tensors, and so can keep nothing about it between calls."""
    graph = random_mask(*options.get("batch", ()), 20, 37, device=GPU)
    problem = make_problem(graph, 2, 8, score=score, **options)
    run = torch.compile(problem.__call__, backend="aot_eager", fullgraph=True) if is_compiled else None
    torch.compiler.reset()
    step(problem, run)
    with syncs_are("error"):
        step(problem, run)


@every_reduction
def test_aggregation_over_a_mask_never_syncs(reduce):
    first, second = (
        make_aggregation(random_mask(2, 20, 37, device=GPU), 8, reduce, True, (2,)) for _ in "12"
    )
    step(first)
    with syncs_are("error"):
        step(second)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: pygat.GAT(4, 3, 2, 0.5, 0.2, 2),
        lambda: pygat.SpGAT(4, 3, 2, 0.5, 0.2, 2),
        lambda: fastgat.nn.GraphAttention(4, 3, 2),
        lambda: fastgat.nn.GraphTransformer(4, 3, 2),
    ],
    ids=["pygat", "sparse-pygat", "gat", "transformer"],
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_layer_on_a_new_adjacency_never_syncs(make_layer, dtype):
    layer, x = make_layer().to(GPU), torch.randn(40, 4, device=GPU)
    first, second = (torch.rand(2, 40, 40, device=GPU) < 0.05).to(dtype)
    layer(x, first).sum().backward()
    with syncs_are("error"):
        layer(x, second).sum().backward()


def captured(problem):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(problem)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(problem)
    if IS_EMULATED:
        graph.replay = lambda: [old.copy_(new) for old, new in zip(results, step(problem), strict=True)]
    return graph, results


@every_score
@plain_and_general
def test_a_captured_step_follows_its_inputs(score, options):
    problem = problem_on(GPU, score=score, **options)
    graph, results = captured(problem)
    for _ in range(2):
        for tensor in problem.tensors.values():
            tensor.normal_()
        graph.replay()
        assert_same_bits(results, step(problem))


@every_reduction
def test_aggregation_never_syncs_and_can_be_captured(reduce):
    problem = make_aggregation(hub_graph([HUB], NODES, GPU), 20, reduce, True)
    graph, results = captured(problem)
    for tensor in problem.tensors.values():
        tensor.normal_()
    graph.replay()
    with syncs_are("error"):
        expected = step(problem)
    assert_same_bits(results, expected)


@dataclass
class Applied:
    """As a `Problem`, for any function of x."""

    function: Callable
    tensors: dict

    def __call__(self, x):
        return (self.function(x),)


def gated(x_i, x_j):
    return (x_i + x_j).sigmoid() * x_j


@pytest.mark.filterwarnings("ignore:Edge programs need Triton")
@pytest.mark.parametrize("kind", ["GraphAttention", "GraphAttentionV2", "GraphTransformer", "propagate"])
def test_layers_and_messages_never_sync_and_can_be_captured(kind):
    graph = Graph.from_edge_index(hub_graph([HUB], NODES, GPU).edge_index, NODES, self_loops=True)
    if kind == "propagate":
        function = lambda x: fastgat.propagate(gated, graph, x=x)  # noqa: E731
    else:
        layer = getattr(fastgat.nn, kind)(4, 8, heads=8, self_loops=True).to(GPU)
        function = lambda x: layer(x, graph)  # noqa: E731
    problem = Applied(function, {"x": torch.randn(NODES, 4, device=GPU)})
    replayed, results = captured(problem)
    problem.tensors["x"].normal_()
    replayed.replay()
    with syncs_are("error"):
        expected = step(problem)
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)  # cuBLAS may sum in another order


@every_score
def test_each_replay_drops_other_edges(score):
    problem = problem_on(GPU, score=score, dropout=0.5, return_attention=True)
    graph, results = captured(problem)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append((results[1] != 0).float())
        # Forward and backward both used this replay's mask.
        masked = Problem(
            problem.graph, problem.tensors | {"edge_weight": 2 * masks[-1]}, {"return_attention": True}
        )
        torch.testing.assert_close(results, step(masked)[:-1], atol=1e-3, rtol=1e-3)
    assert 0.45 < (masks[0] != masks[1]).float().mean() < 0.55


@every_score
@plain_and_general
def test_work_goes_to_the_current_stream(score, options):
    problem = problem_on(GPU, score=score, **options)
    expected = step(problem)
    late = Problem(
        problem.graph, {name: t * torch.nan for name, t in problem.tensors.items()}, problem.options
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_stream_busy()  # a kernel on another stream would start first, and read NaN
        for name, tensor in problem.tensors.items():
            late.tensors[name].copy_(tensor)
        found = step(late)
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


@pytest.mark.parametrize("prepared", [False, True], ids=["edge_index", "graph_without_loops"])
def test_a_graph_built_on_one_stream_is_not_read_early_on_another(prepared, monkeypatch):
    edges, x = hub_graph([3000], 5000).edge_index.to(GPU), torch.randn(5000, 4, device=GPU)
    layer = fastgat.nn.GraphAttention(4, 4).to(GPU)
    expected, make_plan = layer(x, edges), plan.make_plan
    graph = Graph.from_edge_index(edges, 5000) if prepared else edges
    cache.clear()
    torch.cuda.synchronize()
    monkeypatch.setattr(plan, "make_plan", lambda *rows: keep_stream_busy() or make_plan(*rows))
    found = []
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append(layer(x, graph))
    torch.cuda.synchronize()
    assert_same_bits(found, [expected, expected])


def test_a_new_thread_may_call(backend):
    problem = problem_on(GPU)

    def run():
        with fastgat.use_backend(backend):
            return step(problem)

    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(run).result(), step(problem))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_score
def test_work_goes_to_the_tensors_device(score):
    with torch.cuda.device(0):
        assert_matches_reference(problem_on("cuda:1", score=score, dropout=0.5, return_attention=True))
        assert torch.cuda.current_device() == 0


@every_score
@plain_and_general
def test_every_run_gives_the_same_bits(score, options):
    problem = make_problem(
        hub_graph([HUB, 40_000 // SHRINK**2], 20_000 // SHRINK**3, GPU), 8, 32, score=score, **options
    )
    expected = step(problem)
    for _ in range(3):
        assert_same_bits(step(problem), expected)


@every_score
def test_more_samples_than_a_grid_has_rows(score):
    graph = Graph.from_edge_index(random_edges(3, 3, 4).to(GPU), 3)
    assert_matches_reference(
        make_problem(graph, 1, 4, score=score, batch=(70_000 // SHRINK**3,), dtype=torch.float64)
    )


@every_score
def test_more_than_two_to_the_31_elements(score):
    """A small problem among the last nodes of a huge one gives the same results."""
    nodes, last, heads, width = 2 ** (8 if IS_EMULATED else 23) + 9, 9, 8, 32
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of free GPU memory")
    edges = random_edges(last, last, 30).to(GPU)
    small = make_problem(Graph.from_edge_index(edges, last), heads, width, score=score, dtype=torch.bfloat16)

    def enlarged(name, tensor):
        if name == "att":
            return tensor
        result = tensor.new_zeros((nodes, *tensor.shape[1:]))
        result[-last:] = tensor
        return result

    tensors = {name: enlarged(name, t) for name, t in small.tensors.items()}
    huge = Problem(Graph.from_edge_index(edges + nodes - last, nodes), tensors)
    for found, expected in zip(step(huge), step(small), strict=True):
        torch.testing.assert_close(found[-last:], expected)
        assert not found[:-last].any()


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("sizes", "count"), [((50, 50), 0), ((50, 30), 400), ((3000, 5000), 100_000)])
def test_a_graph_built_on_the_gpu_equals_the_cpus(sizes, count, dtype, self_loops):
    edges = random_edges(*sizes, count).to(dtype)
    gpu = Graph.from_edge_index(edges.to(GPU), sizes, self_loops=self_loops)
    with pretended.on_the_host() if IS_EMULATED else contextlib.nullcontext(), fastgat.use_backend("cpu"):
        cpu = Graph.from_edge_index(edges, sizes, self_loops=self_loops)
    assert_same_bits(gpu.to("cpu")._structure.tensors(), cpu._structure.tensors())
    assert_same_bits(gpu._structure.tensors(), cpu.to(GPU)._structure.tensors())
    assert gpu.has_empty_rows == cpu.has_empty_rows


@pytest.mark.parametrize("self_loops", [False, True])
def test_building_a_graph_syncs_once(self_loops):
    edges = hub_graph([3000], 5000).edge_index.to(GPU)
    with pytest.warns(UserWarning, match="called a synchronizing") as caught, syncs_are("warn"):
        Graph.from_edge_index(edges, 5000, self_loops=self_loops)
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
