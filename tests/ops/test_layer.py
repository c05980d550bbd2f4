"""What the layer operator promises beyond its numbers, which the contract suite checks."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.library import opcheck
from torch.testing import assert_close

from fastgat import Graph
from fastgat.backends import memory
from fastgat.graph import cache
from tests.contract.test_layer import by_formula, by_operator, differentiate, every_score, make_layer


def leaves_of(tensors):
    return {name: t.clone().requires_grad_() for name, t in tensors.items()}


@every_score
def test_inference_allocates_only_its_output_and_caches_no_graph(score, monkeypatch):
    shapes, allocate, problem = [], memory.allocate, make_layer(score, "full", 2, 8)
    monkeypatch.setattr(
        memory, "allocate", lambda t, shape, dtype: shapes.append(shape) or allocate(t, shape, dtype)
    )
    monkeypatch.setattr(cache, "lookup", None)
    assert_close(by_operator(*problem), by_formula(*problem))
    assert shapes == [(23, 16)]


@every_score
def test_the_edges_and_the_output_may_be_edited_before_backward(score):
    def editing(leaves, edges, *rest):
        edges = edges.clone()
        out = by_operator(leaves, edges, *rest).mul_(2)
        edges.fill_(10**9)
        return out / 2

    problem = make_layer(score, "gated mean", 2, 8)
    assert_close(*(differentiate(f, problem, torch.float64) for f in (editing, by_formula)))


@pytest.mark.parametrize("cause", ["frozen", "autocast", "loops"])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_an_input_that_torchs_products_would_not_save_may_be_edited(cause, is_prepared):
    tensors, edges, spec, num_dst = make_layer("gatv2", "pair", 2, 8)
    graph, found = Graph.from_edge_index(edges, (23, num_dst)) if is_prepared else edges, []
    for edited in ([], ["edge_attr"] if cause == "loops" else ["x_src", "x_dst", "edge_attr"]):
        leaves = {
            name: t.clone().requires_grad_(name == "att" or cause != "frozen") for name, t in tensors.items()
        }
        with torch.autocast("cpu", enabled=cause == "autocast"):
            out = by_operator(leaves, graph, spec, num_dst)
        for name in edited:
            leaves[name].detach().zero_()
        found.append(torch.autograd.grad(out.sum(), leaves["att"]))
    assert_close(*found)


@pytest.mark.parametrize("bad", [-1, 23, 2**40])
@pytest.mark.parametrize("row", [0, 1])
def test_a_bad_id_is_named(bad, row):
    tensors, edges, *rest = make_layer("dot", "bare", 2, 8)
    edges[row, 7] = bad
    for given in (tensors, leaves_of(tensors)):
        with pytest.raises(IndexError, match=rf"edge_index\[{row}, 7\] is node id {bad}"):
            by_operator(given, edges, *rest)


@every_score
def test_a_tensor_that_does_not_fit_never_reaches_the_kernels(score):
    tensors, *rest = make_layer(score, "pair", 2, 8)
    by_operator(tensors, *rest)
    for name, tensor in tensors.items():
        for unfit in (tensor[..., :-1], tensor[:-8], tensor.long()):
            with pytest.raises((ValueError, TypeError, RuntimeError, IndexError)):
                by_operator(tensors | {name: unfit}, *rest)


@every_score
def test_tensors_of_any_strides(score):
    def strided(leaves, *rest):
        return by_operator({name: torch.stack([t, t], -1)[..., 1] for name, t in leaves.items()}, *rest).t()

    problem = make_layer(score, "full", 2, 8)
    expected = differentiate(lambda *given: by_formula(*given).t(), problem, torch.float64)
    assert_close(differentiate(strided, problem, torch.float64), expected)


@every_score
@pytest.mark.parametrize("kind", ["full", "applied"])
def test_hooks_that_round_what_is_saved_cost_only_digits(score, kind):
    problem = make_layer(score, kind, 2, 8)
    exact = differentiate(by_operator, problem, torch.float32)
    with saved_tensors_hooks(lambda t: t.bfloat16().to(t.dtype) if t.is_floating_point() else t, lambda t: t):
        rounded = differentiate(by_operator, problem, torch.float32)
    ours, exact = (torch.cat([t.flatten() for t in found.values()]) for found in (rounded, exact))
    assert (ours - exact).norm() <= 2**-7 * exact.norm()


@pytest.mark.parametrize(("score", "kind"), [("additive", "full"), ("gatv2", "block"), ("dot", "pair")])
def test_compiled_code_calls_the_registered_operator_with_the_same_bits(score, kind, monkeypatch):
    monkeypatch.setattr("fastgat.backends.plan.OWNS_LARGE_PRODUCTS", True)
    tensors, edges, spec, num_dst = make_layer(score, kind, 2, 8, dropout=0.2)
    problem, calls = (tensors, Graph.from_edge_index(edges, (23, num_dst)), spec, num_dst), []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            calls.extend([args] * ("fastgat.layer" in str(target)))
            return super().call_function(target, args, kwargs)

    torch.compiler.reset()
    compiled = torch.compile(by_operator, fullgraph=True, backend=lambda graph, _: Recorder(graph).run)
    assert_close(*(differentiate(f, problem, torch.float32) for f in (compiled, by_operator)), rtol=0, atol=0)
    (arguments,) = calls
    opcheck(torch.ops.fastgat.layer.default, arguments, test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(ValueError, match="recorded for other inputs"):
        torch.ops.fastgat.layer(arguments[0][:-1], *arguments[1:])
