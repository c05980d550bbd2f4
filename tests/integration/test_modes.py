"""Autocast, inference mode, checkpointing, copies and tensors without data."""

import copy
import io
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

from fastgat.graph import cache
from tests.integration.subjects import (
    assert_same_as_eager,
    differentiate,
    every_pair,
    every_subject,
    make_inputs,
    make_subject,
    seeded,
)


@every_subject
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_stays_within_rounding_of_float32(name, form, dtype, fused_only):
    subject, (x, graph, edge) = make_subject(name).float(), make_inputs(form, 40)
    inputs = (x.detach().float().requires_grad_(), graph, edge.detach().float().requires_grad_())
    results, grads = differentiate(torch.autocast("cpu", dtype)(subject.forward), subject, inputs)
    assert {result.dtype for result in results} == {dtype}
    assert {grad.dtype for grad in grads} == {torch.float32}
    exact_results, exact_grads = differentiate(subject, subject, inputs)
    eps = torch.finfo(dtype).eps
    # Rounding flips a few scores across LeakyReLU's kink, where the gradient jumps: it keeps half the digits.
    for ours, exact, bound in ((results, exact_results, 4 * eps), (grads, exact_grads, eps**0.5)):
        ours, exact = (torch.cat([t.flatten().float() for t in tensors]) for tensors in (ours, exact))
        assert (ours - exact).norm() < bound * exact.norm()


@every_pair
def test_inference_mode_equals_training_and_may_precede_it(name, form, fused_only):
    subject, inputs = make_subject(name), make_inputs(form)
    cache.clear()
    with torch.inference_mode():
        inferred = seeded(subject, *inputs)
    after = differentiate(subject, subject, inputs)
    assert_close(list(inferred), after[0], atol=0, rtol=0)
    cache.clear()
    fresh = (inputs[0], copy.deepcopy(inputs[1]), inputs[2])
    assert_close(after, differentiate(subject, subject, fresh), atol=0, rtol=0)


@pytest.mark.parametrize("form", ["edge_index", "looped_graph", "dense_graph"])
def test_a_graph_made_in_inference_mode_can_be_trained_on(form, fresh_compiler):
    subject, (x, graph, edge) = make_subject("gat_attention"), make_inputs(form)
    with torch.inference_mode():
        graph = copy.deepcopy(graph)
    run = torch.compile(subject, fullgraph=True, backend="eager")
    assert_same_as_eager(run, subject, (x, graph, edge))


@every_pair
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.quick_on_oldest
def test_checkpointing_replays_the_dropout(name, form, reentrant, fused_only):
    subject = make_subject(name)

    def run(*inputs):
        return checkpoint.checkpoint(subject, *inputs, use_reentrant=reentrant)

    assert_same_as_eager(run, subject, make_inputs(form))


@every_subject
def test_selective_checkpointing_may_keep_the_attention(name, form, fused_only):
    subject = make_subject(name)

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.fastgat.attention.default])

    def run(*inputs):
        return checkpoint.checkpoint(subject, *inputs, use_reentrant=False, context_fn=contexts)

    assert_same_as_eager(run, subject, make_inputs(form))


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_subject
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_of_a_module_and_its_graph_trains_alike(name, form, clone):
    subject, (x, graph, edge) = make_subject(name), make_inputs("looped_graph")
    subject.graph = graph
    subject(x, graph, edge)
    twin = clone(subject)
    assert_same_as_eager(lambda x, _, edge: twin(x, twin.graph, edge), subject, (x, graph, edge), twin)


def shapes(results):
    return [(tuple(result.shape), result.dtype) for result in results]


@every_subject
def test_meta_tensors_give_shapes_with_a_prepared_graph(name, form):
    subject, inputs = make_subject(name, 0.0 if name == "pygat.GAT" else 0.3), make_inputs("looped_graph")
    expected = shapes(subject(*inputs))
    results = subject.to("meta")(*(thing.to("meta") for thing in inputs))
    assert shapes(results) == expected and all(result.is_meta for result in results)


def test_a_meta_edge_index_is_refused():
    with pytest.raises(ValueError, match=r"holds no edges.*graph.to\('meta'\)"):
        make_subject("GAT").to("meta")(*(thing.to("meta") for thing in make_inputs("edge_index")))


@every_subject
def test_a_module_built_on_meta_can_be_loaded(name, form):
    subject = make_subject(name)
    with torch.device("meta"):
        empty = make_subject(name)
    empty.load_state_dict(copy.deepcopy(subject.state_dict()), assign=True)
    assert_same_as_eager(empty, subject, make_inputs(form), empty)


@every_subject
def test_fake_tensors_give_shapes_from_a_raw_graph(name, form):
    subject, inputs = make_subject(name), make_inputs(form)
    expected = shapes(subject(*inputs)[:1])
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True) as mode:
        assert shapes(subject(*tree_map_only(torch.Tensor, mode.from_tensor, inputs))[:1]) == expected
