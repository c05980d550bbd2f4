import pytest
import torch

from fastgat.backends import recycling
from fastgat.backends.recycling import recycled
from tests.problems import make_problem, random_graph

SIZE = 1 << 20


@pytest.fixture(autouse=True)
def _nothing_idle(monkeypatch):
    monkeypatch.setattr(recycling, "_idle", {})


def test_memory_is_lent_again_only_when_no_tensor_refers_to_it():
    first = recycled((2, SIZE), torch.empty).fill_(7)
    address, alias = first.data_ptr(), first[1].detach()
    del first
    second = recycled((2, SIZE), torch.empty).fill_(0)
    assert second.data_ptr() != address
    assert (alias == 7).all()
    del alias
    assert recycled((SIZE + 1,), None).data_ptr() == address


def test_a_block_serves_neither_a_larger_nor_a_far_smaller_tensor():
    address = recycled((SIZE,), torch.empty).data_ptr()
    assert recycled((SIZE + 1,), torch.empty).data_ptr() != address
    assert recycled((SIZE // 3,), torch.empty).data_ptr() != address


def test_idle_memory_is_bounded():
    tensors = [recycled((SIZE,), torch.empty) for _ in range(40)]
    del tensors
    assert sum(block.nbytes for block in recycling._idle.values()) == 64 << 20


def test_a_retained_graph_keeps_its_sums_while_other_steps_run():
    problem = make_problem(random_graph(900, 900, 4000), 8, 8)
    score = problem.tensors["score_dst"].clone().requires_grad_()
    loss = problem(score_dst=score)[0].square().sum()
    (first,) = torch.autograd.grad(loss, score, retain_graph=True)
    make_problem(problem.graph, 8, 8).differentiate()
    assert recycling._idle
    assert torch.equal(torch.autograd.grad(loss, score)[0], first)
