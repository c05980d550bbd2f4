"""The C++ kernels among threads and processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastgat import Graph, gat_attention
from fastgat.graph import as_graph
from tests.problems import hub_graph, make_problem, random_edges


def test_several_python_threads_get_the_serial_results():
    lists, value = [random_edges(500, 500, 6000) for _ in range(40)], torch.randn(500, 8, 8)

    def run(edges):
        return gat_attention(value, value[..., 0], value[..., 1], as_graph(edges, 500, 500))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, lists * 2))
    assert all(torch.equal(result, run(edges)) for result, edges in zip(results, lists * 2, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_hang():
    problem = make_problem(hub_graph([5000], 300), 8, 8)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = problem()[0].numpy()

        def child():
            assert (problem()[0].numpy() == expected).all()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        process.kill()
    finally:
        torch.set_num_threads(threads)
    assert process.exitcode == 0


def test_running_out_of_memory_is_a_python_error():
    graph = Graph.from_edge_index(torch.zeros(2, 1, dtype=torch.long), 1)
    with pytest.raises((RuntimeError, MemoryError), match="alloc"):
        gat_attention(torch.zeros(1, 1, 8).expand(2**45, 1, 1, 8), None, None, graph)
