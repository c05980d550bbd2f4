"""A forward that activation checkpointing repeats takes the backend that it took the first time."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastgat
from fastgat import use_backend
from fastgat.backends import default_backend
from fastgat.testing import check_gradients

RING = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 0]])
both_modes = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(autouse=True)
def no_setting(monkeypatch):
    monkeypatch.delenv("FASTGAT_BACKEND", raising=False)


def block(name):
    return use_backend(name) if name else contextlib.nullcontext()


def spy(seen, x):
    seen.append(default_backend("cpu"))
    return x.sin()


def on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@both_modes
@pytest.mark.parametrize("run", [lambda function: function(), on_a_thread], ids=["here", "thread"])
@pytest.mark.parametrize(("first", "later"), [("reference", None), ("reference", "cpu"), (None, "reference")])
def test_the_block_around_backward_does_not_count(reentrant, run, first, later):
    seen = []
    with block(first):
        out = checkpoint(spy, seen, torch.ones(1, requires_grad=True), use_reentrant=reentrant)

    def backward():
        with block(later):
            out.backward()

    run(backward)
    assert seen == [first or "cpu"] * 2


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("modes", list(itertools.product([False, True], repeat=2)), ids=str)
@pytest.mark.parametrize(
    ("outside", "inside"), [("reference", None), ("reference", "cpu"), (None, "reference")]
)
def test_nested_checkpoints_with_a_block_between_them(modes, outside, inside):
    before, within = [], []

    def outer(x):
        x = spy(before, x)
        with block(inside):
            return checkpoint(spy, within, x, use_reentrant=modes[1])

    with block(outside):
        out = checkpoint(outer, torch.ones(1, requires_grad=True), use_reentrant=modes[0])
    out.backward()
    assert len(before) > 1 and set(before) == {outside or "cpu"}
    assert len(within) > 1 and set(within) == {inside or outside}


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch does not show its saving hooks")
def test_the_checkpoint_of_torch_distributed():
    from torch.distributed._composable import checkpoint as checkpoint_module

    seen, module = [], torch.nn.Module()
    module.forward = functools.partial(spy, seen)
    with use_backend("reference"):
        out = checkpoint_module(module)(torch.ones(1, requires_grad=True))
    out.backward()
    assert seen == ["reference"] * 2


def test_a_compiled_layer_in_a_checkpoint():
    layer, x = fastgat.nn.GraphAttention(4, 3, 2), torch.randn(5, 4, requires_grad=True)
    compiled, graph = (
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        fastgat.Graph.from_edge_index(RING, 5),
    )
    want = torch.autograd.grad(compiled(x, graph).square().sum(), x)
    with use_backend("reference"):
        out = checkpoint(compiled, x, graph, use_reentrant=False)
    assert_close(torch.autograd.grad(out.square().sum(), x), want)


def test_compiled_code_follows_blocks_outside_and_inside_it():
    def sign():
        return 1 if fastgat.backends.selection.select("cpu") == "cpu" else -1

    @torch.compile(backend="eager", fullgraph=True)
    def signs(x):
        with use_backend("reference"):
            inside = x * sign()
        return torch.cat([inside, x * sign()])

    for name, want in [(None, [-1, 1]), ("reference", [-1, -1]), (None, [-1, 1])]:
        with block(name):
            assert signs(torch.ones(1)).tolist() == want


def test_check_gradients_takes_a_checkpointed_layer():
    class Checkpointed(fastgat.nn.GraphAttention):
        def forward(self, x):
            return checkpoint(functools.partial(super().forward, graph=RING), x, use_reentrant=False)

    assert "grad weight" in check_gradients(Checkpointed(4, 3, 2), torch.randn(5, 4))
