"""Hooks that compress or move what backward needs cost the gradients some digits at most."""

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.ops import feature_dropout
from tests.nn.helpers import random_edges

NODES, HEADS, WIDTH = 30, 2, 8


def storing(dtype):
    def pack(tensor):
        return tensor.dtype, tensor.to(dtype) if tensor.is_floating_point() else tensor

    return saved_tensors_hooks(pack, lambda saved: saved[1].to(saved[0]))


def transposed(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


HOOKS = {
    "float16": lambda: storing(torch.float16),
    "bfloat16": lambda: storing(torch.bfloat16),
    "transposed": lambda: saved_tensors_hooks(transposed, lambda t: t),
    "spaced": lambda: saved_tensors_hooks(lambda t: torch.stack([t, t], -1), lambda t: t[..., 1]),
    "offloaded": save_on_cpu,
}
# Each takes features [N, H, D] twice, numbers [N, H] twice, and a graph.
CALLS = {
    "gat": lambda x, y, a, b, graph: fastgat.gat_attention(x, a + 13, b, graph, dropout=0.3),
    "gatv2": lambda x, y, a, b, graph: fastgat.gatv2_attention(x, y, y[0] / 4, graph, negative_slope=0.9),
    "max": lambda x, y, a, b, graph: fastgat.aggregate(x[:, 0], graph, "max"),
    "dropout": lambda x, y, a, b, graph: feature_dropout(x, 0.5),
}


def make_graph(form):
    if form == "dense":
        return Graph.from_adjacency(torch.rand(NODES, NODES) < 0.4)
    return Graph.from_edge_index(random_edges(NODES, NODES, 200), NODES)


def make_leaves():
    shapes = 2 * [(NODES, HEADS, WIDTH)] + 2 * [(NODES, HEADS)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def gradients(function, leaves, *rest):
    torch.manual_seed(1)
    out = function(*leaves, *rest)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(2))
    return torch.autograd.grad(out, leaves, upstream, materialize_grads=True)


def assert_within_rounding(ours, exact, hook):
    if hook not in ("float16", "bfloat16"):
        return assert_close(ours, exact)
    ours, exact = (torch.cat([t.flatten() for t in grads]) for grads in (ours, exact))
    assert (ours - exact).norm() <= 4 * torch.finfo(getattr(torch, hook)).eps * exact.norm()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("form", ["sparse", "dense"])
@pytest.mark.parametrize("name", CALLS)
def test_gradients_survive_hooks(name, form, compiled, fresh_compiler, fused_only):
    graph, leaves, call = make_graph(form), make_leaves(), CALLS[name]
    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    exact = gradients(run, leaves, graph)
    for hook, context in HOOKS.items():
        with context(), torch._dynamo.config.patch(error_on_recompile=False):
            assert_within_rounding(gradients(run, leaves, graph), exact, hook)


@pytest.mark.parametrize("hook", ["float16", "bfloat16"])
@pytest.mark.parametrize("form", ["sparse", "dense"])
@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.quick_on_oldest
def test_large_scores_survive_rounding_hooks(v2, form, hook, fused_only):
    """The softmax ignores an offset, but a rounded one would meet the exact maximum in an exponent."""
    graph, leaves = make_graph(form), make_leaves()
    edges = (NODES, NODES) if form == "dense" else (graph.num_edges,)
    bias = 99_999 + torch.randn(*edges, 1)

    def run(x, y, a, b):
        if v2:
            return fastgat.gatv2_attention(x, y + 999, torch.ones(HEADS, WIDTH), graph, edge_bias=bias)
        return fastgat.gat_attention(x, a + 9999, b, graph, edge_bias=bias)

    with HOOKS[hook]():
        ours = gradients(run, leaves)
    assert_within_rounding(ours, gradients(run, leaves), hook)


@pytest.mark.parametrize("name", ["gat", "gatv2"])
def test_second_derivatives_under_hooks(name):
    graph, leaves = make_graph("sparse"), make_leaves()

    def slope(*leaves):
        out = CALLS[name](*leaves, graph)
        return torch.autograd.grad(out.square().sum(), leaves[0], create_graph=True)[0]

    with HOOKS["transposed"]():
        ours = gradients(slope, leaves)
    assert_close(ours, gradients(slope, leaves))


@pytest.mark.parametrize("name", ["gat", "max"])
@pytest.mark.parametrize(
    "change", [lambda t: t.to("meta"), lambda t: t[:1], torch.Tensor.half], ids=["device", "shape", "dtype"]
)
def test_a_hook_that_returns_another_kind_of_tensor_is_refused(name, change):
    with saved_tensors_hooks(lambda t: t, change), pytest.raises(RuntimeError, match="saved-tensor hook"):
        gradients(CALLS[name], make_leaves(), make_graph("sparse"))


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_float16_aggregation_over_all_pairs_has_finite_gradients(reduce):
    """Each source's gradient fits float16 under "mean", though the sum over the targets does not."""
    value = torch.randn(700, 3).half().requires_grad_()
    upstream = torch.full((700, 3), 100.0)
    if reduce == "max":  # all goes to one source, so the total must fit, but not the partial sums
        upstream *= torch.where(torch.arange(700) < 351, 2, -2)[:, None]
    (ours,) = torch.autograd.grad(fastgat.aggregate(value, None, reduce), value, upstream.half())
    wide = value.detach().double().requires_grad_()
    row = wide.mean(0) if reduce == "mean" else wide.max(0).values
    assert_close(ours, torch.autograd.grad(row.expand(700, 3), wide, upstream.double())[0].half())
