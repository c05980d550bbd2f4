"""Signal handlers run during long calls. One that waited for the call's end would run only once."""

import contextlib
import signal

import pytest
import torch

import fastgat
from fastgat import Graph
from tests.problems import make_problem, random_graph

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")


@contextlib.contextmanager
def ticking(handler, threads):
    """Ticks with the process's time in user mode, so that a busy machine changes nothing."""
    before = signal.signal(signal.SIGVTALRM, handler), torch.get_num_threads()
    torch.set_num_threads(threads)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before[0])
        torch.set_num_threads(before[1])


def all_pairs():
    x, att = torch.randn(60_000, 1, 16), torch.randn(1, 16)
    return lambda: fastgat.gatv2_attention(x, x, att, None)


def sparse():
    graph, x = random_graph(50, 50, 50_000), torch.randn(50, 1, 16).expand(10_000, -1, -1, -1)
    return lambda: fastgat.gatv2_attention(x, x, x[0, 0], graph)


def one_endless_target():
    ring = Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]), 2)
    return lambda: fastgat.walk_diffusion(ring, 50_000, 50_000)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("make", [all_pairs, sparse, one_endless_target])
def test_a_handlers_exception_ends_the_call_and_the_next_is_right(make, threads):
    call, problem, lines = make(), make_problem(random_graph()), []
    expected = problem.differentiate()

    def handler(number, frame):
        lines.append((frame.f_code, frame.f_lasti))
        if lines[-2:] == [lines[-1]] * 2:  # twice inside one native call
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ticking(handler, threads):
        call()
    torch.testing.assert_close(problem.differentiate(), expected, atol=0, rtol=0)
