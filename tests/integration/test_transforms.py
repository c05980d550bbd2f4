"""torch.func, forward mode and second derivatives, against the fused kernels' own gradients."""

import copy

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

from tests.integration.subjects import every_pair, every_subject, make_inputs, make_subject, seeded
from tests.nn.helpers import EXACT, leaf


def setting(name, form, dropout=0.3):
    """A subject as a repeatable function of x, and an x."""
    subject, (x, graph, edge) = make_subject(name, dropout), make_inputs(form, 5)
    return lambda x: seeded(subject, x, graph, edge)[0], x


def jacobian(function, x):
    return torch.autograd.functional.jacobian(function, x)  # one fused backward for each output


def assert_forward_mode_is_right(function, x, expected):
    tangent = torch.randn_like(x)
    expected = (expected * tangent).sum((-2, -1))
    assert expected.abs().max() > 1e-3
    assert_close(func.jvp(function, (x,), (tangent,))[1], expected, **EXACT)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), tangent))).tangent
    assert_close(found, expected, **EXACT)


@every_pair
def test_grad_of_a_functional_call(name, form):
    subject, inputs = make_subject(name), make_inputs(form)

    def loss(parameters):
        return sum(t.square().sum() for t in seeded(func.functional_call, subject, parameters, inputs))

    other = {key: torch.randn_like(p).requires_grad_() for key, p in subject.named_parameters()}
    expected = torch.autograd.grad(loss(other), list(other.values()))
    assert_close(tuple(func.grad(loss)(other).values()), expected, **EXACT)


@every_subject
def test_jacobians_in_both_modes(name, form):
    function, x = setting(name, form)
    expected = jacobian(function, x)
    assert_forward_mode_is_right(function, x, expected)
    assert_close(func.jacrev(function)(x), expected, **EXACT)
    assert_close(func.jacfwd(function, randomness="same")(x), expected, **EXACT)
    assert_close(torch.autograd.functional.jacobian(function, x, vectorize=True), expected, **EXACT)


@every_subject
def test_vmap_over_the_backward_of_a_fused_forward(name, form):
    function, x = setting(name, form)
    out = function(x)
    upstream = torch.randn(3, *out.shape, dtype=out.dtype)

    def gradient(d_out):
        return torch.autograd.grad(out, x, d_out, retain_graph=True)[0]

    assert_close(func.vmap(gradient)(upstream), torch.stack([gradient(d) for d in upstream]), **EXACT)


@every_subject
def test_second_derivatives_with_dropout(name, form):
    subject, (x, graph, edge) = make_subject(name), make_inputs(form, 5)
    keys = [key for key, _ in subject.named_parameters()]

    def function(x, edge, *parameters):
        return seeded(
            func.functional_call, subject, dict(zip(keys, parameters, strict=True)), (x, graph, edge)
        )

    leaves = (x, edge, *subject.parameters())
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, check_fwd_over_rev=True)


@every_subject
def test_hessian(name, form):
    function, x = setting(name, form, dropout=0.0)

    def loss(x):
        return function(x).square().sum()

    assert_close(func.hessian(loss)(x), torch.autograd.functional.hessian(loss, x), **EXACT)


@every_pair
def test_per_sample_gradients(name, form):
    subject, (x, graph, edge) = make_subject(name), make_inputs(form)
    parameters, samples = dict(subject.named_parameters()), leaf(3, *x.shape)

    def loss(parameters, x):
        return func.functional_call(subject, parameters, (x, graph, edge))[0].square().sum()

    ours = seeded(func.vmap(func.grad(loss), (None, 0), randomness="same"), parameters, samples)
    for index, x in enumerate(samples):
        expected = torch.autograd.grad(seeded(loss, parameters, x), list(parameters.values()))
        assert_close(tuple(grad[index] for grad in ours.values()), expected, **EXACT)


@every_subject
def test_vmap_obeys_its_randomness_setting(name, form):
    subject, (x, graph, edge) = make_subject(name), make_inputs(form)

    def run(randomness):
        return func.vmap(lambda x: subject(x, graph, edge)[0], randomness=randomness)(x.expand(2, -1, -1))

    assert_close(*run("same"), **EXACT)
    assert not torch.allclose(*run("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        run("error")


@every_subject
def test_vmap_over_an_ensemble(name, form):
    members, inputs = [make_subject(name, 0.0) for _ in range(3)], make_inputs(form)
    skeleton = copy.deepcopy(members[0]).to("meta")
    ours = func.vmap(lambda state: func.functional_call(skeleton, state, inputs)[0])(
        func.stack_module_state(members)
    )
    assert_close(ours, torch.stack([member(*inputs)[0] for member in members]), **EXACT)


@every_subject
def test_vmap_over_graphs_of_one_size(name, form):
    subject, (x, graph, edge) = make_subject(name, 0.0), make_inputs(form)
    other = graph.t() if form == "adj" else graph.flip(0)
    ours = func.vmap(lambda graph: subject(x, graph, edge)[0])(torch.stack([graph, other]))
    assert_close(ours, torch.stack([subject(x, g, edge)[0] for g in (graph, other)]), **EXACT)


def test_vmap_over_graphs_of_several_sizes_is_refused():
    subject, x = make_subject("GAT", 0.0), leaf(3, 5)
    with pytest.raises(ValueError, match=r"same number of edges, got \[3, 4\]"):
        func.vmap(lambda edges: subject(x, edges, None))(torch.tensor([[[0], [0]], [[0], [1]]]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("recorder", ["export", "trace"])
def test_a_recorded_program_can_be_transformed(recorder):
    subject, (x, graph, edge) = make_subject("gatv2_attention"), make_inputs("edge_index", 5)
    if recorder == "export":
        program = torch.export.export(subject, (x, graph, edge)).module()
    else:
        program = torch.jit.trace(subject, (x, graph, edge), check_trace=False)

    def function(x):
        return seeded(program, x, graph, edge)[0].flatten(1)

    expected = jacobian(lambda x: seeded(subject, x, graph, edge)[0].flatten(1), x)
    assert_forward_mode_is_right(function, x, expected)
    assert_close(func.jacrev(function)(x), expected, **EXACT)
    assert_close(func.vmap(function, randomness="same")(x[None])[0], function(x), **EXACT)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
