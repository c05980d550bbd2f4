"""Random attention problems, and the comparison of a backend with the reference."""

import random
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch

import fastgat
from fastgat import Graph
from fastgat.ops.dropout import draw_seed

SCORES = ("gat", "gatv2", "dot")
# By an argument that only they have.
OPERATORS = {"att": fastgat.gatv2_attention, "query": fastgat.dot_attention}
# The arguments with no row for a node or an edge.
PARAMETERS = ("att", "edge_key", "edge_value")
every_score = pytest.mark.parametrize("score", SCORES)
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
TERMS = ("edge_term", "edge_bias", "edge_weight")
# A few roundings, relative to a tensor's largest entry. Sums in float64 are only reordered.
ULPS = {torch.float32: 4, torch.float64: 256, torch.float16: 1, torch.bfloat16: 1}


def random_edges(num_src, num_dst, count):
    """In no order, with parallel edges. Node 0 of each side has no edge, unless it is the only one."""
    return torch.stack([torch.randint(min(1, n - 1), n, (count,)) for n in (num_src, num_dst)])


def random_graph(num_src=11, num_dst=7, count=37, device="cpu"):
    return Graph.from_edge_index(random_edges(num_src, num_dst, count).to(device), (num_src, num_dst))


def hub_graph(degrees, nodes, device="cpu"):
    """For each degree, one target and one source with that many edges, between ordinary rows."""
    parts = [random_edges(nodes, nodes, 2 * nodes)]
    for hub, degree in enumerate(degrees, start=1):
        star = torch.stack([torch.randint(1, nodes, (degree,)), torch.full((degree,), 2 * hub)])
        parts += [star, star.flip(0)]
    edges = torch.cat(parts, dim=1)
    return Graph.from_edge_index(edges[:, torch.randperm(edges.shape[1])].to(device), nodes)


@dataclass
class Problem:
    graph: Graph | None
    tensors: dict  # the operator's arguments, by name
    options: dict = field(default_factory=dict)

    def __call__(self, **replaced):
        named = [OPERATORS[name] for name in self.tensors if name in OPERATORS]
        operator = named[0] if named else fastgat.gat_attention
        result = operator(graph=self.graph, **self.options, **{**self.tensors, **replaced})
        return result if isinstance(result, tuple) else (result,)

    def on_cpu(self):
        tensors = {name: t if t is None else t.cpu() for name, t in self.tensors.items()}
        return replace(self, graph=None if self.graph is None else self.graph.to("cpu"), tensors=tensors)

    def differentiate(self, dtype=None):
        """Outputs and gradients by name, under a fixed seed and random upstream gradients."""
        given = {name: t for name, t in self.tensors.items() if t is not None}
        leaves = {name: t.detach().to(dtype or t.dtype).requires_grad_() for name, t in given.items()}
        torch.manual_seed(1)
        outputs = self(**leaves)
        # Rounded to bfloat16's precision on a coarse grid, so that every dtype gets the same numbers.
        upstream = [(torch.randn(out.shape) * 16).round().div(16).to(out) for out in outputs]
        grads = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        results = dict(zip(("out", "attention"), (out.detach() for out in outputs), strict=False))
        return results | {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def make_problem(
    graph,
    heads=3,
    width=5,
    *,
    score="gat",
    channels=None,
    features=3,
    terms=(),
    batch=(),
    dtype=torch.float32,
    **options,
):
    """With `channels`, GATv2 has a `value` of its own. The dot product's "edge_term" is its edge features."""

    def normal(*shape):
        return torch.randn(shape).to(graph.device, dtype)

    src, dst = (*batch, graph.num_src, heads), (*batch, graph.num_dst, heads)
    edges = (*batch, *((graph.num_dst, graph.num_src) if graph.is_dense else (graph.num_edges,)), heads)
    if score == "gatv2":
        size = width if channels is None else channels
        att = normal(heads, size) / max(size, 1) ** 0.5
        tensors = {"x_src": normal(*src, size), "x_dst": normal(*dst, size), "att": att}
        if channels is not None:
            tensors["value"] = normal(*src, width)
        if "edge_term" in terms:
            tensors["edge_feat"] = normal(*edges, size)
    elif score == "dot":
        size = width if channels is None else channels
        tensors = {"query": normal(*dst, size), "key": normal(*src, size), "value": normal(*src, width)}
        if "edge_term" in terms:
            tensors["edge_attr"] = normal(*edges[:-1], features)
            for name, rows in (("edge_key", size), ("edge_value", width)):
                tensors[name] = normal(heads, rows, features) / max(features, 1) ** 0.5
    else:
        tensors = {"value": normal(*src, width), "score_src": normal(*src), "score_dst": normal(*dst)}
        if "edge_term" in terms:
            tensors["edge_score"] = normal(*edges)
    tensors |= {name: normal(*edges) for name in terms if name != "edge_term"}
    return Problem(graph, tensors, options)


def seeded_draws(target, seed: int, slow_seeds: int) -> random.Random:
    """Seeds torch, and returns a generator for a test's own choices. A slow target skips the later seeds."""
    if target.is_slow and seed >= slow_seeds:
        pytest.skip("emulation runs the first seeds")
    torch.manual_seed(seed)
    return random.Random(seed)


def random_sizes(target, rng: random.Random) -> tuple[Graph, int, int]:
    """The first arguments of `make_problem`: a sparse graph, the number of heads and their width."""
    nodes, edges = (12, 50) if target.is_slow else (300, 2000)
    graph = random_graph(rng.randint(1, nodes), rng.randint(1, nodes), rng.randint(0, edges), target.device)
    return graph, rng.choice([1, 2, 3, 4, 8, 9, 16]), rng.choice([1, 4, 8, 9, 16, 24, 32, 33, 64])


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def assert_matches_reference(problem):
    """Our error against float64 is at most twice (gradients: three times) plain PyTorch's, plus a few ulps.

    The reference sums half types in float32, which makes it a harder yardstick than PyTorch's own.
    It runs on the CPU: on a GPU it adds with atomics, so its error, and the tolerance, would vary by run.
    """
    on_cpu = problem.on_cpu()
    # Each device has a generator of its own, and all three must drop the same edges.
    with mock.patch("fastgat.ops.attention_call.draw_seed", lambda device: draw_seed("cpu").to(device)):
        ours = {name: result.cpu() for name, result in problem.differentiate().items()}
        with fastgat.use_backend("reference"):
            plain, exact = on_cpu.differentiate(), on_cpu.differentiate(torch.float64)
    assert ours.keys() == exact.keys()
    for name, truth in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (plain[name].shape, plain[name].dtype), name
        dtype = ours[name].dtype
        # A gradient of scores is a difference of terms of size 1, and may itself be 0.
        slack = ULPS[dtype] * torch.finfo(dtype).eps * max(largest(truth), 1)
        allowed = (3 if name.startswith("d_") else 2) * largest(plain[name] - truth) + slack
        error = largest(ours[name] - truth)
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_same_bits_at_any_thread_count(problem):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(problem.differentiate())
    finally:
        torch.set_num_threads(threads)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=0, rtol=0)
        assert all(torch.equal(other[name].signbit(), first.signbit()) for name, first in results[0].items())


def as_on_gpu():
    """A context in which tensors deny being on the CPU, so that none of our shortcuts for it runs."""
    return mock.patch.object(torch.Tensor, "is_cpu", property(lambda tensor: False), create=True)
