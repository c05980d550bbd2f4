"""The kernels run on torch's OpenMP threads, and stay parallel on any other runtime or on none."""

import ctypes
import ctypes.util
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastgat import _openmp
from fastgat._runtime import cpu_module, shares_openmp
from tests.problems import assert_same_bits_at_any_thread_count, hub_graph, make_problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the threads from /proc")


@pytest.fixture
def problem():
    threads = torch.get_num_threads()
    yield make_problem(hub_graph([5000], 3000), 8, 8)
    torch.set_num_threads(threads)
    _openmp.share_torchs_threads(cpu_module)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def other_threads_take_part():
    """In a loop of the module that is told to use two threads.

    On a busy machine the caller may finish alone, so the loop outlasts a time slice, and is tried again.
    """
    zeros = torch.zeros(2, 1 << 27, dtype=torch.uint8)
    for _ in range(300):
        process, thread = time.process_time(), time.thread_time()
        assert cpu_module.same_bytes(zeros[0].data_ptr(), zeros[1].data_ptr(), zeros[0].nbytes, 2)
        if time.thread_time() - thread < 0.8 * (time.process_time() - process):
            return True
    return False


def test_the_module_links_no_openmp():
    libraries = subprocess.check_output(["readelf", "--dynamic", cpu_module.__file__], text=True)
    assert "libc.so" in libraries and not re.search(r"lib[gi]?omp", libraries)


@pytest.mark.quick_on_arm
def test_the_kernels_start_the_very_threads_that_torch_goes_on_to_use(problem):
    def run():
        torch.set_num_threads(3)
        x, before = torch.empty(1 << 20), thread_ids()
        cpu_module.same_bytes(x.data_ptr(), x.data_ptr(), x.nbytes, 3)
        ours = thread_ids() - before
        x.fill_(1).exp_()
        return ours, thread_ids() - before

    assert shares_openmp
    # OpenMP keeps a pool for each thread that calls it, so a new thread starts without one.
    with ThreadPoolExecutor(1) as pool:
        ours, with_torchs = pool.submit(run).result()
    assert len(ours) == 2 and with_torchs == ours


FORKS = """
import os, signal, sys

def in_child():
    if os.fork() == 0:
        signal.alarm(60)
        if "fastgat" not in sys.modules:
            torch.set_num_threads(2)
        import fastgat
        fastgat.nn.GAT(16, 8, 3)(torch.randn(5000, 16), torch.randint(5000, (2, 50000))).sum().backward()
        print(torch.get_num_threads(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

import torch
in_child()
torch.set_num_threads(2)
torch.randn(1 << 20).exp_()
in_child()
import fastgat
in_child()
print(torch.get_num_threads())
"""


def test_a_forked_child_has_one_thread_if_its_parent_used_torchs_whenever_fastgat_is_imported():
    assert subprocess.check_output([sys.executable, "-c", FORKS], text=True).split() == ["2", "1", "1", "2"]


def test_without_openmp_the_kernels_start_their_own_threads(problem):
    assert not cpu_module.use_openmp(lambda name: 0)
    assert other_threads_take_part()
    assert_same_bits_at_any_thread_count(problem)


@pytest.mark.parametrize("hidden", ["__kmpc_fork_call", "GOMP_parallel"], ids=["as-macos", "as-windows"])
def test_the_kernels_run_on_llvms_runtime(problem, hidden):
    """torch brings this runtime on macOS. On Windows it brings Intel's twin, without GCC's entry points."""
    if not (name := ctypes.util.find_library("omp")):
        pytest.skip("needs LLVM's libomp")
    library = ctypes.CDLL(name)
    assert cpu_module.use_openmp(lambda name: 0 if name == hidden else _openmp.address(library, name))
    assert other_threads_take_part()
    assert_same_bits_at_any_thread_count(problem)
