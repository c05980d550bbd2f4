"""Tracing once, the kinds of graph, refusals, and the guarantees that all operators give."""

import inspect

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fastgat import Graph, edge_softmax, edge_sum, propagate
from fastgat.backends import cpu
from fastgat.bench.formulas import FORMULAS
from fastgat.testing import check_gradients
from tests.program.helpers import assert_same, by_definition, check, derivatives, randn, random_graph


def gated(x_i, x_j, e_ij):
    return edge_softmax(x_i * x_j + e_ij) * x_j


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 1)), 2.0

    def message(self, x_i, x_j):
        return edge_softmax(self.net(torch.cat([x_i, x_j], 1)) * self.scale) * x_j

    def forward(self, x, graph):
        return propagate(self.message, graph, x=x).sin()

    def expected(self, x, graph):
        return by_definition(lambda x_i, x_j: self.message(x_i, x_j), graph, x=x).sin()


def test_a_message_is_traced_once_and_changes_are_noticed(monkeypatch):
    from fastgat.program import capture

    traces, message_of = [], capture.message_of
    monkeypatch.setattr(capture, "message_of", lambda *args: traces.append(0) or message_of(*args))

    def count_after(layer, nodes=11, edges=47):
        x, graph = torch.randn(nodes, 4), random_graph(nodes, nodes, edges)
        torch.testing.assert_close(layer(x, graph), layer.expected(x, graph))
        return len(traces)

    layer = Layer()
    assert [
        count_after(layer),
        count_after(layer, 4, 1),
        count_after(layer, 30, 0),
        count_after(Layer()),
    ] == [1] * 4
    layer.net[1] = nn.ReLU()
    assert count_after(layer) == 2
    layer.net[0].weight = nn.Parameter(torch.randn(6, 8))
    assert count_after(layer) == 2
    with BaseTorchDispatchMode():  # as a flop counter or selective checkpointing is
        assert count_after(layer) == 2
    for step in range(8):  # an annealed number soon becomes an input
        layer.scale = 1.5 + step
        count_after(layer)
    assert len(traces) <= 4 or torch.__version__ < "2.8"  # where a module's floats stay constants


def test_a_flop_counter_sees_the_modules_of_a_message():
    layer, x, graph = Layer(), torch.randn(11, 4), random_graph(11, 11, 47)
    with FlopCounterMode(display=False) as counter:
        out = layer(x, graph)
    torch.testing.assert_close(out, layer(x, graph))
    assert counter.get_total_flops() == 2 * 47 * (8 * 6 + 6)


def test_a_closure_is_read_on_each_call():
    graph, x = random_graph(), randn(11, 3)
    for w, power in ((randn(3), 2), (randn(3), 2), (randn(1), 3)):
        check(lambda x_i, x_j: (x_i * w + x_j) ** power, graph, x=x, order=1, learned=[w])  # noqa: B023


@pytest.mark.parametrize("kind", ["edge_index", "sparse", "mask", "mask by pairs", "all pairs"])
def test_each_kind_of_graph(kind):
    mask = torch.rand(6, 9) < (1.1 if kind == "all pairs" else 0.4)
    listed = Graph.from_edge_index(mask.nonzero().t().flip(0), (9, 6))
    graph = {"edge_index": listed.edge_index, "sparse": mask.double().to_sparse(), "all pairs": None}.get(
        kind, mask
    )
    x, e = (randn(9, 3), randn(6, 3)), randn(6, 9, 3)
    out = propagate(gated, graph, x=x, e=e if "pairs" in kind else e[mask])
    assert_same(
        derivatives(out, [*x, e], 2), derivatives(by_definition(gated, listed, x=x, e=e[mask]), [*x, e], 2)
    )

    def dot(x_i, x_j):
        return edge_softmax((x_i * x_j).sum(-1, keepdim=True)) * x_j

    assert_same([propagate(dot, graph, x=x)], [by_definition(dot, listed, x=x)])


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (lambda x_j: x_j - x_j.sum(0), "`sum` mixes edges"),
        (lambda x_j: x_j.softmax(0), "`softmax` mixes edges"),
        (lambda x_j: x_j.roll(1, 0), "`roll` mixes edges"),
        (lambda x_j: x_j @ x_j.t() @ x_j, "`matmul` mixes edges"),
        (lambda x_j: x_j / x_j.max(), "`max` mixes edges"),
        (lambda x_j: x_j.mean(0), "`mean` mixes edges"),
        (lambda x_j: x_j.sort(-1)[0], "no `sort`"),
        (lambda x_i, x_j: (x_i * x_j).lgamma(), "no `lgamma`"),
    ],
)
def test_a_refusal_names_the_operation_and_its_line(message, reason):
    with pytest.raises(
        NotImplementedError, match=f"test_calls.py:{inspect.getsourcelines(message)[1]}: .*{reason}"
    ):
        propagate(message, random_graph(), x=randn(11, 4))


def test_bad_calls():
    graph, x, e, kept = random_graph(), randn(11, 3), randn(47, 3), []
    for error, text, call in (
        (TypeError, "needs the keyword e", lambda: propagate(gated, graph, x=x)),
        (TypeError, "got y, but message has no", lambda: propagate(gated, graph, x=x, e=e, y=x)),
        (TypeError, "x must be a dense tensor", lambda: propagate(gated, graph, x=1.0, e=e)),
        (
            ValueError,
            "e must have a row for each of the graph's 47 edges",
            lambda: propagate(gated, graph, x=x, e=x),
        ),
        (
            ValueError,
            "x must have a row for each of the graph's 11 sources",
            lambda: propagate(gated, graph, x=(e, x), e=e),
        ),
        (ValueError, "reduce must be", lambda: propagate(gated, graph, reduce="prod", x=x, e=e)),
        (ValueError, "returns one tensor", lambda: propagate(gated, graph, reduce=("sum", "max"), x=x, e=e)),
        (TypeError, "must return a tensor", lambda: propagate(lambda x_j: None, graph, x=x)),
        (NotImplementedError, "number of edges", lambda: propagate(lambda x_j: x_j / len(x_j), graph, x=x)),
        (
            NotImplementedError,
            "stores a tensor",
            lambda: propagate(lambda x_j: kept.append(-x_j) or x_j, graph, x=x),
        ),
        (
            RuntimeError,
            "the message fails, at .*test_calls",
            lambda: propagate(lambda x_j, w: x_j @ w, graph, x=x, w=e),
        ),
        (RuntimeError, "only inside a message", lambda: edge_sum(e)),
    ):
        with pytest.raises(error, match=text):
            call()


def test_large_scores_empty_rows_and_nan():
    graph, x = random_graph(), torch.randn(11, 3)
    dst, e = graph.edge_index[1], torch.randn(47, 3)
    for offset in (0, 80, -200, 1e4):
        assert_same(
            [propagate(gated, graph, x=x, e=e + offset).double()],
            [by_definition(gated, graph, x=x.double(), e=(e + offset).double())],
            1e-6 * (1 + abs(offset)),
        )
    e[dst == dst[0]], x[-1] = -torch.inf, torch.nan
    out = propagate(gated, graph, x=x.requires_grad_(), e=e.requires_grad_())
    grads = torch.autograd.grad(out.add_(1).sum(), [x, e])
    assert (
        (out[[int(dst[0]), -1]] == 1).all()
        and not grads[0][-1].any()
        and all(g.isfinite().all() for g in grads)
    )


@pytest.mark.parametrize("is_star", [False, True])
def test_the_same_bits_at_any_thread_count_and_right_on_each_instruction_set(is_star):
    edge_index, formula = random_graph(300, 300, 12_000).edge_index, FORMULAS["san"]
    if is_star:
        edge_index[1, :9000], edge_index[0, 6000:] = 3, 5
    graph, inputs = Graph.from_edge_index(edge_index, 300), formula.inputs(300, 12_000)
    exact = {name: tensor.double() for name, tensor in inputs.items()}
    expected = derivatives(by_definition(formula.message, graph, **exact), list(exact.values()), 1)
    upstream, before = torch.randn(300, 4, 16), torch.get_num_threads()
    for name in cpu.instruction_sets():
        with cpu.use_instruction_set(name):
            found = derivatives(propagate(formula.message, graph, **inputs), list(inputs.values()), 1)
            assert_same([tensor.double() for tensor in found], expected, 1e-5)
    runs = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            out = propagate(formula.message, graph, **inputs)
            runs.append([out, *torch.autograd.grad(out, list(inputs.values()), upstream)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *runs))


def test_nothing_with_a_row_for_each_edge_is_made():
    formula = FORMULAS["mlp_score"]
    inputs = formula.inputs(150, 0)
    propagate(formula.message, None, **inputs)
    with torch.profiler.profile(profile_memory=True) as profile:
        derivatives(propagate(formula.message, None, **inputs), list(inputs.values()), 2)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 150 * 150 * 4


def test_autocast_and_check_gradients():
    layer, x, graph = Layer(), torch.randn(11, 4), random_graph()
    assert "grad net.0.weight" in check_gradients(layer, x, graph)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        torch.testing.assert_close(layer(x, graph), layer.expected(x, graph), atol=0.03, rtol=0)


def test_the_first_call_may_be_under_a_checkpoint():
    graph, x = random_graph(), randn(11, 3)

    def message(x_i, x_j):
        return edge_softmax(x_i * x_j.cos()) * x_j

    out = torch.utils.checkpoint.checkpoint(
        lambda own: propagate(message, graph, x=own), x, use_reentrant=False
    )
    assert_same(derivatives(out, [x], 1), derivatives(by_definition(message, graph, x=x), [x], 1))


def test_inference_mode_and_torch_func():
    graph, x, e = random_graph(), randn(11, 3), randn(47, 3)
    expected = by_definition(gated, graph, x=x, e=e)
    with torch.inference_mode():
        assert_same([propagate(gated, graph, x=x, e=e)], [expected])
    found = torch.func.grad(lambda own: propagate(gated, graph, x=own, e=e).sum())(x)
    assert_same([found], torch.autograd.grad(expected.sum(), x))


def test_a_tensor_for_each_pair_is_read_so_when_the_mask_has_one_edge_for_each_target():
    mask, x, w = torch.eye(5, dtype=torch.bool).roll(1, 1), torch.randn(5, 5), torch.randn(5, 5)
    out = propagate(lambda x_j, w_ij: x_j * w_ij.unsqueeze(1), mask, x=x, w=w)
    torch.testing.assert_close(out, (w * mask) @ x)


def test_compiled_code_refuses_an_id_outside_its_table():
    def message(x_j, kind_ij, table):
        return (x_j + table[kind_ij]).tanh()

    def layer(x, kind, table, graph):
        return propagate(message, graph, x=x, kind=kind, table=table)

    torch.compiler.reset()
    x, kind, rest = torch.randn(11, 4), torch.randint(3, (47,)), (torch.randn(3, 4), random_graph())
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, kind, *rest), layer(x, kind, *rest))
    with pytest.raises(RuntimeError, match="outside a table of 3 rows"):
        compiled(x, kind + 1, *rest)


@pytest.mark.parametrize("how", ["compile", "fullgraph", "export"])
def test_compiled_and_exported_layers_stay_fused(how):
    torch.compiler.reset()
    layer, x, graph = Layer(), torch.randn(11, 4, requires_grad=True), random_graph()
    if how == "export":
        other = torch.export.export(layer, (x, graph), strict=False).module()
    else:
        other = torch.compile(layer, backend="aot_eager", fullgraph=how == "fullgraph")
    other(x, graph)
    with torch.profiler.profile() as profile:
        found = derivatives(other(x, graph), [x], 1)
    assert_same(found, derivatives(layer.expected(x, graph), [x], 1), 1e-5)
    names = {event.name for event in profile.events()}
    assert "FusedProgram" in names and "aten::index_add" not in names
